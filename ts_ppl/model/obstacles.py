"""What keeps a model from being simulated, or its likelihood from being used."""

from collections.abc import Iterator
from functools import lru_cache, partial

import jax
import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.errors import ModelError
from ts_ppl.model.data_arguments import Obstacle, reads_observations
from ts_ppl.model.dependence import Dependence
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Arrays, Program, site_log_prob
from ts_ppl.model.signature import box_difference, box_identities
from ts_ppl.model.sites import Site
from ts_ppl.model.summability import form_obstacle, value_obstacle

_CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution)
_INSTEAD = "or use ts.posterior, ts.weighted or ts.nuts, which need no simulation."
_PARTLY_OBSERVED = (
    "Site {!r} observes values that are partly random, as when a scan runs on past its data to forecast. "
    "Bind the model with no further steps."
)


def _site_obstacle(site: Site) -> str | None:
    name = f"Site {site.name!r}"
    if site.kind == "factor":
        return f"{name} is a numpyro.factor, which simulation ignores. Write it as a distribution, {_INSTEAD}"
    if site.derived_observation and site.noisy:
        return _PARTLY_OBSERVED.format(site.name)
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


def _ignores_key(problem: Problem, site: Site) -> bool:
    if site.family is None or site.family.__module__.partition(".")[0] == "numpyro":
        return False
    # Only the site under test is drawn, so that its parents' randomness cannot stand in for its own.
    try:
        flow = Dependence(partial(_draw_one, problem, site.name), {"key": np.zeros(2, np.uint32)})
    except NotImplementedError:
        return True
    return not flow.inputs(site.name)


def simulation_obstacles(problem: Problem) -> Iterator[Obstacle]:
    """Reasons why draws from the model would not follow its density. Ask for no more than you need."""
    program, refused = problem.program, set()

    def at(site: Site, message: str) -> Obstacle:
        refused.add(site.name)
        return Obstacle("prior" if site.kind == "latent" else "data", message)

    for site in problem.sites.values():
        if reason := _site_obstacle(site):
            yield at(site, reason)
    for site in program.latents:
        if site.masked and not program.is_imputed(site) and site.name not in refused:
            yield at(
                site, f"Site {site.name!r} has a masked, so improper, prior. Remove the mask, {_INSTEAD}"
            )
    for site in problem.sites.values():
        if site.family and site.sampled and site.name not in refused and _ignores_key(problem, site):
            yield at(
                site,
                f"Site {site.name!r}: {site.family.__name__}.sample does not draw random values. "
                f"Implement it with the key that it is given, {_INSTEAD}",
            )
    laws = program.laws(problem.inputs)
    if changed := box_difference(box_identities(problem.laws), box_identities(laws)):
        yield Obstacle("data", f"Since the model was bound, {changed}. Otherwise bind the model again.")
    elif laws.digest(*program.law_labels) != problem.fingerprint:
        yield Obstacle(
            "data",
            f"The law of site {problem.data_sites[0]!r} changes from one run of the model to the next, as "
            "with numpy.random, which compiled code would freeze. Draw all noise with numpyro.sample.",
        )
    elif found := reads_observations(problem):
        yield found._replace(message=f"{found.message}, {_INSTEAD}")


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
    for site in program.latents + program.of_kind("data", "factor"):
        if site.noisy and site.derived_observation:
            return _PARTLY_OBSERVED.format(site.name)
        if site.noisy:
            return (
                f"Site {site.name!r} depends on random numbers from numpyro.prng_key(), which a likelihood "
                "would freeze. Draw them with numpyro.sample, or use ts.train, which needs only simulations."
            )
        if site.family is dist.Delta:
            return (
                f"Site {site.name!r} is a Delta, which has no density. Use numpyro.deterministic for a "
                "derived quantity, or ts.train, which needs only simulations."
            )
    for site in program.latents:
        if site.discrete and not observed:
            return (
                f"Latent site {site.name!r} is discrete, and this method needs the marginal law of each "
                "observation. Sum it out in the model (dist.MixtureSameFamily serves mixtures)."
            )
        if site.free_shape is None and not site.discrete:
            return (
                f"Latent site {site.name!r} has a support with no unconstrained form. Reparameterise it, "
                "or use ts.train, which needs only simulations."
            )
    return form_obstacle(problem) or _density_obstacle(program, gradient) or value_obstacle(problem, gradient)


@lru_cache(maxsize=64)
def _density_obstacle(program: Program, gradient: bool) -> str | None:
    def term(name: str, free: jax.Array, inputs: Arrays) -> jax.Array:
        point = program.split(free)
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
            except ModelError as refusal:
                return str(refusal)
            except (NotImplementedError, ValueError, TypeError) as failure:
                # A step of the model with no gradient fails at every site. It most likely feeds the data.
                for site in program.of_kind("data", "factor") + program.latents:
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
    if found := next(simulation_obstacles(problem), None):
        raise ModelError(found.message)


def require_likelihood(problem: Problem, *, gradient: bool = False, observed: bool = True) -> None:
    if reason := likelihood_obstacle(problem, gradient=gradient, observed=observed):
        raise ModelError(reason)
