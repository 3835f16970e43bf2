"""What the likelihood looks like around its maximum: standard errors, and why they may not hold."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl._core.labels import entry_names, flatten
from ts_ppl.inference.density import LogDensity
from ts_ppl.inference.search.newton import Newton, Searches, derivatives
from ts_ppl.model.problem import Problem
from ts_ppl.results.sample import target_shapes

_PROBE = 0.01  # of a standard error, for the Jacobian of the targets


@dataclass(frozen=True, eq=False)
class Maximum:
    """One data set's maximum. ``sd`` is inf where the likelihood is flat, and NaN on a boundary."""

    likelihood: LogDensity
    member: int
    point: np.ndarray  # (dimension,), unconstrained
    scale: np.ndarray  # (dimension, dimension), a root of the inverse information
    values: np.ndarray  # (entries,)
    jacobian: np.ndarray  # (dimension, entries), of the values along the scale's columns
    sd: np.ndarray
    reason: str = ""


class _Irregularity(NamedTuple):
    """How one maximum fails to be smooth, strict and unique."""

    flat: np.ndarray  # (dimension,) the columns of the scale along which the likelihood is flat
    at_edge: bool  # do the data leave the support beside it?
    rising: bool  # does the likelihood still rise?
    ambiguous: np.ndarray  # (entries,) those that have another value at an equally high maximum
    limiting: np.ndarray  # (entries,) those that run off to an end of their range


@np.errstate(all="ignore")
def examine(likelihood: LogDensity, best: Searches, starts: Searches, every: Searches) -> list[Maximum]:
    """A Maximum for each of ``best``. ``every`` holds all the maxima that were reached.

    ``starts`` are where the searches began. Their scales are the posterior's, and serve where the likelihood
    has none.
    """
    (count, dimension), yardsticks = best.points.shape, starts.scales
    flat, at_edge, rising = np.zeros((count, dimension), bool), np.zeros(count, bool), np.zeros(count, bool)
    # A curved ridge, or the plateau beside a bound, can pass for a strict maximum. It then curves differently
    # over a shorter step, or looks far wider than the posterior.
    eigenvalues = _curvature(likelihood, best, 0.003)[0]
    smooth = best.converged & ((eigenvalues > 0.8) & (eigenvalues < 1.25)).all(1)
    wide = np.abs(np.linalg.solve(yardsticks, best.scales)).max((1, 2)) > 2
    if (doubtful := np.flatnonzero(wide | ~smooth)).size:
        at = replace(best[doubtful], scales=yardsticks[doubtful], converged=smooth[doubtful])
        flat[doubtful], at_edge[doubtful], rising[doubtful] = _probe(likelihood, at, best.scales[doubtful])
        smooth &= ~flat.any(1)
        best.scales[doubtful] = np.where(smooth[doubtful, None, None], best.scales[doubtful], at.scales)

    offsets = _PROBE * np.concatenate([np.zeros((count, 1, dimension)), best.scales.mT, -best.scales.mT], 1)
    around = likelihood.with_values(best.members, best.points[:, None] + offsets)[1]
    values, jacobians = (
        around[:, 0],
        (around[:, 1 : dimension + 1] - around[:, dimension + 1 :]) / (2 * _PROBE),
    )
    sd = np.sqrt((jacobians**2).sum(1))
    ambiguous = _ambiguous(likelihood, best, every, values, sd)

    maxima = [
        Maximum(likelihood, *fields)
        for fields in zip(best.members, best.points, best.scales, values, jacobians, sd, strict=True)
    ]
    for i in np.flatnonzero(at_edge | rising | flat.any(1) | ambiguous.any(1)).tolist():
        limiting = _limiting(maxima[i], starts.points[i]) if flat[i].any() else np.zeros_like(ambiguous[i])
        maxima[i] = _explained(
            maxima[i], _Irregularity(flat[i], at_edge[i], rising[i], ambiguous[i], limiting)
        )
    return maxima


def _curvature(likelihood: LogDensity, at: Searches, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of the curvature over ``step``, least first, and the scales turned to its axes."""
    curvature = derivatives(likelihood, at, step)[1]
    curvature[~(np.abs(curvature) < 1e200).all((1, 2))] = 4 * np.eye(likelihood.dimension)
    eigenvalues, axes = np.linalg.eigh(curvature)
    return eigenvalues, at.scales @ axes


def _fall(likelihood: LogDensity, at: Searches, step: float) -> np.ndarray:
    """How far the log-likelihood falls to either side along each column of the scales: (P, 2, dimension)."""
    around = at.points[:, None] + step * np.concatenate([at.scales.mT, -at.scales.mT], 1)
    return (at.log_densities[:, None] - likelihood(at.members, around)).reshape(len(at), 2, -1)


def _profile_fall(likelihood: LogDensity, at: Searches) -> np.ndarray:
    """The least change in the profile log-likelihood, one step to either side along the first column."""
    probes = at[np.repeat(np.arange(len(at)), 2)]
    probes.points += probes.scales[..., 0] * np.tile([[1], [-1]], (len(at), 1))
    probes.log_densities = likelihood.at(probes.members, probes.points)
    probes.scales[..., 0] = 0
    profile = Newton(step=0.01, iterations=10).maximise(likelihood, probes).log_densities
    return np.abs(at.log_densities[:, None] - profile.reshape(-1, 2)).min(1)


def _probe(likelihood: LogDensity, at: Searches, claimed: np.ndarray) -> tuple[np.ndarray, ...]:
    """``flat``, ``at_edge`` and ``rising`` for maxima that may be irregular. It refits the scales of ``at``.

    ``claimed`` holds the scales that the searches ended with, which count where ``at.converged``.
    """
    at_edge = np.isinf(_fall(likelihood, at, 1e-3)).any((1, 2))
    eigenvalues, at.scales = _curvature(likelihood, at, 0.003)
    # Under a tight prior the likelihood falls little over a step, but it falls as its curvature says.
    expected = np.full(len(at), np.inf)
    steps = np.linalg.solve(claimed[at.converged], at.scales[at.converged, :, :1])
    expected[at.converged] = (steps**2).sum((1, 2)) / 2
    ridge = _profile_fall(likelihood, at) < np.minimum(1e-4, expected / 4)
    flat = ridge[:, None] & (eigenvalues <= np.maximum(eigenvalues[:, :1], 0.02))
    at.scales /= np.sqrt(np.where(ridge[:, None] & ~flat, eigenvalues, 1.0))[:, None]
    # A kink has no curvature at a point, so measure it over a whole standard error.
    if (kinked := ~ridge & ~at_edge).any():
        for _ in range(5):
            eigenvalues, scales = _curvature(likelihood, at[kinked], 1.0)
            at.scales[kinked] = scales / np.sqrt(np.clip(eigenvalues, 1e-2, 1e4))[:, None]
    falls = _fall(likelihood, at, 1.0)
    peaked = at.resolved & (falls > 0).all((1, 2)) & (falls.min(1) < 5).all(1)
    return flat, at_edge, (_fall(likelihood, at, 0.1) < -1e-3).any((1, 2)) | (kinked & ~peaked)


def _ambiguous(
    likelihood: LogDensity, best: Searches, every: Searches, values: np.ndarray, sd: np.ndarray
) -> np.ndarray:
    """The entries (P, entries) that have another value at an equally high maximum."""
    ambiguous = np.zeros(values.shape, bool)
    if len(every) > len(best):
        rows = np.searchsorted(best.members, every.members)
        elsewhere = likelihood.with_values(every.members, every.points[:, None])[1][:, 0]
        tied = every.log_densities > best.log_densities[rows] - 1e-4
        np.logical_or.at(ambiguous, rows, tied[:, None] & (np.abs(elsewhere - values[rows]) > sd[rows]))
    return ambiguous


def _limiting(maximum: Maximum, start: np.ndarray) -> np.ndarray:
    """The entries that follow a coordinate along which the likelihood falls on one side only."""
    travelled = maximum.point - start
    onwards = np.diag(np.where(travelled < 0, -1.0, 1.0))
    back = np.abs(travelled) + 3
    points = maximum.point + np.concatenate([0 * onwards[:1], 3 * onwards, -back * onwards])
    log_likelihoods, values = (
        a[0] for a in maximum.likelihood.with_values(np.array([maximum.member]), points[None])
    )
    ahead, behind = (log_likelihoods[0] - log_likelihoods[1:]).reshape(2, -1)
    level = (np.abs(ahead) < 1e-4) & (behind > 1e-4)
    return (np.abs(values[1 : 1 + len(start)][level] / values[0]) > 2).any(0)


def _explained(maximum: Maximum, irregularity: _Irregularity) -> Maximum:
    """The maximum with the reason why it is atypical, and without the standard errors that do not exist."""
    problem, values, sd = maximum.likelihood.problem, maximum.values, maximum.sd.copy()
    if irregularity.at_edge:
        sd[:] = np.nan
        reason = (
            "The maximum is on the boundary where the data leave the support, so standard errors do not "
            "apply. Use ts.posterior for intervals."
        )
    elif irregularity.rising:
        sd[:] = np.nan
        reason = "The search did not converge: the likelihood may have no maximum. Use ts.posterior."
    elif not irregularity.flat.any():
        names = _named(problem, irregularity.ambiguous)
        reason = f"The likelihood has several equal maxima, which differ in {names}. Use ts.posterior."
    else:
        unidentified = (maximum.jacobian[irregularity.flat] ** 2).sum(0) > 1e-4 * sd**2
        low, high = _bounds(problem)
        span = np.where(np.isfinite(high - low), high - low, 1.0)
        at_bound = (np.minimum(values - low, high - values) < 1e-5 * span) & (unidentified | (sd == 0))
        sd[unidentified], sd[at_bound] = np.inf, np.nan
        if (infinite := irregularity.limiting & unidentified & ~at_bound).any():
            sd[infinite] = np.nan
            reason = (
                f"The maximum is on the boundary for {_named(problem, at_bound | infinite)}: the likelihood "
                "rises to a limit, so the estimate is infinite or at a bound, and has no standard error. Use "
                "the limiting model, or ts.posterior."
            )
        elif at_bound.any():
            reason = (
                f"The maximum is on the boundary of the prior's support for {_named(problem, at_bound)}, so "
                "no standard error applies there. Widen the prior if it is too narrow, or use ts.posterior."
            )
        else:
            names = _named(problem, unidentified)
            reason = (
                f"The information matrix is singular: the likelihood is flat in {names}, so the estimate is "
                "not identified or is infinite. Fix or remove a parameter, integrate out any random effects, "
                "or use ts.posterior."
            )
    return replace(maximum, sd=sd, reason=reason)


def _named(problem: Problem, entries: np.ndarray) -> str:
    names = [repr(name) for name in np.array(entry_names(target_shapes(problem)))[entries].tolist()]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "") or "a nuisance site"


def _bounds(problem: Problem) -> list[np.ndarray]:
    """The lower and the upper bound of each entry of the targets."""
    shapes = target_shapes(problem)
    domains = {name: problem.domain(name) for name in shapes}
    domains |= {name: Domain() for name, domain in domains.items() if domain.circular}
    return [
        flatten({name: np.broadcast_to(getattr(domains[name], end), shapes[name]) for name in shapes}, shapes)
        for end in ("low", "high")
    ]


def wald_limits(maxima: dict[int, Maximum], z: float) -> dict[int, np.ndarray]:
    """Limits (2, entries) by position: symmetric in unconstrained space, so inside the support."""
    groups: dict[LogDensity, list[int]] = {}
    for row, maximum in maxima.items():
        groups.setdefault(maximum.likelihood, []).append(row)
    limits: dict[int, np.ndarray] = {}
    for likelihood, rows in groups.items():
        limits |= zip(rows, _group_limits(likelihood, [maxima[row] for row in rows], z), strict=True)
    return limits


@np.errstate(all="ignore")
def _group_limits(likelihood: LogDensity, maxima: list[Maximum], z: float) -> np.ndarray:
    members, points, scales, values, jacobians, sd = (
        np.array([getattr(maximum, name) for maximum in maxima])
        for name in ("member", "point", "scale", "values", "jacobian", "sd")
    )
    # For each entry, the step of z standard errors that changes it most.
    steps = z * (scales @ jacobians).mT / np.where(sd > 0, sd, np.inf)[..., None]
    ends = np.empty((len(maxima), 2, sd.shape[1]))
    for start in range(0, sd.shape[1], 16):
        part = slice(start, start + 16)
        around = points[:, None] + np.concatenate([-steps[:, part], steps[:, part]], 1)
        moved = likelihood.with_values(members, around, entries=part.stop)[1][..., part]
        ends[..., part] = moved.reshape(len(maxima), 2, -1, moved.shape[-1]).diagonal(0, 2, 3)
    # A derived quantity that turns back within the interval gets the plain, symmetric one.
    usable = (np.isfinite(sd) & (ends[:, 0] <= values) & (values <= ends[:, 1]))[:, None]
    plain = np.clip(values[:, None] + np.array([[-z], [z]]) * sd[:, None], *_bounds(likelihood.problem))
    return np.where(usable, ends, plain)
