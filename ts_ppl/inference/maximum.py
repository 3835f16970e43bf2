"""Maximum likelihood, with standard errors from the observed information."""

import functools
import warnings
from statistics import NormalDist

import numpy as np
import pandas as pd

from ts_ppl._core.errors import ModelError, ReliabilityWarning
from ts_ppl._core.labels import unflatten
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.batching.batch import Batch, Group, warn_invalid
from ts_ppl.bounds.effects import random_effects
from ts_ppl.inference.climb import Climbers, ascend
from ts_ppl.inference.driver import check_dimension, describe_doubts, solve_each
from ts_ppl.inference.information import Peak, examine, wald_limits
from ts_ppl.inference.modes import find_modes
from ts_ppl.inference.starts import prepare_search
from ts_ppl.inference.target import Target, target_shapes
from ts_ppl.model.problem import Problem
from ts_ppl.results.estimate import Estimate, Intervals

_MOST_PARAMETERS = 500
_MOST_STARTS = 8


def mle(problem: Problem | Batch, *, seed: Seed = 0) -> Estimate:
    """The maximum-likelihood estimate, from several starts, with standard errors and Wald intervals.

    The priors give the starts and the region searched, and have no other effect. The status is
    ``"atypical"``, with a reason, if the maximum is on a boundary, is not unique, or was not reached.
    """
    rng = generator(seed)
    solve = functools.partial(_solve, rng=rng)
    bound, labels, peaks, invalid = solve_each(problem, "MLE", solve, gradient=True)
    shapes, count = target_shapes(bound), 1 if labels is None else len(labels)
    entries = sum(bound.sites[name].size for name in shapes)

    def by_site(found: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
        flat = np.full((count, entries), np.nan)
        for row, values in found.items():
            flat[row] = values
        return unflatten(flat[0] if labels is None else flat, shapes)

    @functools.lru_cache(maxsize=2)
    def limits(prob: float) -> Intervals:
        ends = _wald(peaks, NormalDist().inv_cdf((1 + prob) / 2))
        low, high = (by_site({row: both[i] for row, both in ends.items()}) for i in (0, 1))
        return {name: (low[name], high[name]) for name in shapes}

    doubts = {row: peak.reason for row, peak in peaks.items() if peak.reason}
    _warn(labels, invalid, doubts)
    status = ["invalid" if row in invalid else "atypical" if row in doubts else "ok" for row in range(count)]
    return Estimate(
        point=by_site({row: peak.values for row, peak in peaks.items()}),
        sd=by_site({row: peak.sd for row, peak in peaks.items()}),
        status=status[0] if labels is None else np.array(status),
        method="MLE",
        limits=limits,
        labels=labels,
        reasons=invalid | doubts,
    )


def _warn(labels: pd.Index | None, invalid: dict[int, str], doubts: dict[int, str]) -> None:
    if labels is not None:
        warn_invalid(invalid, labels)
    if doubts:
        warnings.warn(describe_doubts(doubts, labels, "atypical"), ReliabilityWarning, stacklevel=3)


def _refuse_random_effects(problem: Problem) -> None:
    for site in random_effects(problem):
        if not site.discrete:  # the density sums those out
            raise ModelError(
                f"Site {site.name!r} is a random effect, which the likelihood would have to integrate out. "
                "Marginalise it in the model, or use ts.posterior."
            )


def _solve(group: Group, members: np.ndarray, rng: np.random.Generator) -> list[Peak | None]:
    _refuse_random_effects(group.problem)
    check_dimension(group.problem, _MOST_PARAMETERS, "ts.mle")
    prepare_search(Target(group))
    Target(group, prior=False).prepare()
    # From the posterior's modes: in unconstrained space the likelihood alone has plateaus near every bound.
    modes = find_modes(Target(group), members, rng, negligible=np.inf)
    target, starts = (
        Target(group, prior=False),
        Climbers.join([found.anchors[:_MOST_STARTS] for found in modes]),
    )
    if not len(starts):
        return [None] * len(members)
    starts.heights = target(starts.members, starts.points[:, None])[:, 0]
    ends = ascend(target, starts, rng)
    order = np.lexsort((-ends.heights, ends.members))
    best = order[np.diff(ends.members[order], prepend=-1) > 0]
    peaks = {peak.member: peak for peak in examine(target, ends[best], starts.frames[best], ends)}
    return [peaks.get(member) for member in members.tolist()]


def _wald(peaks: dict[int, Peak], z: float) -> dict[int, np.ndarray]:
    """Limits (2, entries) by position."""
    by_target: dict[Target, list[int]] = {}
    for row, peak in peaks.items():
        by_target.setdefault(peak.target, []).append(row)
    limits: dict[int, np.ndarray] = {}
    for rows in by_target.values():
        limits |= zip(rows, wald_limits([peaks[row] for row in rows], z), strict=True)
    return limits
