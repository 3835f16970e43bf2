"""One unbiased estimate of the expected Fisher information, as one compiled function for each program.

Given the data before it, each observation's score has mean zero. So the information is the sum, over the
observations, of the expected outer product of their own scores: a low-dimensional integral each, which
observations with one and the same distribution share.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions.transforms import biject_to

from ts_ppl.bounds.regularity import parameters
from ts_ppl.bounds.rules import Rule, choose_rule
from ts_ppl.labels import unflatten
from ts_ppl.model.execution import Message, unwrap
from ts_ppl.model.program import Program
from ts_ppl.model.sites import Site

_EVALUATIONS = 2**14  # of the density in one round, unless the design alone needs more
_GAUSSIAN_VECTORS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)


class Sums(NamedTuple):
    """Weighted sums over one site's observations, in the coordinates of ``Round.jacobian``."""

    fisher: Any
    score: Any  # zero in expectation, if the model is regular
    weight: Any  # equal to ``count`` in expectation
    count: Any
    lost: Any  # the weight of the values whose score is not finite
    inexact: Any


class Round(NamedTuple):
    fisher: Any
    checks: dict[str, Sums]  # by data site, with only the diagonal of its information
    jacobian: dict[str, Any]  # by parameter or target: (entries, coordinates)
    valid: dict[str, Any]  # by site: is its value, or its distribution, a possible one?
    regular: dict[str, Any]


def _in_free_coordinates(site: Site) -> bool:
    """Other sites keep their own coordinates, so that the bound exists on and beyond a prior's edge."""
    return int(np.prod(site.free_shape or ())) != site.size


def _layers(law: Any) -> list[dist.Distribution]:
    return [law, *_layers(law.base_dist)] if hasattr(law, "base_dist") else [law]


def _has_valid_arguments(law: dist.Distribution) -> Any:
    return jnp.array([
        jnp.all(constraint(value))
        for layer in _layers(law)
        for name, constraint in layer.arg_constraints.items()
        if not dist.constraints.is_dependent(constraint) and (value := vars(layer).get(name)) is not None
    ]).all()  # fmt: skip


def _rows(site: Site, law: dist.Distribution) -> tuple[int, ...]:
    """The shape of the distinct distributions at a site."""
    full = site.shape[: len(site.shape) - site.event_dim]
    return full if site.scanned else (1,) * (len(full) - len(law.batch_shape)) + law.batch_shape


def _distinct(site: Site, law: dist.Distribution) -> tuple[int, ...]:
    return _rows(site, law) + law.event_shape


def _multiplicity(site: Site, message: Message) -> Any:
    """How many observations each distinct distribution has."""
    law, mask = unwrap(message["fn"])
    rows = _rows(site, law)
    repeated = tuple(axis for axis, size in enumerate(rows) if size == 1)
    if isinstance(mask, bool):
        return jnp.full(rows, mask * float(np.prod([site.shape[axis] for axis in repeated])))
    mask = jnp.broadcast_to(mask, site.shape)[(..., *(0,) * site.event_dim)]
    return mask.sum(repeated, keepdims=True).astype(float)


def _scored(site: Site, message: Message, rule: Rule | None, at: dist.Distribution) -> jax.Array:
    """A function of the parameters whose derivatives are the scores: (nodes, *rows)."""
    law = unwrap(message["fn"])[0]
    if rule is not None:
        return law.log_prob(rule.values)
    # For a Gaussian vector, the whitened changes of mean and covariance give the information exactly.
    rows, size = _rows(site, at), site.shape[-1]
    root, changed = (jnp.broadcast_to(d.scale_tril, (*rows, size, size)) for d in (at, law))
    mean = solve_triangular(root, jnp.broadcast_to(law.loc, (*rows, size))[..., None], lower=True)
    spread = solve_triangular(root, changed, lower=True)
    whitened = jnp.concatenate([mean, (spread + spread.mT) / 2**0.5], axis=-1)
    return jnp.moveaxis(whitened.reshape(*rows, -1), -1, 0)


def _sums(scores: jax.Array, rule: Rule | None, multiplicity: jax.Array) -> Sums:
    weights = jnp.broadcast_to(multiplicity * (1.0 if rule is None else rule.weights), scores.shape[:-1])
    weights = jnp.where(multiplicity > 0, weights, 0.0).ravel()
    scores = scores.reshape(len(weights), -1)
    finite = jnp.isfinite(scores).all(1)
    scores = jnp.where(finite[:, None], scores, 0.0)
    fisher, count = (scores * weights[:, None]).T @ scores, multiplicity.sum()
    lost = jnp.where(finite, 0.0, weights).sum()
    if rule is None:
        return Sums(fisher, jnp.zeros(len(fisher)), count, count, lost, 0.0)
    return Sums(fisher, weights @ scores, weights.sum(), count, lost, float(not rule.exact))


@functools.partial(jax.jit, static_argnums=(0, 1))
def one_round(
    program: Program, reported: tuple[str, ...], inputs: Any, point: Mapping[str, Any], words: jax.Array
) -> Round:
    """The information at ``point``, the parameters' values. ``words`` is a random uint32 pair."""
    sites, data = parameters(program), program.of_kind("data")
    free = [site.name for site in sites if _in_free_coordinates(site)]
    shapes = {s.name: s.free_shape or () if s.name in free else s.shape for s in sites}
    start = program.trace(inputs, point)
    supports = {site.name: start[site.name]["fn"].support for site in sites}
    own = [biject_to(supports[name]).inv(point[name]) if name in free else point[name] for name in shapes]
    coordinates = jnp.concatenate([jnp.ravel(part) for part in own])

    def trace_at(coordinates: jax.Array, drawn: Mapping[str, Any]) -> Any:
        return program.trace(inputs, unflatten(coordinates, shapes) | dict(drawn), free=free)  # type: ignore[arg-type]

    # Only where one observation's distribution reads others do whole data sets have to be drawn.
    chained = any(site.parents & {other.name for other in data} for site in data)
    distinct = sum(int(np.prod(_distinct(site, unwrap(start[site.name]["fn"])[0]))) for site in data)
    count = 8 if chained else int(np.clip(_EVALUATIONS // distinct, 4, 1024))

    def of_data_set(words: jax.Array) -> tuple[dict[str, Sums], dict[str, Any], dict[str, Any]]:
        drawn = program.draw(inputs, words, point) if chained else {}
        drawn = {site.name: drawn[site.name] for site in data if chained}
        trace = trace_at(coordinates, drawn) if chained else start
        laws = {site.name: unwrap(trace[site.name]["fn"])[0] for site in data}
        rules: dict[str, Rule | None] = dict.fromkeys(laws)
        for i, site in enumerate(data):
            if type(law := laws[site.name]) not in _GAUSSIAN_VECTORS:
                key = words + np.uint32(i + 1)
                rules[site.name] = choose_rule(law, _rows(site, law), count, (words[0] + 0.5) / 2.0**32, key)

        def scored(coordinates: jax.Array) -> dict[str, jax.Array]:
            moved = trace_at(coordinates, drawn)
            return {s.name: _scored(s, moved[s.name], rules[s.name], laws[s.name]) for s in data}

        scores = jax.jacfwd(scored)(coordinates)
        sums = {s.name: _sums(scores[s.name], rules[s.name], _multiplicity(s, trace[s.name])) for s in data}
        # Masked rows may hold any filler, so there the scores alone have to tell.
        valid = {s.name: _has_valid_arguments(laws[s.name]) for s in data if not s.masked}
        regular = {
            name: jnp.array([jnp.all(getattr(layer, "regular", True)) for layer in _layers(law)]).all()
            for name, law in laws.items()
        }
        return sums, valid, regular

    if chained:
        keys = jax.random.bits(
            jax.random.wrap_key_data(words), (max(_EVALUATIONS // (4 * distinct), 1), 2), "uint32"
        )
        sums, valid, regular = jax.vmap(of_data_set)(keys)
        sums = {name: jax.tree.map(lambda x: x.mean(0), s)._replace(inexact=1.0) for name, s in sums.items()}
        valid, regular = jax.tree.map(jnp.all, (valid, regular))
    else:
        sums, valid, regular = of_data_set(words)

    def values(coordinates: jax.Array) -> dict[str, jax.Array]:
        trace = trace_at(coordinates, {})
        return {name: jnp.ravel(trace[name]["value"]).astype(float) for name in (*shapes, *reported)}

    return Round(
        sum(part.fisher for part in sums.values()),
        {name: part._replace(fisher=jnp.diagonal(part.fisher)) for name, part in sums.items()},
        jax.jacfwd(values)(coordinates),
        valid | {name: jnp.all(supports[name](point[name])) for name in free},
        regular,
    )
