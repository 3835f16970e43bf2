"""Power from smooth to rough: for a Gaussian process at any inputs, or a noisy curve at few."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from ts_ppl.arrays import namespace
from ts_ppl.summaries.base import Encoding, TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.least_squares import span

_MOST_BANDS = 20


@dataclass(frozen=True, eq=False)
class Bands(TableSummary):
    """For each column, a few linear coefficients, then the mean square of the rest in bands of directions.

    The directions run from the smoothest to the roughest. They do for any inputs what frequencies do for
    evenly spaced ones.

    Attributes:
        directions: ``(rows, rows)``: the weights of each coefficient, then the directions.
        edges: The column at which each band starts, and the number of rows.
    """

    directions: np.ndarray
    edges: np.ndarray

    @classmethod
    def _of(cls, weights: np.ndarray, modes: np.ndarray) -> Self:
        edges = np.unique(np.geomspace(1, modes.shape[1] + 1, _MOST_BANDS + 1).round().astype(int)) - 1
        return cls(np.hstack([weights, modes]), weights.shape[1] + edges)

    @classmethod
    def of_covariance(cls, covariance: np.ndarray, design: np.ndarray | None) -> Self:
        """Generalised least squares on the design, and the eigenvectors of what it leaves."""
        rows = len(covariance)
        basis = np.ones((rows, 1)) if design is None else span(design, rows // 2)
        whitened = np.linalg.solve(covariance + 1e-12 * np.trace(covariance) * np.eye(rows), basis)
        rest = np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]
        modes = rest @ np.linalg.eigh(rest.T @ covariance @ rest)[1][:, ::-1]
        return cls._of(whitened @ np.linalg.inv(basis.T @ whitened), modes)

    @classmethod
    def of_curves(cls, design: np.ndarray) -> Self:
        """For curves so varied that they span most rows. The noise then shows in the faintest directions."""
        rows = len(design)
        modes = np.linalg.qr(np.column_stack([np.ones(rows), design]), mode="complete")[0]
        return cls._of(np.full((rows, 1), 1 / rows), modes[:, 1:])

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, real = namespace(table), block.domain.to_real(table)
        coordinates = (real.reshape(-1, block.rows) @ self.directions).reshape(table.shape)
        powers = [xp.square(coordinates[..., a:b]).mean(-1) for a, b in pairwise(self.edges)]
        return side_by_side(coordinates[..., : self.edges[0]], *powers)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        fit, powers = np.split(summary.reshape(len(summary), block.width, -1), self.edges[:1], axis=-1)
        beyond = np.cumsum((powers * np.diff(self.edges))[..., ::-1], axis=-1)[..., ::-1]
        size = fit[..., :1] ** 2 + beyond[..., :1] / block.rows
        # A band of one or two directions is often near zero by chance, so it borrows from the rougher ones.
        own = powers + beyond / (block.rows - self.edges[:-1]) / np.diff(self.edges)
        return Encoding(
            side_by_side(fit, log_spread(own), log_spread(size)), side_by_side(log_spread(beyond))
        )

    def names(self, block: Block) -> list[str]:
        fit = ["level", *(f"regression coefficient {k}" for k in range(1, self.edges[0]))]
        bands = [f"power in band {k} of {len(self.edges) - 1}" for k in range(1, len(self.edges))]
        return block.label([*fit, *bands, "mean square"], block.width)
