"""Local coordinates: where in parameter space a data set lies, and how it departs from its neighbours.

Summaries of precise data vary far more with the parameters than with the noise. Once their smooth trend is
taken out, what is left is the part that can still improve an estimate, or show that the data are atypical.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ts_ppl._core.arrays import squash
from ts_ppl._core.least_squares import WeightedRidge
from ts_ppl.regressors.base import Guess
from ts_ppl.regressors.columns import Scaler, highest_degree, polynomials
from ts_ppl.regressors.error_scale import fit_log_scale
from ts_ppl.regressors.links import Link


class LocalCoordinates(NamedTuple):
    """Single-precision arrays ``(data sets, k)``."""

    position: np.ndarray  # the estimate, scaled
    basis: np.ndarray  # smooth functions of the position, constant first
    departures: np.ndarray  # of each core summary from its trend, in local standard deviations
    whitened: np.ndarray  # the departures' principal components, largest first, of unit variance


@dataclass(frozen=True, eq=False)
class PositionBasis:
    """The position of a guess, and a polynomial basis over it."""

    link: Link
    scaler: Scaler
    degree: int

    @classmethod
    def fit(cls, guess: Guess, link: Link, terms: int) -> "PositionBasis":
        scaler = Scaler.fit(cls._real(guess, link))
        return cls(link, scaler, highest_degree(len(scaler.columns), terms))

    @staticmethod
    def _real(guess: Guess, link: Link) -> np.ndarray:
        # A centre near or past a bound is moved a fraction of its error inside, where the link is finite.
        margin = np.minimum(0.05 * guess.scale, (link.high - link.low) / 4)
        return np.hstack([link(np.clip(guess.centre, link.low + margin, link.high - margin)), guess.known])

    def position(self, guess: Guess) -> np.ndarray:
        return self.scaler.squashed(self._real(guess, self.link))

    def __call__(self, guess: Guess) -> tuple[np.ndarray, np.ndarray]:
        position = self.position(guess)
        basis = polynomials(np.tanh(position / 2.5), self.degree, chebyshev=True)
        return position, np.concatenate([basis, position], axis=1)


@dataclass(frozen=True, eq=False)
class Detrender:
    """The smooth trend and spread of the core summaries over the position, and a whitening of the rest."""

    positions: PositionBasis
    scaler: Scaler
    trend: np.ndarray
    log_spread: np.ndarray
    least_spread: np.ndarray
    rotation: np.ndarray

    @classmethod
    def fit(cls, core: np.ndarray, guess: Guess, link: Link) -> "Detrender":
        rows = slice(None, None, -(-len(core) // 16_000))
        core, guess = core[rows], guess.take(rows)
        positions, scaler = PositionBasis.fit(guess, link, min(60, len(core) // 40)), Scaler.fit(core)
        basis, values = positions(guess)[1], scaler.squashed(core)
        solver = WeightedRidge(basis.astype(float), np.ones(len(core)), 1e-9)
        trend = solver.solve(values)
        residuals = values - basis @ trend
        stiff = WeightedRidge(basis, np.ones(len(core)), 1e-3)
        log_spread = fit_log_scale(basis, stiff, residuals.astype(np.float32), steps=1).astype(np.float32)
        # The floor keeps a summary that is tied or exactly predictable from having huge departures.
        least = np.maximum(0.1 * np.sqrt(np.square(residuals).mean(0)), 1e-5).astype(np.float32)
        detrender = cls(
            positions, scaler, trend, log_spread, least, np.eye(values.shape[1], dtype=np.float32)
        )
        departures = detrender(core, guess).departures
        variances, vectors = np.linalg.eigh((departures.T @ departures).astype(float) / len(core))
        kept = np.flatnonzero(variances > 1e-4)[::-1]
        rotation = (vectors[:, kept] / np.sqrt(variances[kept])).astype(np.float32)
        return cls(positions, scaler, trend, log_spread, least, rotation)

    def __call__(self, core: np.ndarray, guess: Guess) -> LocalCoordinates:
        position, basis = self.positions(guess)
        residuals = (self.scaler.squashed(core) - basis @ self.trend).astype(np.float32)
        spread = np.maximum(np.exp(np.minimum(basis @ self.log_spread, 3)), self.least_spread)
        departures = squash(residuals / spread, 4.0)
        return LocalCoordinates(position, basis, departures, squash(departures @ self.rotation, 4.0))
