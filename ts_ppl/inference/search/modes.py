"""Finds the modes of each data set's posterior, and searches harder wherever there is more than one."""

from dataclasses import dataclass, replace

import numpy as np

from ts_ppl.inference.density import LogDensity
from ts_ppl.inference.search.evolution import MOST_EVOLVED, evolve
from ts_ppl.inference.search.newton import Newton, Searches, derivatives
from ts_ppl.inference.search.outwards import Surroundings
from ts_ppl.inference.search.starts import candidates, spread_out
from ts_ppl.inference.solver import map_overlapped, runs_of

INCOMPLETE = "The search kept finding new modes, so some are probably missing. Narrow the priors."
MOST_SEARCHED = 200  # free parameters
SUBSTANTIAL = -np.log(1000)  # in log mass, relative to the heaviest mode
_NEGLIGIBLE = 14.0  # in log mass: about one in a million
# Prior draws and starts in each round. A data set goes on while a round changes what is known of it.
_ROUNDS = ((64, 6), (1024, 24), (4096, 48), (8192, 96))
_MOST_MODES = 64
_PILOT = 48  # data sets of a large batch


@dataclass(frozen=True, eq=False)
class Modes:
    """One data set's distinct maxima, the heaviest first. A funnel may have none."""

    maxima: Searches
    log_masses: np.ndarray  # by Laplace's approximation, relative to the first
    starts: Searches  # of the first round, with the prior's spread as their scales
    complete: bool = True  # false if the last round still found modes that matter
    single: bool = False  # did the first round find one smooth mode, and no other however slight?

    @property
    def possible(self) -> bool:
        return bool(np.isfinite(self.starts.log_densities).any())

    @property
    def centres(self) -> Searches:
        """The maxima; without any, the best start, if the data are possible there."""
        if len(self.maxima):
            return self.maxima
        best = np.argmax(self.starts.log_densities)
        return self.starts[best : best + self.possible]

    @property
    def num_substantial(self) -> int:
        return int((self.log_masses > SUBSTANTIAL).sum())


def modes_or_starts(
    density: LogDensity, members: np.ndarray, rng: np.random.Generator, guess: np.ndarray | None = None
) -> list[Modes]:
    """Each member's modes. A model too large to search gets starts alone, with vectors as diagonal scales."""
    if density.dimension <= MOST_SEARCHED:
        return ModeSearch(density, guess).run(members, rng)
    count = 16
    points, log_densities, spread = candidates(density, members, count, rng)
    modes = []
    for i, member in enumerate(members):
        scales = np.tile(spread[i], (count, 1))
        starts = Searches(np.full(count, member), points[i], log_densities[i], scales, np.zeros(count, bool))
        modes.append(Modes(starts[:0], np.zeros(0), starts))
    return modes


@dataclass(frozen=True, eq=False)
class ModeSearch:
    """Rounds of searches from more and more starts.

    Attributes:
        guess: One more place to start from for each of the members, (P, dimension).
        negligible: Modes this far below the heaviest, in log mass, are dropped.
        merging: Does the first round give up the searches that are on the slopes of a known mode?
    """

    density: LogDensity
    guess: np.ndarray | None = None
    negligible: float = _NEGLIGIBLE
    merging: bool = False

    def run(self, members: np.ndarray, rng: np.random.Generator) -> list[Modes]:
        """The modes of each member.

        Most of the work goes on searches from remote starts. So if each of a random sample of many members
        has one smooth mode, the others are searched with ``merging``.
        """
        if len(members) < 2 * _PILOT:
            return self._rounds(members, np.arange(len(members)), rng)
        pilot, rest = map(np.sort, np.split(rng.permutation(len(members)), [_PILOT]))
        modes = self._rounds(members, pilot, rng)
        search = replace(self, merging=all(each.single for each in modes))
        modes += map_overlapped(lambda rows, rng: search._rounds(members, rows, rng), rest, 512, rng)
        return [modes[i] for i in np.concatenate([pilot, rest]).argsort()]

    def _rounds(self, members: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> list[Modes]:
        """The modes of ``members[rows]``."""
        dimension, pending = self.density.dimension, rows
        modes: dict[int, Modes] = {}
        # A search costs the cube of the dimension, so large models get fewer.
        rounds = _ROUNDS if dimension <= 12 else _ROUNDS[:2] if dimension <= 60 else ((64, 3),)
        for number, (draws, count) in enumerate(rounds):
            merging = self.merging and not number
            round_ = _SearchRound(self.density, draws, min(count, 5) if merging else count, merging, rng)
            unsettled = []
            for part in runs_of(pending, 2**22 // (draws * dimension)):
                guess = None if number or self.guess is None else self.guess[part]
                for row, (starts, ends) in zip(part.tolist(), round_.run(members[part], guess), strict=True):
                    modes[row], changed = self._updated(modes.get(row), starts, ends)
                    if changed:
                        unsettled.append(row)
            pending = np.array(unsettled, int)
        if len(rounds) == len(_ROUNDS):
            modes |= {row: replace(modes[row], complete=False) for row in pending.tolist()}
        return [modes[row] for row in rows.tolist()]

    def _updated(self, before: Modes | None, starts: Searches, ends: Searches) -> tuple[Modes, bool]:
        """One data set's modes after a round, and whether they call for another."""
        maxima, log_masses = _distinct(Searches.join([before.maxima, ends]) if before else ends)
        if before is None and len(maxima) == 1:
            return Modes(maxima, log_masses, starts, single=bool(maxima.converged[0])), False
        if before is None:
            changed = maxima.converged.sum() > 1
        else:
            old, new = before.maxima[: before.num_substantial], maxima[log_masses > SUBSTANTIAL]
            highest = new.log_densities[new.converged].max(initial=-np.inf)
            changed = new.converged.sum() > old.converged.sum() or highest > old.log_densities.max() + 1
        kept = np.flatnonzero(log_masses > -self.negligible)[:_MOST_MODES]
        complete = bool((log_masses > SUBSTANTIAL).sum() <= _MOST_MODES)
        return Modes(maxima[kept], log_masses[kept], before.starts if before else starts, complete), changed


def _distinct(ends: Searches) -> tuple[Searches, np.ndarray]:
    """One search for each maximum of a data set, with its relative log mass, the heaviest first."""
    if len(ends) == 1 and ends.converged[0]:
        return ends, np.zeros(1)
    log_masses = ends.log_densities + np.linalg.slogdet(ends.scales)[1]
    left = np.flatnonzero(np.isfinite(log_masses))
    left = left[np.lexsort((-ends.log_densities[left], ~ends.converged[left]))]
    kept = []
    while left.size:
        first, left = left[0], left[1:]
        kept.append(first)
        with np.errstate(all="ignore"):
            gaps = np.linalg.solve(ends.scales[first], (ends.points[left] - ends.points[first]).T)
            left = left[(gaps**2).sum(0) > (1 if ends.converged[first] else 25)]
    order = np.array(kept, int)[np.argsort(-log_masses[kept])]
    return ends[order], log_masses[order] - log_masses[order].max(initial=-np.inf)


@dataclass(frozen=True, eq=False)
class _SearchRound:
    """Searches from ``count`` of ``draws`` prior draws for each data set, and from beyond any valley.

    The searches of one data set lie side by side in each ``Searches``.
    """

    density: LogDensity
    draws: int
    count: int
    merging: bool
    rng: np.random.Generator

    def run(self, members: np.ndarray, guess: np.ndarray | None) -> list[tuple[Searches, Searches]]:
        """For each member, its starts and the maxima that they reach."""
        density, count, rows = self.density, self.count, np.arange(len(members))
        starts, spread = self._starts(members, guess)
        ends = Newton(hopeless=2 * _NEGLIGIBLE, merging=self.merging).maximise(density, starts)

        highest = np.where(ends.converged, ends.log_densities, -np.inf).reshape(-1, count).argmax(1)
        best = ends[rows * count + highest]
        further = []
        if density.dimension <= MOST_EVOLVED:
            further = Surroundings(density, best, spread).past_valleys(self.rng, 0 if self.merging else 4)
        further = [Newton(hopeless=2 * _NEGLIGIBLE).maximise(density, each) for each in further]
        order = np.argsort(np.concatenate([rows.repeat(count), *[rows] * len(further)]), kind="stable")
        ends, width = Searches.join([ends, *further])[order], count + len(further)

        kept = self._finish_stalled(ends, starts.scales[::count], width)
        ends.scales[kept] = _widened_scales(density, ends[kept])
        return [
            (starts[i * count : (i + 1) * count], ends[i * width + np.flatnonzero(marks)])
            for i, marks in enumerate(kept.reshape(-1, width))
        ]

    def _starts(self, members: np.ndarray, guess: np.ndarray | None) -> tuple[Searches, np.ndarray]:
        """The starts, and the prior's spread (P, dimension)."""
        density = self.density
        points, log_densities, spread = candidates(density, members, self.draws, self.rng)
        chosen = np.arange(len(members))[:, None], spread_out(points, log_densities, self.count)
        points, log_densities = points[chosen], log_densities[chosen]
        if guess is not None:  # in place of the second-best prior draw
            at_guess = density.at(members, guess)
            usable = np.isfinite(at_guess)
            points[usable, 1], log_densities[usable, 1] = guess[usable], at_guess[usable]
        starts = Searches(
            members.repeat(self.count),
            points.reshape(-1, density.dimension),
            log_densities.ravel(),
            np.repeat(spread[:, None] * np.eye(density.dimension), self.count, axis=0),
            np.zeros(log_densities.size, bool),
        )
        return starts, spread

    def _finish_stalled(self, ends: Searches, prior_scales: np.ndarray, width: int) -> np.ndarray:
        """Finishes the searches that stalled on a kink or an edge and could matter. Marks those to keep."""
        kept, stalled = ends.converged.copy(), ~ends.converged & np.isfinite(ends.log_densities)
        if self.density.dimension > MOST_EVOLVED:
            without_maximum = ~np.repeat(kept.reshape(-1, width).any(1), width)
            leaders = _highest(ends, stalled & without_maximum, width)
            kept[leaders] = ends[leaders].resolved
            return kept
        for _ in range(4):
            best = np.where(kept, ends.log_densities, -np.inf).reshape(-1, width).max(1)
            stalled &= ends.log_densities > np.repeat(best, width) - _NEGLIGIBLE
            if not (leaders := _highest(ends, stalled, width)).size:
                break
            restarts = replace(ends[leaders], scales=prior_scales[leaders // width] / 100)
            ends[leaders] = evolved = evolve(self.density, restarts, self.rng, tolerance=1.0)
            # In the neck of a funnel the density is unbounded but has no mass. There the population never
            # comes to rest, or rests far below what Newton's method reaches before and after it.
            after = Newton(iterations=20).maximise(self.density, evolved)
            reached = np.maximum(restarts.log_densities, after.log_densities)
            finished = leaders[evolved.converged & evolved.resolved & (evolved.log_densities > reached - 5)]
            kept[finished], stalled[_near(ends, finished, width)] = True, False
            ends.converged[leaders] = stalled[leaders] = False
        return kept


def _highest(ends: Searches, among: np.ndarray, width: int) -> np.ndarray:
    """The index of each data set's highest search ``among`` those marked, if it has any."""
    best = np.where(among, ends.log_densities, -np.inf).reshape(-1, width).argmax(1)
    best += np.arange(0, len(ends), width)
    return best[among[best]]


def _near(ends: Searches, leaders: np.ndarray, width: int) -> np.ndarray:
    """The indices of the searches that ended within five standard deviations of their data set's leader."""
    neighbours = leaders[:, None] // width * width + np.arange(width)
    with np.errstate(all="ignore"):
        offsets = ends.points[neighbours] - ends.points[leaders, None]
        return neighbours[(np.linalg.solve(ends.scales[leaders], offsets.mT) ** 2).sum(1) < 5**2]


@np.errstate(all="ignore")
def _widened_scales(density: LogDensity, maxima: Searches) -> np.ndarray:
    """The scales, stretched wherever the density falls more slowly than the curvature at the maximum says.

    At a kink that curvature is far too large, and a proposal built on it would miss most of the mode's mass.
    """
    scales, active = maxima.scales.copy(), np.flatnonzero(maxima.converged)
    for _ in range(6):
        if not active.size:
            break
        now = replace(maxima[active], scales=scales[active])
        curvature = derivatives(density, now, 1.5)[1]
        curvature[~(np.abs(curvature) < 1e100).all((1, 2))] = np.eye(density.dimension)
        eigenvalues, axes = np.linalg.eigh(curvature)
        # A large or negative eigenvalue comes from a curved ridge, about which the others say nothing.
        wide = (eigenvalues[:, 0] < 0.5) & (eigenvalues[:, 0] > -0.25) & (eigenvalues[:, -1] < 4)
        scales[active[wide]] = (now.scales @ axes / np.sqrt(np.clip(eigenvalues, 0.1, 1))[:, None])[wide]
        active = active[wide]
    return scales
