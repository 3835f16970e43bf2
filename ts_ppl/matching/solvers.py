"""The solvers that the methods share. Each works on a stack of problems at once.

Every problem keeps its own step size and leaves the stack when it is done, so its answer does not depend on
the others. That makes a batch or a bootstrap several times faster than a loop over SciPy's solvers.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.limits import require_count
from ts_ppl.matching.problems import ProblemStack, central_weights, project

# (rows of the stack, their transformed samples) -> (loss, its slope in the samples)
SampleLoss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
# (rows of the stack, samples (b, r, m) along r directions) -> statistics (b, r, k), slopes (b, r, k, m)
Statistics = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_PROBE_STEP = 0.05
_SINGULAR_FLOOR = 0.02
_PROGRESS_WINDOW = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Method(abc.ABC):
    """A way to measure, and so to remove, the difference between two samples."""

    max_steps: int = 1000

    def __post_init__(self) -> None:
        require_count("max_steps", self.max_steps, 1, 1_000_000)

    @abc.abstractmethod
    def fit(self, problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From rough parameters of shape ``(b, p)``: the estimates, and whether each converged."""


def preconditioner(problems: ProblemStack, theta: np.ndarray, *, probe: bool = True) -> np.ndarray:
    """A basis ``(b, p, k)`` for steps from ``theta``, each of which moves the samples by about one spread.

    It frees the solvers from the user's units, and from the near-collinearity of a gain and an offset on data
    far from zero. A direction that moves no sample is a column of zeros. ``probe`` shortens each direction to
    where the transform is about linear.
    """
    problems = problems.subsampled
    values, jacobian = problems.linearize(theta)
    weights = np.nan_to_num(central_weights(values - np.median(values, axis=1, keepdims=True)))
    weights = np.sqrt(weights / weights.sum(axis=1, keepdims=True))
    weighted = (jacobian * weights[..., None]).reshape(len(theta), -1, theta.shape[1])
    _, singular, right = _scaled_svd(weighted, problems.layout.column_scales(weighted), problems.precision)
    basis = right / np.where(singular > 0, singular, np.inf)[:, None]

    def nonlinear(rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The rows whose transform is far from linear over a short step."""
        step = _PROBE_STEP * direction[rows]
        moved = (problems.take(rows).simulate(theta[rows] + step) - values[rows]) * weights[rows]
        error = moved.reshape(len(rows), -1) - (weighted[rows] @ step[..., None])[..., 0]
        return rows[~(np.linalg.norm(error, axis=1) < _PROBE_STEP / 4)]

    if probe and problems.layout.flexible:
        # A network has many directions that barely move a sample. Stretching them would wreck its weights.
        rows = nonlinear(np.arange(len(theta)), basis.sum(axis=2))
        basis[rows] = (right / np.hypot(singular, _SINGULAR_FLOOR * singular[:, :1])[:, None])[rows]
    elif probe:
        for index in range(basis.shape[2]):
            rows = np.arange(len(theta))
            for _ in range(16):
                if not len(rows := nonlinear(rows, basis[..., index])):
                    break
                basis[rows, :, index] /= 8
    return basis


def take_step(theta: np.ndarray, basis: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The parameters after a step ``(b, k)`` in a preconditioner's basis."""
    return theta + (basis @ step[..., None])[..., 0]


def _scaled_svd(
    matrix: np.ndarray, norms: np.ndarray, precision: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``left, singular, right`` with ``matrix @ right == left * singular``, after scaling the columns.

    Singular values at the level of rounding error come back as zero.
    """
    norms = np.where(norms > 0, norms, 1.0)
    left, singular, right = np.linalg.svd(
        np.nan_to_num(matrix / norms[:, None], posinf=0, neginf=0), full_matrices=False
    )
    return left, singular * (singular > precision * singular[:, :1]), right.mT / norms[..., None]


def orientation(y: np.ndarray) -> np.ndarray:
    """The signs of the gaps between a few samples: shape ``(b, k, d)``."""
    return np.sign(np.diff(y[:, :: max(y.shape[1] // 32, 1)], axis=1))


def mirrored(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Whether two orientations are opposite in some column.

    On symmetric data a mirror image fits equally well, so a step that lands on one, across a zero or a pole
    of the gain, would pick the gain's sign by chance.
    """
    return ((before * after).mean(axis=1) < -0.5).any(axis=1)


@dataclass(frozen=True)
class BFGS:
    """Quasi-Newton descent on a loss of the transformed samples.

    Attributes:
        rough: Stop within a small part of the sampling error.
        radius: A problem that goes further than this, in the preconditioner's basis, has not converged.
    """

    max_steps: int
    rough: bool = False
    radius: float = np.inf

    def minimize(
        self, loss: SampleLoss, problems: ProblemStack, theta: np.ndarray, basis: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Local minimisers near ``theta``, and whether each converged."""

        def evaluate(rows: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            y, pull_back = problems.take(rows).with_gradient(take_step(theta[rows], basis[rows], point))
            finite = np.isfinite(y).all(axis=(1, 2))
            value, slope = loss(rows, y if finite.all() else np.where(finite[:, None, None], y, 0.0))
            gradient = (pull_back(slope)[:, None] @ basis[rows])[:, 0]
            value = np.where(finite & np.isfinite(value + gradient.sum(axis=1)), value, np.inf)
            return value, gradient, orientation(y)

        count, _, size = basis.shape
        point = np.zeros((count, size))
        value, gradient, signs = evaluate(np.arange(count), point)
        inverse = np.tile(3.0 * np.eye(size), (count, 1, 1))
        step_size, earlier_value = np.ones(count), value.copy()
        converged = np.zeros(count, dtype=bool)
        rows = np.flatnonzero(np.isfinite(value))
        # Sampling error moves the loss by about this variance. A flexible curve that chases less fits noise.
        negligible = problems.sampling_variance * (1e-2 if problems.layout.flexible else 1e-5)
        shortest_step = (2e-2 if self.rough else 1e-5) * np.sqrt(problems.sampling_variance)
        for iteration in range(1, self.max_steps + 1):
            if not len(rows):
                break
            step = -(inverse[rows] @ gradient[rows, :, None])[..., 0]
            step *= (step_size[rows] / np.maximum(2 * np.linalg.norm(step, axis=1), 1))[:, None]
            new_value, new_gradient, new_signs = evaluate(rows, point[rows] + step)
            new_value[mirrored(signs[rows], new_signs)] = np.inf
            better = new_value <= value[rows] + 1e-4 * (step * gradient[rows]).sum(axis=1)
            # A rejected step still shows the curvature, and across a kink it is the only step that does.
            finite = np.isfinite(new_value)
            change = (new_gradient - gradient[rows])[finite]
            inverse[rows[finite]] = _bfgs_update(inverse[rows[finite]], step[finite], change, better[finite])
            moved = rows[better]
            point[moved] += step[better]
            value[moved], gradient[moved] = new_value[better], new_gradient[better]
            signs[moved] = new_signs[better]
            step_size[rows] = np.where(better, np.minimum(4 * step_size[rows], 1), 0.4 * step_size[rows])
            done = np.linalg.norm(step, axis=1) < shortest_step
            if iteration % _PROGRESS_WINDOW == 0:
                gain = earlier_value[rows] - value[rows]
                done |= (gain > 0) & (gain < negligible)
                earlier_value[rows] = value[rows]
            inside = np.linalg.norm(point[rows], axis=1) <= self.radius
            converged[rows] = done & inside
            rows = rows[~done & inside]
        return take_step(theta, basis, point), converged


def _bfgs_update(inverse: np.ndarray, step: np.ndarray, change: np.ndarray, better: np.ndarray) -> np.ndarray:
    """The BFGS update. Where the loss curves downwards it is skipped, and good steps lengthen instead."""
    curvature = (step * change).sum(axis=1)[:, None, None]
    convex = curvature > 1e-10 * (step * step).sum(axis=1)[:, None, None]
    column = step[..., None] / np.where(convex, curvature, np.inf)
    image = inverse @ change[..., None]
    updated = inverse - column * image.mT - image * column.mT
    updated += (curvature + change[:, None] @ image) * column * column.mT
    return np.where(~convex & better[:, None, None], 2.0, 1.0) * updated


@dataclass(frozen=True)
class EstimatingEquations:
    """Equates statistics of the transformed samples to those of the measurements, by Levenberg-Marquardt.

    They are taken along each column of ``directions``, and mixed by ``weights`` of shape ``(b, q, r * k)``.
    """

    problems: ProblemStack
    statistics: Statistics
    directions: np.ndarray
    weights: np.ndarray | None = None

    def along_directions(self, values: np.ndarray) -> np.ndarray:
        """Samples of shape ``(b, m, d)`` along each direction: ``(b, r, m)``."""
        return np.ascontiguousarray(project(values, self.directions).mT)

    @cached_property
    def _target(self) -> np.ndarray:
        return self.statistics(np.arange(len(self.problems)), self.along_directions(self.problems.x))[0]

    def _residual(self, rows: np.ndarray, y: np.ndarray, jacobian: np.ndarray) -> tuple[np.ndarray, ...]:
        """The residuals ``(b, q)``, and their derivatives ``(b, q, p)`` in the parameters."""
        values, slopes = self.statistics(rows, self.along_directions(y))
        count, size, columns, parameters = jacobian.shape
        rates = slopes.reshape(count, -1, size) @ jacobian.reshape(count, size, -1)
        rates = np.einsum("brkdp,dr->brkp", rates.reshape(*values.shape, columns, -1), self.directions)
        residual = (values - self._target[rows]).reshape(count, -1, 1)
        rates = rates.reshape(count, -1, parameters)
        if self.weights is not None:
            residual, rates = self.weights[rows] @ residual, self.weights[rows] @ rates
        return residual[..., 0], rates

    def select(
        self, theta: np.ndarray, choices: Sequence[Sequence[bool]], remedy: str
    ) -> "EstimatingEquations":
        """Keeps, per problem, the first choice of statistics that responds firmly to every parameter.

        A mean, for one, says nothing about the gain of data centred on zero. The last choice is the fallback.
        """
        rows = np.arange(len(theta))
        columns, count = self.directions.shape
        masks = np.tile(np.array(choices, dtype=float), count)
        if masks[-1].sum() < theta.shape[1]:
            raise ModelError(
                f"{masks[-1].sum():.0f} statistic(s) cannot fix {theta.shape[1]} parameters. {remedy}"
            )
        _, rates = self._residual(rows, *self.problems.linearize(theta))
        response = np.nan_to_num(rates @ preconditioner(self.problems, theta, probe=False))
        chosen = np.tile(masks[-1], (len(theta), 1))
        for mask in masks[-2::-1]:
            weakest = np.linalg.svd(response * mask[:, None], compute_uv=False)[:, -1]
            chosen[weakest > 0.5 * np.sqrt(count / columns)] = mask
        return replace(self, weights=chosen[..., None] * np.eye(masks.shape[1]))

    def solve(self, theta: np.ndarray, tolerance: float, max_steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The parameters of least squared residual near ``theta``, and whether each problem converged."""
        theta = theta.copy()
        rows = np.arange(len(theta))
        y, jacobian = self.problems.linearize(theta)
        residual, rates = self._residual(rows, y, jacobian)
        layout = self.problems.layout
        norms = layout.column_scales(rates)
        # No damping at first: the plain step solves a linear transform from any distance, whereas a damped
        # one shares a large offset with the gain and can flip its sign.
        damping = np.zeros(len(theta))
        converged = np.zeros(len(theta), dtype=bool)
        rows = rows[np.isfinite(residual).all(axis=1)]
        for _ in range(max_steps):
            if not len(rows):
                break
            left, singular, right = _scaled_svd(rates[rows], norms[rows], self.problems.precision)
            shrink = np.nan_to_num(singular / (singular**2 + damping[rows, None]))
            along = (residual[rows, None] @ left)[:, 0] * shrink
            step = -(right @ along[..., None])[..., 0]
            new_y, new_jacobian = self.problems.take(rows).linearize(theta[rows] + step)
            new_residual, new_rates = self._residual(rows, new_y, new_jacobian)
            before, after = (np.linalg.norm(r, axis=1) for r in (residual[rows], new_residual))
            expected = (jacobian[rows] @ step[:, None, :, None])[..., 0]
            better = (after < before) & _as_predicted(y[rows], new_y, expected)
            moved = rows[better]
            theta[moved] += step[better]
            y[moved], jacobian[moved] = new_y[better], new_jacobian[better]
            residual[moved], rates[moved] = new_residual[better], new_rates[better]
            norms[moved] = np.maximum(norms[moved] / 2, layout.column_scales(rates[moved]))
            least_damping = np.where(singular > 0, singular, 1.0).min(axis=1) ** 2
            if layout.flexible:
                least_damping = np.where(damping[rows] > 0, 0.0, singular[:, 0] ** 2 / 10)
            damping[rows] = np.where(
                better, damping[rows] / 5, np.maximum(8 * damping[rows], least_damping / 2)
            )
            # A step that is small beside x may still be large beside samples that began far too narrow.
            width = np.abs(y[rows] - y[rows, :1]).mean(axis=(1, 2))
            converged[rows] = np.linalg.norm(along * singular, axis=1) < tolerance * np.clip(before, 1e-2, 1)
            converged[rows] &= (np.abs(expected).mean(axis=(1, 2)) <= 10 * tolerance * width) | (width == 0)
            rows = rows[~converged[rows]]
        return theta, converged


def _as_predicted(before: np.ndarray, after: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Whether a step moved the samples roughly as its linear model said, so that it jumped no pole."""
    error = np.abs(after - before - expected).mean(axis=(1, 2))
    close = error <= 0.75 * np.abs(expected).mean(axis=(1, 2))
    return close & ~mirrored(orientation(before + expected), orientation(after))
