"""The data without their noise, at draws from the prior."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.recording import subject
from ts_ppl.summaries.block import Block, Data

_DRAWS, _LEAST_DRAWS, _VALUES = 16_384, 512, 2**23


@functools.partial(jax.jit, static_argnums=(0, 1))
def _means(program: Program, names: tuple[str, ...], inputs: Any, values: Any) -> Any:
    def mean(distribution: Any) -> Any:
        # Heavy tails leave a location, though no mean.
        has_location = distribution.support is constraints.real and hasattr(distribution, "loc")
        return distribution.loc if has_location else distribution.mean

    def one(draw: Any) -> Any:
        trace = program.trace(inputs, draw)
        return {name: jnp.broadcast_to(mean(subject(trace[name])), draw[name].shape) for name in names}

    return with_exact_callbacks(jax.vmap(one))(values)


def mean_curves(problem: Problem, draws: Callable[[int], Data], block: Block) -> np.ndarray | None:
    """The block's means ``(draws, columns, rows)``, if they are known and not linear in the latent sites."""
    sampled = {name: site for name, site in problem.sites.items() if site.sampled}
    count = min(_DRAWS, _VALUES // sum(max(site.size, site.footprint) for site in sampled.values()))
    is_linear = block.design is None or block.design.shape[1] <= sum(s.size for s in problem.program.latents)
    if is_linear or count < _LEAST_DRAWS or not sampled.keys() >= set(block.sites):
        return None
    values = {name: np.asarray(values) for name, values in draws(count).items() if name in sampled}
    try:
        with jax.enable_x64(True):
            means = _means(problem.program, block.sites, problem.inputs, values)
    except (NotImplementedError, ValueError):  # the distribution states no mean, or none of the site's shape
        return None
    return block.read(jax.tree.map(np.asarray, means))
