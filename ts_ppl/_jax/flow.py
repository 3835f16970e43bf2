"""Data flow through a jaxpr: which inputs reach an output."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from ts_ppl._jax.jaxprs import CALLS, Scan, bodies, interpret

Sources = frozenset[Any]


def dependencies(
    traced: ClosedJaxpr,
    inputs: Sequence[Sources],
    special: Callable[[JaxprEqn, list[Sources]], list[Sources] | None] = lambda equation, operands: None,
) -> list[Sources]:
    """For each output, the union of the sets of the inputs that reach it. Nothing is compiled or run.

    ``special`` may take over any equation.
    """

    def of(body: ClosedJaxpr, operands: Sequence[Sources]) -> list[Sources]:
        return interpret(body, operands, rule, lambda _: frozenset())

    def rule(equation: JaxprEqn, operands: list[Sources]) -> list[Sources]:
        if (results := special(equation, operands)) is not None:
            return results
        name = equation.primitive.name
        if name in CALLS:
            return of(bodies(equation)[0], operands)
        if name == "cond":
            branches = [of(body, operands[1:]) for body in bodies(equation)]
            return [operands[0].union(*results) for results in zip(*branches, strict=True)]
        if name != "scan":
            return [frozenset().union(*operands)] * len(equation.outvars)
        scan = Scan.of(equation)
        fixed, carry, scanned = scan.split(operands)
        while True:
            results = of(scan.body, [*fixed, *carry, *scanned])
            if carry == (carry := [old | new for old, new in zip(carry, results, strict=False)]):
                return [*carry, *results[scan.num_carried :]]

    return of(traced, inputs)
