"""What a traced function is made of."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params


def _equations(jaxpr: Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def largest_array(jaxpr: Jaxpr) -> int:
    """The number of values in the largest array that the function computes."""
    results = (variable.aval for equation in _equations(jaxpr) for variable in equation.outvars)
    return max([1, *(math.prod(getattr(kind, "shape", ())) for kind in results)])


def uses(jaxpr: Jaxpr, *operations: str) -> bool:
    return any(equation.primitive.name in operations for equation in _equations(jaxpr))
