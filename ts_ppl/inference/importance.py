"""Importance sampling: from given draws, or from a proposal that adapts until its weights hold."""

from dataclasses import replace

import numpy as np

from ts_ppl.inference.modes import INCOMPLETE, Modes
from ts_ppl.inference.proposal import Mixture, normalised, standard_draws
from ts_ppl.inference.sample import Sample
from ts_ppl.inference.target import Target

METHOD = "weighted"
_WORST_K = 0.7
_LEAST_ESS = 100
# Pareto k ignores the scale of the tail, so it can be large where no weight is over a few times the usual.
_EVEN = 5


def weigh(
    target: Target,
    member: int,
    points: np.ndarray,
    values: np.ndarray,
    log_weights: np.ndarray,
    *,
    given: bool,
) -> Sample:
    """The sample with its diagnostics. The weights of ``given`` draws are left as they are, not smoothed."""
    from arviz_stats.base import array_stats

    weights, pareto_k = normalised(log_weights), np.nan
    # Smoothing can hide the one large weight that shows a missed region, so the raw weights are judged too.
    ess, largest, possible = 1 / (weights**2).sum(), weights.max(), np.isfinite(log_weights)
    if possible.sum() >= 25 and (log_weights >= log_weights.max() - 1e-9).sum() < 5:  # else no tail to fit
        with np.errstate(all="ignore"):
            smoothed, pareto_k = array_stats.psislw(-log_weights[possible])  # it negates its input
        if not given and np.isfinite(smoothed.max()):
            weights[possible] = normalised(smoothed)
    ess, reason = min(ess, 1 / (weights**2).sum()), ""
    if ess < _LEAST_ESS:
        reason = f"The weights have collapsed: {len(weights):,} draws are worth {ess:.1f} independent ones."
    elif pareto_k > _WORST_K and largest * ess > _EVEN:
        reason = f"A few draws carry too much of the weight (Pareto k is {pareto_k:.2f}, above {_WORST_K})."
    if reason:
        reason += " Pass more draws, or leave out draws= so that they adapt." if given else " Try ts.nuts."
    diagnostics = {"pareto_k": float(pareto_k), "largest_weight": float(largest)}
    return Sample(target, member, METHOD, points, values, weights, ess, diagnostics, reason)


def _quality(sample: Sample) -> tuple[bool, float]:
    return not sample.reason, sample.ess


def adapt(
    target: Target,
    members: np.ndarray,
    modes: list[Modes],
    num_draws: int | None,
    rng: np.random.Generator,
    patience: int,
    thrifty: bool,
) -> list[Sample | None]:
    """A sample for each member, from proposals that start at its modes; None if every draw is impossible.

    Each round's draws are fresh and are weighted on their own. A member stops when its weights are good, or
    when ``patience`` rounds have brought no progress. A ``thrifty`` run starts with half as many draws.
    """
    proposals = {i: Mixture.around(found) for i, found in enumerate(modes) if found.possible}
    best: list[Sample | None] = [None] * len(members)
    idle = np.zeros(len(members), int)
    for number in range(4 * patience):
        if not proposals:
            break
        count = num_draws or (2048 if thrifty and target.dimension <= 4 else 4096) * 2 ** min(number // 2, 2)
        standard, pending = standard_draws(count, target.dimension, rng), list(proposals)
        share = max(2**21 // (count * target.dimension), 1)
        for part in (pending[start : start + share] for start in range(0, len(pending), share)):
            with np.errstate(all="ignore"):
                points, log_proposal = map(
                    np.stack, zip(*(proposals[i].draw(standard) for i in part), strict=True)
                )
                heights, values = target.with_values(members[part], points)
                log_weights = np.where(np.isfinite(log_proposal), heights - log_proposal, -np.inf)
            for row, i in enumerate(part):
                proposal, old = proposals.pop(i), best[i]
                if not np.isfinite(log_weights[row]).any():
                    continue
                own = points[row].copy(), values[row].copy(), log_weights[row]
                sample = best[i] = weigh(target, members[i], *own, given=False)
                idle[i] = 0 if old is None or sample.ess > 1.2 * old.ess else idle[i] + 1
                if _is_good(sample, number):
                    continue
                if old is not None and _quality(old) > _quality(sample) and not _contradicts(sample, old):
                    best[i] = old
                if idle[i] < patience and np.abs(proposal.frames).max() < 1e100:
                    with np.errstate(all="ignore"):
                        proposals[i] = proposal.adapted(points[row], log_weights[row])
    return [sample and _judged(sample, found, num_draws) for sample, found in zip(best, modes, strict=True)]


def _is_good(sample: Sample, number: int) -> bool:
    """Stricter than reliable, since a round is cheap. Later rounds have more draws and settle for less."""
    count, found = len(sample.weights), sample.diagnostics
    enough = sample.ess > (0.5 if number < 2 else 0.2) * count
    tame = not found["pareto_k"] > 0.6 or (number >= 3 and found["largest_weight"] * sample.ess < _EVEN)
    return enough and tame and found["largest_weight"] < max(0.01, 10 / count)


def _contradicts(new: Sample, old: Sample) -> bool:
    """Has the new round found mass that the old one missed?"""
    with np.errstate(all="ignore"):
        gap = np.abs(new.moments[0] - old.moments[0]) / old.moments[1]
    return bool((gap > 4 * np.sqrt(1 / new.ess + 1 / old.ess)).any())


def _judged(sample: Sample, modes: Modes, num_draws: int | None) -> Sample:
    reason = sample.reason
    if not modes.complete:
        reason = INCOMPLETE
    elif not len(modes.peaks):
        reason = (
            "The density has no mode, as in the funnel of a hierarchy, whose neck weighted draws miss. "
            "Use a non-centred form, and check that the posterior is proper."
        )
    elif not reason and not num_draws and sample.ess < 4 * _LEAST_ESS:
        reason = f"The proposal fits poorly: its draws are worth only {sample.ess:.0f}. Try ts.nuts."
    return replace(sample, reason=reason, diagnostics=sample.diagnostics | {"modes": modes.substantial})
