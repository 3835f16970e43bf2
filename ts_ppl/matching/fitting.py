"""Runs a method from start to verdict on any number of problems."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl.matching import samples, start
from ts_ppl.matching.derivatives import FORWARD_PARAMETERS
from ts_ppl.matching.frame import local_frame, mirrored, orientation
from ts_ppl.matching.generator import Generator
from ts_ppl.matching.kernels import Laplace
from ts_ppl.matching.likeness import likeness
from ts_ppl.matching.method import Method
from ts_ppl.matching.noise import Noise
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.ratio import loss_at
from ts_ppl.matching.units import slices, standard_units

# One problem's samples: (x, z) or (x, z, w).
Samples = tuple[np.ndarray, ...]

_NUMBERS_PER_STACK = 2**16


class Fits(NamedTuple):
    """One row per problem."""

    theta: np.ndarray
    converged: np.ndarray
    identified: np.ndarray
    alike: np.ndarray
    distance: np.ndarray
    p_value: np.ndarray


@dataclass(frozen=True)
class Fitter:
    """A transform, a method and a seed, ready for samples."""

    generator: Generator
    method: Method
    seed: int

    def stack(self, group: Sequence[Samples]) -> Problems:
        """Samples of one shape as a stack of problems."""
        x, *inputs = (np.stack(arrays) for arrays in zip(*group, strict=True))
        if isinstance(self.generator.noise, Noise):
            # Sorted files would otherwise pair small noise with small references.
            inputs[1] = inputs[1][:, np.random.default_rng([self.seed, 4]).permutation(inputs[1].shape[1])]
        return Problems(x, tuple(inputs), self.generator, standard_units(x), self.seed)

    def fit(self, problems: Iterable[Samples], theta: np.ndarray, *, restarts: bool = True) -> Fits:
        """Fits every problem from ``theta``, of shape ``(p,)``. It holds a few problems at a time."""
        positions: list[int] = []
        parts = []
        # Trial steps overflow and divide by zero as a matter of course; the solvers reject them.
        with np.errstate(all="ignore"):
            for group in self._groups(problems):
                positions.extend(group)
                stacked = self.stack(list(group.values()))
                parts.append(self._fit_stack(stacked, np.tile(theta, (len(group), 1)), restarts))
        return Fits(*(np.concatenate(field)[np.argsort(positions)] for field in zip(*parts, strict=True)))

    def _groups(self, problems: Iterable[Samples]) -> Iterator[dict[int, Samples]]:
        """Problems of equal shape, by position, in groups small enough to stay in the processor's cache."""
        waiting: dict[tuple[tuple[int, ...], ...], dict[int, Samples]] = {}
        parameters, columns = len(self.generator.layout.start), self.generator.columns
        for position, problem in enumerate(problems):
            x, *inputs = problem
            rows = len(x) + len(inputs[0]) * self.generator.draws(*map(len, inputs))
            samples.refuse_oversized(
                rows * columns * (4 + min(parameters, 2 * FORWARD_PARAMETERS)),
                "The samples and their derivatives",
                "Pass subsamples.",
            )
            shape = tuple(array.shape for array in problem)
            group = waiting.setdefault(shape, {})
            group[position] = problem
            if len(group) * rows * max(slices(columns).shape[1], parameters // 4) >= _NUMBERS_PER_STACK:
                yield waiting.pop(shape)
        yield from waiting.values()

    def _fit_stack(self, problems: Problems, theta: np.ndarray, restarts: bool) -> Fits:
        initial = problems.by_column.simulate(theta)
        if not np.isfinite(initial).all():
            raise ModelError(
                "The transform gives non-finite values at init. Choose an init at which it is defined for "
                "every reference sample."
            )
        facing = orientation(initial)
        del initial
        theta, converged = self.method.fit(problems, start.rough_fit(problems, theta)[0])
        test = likeness(problems, theta)
        few = not problems.layout.flexible
        flipped = mirrored(facing, orientation(problems.by_column.simulate(theta)))
        if restarts and few and len(rows := np.flatnonzero(~test.alike | flipped)):
            doubtful = problems.take(rows)
            other, other_converged = self.method.fit(doubtful, start.restart(doubtful, theta[rows]))
            other_test = likeness(doubtful, other)
            gain = loss_at(Laplace(), doubtful.thin, theta[rows]) - loss_at(Laplace(), doubtful.thin, other)
            gain /= problems.thin.sampling_variance
            # Only a clear gain may overrule the user's start, and only a clear gain may mirror it.
            wins = (other_test.distance < test.distance[rows] / 2) & (gain > 1)
            upright = ~mirrored(facing[rows], orientation(doubtful.by_column.simulate(other)))
            wins |= flipped[rows] & upright & other_test.alike & (gain > -1)
            for old, new in zip(
                (theta, converged, *test), (other, other_converged, *other_test), strict=True
            ):
                old[rows[wins]] = new[wins]
        identified = local_frame(problems, theta, probe=False).full_rank if few else np.ones_like(converged)
        return Fits(theta, converged, identified, test.alike, *test)
