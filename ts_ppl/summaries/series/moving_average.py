"""A moving-average fit: the first stage for series whose memory ends after a few steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl._core.least_squares import solve_weighted
from ts_ppl._core.limits import require_count
from ts_ppl.summaries.base import Encoding, TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.series.spectrum import sine_transform

_NOISE_FLOORS = (1e-4, 1e-3, 1e-2)


@dataclass(frozen=True, eq=False)
class MovingAverage(TableSummary):
    """For each column, an approximate Gaussian maximum-likelihood fit of an MA model.

    It gives the autocovariances over the innovation variance, the log of that variance, the cepstrum, the
    depth of the spectrum's troughs, and how fast the likelihood falls when they are filled in.

    Args:
        order: The number of lags.
        centre: Subtract the mean. Leave it in if it is known to be zero.
    """

    effort = 10
    order: int = 1
    centre: bool = True

    def __post_init__(self) -> None:
        require_count("order", self.order)

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        series = xp.nan_to_num(block.domain.to_real(table)).reshape(-1, table.shape[-1])
        mean = series.mean(1, keepdims=True) * self.centre
        log_size = log_spread(xp.abs(series - mean).mean(1, keepdims=True), mean)
        fit = _SineFit((series - mean) / xp.exp(log_size), self.order)
        log_spectrum = xp.log(fit.spectrum)
        cepstrum = log_spectrum @ fit.cosines.T / series.shape[1]
        parts = [fit.covariances / xp.exp(cepstrum[:, :1]), cepstrum[:, :1] + 2 * log_size, cepstrum[:, 1:]]
        parts += [log_spectrum[:, :1], log_spectrum[:, -1:], log_spectrum.min(1, keepdims=True)]
        best = fit.deviance(fit.spectrum)
        for floor in _NOISE_FLOORS:
            filled = fit.spectrum + floor * xp.abs(fit.covariances[:, :1])
            parts.append(xp.arcsinh(fit.deviance(filled) - best))
        return xp.concatenate(parts, axis=1).reshape(len(table), -1)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        columns = summary.reshape(len(summary), block.width, -1)
        log_variance, cepstrum = (
            columns[..., self.order + 1],
            columns[..., self.order + 2 : 2 * self.order + 2],
        )
        # The MA coefficients are the power series of the exponential of the cepstrum.
        series: list[Any] = [np.ones_like(log_variance)]
        for k in range(1, self.order + 1):
            series.append(sum(j * cepstrum[..., j - 1] * series[k - j] for j in range(1, k + 1)) / (2 * k))
        return Encoding(summary, side_by_side(np.exp(log_variance / 2), *series[2:]))

    def names(self, block: Block) -> list[str]:
        lags = range(1, self.order + 1)
        statistics = ["relative variance", *(f"autocovariance at lag {k}" for k in lags)]
        statistics += ["innovation variance", *(f"cepstrum at lag {k}" for k in lags)]
        statistics += [f"power at the {end} frequency" for end in ("lowest", "highest")]
        statistics += ["least spectral power", *["sharpness of the spectral trough"] * len(_NOISE_FLOORS)]
        return block.label(statistics, block.width)


class _SineFit:
    """Whittle's iteration after a sine transform.

    The transform makes an MA covariance diagonal but for a term from each end of the series. That term would
    fill in the spectral troughs near a unit root, so its leading part, which is all of it up to order 2, is
    estimated and removed.
    """

    def __init__(self, series: np.ndarray, order: int):
        xp = namespace(series)
        size = series.shape[1]
        angles = np.pi * np.arange(1, size + 1) / (size + 1)
        self.cosines = np.cos(np.arange(order + 1)[:, None] * angles) * np.r_[1, [2] * order][:, None]
        self._ends = 2 * np.sin(angles) / (size + 1) ** 0.5 * (np.arange(size) % 2 == np.c_[[0, 1]])
        self._sines = sine_transform(series)
        power = self._sines**2 + 1e-12
        width = max(size // 10, 3)
        sums = xp.pad(power, ((0, 0), (width // 2 + 1, (width - 1) // 2)), mode="symmetric").cumsum(1)
        self.spectrum = ((sums[:, width:] - sums[:, :-width]) / width).clip(1e-12)
        for _ in range(5):
            weights = 1 / self.spectrum**2
            moments = (weights * power) @ self.cosines.T
            self.covariances = solve_weighted(self.cosines.T, weights, moments, 1e-13 * weights.sum(1))
            self.spectrum = xp.maximum(self.covariances @ self.cosines, self.spectrum / 4)
            variance, score, _ = self._end_effects(self.spectrum)
            power = (self._sines - (variance * score) @ self._ends) ** 2 + variance @ self._ends**2

    def _end_effects(self, spectrum: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        corner, inverse = self.covariances[:, 2:3].sum(1, keepdims=True), 1 / spectrum
        determinant = (1 + corner * (inverse @ self._ends.T**2)).clip(0.05)
        return corner / determinant, (self._sines * inverse) @ self._ends.T, determinant

    def deviance(self, spectrum: np.ndarray) -> np.ndarray:
        """Minus twice the log-likelihood, with the scale profiled out."""
        xp = namespace(spectrum)
        variance, score, determinant = self._end_effects(spectrum)
        quadratic = xp.vecdot(self._sines, self._sines / spectrum) - xp.vecdot(variance, score**2)
        total = spectrum.shape[1] * xp.log(quadratic.clip(1e-9)) + xp.log(spectrum).sum(1)
        return (total + xp.log(determinant).sum(1))[:, None]
