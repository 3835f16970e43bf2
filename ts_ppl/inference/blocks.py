"""Evaluates a function of a model at any number of points, for any members of a group.

The compiled code has one fixed shape: a block of tiles, each a few points for one data set. So one
compilation serves every stage of a method and every batch size, and memory never grows as data times points.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr_consts

from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl._jax.devices import has_accelerator
from ts_ppl._jax.jaxprs import largest_array, uses
from ts_ppl._jax.vectorise import map_points
from ts_ppl.batching.batch import Group
from ts_ppl.model.program import Program

# kernel(program, inputs, point, *options) maps one flat point to one flat vector.
Kernel = Callable[..., Any]

# Values in the largest array. A tile's stays in the fastest caches, and a block's hides the dispatch.
_TILE_VALUES, _BLOCK_VALUES, _MOST_VALUES = 2**13, 2**17, 2**22
_TILE = 32
_IN_FLIGHT = 8


class Block(NamedTuple):
    function: Future[Any]
    tiles: int
    tile: int  # the number of points in one
    reads: tuple[str, ...]  # of the inputs that differ between data sets


def _power_of_two(wanted: float, least: int, most: int) -> int:
    return 2 ** int(math.log2(np.clip(wanted, least, most)))


@functools.lru_cache(maxsize=512)
def _compiled(
    kernel: Kernel,
    program: Program,
    options: tuple[Any, ...],
    varying: tuple[str, ...],
    width: int,
    light: bool,
) -> Block:
    own = {path: program.input_types[path] for path in varying}
    fixed = {path: kind for path, kind in program.input_types.items() if path not in varying}
    one = jax.jit(lambda fixed, own, point: kernel(program, fixed | own, point, *options))
    traced = jax.make_jaxpr(one)(fixed, own, jax.ShapeDtypeStruct((width,), float))
    # NumPyro's checks of its arguments are traced too, though nothing reads them.
    used = dce_jaxpr_consts(traced.jaxpr, [True])[2][len(fixed) : -1]
    traced = ClosedJaxpr(dce_jaxpr_consts(traced.jaxpr, [True], instantiate=True)[0], traced.consts)
    varying = tuple(path for path, is_used in zip(sorted(own), used, strict=True) if is_used)
    unread = {path: np.zeros(kind.shape, kind.dtype) for path, kind in own.items() if path not in varying}
    size, outputs = largest_array(traced.jaxpr), traced.out_avals[0].size
    gathered = sum(kind.size for path, kind in own.items() if path in varying)
    # Several points to a tile, so that they share the work that depends on the data alone.
    least = next(n for n in (_TILE, _TILE // 2, 1) if n == 1 or size * n <= _MOST_VALUES)
    together = light or has_accelerator() or uses(traced.jaxpr, "scan", "while")

    def of_tile(fixed: Any, own: Any, points: Any) -> Any:
        if light or has_accelerator():
            return jax.vmap(one, (None, None, 0))(fixed, own | unread, points)
        return map_points(traced, jax.tree.leaves((fixed, own | unread)), points)

    def at_once(fixed: Any, own: Any, points: Any, _: Any) -> Any:
        return jax.vmap(of_tile, (None, 0, 0))(fixed, own, points)

    def in_turn(fixed: Any, own: Any, points: Any, used: Any) -> Any:
        def step(i: Any, found: Any) -> Any:
            return found.at[i].set(of_tile(fixed, {path: stack[i] for path, stack in own.items()}, points[i]))

        return jax.lax.fori_loop(0, used, step, jnp.zeros((*points.shape[:2], outputs)))

    if together:  # each step of a model's own loop, and each launch on an accelerator, needs much work
        most = (8 * _MOST_VALUES, 2**16) if has_accelerator() else (_BLOCK_VALUES, 512)
        points = _power_of_two(most[0] / size, least, most[1])
        tile = min(points, _TILE) if varying else points
        tiles = points // tile
    else:
        tile = _power_of_two(_TILE_VALUES / size, least, _TILE if varying else 64)
        tiles = _power_of_two(
            min(2**16 / (gathered + tile * (width + outputs)), 2**22 / (size * tile)), 1, 256
        )
    settings = {"xla_backend_optimization_level": 0} if light else None
    stacked = {path: jax.ShapeDtypeStruct((tiles, *own[path].shape), own[path].dtype) for path in varying}
    kinds = fixed, stacked, jax.ShapeDtypeStruct((tiles, tile, width), float), np.int64(0)
    whole: Any = at_once if together else in_turn
    whole = with_exact_callbacks(whole) if uses(traced.jaxpr, "pure_callback") else whole
    lowered, compiler = jax.jit(whole).lower(*kinds), ThreadPoolExecutor(1)
    function = compiler.submit(lowered.compile, settings)
    compiler.shutdown(wait=False)
    return Block(function, tiles, tile, varying)


def prepare(kernel: Kernel, group: Group, width: int, *options: Any, light: bool = False) -> Block:
    """The kernel's code. It is compiled in the background, so asking early lets other work go on."""
    with jax.enable_x64(True):
        return _compiled(kernel, group.program, options, tuple(group.stacks), width, light)


def _tiled(members: np.ndarray, points: np.ndarray, tile: int) -> tuple[np.ndarray, np.ndarray, Any]:
    """The points as (tiles, tile, width), each tile's member, and each point's place in them."""
    count, each, width = points.shape
    if not each % tile:
        return points.reshape(-1, tile, width), np.repeat(members, each // tile), slice(None)
    # Runs of rows for one data set share tiles. Padding repeats a real point, which is safe to evaluate.
    first = np.flatnonzero(np.diff(members, prepend=-1))
    lengths = np.diff(first, append=count) * each
    used = -(-lengths // tile)
    slots = np.arange(count * each) + np.repeat((np.cumsum(used) - used) * tile - first * each, lengths)
    source = np.zeros(used.sum() * tile, int)
    source[slots] = np.arange(count * each)
    packed = points.reshape(-1, width).take(np.maximum.accumulate(source), 0)
    return packed.reshape(-1, tile, width), np.repeat(members[first], used), slots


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
    fixed, stacks = group.on_device
    compiling, tiles, tile, reads = prepare(kernel, group, points.shape[2], *options, light=light)
    function = compiling.result()
    with jax.enable_x64(True):
        if (
            not reads and len(points) > 1 and not points.strides[0]
        ):  # the same points, and no data to tell apart
            once = evaluate(kernel, group, members[:1], points[:1], *options, keep=keep, light=light)
            return once.repeat(len(points), 0)
        packed, owners, slots = _tiled(members if reads else np.zeros_like(members), points, tile)

        def launch(start: int) -> Any:
            chosen = np.minimum(np.arange(start, start + tiles), len(packed) - 1)
            own = {path: stacks[path].take(owners[chosen], 0) for path in reads}
            return function(fixed, own, packed.take(chosen, 0), np.int64(min(tiles, len(packed) - start)))

        running: list[Any] = []
        results = []
        for start in range(0, len(packed), tiles):
            running.append(launch(start))
            while running and (len(running) > _IN_FLIGHT or start + tiles >= len(packed)):
                results.append(np.ascontiguousarray(np.asarray(running.pop(0))[..., keep]))
    found = np.concatenate(results)[: len(packed)].reshape(len(packed) * tile, -1)
    return (found if isinstance(slots, slice) else found.take(slots, 0)).reshape(*points.shape[:2], -1)
