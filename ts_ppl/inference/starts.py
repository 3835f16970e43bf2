"""Where searches begin: draws from the prior, and the amortised estimate."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ts_ppl._core.labels import flatten, unflatten
from ts_ppl._core.seeds import key_words
from ts_ppl.batching.padding import PaddedProgram
from ts_ppl.inference.blocks import evaluate, prepare
from ts_ppl.inference.target import Target, joined, shapes_of
from ts_ppl.model.program import Program


def _complete(
    program: Program, inputs: Any, point: Any, given: tuple[str, ...], drawn: tuple[str, ...], free: bool
) -> Any:
    """``point`` holds a key, a stand-in for the sites that cannot be drawn, and the given sites' values."""
    # Priors may be computed from the data. That need not be exact for starts, but it must be for weights.
    if isinstance(program, PaddedProgram) and not free:
        return program.on_true_rows(
            functools.partial(_complete, given=given, drawn=drawn, free=free), inputs, point
        )
    key, stand_in, rest = point[:2], point[2 : 2 + program.num_free], point[2 + program.num_free :]
    others = {
        name: stand_in[part].reshape(program.sites[name].free_shape)
        for name, part in program.free_slices.items()
        if name not in given + drawn
    }
    values = others | unflatten(rest, shapes_of(program, given))
    trace = program.trace(inputs, values, free=others, draw=drawn, key=key.astype(np.uint32))
    latents = {name: trace[name]["value"] for name in program.free_slices}
    return program.unconstrain(inputs, latents) if free else joined(latents.values())


@functools.lru_cache(maxsize=512)
def drawable(program: Program) -> tuple[str, ...]:
    """The latent sites whose prior can be drawn from."""

    def has_sampler(name: str) -> bool:
        family = program.sites[name].family
        if (
            family is not None
            and family.__module__.startswith("numpyro.")
            and "Transformed" not in str(family)
        ):
            return True
        try:
            with jax.enable_x64(True):
                jax.eval_shape(
                    lambda x: program.trace(x, {}, draw=[name])[name]["value"], program.input_types
                )
        except NotImplementedError:
            return False
        return True

    return tuple(site.name for site in program.latents if not site.improper and has_sampler(site.name))


def prior_points(
    target: Target,
    members: np.ndarray,
    count: int,
    rng: np.random.Generator,
    given: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray:
    """Points (P, count, dimension) from the prior, with the sites in ``given`` held.

    Each given array broadcasts to (P, count, *site shape). A site with no prior to draw from is spread around
    the origin of unconstrained space.
    """
    program, given = target.problem.program, given or {}
    shape = (len(members), count)
    parts = [key_words(rng, count), rng.uniform(-2, 2, (count, target.dimension))]
    parts += [flatten(given, shapes_of(program, [name])) for name in given]
    own = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    seeds = np.concatenate([np.broadcast_to(part, (*own, part.shape[-1])) for part in parts], -1, dtype=float)
    seeds = np.broadcast_to(seeds, (*shape, seeds.shape[-1]))
    drawn = tuple(name for name in drawable(program) if name not in given)
    return evaluate(_complete, target.group, members, seeds, tuple(given), drawn, target.free, light=True)


def prepare_search(target: Target) -> None:
    """Start compiling all that a search needs."""
    target.prepare()
    options = (), drawable(target.problem.program), target.free
    prepare(_complete, target.group, 2 + target.dimension, *options, light=True)


def candidates(
    target: Target, members: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Spread-out points (P, count, dimension), their log densities, and the prior's spread (P, dimension)."""
    points = prior_points(target, members, count, rng)
    # A vague prior's draws can underflow onto the edge of the support.
    points = np.where(np.isfinite(points), points, rng.uniform(-2, 2, points.shape[1:]))
    low, high = np.sort(points, axis=1)[:, [count // 6, -1 - count // 6]].swapaxes(0, 1)
    spread = np.where(high > low, (high - low) / 2, 1.0)
    # A mode in the prior's tail can still matter, so some of the draws are pushed outwards.
    middle = ((low + high) / 2)[:, None]
    points[:, : count // 4] = middle + 2 * (points[:, : count // 4] - middle)
    points[:, -4:] = rng.uniform(-2, 2, (4, target.dimension))
    heights = target(members, points)
    # Data far from the prior can be impossible at all of its draws, if the support moves with a parameter.
    for reach in (0.5, 1, 1.5, 2, 4, 8, 12, 16):
        lost = np.flatnonzero(np.isfinite(heights).sum(1) < 4)
        if not lost.size:
            break
        shape = (8 * count, target.dimension)
        jumps = rng.normal(size=shape) * 10 ** (reach * rng.uniform(size=shape) ** 2)
        wider = np.concatenate(
            [points[lost], np.tile(points[lost], (1, 8, 1)) + jumps * spread[lost, None]], 1
        )
        found = target(members[lost], wider)
        best = np.argsort(-found, axis=1, kind="stable")[:, :count]
        kept = np.isfinite(np.take_along_axis(found, best, 1))
        points[lost] = np.where(kept[..., None], np.take_along_axis(wider, best[..., None], 1), points[lost])
        heights[lost] = np.take_along_axis(found, best, 1)
    return points, heights, spread


def spread_out(points: np.ndarray, heights: np.ndarray, count: int) -> np.ndarray:
    """Indices (P, count) of the highest points, then of those farthest from the ones already taken."""
    rows = np.arange(len(points))
    # Ranks, so that a heavy-tailed prior's few huge draws do not take every place.
    ranks = points.argsort(1).argsort(1) / points.shape[1]
    order = np.argsort(-heights, axis=1)
    better_half = heights >= heights[rows, order[:, points.shape[1] // 2], None]
    gap, chosen = np.where(np.isfinite(heights), np.inf, -1.0), []
    for i in range(count):
        if i < max(count // 3, 1):
            pick = order[:, i]
        else:
            pick = np.argmax(np.where(better_half | (i % 2 == 0), gap, -1.0), axis=1)
        chosen.append(pick)
        gap = np.minimum(gap, ((ranks - ranks[rows, pick, None]) ** 2).sum(-1))
    return np.stack(chosen, 1)


@np.errstate(all="ignore")
def past_valleys(
    target: Target, members: np.ndarray, peaks: np.ndarray, frames: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """On the axes through each peak, the highest point at which the density rises again, and its height.

    The height is -inf if the density only falls. This finds a mirror image that the starts have missed.
    """
    (count, dimension), steps = peaks.shape, 24
    near, far = 2 * np.linalg.norm(frames, axis=2), 8 * spread + 3 * np.abs(peaks)
    distances = near[..., None] * np.maximum(far / near, 2)[..., None] ** np.linspace(0, 1, steps)
    rays = (
        np.tile(distances, (1, 2, 1))[..., None] * np.vstack([np.eye(dimension), -np.eye(dimension)])[:, None]
    )
    points = peaks[:, None, None] + np.nan_to_num(rays)
    heights = target(members, points.reshape(count, -1, dimension)).reshape(count, -1, steps)
    rising = np.where(heights[..., 1:] > heights[..., :-1] + 1e-3, heights[..., 1:], -np.inf).reshape(
        count, -1
    )
    best = np.arange(count), rising.argmax(1)
    return points[:, :, 1:].reshape(count, -1, dimension)[best], rising[best]


def near_estimate(
    target: Target, members: np.ndarray, estimate: Mapping[str, np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """One point (P, dimension) for each estimate (P, *site shape), which may cover only some sites."""
    program, rows = target.problem.program, np.arange(len(members))
    given = {name: value[:, None] for name, value in estimate.items() if name in program.free_slices}
    count = 1 if len(given) == len(program.free_slices) else 256
    points = prior_points(target, members, count, rng, given)
    heights, values = target.with_values(members, points)
    # A derived site cannot be held, so take the draw of the other sites that comes nearest to it.
    if derived := [name for name in target.problem.targets if name in estimate and name not in given]:
        shapes = shapes_of(program, derived)
        found = flatten(unflatten(values, shapes_of(program, target.problem.targets)), shapes)
        with np.errstate(all="ignore"):
            gaps = np.abs(found - flatten(estimate, shapes)[:, None])
            distance = np.nan_to_num((gaps / np.median(gaps, axis=1, keepdims=True)) ** 2).sum(-1)
        heights = np.where(np.isfinite(heights), -distance, -np.inf)
    return points[rows, heights.argmax(1)]
