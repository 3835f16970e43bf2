"""Tests whether the transformed samples and the measurements could share one distribution."""

import math
from typing import NamedTuple

import numpy as np

from ts_ppl.matching.harmonics import Harmonics
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.units import slices, standardized_center_and_spread, times

LEVEL = 1e-4
# Large samples reject any real model. A distance this small is that of 0.5% of stray values.
NEGLIGIBLE_DISTANCE = 0.01

_FEATURES = Harmonics(count=5, width=1.5, decay=0.0)
_RIDGE = 0.01


class Likeness(NamedTuple):
    """Per problem: a chi-squared distance between the two samples, and its p-value."""

    distance: np.ndarray
    p_value: np.ndarray

    @property
    def alike(self) -> np.ndarray:
        return (self.p_value >= LEVEL) | (self.distance < NEGLIGIBLE_DISTANCE)


def likeness(problems: Problems, theta: np.ndarray) -> Likeness:
    """A smooth two-sample test along each direction, with Bonferroni's correction.

    Smooth features, unlike ranks, forgive discrete samples that are aligned almost but not exactly. The
    p-value errs on the high side, since ``theta`` was fitted to these samples.
    """
    x, y = problems.x, problems.simulate(theta)
    finite = np.isfinite(y).all(axis=(1, 2))
    y[~finite] = 0.0
    directions = slices(x.shape[2])
    distance, p_value = np.zeros(len(x)), np.ones(len(x))
    for direction in directions.T:
        lines = [times(points, direction[:, None]) for points in (x, y)]
        center, spread = standardized_center_and_spread(lines[0])
        first, second = (_FEATURES.moments((line - center) / spread) for line in lines)
        distances, tails = [], []
        # Pooling by size makes much of a few strays in the smaller sample, and pooling equally makes much
        # of a region that it lacks. A mismatch must show under both.
        for share in {problems.share, 0.5}:
            variances, axes = np.linalg.eigh(first.pooled_covariance(second, share))
            gaps = ((first.mean - second.mean)[:, None] @ axes)[:, 0]
            distances.append((gaps**2 / (variances + _RIDGE)).sum(axis=1))
            weights = np.maximum(variances, 1e-12) / (variances + _RIDGE)
            tails.append(_tail(distances[-1] / problems.sampling_variance, weights))
        distance = np.maximum(distance, np.min(distances, axis=0))
        p_value = np.minimum(p_value, np.max(tails, axis=0) * directions.shape[1])
    return Likeness(np.where(finite, distance, np.inf), np.where(finite, p_value, 0.0))


def _tail(statistic: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The upper tail of a weighted sum of squared normals, by Wilson and Hilferty's cube root."""
    variance = 2 * (weights**2).sum(axis=1) / (9 * weights.sum(axis=1) ** 2)
    score = (np.cbrt(statistic / weights.sum(axis=1)) - 1 + variance) / np.sqrt(variance)
    return np.array([math.erfc(value / math.sqrt(2)) / 2 for value in score])
