"""Evaluates a function of a model at any number of points, for any members of a group.

The compiled code has one fixed shape: a block of tiles, each a few points for one data set. So one
compilation serves every stage of a method and every batch size, and memory never grows as data times points.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.arrays import padded_rows
from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl._jax.devices import has_accelerator
from ts_ppl._jax.jaxprs import largest_array, pruned, used_inputs, uses
from ts_ppl._jax.vectorise import map_points
from ts_ppl.batching.batch import Group
from ts_ppl.model.program import Program

# Values in the largest array. A tile's stays in the fastest caches, and a block's hides the dispatch.
_TILE_VALUES, _BLOCK_VALUES, _MOST_VALUES = 2**13, 2**17, 2**22
_TILE = 32
_IN_FLIGHT = 8


class CompiledBlock(NamedTuple):
    function: Future[Any]
    tiles: int
    tile: int  # the number of points in one
    reads: tuple[str, ...]  # of the inputs that differ between data sets


@dataclass(frozen=True)
class PointFunction:
    """``function(program, inputs, point, *options)``, which maps one flat point to one flat vector.

    A ``brief`` one runs too briefly to repay the compiler's optimisation.
    """

    function: Callable[..., Any]
    options: tuple[Any, ...]
    brief: bool = False

    def compile(self, group: Group, width: int) -> CompiledBlock:
        """The code for points of ``width`` numbers. It compiles in the background, so ask early."""
        with jax.enable_x64(True):
            return _compiled(self, group.program, tuple(group.stacks), width)

    def __call__(
        self, group: Group, members: np.ndarray, points: np.ndarray, keep: slice = slice(None)
    ) -> np.ndarray:
        """The ``keep`` entries of the result, of shape (P, M, outputs), at ``points`` (P, M, width).

        ``members`` (P,) gives the position in the group of the data set for each row of points.
        """
        fixed, stacks = group.on_device
        compiling, tiles, tile, reads = self.compile(group, points.shape[2])
        if not reads and len(points) > 1 and not points.strides[0]:  # the same points and the same inputs
            return self(group, members[:1], points[:1], keep).repeat(len(points), 0)
        packed, owners, slots = _tiled(members if reads else np.zeros_like(members), points, tile)
        function = compiling.result()

        def launch(start: int) -> Any:
            block = padded_rows(start, len(packed), tiles)
            inputs = {path: stacks[path].take(owners[block], 0) for path in reads}
            return function(fixed, inputs, packed.take(block, 0), np.int64(min(tiles, len(packed) - start)))

        running: list[Any] = []
        blocks = []
        with jax.enable_x64(True):
            for start in range(0, len(packed), tiles):
                running.append(launch(start))
                while running and (len(running) > _IN_FLIGHT or start + tiles >= len(packed)):
                    blocks.append(np.ascontiguousarray(np.asarray(running.pop(0))[..., keep]))
        outputs = np.concatenate(blocks)[: len(packed)].reshape(len(packed) * tile, -1)
        return (outputs if slots is None else outputs.take(slots, 0)).reshape(*points.shape[:2], -1)


def _tiled(
    members: np.ndarray, points: np.ndarray, tile: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The points as (tiles, tile, width), each tile's member, and each point's place if there is padding."""
    count, each, width = points.shape
    if not each % tile:
        return points.reshape(-1, tile, width), np.repeat(members, each // tile), None
    # Runs of rows for one data set share tiles. Padding repeats a real point, which is safe to evaluate.
    first = np.flatnonzero(np.diff(members, prepend=-1))
    lengths = np.diff(first, append=count) * each
    used = -(-lengths // tile)
    slots = np.arange(count * each) + np.repeat((np.cumsum(used) - used) * tile - first * each, lengths)
    source = np.zeros(used.sum() * tile, int)
    source[slots] = np.arange(count * each)
    packed = points.reshape(-1, width).take(np.maximum.accumulate(source), 0)
    return packed.reshape(-1, tile, width), np.repeat(members[first], used), slots


def _power_of_two(wanted: float, least: int, most: int) -> int:
    return 2 ** int(math.log2(np.clip(wanted, least, most)))


@functools.lru_cache(maxsize=512)
def _compiled(task: PointFunction, program: Program, varying: tuple[str, ...], width: int) -> CompiledBlock:
    types = {path: program.input_types[path] for path in varying}
    fixed = {path: kind for path, kind in program.input_types.items() if path not in varying}
    of_point = jax.jit(lambda fixed, inputs, x: task.function(program, fixed | inputs, x, *task.options))
    traced = jax.make_jaxpr(of_point)(fixed, types, jax.ShapeDtypeStruct((width,), float))
    # NumPyro's checks of its arguments are traced too, though nothing reads them.
    used, traced = used_inputs(traced)[len(fixed) : -1], pruned(traced)
    reads = tuple(path for path, is_used in zip(sorted(types), used, strict=True) if is_used)
    unread = {path: np.zeros(kind.shape, kind.dtype) for path, kind in types.items() if path not in reads}
    size, outputs = largest_array(traced), traced.out_avals[0].size

    def of_tile(fixed: Any, inputs: Any, points: Any) -> Any:
        if task.brief or has_accelerator():
            return jax.vmap(of_point, (None, None, 0))(fixed, inputs | unread, points)
        return map_points(traced, jax.tree.leaves((fixed, inputs | unread)), points)

    def tiles_at_once(fixed: Any, inputs: Any, points: Any, _: Any) -> Any:
        return jax.vmap(of_tile, (None, 0, 0))(fixed, inputs, points)

    def tiles_in_turn(fixed: Any, inputs: Any, points: Any, count: Any) -> Any:
        def step(i: Any, results: Any) -> Any:
            return results.at[i].set(of_tile(fixed, {path: inputs[path][i] for path in reads}, points[i]))

        return jax.lax.fori_loop(0, count, step, jnp.zeros((*points.shape[:2], outputs)))

    # Several points to a tile, so that they share the work that depends on the data alone.
    least = next(n for n in (_TILE, _TILE // 2, 1) if n == 1 or size * n <= _MOST_VALUES)
    of_block: Callable[..., Any]
    # Each step of a model's loop, and each launch on an accelerator, needs much work.
    if task.brief or has_accelerator() or uses(traced, "scan", "while"):
        most_values, most_points = (8 * _MOST_VALUES, 2**16) if has_accelerator() else (_BLOCK_VALUES, 512)
        points = _power_of_two(most_values / size, least, most_points)
        tile = min(points, _TILE) if reads else points
        of_block, tiles = tiles_at_once, points // tile
    else:
        tile = _power_of_two(_TILE_VALUES / size, least, _TILE if reads else 64)
        copied = sum(types[path].size for path in reads) + tile * (width + outputs)
        of_block, tiles = tiles_in_turn, _power_of_two(min(2**16 / copied, 2**22 / (size * tile)), 1, 256)
    if uses(traced, "pure_callback"):
        of_block = with_exact_callbacks(of_block)

    stacked = {path: jax.ShapeDtypeStruct((tiles, *types[path].shape), types[path].dtype) for path in reads}
    block = jax.ShapeDtypeStruct((tiles, tile, width), float)
    lowered, compiler = jax.jit(of_block).lower(fixed, stacked, block, np.int64(0)), ThreadPoolExecutor(1)
    function = compiler.submit(lowered.compile, {"xla_backend_optimization_level": 0} if task.brief else None)
    compiler.shutdown(wait=False)
    return CompiledBlock(function, tiles, tile, reads)
