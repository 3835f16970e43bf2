"""Finds the modes of each data set's posterior, and searches harder wherever there is more than one."""

from dataclasses import dataclass

import numpy as np

from ts_ppl.inference.climb import MOST_EVOLVED, Climbers, evolve, newton, widened
from ts_ppl.inference.overlap import in_parts
from ts_ppl.inference.starts import candidates, past_valleys, spread_out
from ts_ppl.inference.target import Target

INCOMPLETE = "The search kept finding new modes, so some are probably missing. Narrow the priors."
# Prior draws and starts in each round. A data set goes on while a round changes what is known of it.
_ROUNDS = ((64, 6), (1024, 24), (4096, 48), (8192, 96))
_NEGLIGIBLE = 14.0  # in log mass: about one in a million
_MOST_MODES = 64
_SAMPLE = 48


@dataclass(frozen=True, eq=False)
class Modes:
    """One data set's distinct maxima, the heaviest first. A funnel may have none."""

    peaks: Climbers
    log_masses: np.ndarray  # by Laplace's approximation, relative to the first
    fallback: Climbers  # the best starts, with the prior's spread as their frames
    complete: bool = True  # false if the last round still found modes that matter
    single: bool = False  # did the first round find one smooth mode, and no other however slight?

    @property
    def possible(self) -> bool:
        return bool(np.isfinite(self.fallback.heights).any())

    @property
    def anchors(self) -> Climbers:
        """The peaks; without any, the best start, if the data are possible there."""
        if len(self.peaks):
            return self.peaks
        best = np.argmax(self.fallback.heights)
        return self.fallback[best : best + self.possible]

    @property
    def substantial(self) -> int:
        return int((self.log_masses > -np.log(1000)).sum())


def _distinct(ends: Climbers) -> tuple[Climbers, np.ndarray]:
    """One climber for each maximum, with its relative log mass, the heaviest first."""
    if len(ends) == 1 and ends.converged[0]:
        return ends, np.zeros(1)
    volumes = np.linalg.slogdet(ends.frames)[1]
    left = np.flatnonzero(np.isfinite(ends.heights + volumes))
    left = left[np.lexsort((-ends.heights[left], ~ends.converged[left]))]
    kept = []
    while left.size:
        first, left = left[0], left[1:]
        kept.append(first)
        with np.errstate(all="ignore"):
            gaps = np.linalg.solve(ends.frames[first], (ends.points[left] - ends.points[first]).T)
            left = left[(gaps**2).sum(0) > (1 if ends.converged[first] else 25)]
    masses = ends.heights[kept] + volumes[kept]
    order = np.argsort(-masses)
    return ends[np.array(kept, int)[order]], masses[order] - masses.max(initial=-np.inf)


def _round(
    target: Target,
    members: np.ndarray,
    draws: int,
    count: int,
    guess: np.ndarray | None,
    rng: np.random.Generator,
    merging: bool,
) -> tuple[list[Climbers], list[Climbers]]:
    """For each member, its starts and the maxima that they reach."""
    points, heights, spread = candidates(target, members, draws, rng)
    rows, chosen = np.arange(len(members))[:, None], spread_out(points, heights, count)
    points, heights = points[rows, chosen], heights[rows, chosen]
    if guess is not None:  # in place of the second-best prior draw
        height = target(members, guess[:, None])[:, 0]
        usable = np.isfinite(height)
        points[usable, 1], heights[usable, 1] = guess[usable], height[usable]
    frames = np.repeat(spread[:, None] * np.eye(target.dimension), count, axis=0)
    flat = (np.repeat(members, count), points.reshape(-1, target.dimension), heights.ravel())
    starts = Climbers(*flat, frames, np.zeros(len(frames), bool))
    ends = newton(target, starts, hopeless=2 * _NEGLIGIBLE, merging=merging)

    # One more start for each data set, beyond any valley that can be seen from its highest point so far.
    tops = np.where(ends.converged, ends.heights, -np.inf).reshape(-1, count).argmax(1)
    beyond = ends[np.arange(len(members)) * count + tops]
    beyond.heights[:] = -np.inf
    if target.dimension <= MOST_EVOLVED:
        beyond.points, beyond.heights = past_valleys(target, members, beyond.points, beyond.frames, spread)
    order = np.argsort(np.concatenate([np.repeat(rows, count), rows[:, 0]]), kind="stable")
    every, count = Climbers.join([starts, starts[::count]])[order], count + 1
    ends = Climbers.join([ends, newton(target, beyond, hopeless=2 * _NEGLIGIBLE)])[order]

    kept = _follow_up(target, every, ends, count, rng)
    _drop_repeats(ends, kept, count)
    ends.frames[kept] = widened(target, ends[kept])
    return (
        [every[i * count : (i + 1) * count - 1] for i in range(len(members))],
        [ends[i * count + np.flatnonzero(own)] for i, own in enumerate(kept.reshape(-1, count))],
    )


def _near(ends: Climbers, leaders: np.ndarray, count: int, sds: float) -> tuple[np.ndarray, np.ndarray]:
    """The indices (P, count) of the climbs on each leader's data set, and whether they ended near it."""
    fellows = leaders[:, None] // count * count + np.arange(count)
    with np.errstate(all="ignore"):
        offsets = ends.points[fellows] - ends.points[leaders, None]
        return fellows, (np.linalg.solve(ends.frames[leaders], offsets.mT) ** 2).sum(1) < sds**2


def _highest(ends: Climbers, among: np.ndarray, count: int) -> np.ndarray:
    """The index of each data set's highest climb ``among`` those marked, if it has any."""
    best = np.where(among, ends.heights, -np.inf).reshape(-1, count).argmax(1) + np.arange(
        0, len(ends), count
    )
    return best[among[best]]


def _follow_up(
    target: Target, starts: Climbers, ends: Climbers, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Newton's method stalls on kinks and cliffs. Finish the climbs that could matter; mark those to keep."""
    kept, stalled = ends.converged.copy(), ~ends.converged & np.isfinite(ends.heights)
    if target.dimension > MOST_EVOLVED:
        lost = ~np.repeat(kept.reshape(-1, count).any(1), count)
        leaders = _highest(ends, stalled & lost, count)
        kept[leaders] = ends[leaders].resolved
        return kept
    for _ in range(4):
        tops = np.where(kept, ends.heights, -np.inf).reshape(-1, count).max(1)
        stalled &= ends.heights > np.repeat(tops, count) - _NEGLIGIBLE
        if not (leaders := _highest(ends, stalled, count)).size:
            break
        restart = ends[leaders]
        restart.frames = starts.frames[leaders] / 100
        ends[leaders] = evolve(target, restart, rng, tolerance=1.0)
        # In the neck of a funnel the density is unbounded but has no mass. There the cloud never comes to
        # rest, or rests far below the heights that Newton's method reaches before and after it.
        own = ends[leaders]
        reached = np.maximum(restart.heights, newton(target, own, iterations=20).heights)
        finished = leaders[own.converged & own.resolved & (own.heights > reached - 5)]
        fellows, near = _near(ends, finished, count, 5)
        kept[finished], stalled[fellows[near]] = True, False
        ends.converged[leaders] = stalled[leaders] = False
    return kept


def _drop_repeats(ends: Climbers, kept: np.ndarray, count: int) -> None:
    left = kept & ends.converged
    while (leaders := _highest(ends, left, count)).size:
        fellows, near = _near(ends, leaders, count, 1)
        kept[fellows[near]] = left[fellows[near]] = False
        kept[leaders], left[leaders] = True, False


def without_search(target: Target, members: np.ndarray, rng: np.random.Generator) -> list[Modes]:
    """Starts alone, for a model too large to climb. Their frames are vectors, which stand for diagonals."""
    points, heights, spread = candidates(target, members, 16, rng)
    starts = [
        Climbers(np.full(16, member), points[i], heights[i], np.tile(spread[i], (16, 1)), np.zeros(16, bool))
        for i, member in enumerate(members)
    ]
    return [Modes(own[:0], np.zeros(0), own) for own in starts]


def find_modes(
    target: Target,
    members: np.ndarray,
    rng: np.random.Generator,
    guess: np.ndarray | None = None,
    negligible: float = _NEGLIGIBLE,
) -> list[Modes]:
    """The modes of each member. ``guess`` (P, dimension) is one more place to start from.

    Most of the work goes on climbs from remote starts. So if each of a random sample of many members has one
    smooth mode, the others' climbs stop once they are seen to be on the slopes of a mode that is known.
    """
    if len(members) < 2 * _SAMPLE:
        return _searched(target, members, rng, guess, negligible, False)

    def search(part: np.ndarray, rng: np.random.Generator, plain: bool) -> list[Modes]:
        return _searched(
            target, members[part], rng, None if guess is None else guess[part], negligible, plain
        )

    sample, rest = map(np.sort, np.split(rng.permutation(len(members)), [_SAMPLE]))
    found = search(sample, rng, False)
    plain = all(own.single for own in found)
    found += in_parts(lambda part, rng: search(rest[part], rng, plain), len(rest), 512, rng)
    return [found[i] for i in np.concatenate([sample, rest]).argsort()]


def _searched(
    target: Target,
    members: np.ndarray,
    rng: np.random.Generator,
    guess: np.ndarray | None,
    negligible: float,
    plain: bool,
) -> list[Modes]:
    found: dict[int, Modes] = {}
    pending = np.arange(len(members))
    # A climb costs the cube of the dimension, so large models get fewer.
    rounds = _ROUNDS if target.dimension <= 12 else _ROUNDS[:2] if target.dimension <= 60 else ((64, 3),)
    for number, (draws, count) in enumerate(rounds):
        unsure = []
        share = max(2**22 // (draws * target.dimension), 1)
        for part in np.split(pending, range(share, len(pending), share)):
            first_guess = None if number or guess is None else guess[part]
            merging = plain and not number
            climbs = _round(
                target, members[part], draws, min(count, 5) if merging else count, first_guess, rng, merging
            )
            for i, starts, ends in zip(part.tolist(), *climbs, strict=True):
                before = found.get(i)
                peaks, masses = _distinct(Climbers.join([before.peaks, ends]) if before else ends)
                if before is None and len(peaks) == 1:
                    found[i] = Modes(peaks, masses, starts, single=bool(peaks.converged[0]))
                    continue
                if before is None:
                    again = peaks.converged.sum() > 1
                else:
                    old, new = before.peaks[: before.substantial], peaks[masses > -np.log(1000)]
                    again = new.converged.sum() > old.converged.sum() or (
                        new.heights[new.converged].max(initial=-np.inf) > old.heights.max() + 1
                    )
                kept = np.flatnonzero(masses > -negligible)[:_MOST_MODES]
                crowded = len(masses) > _MOST_MODES and masses[_MOST_MODES] > -np.log(1000)
                complete = not (crowded or (again and number == len(_ROUNDS) - 1))
                found[i] = Modes(peaks[kept], masses[kept], before.fallback if before else starts, complete)
                unsure += [i] if again else []
        if not unsure:
            break
        pending = np.array(unsure)
    return [found[i] for i in range(len(members))]
