"""Sample quantiles, the first stage for continuous i.i.d. data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Self

import numpy as np

from ts_ppl._core.arrays import namespace, squash
from ts_ppl._core.limits import require_count
from ts_ppl.summaries.base import Context, Encoding, TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block


def masses(levels: np.ndarray) -> np.ndarray:
    """The share of the sample that the quantile at each of the increasing levels stands for."""
    return np.diff((levels[1:] + levels[:-1]) / 2, prepend=0, append=1)


@dataclass(frozen=True, eq=False)
class Quantiles(TableSummary):
    """Quantiles of each column, interpolated as by ``numpy.quantile``.

    Args:
        levels: The probabilities; or how many order statistics to take, spaced more densely in the tails
            and with both extremes. By default the count follows the number of parameters.
    """

    needs_float = False
    levels: int | Sequence[float] | np.ndarray | None = None

    def __post_init__(self) -> None:
        if isinstance(self.levels, Integral):
            require_count("The number of quantiles", self.levels)
        elif self.levels is not None:
            levels = np.atleast_1d(np.asarray(self.levels, float))
            if levels.ndim > 1 or not levels.size or not ((levels >= 0) & (levels <= 1)).all():
                raise ValueError(
                    f"Quantile levels must be probabilities between 0 and 1, not {self.levels!r}."
                )
            object.__setattr__(self, "levels", levels)

    def fitted(self, block: Block, context: Context | None) -> Self:
        if isinstance(self.levels, np.ndarray):
            return self
        size = block.rows * (block.columns if block.view == "pooled" else 1)
        count = self.levels
        if not isinstance(count, Integral):
            wanted = 34 if context is None or context.num_targets <= 4 else 56
            count = max(wanted // block.width, 9)
        if size <= count:
            ranks = np.arange(size)
        else:
            # The straight part keeps the ranks distinct where the cosine is flat.
            steps = np.arange(count)
            curve = (1 - np.cos(np.pi * steps / (count - 1))) / 2 if count > 1 else np.array([0.5])
            ranks = steps + np.round(curve * (size - count))
        return replace(self, levels=ranks / max(size - 1, 1))

    @cached_property
    def _levels(self) -> np.ndarray:
        return np.asarray(self.levels)

    def _positions(self, size: int) -> np.ndarray:
        positions = self._levels * (size - 1)
        return np.where(np.abs(positions - positions.round()) < 1e-6, positions.round(), positions)

    def ranks(self, size: int) -> np.ndarray:
        """The order statistics, counted from 0, that the quantiles of ``size`` values are made of."""
        positions = self._positions(size)
        return np.union1d(np.floor(positions), np.ceil(positions)).astype(int)

    def are_order_statistics(self, size: int) -> bool:
        """Does every level fall on a value of a sample of this size?"""
        return not (self._positions(size) % 1).any()

    def interpolate(self, statistics: np.ndarray, ranks: np.ndarray, size: int) -> np.ndarray:
        """The quantiles, from order statistics ``(..., len(ranks))``."""
        positions = self._positions(size)
        below = statistics[..., ranks.searchsorted(np.floor(positions))]
        if (fraction := positions % 1).any():
            below = below + fraction * (statistics[..., ranks.searchsorted(np.ceil(positions))] - below)
        return below

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        size = table.shape[-1]
        ranks = self.ranks(size)
        return side_by_side(
            self.interpolate(namespace(table).sort(table, axis=-1)[..., ranks].astype(float), ranks, size)
        )

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        """Location, log spread and standardised quantiles on the real line.

        Any location-scale family is then linear in these and in the spread times the standardised values.
        """
        order = np.argsort(self._levels)
        levels, raw = self._levels[order], summary.reshape(len(summary), -1, len(order))[..., order]
        real = block.domain.to_real(raw)
        if len(levels) == 1:
            return Encoding(side_by_side(real), summary[:, :0])
        mass = masses(levels)
        central = mass * (np.minimum(levels, 1 - levels) + 1e-3) ** 0.5
        central /= central.sum()
        # Averages of one repeated value must be exact, or their rounding error is standardised into a shape.
        is_constant = raw[..., :1] == raw[..., -1:]
        location = np.where(is_constant, real[..., :1], (real @ central)[..., None])
        spread = np.exp(log_spread((np.abs(real - location) @ central)[..., None], location))
        standard = squash((real - location) / spread, 5.0)
        # Sufficient statistics are often moments on the data's own scale, which no line in `real` gives.
        mean = np.where(is_constant, raw[..., :1], (raw @ mass)[..., None])
        rms = np.sqrt((((real - location) / spread) ** 2) @ mass)[..., None]
        shape = [squash((block.domain.to_real(mean) - location) / spread, 0.5), np.log(rms + 1e-3)]
        core = [location, np.log(spread), standard, *shape]
        extra = [spread, spread * standard, spread * shape[0], spread * shape[1]]
        if self._has_middle(block):
            # Tails can be so heavy that they swamp any average, while the middle stays sharp.
            low, high = (real[..., [i]] for i in (len(levels) // 2 - 2, (len(levels) + 3) // 2))
            middle = real[..., (len(levels) - 1) // 2 : len(levels) // 2 + 1].mean(-1, keepdims=True)
            core += [middle, log_spread(high - low + 1e-12 * spread, middle)]
            extra += [low - middle, high - middle]
        return Encoding(side_by_side(*core), side_by_side(*extra))

    def _has_middle(self, block: Block) -> bool:
        return len(self._levels) >= 20 and block.rows >= 200 and not block.domain.discrete

    def names(self, block: Block) -> list[str]:
        statistics = [f"standardised {100 * level:.3g}% quantile" for level in np.sort(self._levels)]
        statistics = ["location", "spread", *statistics, "mean", "tail weight"]
        statistics += ["median", "central spread"] if self._has_middle(block) else []
        return block.label(statistics[:1] if len(self._levels) == 1 else statistics, block.width)
