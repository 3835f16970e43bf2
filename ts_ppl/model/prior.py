"""The prior of chosen latent sites in unconstrained space. Nothing here needs a likelihood."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from ts_ppl.labels import unflatten
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program


@functools.partial(jax.jit, static_argnums=(0, 1))
def _to_free(program: Program, names: tuple[str, ...], inputs: Any, values: Any) -> Any:
    def one(values: dict[str, Any]) -> Any:
        trace = program.trace(inputs, values)
        return jnp.concatenate([biject_to(trace[n]["fn"].support).inv(values[n]).ravel() for n in names])

    return jax.vmap(one)(values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _from_free(program: Program, names: tuple[str, ...], inputs: Any, free: Any) -> Any:
    def one(flat: Any) -> Any:
        point = unflatten(flat, {name: program.sites[name].free_shape or () for name in names})
        trace, total = program.trace(inputs, point, free=names), 0.0
        for name in names:
            fn, value = trace[name]["fn"], trace[name]["value"]
            total += fn.log_prob(value).sum() + jnp.sum(
                biject_to(fn.support).log_abs_det_jacobian(point[name], value)
            )
        return {name: trace[name]["value"] for name in names}, total

    return jax.vmap(one)(free)


def to_free(problem: Problem, names: tuple[str, ...], values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Unconstrained coordinates ``(draws, free)`` of draws of the sites in ``names``."""
    with jax.enable_x64(True):
        return np.asarray(
            _to_free(problem.program, names, problem.inputs, {name: values[name] for name in names})
        )


def from_free(
    problem: Problem, names: tuple[str, ...], free: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The sites' values, and the log density of their prior in unconstrained space."""
    with jax.enable_x64(True):
        values, log_density = jax.tree.map(
            np.asarray, _from_free(problem.program, names, problem.inputs, free)
        )
    return values, np.nan_to_num(log_density, nan=-np.inf, neginf=-np.inf)
