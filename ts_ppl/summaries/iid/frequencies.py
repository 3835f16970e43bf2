"""How often particular values occur: the first stage for categories, counts and point masses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl.summaries.base import Context, Encoding, TableSummary, side_by_side
from ts_ppl.summaries.block import Block

_MOST_CATEGORIES, _MOST_COUNTS = 128, 16


def equal(table: np.ndarray, value: float | np.ndarray) -> np.ndarray:
    """Equality that survives the data's having been stored in single precision."""
    return (table == value) | (table == np.float32(value))


def atoms(table: np.ndarray) -> np.ndarray:
    """The values that recur across the data sets of ``(data sets, columns, rows)``, commonest first."""
    values, counts = np.unique(table[..., :2000], return_counts=True)
    common = np.isfinite(values) & (counts >= max(3, 2e-4 * counts.sum()))
    values = values[common][np.argsort(-counts[common], kind="stable")][: 4 * _MOST_CATEGORIES]
    return values[[(table[..., :2000] == value).any((1, 2)).sum() > 1 for value in values]]


@dataclass(frozen=True, eq=False)
class Frequencies(TableSummary):
    """The share of each column that equals each of ``values``; by default, the commonest in simulations."""

    values: Sequence[float] | np.ndarray | None = None

    def fitted(self, block: Block, context: Context | None) -> Self:
        if self.values is not None:
            return self
        if context is None:
            raise ValueError("Outside training, give Frequencies the values to count.")
        common = atoms(block.read(context.sample()))
        finite = np.isfinite(block.domain.high).all() and len(common) <= _MOST_CATEGORIES
        return replace(self, values=np.sort(common if finite else common[:_MOST_COUNTS]))

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        counts = [
            xp.count_nonzero(equal(table, value), axis=-1)[..., None] for value in np.asarray(self.values)
        ]
        return side_by_side(table[..., :0], *counts) / table.shape[-1]

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        half = 0.5 * block.width / (block.rows * block.columns)
        return Encoding(np.log((summary + half) / (1 - summary + half)), summary)

    def names(self, block: Block) -> list[str]:
        return block.label(
            [f"share of the value {value:g}" for value in np.asarray(self.values)], block.width
        )
