"""The noise about a nonlinear curve that is seen at few points."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl.summaries.base import Encoding, TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block

_MOST_BANDS = 20


@dataclass(frozen=True, eq=False)
class Bands(TableSummary):
    """For each column the mean, then the mean square of the rest in bands of directions.

    A model's curves may be so varied that they span all the rows, and least squares leaves no residual. The
    noise then shows in the directions in which the curves are faintest.

    Attributes:
        directions: ``(rows, rows)``: the weights of the mean, then the directions from strongest to faintest.
        edges: The column at which each band starts, and the number of rows.
    """

    directions: np.ndarray
    edges: np.ndarray

    @classmethod
    def of_curves(cls, design: np.ndarray) -> Self:
        rows = len(design)
        modes = np.linalg.qr(np.column_stack([np.ones(rows), design]), mode="complete")[0][:, 1:]
        edges = np.unique(np.geomspace(1, rows, _MOST_BANDS + 1).round().astype(int))
        return cls(np.column_stack([np.full(rows, 1 / rows), modes]), edges)

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, real = namespace(table), block.domain.to_real(table)
        coordinates = (real.reshape(-1, block.rows) @ self.directions).reshape(table.shape)
        powers = [xp.square(coordinates[..., a:b]).mean(-1) for a, b in pairwise(self.edges)]
        return side_by_side(coordinates[..., : self.edges[0]], *powers)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        fit, powers = np.split(summary.reshape(len(summary), block.width, -1), self.edges[:1], axis=-1)
        beyond = np.cumsum((powers * np.diff(self.edges))[..., ::-1], axis=-1)[..., ::-1]
        # A band of one or two directions is often near zero by chance, so it borrows from the fainter ones.
        smoothed = powers + beyond / (block.rows - self.edges[:-1]) / np.diff(self.edges)
        size = fit**2 + beyond[..., :1] / block.rows
        core = side_by_side(fit, log_spread(smoothed), log_spread(size))
        return Encoding(core, side_by_side(log_spread(beyond)))

    def names(self, block: Block) -> list[str]:
        bands = [f"power in band {k} of {len(self.edges) - 1}" for k in range(1, len(self.edges))]
        return block.label(["level", *bands, "mean square"], block.width)
