"""Spectral summaries, which see the troughs that autoregressive fits blur."""

from dataclasses import dataclass

import numpy as np
import scipy

from ts_ppl.limits import require_count
from ts_ppl.summaries.base import TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block


@dataclass(frozen=True, eq=False)
class Spectrum(TableSummary):
    """For each column: the log power in narrow bands at both ends of the spectrum, and its cepstrum.

    Args:
        order: The number of cepstral coefficients, which are cosine coefficients of the log spectrum.
    """

    order: int = 12

    def __post_init__(self) -> None:
        require_count("order", self.order)

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        real = block.domain.to_real(table)
        rows = real.shape[-1]
        power = scipy.fft.dst(real, type=1, norm="ortho") ** 2
        ends = [k for k in (1, 2, 4, 8, 16, 32) if k < rows / 2]
        bands = [
            np.cumsum(side[..., :32], -1)[..., np.array(ends) - 1] / ends
            for side in (power, power[..., ::-1])
        ]
        smooth = log_spread(power[..., :-2] + power[..., 1:-1] + power[..., 2:])
        cepstrum = scipy.fft.dct(smooth)[..., : self.order] / rows
        return side_by_side(*map(log_spread, bands), cepstrum)
