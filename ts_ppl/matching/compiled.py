"""A function's values and derivatives from JAX, compiled once per distinct computation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

_CACHE_SIZE = 128
_cache: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
_lock = threading.Lock()


def compile_once(
    function: Callable[..., Any], shapes: Sequence[tuple[int, ...]], build: Callable[[Any], Any]
) -> Any:
    """``build(function)``, shared by all functions that trace to the same float64 computation.

    JAX's own cache goes by a function's identity. It would compile a lambda again on each call, and would
    miss a change to a variable that the function reads.
    """
    with jax.enable_x64(True):
        specimens = [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes]
        traced = jax.make_jaxpr(lambda *args: function(*args))(*specimens)
        key = (build, str(traced), *(np.asarray(value).tobytes() for value in _constants(traced)))
        with _lock:
            if key not in _cache:
                frozen = core.jaxpr_as_fun(traced)
                # A callback traces but has no derivative; the caller must learn that now.
                jax.eval_shape(
                    lambda first, *rest: jax.jvp(lambda a: frozen(a, *rest), (first,), (first,)), *specimens
                )
                _cache[key] = build(lambda *args: frozen(*args)[0])
                if len(_cache) > _CACHE_SIZE:
                    _cache.popitem(last=False)
            _cache.move_to_end(key)
            return _cache[key]


def _constants(traced: Any) -> Iterator[Any]:
    """The values that a jaxpr closes over, which its printed form leaves out."""
    for value in getattr(traced, "consts", ()):
        is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
        yield jax.random.key_data(value) if is_key else value
    for equation in traced.eqns:
        yield from (operand.val for operand in equation.invars if isinstance(operand, core.Literal))
        for option in equation.params.values():
            for inner in option if isinstance(option, tuple) else (option,):
                if hasattr(inner, "eqns"):
                    yield from _constants(inner)


def in_blocks(function: Callable[..., Any], block: int, *arrays: np.ndarray) -> list[np.ndarray]:
    """The outputs of a batched function, run on ``block`` rows at a time so that it sees one shape."""
    count = len(arrays[0])
    pieces = []
    with jax.enable_x64(True):
        for first in range(0, count, block):
            last = first + block
            rows = slice(first, last) if last <= count else np.minimum(np.arange(first, last), count - 1)
            pieces.append([np.asarray(output) for output in function(*(array[rows] for array in arrays))])
    return [np.concatenate(outputs)[:count] for outputs in zip(*pieces, strict=True)]
