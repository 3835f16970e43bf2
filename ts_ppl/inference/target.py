"""The log posterior, or log-likelihood, of a group of data sets, as NumPy functions of flat points."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.labels import unflatten
from ts_ppl.batching.batch import Group
from ts_ppl.inference.blocks import evaluate, prepare
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Density, Program


def shapes_of(program: Program, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    return {name: program.sites[name].shape for name in names}


def target_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    return shapes_of(problem.program, problem.targets)


def joined(arrays: Iterable[Any]) -> Any:
    return jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])


def _density(program: Program, inputs: Any, point: Any, free: bool) -> Density:
    return program.density(
        inputs, point if free else unflatten(point, shapes_of(program, program.free_slices))
    )


def log_density(program: Program, inputs: Any, point: Any, prior: bool = True) -> Any:
    """The log posterior in unconstrained space, or the log-likelihood, at one point."""
    found = program.density(inputs, point)
    return found.log_likelihood + found.log_prior + found.log_jacobian if prior else found.log_likelihood


def _terms(program: Program, inputs: Any, point: Any, targets: tuple[str, ...], free: bool) -> Any:
    found = _density(program, inputs, point, free)
    return joined(
        [found.log_likelihood, found.log_prior + found.log_jacobian, *map(found.values.get, targets)]
    )


def _gradient(program: Program, inputs: Any, point: Any, prior: bool) -> Any:
    value, gradient = jax.value_and_grad(log_density, 2)(program, inputs, point, prior)
    return jnp.where(jnp.isfinite(value), gradient, jnp.nan)


def _pointwise(program: Program, inputs: Any, point: Any, name: str, free: bool) -> Any:
    return jnp.ravel(_density(program, inputs, point, free).pointwise[name])


@dataclass(frozen=True, eq=False)
class Target:
    """Each method takes ``members`` (P,), positions in the group, and ``points`` (P, M, dimension).

    Attributes:
        prior: Does the density include the prior and the Jacobian, or is it the likelihood alone?
        free: Are points unconstrained, or the latent sites' own values side by side?
        differentiable: May ``gradient`` be called?
    """

    group: Group
    prior: bool = True
    free: bool = True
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

    def prepare(self) -> None:
        """Start compiling the density, and its gradient if searches use that."""
        prepare(_terms, self.group, self.dimension, self.problem.targets, self.free)
        if self.uses_gradient:
            prepare(_gradient, self.group, self.dimension, self.prior)

    def __call__(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log density (P, M), which is -inf wherever it is not finite."""
        return self.with_values(members, points, slice(2))[0]

    def with_values(
        self, members: np.ndarray, points: np.ndarray, keep: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log density (P, M), and the reported sites' entries side by side (P, M, entries)."""
        terms = evaluate(_terms, self.group, members, points, self.problem.targets, self.free, keep=keep)
        with np.errstate(invalid="ignore", over="ignore"):
            total = terms[..., 0] + terms[..., 1] if self.prior else terms[..., 0]
        return np.where(np.isfinite(total), total, -np.inf), terms[..., 2:]

    def gradient(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        return evaluate(_gradient, self.group, members, points, self.prior)

    def pointwise(self, name: str, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log-likelihood of each observation at one data site: (P, M, *observations)."""
        site = self.problem.sites[name]
        terms = evaluate(_pointwise, self.group, members, points, name, self.free)
        return terms.reshape(points.shape[:2] + site.shape[: len(site.shape) - site.event_dim])
