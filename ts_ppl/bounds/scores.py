"""The expected outer product of the scores at a data site, given the data that its distribution reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import polygamma

from ts_ppl.bounds.rules import Quadrature, Resolution, choose_quadrature
from ts_ppl.distributions.inspection import has_valid_arguments, is_regular
from ts_ppl.model.recording import Message, Trace
from ts_ppl.model.sites import Site

_CLOSED_FORMS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.Dirichlet)


class Checks(NamedTuple):
    """Weighted sums over observations, and flags, that tell whether their information can be trusted."""

    squares: Any  # of the scores
    score: Any  # zero in expectation, if the model is regular
    weight: Any  # equal to ``count`` in expectation, unless the rule is exact
    count: Any
    lost: Any  # the weight of the values whose score is not finite
    unresolved: Any  # the weight of those that rounding has spoiled
    inexact: Any
    invalid: Any  # an argument of the distribution breaks its constraint
    irregular: Any


def _rows(site: Site, fn: dist.Distribution) -> tuple[int, ...]:
    """The shape of the distinct distributions at a site."""
    full = site.shape[: len(site.shape) - site.event_dim]
    return full if site.scanned else (1,) * (len(full) - len(fn.batch_shape)) + fn.batch_shape


def _multiplicity(site: Site, message: Message) -> Any:
    """How many observations each distinct distribution has."""
    fn, mask = message["base"], message["mask"]
    rows = _rows(site, fn)
    repeated = tuple(axis for axis, size in enumerate(rows) if size == 1)
    if not np.ndim(mask) and not isinstance(mask, jax.Array):
        return jnp.full(rows, bool(mask) * float(np.prod([site.shape[axis] for axis in repeated])))
    mask = jnp.broadcast_to(mask, site.shape)[(..., *(0,) * site.event_dim)]
    return mask.sum(repeated, keepdims=True).astype(float)


def _scored(site: Site, fn: dist.Distribution, rule: Quadrature | None, at: dist.Distribution) -> jax.Array:
    """A function of ``fn`` whose derivatives at ``at`` are the scores: (nodes, *rows)."""
    if rule is not None:
        return jnp.broadcast_to(fn.log_prob(rule.values), (len(rule.values), *_rows(site, at)))
    rows, size = _rows(site, at), site.shape[-1]
    if site.family is dist.Dirichlet:  # the concentrations, times a root of their information
        fixed, changed = (jnp.broadcast_to(d.concentration, (*rows, size)).astype(float) for d in (at, fn))
        fisher = polygamma(1, fixed)[..., None] * np.eye(size) - polygamma(1, fixed.sum(-1))[..., None, None]
        return jnp.einsum("...ij,...i->j...", jnp.linalg.cholesky(fisher), changed)
    # For a Gaussian vector, the whitened changes of mean and covariance give the information exactly.
    root, changed = (jnp.broadcast_to(d.scale_tril, (*rows, size, size)) for d in (at, fn))
    mean = solve_triangular(root, jnp.broadcast_to(fn.loc, (*rows, size))[..., None], lower=True)
    spread = solve_triangular(root, changed, lower=True)
    whitened = jnp.concatenate([mean, (spread + spread.mT) / 2**0.5], axis=-1)
    return jnp.moveaxis(whitened.reshape(*rows, -1), -1, 0)


def distinct_values(site: Site, trace: Trace) -> int:
    """The number of values in one draw from each of the site's distinct distributions."""
    fn = trace[site.name]["base"]
    return int(np.prod(_rows(site, fn) + fn.event_shape))


@dataclass(frozen=True)
class Cohort:
    """Data sites of one form. Those of a Python loop are stacked, so that their code is compiled once."""

    sites: tuple[Site, ...]

    @classmethod
    def all_of(cls, sites: Sequence[Site], trace: Trace) -> list["Cohort"]:
        alike: dict[Any, list[Site]] = {}
        for site in sites:
            leaves, structure = jax.tree.flatten(trace[site.name]["base"])
            form = (structure, tuple(map(jnp.shape, leaves)), site.shape, site.scanned, site.masked)
            alike.setdefault(form, []).append(site)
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

    def _distributions(self, trace: Trace) -> Any:
        return self._gather(lambda site: trace[site.name]["base"])

    def rule(self, trace: Trace, resolution: Resolution, words: jax.Array) -> Quadrature | None:
        """The nodes and weights for ``trace``; None where the information has a closed form."""
        site = self.sites[0]
        if site.family in _CLOSED_FORMS:
            return None

        def one(fn: dist.Distribution, words: jax.Array) -> Quadrature:
            return choose_quadrature(fn, _rows(site, fn), resolution, (words[0] + 0.5) / 2.0**32, words)

        # Each site gets its own key and shift, from a multiple of the golden ratio.
        steps = (np.arange(len(self.sites))[:, None] * 0x9E3779B9 % 2**32).astype(np.uint32)
        return self._each(one)(self._distributions(trace), words + steps if self.sites[1:] else words)

    def scored(self, moved: Trace, rule: Quadrature | None, trace: Trace) -> jax.Array:
        """The function of the ``moved`` trace whose derivatives are the scores."""
        return self._each(lambda *parts: _scored(self.sites[0], *parts))(
            self._distributions(moved), rule, self._distributions(trace)
        )

    def information(
        self, scores: jax.Array, rule: Quadrature | None, trace: Trace
    ) -> tuple[jax.Array, Checks]:
        """The Fisher information, from the derivatives of ``scored``."""

        def weigh(
            scores: jax.Array, rule: Quadrature | None, fn: Any, multiplicity: jax.Array
        ) -> tuple[Any, ...]:
            weights = jnp.where(multiplicity > 0, multiplicity * (1.0 if rule is None else rule.weights), 0.0)
            # Masked rows may hold any filler, so there the scores alone have to tell.
            valid = jnp.array(True) if self.sites[0].masked else has_valid_arguments(fn)
            return jnp.broadcast_to(weights, scores.shape[:-1]), ~valid, ~is_regular(fn)

        multiplicity = self._gather(lambda site: _multiplicity(site, trace[site.name]))
        weights, invalid, irregular = self._each(weigh)(
            scores, rule, self._distributions(trace), multiplicity
        )
        spoiled = rule is not None and jnp.ndim(rule.unresolved) == weights.ndim and rule.unresolved
        unresolved = jnp.where(spoiled, weights, 0.0).sum()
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
            unresolved=unresolved,
            inexact=inexact * 1.0,
            invalid=invalid.any() * 1.0,
            irregular=irregular.any() * 1.0,
        )
