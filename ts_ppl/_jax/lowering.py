"""Running totals, filters and updates in place, rewritten as operations whose entries can be followed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ts_ppl._jax.jaxprs import rewrite

_RUNNING = {
    "cumsum": jnp.add,
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumlogsumexp": jnp.logaddexp,
}


def _as_scan(equation: JaxprEqn) -> Callable[..., Any]:
    combine, axis = _RUNNING[equation.primitive.name], equation.params["axis"]
    order = -1 if equation.params["reverse"] else 1

    def running(values: Any) -> Any:
        rows = jnp.moveaxis(values, axis, 0)[::order]
        later = jax.lax.scan(lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:])[1]
        return jnp.moveaxis(jnp.concatenate([rows[:1], later])[::order], 0, axis)

    return running


def _as_windows(equation: JaxprEqn) -> Callable[..., Any] | None:
    params = equation.params
    numbers = params["dimension_numbers"]
    if (params["lhs_dilation"], params["feature_group_count"], params["batch_group_count"]) != ((1,), 1, 1):
        return None
    starts = params["window_strides"][0] * np.arange(equation.outvars[0].aval.shape[numbers.out_spec[2]])

    def filtered(values: Any, kernel: Any) -> Any:
        values, kernel = values.transpose(numbers.lhs_spec), kernel.transpose(numbers.rhs_spec)
        values = jax.lax.pad(
            values, np.zeros((), values.dtype), [(0, 0, 0)] * 2 + [(*params["padding"][0], 0)]
        )
        windows = values[..., starts[:, None] + params["rhs_dilation"][0] * np.arange(kernel.shape[2])]
        result = jnp.einsum("bitw,oiw->bot", windows, kernel).astype(equation.outvars[0].aval.dtype)
        return result.transpose(np.argsort(numbers.out_spec))

    return filtered


def _as_sum(equation: JaxprEqn) -> Callable[..., Any]:
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]

    def added(values: Any, indices: Any, updates: Any) -> Any:
        zeros = jnp.zeros_like(values)
        return values + jax.lax.scatter(zeros, indices, updates, numbers, unique_indices=True, mode=mode)

    return added


def _replacement(equation: JaxprEqn) -> Callable[..., Any] | None:
    name = equation.primitive.name
    if name in _RUNNING and equation.outvars[0].aval.size:
        return _as_scan(equation)
    if name == "conv_general_dilated":
        return _as_windows(equation)
    return _as_sum(equation) if name == "scatter-add" and equation.params["unique_indices"] else None


def lowered(traced: ClosedJaxpr) -> ClosedJaxpr:
    return rewrite(traced, _replacement)
