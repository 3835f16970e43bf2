"""Spectral summaries, which see the troughs that autoregressive fits blur."""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl._core.limits import require_count
from ts_ppl.summaries.base import TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block


def sine_transform(series: np.ndarray) -> np.ndarray:
    """The orthonormal type-I discrete sine transform along the last axis, which JAX does not have."""
    xp, size = namespace(series), series.shape[-1]
    padded = xp.concatenate([xp.zeros_like(series[..., :1]), series], axis=-1)
    return xp.fft.rfft(padded, 2 * size + 2)[..., 1:-1].imag * -((2 / (size + 1)) ** 0.5)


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
        power = sine_transform(real) ** 2
        ends = np.array([k for k in (1, 2, 4, 8, 16, 32) if k < block.rows / 2], int).clip(max=rows)
        bands = [side[..., :32].cumsum(-1)[..., ends - 1] / ends for side in (power, power[..., ::-1])]
        smooth = log_spread(power[..., :-2] + power[..., 1:-1] + power[..., 2:])
        angles = np.pi * (np.arange(rows - 2) + 0.5) / (rows - 2)
        cepstrum = smooth @ np.cos(np.outer(angles, range(min(self.order, rows - 2)))) * (2 / rows)
        return side_by_side(*map(log_spread, bands), cepstrum)
