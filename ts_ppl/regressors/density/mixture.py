"""An autoregressive mixture density network.

Each coordinate is a mixture of normals, given the features and the coordinates before it. One small network
serves all the coordinates, so they share what they have in common. The density is exact, and a draw takes one
pass for each coordinate. The same functions run in JAX for training and in NumPy afterwards.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ts_ppl._core.arrays import namespace
from ts_ppl._jax.descent import Arrays, Weights, dense, initial_weights, perceptron, silu

_CONTEXT_WIDTH = 64
_MOST_SLOPES = 16  # coordinates, up to which the slopes on the earlier ones depend on the features directly
_LOG_SD_RANGE = (-6.0, 3.0)
WORST_SCORE = -15.0  # of a coordinate's log density
_BYPASS_PRICE = 3.0
_LEAST_MASS = 1e-6  # single precision cannot resolve less


def mixture_weights(rng: np.random.Generator, features: int, dimension: int, large: bool) -> Weights:
    """Those of a network that gives about a standard normal: two embedding layers, then four more."""
    width, components = (64, 8) if large else (32, 4)
    slopes = dimension * (dimension - 1) // 2 if dimension <= _MOST_SLOPES else 0
    to_context = np.zeros((_CONTEXT_WIDTH + features + 1, width + 2 * dimension + slopes))
    to_context[:_CONTEXT_WIDTH, :width] = rng.normal(size=(_CONTEXT_WIDTH, width)) / (2 * _CONTEXT_WIDTH**0.5)
    first = rng.normal(size=(2 * dimension + 2, width)) * min(2 / dimension**0.5, 1.5) * (1 if large else 0.7)
    last = np.zeros((width + dimension, 3 * components))
    weights = [
        *initial_weights(rng, [features, _CONTEXT_WIDTH, _CONTEXT_WIDTH], last_is_zero=False),
        to_context,
        first,
        *initial_weights(rng, [width, width], last_is_zero=False),
        last,
    ]
    return [matrix.astype(np.float32) for matrix in weights]


def widened(weights: Weights, log_factors: np.ndarray) -> Weights:
    """The same network with wider components in each coordinate."""
    last, components = weights[-1].copy(), weights[-1].shape[1] // 3
    last[-len(log_factors) :, components : 2 * components] += log_factors[:, None]
    return [*weights[:-1], last]


class Embedding(NamedTuple):
    """What the network makes of each data set, before any coordinate is known: (..., D, data sets).

    Here and below, the data sets and their draws run along the memory, where the arithmetic is fastest.
    """

    hidden: Any
    shift: Any
    log_scale: Any
    slopes: Any  # on each earlier coordinate

    @classmethod
    def of(cls, weights: Weights, features: Any, own: Any) -> "Embedding":
        """``own`` (data sets, D, 2) holds what the features say of each coordinate alone."""
        xp, first, size = namespace(features), weights[3], own.shape[1]
        embedded = xp.concatenate([perceptron(weights[:2], features, xp), features], axis=1)
        cuts = np.cumsum([first.shape[1], size, size])
        hidden, shift, log_scale, slopes = xp.split(dense(weights[2], embedded).T, cuts)
        by_own = (first[-2:].T @ own.T.reshape(2, -1)).reshape(-1, *shift.shape)
        hidden = hidden[:, None] + first[size:-2].T[..., None] + by_own
        if not len(slopes):
            return cls(hidden, shift, log_scale, xp.zeros_like(shift)[None])
        places = np.eye(size**2, dtype=np.float32)[:, np.flatnonzero(np.tri(size, k=-1).T)]
        return cls(hidden, shift, log_scale, (0.3 * places @ slopes).reshape(size, size, -1))


class Mixture(NamedTuple):
    """Arrays (components, coordinates, data sets, draws)."""

    means: Any
    log_sds: Any
    logits: Any

    @classmethod
    def of(cls, weights: Weights, embedding: Embedding, earlier: Any, columns: slice) -> "Mixture":
        """For the coordinates in ``columns``, given the first k: ``earlier`` (k, columns, data sets, draws).

        Those that do not come before a column are zero there.
        """
        xp, (*_, first, second, last) = namespace(earlier), weights
        (known, *shape), width = earlier.shape, first.shape[1]
        start, shift, log_scale, slopes = (part[..., columns, :, None] for part in embedding)
        earlier = earlier.clip(-6, 6)
        hidden = (first[:known].T @ earlier.reshape(known, math.prod(shape))).reshape(width, *shape)
        hidden += start
        hidden = silu(hidden.reshape(width, -1), xp)
        change = second[:-1].T @ hidden
        change += second[-1][:, None]
        hidden += silu(change, xp)
        outputs = (last[:width].T @ hidden).reshape(3, -1, *shape)
        # Components that start apart can part further. Together they start as a standard normal.
        count = outputs.shape[1]
        initial = np.zeros((3, count, 1), np.float32)
        initial[0, :, 0], initial[1] = 0.4 * special.ndtri((np.arange(count) + 0.5) / count), -0.07
        outputs += (last[width:][columns].T.reshape(3, count, -1) + initial)[..., None, None]
        shift = shift + (slopes[:known] * earlier).sum(0)
        means = shift + xp.exp(log_scale.clip(*_LOG_SD_RANGE)) * outputs[0]
        return cls(means, (outputs[1] + log_scale).clip(*_LOG_SD_RANGE), outputs[2])

    def _mass(self, low: Any, high: Any) -> Any:
        """Of each component, between two ends."""
        xp = namespace(self.means)
        erf, rate = special.erf if xp is np else jax.lax.erf, xp.exp(-self.log_sds) * 0.5**0.5
        return (erf((high - self.means) * rate) - erf((low - self.means) * rate)) / 2

    def _shares(self) -> Any:
        xp = namespace(self.logits)
        odds = xp.exp(xp.clip(self.logits, -30, 30))
        return odds / odds.sum(0)

    def log_density(self, points: Any, ends: Any = None, half_steps: Any = None) -> Any:
        """Of each coordinate. Every component is cut off at the two ``ends``.

        A coordinate with a positive half step is discrete, and has the probability of the step around it.
        """
        xp = namespace(self.means)
        squares = xp.square((points - self.means) * xp.exp(-self.log_sds))
        # Quadratic to ten sds and linear beyond, so that one wild simulation cannot wreck a step.
        terms = (
            -xp.minimum(squares, 20 * xp.sqrt(xp.maximum(squares, 100)) - 100) / 2 - self.log_sds - 0.9189385
        )
        if half_steps is not None:
            mass = xp.maximum(self._mass(points - half_steps, points + half_steps), 0)
            terms = xp.where(half_steps > 0, xp.log(mass + _LEAST_MASS**2), terms)
        shares = self._shares()
        if ends is not None:
            shares = shares / (self._mass(*ends) + _LEAST_MASS)
        top = terms.max(0) if xp is np else jax.lax.stop_gradient(terms.max(0))
        return top + xp.log((shares * xp.exp(terms - top)).sum(0))

    def cdf(self, points: np.ndarray, ends: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return (self._shares() * self._mass(ends[0], points) / (self._mass(*ends) + _LEAST_MASS)).sum(0)

    def draw(self, rng: np.random.Generator, ends: tuple[np.ndarray, np.ndarray] | None) -> np.ndarray:
        shape, reached = self.means.shape[1:], np.exp(self.logits.clip(-30, 30)).reshape(len(self.means), -1)
        for k in range(1, len(reached)):
            reached[k] += reached[k - 1]
        count = reached.shape[1]
        passed = reached[:-1] < reached[-1] * rng.random(count, np.float32)
        chosen = passed.sum(0, np.uint8).astype(int) * count + np.arange(count)
        mean, sd = self.means.take(chosen), np.exp(self.log_sds.take(chosen))
        normal = rng.standard_normal(count, np.float32)
        if ends is not None:
            low, high = ((end.ravel() - mean) / sd for end in ends)
            outside = np.flatnonzero((normal < low) | (normal > high))
            # By symmetry the interval is moved to the lower tail, where the distribution function is precise.
            side = np.where(low[outside] > 0, -1, 1)
            first, last = (special.ndtr(side * end[outside].astype(float)) for end in (low, high))
            again = side * special.ndtri(first + rng.random(len(outside)) * (last - first))
            normal[outside] = again.clip(low[outside], high[outside])
        return (mean + sd * normal).reshape(shape)


@dataclass(frozen=True)
class Deviance:
    """The objective: minus the mean log density of a coordinate, and a group lasso on the features.

    A batch holds the features, ``own``, the points, their ends, half steps, weights and the lasso's weight.
    """

    bounded: bool
    discrete: bool

    def log_densities(self, weights: Weights, batch: Arrays) -> Any:
        """(examples, D)."""
        features, own, *rest, _, _ = batch
        points, low, high, half_steps = (array.T[..., None] for array in rest)
        before = np.tri(len(points), k=-1, dtype=np.float32).T[..., None, None]
        earlier = points[:, None] * before
        mixture = Mixture.of(weights, Embedding.of(weights, features, own), earlier, slice(None))
        ends = (low, high) if self.bounded else None
        return mixture.log_density(points, ends, half_steps if self.discrete else None)[..., 0].T

    def on_held_out(self, weights: Weights, batch: Arrays) -> Any:
        """For held-out examples, of which a few wild ones should not choose the network."""
        return -(batch[-2] * self.log_densities(weights, batch).clip(WORST_SCORE).mean(1)).mean()

    def __call__(self, weights: Weights, batch: Arrays) -> Any:
        # A feature that bypasses the hidden layers overfits the most readily.
        groups = weights[0][:-1], _BYPASS_PRICE * weights[2][_CONTEXT_WIDTH:-1]
        lasso = sum(jnp.sqrt(jnp.square(rows).sum(1) + 1e-6).sum() for rows in groups)
        return batch[-1][0] * lasso - (batch[-2] * self.log_densities(weights, batch).mean(1)).mean()
