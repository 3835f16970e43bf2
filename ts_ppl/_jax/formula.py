"""A traced function as a list of array operations, which NumPy evaluates for many draws and a file can hold.

The operations are a fixed set, whatever JAX's release calls them. All that only moves entries about is one of
them, ``take``, whose indices come from running the primitive on the entries' numbers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn
from scipy import special

from ts_ppl._jax.entries import moved_operands
from ts_ppl._jax.jaxprs import CALLS, Scan, bodies, execute, interpret

_AS_IN_NUMPY = """abs acos acosh add asin asinh atan atan2 atanh cbrt ceil copy cos cosh exp exp2 expm1
    floor log log1p log2 sign sin sinh sqrt square tan tanh"""
_ENTRYWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "rem": np.fmod,
    "pow": np.float_power, "max": np.maximum, "min": np.minimum, "is_finite": np.isfinite,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert,
    "logistic": special.expit, "erf": special.erf, "erfc": special.erfc, "erf_inv": special.erfinv,
    "lgamma": special.gammaln, "digamma": special.digamma, "igamma": special.gammainc,
    "rsqrt": lambda values: values**-0.5,
    "polynomial": lambda values, *terms: reduce(lambda total, term: total * values + term, terms[::-1], 0),
    **dict.fromkeys(("fma", "fmuladd"), lambda first, second, term: first * second + term),
    "one_minus_square": lambda values: (1 - values) * (1 + values),
    "stop_gradient": np.copy,
    "clamp": lambda low, values, high: np.clip(values, low, high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}  # fmt: skip
_ALONG_AXES: dict[str, Callable[..., Any]] = {
    "reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max, "reduce_min": np.min,
    "reduce_and": np.all, "reduce_or": np.any,
}  # fmt: skip
_ALONG_AXIS: dict[str, Callable[..., Any]] = {
    "argmax": np.argmax, "argmin": np.argmin, "cumsum": np.cumsum, "cumprod": np.cumprod, "sort": np.sort,
}  # fmt: skip
_KINDS = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}


class InexpressibleError(Exception):
    """The function uses a primitive that is none of a formula's operations."""


class Operation(NamedTuple):
    """``operands`` are positions among the formula's inputs, followed by all the earlier results."""

    name: str
    operands: tuple[int, ...]
    kind: str  # of the result's dtype
    setting: Any = None


class _Slot(NamedTuple):
    position: int


@dataclass(frozen=True, eq=False)
class Formula:
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, traced: ClosedJaxpr) -> "Formula":
        """Call this with 64-bit types enabled. Raises ``InexpressibleError``."""
        writer = _Writer(count := len(traced.in_avals))
        results = interpret(traced, [_Slot(i) for i in range(count)], writer.rule)
        outputs = writer.positions(results)
        return cls(tuple(writer.operations), outputs)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Every array has a leading axis of draws, which is of length one for a constant."""
        values = list(inputs)
        for name, operands, kind, setting in self.operations:
            arrays = [values[i] for i in operands]
            if name == "scan":
                values += _scanned(setting[0], setting[1], arrays)
            else:
                values.append(np.asarray(_computed(name, setting, arrays)).astype(_KINDS[kind], copy=False))
        return [values[i] for i in self.outputs]


def _computed(name: str, setting: Any, arrays: list[np.ndarray]) -> np.ndarray:
    if name == "constant":
        return np.asarray(setting)[None]
    if name == "take":
        flat = [array.reshape(len(array), -1) for array in _same_draws(arrays)]
        return (flat[0] if len(flat) == 1 else np.concatenate(flat, 1))[:, setting]
    if name == "bits":
        return np.ascontiguousarray(arrays[0]).view(_KINDS[setting])
    if name == "einsum":
        return np.einsum(arrays[0], [..., *setting[0]], arrays[1], [..., *setting[1]], [..., *setting[2]])
    if name in _ALONG_AXES:
        return _ALONG_AXES[name](arrays[0], tuple(axis + 1 for axis in setting))
    if name in _ALONG_AXIS:
        return _ALONG_AXIS[name](arrays[0], setting + 1)
    ndim = max(array.ndim for array in arrays)
    return _ENTRYWISE[name](*(a.reshape(a.shape + (1,) * (ndim - a.ndim)) for a in arrays))


def _same_draws(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    count = max(map(len, arrays))
    return [np.broadcast_to(array, (count, *array.shape[1:])) for array in arrays]


def _scanned(body: Formula, layout: Sequence[int], arrays: list[np.ndarray]) -> list[np.ndarray]:
    num_fixed, num_carried, length, direction = layout
    fixed, carry, scanned = (
        arrays[:num_fixed],
        arrays[num_fixed:][:num_carried],
        arrays[num_fixed:][num_carried:],
    )
    steps = []
    for step in range(length)[::direction]:
        results = body([*fixed, *carry, *(array[:, step] for array in scanned)])
        carry = results[:num_carried]
        steps.append(results[num_carried:])
    return [*carry, *(np.stack(_same_draws(parts[::direction]), 1) for parts in zip(*steps, strict=True))]


class _Writer:
    """Interprets a jaxpr on slots and constants. What reads only constants is computed at once."""

    def __init__(self, num_inputs: int):
        self.operations: list[Operation] = []
        self._count = num_inputs

    def _add(
        self, name: str, operands: Sequence[Any], dtype: Any, setting: Any = None, results: int = 1
    ) -> Any:
        if getattr(dtype, "kind", "") not in _KINDS:
            raise InexpressibleError(str(dtype))
        self.operations.append(Operation(name, self.positions(operands), dtype.kind, setting))
        self._count += results
        return [_Slot(position) for position in range(self._count - results, self._count)]

    def positions(self, values: Sequence[Any]) -> tuple[int, ...]:
        def slot(value: Any) -> _Slot:
            if isinstance(value, _Slot):
                return value
            return self._add("constant", (), np.asarray(value).dtype, np.asarray(value))[0]

        return tuple(slot(value).position for value in values)

    def rule(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if not any(isinstance(operand, _Slot) for operand in operands):
            return execute(equation, operands)
        if name in CALLS:
            return interpret(bodies(equation)[0], operands, self.rule)
        if moved_operands(equation):
            return self._moved(equation, operands)
        add = partial(self._add, operands=operands, dtype=equation.outvars[0].aval.dtype)
        if name == "scan" and (scan := Scan.of(equation)).length:
            layout = scan.num_fixed, scan.num_carried, scan.length, -1 if scan.reverse else 1
            return add(name, setting=(Formula.of(scan.body), layout), results=len(equation.outvars))
        if name in _ENTRYWISE or name == "convert_element_type":
            return add(name if name in _ENTRYWISE else "copy")
        if (
            name == "bitcast_convert_type"
            and equation.invars[0].aval.dtype.itemsize == 8 == params["new_dtype"].itemsize
        ):
            return add("bits", setting=params["new_dtype"].kind)
        if name == "integer_pow":
            return add("pow", operands=[*operands, params["y"]])
        if name == "dot_general":
            return add("einsum", setting=_subscripts(equation))
        if name in _ALONG_AXES:
            return add(name, setting=tuple(map(int, params["axes"])))
        if name in _ALONG_AXIS and len(operands) == 1 and not params.get("reverse"):
            axes = params.get("axes") or [params.get("axis", params.get("dimension"))]
            return add(name, setting=int(axes[0]))
        raise InexpressibleError(name)

    def _moved(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        moved = moved_operands(equation)
        numbered, start = list(operands), 0
        for i in moved:
            shape = equation.invars[i].aval.shape
            numbered[i] = np.arange(start, start := start + math.prod(shape), dtype=float).reshape(shape)
        if any(isinstance(operand, _Slot) for operand in numbered):
            raise InexpressibleError("an index that is computed")
        sources = [_Slot(position) for position in self.positions([operands[i] for i in moved])]
        results = []
        for numbers, variable in zip(execute(equation, numbered), equation.outvars, strict=True):
            if not (np.asarray(numbers) >= 0).all():
                raise InexpressibleError("an index that is out of range")
            results += self._add("take", sources, variable.aval.dtype, np.asarray(numbers).astype(int))
        return results


def _subscripts(equation: JaxprEqn) -> tuple[list[int], list[int], list[int]]:
    """Of a ``dot_general``, for ``einsum``: those of the two operands and of the result."""
    contracted, batched = equation.params["dimension_numbers"]
    first, second = (variable.aval.ndim for variable in equation.invars)
    left, right = list(range(first)), list(range(first, first + second))
    for a, b in (*zip(*contracted, strict=True), *zip(*batched, strict=True)):
        right[b] = left[a]
    free = [label for label in left + right if (left + right).count(label) == 1]
    return left, right, [left[a] for a in batched[0]] + free
