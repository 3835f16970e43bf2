"""Maximal correlation: the parameters that best align the two samples' kernel means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.matching import refinement, samples
from ts_ppl.matching.frame import local_frame
from ts_ppl.matching.kernels import Kernel, Laplace, as_kernel
from ts_ppl.matching.method import Method
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.ratio import climb, correlation_loss, loss_at
from ts_ppl.matching.units import Units

# In units of 1/n + 1/m. On smooth densities about 1 refinement in 500 costs more.
_TOLERATED_COST = 0.3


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
            samples.positive(self.bandwidth, "bandwidth")

    def _kernel(self) -> Kernel:
        return Laplace() if self.kernel is None else as_kernel(self.kernel)

    def fit(self, problems: Problems, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kernel = self._kernel()
        scaled = replace(problems, units=self._units(problems, kernel))

        def ascend(rows: np.ndarray, source: Problems, **options: bool) -> np.ndarray:
            """Moves ``theta[rows]`` uphill, and returns the rows that did not converge."""
            if not len(rows):
                return rows
            frame = local_frame(problems.thin.take(rows), theta[rows])
            theta[rows], converged = climb(
                kernel, source.take(rows), theta[rows], frame, self.max_steps, **options
            )
            return rows[~converged]

        theta, every = theta.copy(), np.arange(len(theta))
        if problems.layout.flexible:
            return theta, ~np.isin(every, ascend(every, scaled))
        stuck = ascend(every, scaled.thin, rough=True)
        rest = np.setdiff1d(every, stuck)
        refine = self.kernel is None and self.bandwidth is None if self.refine is None else self.refine
        if refine and len(rest):
            theta[rest], refined = _refine(kernel, problems.take(rest), scaled.take(rest), theta[rest])
            rest = rest[~refined]
        stuck = np.union1d(stuck, ascend(ascend(rest, scaled, leave_out=True), scaled))
        x = scaled.thin.x[stuck]
        if len(stuck) and not np.isfinite(correlation_loss(kernel, x, x)[0]).all():
            raise ModelError("The kernel's sums are not positive and finite. Use a positive-definite kernel.")
        return theta, ~np.isin(every, stuck)

    def _units(self, problems: Problems, kernel: Kernel) -> Units:
        columns = problems.generator.columns
        if self.bandwidth is None:
            return Units(problems.units.center, problems.units.matrix / kernel.bandwidth(columns))
        matrices = [
            _inverse_bandwidth(self.bandwidth, x if columns > 1 else x[:, 0]) for x in problems.measurements
        ]
        return Units(problems.units.center, np.stack(matrices))


def _refine(
    kernel: Kernel, problems: Problems, scaled: Problems, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Refined parameters where the kernel has no objection to them, and which those are.

    The kernel sees sharp detail that smooth scores miss, such as a lattice or a distant narrow cluster. It
    then pins the parameters far more tightly, and a refinement costs it more than sampling error would.
    """
    refined, held = refinement.refine(problems.thin, theta)
    cost = loss_at(kernel, scaled.thin, refined) - loss_at(kernel, scaled.thin, theta)
    held &= cost < _TOLERATED_COST * problems.thin.sampling_variance
    if problems.thin is not problems and len(rows := np.flatnonzero(held)):
        refined[rows], held[rows] = refinement.refine(problems.take(rows), refined[rows])
    return np.where(held[:, None], refined, theta), held


def _inverse_bandwidth(bandwidth: Any, x: np.ndarray) -> np.ndarray:
    widths = samples.positive(bandwidth(x) if callable(bandwidth) else bandwidth, "bandwidth").ravel()
    if len(widths) not in (1, x[0].size):
        raise ValueError(f"bandwidth has {len(widths)} entries. Give one, or one for each column of x.")
    return np.eye(x[0].size) / widths


def kernel_sums(
    x: Any, y: Any, kernel: str | Kernel | Callable[[Any, Any], Any] = "laplace", bandwidth: Any = 1.0
) -> tuple[float, float]:
    """The sum of ``K(x[i], y[j])`` over all pairs, and that of ``K(y[j], y[k])``, ``j == k`` included."""
    first, second = (samples.read(values, name) for values, name in ((x, "x"), (y, "y")))
    if first.ndim > 2 or first[0].size != second[0].size:
        raise DataError(f"x has shape {first.shape} and y {second.shape}. Pass rows with the same columns.")
    units = Units(np.median(first, axis=0), _inverse_bandwidth(bandwidth, first))
    points = (units.apply(values.reshape(1, len(values), -1)) for values in (first, second))
    cross, own = as_kernel(kernel).sums(*points).totals[0]
    return float(cross), float(own)
