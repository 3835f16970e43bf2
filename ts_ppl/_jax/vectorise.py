"""Runs a traced function at many points side by side, with the points along the last axis of every array.

``jax.vmap`` puts them first. Last, they fill the SIMD registers whatever the model's shapes are, and the
work that depends on a row of data alone stays outside the innermost loop. That is about three times as fast.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from ts_ppl._jax import elementary
from ts_ppl._jax.jaxprs import CALLS, ELEMENTWISE, bodies, interpret

_REDUCTIONS = {"reduce_sum": lax.add, "reduce_max": lax.max}
# For fewer values at a point, the longer compilation of the elementary functions outweighs their gain.
_WORTHWHILE = 16


class _Value(NamedTuple):
    array: Any
    batched: bool  # one more axis, at the end, with an entry for each point
    ratio: Sequence[Any] | None = None  # its numerator and denominator, if they are far smaller arrays


def _aligned(values: Sequence[_Value], ndim: int) -> list[Any]:
    """The arrays with ``ndim`` axes and that of the points, so that they broadcast."""
    arrays = [jnp.asarray(v.array) if v.batched else jnp.asarray(v.array)[..., None] for v in values]
    return [lax.expand_dims(array, range(ndim + 1 - array.ndim)) for array in arrays]


def _elementwise(equation: Any, values: list[_Value]) -> _Value:
    name, kind = equation.primitive.name, equation.outvars[0].aval
    batched = any(value.batched for value in values)
    arrays = _aligned(values, kind.ndim) if batched else [value.array for value in values]
    large = kind.dtype == np.float64 and kind.size >= _WORTHWHILE
    if large and name == "log" and not batched:
        return _Value(elementary.thin_log(*arrays), False)
    if large and name in ("log", "log1p") and batched:
        ratio = values[0].ratio if name == "log" else None
        return _Value(
            elementary.log_of_ratio(*ratio) if ratio else getattr(elementary, name)(*arrays), batched
        )
    # XLA has better forms for a fixed exponent.
    if large and name == "pow" and values[1].batched and arrays[1].dtype == np.float64:
        return _Value(elementary.power(arrays[0], arrays[1], values[0].ratio), True)
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    result = equation.primitive.bind(
        *(_spread(a, shape) if batched else a for a in arrays), **equation.params
    )
    thin = batched and name == "div" and 4 * max(map(np.size, arrays)) < math.prod(shape)
    return _Value(result, batched, arrays if thin else None)


def _spread(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array.shape == shape else lax.broadcast_in_dim(array, shape, range(len(shape)))


def _reduced(name: str, array: Any, axes: tuple[int, ...]) -> Any:
    """Forms that XLA fuses with their operands, or hands to its matrix product; None to leave it to XLA."""
    if len(axes) == 1 and 0 < array.shape[axes[0]] <= 4:
        return functools.reduce(_REDUCTIONS[name], jnp.unstack(array, axis=axes[0]))
    if name == "reduce_sum" and axes == tuple(range(array.ndim - 1)) and axes and array.dtype == np.float64:
        return jnp.ones(math.prod(array.shape[:-1])) @ array.reshape(-1, array.shape[-1])
    return None


def _apply(equation: Any, values: list[_Value]) -> list[_Value]:
    primitive, settings, name = equation.primitive, equation.params, equation.primitive.name
    if name in CALLS:
        return _run(bodies(equation)[0], values)
    if name in ELEMENTWISE:
        return [_elementwise(equation, values)]
    function, arrays = functools.partial(primitive.bind, **settings), [value.array for value in values]
    if not (batched := any(value.batched for value in values)):
        output = function(*arrays)
    elif name == "broadcast_in_dim":
        shape = (*settings["shape"], arrays[0].shape[-1])
        output = lax.broadcast_in_dim(arrays[0], shape, (*settings["broadcast_dimensions"], len(shape) - 1))
    elif name not in _REDUCTIONS or (output := _reduced(name, arrays[0], tuple(settings["axes"]))) is None:
        output = jax.vmap(function, [-1 if value.batched else None for value in values], -1)(*arrays)
    return [_Value(array, batched) for array in (output if primitive.multiple_results else [output])]


def _run(traced: ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
    return interpret(traced, arguments, _apply, lambda constant: _Value(constant, False))


def map_points(traced: ClosedJaxpr, shared: Sequence[Any], points: Any) -> Any:
    """The one output of ``traced`` for each of ``points``, its last argument, along a leading axis.

    Not for differentiation: trace the derivative.
    """
    (output,) = _run(traced, [*(_Value(array, False) for array in shared), _Value(points.T, True)])
    if not output.batched:
        return jnp.broadcast_to(output.array, (len(points), *np.shape(output.array)))
    return jnp.moveaxis(output.array, -1, 0)
