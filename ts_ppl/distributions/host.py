"""NumPy functions inside compiled code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _as_bytes(array: jax.Array) -> jax.Array:
    """With one more axis, which holds the bytes of each value."""
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    return jax.lax.bitcast_convert_type(array, jnp.uint8).reshape(*array.shape, array.dtype.itemsize)


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any, *arguments: Any) -> Any:
    """``function`` of NumPy arrays. Under ``vmap`` it is called once, with the mapped axes in front of each.

    Values travel as bytes: a callback may run on a thread where the caller's ``jax.enable_x64`` is not in
    force, and would be cut to single precision there.
    """
    arrays = [jnp.asarray(argument) for argument in arguments]
    dtypes, dtype = [array.dtype for array in arrays], jnp.result_type(dtype)

    def call(*words: Any) -> np.ndarray:
        values = (np.ascontiguousarray(w).view(own)[..., 0] for w, own in zip(words, dtypes, strict=True))
        return np.ascontiguousarray(np.asarray(function(*values), dtype)[..., None]).view(np.uint8)

    result = jax.ShapeDtypeStruct((*shape, dtype.itemsize), jnp.uint8)
    words = jax.pure_callback(call, result, *map(_as_bytes, arrays), vmap_method="broadcast_all")
    return jax.lax.bitcast_convert_type(words, dtype)
