"""The GARCH(1,1) likelihood along its memory, for a series whose variance starts from a known value.

A single fit loses what a short or calm series tells: the likelihood is then flat in the memory or has several
peaks, and much of it comes from how fast the variance leaves its start.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from ts_ppl._core.arrays import namespace
from ts_ppl.summaries.base import Context, Encoding, TableSummary, log_spread
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.series.volatility import discounted

_STEPS, _OPENING = 3, 48
# The likelihood is smooth in the log of the memory's time scale, so a few fits give it on a fine grid.
_KNOTS = -np.log1p(-np.array([0.0, 0.25, 0.47, 0.65, 0.79, 0.89, 0.95, 0.985]))
_GRID = (np.arange(96) + 0.5) / 96 * _KNOTS[-1]
_MEMORIES = -np.expm1(-_GRID)


@functools.cache
def _splines(degree: int) -> np.ndarray:
    """From values at the knots to those on the grid, ``(knots, grid)``."""
    return scipy.interpolate.make_interp_spline(_KNOTS, np.eye(len(_KNOTS)), degree)(_GRID).T


def _fit(squares: Any, start: Any, memory: float, lead: int) -> list[Any]:
    """At one memory: the log-likelihood with omega and alpha integrated out, and their means.

    The variance is linear in the two, so each scoring step is a weighted regression.
    """
    xp, (count, rows) = namespace(squares), squares.shape
    ones, left = xp.ones((count, 1)), memory ** np.arange(lead, rows)
    shocks = discounted(squares, memory * ones, 0 * ones)[:, lead:]
    level, known, present = (1 - left) / (1 - memory), start * left, squares[:, lead:]
    omega, alpha = 0.7 * (1 - memory) * ones, 0.3 * (1 - memory) * ones
    excess = present - known
    for _ in range(_STEPS):
        weights = (omega * level + alpha * shocks + known) ** -2
        weighted = weights * shocks
        own, cross, other = weights @ level**2, weighted @ level, xp.vecdot(weighted, shocks)
        first, second = (weights * excess) @ level, xp.vecdot(weighted, excess)
        precision = other - cross**2 / own + 8  # a faint prior, for series that say nothing
        free = (second - cross * first / own) / precision
        alpha = xp.clip(free, 0, 1)[:, None]
        omega = xp.maximum((first - cross * alpha[:, 0])[:, None] / own[:, None], omega / 5)
    variance = omega * level + alpha * shocks + known
    height = -xp.sum(xp.log(variance) + present / variance, axis=1) / 2
    # Close forms for the mass and the mean of a normal that is cut off at alpha = 0.
    error = (2 / precision) ** 0.5
    below, above = xp.maximum(-free / error, 0), xp.clip(free / error, 0, 30)
    mass = 4 / (below + xp.sqrt(below**2 + 8 / np.pi)) / (1 + xp.exp(-1.7 * above))
    lift = error * 2 / (below + xp.sqrt(below**2 + 2 * np.pi)) * xp.exp(-above * (0.8 + 0.3 * above))
    omega, width = omega[:, 0], (2 / own) ** 0.5
    given_up = lift * cross / own  # by omega, as alpha rises to its mean
    log_omega = xp.log(omega + width / 2) - given_up / (omega + width + given_up)
    return [height + xp.log(mass * error * width / (omega + width)), log_omega, alpha[:, 0] + lift]


@dataclass(frozen=True, eq=False)
class VarianceProfile(TableSummary):
    """For one column: the weight of each of several memories, and the mean fit under those weights.

    Attributes:
        lead: So many first values are given, and do not count in the likelihood.
        start: The variance at the first value; None for that of the series' opening.
        centre: Subtract the mean.
    """

    effort = 2
    lead: int = 0
    start: float | None = None
    centre: bool = True

    def fitted(self, block: Block, context: Context | None) -> Self:
        if context is None:
            return self
        series = block.domain.to_real(block.read(context.sample()))[:, 0]
        series = series[np.abs(series).max(1) < 1e100]
        scores = series.sum(1) ** 2 / (series**2).sum(1)
        free, opening = replace(self, centre=bool(np.median(scores) > 0.8)), series[:, :_OPENING]

        def evidence(summary: "VarianceProfile") -> float:
            return float(np.nansum(np.logaddexp.reduce(summary._profile(opening)[0], axis=1)))

        typical = np.median(opening[:, self.lead] ** 2) / 0.455
        return max(
            [free, *(replace(free, start=float(typical * 2**k)) for k in np.arange(-3, 3.1, 0.25))],
            key=evidence,
        )

    def _profile(self, series: Any) -> list[Any]:
        """What ``_fit`` gives, each ``(data sets, memories)``."""
        xp = namespace(series)
        squares = (series - self.centre * series.mean(1, keepdims=True)) ** 2
        log_unit = (
            xp.mean(log_spread(squares + squares.mean(1, keepdims=True) / 100), axis=1, keepdims=True) + 1
        )
        squares = squares * xp.exp(-log_unit)
        start = (
            squares[:, :_OPENING].mean(1, keepdims=True)
            if self.start is None
            else self.start * xp.exp(-log_unit)
        )
        fits = zip(*(_fit(squares, start, memory, self.lead) for memory in -np.expm1(-_KNOTS)), strict=True)
        heights, log_omegas, alphas = (xp.stack(each, axis=1) for each in fits)
        heights = xp.maximum(heights - heights.max(1, keepdims=True), -300) + heights.max(1, keepdims=True)
        return [heights @ _splines(3) - _GRID, log_omegas @ _splines(3) + log_unit, alphas @ _splines(3)]

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        heights, log_omegas, alphas = self._profile(block.domain.to_real(table)[:, 0])
        weights = xp.exp(heights - heights.max(1, keepdims=True))
        weights = weights / weights.sum(1, keepdims=True)
        means = [
            xp.vecdot(weights, values)
            for values in (log_omegas, alphas, _MEMORIES, _MEMORIES / (1 - alphas.clip(max=0.5)))
        ]
        return xp.concat([xp.stack(means, axis=1), weights @ _splines(1).T], axis=1)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        return Encoding(summary, np.exp(summary[:, :1].clip(max=200)))

    def names(self, block: Block) -> list[str]:
        fitted = ["least variance", "response to shocks", "memory of the variance", "share of the memory"]
        return block.label([*fitted, *(f"weight of a memory of {-np.expm1(-k):.2f}" for k in _KNOTS)], 1)
