"""A stack of matching problems of one shape, as the solvers see it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ts_ppl.matching.derivatives import FORWARD_PARAMETERS, Differences, bucket
from ts_ppl.matching.generator import Generator
from ts_ppl.matching.noise import Noise
from ts_ppl.matching.parameters import Layout
from ts_ppl.matching.units import Units, column_units, times

THIN_SIZE = 2000


@dataclass(frozen=True)
class Problems:
    """``b`` problems. Everything that the methods return is in ``units``.

    Attributes:
        measurements: Shape ``(b, n, d)``, as given.
        inputs: ``(z,)`` or ``(z, w)``, each with the same leading axis.
        seed: Chooses the subsamples of ``thin``.
    """

    measurements: np.ndarray
    inputs: tuple[np.ndarray, ...]
    generator: Generator
    units: Units
    seed: int

    def __len__(self) -> int:
        return len(self.measurements)

    @cached_property
    def x(self) -> np.ndarray:
        """The measurements in ``units``."""
        return self.units.apply(self.measurements)

    @property
    def layout(self) -> Layout:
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

    def take(self, rows: np.ndarray) -> "Problems":
        """The problems at these integer positions."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        inputs = tuple(array[rows] for array in self.inputs)
        units = Units(self.units.center[rows], self.units.matrix[rows])
        return replace(self, measurements=self.measurements[rows], inputs=inputs, units=units)

    @cached_property
    def by_column(self) -> "Problems":
        """The same problems in units that leave the columns unmixed."""
        return replace(self, units=column_units(self.measurements)) if self.generator.columns > 1 else self

    @cached_property
    def thin(self) -> "Problems":
        """The same problems on random subsamples that are small enough for a search."""
        arrays = (self.measurements, *self.inputs)
        if max(array.shape[1] for array in arrays) <= THIN_SIZE:
            return self

        def subsample(array: np.ndarray, stream: int) -> np.ndarray:
            rng = np.random.default_rng([self.seed, stream])
            return array[:, rng.choice(array.shape[1], min(array.shape[1], THIN_SIZE), replace=False)]

        # Paired samples share a stream, and so keep their pairs.
        streams = (0, 1, 2 if isinstance(self.generator.noise, Noise) else 1)
        measurements, *inputs = map(subsample, arrays, streams)
        return replace(self, measurements=measurements, inputs=tuple(inputs))

    def simulate(self, theta: np.ndarray) -> np.ndarray:
        """The transformed samples, of shape ``(b, rows, d)``."""
        return self.units.apply(self.generator.engine(self.inputs).values(self._block, theta, *self.inputs))

    def linearize(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The transformed samples and their Jacobian, of shape ``(b, rows, d, p)``."""
        values, jacobian = self.generator.engine(self.inputs).linearize(self._block, theta, *self.inputs)
        # One sample at a singular point, as 0 is for z ** p, must not spoil the derivative of the rest.
        jacobian[~np.isfinite(jacobian)] = 0.0
        matrix = self.units.matrix.mT[:, None]
        return self.units.apply(values), jacobian * matrix if values.shape[2] == 1 else matrix @ jacobian

    def with_gradient(self, theta: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The transformed samples, and the map from a slope in them to the slope in ``theta``."""
        engine = self.generator.engine(self.inputs)
        if not isinstance(engine, Differences) and theta.shape[1] > FORWARD_PARAMETERS:

            def pull_back(slope: np.ndarray) -> Any:
                return engine.pull_back(self._block, theta, times(slope, self.units.matrix.mT), *self.inputs)

            return self.simulate(theta), pull_back
        values, jacobian = self.linearize(theta)
        stacked = jacobian.reshape(len(self), -1, theta.shape[1])
        return values, lambda slope: (slope.reshape(len(self), 1, -1) @ stacked)[:, 0]

    @property
    def _block(self) -> int:
        numbers = bucket(self.rows) * self.generator.columns * len(self.layout.start)
        return min(max(2**15 // numbers, 1), 64) if self.generator.many else 1
