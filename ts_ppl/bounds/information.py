"""One unbiased estimate of the expected Fisher information, as one compiled function for each program.

Given the data before it, each observation's score has mean zero. So the information is the sum, over the
observations, of the expected outer product of their own scores: a low-dimensional integral each, which
observations with one and the same distribution share.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from ts_ppl._core.labels import unflatten
from ts_ppl._core.seeds import as_key
from ts_ppl._jax.jaxprs import uses
from ts_ppl.bounds.marginal import Position, marginal_information
from ts_ppl.bounds.rules import Resolution
from ts_ppl.bounds.scores import Checks, Cohort, distinct_values
from ts_ppl.model.program import Program
from ts_ppl.model.recording import Trace
from ts_ppl.model.roles import continuous_parameters
from ts_ppl.model.sites import Site

_EVALUATIONS = 2**14  # of the density in one round, unless the design alone needs more


class RoundTask(NamedTuple):
    program: Program
    reported: tuple[str, ...]
    with_ends: bool = False  # as in ``Resolution``


class Round(NamedTuple):
    fisher: Any  # in the coordinates of ``jacobian``
    checks: dict[str, Checks]  # by data site, or by the first of a cohort
    jacobian: dict[str, Any]  # by parameter or target: (entries, coordinates)
    inside: dict[str, Any]  # by jointly constrained parameter: does its value keep the constraint?


def _in_free_coordinates(site: Site) -> bool:
    """Other sites keep their own coordinates, so that the bound exists on and beyond a prior's edge."""
    return int(np.prod(site.free_shape or ())) != site.size


def _linearised(function: Callable[[jax.Array], Any], origin: jax.Array, point: jax.Array) -> Any:
    """``function`` to first order, for one that has derivatives in reverse mode alone, as ``odeint`` has."""
    leaves, tree = jax.tree.flatten(function(origin))
    moving = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
    slopes = jax.jacrev(lambda u: list(map(jax.tree.leaves(function(u)).__getitem__, moving)))(origin)
    for i, slope in zip(moving, slopes, strict=True):
        leaves[i] = leaves[i] + slope @ (point - origin)
    return tree.unflatten(leaves)


@functools.partial(jax.jit, static_argnums=0)
def one_round(task: RoundTask, inputs: Any, point: Mapping[str, Any], words: jax.Array) -> Round:
    """The information at ``point``, the parameters' values. ``words`` is a random uint32 pair."""
    program, reported, with_ends = task
    sites, data = continuous_parameters(program), program.of_kind("data")
    free = [site.name for site in sites if _in_free_coordinates(site)]
    shapes = {s.name: s.free_shape or () if s.name in free else s.shape for s in sites}
    start = program.trace(inputs, point)
    supports = {site.name: start[site.name]["fn"].support for site in sites}
    values = [biject_to(supports[name]).inv(point[name]) if name in free else point[name] for name in shapes]
    coordinates = jnp.concatenate([jnp.ravel(part) for part in values])

    def trace_at(coordinates: jax.Array, drawn: Mapping[str, Any]) -> Trace:
        return program.trace(inputs, unflatten(coordinates, shapes) | dict(drawn), free=free)  # type: ignore[arg-type]

    def parts_at(coordinates: jax.Array, drawn: Mapping[str, Any]) -> Trace:
        trace = trace_at(coordinates, drawn)
        bases = {site.name: {"base": trace[site.name]["base"]} for site in data}
        return bases | {name: {"value": trace[name]["value"]} for name in (*shapes, *reported)}

    names = {site.name for site in data}
    only_reverse = uses(
        jax.make_jaxpr(lambda u: jax.tree.leaves(parts_at(u, {})))(coordinates), "custom_vjp_call"
    )

    def near(moved: jax.Array, drawn: Mapping[str, Any]) -> Trace:
        parts = functools.partial(parts_at, drawn=drawn)
        return _linearised(parts, coordinates, moved) if only_reverse else parts(moved)

    # Only where one observation's distribution reads others do whole data sets have to be drawn.
    chained = any(site.parents & names for site in data)
    distinct, cohorts = sum(distinct_values(site, start) for site in data), Cohort.all_of(data, start)
    count = 8 if chained else int(np.clip(_EVALUATIONS // distinct, 4, 1024))
    resolution = Resolution(count, with_ends)

    def of_data_set(words: jax.Array) -> tuple[jax.Array, dict[str, Checks]]:
        drawn = {n: v for n, v in program.draw(inputs, words, point).items() if n in names} if chained else {}
        # Without the barrier XLA copies the draws of a Python loop into every expression that reads them.
        drawn = jax.lax.optimization_barrier(drawn) if chained else drawn
        trace = trace_at(coordinates, drawn) if chained else start
        rules = [c.rule(trace, resolution, words + np.uint32(i + 1)) for i, c in enumerate(cohorts)]

        def scored(coordinates: jax.Array) -> list[jax.Array]:
            moved = near(coordinates, drawn)
            return [cohort.scored(moved, rule, trace) for cohort, rule in zip(cohorts, rules, strict=True)]

        parts = zip(cohorts, jax.jacfwd(scored)(coordinates), rules, strict=True)
        by_cohort = {c.sites[0].name: c.information(scores, rule, trace) for c, scores, rule in parts}
        return sum(fisher for fisher, _ in by_cohort.values()), {
            name: pair[1] for name, pair in by_cohort.items()
        }

    if program.enumeration:
        at = Position(point, coordinates, shapes, free)
        fisher, checks = marginal_information(program, inputs, at, words, only_reverse)
    elif chained:
        shape = (max(_EVALUATIONS // (4 * distinct), 1), 2)
        each = jax.vmap(of_data_set)(jax.random.bits(as_key(words), shape, "uint32"))
        fisher, checks = jax.tree.map(lambda values: values.mean(0), each)
        checks = {name: sums._replace(inexact=1.0) for name, sums in checks.items()}
    else:
        fisher, checks = of_data_set(words)

    def entries(coordinates: jax.Array) -> dict[str, jax.Array]:
        trace = near(coordinates, {})
        return {name: jnp.ravel(trace[name]["value"]).astype(float) for name in (*shapes, *reported)}

    inside = {name: jnp.all(supports[name](point[name])) for name in free}
    return Round(fisher, checks, jax.jacfwd(entries)(coordinates), inside)
