"""Turns traces of one function at several sizes into code that is exact for any size, on padded arrays.

The traces have to agree operation by operation, but for lengths, and numbers, that follow a size one for one.
Nothing is compiled or run to decide this, so the verdict holds for all data and parameter values.

A padded array holds its true rows first, and then repeats the last of them. Most operations keep that form by
themselves. Sums have to skip the repeats, and operations that tell rows apart have to restore them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from ts_ppl._jax.axes import links
from ts_ppl._jax.jaxprs import CALLS, Scan, bodies, execute, is_jaxpr
from ts_ppl.model.recording import SAMPLE

# For each axis of an array, the number of the ragged length that it follows; None if it is fixed.
Axes = tuple[int | None, ...]
# step(padding, *operands) gives the results; ``padding`` counts the added rows of each ragged length.
Step = Callable[..., Sequence[Any]]

# The last row's repeats change neither an extreme nor the place where it first occurs.
_EXTREMES = frozenset(["argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"])
_RUNNING = frozenset(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"])
_NEUTRAL = {"reduce_sum": 0, "reduce_prod": 1}
# These settings restate the shapes, which are compared anyway.
_SHAPE_SETTINGS = frozenset(["length", "limit_indices", "new_sizes", "shape", "slice_sizes"])


class SizeMatters(Exception):
    """Padding could change the result."""


def _ragged(axes: Axes, among: Any) -> list[int]:
    return [i for i in (among if isinstance(among, Sequence) else [among]) if axes[i] is not None]


def _keeps_form(equation: Any, operands: list[Axes], result: Axes) -> bool:
    """Does each ragged axis pass through row by row, or get read only where the repeats are right?"""
    name, settings = equation.primitive.name, equation.params
    if name in _EXTREMES:
        return True
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        return False
    safe = {
        (i, axis)
        for link in links(equation)
        for i, axis in link.operands
        if link.aligned and link.result is not None and operands[i][axis] == result[link.result]
    }
    if name == "concatenate":
        safe.add((len(operands) - 1, settings["dimension"]))
    # An index past the true rows finds a repeat of the last one, which is where JAX would have clipped it to.
    if name == "dynamic_slice":
        if any(k is not None and (0, axis) not in safe for axis, k in enumerate(result)):
            return False
        safe |= {(0, axis) for axis, size in enumerate(settings["slice_sizes"]) if size == 1}
    if name == "gather":
        numbers = settings["dimension_numbers"]
        passed = {link.result for link in links(equation) if set(link.operands) <= safe}
        if not passed.issuperset(_ragged(result, numbers.offset_dims)):
            return False
        if settings["mode"].name != "FILL_OR_DROP":
            safe |= {(0, axis) for axis in numbers.collapsed_slice_dims}
    ragged = {(i, axis) for i, axes in enumerate(operands) for axis in _ragged(axes, range(len(axes)))}
    return ragged <= safe and (bool(ragged) or name == "broadcast_in_dim")


def _treatment(
    equation: Any, operands: list[Axes], result: Axes
) -> tuple[list[tuple[int, int, int]], list[int]]:
    """The fills ``(operand, axis, value)`` to make beforehand, and the result's axes to pad afresh."""
    name, settings = equation.primitive.name, equation.params
    if name in _NEUTRAL:
        return [(0, axis, _NEUTRAL[name]) for axis in _ragged(operands[0], settings["axes"])], []
    if name == "dot_general":
        summed = settings["dimension_numbers"][0]
        return [(i, axis, 0) for i in (0, 1) for axis in _ragged(operands[i], summed[i])], []
    if name == "iota":
        return [], _ragged(result, settings["dimension"])
    if name in _RUNNING and not (settings["reverse"] and _ragged(result, settings["axis"])):
        return [], _ragged(result, settings["axis"])
    if name == "slice":
        axes, shape, steps = (
            _ragged(result, range(len(result))),
            equation.invars[0].aval.shape,
            settings["strides"],
        )
        if all(operands[0][i] in (None, result[i]) and (not steps or steps[i] == 1) for i in axes):
            return [], [i for i in axes if operands[0][i] is None or settings["limit_indices"][i] < shape[i]]
    elif operands and _keeps_form(equation, operands, result):
        return [], []
    raise SizeMatters(name)


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise SizeMatters(what)


def _same(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))  # a gather may fill with NaN


def _holds_jaxpr(value: Any) -> bool:
    return any(map(is_jaxpr, value if isinstance(value, tuple) else [value]))


def _is_true_row(array: Any, axis: int, added: Any) -> Any:
    return jax.lax.broadcasted_iota(int, array.shape, axis) < array.shape[axis] - added


def _padded_afresh(array: Any, axis: int, added: Any) -> Any:
    last = jax.lax.dynamic_index_in_dim(array, array.shape[axis] - added - 1, axis)
    return jnp.where(_is_true_row(array, axis, added), array, last)


class PaddedJaxpr:
    """``run(padding, *inputs)`` for ``traces``, of which the first is at the padded sizes.

    ``shortfalls`` (traces - 1, lengths) tells how much shorter each length is in the other traces. Raises
    ``SizeMatters`` if they do not agree, or if an operation has no padded form.
    """

    def __init__(self, traces: Sequence[ClosedJaxpr], shortfalls: np.ndarray):
        self._lengths = {tuple(column): k for k, column in enumerate(shortfalls.T.tolist())}
        _require(len(self._lengths) == shortfalls.shape[1], "lengths that cannot be told apart")
        self.marks: list[int | None] = []  # with the first trace, these determine the code
        self.run = self._body(traces)[0]
        self.outputs = [self._axes(alike) for alike in zip(*(t.jaxpr.outvars for t in traces), strict=True)]

    def _follows(self, numbers: Sequence[Any]) -> int | None:
        gaps = tuple(numbers[0] - number for number in numbers[1:])
        _require(not any(gaps) or gaps in self._lengths, "a number computed from the size")
        self.marks.append(self._lengths[gaps] if any(gaps) else None)
        return self.marks[-1]

    def _axes(self, variables: Sequence[Any]) -> Axes:
        kinds = [variable.aval for variable in variables]
        _require(len({(kind.dtype, kind.ndim, kind.size > 0) for kind in kinds}) == 1, "unlike arrays")
        return tuple(self._follows(sizes) for sizes in zip(*(kind.shape for kind in kinds), strict=True))

    def _constant(self, values: Sequence[Any], axes: Axes) -> tuple[Callable[[Any], Any], bool]:
        """The constant as a function of the padding, and whether it is the same for any."""
        full, *others = arrays = [np.asarray(value) for value in values]
        if not all(np.array_equal(full[tuple(map(slice, o.shape))], o, equal_nan=True) for o in others):
            _require(not full.ndim and full.dtype.kind in "if", "an array computed from the size")
            length = self._follows([array.item() for array in arrays])
            return lambda padding: values[0] - padding[length].astype(full.dtype), False
        uneven = [i for i, k in enumerate(axes) if k is not None and (full != full.take([0], i)).any()]

        def padded(padding: Any) -> Any:
            return functools.reduce(lambda a, i: _padded_afresh(a, i, padding[axes[i]]), uneven, values[0])

        self.marks.append(None)
        return padded, not uneven

    def _body(self, traces: Sequence[ClosedJaxpr]) -> tuple[Step, bool]:
        """The code for a whole function, and whether it is the first trace's, unchanged."""
        jaxprs = [trace.jaxpr for trace in traces]
        _require(len({(len(j.invars), len(j.eqns), len(j.outvars)) for j in jaxprs}) == 1, "other operations")
        fixed = [dict(zip(trace.jaxpr.constvars, trace.consts, strict=True)) for trace in traces]
        places = [{variable: i for i, variable in enumerate(jaxpr.invars)} for jaxpr in jaxprs]
        unchanged = []

        def operand(alike: Sequence[Any]) -> Any:
            """The place of a computed value, or the function that gives a constant."""
            sources = {
                None if isinstance(v, Literal) else p.get(v) for v, p in zip(alike, places, strict=True)
            }
            _require(len(sources) == 1, "other operands")
            if None not in sources:
                return sources.pop()
            values = [
                v.val if isinstance(v, Literal) else known[v] for v, known in zip(alike, fixed, strict=True)
            ]
            constant, same = self._constant(values, self._axes(alike))
            unchanged.append(same)
            return constant

        steps, count = [], len(jaxprs[0].invars)
        for equations in zip(*(jaxpr.eqns for jaxpr in jaxprs), strict=True):
            _require(
                len({(e.primitive, len(e.invars), len(e.outvars)) for e in equations}) == 1, "operations"
            )
            operands = [operand(alike) for alike in zip(*(e.invars for e in equations), strict=True)]
            step, same = self._equation(equations)
            steps.append((step, operands))
            unchanged.append(same)
            for place, equation in zip(places, equations, strict=True):
                place.update((variable, count + i) for i, variable in enumerate(equation.outvars))
            count += len(equations[0].outvars)
        outputs = [operand(alike) for alike in zip(*(jaxpr.outvars for jaxpr in jaxprs), strict=True)]

        def run(padding: Any, *inputs: Any) -> list[Any]:
            known = list(inputs)
            for step, sources in steps:
                known += step(padding, *(s(padding) if callable(s) else known[s] for s in sources))
            return [source(padding) if callable(source) else known[source] for source in outputs]

        return run, all(unchanged)

    def _equation(self, equations: Sequence[Any]) -> tuple[Step, bool]:
        first, name = equations[0], equations[0].primitive.name
        operands = [self._axes(alike) for alike in zip(*(e.invars for e in equations), strict=True)]
        results = [self._axes(alike) for alike in zip(*(e.outvars for e in equations), strict=True)]
        if first.primitive is SAMPLE:  # of a recording, which is compared but never run
            return execute, True
        ragged = any(k is not None for axes in operands + results for k in axes)
        for key, value in first.params.items():
            if name not in CALLS and not (ragged and key in _SHAPE_SETTINGS) and not _holds_jaxpr(value):
                _require(all(_same(e.params[key], value) for e in equations[1:]), f"the {key} of {name}")
        inner = [self._body(alike) for alike in zip(*map(bodies, equations), strict=True)]
        if name == "scan" and (length := self._follows([e.params["length"] for e in equations])) is not None:
            _require(not first.params["reverse"], "a scan from the end")
            return functools.partial(_scan, Scan.of(first), inner[0][0], length), False
        if not all(same for _, same in inner):
            _require(name == "jit", name)
            return inner[0][0], False
        if inner and name not in CALLS | {"cond", "scan", "while"}:
            _require(not ragged, name)
        fills, afresh = _treatment(first, operands, results[0]) if ragged and not inner else ([], [])

        def step(padding: Any, *inputs: Any) -> Sequence[Any]:
            arrays = list(inputs)
            for i, axis, value in fills:
                true = _is_true_row(arrays[i], axis, padding[operands[i][axis]])
                arrays[i] = jnp.where(true, arrays[i], np.array(value, arrays[i].dtype))
            outputs = execute(first, arrays)
            for axis in afresh:
                outputs = [_padded_afresh(outputs[0], axis, padding[results[0][axis]])]
            return outputs

        return step, not (fills or afresh)


def _scan(scan: Scan, body: Step, length: int, padding: Any, *inputs: Any) -> list[Any]:
    """A scan whose added steps repeat the last true one, so that they cannot overflow or give NaN."""
    (shared, start, scanned), carried, steps = scan.split(inputs), scan.num_carried, scan.length

    def step(state: Any, current: Any) -> Any:
        outputs = list(body(padding, *shared, *state[0], *current[1]))
        going = current[0] < steps - padding[length] - 1
        kept = [jnp.where(going, new, old) for new, old in zip(outputs[:carried], state[0], strict=True)]
        return (kept, outputs[:carried]), outputs[carried:]

    (_, last), stacked = jax.lax.scan(step, (start, start), (jnp.arange(steps), scanned))
    return [*last, *stacked]
