"""The log posterior, or log-likelihood, of a group of data sets, as NumPy functions of flat points."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.labels import Shapes, unflatten
from ts_ppl.batching.batch import Group
from ts_ppl.inference.evaluation import PointFunction
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Density, Program


@dataclass(frozen=True, eq=False)
class LogDensity:
    """Each method takes ``members`` (P,), positions in the group, and ``points`` (P, M, dimension).

    Attributes:
        with_prior: Does the density include the prior and the Jacobian, or is it the likelihood alone?
        unconstrained: Are points in unconstrained space, or the latent sites' values side by side?
        differentiable: May ``gradient`` be called?
    """

    group: Group
    with_prior: bool = True
    unconstrained: bool = True
    differentiable: bool = True

    @property
    def problem(self) -> Problem:
        return self.group.problem

    @property
    def dimension(self) -> int:
        return self.problem.program.num_free

    @property
    def uses_gradient(self) -> bool:
        """For a few parameters, differences of values are cheaper than a gradient, compilation included."""
        return self.differentiable and self.dimension > 12

    def compile(self) -> None:
        """Start compiling the density, and its gradient if searches use that."""
        PointFunction(_terms, (self.problem.targets, self.unconstrained)).compile(self.group, self.dimension)
        if self.uses_gradient:
            PointFunction(_gradient, (self.with_prior,)).compile(self.group, self.dimension)

    def __call__(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log density (P, M), which is -inf wherever it is not finite."""
        return self.with_values(members, points, entries=0)[0]

    def at(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log density (P,) at one point (P, dimension) for each of ``members``."""
        return self(members, points[:, None])[:, 0]

    def with_values(
        self, members: np.ndarray, points: np.ndarray, entries: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log density (P, M), and the targets' first ``entries`` side by side (P, M, entries)."""
        function = PointFunction(_terms, (self.problem.targets, self.unconstrained))
        terms = function(self.group, members, points, slice(None if entries is None else 2 + entries))
        with np.errstate(invalid="ignore", over="ignore"):
            total = terms[..., 0] + terms[..., 1] if self.with_prior else terms[..., 0]
        return np.where(np.isfinite(total), total, -np.inf), terms[..., 2:]

    def gradient(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The gradient (P, M, dimension), which is NaN wherever the density is not finite."""
        return PointFunction(_gradient, (self.with_prior,))(self.group, members, points)

    def pointwise(self, name: str, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log-likelihood of each observation at one data site: (P, M, *observations)."""
        site = self.problem.sites[name]
        terms = PointFunction(_pointwise, (name, self.unconstrained))(self.group, members, points)
        return terms.reshape(points.shape[:2] + site.shape[: len(site.shape) - site.event_dim])


def site_shapes(program: Program, names: Iterable[str]) -> Shapes:
    return {name: program.sites[name].shape for name in names}


def concatenated(arrays: Iterable[Any]) -> Any:
    return jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])


def log_density(program: Program, inputs: Any, point: Any, with_prior: bool = True) -> Any:
    """The log posterior in unconstrained space, or the log-likelihood, at one point."""
    terms = program.density(inputs, point)
    return terms.log_likelihood + terms.log_prior + terms.log_jacobian if with_prior else terms.log_likelihood


def _density(program: Program, inputs: Any, point: Any, unconstrained: bool) -> Density:
    shapes = site_shapes(program, program.free_slices)
    return program.density(inputs, point if unconstrained else unflatten(point, shapes))


def _terms(program: Program, inputs: Any, point: Any, targets: tuple[str, ...], unconstrained: bool) -> Any:
    terms = _density(program, inputs, point, unconstrained)
    values = [terms.values[name] for name in targets]
    return concatenated([terms.log_likelihood, terms.log_prior + terms.log_jacobian, *values])


def _gradient(program: Program, inputs: Any, point: Any, with_prior: bool) -> Any:
    value, gradient = jax.value_and_grad(log_density, 2)(program, inputs, point, with_prior)
    return jnp.where(jnp.isfinite(value), gradient, jnp.nan)


def _pointwise(program: Program, inputs: Any, point: Any, name: str, unconstrained: bool) -> Any:
    return jnp.ravel(_density(program, inputs, point, unconstrained).pointwise[name])
