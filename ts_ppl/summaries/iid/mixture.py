"""Quantiles with a mixture fitted to them: the first stage for data made of several clusters."""

from dataclasses import dataclass

import numpy as np

from ts_ppl.summaries.base import Encoding
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.iid.quantiles import Quantiles, masses

_TRIAL_STEPS, _FINAL_STEPS = 4, 8


def _starts(levels: np.ndarray, count: int) -> list[np.ndarray]:
    """Assignments of the quantiles to clusters: cut low, cut high, and nested around the median."""
    shares = [levels**0.6, levels**2, np.abs(2 * levels - 1)]
    return [
        np.minimum((share * count).astype(int), count - 1) == np.arange(count)[:, None] for share in shares
    ]


def _expect_maximise(
    points: np.ndarray, mass: np.ndarray, shares: np.ndarray, steps: int
) -> tuple[np.ndarray, ...]:
    """The log-likelihood, the clusters' new shares of the points, and their weights, means and variances."""
    for _ in range(steps):
        weight = shares @ mass + 1e-6
        mean = (shares * points) @ mass / weight
        logs = np.square(points - mean[..., None])
        variance = (shares * logs) @ mass / weight + 1e-7
        logs *= -0.5 / variance[..., None]
        logs += (np.log(weight) - np.log(variance) / 2)[..., None]
        top = logs.max(0)
        logs -= top
        shares = np.exp(np.maximum(logs, -30, out=logs), out=logs)
        total = shares.sum(0)
        shares /= total
    return (top + np.log(total)) @ mass, shares, np.stack([weight, mean, variance])


def _fit(points: np.ndarray, levels: np.ndarray, count: int) -> np.ndarray:
    """Weights, means and variances ``(3, clusters, data sets)``, sorted by mean, from the best start."""
    mass = masses(levels).astype(np.float32)
    starts = [(0.02 + 0.96 * start[:, None]).astype(np.float32) for start in _starts(levels, count)]
    trials = [
        _expect_maximise(points, mass, np.broadcast_to(s, (count, *points.shape)), _TRIAL_STEPS)
        for s in starts
    ]
    best = np.argmax([trial[0] for trial in trials], axis=0)
    shares = np.stack([trial[1] for trial in trials])[best, :, np.arange(len(points))].swapaxes(0, 1)
    fit = _expect_maximise(points, mass, np.ascontiguousarray(shares), _FINAL_STEPS)[2]
    return np.take_along_axis(fit, fit[1].argsort(0)[None], axis=1)


@dataclass(frozen=True, eq=False)
class MixtureQuantiles(Quantiles):
    """The same numbers as ``Quantiles``, which the second stage also sees as ``clusters`` normal components.

    A narrow component is known far more precisely than a smooth function of the quantiles can express.
    """

    effort = 0.1
    clusters: int = 2

    def _has_middle(self, block: Block) -> bool:
        return False  # the middle of a mixture may be a gap between its clusters

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        core, extra = super().encode(summary, block)
        location, spread = core[:, 0], np.exp(core[:, 1])
        points = ((block.domain.to_real(summary) - location[:, None]) / spread[:, None]).astype(np.float32)
        fits = [_fit(points[i : i + 512], self._levels, self.clusters) for i in range(0, len(points), 512)]
        weight, mean, variance = np.concatenate(fits, axis=-1).astype(float)
        sd = spread * np.sqrt(variance)
        fitted = np.concatenate([weight[1:], mean, np.log(sd), location + spread * mean]).T
        return Encoding(np.concatenate([core, fitted], axis=1), np.concatenate([extra, sd.T], axis=1))
