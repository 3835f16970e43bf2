"""Features of the summaries, for a linear second stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import comb
from typing import Self

import numpy as np
import scipy  # which loads its subpackages on first use

from ts_ppl._core.arrays import squash
from ts_ppl._core.errors import ModelError
from ts_ppl._core.limits import require_count, require_memory, require_positive
from ts_ppl._jax.frozen import FrozenFunction
from ts_ppl.regressors.base import Inputs
from ts_ppl.regressors.columns import Scaler, polynomials

_MOST_TERMS, _PROBE_ROWS, _LEAST_MEMBERS = 500, 8, 5


class FeatureMap(ABC):
    """Maps summaries to a matrix ``(data sets, features)``. The regression adds the intercept."""

    def fitted(self, inputs: Inputs, rng: np.random.Generator) -> Self:
        """This map with whatever it learns from the training summaries."""
        return self

    @abstractmethod
    def __call__(self, inputs: Inputs) -> np.ndarray: ...


@dataclass(frozen=True)
class Encoded(FeatureMap):
    """The default: each summary in the coordinates that it offers for linear regression."""

    def __call__(self, inputs: Inputs) -> np.ndarray:
        return np.concatenate([inputs.core, inputs.extra], axis=1)


@dataclass(frozen=True, eq=False)
class Squashed(FeatureMap):
    """The default features, with the heavy-tailed ones squashed so that they extrapolate gently."""

    scaler: Scaler
    heavy: np.ndarray

    @classmethod
    def fit(cls, inputs: Inputs) -> "Squashed":
        scaler = Scaler.fit(matrix := Encoded()(inputs))
        return cls(scaler, np.abs(scaler(matrix)).max(0) > 8)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        scaled = self.scaler(Encoded()(inputs))
        scaled[:, self.heavy] = squash(scaled[:, self.heavy])
        return scaled


@dataclass(frozen=True, eq=False)
class FeatureFunction(FeatureMap):
    """The user's function of the summary matrix. It is never traced, since the number of rows varies."""

    frozen: FrozenFunction

    @classmethod
    def of(cls, function: Callable[[np.ndarray], np.ndarray], inputs: Inputs) -> Self:
        probe = inputs.raw[None, :_PROBE_ROWS].copy()
        return cls(FrozenFunction(function, "feature function", (probe,), traceable=False))

    def __call__(self, inputs: Inputs) -> np.ndarray:
        matrix = np.asarray(self.frozen.function(inputs.raw), float)
        if matrix.ndim != 2 or len(matrix) != len(inputs.raw):
            raise ModelError(
                f"A feature function must map summaries of shape {inputs.raw.shape} to a matrix with "
                f"{len(inputs.raw)} rows, but it gave shape {matrix.shape}."
            )
        return matrix


@dataclass(frozen=True, eq=False)
class Components:
    """The leading principal components of the core summaries."""

    scaler: Scaler
    rotation: np.ndarray

    @classmethod
    def fit(cls, core: np.ndarray, count: int) -> "Components":
        scaler = Scaler.fit(core)
        values: np.ndarray = scaler.squashed(core[:20_000]).astype(float)
        return cls(scaler, np.linalg.eigh(values.T @ values)[1][:, ::-1][:, :count])

    def __call__(self, core: np.ndarray) -> np.ndarray:
        return self.scaler(core) @ self.rotation


@dataclass(frozen=True, eq=False)
class Polynomial(FeatureMap):
    """The default features, and all products of the summaries up to ``degree``.

    Where those would number over 500, the products are of the summaries' leading principal components.
    """

    degree: int = 2
    components: Components | None = None

    def __post_init__(self) -> None:
        require_count("degree", self.degree)

    def fitted(self, inputs: Inputs, rng: np.random.Generator) -> Self:
        terms = min(_MOST_TERMS, len(inputs.core) // 10)
        count = max(k for k in range(1, 64) if k == 1 or comb(k + self.degree, k) <= terms)
        return replace(self, components=Components.fit(inputs.core, count))

    def __call__(self, inputs: Inputs) -> np.ndarray:
        assert self.components is not None
        points = self.components(inputs.core)
        products = polynomials(points, self.degree)[:, 1 + points.shape[1] :]
        return np.concatenate([Encoded()(inputs), products], axis=1)


@dataclass(frozen=True, eq=False)
class Radial(FeatureMap):
    """The default features, and ``count`` Gaussian bumps at cluster centres of the scaled summaries.

    ``width`` multiplies the bumps' radius, which is the typical distance to the nearest few other centres.
    """

    count: int = 100
    width: float = 1.0
    scaler: Scaler | None = None
    centres: np.ndarray | None = None

    def __post_init__(self) -> None:
        require_count("count", self.count, 2)
        require_positive("width", self.width)

    def fitted(self, inputs: Inputs, rng: np.random.Generator) -> Self:
        scaler = Scaler.fit(inputs.core)
        points, copies = np.unique(
            scaler.squashed(inputs.core[:5000]).astype(float), axis=0, return_counts=True
        )
        count = min(self.count, len(points))
        centres, labels = scipy.cluster.vq.kmeans2(points, count, iter=3, minit="points", rng=rng)
        # The centre of a small cluster would give away its members, which may be private records.
        for i in np.flatnonzero(np.bincount(labels, copies, count) < _LEAST_MEMBERS):
            nearest = np.square(points - centres[i]).sum(1).argsort()[:_LEAST_MEMBERS]
            centres[i] = points[np.sort(nearest)].mean(0)
        return replace(self, scaler=scaler, centres=np.unique(centres, axis=0))

    def __call__(self, inputs: Inputs) -> np.ndarray:
        assert self.scaler is not None
        assert self.centres is not None
        spacing = np.sort(scipy.spatial.distance.cdist(self.centres, self.centres), axis=1)
        radius = spacing[:, min(6, len(self.centres) - 1)] * self.width
        points = self.scaler.squashed(inputs.core)
        bumps = np.exp(-0.5 * scipy.spatial.distance.cdist(points, self.centres, "sqeuclidean") / radius**2)
        return np.concatenate([Encoded()(inputs), bumps], axis=1)


@dataclass(frozen=True)
class QuantileRatios(FeatureMap):
    """The quantiles, then each later one over the first: 19 features from 10 quantiles.

    Lakshminarayanan and Rojas estimate a Weibull scale from these (their eq. 25).
    """

    def __call__(self, inputs: Inputs) -> np.ndarray:
        return np.concatenate([inputs.raw, inputs.raw[:, 1:] / inputs.raw[:, :1]], axis=1)

    def fitted(self, inputs: Inputs, rng: np.random.Generator) -> Self:
        _require_positive_divisors(self, inputs.raw[:, 0], "first")
        return self


@dataclass(frozen=True)
class QuantileMonomials(FeatureMap):
    """All monomials, up to order 2, of the quantiles and of each earlier one over the last: 210 from 10.

    Lakshminarayanan and Rojas estimate a Weibull shape from these (their eq. 26).
    """

    def __call__(self, inputs: Inputs) -> np.ndarray:
        ratios = inputs.raw[:, :-1] / inputs.raw[:, -1:]
        return polynomials(np.concatenate([inputs.raw, ratios], axis=1), 2)

    def fitted(self, inputs: Inputs, rng: np.random.Generator) -> Self:
        _require_positive_divisors(self, inputs.raw[:, -1], "last")
        count = inputs.raw.shape[1]
        size = 8 * len(inputs.raw) * count * (2 * count + 1)
        require_memory(5 * size, f"The monomials of {count} quantiles", "Take fewer, as with Quantiles(10).")
        return self


def _require_positive_divisors(features: FeatureMap, divisors: np.ndarray, which: str) -> None:
    if count := (divisors <= 0).sum():
        raise ModelError(
            f"{type(features).__name__} divides by the {which} quantile, which is zero or negative in "
            f"{count:,} simulations. It suits positive data; use the default features or Polynomial."
        )
