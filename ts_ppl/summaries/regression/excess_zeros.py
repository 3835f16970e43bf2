"""A zero-inflated Poisson regression, which saved estimators may hold.

No default chooses it, since ``LeastSquares`` alone leaves the second stage nearly as accurate.
"""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl._core.least_squares import solve_weighted
from ts_ppl.summaries.base import TableSummary, side_by_side
from ts_ppl.summaries.block import Block

_STEPS = 4


@dataclass(frozen=True, eq=False)
class ExcessZeros(TableSummary):
    """For each column, a few EM steps: the coefficients of the log rate, the log odds of an extra zero, how
    those zeros lie along the design, and the overdispersion of the other counts."""

    effort = 2

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, basis = namespace(table), np.column_stack([np.ones(block.rows), np.asarray(block.design)])

        def solve(weights: np.ndarray, moments: np.ndarray) -> np.ndarray:
            return solve_weighted(basis, weights, moments, 0.3 + 1e-12 * weights.sum(1))

        counts = table.reshape(-1, block.rows)
        zero = (counts == 0).astype(float)
        coefficients = solve(counts, (counts * xp.log(counts + zero)) @ basis)
        share = (0.8 * zero.sum(1, keepdims=True) + 0.5) / (block.rows + 1)
        for _ in range(_STEPS):
            rate = xp.exp((coefficients @ basis.T).clip(-30, 45))
            extra = zero * share / (share + (1 - share) * xp.exp(-xp.minimum(rate, 50)))
            share = (extra.sum(1, keepdims=True) + 0.5) / (block.rows + 1)
            expected = (1 - extra) * rate
            step = solve(expected, (counts - expected) @ basis - 0.3 * coefficients)
            coefficients = coefficients + step.clip(-1, 1)
        pearson = ((1 - extra) * xp.square(counts - rate) / (rate + 0.1)).mean(1, keepdims=True) / (1 - share)
        parts = [coefficients, xp.log(share / (1 - share)), extra @ basis / block.rows, xp.log(pearson + 0.1)]
        return side_by_side(*(part.reshape(*table.shape[:2], -1) for part in parts))
