"""A bound model as pure JAX functions of its array arguments, so that compiled code serves new data."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from ts_ppl._core.labels import unflatten
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.dependence import Dependence
from ts_ppl.model.execution import Message, Trace, run, unwrap
from ts_ppl.model.flagged import accurate, visible
from ts_ppl.model.sites import Site, bounds, conditionals, placeholders
from ts_ppl.model.summing import Sum, Table, Terms

Arrays = Mapping[str, Any]


class Density(NamedTuple):
    """The model at one point. A term is -inf wherever the point or the data are impossible.

    Discrete latent sites are summed out. The observations are then not independent, so ``pointwise`` holds
    the log density of each given the others, and need not add up to ``log_likelihood``.
    """

    values: dict[str, Any]  # at the continuous latent sites and the deterministic ones
    log_prior: Any
    log_jacobian: Any  # of the map from unconstrained space; zero if constrained values were given
    log_likelihood: Any  # data sites and factors
    pointwise: dict[str, Any]  # the log-likelihood of each observation, by data site


class Observation(NamedTuple):
    """A data site's values with all that is needed to check them."""

    value: Any
    mask: Any
    low: Any
    high: Any


@dataclass(frozen=True, eq=False)
class Program:
    """A model with everything fixed but ``inputs``: the array arguments that JAX can trace, by path.

    Programs that compute the same thing are equal, so pass one to ``jax.jit`` as a static argument.
    Call the methods under ``jax.enable_x64(True)``.
    """

    model: Callable[..., Any]
    arguments: Arguments
    sites: dict[str, Site]
    input_types: dict[str, jax.ShapeDtypeStruct]

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        def everything(arrays: dict[Any, Any]) -> dict[Any, Any]:
            inputs = {path: arrays["input", path] for path in self.input_types}
            return conditionals(self.trace(inputs, {name: arrays[name] for name in values})) | {
                (name, "observation"): found for name, found in self.observations(inputs).items()
            }

        values = placeholders(self.sites.values())
        flow = Dependence(everything, values | {("input", path): t for path, t in self.input_types.items()})
        return id(self.model), tuple(self.sites.values()), repr(self.input_types), flow.digest()

    def laws(self, inputs: Arrays) -> Dependence:
        """The data flow from the sample sites' values to the sites' laws, labelled ``(site, "law")``.

        It holds the priors, the sampling distribution and the design, and leaves out the observations.
        """
        return Dependence(lambda v: conditionals(self.trace(inputs, v)), placeholders(self.sites.values()))

    @property
    def law_labels(self) -> list[tuple[str, str]]:
        """The outputs of ``laws`` that make up the joint distribution."""
        return [(site.name, "law") for site in self.of_kind("latent", "data", "factor")]

    def of_kind(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites.values() if site.kind in kinds]

    @cached_property
    def latents(self) -> list[Site]:
        """The latent sites of the posterior. It leaves out imputed values that nothing else reads."""
        read = set().union(*(site.parents for site in self.of_kind("latent", "data", "factor")))
        return [s for s in self.of_kind("latent") if s.name in read or not self.is_imputed(s)]

    def is_imputed(self, site: Site) -> bool:
        """Is this the latent half of a site with ``obs_mask``?"""
        return site.name.endswith("_unobserved") and site.name[:-10] + "observed" in self.sites

    @cached_property
    def free_slices(self) -> dict[str, slice]:
        """Where each continuous latent site lies in the flat unconstrained vector."""
        slices, start = {}, 0
        for site in self.latents:
            if site.free_shape is not None:
                slices[site.name] = slice(start, start := start + int(np.prod(site.free_shape)))
        return slices

    @property
    def num_free(self) -> int:
        return max((part.stop for part in self.free_slices.values()), default=0)

    def split(self, flat: Any, names: Collection[str] | None = None) -> dict[str, Any]:
        """A flat vector as unconstrained values by site: of ``names``, or of all continuous latent sites."""
        names = self.free_slices if names is None else names
        return unflatten(flat, {name: self.sites[name].free_shape or () for name in names})

    @cached_property
    def summed(self) -> Sum | None:
        """How the density sums out the discrete latent sites; None if nothing depends on any."""
        sites = self.latents + self.of_kind("data", "factor")
        read = set().union(*(site.parents for site in sites))
        unseen = any(site.derived_observation or site.scaled for site in sites)
        summed = [site for site in self.latents if site.discrete and (unseen or site.name in read)]
        return Sum.of(summed, sites) if summed else None

    def trace(self, inputs: Arrays, values: Arrays, **options: Any) -> Trace:
        """NumPyro's trace with ``values`` at the sample sites; see ``execution.run`` for the options."""
        return run(lambda: self.arguments.with_values(inputs).call(self.model), values, **options)

    def draw(self, inputs: Arrays, key: Any, given: Arrays | None = None) -> dict[str, Any]:
        """One draw of every site, data included, with ``given`` held fixed. ``key`` is a raw uint32 pair."""
        given = given or {}
        drawn = {site.name for site in self.sites.values() if site.sampled and site.name not in given}
        trace = self.trace(inputs, given, draw=drawn, key=key)
        return {
            site.name: trace[site.name]["value"] for site in self.of_kind("latent", "data", "deterministic")
        }

    def observations(self, inputs: Arrays) -> dict[str, Observation]:
        """What each sample site observes (None if nothing), with its mask and its fixed bounds."""
        trace, found = self.trace(inputs, {}), {}
        for site in self.sites.values():
            if site.sampled:
                fn = trace[site.name]["fn"]
                low, high = bounds(fn)
                found[site.name] = Observation(
                    trace[site.name]["value"] if site.observed and not site.derived_observation else None,
                    True if site.moving_mask else visible(fn, trace[site.name]["value"]),
                    -np.inf if site.moving_bounds[0] else low,
                    np.inf if site.moving_bounds[1] else high,
                )
        return found

    def density(self, inputs: Arrays, point: Any, data: Arrays | None = None) -> Density:
        """The log densities at ``point``: a flat unconstrained vector, or a dict of latent values.

        ``data`` stands in for the observations at the data sites that it names.
        """
        free = {} if isinstance(point, Mapping) else self.split(point)
        values = {**(free or point), **(data or {})}
        trace, table = self.trace(inputs, values, free=free), self.table(inputs, values, free)
        summed = table.terms if table else {}
        continuous = [site for site in self.latents if not site.discrete]
        log_prior = log_likelihood = jnp.zeros(())
        for site in continuous:
            if site.name not in summed:
                log_prior += self._terms(site, trace, free).values.sum()
        pointwise = {}
        for site in self.of_kind("data", "factor"):
            if table and site.name in summed:
                terms = table.pointwise(site.name)
            else:
                terms = self._terms(site, trace, free).values
                log_likelihood += terms.sum()
            if site.kind == "data":
                pointwise[site.name] = terms
        if table:
            log_likelihood += table.total(list(summed))
            if any(site.name in summed for site in continuous):
                share = table.total([site.name for site in self.latents if site.name in summed])
                log_prior, log_likelihood = log_prior + share, log_likelihood - share
        return Density(
            {site.name: trace[site.name]["value"] for site in continuous + self.of_kind("deterministic")},
            _or_impossible(log_prior),
            log_jacobian(trace, free),
            _or_impossible(log_likelihood),
            pointwise,
        )

    def _terms(self, site: Site, trace: Trace, free: Collection[str]) -> Terms:
        message = trace[site.name]
        if site.kind != "latent":
            check_support = any(site.moving_bounds) or site.derived_observation
        else:
            check_support = site.name not in free
            if self.is_imputed(site):  # unmasked, so that its unused entries have a proper law
                law = unwrap(message["fn"])[0]
                message = message | {"fn": law.expand(site.shape[: len(site.shape) - law.event_dim])}
        event_dim = message["fn"].event_dim - unwrap(message["fn"])[0].event_dim
        return Terms(site_log_prob(message, check_support), event_dim)

    def reader_terms(
        self, inputs: Arrays, values: Arrays, free: Collection[str], discrete: Arrays
    ) -> dict[str, Terms]:
        """The log densities that depend on the sites to be summed out, at their ``discrete`` values."""
        trace = self.trace(inputs, {**values, **discrete}, free=free)
        return {
            site.name: self._terms(site, trace, free) for site in (self.summed.readers if self.summed else ())
        }

    def table(self, inputs: Arrays, values: Arrays, free: Collection[str] = ()) -> Table | None:
        """``reader_terms`` at every state of the sites to be summed out, if there are any."""
        terms_at = partial(self.reader_terms, inputs, values, free)
        return None if self.summed is None else self.summed.tabulate(terms_at)

    def unconstrain(self, inputs: Arrays, values: Arrays, names: Collection[str] | None = None) -> Any:
        """The inverse of ``split`` and of the map into the support, for a dict of latent values."""
        names = self.free_slices if names is None else names
        trace = self.trace(inputs, {name: values[name] for name in names})
        return jnp.concatenate([jnp.ravel(_bijection(trace[name]).inv(values[name])) for name in names])


def _bijection(message: Message) -> Any:
    return biject_to(message["fn"].support or dist.constraints.real)


def log_jacobian(trace: Trace, free: Arrays) -> Any:
    """Of the map from the unconstrained values ``free`` to those sites' values in ``trace``."""
    terms = (_bijection(trace[n]).log_abs_det_jacobian(u, trace[n]["value"]) for n, u in free.items())
    return sum(map(jnp.sum, terms), jnp.zeros(()))


def _or_impossible(log_density: Any) -> Any:
    return jnp.where(jnp.isnan(log_density), -jnp.inf, log_density)


def site_log_prob(message: Message, check_support: bool = False) -> Any:
    """The log density of each observation at one traced site."""
    fn, value = message["fn"], jnp.asarray(message["value"])
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    if unwrap(fn)[0].support is not None and fn.support.is_discrete and value.dtype == float:
        value = jnp.nan_to_num(value).astype(int)
    fn = accurate(fn)
    terms = fn.log_prob(value)
    # With validation off, NumPyro gives a finite density outside the support.
    if check_support and fn.support is not None:
        hidden = ~jnp.broadcast_to(unwrap(fn)[1], value.shape).any(tuple(range(terms.ndim, value.ndim)))
        terms = jnp.where(fn.support(value) | hidden, terms, -jnp.inf)
    return terms if message["scale"] is None else terms * message["scale"]
