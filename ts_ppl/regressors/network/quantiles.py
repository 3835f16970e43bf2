"""A network for the quantiles of posteriors whose shape varies from one data set to the next.

Where a posterior has a long tail, its mean and its standard deviation rest on that tail, and say little about
where its bulk lies. Quantiles pass through any increasing map, so they are learned on a short-tailed scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from ts_ppl._core.seeds import generator
from ts_ppl._jax.descent import Schedule, Weights, dense, descend, initial_weights, perceptron
from ts_ppl.regressors.base import Examples, Guess, Rule, Task
from ts_ppl.regressors.columns import Scaler
from ts_ppl.regressors.links import Link

_SCORES = np.linspace(-3, 3, 13, dtype=np.float32)  # the normal scores of the quantiles that are learned
_HIDDEN, _SCHEDULE = [32, 32], Schedule(800, 512, 0.01)


def _knots(weights: Weights, features: Any, xp: Any) -> Any:
    """``(data sets, parameters, scores)``. Before training they are those of a normal posterior."""
    outputs = dense(weights[-1], perceptron(weights[:-1], features, xp))
    return outputs.reshape(len(features), -1, len(_SCORES)) + np.arcsinh(_SCORES)


def pinball(errors: Any, scores: np.ndarray) -> Any:
    """The loss of the quantiles at these normal ``scores``, weighted so that the outer ones count too."""
    return (abs(errors) / 2 + (ndtr(scores) - 0.5) * errors) * np.exp(scores**2 / 4)


def _risk(weights: Weights, batch: Sequence[Any]) -> Any:
    features, targets, importance = batch
    losses = pinball(targets[..., None] - _knots(weights, features, jnp), _SCORES)
    return 4 * importance @ losses.mean((1, 2)) / len(targets)


def _frame(link: Link, guess: Guess) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the scale on the link's scale. Near a bound, the scale is that of a log."""
    margin = np.minimum(1e-3 * guess.scale, (link.high - link.low) / 4)
    centre = link(np.clip(guess.centre, link.low + margin, link.high - margin))
    scale = guess.scale / link.inverse(centre)[1]
    return centre, np.where(np.isfinite(link.low) | np.isfinite(link.high), np.log1p(scale), scale)


def _features(link: Link, guess: Guess) -> np.ndarray:
    centre, scale = _frame(link, guess)
    return np.hstack([centre, np.log(scale), guess.known])


@dataclass(frozen=True, eq=False)
class QuantileNetwork:
    """From a guess to the posterior quantiles of the parameters in ``columns``."""

    columns: np.ndarray
    link: Link
    scaler: Scaler
    weights: tuple[np.ndarray, ...]

    @classmethod
    def fit(cls, rule: Rule, task: Task, columns: np.ndarray) -> "QuantileNetwork":
        link, parts = Link(task.low, task.high), (task.training, task.held_out)
        guesses = [rule.predict(examples.inputs) for examples in parts]
        draft = cls(columns, link, Scaler.fit(_features(link, guesses[0])), ())

        def arrays(examples: Examples, guess: Guess) -> list[np.ndarray]:
            features = draft.scaler.squashed(_features(link, guess))
            return [
                a.astype(np.float32)
                for a in (features, draft.reduced(guess, examples.targets), examples.weights)
            ]

        training, held_out = map(arrays, parts, guesses)
        rng = generator(task.seed, 9)
        weights = initial_weights(rng, [training[0].shape[1], *_HIDDEN, len(columns) * len(_SCORES)])
        return replace(draft, weights=tuple(descend(_risk, weights, (training, held_out), _SCHEDULE, rng)))

    def keeping(self, kept: np.ndarray) -> "QuantileNetwork":
        """The network for those of its columns that the mask ``kept`` marks."""
        last = self.weights[-1][:, np.repeat(kept, len(_SCORES))]
        return replace(self, columns=self.columns[kept], weights=(*self.weights[:-1], last))

    def reduced(self, guess: Guess, values: np.ndarray) -> np.ndarray:
        """Values of all the parameters, as those of ``columns`` on the scale that the network works on."""
        centre, scale = _frame(self.link, guess)
        return np.arcsinh(((self.link(values) - centre) / scale)[:, self.columns].clip(-1e9, 1e9))

    def _sorted_knots(self, guess: Guess) -> np.ndarray:
        features = self.scaler.squashed(_features(self.link, guess))
        return np.sort(_knots(list(self.weights), features, np).astype(float)) + 1e-6 * _SCORES

    def scores(self, guess: Guess, values: np.ndarray) -> np.ndarray:
        """The normal scores of ``values`` of all the parameters, for those in ``columns``."""
        knots, reduced = self._sorted_knots(guess), self.reduced(guess, values)[..., None]
        below = (knots[..., 1:-1] < reduced).sum(-1, keepdims=True)
        low, high = (np.take_along_axis(knots, below + step, -1) for step in (0, 1))
        return (_SCORES[below] + (reduced - low) / (high - low) * (_SCORES[1] - _SCORES[0]))[..., 0]

    def quantiles(self, guess: Guess, scores: np.ndarray) -> np.ndarray:
        """The inverse of ``scores``, for one score in each column."""
        knots, each = self._sorted_knots(guess), np.arange(len(self.columns))
        below = _SCORES[1:-1].searchsorted(scores)
        low, high = knots[:, each, below], knots[:, each, below + 1]
        reduced = low + (high - low) * (scores - _SCORES[below]) / (_SCORES[1] - _SCORES[0])
        real, scale = _frame(self.link, guess)
        real[:, self.columns] += scale[:, self.columns] * np.sinh(reduced.clip(-22, 22))
        return self.link.inverse(real)[0][:, self.columns]
