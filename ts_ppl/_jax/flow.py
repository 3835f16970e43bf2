"""Data flow through a jaxpr: which inputs reach an output, and which of their entries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from ts_ppl._jax.jaxprs import CALLS, ELEMENTWISE, Scan, bodies, execute, interpret, interpret_inside

Sources = frozenset[Any]

# Each entry of their results is an entry of an operand, so the same operation moves its label.
_MOVES = {"broadcast_in_dim", "concatenate", "device_put", "pad", "reshape", "rev", "slice", "split"}
_MOVES |= {"squeeze", "stack", "tile", "transpose", "unstack"}
_LOOKUPS = {"gather", "dynamic_slice"}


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


class _Labelled(NamedTuple):
    value: Any
    labels: Any  # of the value's shape


def _unlabelled(value: Any) -> _Labelled:
    return _Labelled(value, jnp.zeros(jnp.shape(value)))


def _ignores_values(equation: JaxprEqn) -> bool:
    """A test for missing entries, or a product with zero, which is a way to broadcast."""
    name, operands = equation.primitive.name, equation.invars
    if name == "mul":
        return any(
            isinstance(atom, Literal) and not jnp.ndim(atom.val) and atom.val == 0 for atom in operands
        )
    return name == "is_finite" or (name in ("eq", "ne") and operands[0] is operands[1])


def _labels(equation: JaxprEqn, operands: list[_Labelled]) -> list[Any]:
    name, labels = equation.primitive.name, [operand.labels for operand in operands]
    if name in _MOVES:
        return execute(equation, labels)
    if name in _LOOKUPS:
        if name == "gather":
            equation = equation.replace(params=equation.params | {"fill_value": 0.0})
        moved = execute(equation, [labels[0], *(index.value for index in operands[1:])])
        labels = [*moved, *(index.max(initial=0.0) for index in labels[1:])]
    elif _ignores_values(equation):
        labels = []
    elif name.startswith(("reduce_", "arg")) and "axes" in equation.params:
        labels = [labels[0].max(equation.params["axes"], initial=0.0)]
    elif name not in ELEMENTWISE:
        labels = [operand.max(initial=0.0) for operand in labels]
    largest = functools.reduce(jnp.maximum, labels, jnp.zeros(()))
    return [jnp.broadcast_to(largest, variable.aval.shape) for variable in equation.outvars]


def _with_labels(traced: ClosedJaxpr, arguments: list[_Labelled], _: Any = None) -> list[_Labelled]:
    def rule(equation: JaxprEqn, operands: list[_Labelled]) -> list[_Labelled]:
        results = interpret_inside(equation, operands, _with_labels)
        if results is None:
            values = execute(equation, [operand.value for operand in operands])
            return list(map(_Labelled, values, _labels(equation, operands)))
        if equation.primitive.name == "cond":
            return [_Labelled(value, jnp.maximum(labels, operands[0].labels)) for value, labels in results]
        return results

    return interpret(traced, arguments, rule, _unlabelled)


def largest_labels(function: Callable[[Any], Any], arguments: Any, labels: Any) -> Any:
    """For each entry of ``function(arguments)``, the largest label among the entries that it reads.

    ``labels`` has the structure and the shapes of ``arguments``, with zeros for no label. The arguments'
    values matter only as indices. Call it under ``jax.jit``.
    """
    traced, results = jax.make_jaxpr(function, return_shape=True)(arguments)
    pairs = list(map(_Labelled, jax.tree.leaves(arguments), jax.tree.leaves(labels)))
    return jax.tree.structure(results).unflatten([output.labels for output in _with_labels(traced, pairs)])
