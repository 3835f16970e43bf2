"""What a model needs in order to be simulated, or to have a likelihood."""

from collections.abc import Container, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.errors import ModelError
from ts_ppl._jax.flow import dependencies
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.model.enumeration import MOST_STATES, MOST_TERMS, Enumeration
from ts_ppl.model.generative import Refusal, feedback_refusal, generative
from ts_ppl.model.problem import Problem, require_problem
from ts_ppl.model.program import Program, site_log_prob
from ts_ppl.model.recording import Arrays
from ts_ppl.model.sites import Site

NUMPYRO_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_OR_TRAIN = ", or use ts.train, which needs only simulations"
_OR_NUISANCE = ", or use ts.train, which treats it as a nuisance"
_PARTLY_OBSERVED = (
    "Site {!r} observes values that are partly random, as when a scan runs on past its data to forecast. "
    "Bind the model with no further steps"
)
_UNREPEATABLE = (
    "The distribution or the data of site {!r} change from one run of the model to the next, as with "
    "numpy.random, which compiled code would freeze. Draw all noise with numpyro.sample"
)


class _NoLikelihood(NamedTuple):
    """Why there is no likelihood, without a full stop; and what to add if the model can be simulated."""

    message: str
    if_simulated: str = ""


def _ignores_key(program: Program, site: Site) -> bool:
    base = program.recording.abstract[site.name]["base"]
    if not isinstance(base, TracedDistribution):
        return False
    if "sample" not in base.methods:
        return isinstance(base.static.failures["sample"], NotImplementedError)
    traced = next(iter(base.methods["sample"].values()))
    key: list[frozenset[str]] = [frozenset()] * len(traced.constants) + [frozenset(["key"])]
    return not any(dependencies(traced.computation.jaxpr, key))


def _why_not_drawn(program: Program, site: Site) -> str | None:
    """The cause and the remedy, as a clause about the site."""
    if site.kind == "factor":
        return "is a numpyro.factor, which simulation ignores. Write it as a distribution"
    if site.derived_observation:
        return "observes a function of latent sites, not data. Move that into its distribution"
    if site.subsampled:
        return "is in a subsampled plate, so it is not the data. Remove subsample_size"
    if site.scaled:
        return "is under handlers.scale, which simulation ignores. Remove the scaling"
    if site.moving_mask:
        return "has a mask that depends on other sites. Use a mixture distribution"
    if site.family is None:
        return None
    if issubclass(site.family, NUMPYRO_CENSORED):
        sign = {dist.LeftCensoredDistribution: "<=", dist.RightCensoredDistribution: ">="}.get(site.family)
        flags = f"Compute the flags in the model, as censored=y {sign} limit, or use" if sign else "Use"
        return (
            f"uses {site.family.__name__}, whose flags do not say at what limit each value is censored. "
            f"{flags} ts.distributions.Censored"
        )
    if not site.has_improper_prior and _ignores_key(program, site):
        name = site.family.__name__
        return f"uses {name}, whose sample does not draw random values. Draw them with its key"
    return None


def _improper_refusal(problem: Problem, names: list[str]) -> Refusal:
    def example(name: str) -> str:
        domain = problem.domain(name)
        low, high = float(np.max(domain.low)), float(np.min(domain.high))
        low = low if np.isfinite(low) else min(high - 10, -10)
        high = high if np.isfinite(high) else max(low + 10, 10)
        return "..." if domain.joint or domain.discrete else f"dist.Uniform({low:g}, {high:g})"

    proposal = ", ".join(f"{name!r}: {example(name)}" for name in names)
    return Refusal(
        "prior",
        f"Site {names[0]!r} has an improper prior, so there is nothing to draw from. Train over a range that "
        f"holds every plausible value, as in ts.train(problem, proposal={{{proposal}}}), or give it a proper "
        "prior",
    )


def simulation_refusals(problem: Problem, supplied: Container[str] = ()) -> Iterator[Refusal]:
    """Reasons why draws from the model would not follow its density. Ask for no more than you need.

    The latent sites in ``supplied`` are not drawn from their priors.
    """
    for refusal in _why_not_simulated(problem, supplied):
        method = posterior_method(problem)
        instead = f", or use {method}, which needs no simulation" if method else ""
        yield refusal._replace(message=f"{refusal.message}{instead}.")


def can_simulate(problem: Problem) -> bool:
    return next(_why_not_simulated(problem), None) is None


def posterior_method(problem: Problem) -> str | None:
    """The likelihood method that a message may recommend for this model, if it can use any."""
    observed = all(site.observed for site in problem.program.of_kind("data"))
    if _why_no_likelihood(problem, False, observed):
        return None
    return "ts.weighted" if _why_no_likelihood(problem, True, observed) else "ts.posterior"


def or_posterior(problem: Any) -> str:
    """The end of a remedy, without a full stop. Empty unless ``problem`` is one that has a likelihood."""
    method = isinstance(problem, Problem) and posterior_method(problem)
    return f", or use {method}" if method else ""


def _why_not_simulated(problem: Problem, supplied: Container[str] = ()) -> Iterator[Refusal]:
    problem = generative(problem)
    for site in problem.sites.values():
        if site.derived_observation and site.noisy:
            yield Refusal("data", _PARTLY_OBSERVED.format(site.name))
        elif why := _why_not_drawn(problem.program, site):
            yield Refusal("prior" if site.kind == "latent" else "data", f"Site {site.name!r} {why}")
    if improper := [
        s.name for s in problem.sites.values() if s.has_improper_prior and s.name not in supplied
    ]:
        yield _improper_refusal(problem, improper)
    if not problem.repeatable:
        yield Refusal("data", _UNREPEATABLE.format(problem.program.of_kind("data", "factor")[0].name))
    elif refusal := feedback_refusal(problem):
        yield refusal


def likelihood_refusal(problem: Problem, *, gradient: bool = False, observed: bool = True) -> str | None:
    """Why the likelihood, or its gradient, cannot be evaluated; with ``observed=False``, on any data."""
    if (why := _why_no_likelihood(problem, gradient, observed)) is None:
        return None
    return f"{why.message}{why.if_simulated if why.if_simulated and can_simulate(problem) else ''}."


def is_only_simulated(problem: Problem) -> bool:
    """Does the model lack a likelihood for its data, for a reason that simulating it gets round?"""
    why, data = _why_no_likelihood(problem, False, True), problem.data_sites
    return bool(why and why.if_simulated and problem.observed.keys() >= set(data) and can_simulate(problem))


def _why_no_likelihood(problem: Problem, gradient: bool, observed: bool) -> _NoLikelihood | None:
    program = problem.program
    for site in program.of_kind("data"):
        if not site.sampled:
            return _NoLikelihood(
                f"Site {site.name!r} is deterministic, so the data have no likelihood. "
                f"Observe them through a distribution",
                _OR_TRAIN,
            )
        if observed and not site.observed:
            return _NoLikelihood(
                f"Site {site.name!r} has no observed data. Bind the model to data first: model.bind(...)"
            )
    if not problem.repeatable:
        return _NoLikelihood(_UNREPEATABLE.format(program.of_kind("data", "factor")[0].name))
    for site in program.latents + program.of_kind("data", "factor"):
        if site.noisy and site.derived_observation:
            return _NoLikelihood(_PARTLY_OBSERVED.format(site.name))
        if site.noisy:
            return _NoLikelihood(
                f"Site {site.name!r} depends on random numbers from numpyro.prng_key(), which a likelihood "
                f"would freeze. Draw them with numpyro.sample",
                _OR_TRAIN,
            )
        if site.family is dist.Delta:
            return _NoLikelihood(
                f"Site {site.name!r} is a Delta, which has no density. Use numpyro.deterministic for a "
                f"derived quantity",
                _OR_TRAIN,
            )
    for site in program.latents:
        if site.free_shape is None and not site.discrete:
            return _NoLikelihood(
                f"Latent site {site.name!r} has a support with no unconstrained form. Reparameterise it",
                _OR_TRAIN,
            )
    reason = _missing_method(program, False) or _why_not_summed(problem)
    return reason or (_missing_method(program, True) or _lost_gradient(problem) if gradient else None)


@lru_cache(maxsize=64)
def _missing_method(program: Program, gradient: bool) -> _NoLikelihood | None:
    """Names a site that has no ``log_prob``, or no gradient."""
    # A step of the model with no gradient fails at every site. It most likely feeds the data.
    sites = program.of_kind("data", "factor") + program.latents

    def total(sites: list[Site], free: jax.Array, inputs: Arrays) -> jax.Array:
        point = program.split(free)
        trace = program.trace(inputs, point, free=point)
        return sum((site_log_prob(trace[site.name]).sum() for site in sites), jnp.zeros(()))

    def failure_of(sites: list[Site]) -> Exception | None:
        function = jax.grad(partial(total, sites)) if gradient else partial(total, sites)
        try:
            with jax.enable_x64(True):
                jax.eval_shape(
                    function, jax.ShapeDtypeStruct((program.num_free,), float), program.input_types
                )
        except (NotImplementedError, ValueError, TypeError) as failure:
            return failure
        return None

    for site in sites if failure_of(sites) else ():
        if isinstance(failure := failure_of([site]), ModelError):
            return _NoLikelihood(str(failure).removesuffix("."))
        if failure:
            cause = str(failure).partition("\n")[0] or type(failure).__name__
            missing = "gradient" if gradient else "log_prob"
            return _NoLikelihood(f"Site {site.name!r} has no {missing} ({cause}). Provide one", _OR_TRAIN)
    return None


def _why_not_summed(problem: Problem) -> _NoLikelihood | None:
    """Why the discrete latent sites cannot be summed out exactly."""
    program, plan = problem.program, problem.program.enumeration
    names = frozenset(site.name for site in program.latents if site.discrete)
    for site in map(problem.sites.__getitem__, problem.targets):
        if read := names & ({site.name} if site.sampled else site.parents):
            return _NoLikelihood(
                f"Target {site.name!r} needs the discrete site {min(read)!r}, which the likelihood methods "
                "sum out. Name the other sites with @ts.simulator(targets=[...])",
                ", or use ts.train",
            )
    for site in program.latents:
        if any(site.moving_bounds) and not site.discrete and (read := site.parents & names):
            return _NoLikelihood(
                f"The support of site {site.name!r} depends on the discrete site {min(read)!r}. Give it one "
                f"support",
                _OR_NUISANCE,
            )
    if plan is None:
        return None
    if isinstance(plan, Enumeration):
        for site in (site for site in plan.whole + plan.by_row if site.states is None):
            return _NoLikelihood(
                f"Latent site {site.name!r} is discrete, with no fixed and finite set of values. Sum it out "
                f"in the model or give it integer bounds",
                _OR_NUISANCE,
            )
        for reader in (name for name, axes in plan.axes.items() if axes is None):
            return _NoLikelihood(
                f"Latent site {plan.by_row[0].name!r} is discrete, and cannot be summed out row by row or as "
                f"a Markov chain, because a row of site {reader!r} depends on too many other rows of it. Sum "
                "it out in the model",
                _OR_NUISANCE,
            )
    terms = plan.count * sum(site.size for site in plan.readers)
    if plan.count > 10**15:  # as for the sites of a Python loop
        return _NoLikelihood(
            f"Latent site {plan.name!r} and the other discrete sites form no Markov chain, and have too many "
            "joint values to try. Sum them out in the model",
            _OR_NUISANCE,
        )
    if plan.count > MOST_STATES or terms > MOST_TERMS:
        return _NoLikelihood(
            f"Summing out the discrete site {plan.name!r} takes {plan.count:,} states and {terms:,} terms, "
            f"and the limits are {MOST_STATES:,} and {MOST_TERMS:,}. Sum it out in the model",
            _OR_NUISANCE,
        )
    return None


@partial(jax.jit, static_argnums=0)
def _has_impossible_state(program: Program, inputs: Arrays, point: Any) -> Any:
    free = program.split(point)
    table = program.state_table(inputs, free, free)
    return table and jnp.array([jnp.isinf(terms).any() for terms in table.terms.values()]).any()


@partial(jax.jit, static_argnums=0)
def _has_nan_gradient(program: Program, inputs: Arrays, point: Any) -> Any:
    value, gradient = jax.value_and_grad(lambda p: program.density(inputs, p).log_likelihood)(point)
    return jnp.isfinite(value) & jnp.isnan(gradient).any()


def _lost_gradient(problem: Problem) -> _NoLikelihood | None:
    """An impossible state adds nothing to a sum, but its gradient may be NaN. Only values can show that."""
    program, inputs = problem.program, problem.inputs
    if program.enumeration is None:
        return None
    with jax.enable_x64(True):
        for point in np.random.default_rng(0).uniform(-2, 2, (16, program.num_free)):
            if _has_impossible_state(program, inputs, point) and _has_nan_gradient(program, inputs, point):
                return _NoLikelihood(
                    f"Some values of the discrete site {program.enumeration.name!r} make the data "
                    "impossible, "
                    "and the gradient NaN. Sum it out in the model (with dist.ZeroInflatedPoisson, say), or "
                    "use ts.weighted"
                )
    return None


def require_simulation(problem: Problem, supplied: Container[str] = ()) -> None:
    require_problem(problem)
    if refusal := next(simulation_refusals(problem, supplied), None):
        raise ModelError(refusal.message)


def require_likelihood(problem: Problem, *, gradient: bool = False, observed: bool = True) -> None:
    if reason := likelihood_refusal(problem, gradient=gradient, observed=observed):
        raise ModelError(reason)
