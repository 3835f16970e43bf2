"""``mle``: maximum likelihood, with standard errors from the observed information."""

import functools
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import unflatten
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.batching.batch import Batch, Group
from ts_ppl.inference.density import LogDensity
from ts_ppl.inference.search.evolution import MOST_EVOLVED, evolve
from ts_ppl.inference.search.modes import ModeSearch
from ts_ppl.inference.search.newton import Newton, Searches
from ts_ppl.inference.search.outwards import Surroundings
from ts_ppl.inference.search.starts import compile_search
from ts_ppl.inference.solver import Solver, require_dimension
from ts_ppl.inference.standard_errors import Maximum, examine, wald_limits
from ts_ppl.model.problem import Problem
from ts_ppl.model.roles import random_effects
from ts_ppl.results.estimate import Estimate, Intervals
from ts_ppl.results.sample import target_shapes

_MOST_PARAMETERS = 500
_MOST_STARTS = 8
_LOOKS, _REMOTE = 5, 12
_PILOT = 32  # data sets


def mle(problem: Problem | Batch, *, seed: Seed = 0) -> Estimate:
    """The maximum-likelihood estimate, from several starts, with standard errors and Wald intervals.

    The priors give the starts and the region searched, and have no other effect. The status is
    ``"atypical"``, with a reason, if the maximum is on a boundary, is not unique, or was not reached.
    """
    solver = Solver("MLE", functools.partial(_solve, rng=generator(seed)), doubtful="atypical")
    problem, labels, maxima, invalid = solver.run(problem)
    shapes, count = target_shapes(problem), 1 if labels is None else len(labels)
    entries = sum(problem.sites[name].size for name in shapes)

    def by_site(by_row: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
        flat = np.full((count, entries), np.nan)
        for row, values in by_row.items():
            flat[row] = values
        return unflatten(flat[0] if labels is None else flat, shapes)

    @functools.lru_cache(maxsize=2)
    def limits(prob: float) -> Intervals:
        ends = wald_limits(maxima, NormalDist().inv_cdf((1 + prob) / 2))
        low, high = (by_site({row: both[i] for row, both in ends.items()}) for i in (0, 1))
        return {name: (low[name], high[name]) for name in shapes}

    doubts = {row: maximum.reason for row, maximum in maxima.items() if maximum.reason}
    status = ["invalid" if row in invalid else "atypical" if row in doubts else "ok" for row in range(count)]
    return Estimate(
        point=by_site({row: maximum.values for row, maximum in maxima.items()}),
        sd=by_site({row: maximum.sd for row, maximum in maxima.items()}),
        status=status[0] if labels is None else np.array(status),
        method="MLE",
        limits=limits,
        labels=labels,
        reasons=invalid | doubts,
    )


def _solve(group: Group, members: np.ndarray, rng: np.random.Generator) -> list[Maximum | None]:
    _refuse_random_effects(group.problem)
    require_dimension(group.problem, _MOST_PARAMETERS, "ts.mle")
    posterior, likelihood = LogDensity(group), LogDensity(group, with_prior=False, periodic=True)
    compile_search(posterior)
    likelihood.compile()
    # From the posterior's modes: in unconstrained space the likelihood alone has plateaus near every bound.
    all_modes = ModeSearch(posterior, negligible=np.inf).run(members, rng)
    starts = Searches.join([modes.centres[:_MOST_STARTS] for modes in all_modes])
    if not len(starts):
        return [None] * len(members)
    starts = starts.in_turns(likelihood.in_turns)
    starts.log_densities = likelihood.at(starts.members, starts.points)
    ends = _maximise(likelihood, starts, rng)
    spread = np.stack([modes.starts.scales[0].diagonal() for modes in all_modes if modes.possible])
    spread[:, likelihood.in_turns] = 0.1
    if likelihood.dimension <= MOST_EVOLVED:
        starts, ends = _with_hidden_maxima(likelihood, starts, ends, spread, rng)
    best = _highest(ends)
    # Each data set's angles are taken in one turn, with its highest maximum inside the support.
    turns = ends.points[:, likelihood.in_turns]
    centres = turns[best][np.searchsorted(ends.members[best], ends.members)] % 1
    ends.points[:, likelihood.in_turns] -= np.round(turns - centres)
    maxima = {maximum.member: maximum for maximum in examine(likelihood, ends[best], starts[best], ends)}
    return [maxima.get(member) for member in members.tolist()]


def _highest(ends: Searches) -> np.ndarray:
    """The index of each data set's highest search, in the order of the members."""
    order = np.lexsort((-ends.log_densities, ends.members))
    return order[np.diff(ends.members[order], prepend=-1) > 0]


def _with_hidden_maxima(
    likelihood: LogDensity, starts: Searches, ends: Searches, spread: np.ndarray, rng: np.random.Generator
) -> tuple[Searches, Searches]:
    """The searches, joined by those that reach higher maxima. A prior hides those that conflict with it.

    Remote starts are costly, so in a batch they go to a random few, and then to all if any data set gains.
    """
    pilot, spared = map(np.sort, np.split(rng.permutation(len(spread)), [_PILOT]))
    best, waiting = _highest(ends), [(pilot, _REMOTE)] + [(spared, 0)] * bool(spared.size)
    for _ in range(_LOOKS):
        rows, remote = waiting.pop(0)
        maxima = replace(ends[best[rows]], scales=starts.scales[best[rows]])
        others = Surroundings(likelihood, maxima, spread[rows]).other_maxima(rng, remote)
        higher = others[others.log_densities > maxima.log_densities.repeat(len(others) // len(rows)) + 1e-4]
        if len(higher):
            reached = _maximise(likelihood, higher, rng)
            starts, ends = Searches.join([starts, higher]), Searches.join([ends, reached])
            best = _highest(ends)
            # Creeping further up a plateau finds no new maximum.
            gains = ends.log_densities[best[rows]] > maxima.log_densities + 0.01
            if gains.any():
                waiting, spared = [(np.union1d(rows[gains], spared), _REMOTE)], spared[:0]
        if not waiting:
            break
    return starts, ends


def _refuse_random_effects(problem: Problem) -> None:
    for site in random_effects(problem.program, problem.targets):
        if not site.discrete:  # the density sums those out
            raise ModelError(
                f"Site {site.name!r} is a random effect, which the likelihood would have to integrate out. "
                "Marginalise it in the model, or use ts.posterior."
            )


def _maximise(likelihood: LogDensity, starts: Searches, rng: np.random.Generator) -> Searches:
    """The maxima to full precision, from starts that are already near them."""
    ends = Newton(tolerance=1e-4).maximise(likelihood, starts)
    smooth = np.flatnonzero(ends.converged)
    ends[smooth] = Newton(step=0.01, tolerance=1e-7).maximise(likelihood, ends[smooth])
    stalled = np.flatnonzero(~ends.converged)
    evolved = evolve(likelihood, replace(ends[stalled], scales=starts.scales[stalled]), rng, tolerance=1e-8)
    evolved.converged[:] = False
    higher = evolved.log_densities > ends.log_densities[stalled]
    ends[stalled[higher]] = evolved[higher]
    return ends
