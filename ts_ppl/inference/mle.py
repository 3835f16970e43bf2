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
from ts_ppl.inference.search.starts import along_axes, compile_search, peaks
from ts_ppl.inference.solver import Solver, require_dimension
from ts_ppl.inference.standard_errors import Maximum, examine, wald_limits
from ts_ppl.model.problem import Problem
from ts_ppl.model.roles import random_effects
from ts_ppl.results.estimate import Estimate, Intervals
from ts_ppl.results.sample import target_shapes

_MOST_PARAMETERS = 500
_MOST_STARTS = 8
_LOOKS = 4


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
    # A prior hides the maxima that conflict with it, so the likelihood is searched too, while that gains.
    best, pending = _highest(ends), np.arange(len(spread))
    for _ in range(_LOOKS if likelihood.dimension <= MOST_EVOLVED else 0):
        at_best = replace(ends[best[pending]], scales=starts.scales[best[pending]])
        if not len(further := _higher_starts(likelihood, at_best, spread[pending])):
            break
        starts, ends = (
            Searches.join([starts, further]),
            Searches.join([ends, _maximise(likelihood, further, rng)]),
        )
        previous, best = best, _highest(ends)
        if not (pending := np.flatnonzero(best != previous)).size:
            break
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


def _higher_starts(likelihood: LogDensity, maxima: Searches, spread: np.ndarray) -> Searches:
    """Points that are higher than these maxima, from short searches beyond the valleys around them."""
    count, dimension = maxima.points.shape
    points = along_axes(maxima, spread, steps=48)
    along = likelihood(maxima.members, points.reshape(count, -1, dimension)).reshape(points.shape[:3])
    points, log_densities = peaks(points, along, _MOST_STARTS)
    origins = maxima[np.arange(count).repeat(_MOST_STARTS)]
    starts = replace(origins, points=points.reshape(-1, dimension), log_densities=log_densities.ravel())
    ends = replace(Newton(iterations=20).maximise(likelihood, starts), scales=origins.scales)
    return ends[ends.log_densities > origins.log_densities + 1e-4]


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
