"""What the model computes from some of its latent sites, as formulas that need no model."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ts_ppl._jax.formula import Formula, InexpressibleError
from ts_ppl._jax.jaxprs import pruned
from ts_ppl.model.problem import Problem
from ts_ppl.model.recording import Trace
from ts_ppl.model.sites import placeholders


def _formula(problem: Problem, known: Sequence[str], read: Callable[[Trace], Any]) -> Formula | None:
    def function(*values: Any) -> Any:
        return read(problem.program.trace(problem.inputs, dict(zip(known, values, strict=True))))

    arguments = placeholders([problem.sites[name] for name in known]).values()
    with jax.enable_x64(True):
        try:
            return Formula.of(pruned(jax.make_jaxpr(function)(*arguments)))
        except InexpressibleError:
            return None


def derived_formulas(problem: Problem, known: Sequence[str], names: Sequence[str]) -> dict[str, Formula]:
    """For those of the deterministic sites ``names`` that are formulas of the ``known`` latent sites."""
    formulas = {
        name: _formula(problem, known, lambda trace, name=name: trace[name]["value"])  # type: ignore[misc]
        for name in names
        if problem.sites[name].parents <= set(known) and not problem.sites[name].noisy
    }
    return {name: formula for name, formula in formulas.items() if formula}


def bounds_formula(problem: Problem, known: Sequence[str]) -> Formula | None:
    """Whether the ``known`` latent sites lie within the bounds that they set one another, if they set any."""
    sites = [problem.sites[name] for name in known]
    names = [site.name for site in sites if any(site.moving_bounds) and site.parents <= set(known)]

    def inside(trace: Trace) -> Any:
        messages = [trace[name] for name in names]
        return jnp.stack(
            [((m["low"] <= m["value"]) & (m["value"] <= m["high"])).all() for m in messages]
        ).all()

    return _formula(problem, known, inside) if names else None
