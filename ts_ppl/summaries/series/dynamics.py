"""What a linear Gaussian description of a series misses."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ts_ppl._core.arrays import namespace, squash
from ts_ppl._core.least_squares import solve_normal_equations
from ts_ppl.summaries.base import Context, TableSummary, log_spread, side_by_side, standardise
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.regression.least_squares import span
from ts_ppl.summaries.series.autoregressive import autocorrelations, burg


def _residuals(table: np.ndarray, block: Block, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The standardised innovations of an AR fit, and the standardised value before each."""
    standard = standardise(block.domain.to_real(table))[2]
    return standardise(burg(standard, order)[1])[2], standard[..., order - 1 : -1]


def is_linear_gaussian(table: np.ndarray, block: Block) -> bool:
    """Do simulated series leave Gaussian white innovations after a linear fit?"""
    shocks, before = _residuals(table, block, int(np.clip(block.rows // 10, 1, 10)))
    size = standardise(np.abs(shocks))[2]
    scores = shocks.shape[-1] ** 0.5 * side_by_side(
        (shocks**3).mean(-1) / 6**0.5,
        ((shocks**4).mean(-1) - 3) / 24**0.5,
        autocorrelations(size, [1, 2]),
        (shocks * standardise(before**2)[2]).mean(-1),
    )
    return bool((np.nanmean(scores**2, axis=0) < 1.5).all())


@dataclass(frozen=True, eq=False)
class Dynamics(TableSummary):
    """For each column: clustering of large innovations, their shape, and their pull on the last value."""

    effort = 2

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        shocks, before = _residuals(table, block, 2)
        rows = shocks.shape[-1]
        size = xp.abs(shocks)
        typical = size.mean(-1, keepdims=True) + 1e-12
        parts = [xp.log(typical), squash(xp.vecdot(shocks**2, shocks) / rows)]
        parts += [xp.vecdot(shocks, curve) / rows for curve in (xp.abs(before), xp.tanh(2 * before))]
        level = xp.log(size / typical + 0.05)
        parts += [
            level.mean(-1),
            xp.vecdot(level, before) / rows,
            xp.vecdot(level[..., 1:], shocks[..., :-1]) / rows,
        ]
        # Averages over doubling windows of the past, since volatility can persist for hundreds of steps.
        for values in (size, level):
            standard = standardise(values)[2]
            sums = xp.cumsum(standard, axis=-1)
            for lag in (2**k for k in range(8) if 2**k < (block.rows - 2) / 4):
                window = sums[..., lag:-1] - sums[..., : -lag - 1]  # empty in a much shorter series
                parts.append(xp.vecdot(standard[..., lag + 1 :], window) / (rows * lag))
        return side_by_side(*parts)


@dataclass(frozen=True, eq=False)
class CrossLags(TableSummary):
    """A first-order vector autoregression, with the correlations between its innovations."""

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        _, sd, standard = standardise(block.domain.to_real(table))
        past, present = standard[..., :-1], standard[..., 1:]
        matrix = solve_normal_equations(past @ past.mT, past @ present.mT, 1e-9).mT
        _, noise, shocks = standardise(present - matrix @ past)
        unscaled = matrix * sd / xp.where(sd > 0, sd, 1.0).mT
        return side_by_side(
            squash(unscaled), xp.log(noise * sd + 1e-150), shocks @ shocks.mT / table.shape[-1]
        )


@dataclass(frozen=True, eq=False)
class Ends(TableSummary):
    """The first and last two values, standardised. They complete an AR model's sufficient statistic."""

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        return side_by_side(standardise(block.domain.to_real(table))[2][..., np.array([0, 1, -2, -1])])


@dataclass(frozen=True, eq=False)
class LaggedRegression(TableSummary):
    """Least squares on two past values and on the design, present and past.

    That covers a series driven by inputs, and a regression whose errors are autocorrelated.
    """

    basis: np.ndarray | None = None

    def fitted(self, block: Block, context: Context | None) -> Self:
        design = np.asarray(block.design)
        return replace(self, basis=span(np.column_stack([design[2:], design[1:-1]])))

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        basis, real = np.asarray(self.basis), block.domain.to_real(table)
        lagged = xp.stack([real[..., 2:], real[..., 1:-1], real[..., :-2]], axis=-2)
        on_design = lagged @ basis / len(basis)
        left = lagged - on_design @ basis.T
        gram = xp.nan_to_num(left @ left.mT)
        lags = solve_normal_equations(gram[..., 1:, 1:], gram[..., 1:, :1], relative=1e-12).mT
        innovations = left[..., :1, :] - lags @ left[..., 1:, :]
        coefficients = on_design[..., :1, :] - lags @ on_design[..., 1:, :]
        return side_by_side(lags, coefficients, log_spread(innovations.std(-1)))


@dataclass(frozen=True, eq=False)
class PooledLags(TableSummary):
    """Autocorrelations pooled over a panel's columns, about their own means and the common one."""

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        real, lags = block.domain.to_real(table), range(1, min(5, block.rows))
        common = standardise(real.reshape(len(real), 1, -1))[2].reshape(real.shape)
        within = standardise(real)[2]
        return xp.concatenate([autocorrelations(values, lags).mean(1) for values in (within, common)], axis=1)
