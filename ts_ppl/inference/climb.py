"""Maximises a target from many starts at once.

Each start carries a frame: a matrix whose columns are one local standard deviation long. Derivatives are
differences taken in that frame, so the search does not depend on the parameters' units, and for a few
parameters it needs no compiled code but the density itself.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ts_ppl.inference.target import Target

MOST_EVOLVED = 20  # parameters; beyond that a cloud needs thousands of rounds to learn its shape
_STATIONS = np.array([0.02, 0.1, 0.25, 0.45, 0.65, 0.8, 0.9, 0.97])


@dataclass(eq=False)
class Climbers:
    """Searches side by side. Indexing takes a copy of some, and assignment puts them back."""

    members: np.ndarray  # (P,) the data set of each
    points: np.ndarray  # (P, dimension)
    heights: np.ndarray  # (P,)
    frames: np.ndarray  # (P, dimension, dimension); frame @ frame.T is the local covariance
    converged: np.ndarray  # (P,) is it at a smooth, strict maximum?

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: Any) -> "Climbers":
        return Climbers(*(array[index] for array in vars(self).values()))

    def __setitem__(self, index: Any, other: "Climbers") -> None:
        for name, array in vars(self).items():
            array[index] = getattr(other, name)

    @property
    def resolved(self) -> np.ndarray:
        """Is each frame finite, and wider in every direction than the rounding of its point?"""
        bounded = (np.abs(self.frames) < 1e100).all((1, 2))
        frames = np.where(bounded[:, None, None], self.frames, 0) / (np.abs(self.points[..., None]) + 1e-100)
        lengths = np.maximum(np.abs(frames).max(2, keepdims=True), 1e-200)
        return np.linalg.svdvals(frames / np.maximum(lengths, 1))[:, -1] > 1e-15

    @classmethod
    def join(cls, parts: list["Climbers"]) -> "Climbers":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def derivatives(target: Target, at: Climbers, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The gradient (P, d) and the negative Hessian (P, d, d) along the frames' columns."""
    d = target.dimension
    axes = np.eye(d)
    with np.errstate(all="ignore"):
        if target.uses_gradient:
            offsets = np.concatenate([np.zeros((1, d)), axes]) * step
            slopes = target.gradient(at.members, at.points[:, None] + offsets @ at.frames.mT) @ at.frames
            curvature = (slopes[:, :1] - slopes[:, 1:]) / step
            return slopes[:, 0], (curvature + curvature.mT) / 2
        i, j = np.triu_indices(d, 1)
        offsets = np.concatenate([axes, axes[i] + axes[j]]) * step
        around = at.points[:, None] + np.concatenate([offsets, -offsets]) @ at.frames.mT
        ahead, behind = np.split(target(at.members, around) - at.heights[:, None], 2, axis=1)
        bend = -(ahead + behind) / step**2
        curvature = np.zeros((len(at), d, d))
        curvature[:, range(d), range(d)] = bend[:, :d]
        curvature[:, i, j] = curvature[:, j, i] = (bend[:, d:] - bend[:, i] - bend[:, j]) / 2
        return (ahead - behind)[:, :d] / (2 * step), curvature


def _coarseness(heights: np.ndarray) -> np.ndarray:
    """The unit of height. Far from the mode the density is so low that differences of 1 drown in rounding."""
    return np.maximum(np.abs(heights) * 1e-7, 1.0)


def _on_slopes(target: Target, climbs: Climbers, active: np.ndarray, tops: np.ndarray) -> np.ndarray:
    """For each active climb: does the density rise all along the line to its data set's best maximum?"""
    summit, best = np.full(len(tops), -1), np.flatnonzero(climbs.heights == tops[climbs.members])
    summit[climbs.members[best]] = best
    rising = summit[climbs.members[active]] >= 0
    if rising.any():
        own = climbs[active[rising]]
        way = (climbs.points[summit[own.members]] - own.points)[:, None] * _STATIONS[:, None]
        heights = [own.heights, target(own.members, own.points[:, None] + way), tops[own.members]]
        rising[rising] = (np.diff(np.column_stack(heights)) > -0.01).all(1)
    return rising


@np.errstate(all="ignore")
def newton(
    target: Target,
    start: Climbers,
    *,
    step: float = 0.05,
    tolerance: float = 1e-2,
    iterations: int = 150,
    hopeless: float = np.inf,
    merging: bool = False,
) -> Climbers:
    """Climb until each start is within ``sqrt(tolerance)`` standard deviations of a maximum, or stalls.

    A slow climb is given up if, at its pace, it would stay ``hopeless`` below its data set's best maximum.
    With ``merging`` so is any climb from which the way to that maximum only rises; its height becomes -inf.
    """
    tops, pace = np.full(start.members.max(initial=0) + 1, -np.inf), np.zeros(len(start))
    result = start[np.arange(len(start))]
    result.converged[:] = False
    reach = np.linalg.norm(start.frames, axis=2)
    stride, stalls = np.ones(len(start)), np.zeros(len(start), int)
    active = np.flatnonzero(np.isfinite(start.heights))
    for number in range(iterations):
        if not active.size:
            break
        now, rows = result[active], np.arange(len(active))
        unit = _coarseness(now.heights)
        slope, curvature = derivatives(target, now, step)
        slope, curvature = slope / unit[:, None], curvature / unit[:, None, None]
        smooth = np.isfinite(slope).all(1) & (np.abs(curvature) < 1e200).all((1, 2))
        # Beside an impossible region, stay and look closer.
        slope[~smooth], curvature[~smooth] = 0.0, 1e3 * np.eye(target.dimension)
        bends, axes = np.linalg.eigh(curvature)
        firm = np.maximum(np.abs(bends), np.maximum(1e-3, 1e-13 * np.abs(bends).max(1, keepdims=True)))
        slope, directions = (slope[:, None] @ axes)[:, 0], now.frames @ axes
        # A bound's log Jacobian is a straight slope, on which steps and frames would grow without end.
        spans = np.abs(directions / (np.abs(now.points) + reach[active])[..., None]).max(1)
        straight = (np.abs(bends) < 0.5) & (slope**2 > firm)
        firm = np.where(straight, np.maximum(firm, np.abs(slope) * spans), firm)
        move = (directions @ (slope / firm)[..., None])[..., 0]
        now.frames = directions / np.sqrt(np.minimum(firm, 1e6))[:, None]

        lengths = np.sort([np.ones(len(now)), *(stride[active] * f for f in (3, 1 / 2, 1 / 8))], axis=0).T
        trials = now.points[:, None] + lengths[..., None] * move[:, None]
        heights = target(now.members, trials)
        # Stop at the first dip: a leap across a valley would leave the nearer mode unvisited.
        dips = np.diff(np.column_stack([now.heights, heights]), axis=1) < 0
        best = np.maximum((~dips).cumprod(1).sum(1) - 1, 0)
        gain = heights[rows, best] - now.heights
        better = gain > 0
        now.points[better], now.heights[better] = trials[rows, best][better], heights[rows, best][better]
        stride[active] = np.where(better, lengths[rows, best], stride[active] / np.where(smooth, 30, 1))

        settled = ((bends > 0.5) & (bends < 2)).all(1)
        now.converged = settled & ((slope**2 / firm).sum(1) * unit < np.maximum(tolerance, 1e-7 * unit))
        stalls[active] = np.where(gain > tolerance / 10, 0, stalls[active] + 1)
        result[active] = now
        np.maximum.at(tops, now.members[now.converged], now.heights[now.converged])
        pace[active] = np.maximum(gain, pace[active] / 4)
        lagging = (number >= 12) & (now.heights + 20 * pace[active] < tops[now.members] - hopeless)
        going = ~now.converged & ~lagging & (stalls[active] < 8)
        active = active[going & (np.abs(now.frames) < 1e100).all((1, 2))]
        if merging:
            merged = _on_slopes(target, result, active, tops)
            result.heights[active[merged]], active = -np.inf, active[~merged]
    result.frames /= np.sqrt(np.where(result.converged, _coarseness(result.heights), 1.0))[:, None, None]
    return result


@np.errstate(all="ignore")
def widened(target: Target, peaks: Climbers) -> np.ndarray:
    """The frames, stretched wherever the density falls more slowly than the curvature at the peak says.

    At a kink that curvature is far too large, and a proposal built on it would miss most of the mode's mass.
    """
    frames, active = peaks.frames.copy(), np.flatnonzero(peaks.converged)
    for _ in range(6):
        if not active.size:
            break
        now = peaks[active]
        now.frames = frames[active]
        curvature = derivatives(target, now, 1.5)[1]
        curvature[~(np.abs(curvature) < 1e100).all((1, 2))] = np.eye(target.dimension)
        bends, axes = np.linalg.eigh(curvature)
        # A large or negative eigenvalue comes from a curved ridge, about which the others say nothing.
        wide = (bends[:, 0] < 0.5) & (bends[:, 0] > -0.25) & (bends[:, -1] < 4)
        frames[active[wide]] = (now.frames @ axes / np.sqrt(np.clip(bends, 0.1, 1))[:, None])[wide]
        active = active[wide]
    return frames


@np.errstate(all="ignore")
def evolve(target: Target, start: Climbers, rng: np.random.Generator, *, tolerance: float) -> Climbers:
    """Climb by ranks alone, which copes with kinks and with cliffs, where the support ends.

    The frames follow the better quarter of a cloud of points. A search has converged when that quarter's
    heights lie within ``tolerance`` and it has stopped rising. It gives the last cloud's highest point.
    """
    d = target.dimension
    count = 16 * (d + 2)
    result = start[np.arange(len(start))]
    centres, calm = result.points.copy(), np.zeros(len(start), int)
    active = np.flatnonzero(np.isfinite(start.heights))
    for _ in range(300 if d <= MOST_EVOLVED else 0):
        if not active.size:
            break
        now, rows = result[active], np.arange(len(active))[:, None]
        noise = rng.normal(size=(count, d))
        cloud = centres[active, None] + noise @ now.frames.mT
        heights = target(now.members, cloud)
        order = np.argsort(-heights, axis=1)[:, : count // 4]
        top, elite = heights[rows, order], cloud[rows, order]
        possible = np.isfinite(top)
        weights = possible * np.log((count // 4 + 0.5) / np.arange(1, count // 4 + 1))
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-300)
        quiet = (top[:, 0] - top[:, -1] < tolerance) & (np.abs(top[:, 0] - now.heights) < tolerance)
        calm[active] = np.where(quiet, calm[active] + 1, 0)
        moved = possible[:, 0]
        now.points[moved], now.heights[moved] = elite[moved, 0], top[moved, 0]
        centres[active] = now.points + (weights[..., None] * (elite - now.points[:, None])).sum(1)
        # Scatter about the old centre, so that the cloud stretches along a slope and does not stop short.
        scatter = (weights[..., None] * noise[order]).mT @ noise[order]
        now.frames = now.frames @ np.linalg.cholesky(0.7 * scatter + 0.3 * np.eye(d))
        result[active] = now
        active = active[(calm[active] < 4) & now.resolved]
    result.converged = calm >= 4
    return result


def ascend(target: Target, starts: Climbers, rng: np.random.Generator) -> Climbers:
    """Climb to full precision from starts that are already near a maximum."""
    ends = newton(target, starts, tolerance=1e-4)
    smooth = np.flatnonzero(ends.converged)
    ends[smooth] = newton(target, ends[smooth], step=0.01, tolerance=1e-7)
    restart = ends[rough := ~ends.converged]
    restart.frames = starts.frames[rough]
    evolved = evolve(target, restart, rng, tolerance=1e-8)
    evolved.converged[:] = False
    higher = evolved.heights > restart.heights
    ends[np.flatnonzero(rough)[higher]] = evolved[higher]
    return ends
