"""What the likelihood looks like around its maximum: standard errors, and why they may not hold."""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.labels import entry_names, flatten
from ts_ppl.inference.climb import Climbers, derivatives, newton
from ts_ppl.inference.target import Target, target_shapes

_PROBE = 0.01  # of a standard error, for the slopes of the reported values


@dataclass(frozen=True, eq=False)
class Peak:
    """One data set's maximum. ``sd`` is inf where the likelihood is flat, and NaN on a boundary."""

    target: Target
    member: int
    point: np.ndarray  # (dimension,), unconstrained
    frame: np.ndarray  # (dimension, dimension), a root of the inverse information
    values: np.ndarray  # (entries,)
    slopes: np.ndarray  # (dimension, entries), of the values along the frame's columns
    sd: np.ndarray
    reason: str


@np.errstate(all="ignore")
def wald_limits(peaks: list[Peak], z: float) -> np.ndarray:
    """Limits (P, 2, entries) for one target: symmetric in unconstrained space, so inside the support."""
    target, parts = peaks[0].target, ("member", "point", "frame", "values", "slopes", "sd")
    members, points, frames, values, slopes, sd = (np.array([getattr(p, n) for p in peaks]) for n in parts)
    # For each entry, the step of z standard errors that changes it most.
    steps = z * (frames @ slopes).mT / np.where(sd > 0, sd, np.inf)[..., None]
    ends = np.empty((len(peaks), 2, sd.shape[1]))
    for start in range(0, sd.shape[1], 16):
        part = slice(start, start + 16)
        around = points[:, None] + np.concatenate([-steps[:, part], steps[:, part]], 1)
        found = target.with_values(members, around, slice(2 + part.stop))[1][..., part]
        ends[..., part] = found.reshape(len(peaks), 2, -1, found.shape[-1]).diagonal(0, 2, 3)
    # A derived quantity that turns back within the interval gets the plain, symmetric one.
    usable = (np.isfinite(sd) & (ends[:, 0] <= values) & (values <= ends[:, 1]))[:, None]
    plain = np.clip(values[:, None] + np.array([[-z], [z]]) * sd[:, None], *_bounds(target))
    return np.where(usable, ends, plain)


def _bounds(target: Target) -> list[np.ndarray]:
    shapes = target_shapes(target.problem)
    domains = {name: target.problem.domain(name) for name in shapes}
    return [
        flatten({name: np.broadcast_to(getattr(domains[name], end), shapes[name]) for name in shapes}, shapes)
        for end in ("low", "high")
    ]


def _fall(target: Target, at: Climbers, step: float) -> np.ndarray:
    """How far the log-likelihood falls to either side along each column of the frames: (P, 2, dimension)."""
    offsets = step * np.concatenate([at.frames.mT, -at.frames.mT], 1)
    return (at.heights[:, None] - target(at.members, at.points[:, None] + offsets)).reshape(len(at), 2, -1)


def _curvature(target: Target, at: Climbers, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of the curvature over ``step``, least first, and the frames turned to its axes."""
    curvature = derivatives(target, at, step)[1]
    curvature[~(np.abs(curvature) < 1e200).all((1, 2))] = 4 * np.eye(target.dimension)
    bends, axes = np.linalg.eigh(curvature)
    return bends, at.frames @ axes


def _profile_fall(target: Target, at: Climbers) -> np.ndarray:
    """The least change in height one step to either side along the first column, maximised over the rest."""
    probes = at[np.repeat(np.arange(len(at)), 2)]
    tops = probes.heights
    probes.points += probes.frames[..., 0] * np.tile([[1], [-1]], (len(at), 1))
    probes.heights = target(probes.members, probes.points[:, None])[:, 0]
    probes.frames[..., 0] = 0
    return np.abs(tops - newton(target, probes, step=0.01, iterations=10).heights).reshape(-1, 2).min(1)


def _irregular(target: Target, at: Climbers, claimed: np.ndarray) -> tuple[np.ndarray, ...]:
    """For maxima that may not be smooth and strict: their frames, flat columns, cliffs, and failures.

    ``claimed`` holds the frames that the climbs ended with, which count where ``at.converged``.
    """
    cliff = np.isinf(_fall(target, at, 1e-3)).any((1, 2))
    bends, at.frames = _curvature(target, at, 0.003)
    # Under a tight prior the likelihood falls little over a step, but it falls as its own curvature says.
    expected = np.full(len(at), np.inf)
    steps = np.linalg.solve(claimed[at.converged], at.frames[at.converged, :, :1])
    expected[at.converged] = (steps**2).sum((1, 2)) / 2
    ridge = _profile_fall(target, at) < np.minimum(1e-4, expected / 4)
    flat = ridge[:, None] & (bends <= np.maximum(bends[:, :1], 0.02))
    at.frames /= np.sqrt(np.where(ridge[:, None] & ~flat, bends, 1.0))[:, None]
    # A kink has no curvature of its own, so measure it over a whole standard error.
    if (kinked := ~ridge & ~cliff).any():
        for _ in range(5):
            bends, frames = _curvature(target, at[kinked], 1.0)
            at.frames[kinked] = frames / np.sqrt(np.clip(bends, 1e-2, 1e4))[:, None]
    falls = _fall(target, at, 1.0)
    peaked = at.resolved & (falls > 0).all((1, 2)) & (falls.min(1) < 5).all(1)
    return at.frames, flat, cliff, (_fall(target, at, 0.1) < -1e-3).any((1, 2)) | (kinked & ~peaked)


@np.errstate(all="ignore")
def examine(target: Target, best: Climbers, scales: np.ndarray, others: Climbers) -> list[Peak]:
    """A Peak for each of ``best``. ``others`` holds all the maxima that were found.

    ``scales`` are the posterior's frames: the yardstick where the likelihood has none of its own.
    """
    count, dimension = best.points.shape
    flat, cliff, rising = np.zeros((count, dimension), bool), np.zeros(count, bool), np.zeros(count, bool)
    # A curved ridge, or the plateau beside a bound, can pass for a strict maximum. It then bends differently
    # over a shorter step, or looks far wider than the posterior.
    bends = _curvature(target, best, 0.003)[0]
    smooth = best.converged & ((bends > 0.8) & (bends < 1.25)).all(1)
    wide = np.abs(np.linalg.solve(scales, best.frames)).max((1, 2)) > 2
    if (doubtful := np.flatnonzero(wide | ~smooth)).size:
        own = best[doubtful]
        own.frames, own.converged = scales[doubtful], smooth[doubtful]
        frames, flat[doubtful], cliff[doubtful], rising[doubtful] = _irregular(
            target, own, best.frames[doubtful]
        )
        smooth &= ~flat.any(1)
        best.frames[doubtful] = np.where(smooth[doubtful, None, None], best.frames[doubtful], frames)

    offsets = _PROBE * np.concatenate([np.zeros((count, 1, dimension)), best.frames.mT, -best.frames.mT], 1)
    around = target.with_values(best.members, best.points[:, None] + offsets)[1]
    values, slopes = around[:, 0], (around[:, 1 : dimension + 1] - around[:, dimension + 1 :]) / (2 * _PROBE)
    sd = np.sqrt((slopes**2).sum(1))
    rivals = _rivals(target, best, others, values, sd)

    peaks = []
    for i in range(count):
        reason = ""
        if cliff[i] or rising[i] or flat[i].any() or rivals[i].any():
            reason = _diagnose(target, values[i], slopes[i], sd[i], flat[i], cliff[i], rising[i], rivals[i])
        own_arrays = best.points[i], best.frames[i], values[i], slopes[i], sd[i]
        peaks.append(Peak(target, best.members[i], *own_arrays, reason))
    return peaks


def _rivals(
    target: Target, best: Climbers, others: Climbers, values: np.ndarray, sd: np.ndarray
) -> np.ndarray:
    """The entries (P, entries) that have another value at a maximum of the same height."""
    rivals = np.zeros(values.shape, bool)
    if len(others) > len(best):
        owner = np.searchsorted(best.members, others.members)
        elsewhere = target.with_values(others.members, others.points[:, None])[1][:, 0]
        tied = others.heights > best.heights[owner] - 1e-4
        np.logical_or.at(rivals, owner, tied[:, None] & (np.abs(elsewhere - values[owner]) > sd[owner]))
    return rivals


def _diagnose(
    target: Target,
    values: np.ndarray,
    slopes: np.ndarray,
    sd: np.ndarray,
    flat: np.ndarray,
    cliff: np.bool_,
    rising: np.bool_,
    rivals: np.ndarray,
) -> str:
    """Why the fit is atypical. It also marks in ``sd`` the standard errors that do not exist."""

    def named(which: np.ndarray) -> str:
        names = [repr(name) for name in np.array(entry_names(target_shapes(target.problem)))[which].tolist()]
        return (
            ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "") or "a nuisance site"
        )

    if cliff:
        sd[:] = np.nan
        return (
            "The maximum is on the boundary where the data leave the support, so standard errors do not "
            "apply. Use ts.posterior for intervals."
        )
    if rising:
        sd[:] = np.nan
        return "The search did not converge: the likelihood may have no maximum. Use ts.posterior."
    if not flat.any():
        return f"The likelihood has several equal maxima, which differ in {named(rivals)}. Use ts.posterior."
    loose = (slopes[flat] ** 2).sum(0) > 1e-4 * sd**2
    low, high = _bounds(target)
    span = np.where(np.isfinite(high - low), high - low, 1.0)
    pressed = (np.minimum(values - low, high - values) < 1e-5 * span) & (loose | (sd == 0))
    sd[loose], sd[pressed] = np.inf, np.nan
    if pressed.any():
        return (
            f"The maximum is on the boundary of the prior's support for {named(pressed)}, so no standard "
            "error applies there. Widen the prior if it is too narrow, or use ts.posterior."
        )
    return (
        f"The information matrix is singular: the likelihood is flat in {named(loose)}, so the estimate is "
        "not identified or is infinite. Fix or remove a parameter, integrate out any random effects, "
        "or use ts.posterior."
    )
