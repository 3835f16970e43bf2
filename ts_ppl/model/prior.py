"""The prior of chosen latent sites in unconstrained space. Nothing here needs a likelihood."""

import functools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ts_ppl._core.arrays import padded_rows
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program, log_jacobian, site_log_prob

_BATCH = 4096


@functools.partial(jax.jit, static_argnums=(0, 1))
def _to_free(program: Program, names: tuple[str, ...], inputs: Any, values: Any) -> Any:
    return jax.vmap(lambda one: program.unconstrain(inputs, one, names))(values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _from_free(program: Program, names: tuple[str, ...], inputs: Any, free: Any) -> Any:
    def one(flat: Any) -> Any:
        point = program.split(flat, names)
        trace = program.trace(inputs, point, free=names)
        total = log_jacobian(trace, point) + sum(site_log_prob(trace[name]).sum() for name in names)
        return {name: trace[name]["value"] for name in names}, total

    return jax.vmap(one)(free)


def _in_batches(function: Callable[[Any], Any], arrays: Any) -> Any:
    """On runs of one length, so that one compiled program serves any number of draws."""
    count = len(jax.tree.leaves(arrays)[0])
    batches = (padded_rows(start, count, _BATCH) for start in range(0, count, _BATCH))
    with jax.enable_x64(True):
        parts = [function(jax.tree.map(itemgetter(rows), arrays)) for rows in batches]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *parts)


def to_free(problem: Problem, names: tuple[str, ...], values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Unconstrained coordinates ``(draws, free)`` of draws of the sites in ``names``."""
    function = functools.partial(_to_free, problem.program, names, problem.inputs)
    return _in_batches(function, {name: values[name] for name in names})


def from_free(
    problem: Problem, names: tuple[str, ...], free: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The sites' values, and the log density of their prior in unconstrained space."""
    values, log_density = _in_batches(
        functools.partial(_from_free, problem.program, names, problem.inputs), free
    )
    return values, np.nan_to_num(log_density, nan=-np.inf, neginf=-np.inf)
