"""Turns traces of one function at several sizes into code that is exact for any size, on padded arrays.

The traces have to agree operation by operation, but for lengths, and numbers, that follow a size one for one.
Nothing is compiled or run to decide this, so the verdict holds for all data and parameter values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr_consts

from ts_ppl.batching.row_rules import SHAPE_SETTINGS, Axes, SizeMatters, treatment

# step(padding, *operands) gives the results; ``padding`` counts the added rows of each ragged length.
Step = Callable[..., Sequence[Any]]

_CALLS = frozenset(["checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"])


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise SizeMatters(what)


def _same(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))  # a gather may fill with NaN


def _inner(value: Any) -> list[Any]:
    return [part for part in jax.tree.leaves(value) if isinstance(part, ClosedJaxpr | Jaxpr)]


def _is_true_row(array: Any, axis: int, added: Any) -> Any:
    return jax.lax.broadcasted_iota(int, array.shape, axis) < array.shape[axis] - added


def _padded_afresh(array: Any, axis: int, added: Any) -> Any:
    last = jax.lax.dynamic_index_in_dim(array, array.shape[axis] - added - 1, axis)
    return jnp.where(_is_true_row(array, axis, added), array, last)


class Plan:
    """``run(padding, *inputs)`` for ``traces``, of which the first is at the padded sizes.

    ``shortfalls`` (traces - 1, lengths) tells how much shorter each length is in the other traces. Raises
    ``SizeMatters`` if they do not agree, or if an operation has no padded form.
    """

    def __init__(self, traces: Sequence[ClosedJaxpr], shortfalls: np.ndarray):
        self._lengths = {tuple(column): k for k, column in enumerate(shortfalls.T.tolist())}
        _require(len(self._lengths) == shortfalls.shape[1], "lengths that cannot be told apart")
        self.marks: list[int | None] = []  # with the first trace, these determine the code
        live = [dce_jaxpr_consts(t.jaxpr, [True] * len(t.jaxpr.outvars), instantiate=True)[0] for t in traces]
        self.run = self._body(live, [trace.consts for trace in traces])[0]
        self.outputs = [self._axes(own) for own in zip(*(jaxpr.outvars for jaxpr in live), strict=True)]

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

    def _body(self, jaxprs: Sequence[Any], consts: Sequence[Sequence[Any]]) -> tuple[Step, bool]:
        """The code for a whole function, and whether it is the first trace's own, unchanged."""
        _require(len({(len(j.invars), len(j.eqns), len(j.outvars)) for j in jaxprs}) == 1, "other operations")
        fixed = [dict(zip(j.constvars, own, strict=True)) for j, own in zip(jaxprs, consts, strict=True)]
        places = [{variable: i for i, variable in enumerate(jaxpr.invars)} for jaxpr in jaxprs]
        unchanged = []

        def operand(alike: Sequence[Any]) -> Any:
            """The place of a computed value, or the function that gives a constant."""
            found = {None if isinstance(v, Literal) else p.get(v) for v, p in zip(alike, places, strict=True)}
            _require(len(found) == 1, "other operands")
            if None not in found:
                return found.pop()
            values = [
                v.val if isinstance(v, Literal) else own[v] for v, own in zip(alike, fixed, strict=True)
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
            step, same = self._equation(equations, jaxprs[0])
            steps.append((step, operands))
            unchanged.append(same)
            for own, equation in zip(places, equations, strict=True):
                own.update((variable, count + i) for i, variable in enumerate(equation.outvars))
            count += len(equations[0].outvars)
        outputs = [operand(alike) for alike in zip(*(jaxpr.outvars for jaxpr in jaxprs), strict=True)]

        def run(padding: Any, *inputs: Any) -> list[Any]:
            known = list(inputs)
            for step, sources in steps:
                known += step(padding, *(s(padding) if callable(s) else known[s] for s in sources))
            return [source(padding) if callable(source) else known[source] for source in outputs]

        return run, all(unchanged)

    def _equation(self, equations: Sequence[Any], within: Any) -> tuple[Step, bool]:
        first, name = equations[0], equations[0].primitive.name
        operands = [self._axes(alike) for alike in zip(*(e.invars for e in equations), strict=True)]
        results = [self._axes(alike) for alike in zip(*(e.outvars for e in equations), strict=True)]
        ragged = any(k is not None for axes in operands + results for k in axes)
        for key, value in first.params.items():
            if name not in _CALLS and not (ragged and key in SHAPE_SETTINGS) and not _inner(value):
                _require(all(_same(e.params[key], value) for e in equations[1:]), f"the {key} of {name}")
        bodies = [
            self._body([getattr(j, "jaxpr", j) for j in alike], [getattr(j, "consts", ()) for j in alike])
            for alike in zip(*(_inner(list(e.params.values())) for e in equations), strict=True)
        ]
        if name == "scan" and (length := self._follows([e.params["length"] for e in equations])) is not None:
            _require(not first.params["reverse"], "a scan from the end")
            return functools.partial(_scan, first, bodies[0][0], length), False
        if not all(same for _, same in bodies):
            _require(name == "jit", name)
            return bodies[0][0], False
        if bodies and name not in _CALLS | {"cond", "scan", "while"}:
            _require(not ragged, name)
        fills, afresh = treatment(first, operands, results[0]) if ragged and not bodies else ([], [])
        original = _alone(first, within)

        def step(padding: Any, *inputs: Any) -> Sequence[Any]:
            arrays = list(inputs)
            for i, axis, value in fills:
                true = _is_true_row(arrays[i], axis, padding[operands[i][axis]])
                arrays[i] = jnp.where(true, arrays[i], np.array(value, arrays[i].dtype))
            found = original(*arrays)
            for axis in afresh:
                found = [_padded_afresh(found[0], axis, padding[results[0][axis]])]
            return found

        return step, not (fills or afresh)


def _alone(equation: Any, within: Any) -> Step:
    """One operation as a function, with any rule of its own for derivatives."""
    variables = [Var(operand.aval) for operand in equation.invars]
    parts = {"invars": variables, "outvars": equation.outvars, "eqns": [equation.replace(invars=variables)]}
    if _inner(list(equation.params.values())):
        return jaxpr_as_fun(
            ClosedJaxpr(Jaxpr([], **parts, debug_info=within.debug_info.with_unknown_names()), [])
        )
    bind = functools.partial(equation.primitive.bind, **equation.params)
    return bind if equation.primitive.multiple_results else lambda *inputs: [bind(*inputs)]


def _scan(equation: Any, body: Step, length: int, padding: Any, *inputs: Any) -> list[Any]:
    """A scan whose added steps repeat the last true one, so that they cannot overflow or give NaN."""
    inner, steps = equation.params["jaxpr"].jaxpr, equation.params["length"]
    held = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.invars, inner.invars, strict=True))
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars, strict=True))
    shared, start = inputs[: held - carried], list(inputs[held - carried : held])

    def step(state: Any, current: Any) -> Any:
        found = list(body(padding, *shared, *state[0], *current[1]))
        going = current[0] < steps - padding[length] - 1
        kept = [jnp.where(going, new, old) for new, old in zip(found[:carried], state[0], strict=True)]
        return (kept, found[:carried]), found[carried:]

    (_, last), stacked = jax.lax.scan(step, (start, start), (jnp.arange(steps), inputs[held:]))
    return [*last, *stacked]
