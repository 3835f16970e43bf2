"""Tells where a log density that the user wrote is lost in rounding error, which would pass for a mode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ts_ppl._jax.jaxprs import CALLS, bodies, execute, interpret, uses
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.model.program import Program

_LARGEST = 1e11  # a difference of two log-gammas there has an error of 0.0003


def has_written_density(program: Program) -> bool:
    """Has it a factor or a distribution of the user's? The other sites' densities have precise forms."""
    bases = (message.get("base") for message in program.recording.abstract.values())
    return bool(program.of_kind("factor")) or any(isinstance(base, TracedDistribution) for base in bases)


def unless_rounded_away(function: Callable[[Any], Any], point: Any) -> Any:
    """``function(point)``, or NaN if the point makes it take the log-gamma of a huge number.

    Not for differentiation.
    """
    traced, lost = jax.make_jaxpr(function)(point), []
    if not uses(traced, "lgamma"):
        return interpret(traced, [point])[0]

    def run(body: Any, operands: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        """Each value comes with whether it depends on the point."""
        return interpret(body, operands, rule, lambda constant: (constant, False))

    def rule(equation: JaxprEqn, operands: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        if equation.primitive.name in CALLS:
            return run(bodies(equation)[0], operands)
        values, varies = [value for value, _ in operands], any(varies for _, varies in operands)
        if varies and equation.primitive.name == "lgamma":
            lost.append(jnp.any(values[0] > _LARGEST))
        return [(result, varies) for result in execute(equation, values)]

    ((result, _),) = run(traced, [(point, True)])
    return jnp.where(jnp.any(jnp.array(lost)), jnp.nan, result)
