"""The proposal for importance sampling: a mixture of Student t distributions in unconstrained space."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ts_ppl.inference.search.modes import Modes

_MOST_COMPONENTS = 24


def _degrees_of_freedom(dimension: int) -> float:
    """Heavy tails cost more of the effective size in many dimensions, so they are lighter there."""
    return 4.0 + dimension / 2


def standard_draws(count: int, dimension: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Standard t draws (count, dimension) and their log density up to a constant.

    They come from scrambled Sobol points, which beat independent ones.
    """
    from scipy.special import chdtri, ndtri
    from scipy.stats import qmc

    levels = qmc.Sobol(dimension + 1, rng=rng).random_base2(math.ceil(math.log2(count)))[:count] + 2.0**-31
    freedom = _degrees_of_freedom(dimension)
    draws = ndtri(levels[:, 1:]) * np.sqrt(freedom / chdtri(freedom, levels[:, :1]))
    return np.asfortranarray(draws), -(freedom + dimension) / 2 * np.log1p((draws**2).sum(1) / freedom)


def normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max(0))
    return weights / weights.sum(0)


def _tempered(log_weights: np.ndarray, size: float) -> np.ndarray:
    """The weights to the largest power, up to 1, at which their effective size is still ``size``."""
    low, high, power = -40.0, 0.0, 0.0
    for _ in range(12):
        weights = normalised(log_weights * 2.0**power)
        if (weights**2).sum() * size > 1:
            high = power
        elif power == 0:
            break
        else:
            low = power
        power = (low + high) / 2
    return weights


@dataclass(frozen=True, eq=False)
class StudentMixture:
    """``shares`` (K,), ``centres`` (K, d), and ``scales`` (K, d, d), the roots of the scale matrices."""

    shares: np.ndarray
    centres: np.ndarray
    scales: np.ndarray

    @classmethod
    def around(cls, modes: Modes) -> "StudentMixture":
        # The root evens out the shares: a light mode far away matters more to the mean than its mass says.
        shares = normalised(modes.log_masses / 2) if len(modes.maxima) > 1 else np.ones(1)
        return cls(shares, modes.centres.points, modes.centres.scales)

    @cached_property
    def _inverses(self) -> np.ndarray:
        return np.linalg.inv(self.scales)

    def _terms(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each component's log density times its share, up to a constant, and squared distance: (K, S)."""
        dimension, columns = points.shape[1], np.ascontiguousarray(points.T)
        freedom = _degrees_of_freedom(dimension)
        pairs = zip(self._inverses, self.centres, strict=True)
        squares = np.stack([np.square(inverse @ (columns - c[:, None])).sum(0) for inverse, c in pairs])
        log_factors = np.log(self.shares) - np.linalg.slogdet(self.scales)[1]
        return log_factors[:, None] - (freedom + dimension) / 2 * np.log(1 + squares / freedom), squares

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """With its constant."""
        freedom, half = _degrees_of_freedom(points.shape[1]), points.shape[1] / 2
        constant = (
            math.lgamma(freedom / 2 + half) - math.lgamma(freedom / 2) - half * math.log(freedom * math.pi)
        )
        return np.logaddexp.reduce(self._terms(points)[0]) + constant

    def draw(self, standard: np.ndarray, log_density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points (S, d) and their log density up to a constant, from standard draws and theirs."""
        if len(self.shares) == 1:
            return (self.scales[0] @ standard.T + self.centres.T).T, log_density
        counts = np.diff(np.round(np.cumsum(self.shares) * len(standard)).astype(int), prepend=0)
        used = counts > 0
        actual = StudentMixture(counts[used] / len(standard), self.centres[used], self.scales[used])
        parts = np.split(standard, np.cumsum(counts[used])[:-1])
        points = np.concatenate(
            [c + z @ s.T for c, s, z in zip(actual.centres, actual.scales, parts, strict=True)]
        )
        terms = actual._terms(points)[0]
        top = terms.max(0)
        return points, top if len(terms) == 1 else top + np.log(np.exp(terms - top).sum(0))

    @np.errstate(all="ignore")
    def adapted(self, points: np.ndarray, log_weights: np.ndarray) -> "StudentMixture":
        """A mixture nearer to the weighted points, with new components where the weights are largest."""
        possible = np.isfinite(log_weights)
        points, log_weights = points[possible], log_weights[possible]
        dimension = points.shape[1]
        weights = _tempered(log_weights, min(20 * (dimension + 2), len(points) / 4))
        size = 1 / (weights**2).sum()
        # Each component needs enough effective draws to fit its scale matrix.
        room = min(int(size / (4 * (dimension + 2))), _MOST_COMPONENTS) - len(self.shares)
        mixture = self._seeded(points, weights, min(room, 3)) if room > 0 else self
        # Squaring a little leans the fit towards the heavy weights, which is where the variance comes from.
        weights = weights * np.minimum(weights * size, 10) ** 0.25
        kept = weights > 1e-3 / len(weights)
        for _ in range(5):
            mixture = mixture._refitted(points[kept], weights[kept] / weights[kept].sum())
        return mixture

    def _seeded(self, points: np.ndarray, weights: np.ndarray, count: int) -> "StudentMixture":
        mixture = self
        for _ in range(count):
            terms, squares = mixture._terms(points)
            new = np.argmax(weights * np.minimum(squares.min(0), 4 * points.shape[1]))
            mixture = StudentMixture(
                np.append(0.9 * mixture.shares, 0.1),
                np.concatenate([mixture.centres, points[None, new]]),
                np.concatenate([mixture.scales, mixture.scales[None, terms[:, new].argmax()]]),
            )
        return mixture

    def _refitted(self, points: np.ndarray, weights: np.ndarray) -> "StudentMixture":
        """One weighted EM step, shrunk towards the present components where they have few draws."""
        dimension = points.shape[1]
        freedom = _degrees_of_freedom(dimension)
        terms, squares = self._terms(points)
        responsibilities = normalised(terms) * weights
        masses = responsibilities.sum(1) + 1e-100
        sizes = masses**2 / ((responsibilities**2).sum(1) + 1e-200)
        em_weights = responsibilities / masses[:, None] * (freedom + dimension) / (freedom + squares)
        centres, scales = self.centres.copy(), self.scales.copy()
        for k, trust in enumerate(sizes / (sizes + dimension + 2)):
            # In the component's coordinates, so that very unequal scales do not spoil the factorisation.
            local = (points - self.centres[k]) @ self._inverses[k].T
            shift = trust * em_weights[k] @ local / (em_weights[k].sum() + 1e-100)
            local -= shift
            scatter = 1.1 * (local.T * em_weights[k]) @ local
            centres[k] += scales[k] @ shift
            scales[k] = scales[k] @ np.linalg.cholesky(trust * scatter + (1 - trust) * np.eye(dimension))
        # No component is dropped: it may be all that covers a mode.
        return StudentMixture(0.9 * masses / masses.sum() + 0.1 / len(masses), centres, scales)
