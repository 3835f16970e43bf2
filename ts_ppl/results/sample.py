"""One data set's weighted draws, with their summaries and diagnostics."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from statistics import NormalDist
from typing import Any, NamedTuple, Protocol

import numpy as np

from ts_ppl._core.domain import Domain, nearest_turn
from ts_ppl._core.labels import Shapes, flatten
from ts_ppl.batching.batch import Group
from ts_ppl.model.problem import Problem

# Before draws are dropped, quantiles are worked out from all of them: those of the usual intervals, and
# others at even steps of the normal score, between which the rest are interpolated.
_PROBS = (0.0, 0.5, 0.68, 0.8, 0.89, 0.9, 0.94, 0.95, 0.98, 0.99, 0.998, 0.999)
_NORMAL = NormalDist()
_LEVELS = np.unique(
    np.round(
        [(1 + sign * prob) / 2 for prob in _PROBS for sign in (-1, 1)]
        + [_NORMAL.cdf(score) for score in (-7, *np.linspace(-4.5, 4.5, 37), 7)],
        12,
    )
)
_SCORES = np.array([_NORMAL.inv_cdf(level) for level in _LEVELS])
_FAR = 4  # sds from the mean


class MeanAndSd(NamedTuple):
    """Of each entry."""

    mean: np.ndarray
    sd: np.ndarray
    tail_share: np.ndarray  # of the variance, from far draws: 0.001 if normal, and 0.17 if exponential

    @property
    def heavy_tailed(self) -> np.ndarray:
        return self.tail_share > 1 / 3


def gathered_angles(values: np.ndarray, weights: np.ndarray, centres: Mapping[int, float]) -> np.ndarray:
    """A copy of ``values`` (S, entries) in which each angle's draws lie around their mean direction.

    So the usual summaries hold for them. ``centres`` has the middle of each angle's support, by entry. The
    mean lies in the support, but draws and intervals may run past its ends.
    """
    values = values.copy()
    for entry, centre in centres.items():
        angles = np.nan_to_num(values[:, entry])
        angles = nearest_turn(angles, np.angle(weights @ np.exp(1j * angles)))
        mean = weights @ angles
        values[:, entry] = angles + (nearest_turn(mean, centre) - mean)
    return values


def angle_centres(domains: Mapping[str, Domain], shapes: Shapes) -> dict[int, float]:
    """For each entry that is an angle, the middle of its support."""
    middles = {
        name: np.broadcast_to((d.low + d.high) / 2 if (d := domains[name]).circular else np.nan, shape)
        for name, shape in shapes.items()
    }
    return {i: centre for i, centre in enumerate(flatten(middles, shapes).tolist()) if not np.isnan(centre)}


def target_domains(problem: Problem) -> dict[str, Domain]:
    return {name: problem.domain(name) for name in problem.targets}


def target_shapes(problem: Problem) -> Shapes:
    """The sites that a result reports, in the order of their entries."""
    return {name: problem.sites[name].shape for name in problem.targets}


def with_holes(values: np.ndarray, mask: np.ndarray | bool) -> np.ndarray:
    return values if np.all(mask) else np.where(mask, values, np.nan)


class GroupLikelihood(Protocol):
    """What the exports need from the method that made a sample."""

    @property
    def group(self) -> Group: ...

    @property
    def coordinates(self) -> Any:
        """What the entries of a point stand for."""

    def pointwise(self, name: str, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log-likelihood (P, M, *observations) at one data site, for ``points`` (P, M, dimension)."""

    def log_priors(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log prior (P, M, sites) of each continuous latent site."""


@lru_cache(maxsize=8)
def _shuffled(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)


@dataclass(frozen=True, eq=False)
class Sample:
    """Draws for the data set at position ``member`` in the likelihood's group.

    Attributes:
        points: Where the likelihood was evaluated, (S, dimension).
        values: The targets' entries side by side, (S, entries).
        weights: They sum to one, (S,).
        reason: Why the sample is not reliable; empty if it is.
        chains: For Markov chains, how many lie one after another in the draws; otherwise 0.
        stats: The sampler's record of each draw.
    """

    likelihood: GroupLikelihood
    member: int
    method: str
    points: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    ess: float
    diagnostics: dict[str, float]
    reason: str = ""
    chains: int = 0
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    stored_quantiles: np.ndarray | None = None  # (levels, entries), from before any thinning

    @cached_property
    def moments(self) -> MeanAndSd:
        # Impossible draws may hold NaN, and centring keeps the digits of values such as 1e9 + x.
        (columns, weights), origin = self._with_weight(), self.values[self.weights.argmax()]
        with np.errstate(all="ignore"):
            centred = columns - origin[:, None]
            shift = centred @ weights
            squares = (centred - shift[:, None]) ** 2
            variance = squares @ weights
            far = (squares * (squares > _FAR**2 * variance[:, None])) @ weights
            return MeanAndSd(
                origin + shift, np.sqrt(variance), np.where(variance == np.inf, 1, far / variance)
            )

    def _with_weight(self) -> tuple[np.ndarray, np.ndarray]:
        """The draws that have weight, as (entries, S), and their weights."""
        columns, positive = np.ascontiguousarray(self.values.T), self.weights > 0
        return (
            (columns, self.weights)
            if positive.all()
            else (columns.compress(positive, 1), self.weights[positive])
        )

    def quantiles(self, levels: list[float]) -> np.ndarray:
        """For each level and entry, the least draw at which the cumulative weight reaches the level."""
        if self.stored_quantiles is None:
            return self._quantiles(np.round(levels, 12))
        scores = [_NORMAL.inv_cdf(min(max(round(level, 12), 1e-12), 1 - 1e-12)) for level in levels]
        shares, below = np.modf(np.interp(scores, _SCORES, np.arange(len(_SCORES))))
        low, high = self.stored_quantiles[[below.astype(int), np.ceil(below + shares).astype(int)]]
        with np.errstate(invalid="ignore"):
            return np.where(high > low, low + shares[:, None] * (high - low), low)

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        columns, weights = self._with_weight()
        result = np.empty((len(levels), len(columns)))
        for entry, (column, order) in enumerate(zip(columns, columns.argsort(1), strict=True)):
            result[:, entry] = column[order[weights.take(order[:-1]).cumsum().searchsorted(levels - 1e-12)]]
        return result

    def observed(self) -> dict[str, np.ndarray]:
        """The data by site, with NaN where they are masked."""
        group = self.likelihood.group
        return {
            name: with_holes(*group.observation(name, self.member)[:2]) for name in group.problem.observed
        }

    def log_likelihood(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Of each observation at one site, at the draws with these indices: (draws, *observations)."""
        terms = self.likelihood.pointwise(name, np.array([self.member]), self.points[None, indices])[0]
        return terms[:, self.likelihood.group.true_rows(name, self.member)]

    def resampled(self, count: int) -> np.ndarray:
        """The indices of ``count`` equally weighted draws. Chains keep their order."""
        if self.chains:
            return np.arange(count) * len(self.weights) // count
        # Shuffled first: a regular stride through quasi-random points would cover only part of the space.
        order = _shuffled(len(self.weights))
        reached = self.weights.take(order).cumsum()
        return order.repeat(np.diff((reached * (count / reached[-1]) + 0.5).astype(int), prepend=0))

    def thinned(self, count: int) -> "Sample":
        """At most ``count`` draws, with the moments and the quantiles of all of them."""
        if count >= len(self.weights):
            return self
        count -= count % max(self.chains, 1)
        kept = self.resampled(count)
        thin = replace(
            self,
            points=self.points.take(kept, 0),
            values=self.values.take(kept, 0),
            weights=np.broadcast_to(1 / count, count),
            stats={name: record[kept] for name, record in self.stats.items()},
            stored_quantiles=self._quantiles(_LEVELS),
        )
        vars(thin)["moments"] = self.moments
        return thin
