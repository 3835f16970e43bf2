"""Makes statistics of the transformed samples equal those of the measurements, by Levenberg-Marquardt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl.matching.frame import decompose, local_frame, mirrored, orientation
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.units import times

# (rows of the stack, samples (b, r, m) along r directions) -> statistics (b, r, k), slopes (b, r, k, m)
Statistics = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Equations:
    """``statistics`` along each column of ``directions``, mixed by ``weights`` of shape ``(b, q, r * k)``."""

    problems: Problems
    statistics: Statistics
    directions: np.ndarray
    weights: np.ndarray | None = None

    def project(self, values: np.ndarray) -> np.ndarray:
        """Samples of shape ``(b, m, d)`` along each direction: ``(b, r, m)``."""
        return np.ascontiguousarray(times(values, self.directions).mT)

    @cached_property
    def _target(self) -> np.ndarray:
        return self.statistics(np.arange(len(self.problems)), self.project(self.problems.x))[0]

    def _residual(self, rows: np.ndarray, y: np.ndarray, jacobian: np.ndarray) -> tuple[np.ndarray, ...]:
        values, slopes = self.statistics(rows, self.project(y))
        count, size, columns, parameters = jacobian.shape
        pushed = slopes.reshape(count, -1, size) @ jacobian.reshape(count, size, -1)
        pushed = np.einsum("brkdp,dr->brkp", pushed.reshape(*values.shape, columns, -1), self.directions)
        residual = (values - self._target[rows]).reshape(count, -1, 1)
        pushed = pushed.reshape(count, -1, parameters)
        if self.weights is not None:
            residual, pushed = self.weights[rows] @ residual, self.weights[rows] @ pushed
        return residual[..., 0], pushed

    def select(self, theta: np.ndarray, choices: Sequence[Sequence[bool]], remedy: str) -> "Equations":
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
        _, pushed = self._residual(rows, *self.problems.linearize(theta))
        response = np.nan_to_num(pushed @ local_frame(self.problems, theta, probe=False).basis)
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
        residual, pushed = self._residual(rows, y, jacobian)
        layout = self.problems.layout
        norms = layout.column_scales(pushed)
        # No damping at first: the plain step solves a linear transform from any distance, whereas a damped
        # one shares a large offset with the gain and can flip its sign.
        damping = np.zeros(len(theta))
        converged = np.zeros(len(theta), dtype=bool)
        rows = rows[np.isfinite(residual).all(axis=1)]
        for _ in range(max_steps):
            if not len(rows):
                break
            left, singular, right = decompose(pushed[rows], norms[rows], self.problems.precision)
            shrink = np.nan_to_num(singular / (singular**2 + damping[rows, None]))
            along = (residual[rows, None] @ left)[:, 0] * shrink
            step = -(right @ along[..., None])[..., 0]
            new_y, new_jacobian = self.problems.take(rows).linearize(theta[rows] + step)
            new_residual, new_pushed = self._residual(rows, new_y, new_jacobian)
            before, after = (np.linalg.norm(r, axis=1) for r in (residual[rows], new_residual))
            expected = (jacobian[rows] @ step[:, None, :, None])[..., 0]
            better = (after < before) & _foreseen(y[rows], new_y, expected)
            moved = rows[better]
            theta[moved] += step[better]
            y[moved], jacobian[moved] = new_y[better], new_jacobian[better]
            residual[moved], pushed[moved] = new_residual[better], new_pushed[better]
            norms[moved] = np.maximum(norms[moved] / 2, layout.column_scales(pushed[moved]))
            least = np.where(singular > 0, singular, 1.0).min(axis=1) ** 2
            if layout.flexible:
                least = np.where(damping[rows] > 0, 0.0, singular[:, 0] ** 2 / 10)
            damping[rows] = np.where(better, damping[rows] / 5, np.maximum(8 * damping[rows], least / 2))
            # A step that is small beside x may still be large beside samples that began far too narrow.
            width = np.abs(y[rows] - y[rows, :1]).mean(axis=(1, 2))
            converged[rows] = np.linalg.norm(along * singular, axis=1) < tolerance * np.clip(before, 1e-2, 1)
            converged[rows] &= (np.abs(expected).mean(axis=(1, 2)) <= 10 * tolerance * width) | (width == 0)
            rows = rows[~converged[rows]]
        return theta, converged


def _foreseen(before: np.ndarray, after: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Whether a step moved the samples roughly as its linear model said, so that it jumped no pole."""
    error = np.abs(after - before - expected).mean(axis=(1, 2))
    close = error <= 0.75 * np.abs(expected).mean(axis=(1, 2))
    return close & ~mirrored(orientation(before + expected), orientation(after))
