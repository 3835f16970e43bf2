"""Maximal correlation: the parameters that best align the two samples' kernel means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_positive
from ts_ppl.matching import samples
from ts_ppl.matching.harmonics import SCORE_BASIS
from ts_ppl.matching.kernels import Kernel, Laplace, as_kernel
from ts_ppl.matching.problems import (
    ProblemStack,
    StandardUnits,
    central_weights,
    standardized_center_and_spread,
)
from ts_ppl.matching.solvers import BFGS, Method, SampleLoss, preconditioner, take_step

# In units of 1/n + 1/m. On smooth densities about 1 refinement in 500 costs more.
_TOLERATED_COST = 0.3
_SHRINKAGE = 0.55
_MAX_FEATURES = 1000


@dataclass(frozen=True, eq=False)
class Correlation(Method):
    """Maximises ``(sum K(x, y))^2 / sum K(y, y')`` over the transformed samples ``y``.

    Args:
        kernel: ``"laplace"`` (the default), ``"gaussian"``, a ``Kernel``, or a function of two points.
        bandwidth: In the units of ``x``: a number, one per column, or a function of ``x`` that gives either.
            The default follows the median absolute deviation of ``x``.
        refine: Whether to finish with a kernel adapted to the samples' own density, which brings the error
            close to that of maximum likelihood. By default it is done unless you set a kernel or a bandwidth.
        max_steps: The limit on optimiser steps.
    """

    kernel: str | Kernel | Callable[[Any, Any], Any] | None = None
    bandwidth: Any = None
    refine: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kernel()
        if self.bandwidth is not None and not callable(self.bandwidth):
            require_positive("bandwidth", self.bandwidth)

    def _kernel(self) -> Kernel:
        return Laplace() if self.kernel is None else as_kernel(self.kernel)

    def fit(self, problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kernel = self._kernel()
        scaled = replace(problems, units=self._units(problems, kernel))

        def maximize(rows: np.ndarray, view: ProblemStack, solver: BFGS, leave_out: int = 0) -> np.ndarray:
            """Updates ``theta[rows]``, and returns the rows that did not converge."""
            if not len(rows):
                return rows
            view, basis = view.take(rows), preconditioner(problems.subsampled.take(rows), theta[rows])
            loss = correlation_objective(kernel, view, leave_out)
            optimum, converged = solver.minimize(loss, view, theta[rows], basis)
            accepted = converged | (not leave_out)
            theta[rows[accepted]] = optimum[accepted]
            return rows[~converged]

        solver = BFGS(self.max_steps)
        theta, every = theta.copy(), np.arange(len(theta))
        if problems.layout.flexible:
            return theta, ~np.isin(every, maximize(every, scaled, solver))
        stuck = maximize(every, scaled.subsampled, replace(solver, rough=True))
        rest = np.setdiff1d(every, stuck)
        refine = self.kernel is None and self.bandwidth is None if self.refine is None else self.refine
        if refine and len(rest):
            theta[rest], refined = _refine_where_harmless(
                kernel, problems.take(rest), scaled.take(rest), theta[rest]
            )
            rest = rest[~refined]
        # Leaving out the denominator's diagonal removes a bias, but the ratio then grows for ever as the
        # samples spread. A problem that wanders off goes back, and keeps the diagonal.
        wandered = maximize(rest, scaled, replace(solver, radius=1.0), leave_out=problems.draws)
        stuck = np.union1d(stuck, maximize(wandered, scaled, solver))
        x = scaled.subsampled.x[stuck]
        if len(stuck) and not np.isfinite(correlation_loss(kernel, x, x)[0]).all():
            raise ModelError("The kernel's sums are not positive and finite. Use a positive-definite kernel.")
        return theta, ~np.isin(every, stuck)

    def _units(self, problems: ProblemStack, kernel: Kernel) -> StandardUnits:
        columns = problems.generator.columns
        if self.bandwidth is None:
            return StandardUnits(problems.units.center, problems.units.matrix / kernel.bandwidth(columns))
        matrices = [
            _inverse_bandwidth(self.bandwidth, x if columns > 1 else x[:, 0]) for x in problems.measurements
        ]
        return StandardUnits(problems.units.center, np.stack(matrices))


def kernel_sums(
    x: Any, y: Any, kernel: str | Kernel | Callable[[Any, Any], Any] = "laplace", bandwidth: Any = 1.0
) -> tuple[float, float]:
    """The sum of ``K(x[i], y[j])`` over all pairs, and that of ``K(y[j], y[k])``, ``j == k`` included."""
    first, second = (samples.read(values, name) for values, name in ((x, "x"), (y, "y")))
    if first.ndim > 2 or first[0].size != second[0].size:
        raise DataError(f"x has shape {first.shape} and y {second.shape}. Pass rows with the same columns.")
    units = StandardUnits(np.median(first, axis=0), _inverse_bandwidth(bandwidth, first))
    points = (units.apply(values.reshape(1, len(values), -1)) for values in (first, second))
    cross, within = as_kernel(kernel).sums(*points).totals[0]
    return float(cross), float(within)


def correlation_loss(
    kernel: Kernel, x: np.ndarray, y: np.ndarray, leave_out: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Minus the log of the correlation ratio, and its slope in ``y``, in units of the bandwidth.

    The denominator omits the pairs inside each run of ``leave_out`` rows, which share a reference sample.
    """
    totals, slopes = kernel.sums(x, y)
    cross, within, within_slope = totals[:, 0], totals[:, 1], slopes[:, 1]
    if leave_out:
        runs = y.reshape(-1, leave_out, y.shape[2])
        inside = kernel.sums(runs[:, :0], runs)
        within = within - inside.totals[:, 1].reshape(len(y), -1).sum(axis=1)
        within_slope = within_slope - inside.slopes[:, 1].reshape(y.shape)
    slope = within_slope / within[:, None, None] - 2 * slopes[:, 0] / cross[:, None, None]
    return np.log(within) - 2 * np.log(cross), slope


def correlation_objective(kernel: Kernel, problems: ProblemStack, leave_out: int = 0) -> SampleLoss:
    """That loss against the problems' measurements, as a solver takes it."""
    return lambda rows, y: correlation_loss(kernel, problems.x[rows], y, leave_out)


def loss_at(kernel: Kernel, problems: ProblemStack, theta: np.ndarray) -> np.ndarray:
    """The loss of each problem. Samples out of the kernel's reach rank last but for non-finite ones."""
    y = problems.simulate(theta)
    loss = correlation_loss(kernel, problems.x, np.nan_to_num(y))[0]
    return np.where(np.isfinite(y).all(axis=(1, 2)), np.nan_to_num(loss, nan=1e300, posinf=1e300), np.inf)


def _refine_where_harmless(
    kernel: Kernel, problems: ProblemStack, scaled: ProblemStack, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Refined parameters where the kernel has no objection to them, and which those are.

    The kernel sees sharp detail that smooth scores miss, such as a lattice or a distant narrow cluster. It
    then pins the parameters far more tightly, and a refinement costs it more than sampling error would.
    """
    refined, held = _match_scores(problems.subsampled, theta)
    cost = loss_at(kernel, scaled.subsampled, refined) - loss_at(kernel, scaled.subsampled, theta)
    held &= cost < _TOLERATED_COST * problems.subsampled.sampling_variance
    if problems.subsampled is not problems and len(rows := np.flatnonzero(held)):
        refined[rows], held[rows] = _match_scores(problems.take(rows), refined[rows])
    return np.where(held[:, None], refined, theta), held


def _match_scores(problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Refined parameters, and where the refinement held; elsewhere ``theta`` comes back unchanged.

    It matches the samples on an estimate of their score function, as maximum likelihood would. A kernel
    weights each feature by a fixed amount. Here the weights are the inverse of the features' covariance in
    the pooled sample, shrunk towards fixed ones. The estimate is consistent whatever the weights, and has the
    least variance that the features allow when they are right.
    """
    count = len(theta)
    settled = np.zeros(count, dtype=bool)
    if SCORE_BASIS.size(problems.generator.columns) > _MAX_FEATURES:
        return theta, settled
    basis = preconditioner(problems, theta)
    small = problems.subsampled
    pooled = np.concatenate([small.x, small.simulate(theta)[:, :: small.draws]], axis=1)
    center, spread = standardized_center_and_spread(pooled)

    def linearize(rows: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, jacobian = problems.take(rows).linearize(take_step(theta[rows], basis[rows], point))
        velocity = (jacobian.reshape(len(rows), -1, theta.shape[1]) @ basis[rows]).reshape(*y.shape, -1)
        return (y - center[rows]) / spread[rows], velocity / spread[rows, ..., None]

    rows, point = np.arange(count), np.zeros((count, basis.shape[2]))
    x = (problems.x - center) / spread
    y, velocity = linearize(rows, point)
    measured = SCORE_BASIS.moments(x)
    covariance = measured.pooled_covariance(SCORE_BASIS.moments(y), problems.share)
    mean, response = SCORE_BASIS.response(y, velocity)
    ridge = _SHRINKAGE * problems.sampling_variance * np.eye(covariance.shape[1])
    scores = np.linalg.solve(covariance + ridge, response + problems.share * _response_gap(x, y, velocity)).mT
    for _ in range(25):
        slope = np.nan_to_num(scores[rows] @ response)
        step = (np.linalg.pinv(slope) @ scores[rows] @ (measured.mean[rows] - mean)[..., None])[..., 0]
        length = np.linalg.norm(step, axis=1)
        point[rows] += step / np.maximum(4 * length, 1)[:, None]
        # Newton's error is about the square of its last step.
        settled[rows] = length < 1e-5
        rows = rows[length >= 1e-5]
        if not len(rows):
            break
        mean, response = SCORE_BASIS.response(*linearize(rows, point[rows]))
    settled &= np.linalg.norm(point, axis=1) < np.sqrt(point.shape[1])
    return np.where(settled[:, None], take_step(theta, basis, point), theta), settled


def _response_gap(x: np.ndarray, y: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """How the features' response on ``x`` differs from that on ``y``.

    Weights fitted to one sample alone share its errors, which costs a tenth in the squared error of a
    divisor. ``x`` has no velocity of its own, so the part of the velocity that is linear in position stands
    in for it, on both sides.
    """
    designs = [np.concatenate([np.ones((*points.shape[:2], 1)), points], axis=2) for points in (x, y)]
    weighted = (designs[1] * central_weights(y)).mT
    fit = np.linalg.pinv(weighted @ designs[1]) @ (weighted @ velocity.reshape(*y.shape[:2], -1))
    on_x, on_y = (
        SCORE_BASIS.response(points, (design @ fit).reshape(*points.shape, -1))[1]
        for points, design in zip((x, y), designs, strict=True)
    )
    return on_x - on_y


def _inverse_bandwidth(bandwidth: Any, x: np.ndarray) -> np.ndarray:
    widths = require_positive("bandwidth", bandwidth(x) if callable(bandwidth) else bandwidth).ravel()
    if len(widths) not in (1, x[0].size):
        raise ValueError(f"bandwidth has {len(widths)} entries. Give one, or one for each column of x.")
    return np.eye(x[0].size) / widths
