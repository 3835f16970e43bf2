"""Where searches begin: draws from the prior, and the amortised estimate."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ts_ppl._core.labels import flatten, unflatten
from ts_ppl._core.seeds import key_words
from ts_ppl.batching.padding import PaddedProgram
from ts_ppl.inference.density import LogDensity, concatenated, site_shapes
from ts_ppl.inference.evaluation import PointFunction
from ts_ppl.model.program import Program


class _PriorPlan(NamedTuple):
    held: tuple[str, ...]
    drawn: tuple[str, ...]
    unconstrained: bool  # is the draw wanted in unconstrained space?


def _prior_draw(program: Program, inputs: Any, seed: Any, plan: _PriorPlan) -> Any:
    """``seed`` holds a key, a point for the sites that cannot be drawn, and the held sites' values."""
    # Priors may be computed from the data. That need not be exact for starts, but it must be for weights.
    if isinstance(program, PaddedProgram) and not plan.unconstrained:
        return program.on_true_rows(functools.partial(_prior_draw, plan=plan), inputs, seed)
    key, point, held = seed[:2], seed[2 : 2 + program.num_free], seed[2 + program.num_free :]
    others = {name: x for name, x in program.split(point).items() if name not in plan.held + plan.drawn}
    values = others | unflatten(held, site_shapes(program, plan.held))
    trace = program.trace(inputs, values, free=others, draw=plan.drawn, key=key.astype(np.uint32))
    latents = {name: trace[name]["value"] for name in program.free_slices}
    return program.unconstrain(inputs, latents) if plan.unconstrained else concatenated(latents.values())


@functools.lru_cache(maxsize=512)
def drawable_sites(program: Program) -> tuple[str, ...]:
    """The latent sites whose prior can be drawn from."""

    def can_draw(*names: str) -> bool:
        def draw(inputs: Any) -> list[Any]:
            trace = program.trace(inputs, {}, draw=names)
            return [trace[name]["value"] for name in names]

        try:
            with jax.enable_x64(True):
                jax.eval_shape(draw, program.input_types)
        except NotImplementedError:
            return False
        return True

    proper = tuple(site.name for site in program.latents if not site.improper)
    return proper if can_draw(*proper) else tuple(filter(can_draw, proper))


def _prior_sampler(density: LogDensity, held: tuple[str, ...]) -> PointFunction:
    drawn = tuple(name for name in drawable_sites(density.problem.program) if name not in held)
    return PointFunction(_prior_draw, (_PriorPlan(held, drawn, density.unconstrained),), brief=True)


def compile_search(density: LogDensity) -> None:
    """Start compiling all that a search needs."""
    density.compile()
    _prior_sampler(density, ()).compile(density.group, 2 + density.dimension)


def prior_points(
    density: LogDensity,
    members: np.ndarray,
    count: int,
    rng: np.random.Generator,
    held: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray:
    """Points (P, count, dimension) from the prior, but for the sites in ``held``.

    Each held array broadcasts to (P, count, *site shape). A site with no prior to draw from is spread around
    the origin of unconstrained space.
    """
    program, held = density.problem.program, held or {}
    parts = [key_words(rng, count), rng.uniform(-2, 2, (count, density.dimension))]
    parts += [flatten(held, site_shapes(program, [name])) for name in held]
    shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    seeds = np.concatenate([np.broadcast_to(p, (*shape, p.shape[-1])) for p in parts], -1, dtype=float)
    seeds = np.broadcast_to(seeds, (len(members), count, seeds.shape[-1]))
    return _prior_sampler(density, tuple(held))(density.group, members, seeds)


def candidates(
    density: LogDensity, members: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Spread-out points (P, count, dimension), their log densities, and the prior's spread (P, dimension)."""
    points = prior_points(density, members, count, rng)
    # A vague prior's draws can underflow onto the edge of the support.
    points = np.where(np.isfinite(points), points, rng.uniform(-2, 2, points.shape[1:]))
    low, high = np.sort(points, axis=1)[:, [count // 6, -1 - count // 6]].swapaxes(0, 1)
    spread = np.where(high > low, (high - low) / 2, 1.0)
    # A mode in the prior's tail can still matter, so some of the draws are pushed outwards.
    middle = ((low + high) / 2)[:, None]
    points[:, : count // 4] = middle + 2 * (points[:, : count // 4] - middle)
    points[:, -4:] = rng.uniform(-2, 2, (4, density.dimension))
    log_densities = density(members, points)
    # Data far from the prior can be impossible at all of its draws, if the support moves with a parameter.
    for decades in (0.5, 1, 1.5, 2, 4, 8, 12, 16):
        lost = np.flatnonzero(np.isfinite(log_densities).sum(1) < 4)
        if not lost.size:
            break
        shape = (8 * count, density.dimension)
        jumps = rng.normal(size=shape) * 10 ** (decades * rng.uniform(size=shape) ** 2)
        jumped = np.tile(points[lost], (1, 8, 1)) + jumps * spread[lost, None]
        wider = np.concatenate([points[lost], jumped], 1)
        at_wider = density(members[lost], wider)
        best = np.arange(len(lost))[:, None], np.argsort(-at_wider, axis=1, kind="stable")[:, :count]
        points[lost] = np.where(np.isfinite(at_wider[best])[..., None], wider[best], points[lost])
        log_densities[lost] = at_wider[best]
    return points, log_densities, spread


def spread_out(points: np.ndarray, log_densities: np.ndarray, count: int) -> np.ndarray:
    """Indices (P, count) of the highest points, then of those farthest from the ones already taken."""
    rows = np.arange(len(points))
    # Ranks, so that a heavy-tailed prior's few huge draws do not take every place.
    ranks = points.argsort(1).argsort(1) / points.shape[1]
    order = np.argsort(-log_densities, axis=1)
    better_half = log_densities >= log_densities[rows, order[:, points.shape[1] // 2], None]
    gap, chosen = np.where(np.isfinite(log_densities), np.inf, -1.0), []
    for i in range(count):
        if i < max(count // 3, 1):
            pick = order[:, i]
        else:
            pick = np.argmax(np.where(better_half | (i % 2 == 0), gap, -1.0), axis=1)
        chosen.append(pick)
        gap = np.minimum(gap, ((ranks - ranks[rows, pick, None]) ** 2).sum(-1))
    return np.stack(chosen, 1)


def near_estimate(
    density: LogDensity, members: np.ndarray, estimate: Mapping[str, np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """One point (P, dimension) for each estimate (P, *site shape), which may cover only some sites."""
    program, targets = density.problem.program, density.problem.targets
    held = {name: value[:, None] for name, value in estimate.items() if name in program.free_slices}
    points = prior_points(density, members, 1 if len(held) == len(program.free_slices) else 256, rng, held)
    scores, values = density.with_values(members, points)
    # A derived site cannot be held, so take the draw of the other sites that comes nearest to it.
    if derived := site_shapes(program, [name for name in targets if name in estimate and name not in held]):
        drawn = flatten(unflatten(values, site_shapes(program, targets)), derived)
        with np.errstate(all="ignore"):
            gaps = np.abs(drawn - flatten(estimate, derived)[:, None])
            distance = np.nan_to_num((gaps / np.median(gaps, axis=1, keepdims=True)) ** 2).sum(-1)
        scores = np.where(np.isfinite(scores), -distance, -np.inf)
    return points[np.arange(len(members)), scores.argmax(1)]
