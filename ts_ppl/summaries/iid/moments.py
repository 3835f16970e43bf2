"""Sample moments and the correlations between columns."""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.arrays import namespace, squash
from ts_ppl._core.limits import require_count
from ts_ppl.summaries.base import (
    Encoding,
    TableSummary,
    correlations,
    fisher_z,
    log_spread,
    side_by_side,
    standardise,
)
from ts_ppl.summaries.block import Block


@dataclass(frozen=True, eq=False)
class Moments(TableSummary):
    """For each column the mean, the standard deviation, then standardised moments up to ``order``.

    The correlations between columns follow. With ``real=True`` the data are first mapped from their support
    to the real line, which takes logs of positive data.
    """

    order: int = 4
    real: bool = False

    def __post_init__(self) -> None:
        require_count("order", self.order)

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        mean, sd, standard = standardise(block.domain.to_real(table) if self.real else table)
        moments, power = [mean, sd], standard
        for _ in range(3, self.order + 1):
            power = power * standard
            moments.append(xp.vecdot(power, standard)[..., None] / table.shape[-1])
        return xp.concatenate([side_by_side(*moments[: self.order]), correlations(standard)], axis=1)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        columns = block.width
        moments = summary[:, : columns * self.order].reshape(len(summary), columns, self.order)
        pairs = summary[:, columns * self.order :]
        mean, sd, higher = moments[..., :1], moments[..., 1:2], moments[..., 2:]
        size = block.rows * block.columns // columns
        # A mean of counts resolves steps that are `size` times finer than the counts do.
        real_mean = mean if self.real else block.domain.narrowed(1 / size).to_real(mean)
        floor = 0.5 / size**0.5 if block.domain.discrete else 0.0
        core = side_by_side(real_mean, log_spread(sd + floor, mean), squash(higher))
        extra = side_by_side(mean, sd, sd**2)
        return Encoding(np.concatenate([core, fisher_z(pairs)], 1), np.concatenate([extra, pairs], 1))

    def names(self, block: Block) -> list[str]:
        known = ["mean", "standard deviation", "skewness", "kurtosis"]
        statistics = [known[k] if k < 4 else f"moment {k + 1}" for k in range(self.order)]
        return block.label(statistics, block.width)
