"""Bounded, smooth features of samples in standard units: waves in the angle ``2 arctan(t / width)``.

A few of them span the scores of light- and heavy-tailed densities alike, and all level off far from the data,
so an outlier has bounded influence.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ts_ppl.matching.problems import project, slice_directions


class FeatureMoments(NamedTuple):
    mean: np.ndarray
    products: np.ndarray

    def pooled_covariance(self, other: "FeatureMoments", share: float) -> np.ndarray:
        """The covariance of a mixture that draws ``share`` from this sample and the rest from ``other``."""
        mean, products = (
            share * mine + (1 - share) * theirs for mine, theirs in zip(self, other, strict=True)
        )
        return products - mean[..., None] * mean[:, None]


@dataclass(frozen=True)
class HarmonicSums:
    """``count`` cosines and sines along each direction; wave ``k`` has amplitude ``k ** -decay``."""

    count: int
    width: float
    decay: float

    def size(self, columns: int) -> int:
        """The number of features."""
        return 2 * self.count * slice_directions(columns).shape[1]

    def _waves(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = slice_directions(points.shape[2])
        along = np.clip(project(points, directions) / self.width, -1e100, 1e100)
        bell = 2 / (1 + along**2)
        turn = (bell - 1) + 1j * (bell * along)
        waves = np.empty((*turn.shape, self.count), dtype=complex)
        power = turn / np.sqrt(directions.shape[1])
        for index in range(self.count):
            np.multiply(power, (index + 1.0) ** -self.decay, out=waves[..., index])
            power *= turn
        return waves, bell / self.width

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """The features of points of shape ``(b, m, d)``: shape ``(b, m, size)``."""
        return self._waves(points)[0].view(np.float64).reshape(*points.shape[:2], -1)

    def with_slopes(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features, and the derivative of each along its own direction."""
        waves, rate = self._waves(points)
        slopes = waves * (1j * np.arange(1, self.count + 1))
        slopes *= rate[..., None]
        shape = (*points.shape[:2], -1)
        return waves.view(np.float64).reshape(shape), slopes.view(np.float64).reshape(shape)

    def directions(self, columns: int) -> np.ndarray:
        """Each feature's direction: shape ``(size, d)``."""
        return np.repeat(slice_directions(columns).T, 2 * self.count, axis=0)

    def chunks(self, points: np.ndarray) -> Iterator[slice]:
        """Runs of rows whose features take little memory."""
        step = max(2**19 // self.size(points.shape[2]), 256)
        return (slice(first, first + step) for first in range(0, points.shape[1], step))

    def response(self, points: np.ndarray, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean features, and their rates ``(b, size, p)`` as points move at ``(b, m, d, p)``."""
        count, size, columns, parameters = velocity.shape
        total = rates = np.zeros(())
        for rows in self.chunks(points):
            features, slopes = self.with_slopes(points[:, rows])
            total = total + np.ones(features.shape[1]) @ features
            rates = rates + slopes.mT @ velocity[:, rows].reshape(count, -1, columns * parameters)
        by_column = rates.reshape(count, -1, columns, parameters)
        return total / size, np.einsum("bfdp,fd->bfp", by_column, self.directions(columns)) / size

    def moments(self, points: np.ndarray) -> FeatureMoments:
        """The features' means and mean products."""
        total = products = np.zeros(())
        for rows in self.chunks(points):
            features = self(points[:, rows])
            total = total + np.ones(features.shape[1]) @ features
            products = products + features.mT @ features
        return FeatureMoments(total / points.shape[1], products / points.shape[1])


# Chosen on simulated Gaussian, Laplace, Cauchy, Student and gamma samples; nearby values do as well.
SCORE_BASIS = HarmonicSums(count=8, width=2.4, decay=2.0)
