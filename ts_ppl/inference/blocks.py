"""Evaluates a function of a model at any number of points, for any members of a group.

The compiled code has one fixed shape: a block of tiles, each a few points for one data set. So one
compilation serves every stage of a method and every batch size, and memory never grows as data times points.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ts_ppl.inference.elementary import largest_array, run_vectorised
from ts_ppl.model.batch import Group
from ts_ppl.model.program import Program

# kernel(program, inputs, point, *options) maps one flat point to one flat vector.
Kernel = Callable[..., Any]

_BLOCK_VALUES = 2**17  # in a block's largest array: enough to hide the dispatch, and it stays in cache
_MOST_VALUES = 2**22
_TILE = 32
_IN_FLIGHT = 8


@functools.lru_cache(maxsize=512)
def _compiled(
    kernel: Kernel,
    program: Program,
    options: tuple[Any, ...],
    varying: tuple[str, ...],
    width: int,
    light: bool,
) -> tuple[Any, int, int]:
    """The block function, its number of tiles, and the number of points in a tile."""
    one = jax.jit(lambda fixed, own, point: kernel(program, fixed | own, point, *options))
    own = {path: program.input_types[path] for path in varying}
    fixed = {path: kind for path, kind in program.input_types.items() if path not in varying}
    size = largest_array(jax.make_jaxpr(one)(fixed, own, jax.ShapeDtypeStruct((width,), float)).jaxpr)
    # Several points to a tile, so that they share the work that depends on the data alone.
    points = int(np.clip(_BLOCK_VALUES // size, np.clip(_MOST_VALUES // size, 1, _TILE // 2), 512))
    tiles, tile = (max(points // _TILE, 1), min(points, _TILE)) if varying else (1, points)

    def block(*arguments: Any) -> Any:
        traced = jax.make_jaxpr(jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, 0)))(*arguments)
        return run_vectorised(traced, jax.tree.leaves(arguments))[0]

    return (
        jax.jit(block, compiler_options={"xla_backend_optimization_level": 0} if light else None),
        tiles,
        tile,
    )


def evaluate(
    kernel: Kernel,
    group: Group,
    members: np.ndarray,
    points: np.ndarray,
    *options: Any,
    keep: slice = slice(None),
    light: bool = False,
) -> np.ndarray:
    """The ``keep`` entries of the kernel's result, of shape (P, M, outputs), at ``points`` (P, M, width).

    ``members`` (P,) gives the position in the group of the data set for each row of points. A ``light``
    kernel runs too briefly to repay the compiler's optimisation.
    """
    count, each, width = points.shape
    with jax.enable_x64(True):
        function, tiles, tile = _compiled(kernel, group.program, options, tuple(group.stacks), width, light)
        # Runs of rows for one data set share tiles. Padding repeats a real point, which is safe to evaluate.
        first = np.flatnonzero(np.diff(members, prepend=-1))
        lengths = np.diff(first, append=count) * each
        used = -(-lengths // tile)
        slots = np.arange(count * each) + np.repeat((np.cumsum(used) - used) * tile - first * each, lengths)
        total = -(-used.sum() // tiles) * tiles
        source = np.zeros(total * tile, int)
        source[slots] = np.arange(count * each)
        packed = points.reshape(-1, width)[np.maximum.accumulate(source)].reshape(-1, tiles, tile, width)
        owners = np.pad(np.repeat(members[first], used), (0, total - used.sum()), "edge").reshape(-1, tiles)

        fixed, results = jax.device_put(group.fixed), []
        for start in range(0, len(packed), _IN_FLIGHT):
            running = [
                function(fixed, {path: stack[owners[i]] for path, stack in group.stacks.items()}, packed[i])
                for i in range(start, min(start + _IN_FLIGHT, len(packed)))
            ]
            results += [np.asarray(result)[..., keep].copy() for result in running]
    return np.concatenate(results).reshape(total * tile, -1)[slots].reshape(count, each, -1)
