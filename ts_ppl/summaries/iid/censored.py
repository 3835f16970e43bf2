"""The first stage for continuous i.i.d. data with point masses, as from censoring or zero inflation."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtri

from ts_ppl._core.arrays import namespace
from ts_ppl.summaries.base import Encoding, TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.iid.frequencies import Frequencies, equal
from ts_ppl.summaries.iid.quantiles import Quantiles, masses

_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2


@dataclass(frozen=True, eq=False)
class CensoredQuantiles(TableSummary):
    """The share of one column at each of ``atoms``, then quantiles of the other values.

    Quantiles of the whole column would tie at the atoms, and stop being smooth in the parameters.
    """

    atoms: np.ndarray = field(default_factory=lambda: np.zeros(0))
    filler: float = 1.0  # stands for the other values where there are none

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, size = namespace(table), table.shape[-1]
        at_atom = xp.stack([equal(table, atom) for atom in self.atoms], axis=2)
        rest = xp.sort(xp.where(at_atom.any(2), np.inf, table), axis=-1)
        counts = at_atom.sum(-1)
        others = size - counts.sum(-1, keepdims=True)
        ranks = (_LEVELS * (others - 1).clip(0)).round().astype(int)
        quantiles = xp.where(others == 0, self.filler, xp.take_along_axis(rest, ranks, axis=-1))
        # NaN sorts past the atoms, so it has to be carried over.
        return side_by_side(counts / size, xp.where(xp.isnan(rest[..., -1:]), np.nan, quantiles))

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        shares, quantiles = np.split(summary, [len(self.atoms)], axis=1)
        counted, rest = (
            Frequencies(self.atoms).encode(shares, block),
            Quantiles(_LEVELS).encode(quantiles, block),
        )
        # With fewer than two other values there is no spread, and its floor would be a wild outlier.
        few = quantiles[:, 0] == quantiles[:, -1]
        rest.core[few, 1] = rest.core[few, -1] = 0.0
        spread = rest.extra[:, :1]
        lines = self._probability_plots(shares, block.domain.to_real(quantiles), few, block.rows)
        extra = [
            counted.extra,
            rest.extra,
            spread * counted.core,
            spread * counted.extra,
            np.exp(lines[:, 1::2]),
        ]
        return Encoding(
            np.concatenate([counted.core, rest.core, lines], axis=1), np.concatenate(extra, axis=1)
        )

    def _probability_plots(
        self, shares: np.ndarray, real: np.ndarray, few: np.ndarray, size: int
    ) -> np.ndarray:
        """The location and log scale of the uncensored values, off a Gumbel and a normal probability plot.

        Under heavy censoring both are far from linear in the quantiles and the shares.
        """
        below, others = (
            shares[:, self.atoms < self.filler].sum(1, keepdims=True),
            1 - shares.sum(1, keepdims=True),
        )
        levels = np.clip(below + others * _LEVELS, 0.5 / size, 1 - 0.5 / size)
        weights = masses(_LEVELS) * np.sqrt(levels * (1 - levels))
        weights /= weights.sum(1, keepdims=True)
        level, columns = np.vecdot(weights, real), []
        for scores in (np.log(-np.log1p(-levels)), ndtri(levels)):
            middle = np.vecdot(weights, scores)
            centred = scores - middle[:, None]
            slope = np.vecdot(weights * centred, real - level[:, None]) / (
                np.vecdot(weights * centred, centred) + 1e-300
            )
            columns += [level - slope * middle * ~few, np.where(few, 0.0, log_spread(np.abs(slope), level))]
        return np.column_stack(columns)

    def names(self, block: Block) -> list[str]:
        lines = [
            f"{what} on the {family} plot"
            for family in ("Gumbel", "normal")
            for what in ("location", "scale")
        ]
        return Frequencies(self.atoms).names(block) + Quantiles(_LEVELS).names(block) + block.label(lines, 1)
