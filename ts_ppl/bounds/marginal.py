"""The Fisher information of a model whose discrete latent sites are summed out, from simulated data sets.

The log-likelihood is split into the densities of rows or steps given those before them. Their scores are
uncorrelated, so each adds its own outer product, which is far less noisy than that of their sum.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.labels import Shapes, unflatten
from ts_ppl._core.seeds import as_key
from ts_ppl.bounds.scores import Checks
from ts_ppl.distributions.inspection import has_valid_arguments, is_regular
from ts_ppl.model.markov import Chain
from ts_ppl.model.program import Program

_TERMS = 2**17  # in one round


def _is_sequential(program: Program) -> bool:
    """Do the first rows or steps have a density of their own, which reads no later one?"""
    plan, data = program.enumeration, {site.name for site in program.of_kind("data")}
    turns = program.recursion.turns.values() if program.recursion else ()
    return (
        (not isinstance(plan, Chain) or plan.ordered)
        and all((np.diff(each.ticks) > 0).all() for each in turns)
        and not any(program.ancestors([name]) & data - {name} for name in data)
    )


class Position(NamedTuple):
    """The parameters' ``values``, and ``coordinates`` of these ``shapes``, unconstrained where ``free``."""

    values: Mapping[str, Any]
    coordinates: Any
    shapes: Shapes
    free: Collection[str]


def marginal_information(
    program: Program, inputs: Any, at: Position, words: jax.Array, only_reverse: bool
) -> tuple[jax.Array, dict[str, Checks]]:
    """One unbiased estimate, with its checks. With ``only_reverse``, the model has no forward derivatives."""
    point, coordinates, shapes, free = at
    plan, data = program.enumeration, program.of_kind("data")
    assert plan is not None
    others = [site for site in data if site not in plan.readers]

    def increments(coordinates: jax.Array, drawn: dict[str, Any]) -> jax.Array:
        values = unflatten(coordinates, shapes) | drawn
        table = program.state_table(inputs, values, free)
        assert table is not None
        parts = [table.increments(), *program.site_terms(others, inputs, values, free).values()]
        flat = jnp.concatenate([jnp.ravel(part) for part in parts])
        return flat if _is_sequential(program) and not only_reverse else flat.sum(keepdims=True)

    def of_data_set(words: jax.Array) -> tuple[jax.Array, Checks]:
        drawn = program.draw(inputs, words, dict(point))
        derivative = jax.jacrev if only_reverse else jax.jacfwd
        scores = derivative(increments)(coordinates, {site.name: drawn[site.name] for site in data})
        finite, count = jnp.isfinite(scores).all(1), float(len(scores))
        scores = jnp.where(finite[:, None], scores, 0.0)
        trace = program.trace(inputs, drawn)
        # Masked rows may hold any filler, so there the scores alone have to tell.
        bases = [trace[site.name]["base"] for site in (*plan.readers, *others) if not site.masked]
        valid, regular = (
            jnp.array([*map(holds, bases)], bool).all() for holds in (has_valid_arguments, is_regular)
        )
        fisher = scores.T @ scores
        return fisher, Checks(
            jnp.diagonal(fisher), scores.sum(0), count, count, (~finite).sum(), 0.0, 1.0, ~valid, ~regular
        )

    count = int(
        np.clip(_TERMS // (plan.count * sum(site.size for site in (*plan.readers, *others))), 2, 4096)
    )
    each = jax.vmap(of_data_set)(jax.random.bits(as_key(words), (count, 2), "uint32"))
    fisher, checks = jax.tree.map(lambda values: values.mean(0, dtype=float), each)
    return fisher, {data[0].name: checks}
