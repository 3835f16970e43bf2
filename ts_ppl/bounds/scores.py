"""The expected outer product of the scores at a data site, given the data that its distribution reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from ts_ppl.bounds.rules import Rule, choose_rule
from ts_ppl.model.execution import Message, Trace, unwrap
from ts_ppl.model.sites import Site

_GAUSSIAN_VECTORS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)


class Checks(NamedTuple):
    """Weighted sums over observations, and flags, that tell whether their information can be trusted."""

    squares: Any  # of the scores
    score: Any  # zero in expectation, if the model is regular
    weight: Any  # equal to ``count`` in expectation, unless the rule is exact
    count: Any
    lost: Any  # the weight of the values whose score is not finite
    inexact: Any
    invalid: Any  # an argument of the distribution breaks its constraint
    irregular: Any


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


def _multiplicity(site: Site, message: Message) -> Any:
    """How many observations each distinct distribution has."""
    law, mask = unwrap(message["fn"])
    rows = _rows(site, law)
    repeated = tuple(axis for axis, size in enumerate(rows) if size == 1)
    if isinstance(mask, bool):
        return jnp.full(rows, mask * float(np.prod([site.shape[axis] for axis in repeated])))
    mask = jnp.broadcast_to(mask, site.shape)[(..., *(0,) * site.event_dim)]
    return mask.sum(repeated, keepdims=True).astype(float)


def _scored(site: Site, law: dist.Distribution, rule: Rule | None, at: dist.Distribution) -> jax.Array:
    """A function of ``law`` whose derivatives at ``at`` are the scores: (nodes, *rows)."""
    if rule is not None:
        return law.log_prob(rule.values)
    # For a Gaussian vector, the whitened changes of mean and covariance give the information exactly.
    rows, size = _rows(site, at), site.shape[-1]
    root, changed = (jnp.broadcast_to(d.scale_tril, (*rows, size, size)) for d in (at, law))
    mean = solve_triangular(root, jnp.broadcast_to(law.loc, (*rows, size))[..., None], lower=True)
    spread = solve_triangular(root, changed, lower=True)
    whitened = jnp.concatenate([mean, (spread + spread.mT) / 2**0.5], axis=-1)
    return jnp.moveaxis(whitened.reshape(*rows, -1), -1, 0)


def distinct_values(site: Site, trace: Trace) -> int:
    """The number of values in one draw from each of the site's distinct distributions."""
    law = unwrap(trace[site.name]["fn"])[0]
    return int(np.prod(_rows(site, law) + law.event_shape))


@dataclass(frozen=True)
class Cohort:
    """Data sites of one form. Those of a Python loop are stacked, so that their code is compiled once."""

    sites: tuple[Site, ...]

    @classmethod
    def all_of(cls, sites: Sequence[Site], trace: Trace) -> list["Cohort"]:
        alike: dict[Any, list[Site]] = {}
        for site in sites:
            leaves, structure = jax.tree.flatten(law := unwrap(trace[site.name]["fn"])[0])
            form = (structure, tuple(map(jnp.shape, leaves)), site.shape, site.scanned, site.masked)
            # A user's class may keep attributes outside its pytree, and stacking would drop them.
            is_known = all(type(part).__module__.startswith(("numpyro.", "ts_ppl.")) for part in _layers(law))
            alike.setdefault(form if is_known else site.name, []).append(site)
        return [
            cls(tuple(members))
            for group in alike.values()
            for members in ([group] if len(group) > 2 else [[site] for site in group])
        ]

    def _gather(self, read: Callable[[Site], Any]) -> Any:
        parts = [read(site) for site in self.sites]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts) if parts[1:] else parts[0]

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self.sites[1:] else function

    def _laws(self, trace: Trace) -> Any:
        return self._gather(lambda site: unwrap(trace[site.name]["fn"])[0])

    def rule(self, trace: Trace, count: int, words: jax.Array) -> Rule | None:
        """The nodes and weights for ``trace``; None where the information has a closed form."""
        site = self.sites[0]
        if site.family in _GAUSSIAN_VECTORS:
            return None

        def one(law: dist.Distribution, words: jax.Array) -> Rule:
            return choose_rule(law, _rows(site, law), count, (words[0] + 0.5) / 2.0**32, words)

        # Each site gets its own key and shift, from a multiple of the golden ratio.
        steps = (np.arange(len(self.sites))[:, None] * 0x9E3779B9 % 2**32).astype(np.uint32)
        return self._each(one)(self._laws(trace), words + steps if self.sites[1:] else words)

    def scored(self, moved: Trace, rule: Rule | None, trace: Trace) -> jax.Array:
        """The function of the ``moved`` trace whose derivatives are the scores."""
        return self._each(lambda *parts: _scored(self.sites[0], *parts))(
            self._laws(moved), rule, self._laws(trace)
        )

    def information(self, scores: jax.Array, rule: Rule | None, trace: Trace) -> tuple[jax.Array, Checks]:
        """The Fisher information, from the derivatives of ``scored``."""

        def weigh(scores: jax.Array, rule: Rule | None, law: Any, multiplicity: jax.Array) -> tuple[Any, ...]:
            weights = jnp.where(multiplicity > 0, multiplicity * (1.0 if rule is None else rule.weights), 0.0)
            regular = jnp.array([jnp.all(getattr(layer, "regular", True)) for layer in _layers(law)]).all()
            # Masked rows may hold any filler, so there the scores alone have to tell.
            valid = jnp.array(True) if self.sites[0].masked else _has_valid_arguments(law)
            return jnp.broadcast_to(weights, scores.shape[:-1]), ~valid, ~regular

        multiplicity = self._gather(lambda site: _multiplicity(site, trace[site.name]))
        weights, invalid, irregular = self._each(weigh)(scores, rule, self._laws(trace), multiplicity)
        weights, scores = weights.ravel(), scores.reshape(weights.size, -1)
        finite = jnp.isfinite(scores).all(1)
        scores = jnp.where(finite[:, None], scores, 0.0)
        fisher, count = (scores * weights[:, None]).T @ scores, multiplicity.sum()
        inexact = rule is not None and ~jnp.all(rule.exact)
        return fisher, Checks(
            squares=jnp.diagonal(fisher),
            score=inexact * (weights @ scores),
            weight=jnp.where(inexact, weights.sum(), count),
            count=count,
            lost=jnp.where(finite, 0.0, weights).sum(),
            inexact=inexact * 1.0,
            invalid=invalid.any() * 1.0,
            irregular=irregular.any() * 1.0,
        )
