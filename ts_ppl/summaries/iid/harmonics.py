"""Trigonometric moments, the first stage for i.i.d. angles."""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.arrays import namespace, squash
from ts_ppl.summaries.base import Encoding, TableSummary, side_by_side
from ts_ppl.summaries.block import Block

_ORDER = 4


@dataclass(frozen=True, eq=False)
class Harmonics(TableSummary):
    """For each column, the mean cosine and sine of the first few multiples of the angles."""

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        cosine, sine = xp.cos(table), xp.sin(table)
        real, imaginary, means = cosine, sine, []
        for _ in range(_ORDER):
            means += [real.mean(-1), imaginary.mean(-1)]
            real, imaginary = real * cosine - imaginary * sine, real * sine + imaginary * cosine
        return side_by_side(*means)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        """The mean direction, the spread, and the higher moments about that direction."""
        pairs = summary.reshape(len(summary), -1, _ORDER, 2)
        moments = pairs[..., 0] + 1j * pairs[..., 1]
        direction, length = np.exp(1j * np.angle(moments[..., :1])), np.abs(moments[..., :1])
        spread = np.maximum(1 - length, 1e-12)
        centred = moments[..., 1:] / direction ** np.arange(2, _ORDER + 1)
        shape = squash((1 - centred.real) / spread), squash(centred.imag / spread**1.5)
        core = side_by_side(direction.real, direction.imag, np.log(spread), np.log(length + 0.01), *shape)
        return Encoding(core, summary)

    def names(self, block: Block) -> list[str]:
        higher = [f"{kind} moment {k}" for kind in ("cosine", "sine") for k in range(2, _ORDER + 1)]
        first = ["cosine of the mean direction", "sine of the mean direction", "spread", "resultant length"]
        return block.label(first + higher, block.width)
