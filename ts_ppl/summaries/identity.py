"""The data themselves."""

from dataclasses import dataclass

import numpy as np

from ts_ppl.summaries.base import Encoding, TableSummary, side_by_side
from ts_ppl.summaries.block import Block


@dataclass(frozen=True, eq=False)
class Identity(TableSummary):
    """Every value, column after column. It suits data sets of up to about a hundred values."""

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        return side_by_side(table)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        table = summary.reshape(len(summary), block.width, -1)
        real = block.domain.to_real(table)
        return Encoding(side_by_side(real), summary[:, : 0 if real is table else None])

    def names(self, block: Block) -> list[str]:
        return block.label([f"row {i}" for i in range(block.rows)], block.width)
