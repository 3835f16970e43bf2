"""Runs a method from start to verdict on any number of problems."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_memory
from ts_ppl.matching import starts
from ts_ppl.matching.correlation import loss_at
from ts_ppl.matching.derivatives import FORWARD_PARAMETERS
from ts_ppl.matching.generator import Generator
from ts_ppl.matching.harmonics import HarmonicSums
from ts_ppl.matching.kernels import Laplace
from ts_ppl.matching.problems import (
    ProblemStack,
    decorrelated_units,
    project,
    slice_directions,
    standardized_center_and_spread,
)
from ts_ppl.matching.samples import Noise, Samples
from ts_ppl.matching.solvers import Method, mirrored, orientation, preconditioner

LEVEL = 1e-4
# Large samples reject any real model. A distance this small is that of 0.5% of stray values.
NEGLIGIBLE_DISTANCE = 0.01

_TEST_FEATURES = HarmonicSums(count=5, width=1.5, decay=0.0)
_TEST_RIDGE = 0.01
_NUMBERS_PER_STACK = 2**16


class MatchFits(NamedTuple):
    """One row per problem."""

    theta: np.ndarray
    converged: np.ndarray
    identified: np.ndarray
    alike: np.ndarray
    distance: np.ndarray
    p_value: np.ndarray


@dataclass(frozen=True)
class Matcher:
    """A transform, a method and a seed, ready for samples."""

    generator: Generator
    method: Method
    seed: int

    def stack(self, group: Sequence[Samples]) -> ProblemStack:
        """Samples of one shape as a stack of problems."""
        x, *inputs = (np.stack(arrays) for arrays in zip(*group, strict=True))
        if isinstance(self.generator.noise, Noise):
            # Sorted files would otherwise pair small noise with small references.
            inputs[1] = inputs[1][:, np.random.default_rng([self.seed, 4]).permutation(inputs[1].shape[1])]
        return ProblemStack(x, tuple(inputs), self.generator, decorrelated_units(x), self.seed)

    def fit(self, problems: Iterable[Samples], theta: np.ndarray, *, restarts: bool = True) -> MatchFits:
        """Fits every problem from ``theta``, of shape ``(p,)``. It holds a few problems at a time."""
        positions: list[int] = []
        parts = []
        # Trial steps overflow and divide by zero as a matter of course; the solvers reject them.
        with np.errstate(all="ignore"):
            for group in self._groups(problems):
                positions.extend(group)
                stacked = self.stack(list(group.values()))
                parts.append(self._fit_stack(stacked, np.tile(theta, (len(group), 1)), restarts))
        return MatchFits(
            *(np.concatenate(field)[np.argsort(positions)] for field in zip(*parts, strict=True))
        )

    def _groups(self, problems: Iterable[Samples]) -> Iterator[dict[int, Samples]]:
        """Problems of equal shape, by position, in groups small enough to stay in the processor's cache."""
        waiting: dict[tuple[tuple[int, ...], ...], dict[int, Samples]] = {}
        parameters, columns = len(self.generator.layout.start), self.generator.columns
        numbers_per_row = max(slice_directions(columns).shape[1], parameters // 4)
        for position, problem in enumerate(problems):
            x, *inputs = problem
            rows = len(x) + len(inputs[0]) * self.generator.draws(*map(len, inputs))
            numbers = rows * columns * (4 + min(parameters, 2 * FORWARD_PARAMETERS))
            require_memory(40 * numbers, "The samples and their derivatives", "Pass subsamples.", DataError)
            shape = tuple(array.shape for array in problem)
            group = waiting.setdefault(shape, {})
            group[position] = problem
            if len(group) * rows * numbers_per_row >= _NUMBERS_PER_STACK:
                yield waiting.pop(shape)
        yield from waiting.values()

    def _fit_stack(self, problems: ProblemStack, theta: np.ndarray, restarts: bool) -> MatchFits:
        initial = problems.by_column.simulate(theta)
        if not np.isfinite(initial).all():
            raise ModelError(
                "The transform gives non-finite values at init. Choose an init at which it is defined for "
                "every reference sample."
            )
        initial_signs = orientation(initial)
        del initial
        theta, converged = self.method.fit(problems, starts.rough_fit(problems, theta)[0])
        test = two_sample_test(problems, theta)
        flexible = problems.layout.flexible
        flipped = mirrored(initial_signs, orientation(problems.by_column.simulate(theta)))
        if restarts and not flexible and len(rows := np.flatnonzero(~test.alike | flipped)):
            doubtful = problems.take(rows)
            other, other_converged = self.method.fit(doubtful, starts.restart(doubtful, theta[rows]))
            other_test = two_sample_test(doubtful, other)
            small = doubtful.subsampled
            gain = loss_at(Laplace(), small, theta[rows]) - loss_at(Laplace(), small, other)
            gain /= small.sampling_variance
            # Only a clear gain may overrule the user's start, and only a clear gain may mirror it.
            wins = (other_test.distance < test.distance[rows] / 2) & (gain > 1)
            upright = ~mirrored(initial_signs[rows], orientation(doubtful.by_column.simulate(other)))
            wins |= flipped[rows] & upright & other_test.alike & (gain > -1)
            for old, new in zip(
                (theta, converged, *test), (other, other_converged, *other_test), strict=True
            ):
                old[rows[wins]] = new[wins]
        identified = np.ones_like(converged)
        if not flexible:
            moves_samples = preconditioner(problems, theta, probe=False).any(axis=1)
            identified = moves_samples.sum(axis=1) == theta.shape[1]
        return MatchFits(theta, converged, identified, test.alike, *test)


class TwoSampleTest(NamedTuple):
    """Per problem: a chi-squared distance between the two samples, and its p-value."""

    distance: np.ndarray
    p_value: np.ndarray

    @property
    def alike(self) -> np.ndarray:
        return (self.p_value >= LEVEL) | (self.distance < NEGLIGIBLE_DISTANCE)


def two_sample_test(problems: ProblemStack, theta: np.ndarray) -> TwoSampleTest:
    """A smooth two-sample test along each direction, with Bonferroni's correction.

    Smooth features, unlike ranks, forgive discrete samples that are aligned almost but not exactly. The
    p-value errs on the high side, since ``theta`` was fitted to these samples.
    """
    x, y = problems.x, problems.simulate(theta)
    finite = np.isfinite(y).all(axis=(1, 2))
    y[~finite] = 0.0
    directions = slice_directions(x.shape[2])
    distance, p_value = np.zeros(len(x)), np.ones(len(x))
    for direction in directions.T:
        lines = [project(points, direction[:, None]) for points in (x, y)]
        center, spread = standardized_center_and_spread(lines[0])
        first, second = (_TEST_FEATURES.moments((line - center) / spread) for line in lines)
        distances, tails = [], []
        # Pooling by size makes much of a few strays in the smaller sample, and pooling equally makes much
        # of a region that it lacks. A mismatch must show under both.
        for share in {problems.share, 0.5}:
            variances, axes = np.linalg.eigh(first.pooled_covariance(second, share))
            gaps = ((first.mean - second.mean)[:, None] @ axes)[:, 0]
            distances.append((gaps**2 / (variances + _TEST_RIDGE)).sum(axis=1))
            weights = np.maximum(variances, 1e-12) / (variances + _TEST_RIDGE)
            tails.append(_tail(distances[-1] / problems.sampling_variance, weights))
        distance = np.maximum(distance, np.min(distances, axis=0))
        p_value = np.minimum(p_value, np.max(tails, axis=0) * directions.shape[1])
    return TwoSampleTest(np.where(finite, distance, np.inf), np.where(finite, p_value, 0.0))


def _tail(statistic: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The upper tail of a weighted sum of squared normals, by Wilson and Hilferty's cube root."""
    variance = 2 * (weights**2).sum(axis=1) / (9 * weights.sum(axis=1) ** 2)
    score = (np.cbrt(statistic / weights.sum(axis=1)) - 1 + variance) / np.sqrt(variance)
    return ndtr(-score)
