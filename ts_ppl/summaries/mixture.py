"""Quantiles with a mixture fitted to them: the first stage for data made of several clusters."""

from dataclasses import dataclass

import numpy as np

from ts_ppl.summaries.base import Encoding
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.quantiles import Quantiles, masses

_STEPS = 12


def _starts(levels: np.ndarray, count: int) -> list[np.ndarray]:
    """Assignments of the quantiles to clusters: cut low, cut high, and nested around the median."""
    shares = [levels**0.6, levels**2, np.abs(2 * levels - 1)]
    return [
        np.minimum((share * count).astype(int), count - 1) == np.arange(count)[:, None] for share in shares
    ]


def _expect_maximise(
    points: np.ndarray, mass: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihood, and ``(3, clusters, data sets)`` weights, means and variances, sorted by mean."""
    shares = np.broadcast_to((0.02 + 0.96 * start[:, None]).astype(np.float32), (len(start), *points.shape))
    for _ in range(_STEPS):
        weight = shares @ mass + 1e-6
        mean = (shares * points) @ mass / weight
        squares = np.square(points - mean[..., None])
        variance = (shares * squares) @ mass / weight + 1e-7
        logs = (np.log(weight) - np.log(variance) / 2)[..., None] - squares / (2 * variance[..., None])
        top = logs.max(0)
        shares = np.exp(np.maximum(logs - top, -30))
        total = shares.sum(0)
        shares /= total
    fit = np.take_along_axis(np.stack([weight, mean, variance]), mean.argsort(0)[None], axis=1)
    return (top + np.log(total)) @ mass, fit


@dataclass(frozen=True, eq=False)
class MixtureQuantiles(Quantiles):
    """The same numbers as ``Quantiles``, which the second stage also sees as ``clusters`` normal components.

    A narrow component is known far more precisely than a smooth function of the quantiles can express.
    """

    clusters: int = 2

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        core, extra = super().encode(summary, block)
        location, spread = core[:, 0], np.exp(core[:, 1])
        points = ((block.domain.to_real(summary) - location[:, None]) / spread[:, None]).astype(np.float32)
        mass, fits = masses(self._levels).astype(np.float32), []
        for first in range(0, len(points), 512):
            piece = points[first : first + 512]
            tries = [_expect_maximise(piece, mass, start) for start in _starts(self._levels, self.clusters)]
            likelihoods, found = map(np.stack, zip(*tries, strict=True))
            fits.append(np.take_along_axis(found, likelihoods.argmax(0)[None, None, None], axis=0)[0])
        weight, mean, variance = np.concatenate(fits, axis=-1).astype(float)
        sd = spread * np.sqrt(variance)
        fitted = np.concatenate([weight[1:], mean, np.log(sd), location + spread * mean]).T
        return Encoding(np.concatenate([core, fitted], axis=1), np.concatenate([extra, sd.T], axis=1))
