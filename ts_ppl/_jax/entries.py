"""Which entries of its inputs each entry of a jaxpr's outputs reads, found by sending labels through it.

An entry's label is the largest among those of the entries that it reads. Zero marks a constant, whose value
may serve as an index or a condition. Whatever can take other values needs at least ``VARIES``.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from ts_ppl._jax.axes import links
from ts_ppl._jax.jaxprs import ELEMENTWISE, bodies, execute, interpret, interpret_inside

VARIES = 0.5

_MOVES = {"broadcast_in_dim", "concatenate", "device_put", "pad", "reshape", "rev", "slice", "split"}
_MOVES |= {"squeeze", "stack", "tile", "transpose", "unstack"}
_LOOKUPS = {"gather": (0,), "dynamic_slice": (0,), "dynamic_update_slice": (0, 1), "scatter": (0, 2)}
# No setting of theirs holds the length of an axis that they keep apart.
_SEPARABLE = ELEMENTWISE | {"cholesky", "dot_general", "gather", "sort", "triangular_solve"}


class Labelled(NamedTuple):
    value: Any
    labels: Any  # of the value's shape


def constant(value: Any) -> Labelled:
    return Labelled(value, jnp.zeros(jnp.shape(value)))


def moved_operands(equation: JaxprEqn) -> Sequence[int]:
    """If each entry of the results is an entry of an operand: those operands. The others are indices."""
    name = equation.primitive.name
    return range(len(equation.invars)) if name in _MOVES else _LOOKUPS.get(name, ())


def move(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Such an operation on labels or positions. An entry that comes from no operand gets zero."""
    if equation.primitive.name == "gather":
        equation = equation.replace(params=equation.params | {"fill_value": 0})
    return execute(equation, operands)


def separate_axes(equation: JaxprEqn) -> dict[tuple[int, int], int]:
    """By operand and axis, the result's axis along which the operation can be done one entry at a time."""
    name, params = equation.primitive.name, equation.params
    if not (name in _SEPARABLE or (name.startswith(("reduce_", "arg")) and "axes" in params)):
        return {}
    windows = params["dimension_numbers"].offset_dims if name == "gather" else ()
    return {
        operand: link.result
        for link in links(equation)
        if link.aligned and link.result is not None and link.result not in windows
        for operand in link.operands
    }


def _ignores_values(equation: JaxprEqn) -> bool:
    """A test for missing entries, or a product with zero, which is a way to broadcast."""
    name, operands = equation.primitive.name, equation.invars
    if name == "mul":
        return any(
            isinstance(atom, Literal) and not jnp.ndim(atom.val) and atom.val == 0 for atom in operands
        )
    return name == "is_finite" or (name in ("eq", "ne") and operands[0] is operands[1])


def _mixed(equation: JaxprEqn, labels: Sequence[Any]) -> list[Any]:
    """The results' labels, if each entry reads all of the operands but for their separate axes."""
    separate, largest = separate_axes(equation), jnp.zeros(())
    for i, operand in enumerate(labels):
        kept = [separate[i, axis] for axis in range(operand.ndim) if (i, axis) in separate]
        if others := [axis for axis in range(operand.ndim) if (i, axis) not in separate]:
            operand = operand.max(others, initial=0.0)
        if kept:
            operand = operand.transpose([kept.index(axis) for axis in sorted(kept)])
            operand = jax.lax.broadcast_in_dim(operand, equation.outvars[0].aval.shape, sorted(kept))
        largest = jnp.maximum(largest, operand)
    return [jnp.broadcast_to(largest, variable.aval.shape) for variable in equation.outvars]


def _labels(equation: JaxprEqn, operands: list[Labelled]) -> list[Any]:
    labels = [operand.labels for operand in operands]
    if moved := moved_operands(equation):
        results = move(equation, [x.labels if i in moved else x.value for i, x in enumerate(operands)])
        indices = [index.max(initial=0.0) for i, index in enumerate(labels) if i not in moved]
        if not indices:
            return results
        return [jnp.where(sum(indices) > 0, _mixed(equation, labels)[0], results[0])]
    results = _mixed(equation, [] if _ignores_values(equation) else labels)
    if equation.primitive.name == "select_n":
        return [jnp.where(labels[0] > 0, results[0], jax.lax.select_n(operands[0].value, *labels[1:]))]
    return results


def with_labels(equation: JaxprEqn, operands: list[Labelled]) -> list[Labelled]:
    """The rule that runs an equation on values and their labels."""

    def inside(body: ClosedJaxpr, operands: list[Labelled], _: Any = None) -> list[Labelled]:
        return interpret(body, operands, with_labels, constant)

    results = interpret_inside(equation, operands, inside)
    if results is None:
        values = execute(equation, [operand.value for operand in operands])
        return list(map(Labelled, values, _labels(equation, operands)))
    if equation.primitive.name != "cond":
        return results
    choice, branches = operands[0].labels, [inside(body, operands[1:]) for body in bodies(equation)]
    either = [
        functools.reduce(jnp.maximum, [result.labels for result in each], choice)
        for each in zip(*branches, strict=True)
    ]
    return [
        Labelled(value, jnp.where(choice > 0, any_branch, labels))
        for (value, labels), any_branch in zip(results, either, strict=True)
    ]


def largest_labels(function: Callable[[Any], Any], arguments: Any, labels: Any) -> Any:
    """For each entry of ``function(arguments)``, the largest label among the entries that it reads.

    ``labels`` has the structure and the shapes of ``arguments``. Call it under ``jax.jit``.
    """
    traced, results = jax.make_jaxpr(function, return_shape=True)(arguments)
    pairs = list(map(Labelled, jax.tree.leaves(arguments), jax.tree.leaves(labels)))
    outputs = interpret(traced, pairs, with_labels, constant)
    return jax.tree.structure(results).unflatten([output.labels for output in outputs])
