"""Importance sampling: from given draws, or from a proposal that adapts until its weights hold."""

from dataclasses import replace

import numpy as np

from ts_ppl.inference.modes import INCOMPLETE, Modes
from ts_ppl.inference.proposal import Mixture, normalised, standard_draws
from ts_ppl.inference.sample import Sample
from ts_ppl.inference.smoothing import smoothed
from ts_ppl.inference.target import Target

METHOD = "weighted"
_WORST_K = 0.7
_LEAST_ESS = 100
# Pareto k ignores the scale of the tail, so it can be large where no weight is over a few times the usual.
_EVEN = 5


@np.errstate(invalid="ignore")
def weigh(
    target: Target,
    members: np.ndarray,
    points: np.ndarray,
    values: np.ndarray,
    log_weights: np.ndarray,
    *,
    given: bool,
) -> list[Sample | None]:
    """Each member's sample with its diagnostics; None if no draw is possible.

    The weights of ``given`` draws are left as they are, not smoothed.
    """
    raw = normalised(log_weights.T).T
    weights, pareto_k = smoothed(raw)
    for i in np.flatnonzero(np.isinf(log_weights.min(1)) & np.isfinite(raw[:, 0])).tolist():
        possible = np.isfinite(log_weights[i])  # the tail is a share of these draws alone
        weights[i] = 0.0
        (weights[i, possible],), (pareto_k[i],) = smoothed(raw[None, i, possible])
    weights = raw if given else weights
    # Smoothing can hide the one large weight that shows a missed region, so the raw weights are judged too.
    sizes = 1 / np.maximum(np.vecdot(raw, raw), np.vecdot(weights, weights))
    samples: list[Sample | None] = []
    for i, (ess, k, largest) in enumerate(np.column_stack([sizes, pareto_k, raw.max(1)]).tolist()):
        reason = ""
        if ess < _LEAST_ESS:
            reason = (
                f"The weights have collapsed: {raw.shape[1]:,} draws are worth {ess:.1f} independent ones."
            )
        elif k > _WORST_K and largest * ess > _EVEN:
            reason = f"A few draws carry too much of the weight (Pareto k is {k:.2f}, above {_WORST_K})."
        if reason:
            reason += (
                " Pass more draws, or leave out draws= so that they adapt." if given else " Try ts.nuts."
            )
        arrays = points[i] if given else points[i].copy(), values[i].copy(), weights[i].copy()
        sample = Sample(
            target, members[i], METHOD, *arrays, ess, {"pareto_k": k, "largest_weight": largest}, reason
        )
        samples.append(sample if ess > 0 else None)
    return samples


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
        share = max(2**18 // (count * target.dimension), 1)
        for part in (pending[start : start + share] for start in range(0, len(pending), share)):
            with np.errstate(all="ignore"):
                points, log_proposal = map(
                    np.stack, zip(*(proposals[i].draw(*standard) for i in part), strict=True)
                )
                heights, values = target.with_values(members[part], points)
                log_weights = np.where(np.isfinite(log_proposal), heights - log_proposal, -np.inf)
            samples = weigh(target, members[part], points, values, log_weights, given=False)
            for row, (i, sample) in enumerate(zip(part, samples, strict=True)):
                proposal, old = proposals.pop(i), best[i]
                if sample is None:
                    continue
                best[i] = sample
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
