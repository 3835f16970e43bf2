"""Runs a traced function with logarithms and powers that the CPU can vectorise.

In float64 XLA calls the C library for these one value at a time, which is most of the cost of a typical
likelihood. The forms here use only arithmetic and ``exp``, and agree with the library's to rounding error.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# Below this many values the longer compilation outweighs the gain.
_WORTHWHILE = 16384


def log(x: Any) -> Any:
    """With x = m 2^e and m near 1, log x = e log 2 + 2 atanh((m - 1) / (m + 1))."""
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    square, series = ratio * ratio, 2 / 19
    for odd in range(17, 0, -2):
        series = series * square + 2 / odd
    result = exponent.astype(np.int32).astype(np.float64) * math.log(2) + ratio * series
    return jnp.where(x > 0, jnp.where(x < np.inf, result, np.inf), jnp.where(x == 0, -np.inf, np.nan))


def power(x: Any, y: Any) -> Any:
    size = jnp.exp(y * log(jnp.abs(x)))
    half = y / 2
    sign = jnp.where(jnp.floor(y) != y, np.nan, jnp.where(jnp.floor(half) == half, 1.0, -1.0))
    return jnp.where((y == 0) | (x == 1), 1.0, jnp.where(x < 0, sign * size, size))


_FORMS = {"log": log, "pow": power}


def run_vectorised(traced: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    """The outputs of ``traced`` on flat ``arguments``. Not for differentiation: trace the derivative."""
    jaxpr = traced.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def read(operands: Sequence[Any]) -> list[Any]:
        return [operand.val if isinstance(operand, Literal) else known[operand] for operand in operands]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, read(equation.invars)
        if name in _CALLS:
            outputs = run_vectorised(equation.params[_CALLS[name]], inputs)
        elif (
            name in _FORMS
            and _size(equation.outvars[0]) >= _WORTHWHILE
            and all(operand.aval.dtype == np.float64 for operand in equation.invars)  # type: ignore[attr-defined]
            and np.ndim(inputs[-1])  # XLA has better forms for a fixed exponent
        ):
            outputs = [_FORMS[name](*inputs)]
        else:
            outputs = equation.primitive.bind(*inputs, **equation.params)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def largest_array(jaxpr: Jaxpr) -> int:
    """The number of values in the largest array that the function computes."""
    own = (_size(variable) for equation in jaxpr.eqns for variable in equation.outvars)
    inner = (largest_array(j) for equation in jaxpr.eqns for j in jaxprs_in_params(equation.params))
    return max([1, *own, *inner])
