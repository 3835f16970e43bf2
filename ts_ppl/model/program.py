"""A bound model as pure JAX functions of its array inputs, so that compiled code serves new data."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.domain import nearest_turn
from ts_ppl._core.labels import unflatten
from ts_ppl._jax.identity import is_opaque
from ts_ppl.distributions.black_box import BlackBox, boxes_in
from ts_ppl.distributions.inspection import hides_code
from ts_ppl.distributions.numpyro_censored import accurate
from ts_ppl.distributions.precise import FROM_UNCONSTRAINED, log_shares
from ts_ppl.distributions.supports import bijection, is_circular, is_discrete, joint_constraint
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.distributions.wrapping import unwrap
from ts_ppl.model.enumeration import Enumeration, StateTable
from ts_ppl.model.forward import ChainTable
from ts_ppl.model.markov import Chain
from ts_ppl.model.recording import Arrays, Message, Recording, Trace
from ts_ppl.model.recursion import Recursion
from ts_ppl.model.sites import Site, named, placeholders


class Density(NamedTuple):
    """The model at one point. A term is -inf wherever the point or the data are impossible.

    Discrete latent sites are summed out. The observations are then not independent, so ``pointwise`` holds
    the log density of each given the others, and need not add up to ``log_likelihood``.
    """

    values: dict[str, Any]  # at the continuous latent sites and the deterministic ones
    log_prior: Any
    log_jacobian: Any  # of the map from unconstrained space; zero if constrained values were given
    log_likelihood: Any  # data sites and factors
    pointwise: dict[str, Any]  # the log-likelihood of each observation, by data site or factor
    priors: dict[str, Any]  # the parts of ``log_prior``, by latent site


class Observation(NamedTuple):
    """A data site's values with all that is needed to check them."""

    value: Any
    mask: Any
    low: Any
    high: Any


@dataclass(frozen=True, eq=False)
class Program:
    """A model with everything fixed but its ``inputs``, which are arrays by path.

    Programs that compute the same thing are equal, so pass one to ``jax.jit`` as a static argument. One that
    runs code which its trace does not show equals no other. Call the methods under ``jax.enable_x64(True)``.
    """

    recording: Recording
    sites: dict[str, Site]
    # If the distributions are to read the data that are given or drawn, and not the inputs.
    recursion: Recursion | None = field(default=None, kw_only=True)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.identity == other.identity

    @cached_property
    def identity(self) -> tuple[Any, ...]:
        trace = self.recording if self.recording.opaque else self.recording.digest
        return trace, self.recursion and self.recursion.digest, *self.sites.values()

    @cached_property
    def _hash(self) -> int:
        return hash(self.identity)

    @property
    def input_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.recording.input_types

    def of_kind(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites.values() if site.kind in kinds]

    @cached_property
    def latents(self) -> list[Site]:
        """The latent sites of the posterior. It leaves out imputed values that nothing else reads."""
        read = set().union(*(site.parents for site in self.of_kind("latent", "data", "factor")))
        return [site for site in self.of_kind("latent") if site.name in read or not site.imputed]

    @cached_property
    def has_hierarchy(self) -> bool:
        """Does the prior of a continuous latent site read another?"""
        names = {site.name for site in self.latents if not site.discrete}
        return any(self.sites[name].parents & names for name in names)

    def ancestors(self, names: Iterable[str], known: Container[str] = ()) -> set[str]:
        """``names`` and all the sites that they are drawn from, short of the ``known`` ones."""
        reached: set[str] = set()
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in reached and name not in known:
                reached.add(name)
                waiting += self.sites[name].parents
        return reached

    def inputs_read(self, names: Iterable[str], *parts: str) -> frozenset[str]:
        """The paths of the inputs that these parts of these sites' messages are computed from."""
        sources = (self.recording.sources[name].get(part, frozenset()) for name in names for part in parts)
        return named(frozenset().union(*sources), "input")

    @cached_property
    def design_inputs(self) -> frozenset[str]:
        """The inputs that the priors or the sampling distribution read: covariates, limits and the like."""
        return self.inputs_read((site.name for site in self.of_kind("latent", "data", "factor")), "base")

    @cached_property
    def black_boxes(self) -> dict[str, list[BlackBox]]:
        """In program order, each site that is or wraps a ``BlackBox``. Parameters are mere placeholders."""
        messages = self.recording.abstract.items() if self.recording.opaque else ()
        return {name: boxes for name, message in messages if (boxes := boxes_in(message.get("base")))}

    @cached_property
    def has_callbacks(self) -> bool:
        """Does it run code that the trace does not show, other than that of its ``black_boxes``?"""
        bases = (message.get("base") for message in self.recording.abstract.values())
        return self.recording.opaque and (
            is_opaque(self.recording.jaxpr)
            or any(isinstance(base, TracedDistribution) and hides_code(base) for base in bases)
        )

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

    def unconstrain(self, inputs: Arrays, values: Arrays, names: Collection[str] | None = None) -> Any:
        """The inverse of ``split`` and of the map into the support, for a dict of latent values."""
        names = self.free_slices if names is None else names
        trace = self.trace(inputs, {name: values[name] for name in names})
        return jnp.concatenate([jnp.ravel(bijection(trace[name]["fn"]).inv(values[name])) for name in names])

    def trace(self, inputs: Arrays, values: Arrays, **options: Any) -> Trace:
        """The trace with ``values`` at the sample sites; see ``Recording.replay`` for the options."""
        if self.recursion:
            return self.recursion.replay(self.recording, inputs, values, **options)
        return self.recording.replay(inputs, values, **options)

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
        return self.observations_in(self.trace(inputs, {}))

    def observations_in(self, trace: Trace) -> dict[str, Observation]:
        return {
            name: Observation(
                trace[name]["value"] if site.observed and not site.derived_observation else None,
                True if site.moving_mask else trace[name]["visible"],
                -np.inf if site.moving_bounds[0] else trace[name]["low"],
                np.inf if site.moving_bounds[1] else trace[name]["high"],
            )
            for name, site in self.sites.items()
            if site.sampled
        }

    @cached_property
    def enumeration(self) -> Enumeration | Chain | None:
        """How the density sums out the discrete latent sites; None if nothing depends on any."""
        sites = self.latents + self.of_kind("data", "factor")
        read = set().union(*(site.parents for site in sites))
        unseen = any(site.derived_observation or site.scaled for site in sites)
        summed = tuple(site for site in self.latents if site.discrete and (unseen or site.name in read))
        return _enumeration(Program(self.recording, self.sites), summed) if summed else None

    def state_table(
        self, inputs: Arrays, values: Arrays, free: Collection[str] = ()
    ) -> StateTable | ChainTable | None:
        """The log densities at every state of the sites to be summed out, if there are any."""
        if (enumeration := self.enumeration) is None:
            return None
        return enumeration.tabulate(
            lambda states: self.site_terms(enumeration.readers, inputs, {**values, **states}, free)
        )

    def site_terms(
        self, sites: Iterable[Site], inputs: Arrays, values: Arrays, free: Collection[str] = ()
    ) -> dict[str, Any]:
        """The log density of each entry of these sites."""
        trace = self.trace(inputs, values, free=free)
        return {site.name: _terms(site, trace[site.name], free) for site in sites}

    def density(self, inputs: Arrays, point: Any, data: Arrays | None = None) -> Density:
        """The log densities at ``point``: a flat unconstrained vector, or a dict of latent values.

        ``data`` stands in for the observations at the data sites that it names.
        """
        free = {} if isinstance(point, Mapping) else self.split(point)
        values = {**(free or point), **(data or {})}
        trace, table = self.trace(inputs, values, free=free), self.state_table(inputs, values, free)
        summed = table.terms if table else {}
        continuous = [site for site in self.latents if not site.discrete]
        priors = {
            s.name: _prior_terms(s, trace[s.name], free).sum() for s in continuous if s.name not in summed
        }
        log_likelihood, pointwise = jnp.zeros(()), {}
        for site in self.of_kind("data", "factor"):
            if table and site.name in summed:
                terms = table.pointwise(site.name)
            else:
                terms = _terms(site, trace[site.name], free)
                log_likelihood += terms.sum()
            pointwise[site.name] = terms
        if table:
            log_likelihood += table.total(list(summed))
            if mixed := [site.name for site in continuous if site.name in summed]:
                share = table.total([site.name for site in self.latents if site.name in summed])
                priors[mixed[0]], log_likelihood = share, log_likelihood - share
        return Density(
            {site.name: trace[site.name]["value"] for site in continuous + self.of_kind("deterministic")},
            _or_impossible(sum(priors.values(), jnp.zeros(()))),
            log_jacobian(trace, free),
            _or_impossible(log_likelihood),
            pointwise,
            priors,
        )


@lru_cache(maxsize=64)
def _enumeration(program: Program, summed: tuple[Site, ...]) -> Enumeration | Chain:
    names = {site.name for site in summed}
    readers = tuple(
        site
        for site in program.latents + program.of_kind("data", "factor")
        if site.name in names or site.parents & names or site.derived_observation or site.scaled
    )
    values = placeholders(program.of_kind("latent"))
    arguments = summed, readers, partial(program.site_terms, readers), (program.input_types, values)
    plan = Enumeration.of(*arguments)
    if plan.is_possible or not all(site.states for site in summed):
        return plan
    return Chain.of(*arguments) or plan


def _terms(site: Site, message: Message, free: Collection[str]) -> Any:
    if site.kind != "latent":
        return site_log_prob(message, any(site.moving_bounds) or site.derived_observation)
    if site.imputed:  # unmasked, so that its unused entries have a proper distribution
        base = message["base"]
        message = message | {"fn": base.expand(site.shape[: len(site.shape) - base.event_dim])}
    return site_log_prob(message, site.name not in free)


def _prior_terms(site: Site, message: Message, free: Arrays) -> Any:
    """From the unconstrained value if possible, since the value itself may have rounded onto a bound."""
    form = FROM_UNCONSTRAINED.get(type(message["base"]))
    if form is None or site.name not in free or site.masked or site.scaled or site.scanned:
        return _terms(site, message, free)
    return form(message["base"], free[site.name])


def log_jacobian(trace: Trace, free: Arrays) -> Any:
    """Of the map from the unconstrained values ``free`` to those sites' values in ``trace``."""

    def terms(message: Message, unconstrained: Any) -> Any:
        if joint_constraint(message["fn"]) == "simplex":  # a share may have rounded to zero
            return log_shares(unconstrained)
        return bijection(message["fn"]).log_abs_det_jacobian(unconstrained, message["value"])

    return sum((jnp.sum(terms(trace[name], each)) for name, each in free.items()), jnp.zeros(()))


def _or_impossible(log_density: Any) -> Any:
    return jnp.where(jnp.isnan(log_density), -jnp.inf, log_density)


def site_log_prob(message: Message, check_support: bool = False) -> Any:
    """The log density of each observation at one traced site."""
    fn, value = message["fn"], jnp.asarray(message["value"])
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    if is_discrete(message["base"]) and value.dtype == float:
        value = jnp.nan_to_num(value).astype(int)
    if is_circular(fn):
        value = nearest_turn(value, 0.0)
    fn = accurate(fn)
    terms = fn.log_prob(value)
    # With validation off, NumPyro gives a finite density outside the support.
    if check_support and fn.support is not None:
        hidden = ~jnp.broadcast_to(unwrap(fn)[1], value.shape).any(tuple(range(terms.ndim, value.ndim)))
        terms = jnp.where(fn.support(value) | hidden, terms, -jnp.inf)
    return terms if message["scale"] is None else terms * message["scale"]
