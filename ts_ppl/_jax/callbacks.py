"""NumPy functions inside compiled code."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun


def _as_bytes(array: jax.Array) -> jax.Array:
    """With one more axis, which holds the bytes of each value."""
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    return jax.lax.bitcast_convert_type(array, jnp.uint8).reshape(*array.shape, array.dtype.itemsize)


def _by_bytes(function: Callable[..., Any], results: Sequence[Any], *arrays: jax.Array) -> list[jax.Array]:
    """A callback that gives arrays of the types ``results``, whose values travel as bytes.

    It may run on a thread where the caller's ``jax.enable_x64`` is not in force, and other values would be
    cut to single precision there.
    """
    dtypes = [array.dtype for array in arrays]

    def call(*words: Any) -> list[np.ndarray]:
        values = (np.ascontiguousarray(w).view(own)[..., 0] for w, own in zip(words, dtypes, strict=True))
        with jax.enable_x64(True):
            found = [
                np.asarray(own, kind.dtype) for own, kind in zip(function(*values), results, strict=True)
            ]
        return [np.ascontiguousarray(own[..., None]).view(np.uint8) for own in found]

    kinds = [jax.ShapeDtypeStruct((*kind.shape, kind.dtype.itemsize), jnp.uint8) for kind in results]
    words = jax.pure_callback(call, kinds, *map(_as_bytes, arrays), vmap_method="broadcast_all")
    return [
        own[..., 0].astype(kind.dtype)
        if kind.dtype.itemsize == 1
        else jax.lax.bitcast_convert_type(own, kind.dtype)
        for own, kind in zip(words, results, strict=True)
    ]


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any, *arguments: Any) -> Any:
    """``function`` of NumPy arrays. Under ``vmap`` it runs once, with the mapped axes in front of each."""
    kind = jax.ShapeDtypeStruct(shape, jnp.result_type(dtype))
    return _by_bytes(lambda *values: [function(*values)], [kind], *map(jnp.asarray, arguments))[0]


def _rerouted(value: Any) -> Any:
    """A jaxpr, or a setting that may hold some, with each callback on 64-bit values sent by bytes."""
    if type(value) is tuple:
        parts = tuple(map(_rerouted, value))
        return value if all(map(operator.is_, parts, value)) else parts
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    jaxpr, equations = value if isinstance(value, Jaxpr) else value.jaxpr, []
    for equation in jaxpr.eqns:
        given, results = ([v.aval for v in own] for own in (equation.invars, equation.outvars))
        if equation.primitive.name == "pure_callback" and any(k.dtype.itemsize == 8 for k in given + results):
            exact = jax.jit(functools.partial(_by_bytes, equation.params["callback"], results))
            call = jax.make_jaxpr(exact)(*given).jaxpr.eqns[0]
            equation = equation.replace(primitive=call.primitive, params=call.params)
        else:
            settings = {key: _rerouted(own) for key, own in equation.params.items()}
            if any(settings[key] is not own for key, own in equation.params.items()):
                equation = equation.replace(params=settings)
        equations.append(equation)
    if all(map(operator.is_, equations, jaxpr.eqns)):
        return value
    jaxpr = jaxpr.replace(eqns=equations)
    return jaxpr if isinstance(value, Jaxpr) else ClosedJaxpr(jaxpr, value.consts)


def with_exact_callbacks(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, in which a model's own ``jax.pure_callback`` keeps double precision on any thread."""

    def call(*arguments: Any) -> Any:
        traced, kinds = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = jaxpr_as_fun(_rerouted(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(kinds), results)

    return call
