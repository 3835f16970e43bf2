"""NumPy functions inside compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn

from ts_ppl._jax.devices import has_accelerator
from ts_ppl._jax.identity import UFUNC
from ts_ppl._jax.jaxprs import interpret, rewrite


def _as_bytes(array: jax.Array) -> jax.Array:
    """With one more axis, which holds the bytes of each value."""
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    return jax.lax.bitcast_convert_type(array, jnp.uint8).reshape(*array.shape, array.dtype.itemsize)


def _by_bytes(
    function: Callable[..., Any], results: Sequence[Any], vmap_method: str | None, *arrays: jax.Array
) -> list[jax.Array]:
    """A callback whose values travel as bytes.

    It may run on a thread where the caller's ``jax.enable_x64`` is not in force, and other values would be
    cut to single precision there.
    """
    dtypes = [array.dtype for array in arrays]

    def call(*words: Any) -> list[np.ndarray]:
        values = (np.ascontiguousarray(w).view(dtype)[..., 0] for w, dtype in zip(words, dtypes, strict=True))
        return [np.ascontiguousarray(output[..., None]).view(np.uint8) for output in function(*values)]

    kinds = [jax.ShapeDtypeStruct((*kind.shape, kind.dtype.itemsize), jnp.uint8) for kind in results]
    words = jax.pure_callback(call, kinds, *map(_as_bytes, arrays), vmap_method=vmap_method)
    return [
        raw[..., 0].astype(kind.dtype)
        if kind.dtype.itemsize == 1
        else jax.lax.bitcast_convert_type(raw, kind.dtype)
        for raw, kind in zip(words, results, strict=True)
    ]


def _callback(
    function: Callable[..., Any], results: Sequence[Any], vmap_method: str | None, *arrays: jax.Array
) -> list[jax.Array]:
    """``function`` of NumPy arrays in their full precision. It gives arrays of the types ``results``."""

    def call(*values: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(True):
            return [np.asarray(a, kind.dtype) for a, kind in zip(function(*values), results, strict=True)]

    def fill(_: Any, buffers: list[Any], *values: Any) -> None:
        outputs = call(*(np.asarray(value).copy() for value in values))  # the function may keep them
        for buffer, output in zip(map(np.asarray, buffers), outputs, strict=True):
            if output.shape != buffer.shape:
                raise ValueError(f"A callback returned shape {output.shape}, but declared {buffer.shape}.")
            buffer[...] = output

    if has_accelerator():
        return _by_bytes(call, results, vmap_method, *arrays)
    # jax.pure_callback hands the copying of large arguments to the thread pool that it runs on, and waits. On
    # one core it waits for ever.
    return buffer_callback(fill, list(results), vmap_method=vmap_method)(*arrays)


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any, *arguments: Any) -> Any:
    """``function`` of NumPy arrays. Under ``vmap`` it runs once, with the mapped axes in front of each."""
    kind = jax.ShapeDtypeStruct(shape, jnp.result_type(dtype))
    return _callback(
        lambda *values: [function(*values)], [kind], "broadcast_all", *map(jnp.asarray, arguments)
    )[0]


def ufunc_on_host(ufunc: np.ufunc, *arguments: Any) -> jax.Array:
    """An elementwise function of SciPy's. Its name says what it computes, so the trace is not opaque."""

    def call(*arrays: jax.Array) -> jax.Array:
        return on_host(ufunc, arrays[0].shape, float, *arrays)

    call.__name__ = UFUNC + ufunc.__name__
    return jax.jit(call)(*jnp.broadcast_arrays(*(jnp.asarray(argument, float) for argument in arguments)))


def _exact(equation: JaxprEqn) -> Callable[..., Any] | None:
    """What takes the place of a ``jax.pure_callback`` of numbers."""
    if equation.primitive.name != "pure_callback":
        return None
    if not all(isinstance(atom.aval.dtype, np.dtype) for atom in (*equation.invars, *equation.outvars)):
        return None
    params, results = equation.params, [variable.aval for variable in equation.outvars]
    return functools.partial(_callback, params["callback"], results, params["vmap_method"])


def with_exact_callbacks(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, in which a model's own ``jax.pure_callback`` keeps double precision and cannot hang."""

    def call(*arguments: Any) -> Any:
        traced, kinds = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = interpret(rewrite(traced, _exact), jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(kinds), results)

    return call
