"""What keeps a model from being simulated, or its likelihood from being used. Each answer is a message."""

from collections.abc import Iterator
from functools import lru_cache, partial

import jax
import numpy as np
import numpyro.distributions as dist

from ts_ppl.errors import ModelError
from ts_ppl.model.data_arguments import reads_observations
from ts_ppl.model.dependence import Dependence
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Arrays, Program, site_log_prob
from ts_ppl.model.sites import Site

_CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution)
_INSTEAD = "or use ts.posterior, ts.weighted or ts.nuts, which need no simulation."


def _site_obstacle(site: Site) -> str | None:
    name = f"Site {site.name!r}"
    if site.kind == "factor":
        return f"{name} is a numpyro.factor, which simulation ignores. Write it as a distribution, {_INSTEAD}"
    if site.derived_observation:
        return (
            f"{name} observes a function of latent sites, not data. Move that into its distribution, "
            f"{_INSTEAD}"
        )
    if site.subsampled:
        return f"{name} is in a subsampled plate, so it is not the data. Remove subsample_size, {_INSTEAD}"
    if site.scaled:
        return f"{name} is under handlers.scale, which simulation ignores. Remove the scaling, {_INSTEAD}"
    if site.improper and site.kind == "latent":
        return (
            f"{name} has an improper prior, so there is nothing to draw from. Give it a proper one, "
            f"{_INSTEAD}"
        )
    if site.moving_mask:
        return f"{name} has a mask that depends on other sites. Use a mixture distribution, {_INSTEAD}"
    if site.family is not None and issubclass(site.family, _CENSORED):
        return (
            f"{name} uses {site.family.__name__}, which draws uncensored values. "
            f"Use ts.distributions.Censored, {_INSTEAD}"
        )
    return None


def simulation_obstacles(problem: Problem) -> Iterator[str]:
    """Reasons why draws from the model would not follow its density."""
    program = problem.program
    if found := [reason for site in problem.sites.values() if (reason := _site_obstacle(site))]:
        yield from found
        return
    sampled = [site for site in problem.sites.values() if site.sampled]
    for site in program.latents:
        if site.masked and not program.is_imputed(site):
            yield f"Site {site.name!r} has a masked, so improper, prior. Remove the mask, {_INSTEAD}"
    for site in sampled:
        # Only the site under test is drawn, so that its parents' randomness cannot stand in for its own.
        if site.family is not None and site.family.__module__.partition(".")[0] != "numpyro":
            try:
                flow = Dependence(partial(_draw_one, problem, site.name), {"key": np.zeros(2, np.uint32)})
                is_random = bool(flow.inputs(site.name))
            except NotImplementedError:
                is_random = False
            if not is_random:
                yield (
                    f"Site {site.name!r}: {site.family.__name__}.sample does not draw random values. "
                    f"Implement it with the key that it is given, {_INSTEAD}"
                )
    if program.laws(problem.inputs).digest(*program.law_labels) != problem.fingerprint:
        yield (
            f"The law of site {problem.data_sites[0]!r} changes from one run of the model to the next, as "
            "with numpy.random, which compiled code would freeze. Draw all noise with numpyro.sample."
        )
    elif reason := reads_observations(problem):
        yield f"{reason}, {_INSTEAD}"


def _draw_one(problem: Problem, name: str, key: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: problem.program.trace(problem.inputs, {}, draw=[name], key=key["key"])[name]["value"]}


def likelihood_obstacle(problem: Problem, *, gradient: bool = False, observed: bool = True) -> str | None:
    """Why the likelihood, or its gradient, cannot be evaluated; with ``observed=False``, on any data."""
    program = problem.program
    for site in program.of_kind("data"):
        if not site.sampled:
            return (
                f"Site {site.name!r} is deterministic, so the data have no likelihood. "
                "Observe them through a distribution, or use ts.train, which needs only simulations."
            )
        if observed and not site.observed:
            return f"Site {site.name!r} has no observed data. Bind the model to data first: model.bind(...)."
    for site in program.latents:
        if site.free_shape is None:
            what = "is discrete" if site.discrete else "has a support with no unconstrained form"
            return (
                f"Latent site {site.name!r} {what}. Sum it out or reparameterise it in the model "
                "(dist.MixtureSameFamily serves mixtures), or use ts.train, which treats it as a nuisance."
            )

    return _density_obstacle(program, gradient)


@lru_cache(maxsize=64)
def _density_obstacle(program: Program, gradient: bool) -> str | None:
    def term(name: str, free: jax.Array, inputs: Arrays) -> jax.Array:
        point = {
            n: free[part].reshape(program.sites[n].free_shape) for n, part in program.free_slices.items()
        }
        return site_log_prob(program.trace(inputs, point, free=point)[name]).sum()

    free = jax.ShapeDtypeStruct((program.num_free,), float)
    checks = [("log_prob", lambda f: f), *([("gradient", jax.grad)] if gradient else [])]
    with jax.enable_x64(True):
        for missing, wrap in checks:
            try:
                jax.eval_shape(
                    wrap(lambda free, inputs: program.density(inputs, free).log_likelihood),
                    free,
                    program.input_types,
                )
            except (NotImplementedError, ValueError, TypeError) as failure:
                for site in program.latents + program.of_kind("data", "factor"):
                    try:
                        jax.eval_shape(wrap(partial(term, site.name)), free, program.input_types)
                    except type(failure):
                        cause = str(failure).partition("\n")[0] or type(failure).__name__
                        return (
                            f"Site {site.name!r} has no {missing} ({cause}). Provide one, "
                            "or use ts.train, which needs only simulations."
                        )
                raise
    return None


def require_simulation(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem from model.bind(...), not {type(problem).__name__}.")
    if reason := next(simulation_obstacles(problem), None):
        raise ModelError(reason)


def require_likelihood(problem: Problem, *, gradient: bool = False, observed: bool = True) -> None:
    if reason := likelihood_obstacle(problem, gradient=gradient, observed=observed):
        raise ModelError(reason)
