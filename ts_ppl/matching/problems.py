"""A stack of matching problems as the solvers see it: in robust standard units, along fixed directions."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ts_ppl.matching.derivatives import FORWARD_PARAMETERS, Autodiff
from ts_ppl.matching.generator import Generator, ParameterLayout
from ts_ppl.matching.samples import Noise

MAD_TO_SD = 1.482602218505602
_SUBSAMPLE_SIZE = 2000


class StandardUnits(NamedTuple):
    """For each problem, the map ``(values - center) @ matrix``; shapes ``(b, 1, d)`` and ``(b, d, d)``."""

    center: np.ndarray
    matrix: np.ndarray

    def apply(self, values: np.ndarray) -> np.ndarray:
        return project(values - self.center, self.matrix)


@dataclass(frozen=True)
class ProblemStack:
    """``b`` problems. Everything that the methods return is in ``units``.

    Attributes:
        measurements: Shape ``(b, n, d)``, as given.
        inputs: ``(z,)`` or ``(z, w)``, each with the same leading axis.
        seed: Chooses the subsamples of ``subsampled``.
    """

    measurements: np.ndarray
    inputs: tuple[np.ndarray, ...]
    generator: Generator
    units: StandardUnits
    seed: int

    def __len__(self) -> int:
        return len(self.measurements)

    @cached_property
    def x(self) -> np.ndarray:
        """The measurements in ``units``."""
        return self.units.apply(self.measurements)

    @property
    def layout(self) -> ParameterLayout:
        return self.generator.layout

    @property
    def draws(self) -> int:
        """Consecutive simulated rows that share one reference sample."""
        return self.generator.draws(*(array.shape[1] for array in self.inputs))

    @property
    def rows(self) -> int:
        """Simulated rows per problem."""
        return self.inputs[0].shape[1] * self.draws

    @property
    def sampling_variance(self) -> float:
        """The variance of a difference of two sample means, per unit variance: 1/n + 1/m.

        Noise samples share the simulated side's variance with the reference; the fewer set the bound.
        """
        return 1 / self.measurements.shape[1] + 1 / min(array.shape[1] for array in self.inputs)

    @property
    def share(self) -> float:
        """The measurements' share of the pooled sample: n / (n + m)."""
        return 1 - 1 / (self.measurements.shape[1] * self.sampling_variance)

    @property
    def precision(self) -> float:
        """The relative size below which a singular value of the Jacobian is rounding error."""
        return self.generator.engine(self.inputs).precision

    def take(self, rows: np.ndarray) -> "ProblemStack":
        """The problems at these integer positions."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        inputs = tuple(array[rows] for array in self.inputs)
        units = StandardUnits(self.units.center[rows], self.units.matrix[rows])
        return replace(self, measurements=self.measurements[rows], inputs=inputs, units=units)

    @cached_property
    def by_column(self) -> "ProblemStack":
        """The same problems in units that leave the columns unmixed."""
        return replace(self, units=column_units(self.measurements)) if self.generator.columns > 1 else self

    @cached_property
    def subsampled(self) -> "ProblemStack":
        """The same problems on random subsamples that are small enough for a search."""
        arrays = (self.measurements, *self.inputs)
        if max(array.shape[1] for array in arrays) <= _SUBSAMPLE_SIZE:
            return self

        def subsample(array: np.ndarray, stream: int) -> np.ndarray:
            rng = np.random.default_rng([self.seed, stream])
            return array[:, rng.choice(array.shape[1], min(array.shape[1], _SUBSAMPLE_SIZE), replace=False)]

        # Paired samples share a stream, and so keep their pairs.
        streams = (0, 1, 2 if isinstance(self.generator.noise, Noise) else 1)
        measurements, *inputs = map(subsample, arrays, streams)
        return replace(self, measurements=measurements, inputs=tuple(inputs))

    def simulate(self, theta: np.ndarray) -> np.ndarray:
        """The transformed samples, of shape ``(b, rows, d)``."""
        return self.units.apply(self.generator.engine(self.inputs).values(theta, self.inputs))

    def linearize(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The transformed samples and their Jacobian, of shape ``(b, rows, d, p)``."""
        values, jacobian = self.generator.engine(self.inputs).linearize(theta, self.inputs)
        # One sample at a singular point, as 0 is for z ** p, must not spoil the derivative of the rest.
        jacobian[~np.isfinite(jacobian)] = 0.0
        matrix = self.units.matrix.mT[:, None]
        return self.units.apply(values), jacobian * matrix if values.shape[2] == 1 else matrix @ jacobian

    def with_gradient(self, theta: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The transformed samples, and the map from a slope in them to the slope in ``theta``."""
        engine = self.generator.engine(self.inputs)
        if isinstance(engine, Autodiff) and theta.shape[1] > FORWARD_PARAMETERS:

            def pull_back(slope: np.ndarray) -> Any:
                return engine.pull_back(theta, project(slope, self.units.matrix.mT), self.inputs)

            return self.simulate(theta), pull_back
        values, jacobian = self.linearize(theta)
        stacked = jacobian.reshape(len(self), -1, theta.shape[1])
        return values, lambda slope: (slope.reshape(len(self), 1, -1) @ stacked)[:, 0]


def project(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``values @ matrix``. NumPy's product is slow over an axis of length one, as scalar samples have."""
    return values * matrix if values.shape[-1] == 1 else values @ matrix


def center_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and a robust, always positive, standard deviation along axis 1, which is kept."""
    center = np.median(values, axis=1, keepdims=True)
    deviation = np.abs(values - center)
    spread = MAD_TO_SD * np.median(deviation, axis=1, keepdims=True)
    # The MAD vanishes when most values tie.
    spread = np.where(spread > 0, spread, deviation.mean(axis=1, keepdims=True))
    return center, np.where(spread > 0, spread, np.where(center != 0, np.abs(center), 1.0))


def standardized_center_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for values of about unit size, where a tiny spread is rounding error on a constant."""
    center, spread = center_and_spread(values)
    return center, np.maximum(spread, 0.05)


def column_units(values: np.ndarray) -> StandardUnits:
    """Units in which each column of ``values`` has median 0 and spread 1."""
    center, spread = center_and_spread(values)
    return StandardUnits(center, np.eye(values.shape[2]) / spread)


def decorrelated_units(values: np.ndarray) -> StandardUnits:
    """Column units, then decorrelated, so that a thin cloud is compared across its width too."""
    units = column_units(values)
    if values.shape[2] == 1:
        return units
    for _ in range(2):
        scaled = units.apply(values)
        scaled *= np.sqrt(central_weights(scaled / 2))
        variances, axes = np.linalg.eigh(scaled.mT @ scaled)
        variances = np.maximum(variances / variances[:, -1:], 1e-2)
        matrix = units.matrix @ (axes / np.sqrt(np.nan_to_num(variances, nan=1.0))[:, None]) @ axes.mT
        spread = standardized_center_and_spread((values - units.center) @ matrix)[1]
        units = StandardUnits(units.center, matrix / spread)
    return units


def central_weights(values: np.ndarray) -> np.ndarray:
    """Weights of shape ``(b, m, 1)`` that fall from 1 as rows in standard units leave the origin."""
    return 1 / (1 + np.mean(values**2, axis=2, keepdims=True))


@functools.cache
def slice_directions(columns: int) -> np.ndarray:
    """Unit directions as columns of a ``(d, r)`` array: the axes first, then enough to fix a covariance."""
    axes = np.eye(columns)
    directions = list(axes)
    if columns == 2:
        angles = np.pi / 8 * np.array([1, 2, 3, 5, 6, 7])
        directions.extend(np.column_stack([np.cos(angles), np.sin(angles)]))
    elif columns > 2:
        if columns <= 6:
            directions.extend(a + sign * b for a, b in itertools.combinations(axes, 2) for sign in (1, -1))
        count = min(max(len(directions), columns * (columns + 1) // 2) + 8, 1024)
        directions.extend(np.random.default_rng(0).normal(size=(count - len(directions), columns)))
    stacked = np.array(directions).T
    return stacked / np.linalg.norm(stacked, axis=0)
