"""Can a model's discrete latent sites be summed out exactly?"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.summing import MOST_STATES

_MOST_TERMS = 2**26
_TRIALS = 48
_INSTEAD = "or use ts.train, which treats it as a nuisance."


def form_obstacle(problem: Problem) -> str | None:
    """Why the discrete latent sites cannot be summed out, as far as the sites' descriptions tell."""
    program, plan = problem.program, problem.program.summed
    names = frozenset(site.name for site in program.latents if site.discrete)
    for site in map(problem.sites.__getitem__, problem.targets):
        if read := names & ({site.name} if site.sampled else site.parents):
            return (
                f"Target {site.name!r} needs the discrete site {min(read)!r}, which the likelihood methods "
                "sum out. Name the other sites with @ts.simulator(targets=[...]), or use ts.train."
            )
    for site in program.latents:
        if any(site.moving_bounds) and not site.discrete and (read := site.parents & names):
            return (
                f"The support of site {site.name!r} depends on the discrete site {min(read)!r}. Give it one "
                f"support, {_INSTEAD}"
            )
    if plan is None:
        return None
    for site in plan.whole + plan.by_row:
        if site.states is None:
            return (
                f"Latent site {site.name!r} is discrete, with no fixed and finite set of values. Sum it out "
                f"in the model or give it integer bounds, {_INSTEAD}"
            )
        if site in plan.by_row and site.name in site.parents:
            return str(plan.entangled(site.name))
    terms = plan.count * sum(site.size for site in plan.readers)
    if plan.count > MOST_STATES or terms > _MOST_TERMS:
        return (
            f"Summing out the discrete site {plan.name!r} takes {plan.count:,} states and {terms:,} terms, "
            f"and the limits are {MOST_STATES:,} and {_MOST_TERMS:,}. Sum it out in the model, {_INSTEAD}"
        )
    return None


@functools.partial(jax.jit, static_argnums=0)
def _trial(program: Program, inputs: Any, point: Any, shift: Any, whole: Any, picks: Any) -> tuple[Any, Any]:
    """By site: do its terms at these states differ from those tabulated? And is any state impossible?"""
    # Index arrays that leave the rows in place here need not do so in the other data sets of a batch.
    inputs = {p: jnp.roll(a, shift, 0) if a.ndim and a.dtype == int else a for p, a in inputs.items()}
    plan, free = program.summed, program.split(point)
    terms_at = functools.partial(program.reader_terms, inputs, free, tuple(free))
    assert plan is not None
    table, differs = plan.tabulate(terms_at), {}
    for name, (terms, _) in terms_at(plan.at(whole, picks)).items():
        layout = table.layouts[name]
        index = picks.reshape(1, *layout) if np.prod(layout) > 1 else np.zeros((1, *layout), int)
        expected = jnp.take_along_axis(table.terms[name][whole], index, axis=0)[0]
        differs[name] = ~jnp.isclose(
            jnp.where(jnp.isnan(terms), -jnp.inf, terms), expected, 1e-11, 1e-11
        ).all()
    return differs, jnp.array([jnp.isinf(terms).any() for terms in table.terms.values()]).any()


@functools.partial(jax.jit, static_argnums=0)
def _loses_gradient(program: Program, inputs: Any, point: Any) -> Any:
    value, gradient = jax.value_and_grad(lambda p: program.density(inputs, p).log_likelihood)(point)
    return jnp.isfinite(value) & jnp.isnan(gradient).any()


def _trial_obstacle(problem: Problem, gradient: bool) -> str | None:
    """Evaluates the model at random parameters and states, and compares with what the sum assumes."""
    program, plan, rng = problem.program, problem.program.summed, np.random.default_rng(0)
    assert plan is not None
    wholes, rows = map(len, plan.states)
    for trial in range(_TRIALS):
        point = rng.uniform(-2, 2, program.num_free)
        picks = np.asarray(rng.choice(rows, plan.rows, p=rng.dirichlet(np.full(rows, 1 + trial % 3))))
        differs, impossible = _trial(program, problem.inputs, point, trial % 2, rng.integers(wholes), picks)
        if reader := next((name for name, found in differs.items() if found), None):
            return str(plan.entangled(reader))
        if gradient and impossible and _loses_gradient(program, problem.inputs, point):
            return (
                f"Some values of the discrete site {plan.name!r} make the data impossible, and the gradient "
                "NaN. Sum it out in the model (with dist.ZeroInflatedPoisson, say), or use ts.weighted."
            )
    return None


def value_obstacle(problem: Problem, gradient: bool) -> str | None:
    """Why the sum would be wrong, or have no gradient. The model must have a density."""
    if problem.program.summed is None:
        return None
    with jax.enable_x64(True):
        return _trial_obstacle(problem, gradient)
