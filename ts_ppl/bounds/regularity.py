"""Which models have no Cramér-Rao bound."""

from weakref import WeakKeyDictionary

from ts_ppl._core.errors import ModelError
from ts_ppl.model.generative import feedback_refusal, generative
from ts_ppl.model.problem import Problem, require_problem
from ts_ppl.model.requirements import NUMPYRO_CENSORED, can_simulate, likelihood_refusal
from ts_ppl.model.roles import continuous_parameters, random_effects
from ts_ppl.model.sites import Site

_MAX_ENTRIES = 2_000
_MAX_SCORES = 100_000_000  # observations times parameters; four nodes of each are held at once, in 3 GB

_checked: WeakKeyDictionary[Problem, str | None] = WeakKeyDictionary()


def _instead(problem: Problem) -> str:
    return " ts.assess measures an estimator's error without a bound." if can_simulate(problem) else ""


def _why_irregular(problem: Problem, site: Site) -> str | None:
    if site.kind == "factor":
        return "is a numpyro.factor, so there is no distribution of data to average over. Write it as one."
    if site.derived_observation:
        return "observes a function of latent sites, not data. Move that function into its distribution."
    if site.scaled or site.moving_mask:
        what = "is under handlers.scale" if site.scaled else "has a mask that depends on other sites"
        return f"{what}, so its likelihood is not the density of its draws. Remove that."
    if any(site.moving_bounds):
        return (
            "has a support that depends on a parameter. The Cramér-Rao bound does not hold there, and "
            f"estimators can beat it.{_instead(problem)}"
        )
    if site.family and issubclass(site.family, NUMPYRO_CENSORED):
        return (
            f"uses {site.family.__name__}, whose flags do not say how censoring arises, and the expected "
            "information depends on that. Compute them in the model from the data and the limits, or use "
            "ts.distributions.Censored or the standard errors of ts.mle."
        )
    return None


def _why_no_bound(problem: Problem) -> str | None:
    program = problem.program
    for site in program.of_kind("data", "factor"):
        if reason := _why_irregular(problem, site):
            return f"Site {site.name!r} {reason}"
    for site in (site for site in program.latents if site.discrete and (site.masked or site.scaled)):
        return (
            f"Site {site.name!r} is masked or scaled, so its density is not that of its draws. Remove that."
        )
    discrete = {site.name for site in program.latents if site.discrete}
    effects = [site for site in random_effects(program, problem.targets) if not site.discrete]
    if effects := effects + [site for site in continuous_parameters(program) if site.parents & discrete]:
        return (
            f"Site {effects[0].name!r} is a random effect or a local latent. The Cramér-Rao bound needs the "
            "marginal likelihood, as a bound that held it fixed would answer another question. Integrate it "
            f"out in the model (with a mixture or a multivariate normal, say).{_instead(problem)}"
        )
    entries = sum(site.size for site in continuous_parameters(program))
    scores = entries * sum(site.size for site in program.of_kind("data") if site.masked or not site.shared)
    if entries > _MAX_ENTRIES or scores > _MAX_SCORES:
        return (
            f"The bound is limited to {_MAX_ENTRIES:,} parameters and {_MAX_SCORES:,} scores (parameters "
            f"times unlike observations); here there are {entries:,} and {scores:,}. Use a smaller design."
        )
    if reason := likelihood_refusal(problem, gradient=True, observed=False):
        return reason
    # Priors play no part in the bound, so they may be computed from the data.
    if (refusal := feedback_refusal(problem)) and refusal.kind != "prior":
        return f"The expected information is an average over simulated data. {refusal.message}."
    return None


def require_regular(problem: Problem) -> None:
    """Raise a ModelError if the model has no Cramér-Rao bound at any point."""
    require_problem(problem)
    if problem not in _checked:
        _checked[problem] = _why_no_bound(generative(problem))
    if reason := _checked[problem]:
        raise ModelError(reason)
