"""Runs a traced function with logarithms and powers that the CPU can vectorise.

In float64 XLA calls the C library for these one value at a time, which is most of the cost of a typical
likelihood. The forms here use only arithmetic and ``exp``, and agree with the library's to rounding error.
"""

import functools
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
    square = ratio * ratio
    series: Any = 2 / 19
    for odd in range(17, 0, -2):
        series = series * square + 2 / odd
    result = exponent.astype(np.int32).astype(np.float64) * math.log(2) + ratio * series
    return jnp.where(x > 0, jnp.where(x < np.inf, result, np.inf), jnp.where(x == 0, -np.inf, np.nan))


def log1p(x: Any) -> Any:
    """The second term restores what rounding 1 + x has lost. The max keeps XLA from cancelling it."""
    total = 1 + x
    return log(total) + jnp.where(jnp.abs(x) < 0.5, (x - (jnp.maximum(total, 0.25) - 1)) * (1 - x), 0.0)


def power(x: Any, y: Any, ratio: Sequence[Any] | None = None) -> Any:
    """``ratio`` holds x's numerator and denominator, whose logs are few because they broadcast."""
    if ratio is None:
        log_size, negative = log(jnp.abs(x)), x < 0
    else:
        log_size, negative = jnp.log(abs(ratio[0])) - jnp.log(abs(ratio[1])), (ratio[0] < 0) ^ (ratio[1] < 0)
    size, half = jnp.exp(y * log_size), y / 2
    fractional = jnp.where(jnp.abs(log_size) < np.inf, np.nan, 1.0)
    sign = jnp.where(jnp.floor(y) != y, fractional, jnp.where(jnp.floor(half) == half, 1.0, -1.0))
    return jnp.where((y == 0) | (log_size == 0) & ~negative, 1.0, jnp.where(negative, sign * size, size))


_LOGS = {"log": log, "log1p": log1p}
_REDUCTIONS = {"reduce_sum": lax.add, "reduce_max": lax.max}


def _vectorised(name: str, inputs: list[Any], params: dict[str, Any], ratios: dict[int, Any]) -> Any:
    """The result of one operation on large float64 arrays, or None to leave it to XLA."""
    if name in _LOGS:
        return _LOGS[name](*inputs)
    if name == "pow" and np.ndim(inputs[1]):  # XLA has better forms for a fixed exponent
        return power(*inputs, ratios.get(id(inputs[0]), (None, None))[1])  # type: ignore[call-arg]
    if name == "div" and 4 * max(map(np.size, inputs)) < math.prod(
        np.broadcast_shapes(*map(np.shape, inputs))
    ):
        result = lax.div(*inputs)
        ratios[id(result)] = result, inputs
        return result
    # A short last axis, such as a mixture's components, keeps the loop over the data from being vectorised.
    if (
        name in _REDUCTIONS
        and tuple(params["axes"]) == (inputs[0].ndim - 1,)
        and 0 < inputs[0].shape[-1] <= 4
    ):
        return functools.reduce(_REDUCTIONS[name], [inputs[0][..., i] for i in range(inputs[0].shape[-1])])
    return None


def run_vectorised(
    traced: ClosedJaxpr, arguments: Sequence[Any], ratios: dict[int, Any] | None = None
) -> list[Any]:
    """The outputs of ``traced`` on flat ``arguments``. Not for differentiation: trace the derivative."""
    jaxpr, ratios = traced.jaxpr, {} if ratios is None else ratios
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def read(operands: Sequence[Any]) -> list[Any]:
        return [operand.val if isinstance(operand, Literal) else known[operand] for operand in operands]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, read(equation.invars)
        worthwhile = sum(map(_size, equation.outvars)) >= _WORTHWHILE and all(
            getattr(operand.aval, "dtype", None) == np.float64 for operand in equation.invars
        )
        if name in _CALLS:
            outputs = run_vectorised(equation.params[_CALLS[name]], inputs, ratios)
        elif worthwhile and (output := _vectorised(name, inputs, equation.params, ratios)) is not None:
            outputs = [output]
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
