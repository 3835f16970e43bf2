"""A damped Newton method that maximises a log density from many starts at once.

Each search carries a scale matrix, whose columns are one local standard deviation long. Derivatives are
differences taken along those columns, so the search does not depend on the parameters' units, and for a few
parameters it needs no compiled code but the density itself.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ts_ppl.inference.density import LogDensity

# Where the line from a search to a known maximum is checked for a dip, as shares of its length.
_LINE_CHECKS = np.array([0.02, 0.1, 0.25, 0.45, 0.65, 0.8, 0.9, 0.97])


@dataclass(eq=False)
class Searches:
    """The states of searches side by side. Indexing takes a copy of some, and assignment puts them back."""

    members: np.ndarray  # (P,) the data set of each
    points: np.ndarray  # (P, dimension)
    log_densities: np.ndarray  # (P,)
    scales: np.ndarray  # (P, dimension, dimension); scale @ scale.T is the local covariance
    converged: np.ndarray  # (P,) is it at a smooth, strict maximum?

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: Any) -> "Searches":
        return Searches(*(array[index] for array in vars(self).values()))

    def __setitem__(self, index: Any, other: "Searches") -> None:
        for name, array in vars(self).items():
            array[index] = getattr(other, name)

    def copy(self) -> "Searches":
        return self[np.arange(len(self))]

    @classmethod
    def join(cls, parts: list["Searches"]) -> "Searches":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def displaced(self, offsets: np.ndarray) -> np.ndarray:
        """Points (P, M, dimension) at ``offsets`` (M, dimension) from each, in local standard deviations."""
        return self.points[:, None] + offsets @ self.scales.mT

    def in_turns(self, angles: np.ndarray) -> "Searches":
        """The same states, for a density in which the coordinates that ``angles`` marks are periodic."""
        result, turns = self.copy(), (1 + np.tanh(self.points[:, angles] / 2)) / 2
        slopes = np.maximum(turns * (1 - turns), 1e-6)
        result.points[:, angles] = turns
        result.scales[:, angles] *= slopes[..., None] if self.scales.ndim == 3 else slopes
        return result

    @property
    def resolved(self) -> np.ndarray:
        """Is each scale finite, and wider in every direction than the rounding of its point?"""
        bounded = (np.abs(self.scales) < 1e100).all((1, 2))
        scales = np.where(bounded[:, None, None], self.scales, 0) / (np.abs(self.points[..., None]) + 1e-100)
        lengths = np.maximum(np.abs(scales).max(2, keepdims=True), 1e-200)
        return np.linalg.svdvals(scales / np.maximum(lengths, 1))[:, -1] > 1e-15


@np.errstate(all="ignore")
def derivatives(density: LogDensity, at: Searches, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The gradient (P, d) and the negative Hessian (P, d, d) along the scales' columns."""
    d = density.dimension
    axes = np.eye(d)
    if density.uses_gradient:
        offsets = np.concatenate([np.zeros((1, d)), axes]) * step
        gradients = density.gradient(at.members, at.displaced(offsets)) @ at.scales
        curvature = (gradients[:, :1] - gradients[:, 1:]) / step
        return gradients[:, 0], (curvature + curvature.mT) / 2
    i, j = np.triu_indices(d, 1)
    offsets = np.concatenate([axes, axes[i] + axes[j]]) * step
    around = density(at.members, at.displaced(np.concatenate([offsets, -offsets])))
    ahead, behind = np.split(around - at.log_densities[:, None], 2, axis=1)
    second = -(ahead + behind) / step**2
    curvature = np.zeros((len(at), d, d))
    curvature[:, range(d), range(d)] = second[:, :d]
    curvature[:, i, j] = curvature[:, j, i] = (second[:, d:] - second[:, i] - second[:, j]) / 2
    return (ahead - behind)[:, :d] / (2 * step), curvature


@dataclass(frozen=True)
class Newton:
    """The method's settings.

    Attributes:
        step: Of the differences, in local standard deviations.
        tolerance: A search has converged within ``sqrt(tolerance)`` standard deviations of a maximum.
        hopeless: A slow search is given up if, at its pace, it would stay this far below its data set's best
            maximum.
        merging: Give up any search from which the way to that maximum only rises. Its log density becomes
            -inf.
    """

    step: float = 0.05
    tolerance: float = 1e-2
    iterations: int = 150
    hopeless: float = np.inf
    merging: bool = False

    @np.errstate(all="ignore")
    def maximise(self, density: LogDensity, starts: Searches) -> Searches:
        """Where each search converged, stalled or was given up."""
        searches = starts.copy()
        searches.converged[:] = False
        best = np.full(starts.members.max(initial=0) + 1, -np.inf)  # each data set's highest maximum
        first_sds = np.linalg.norm(starts.scales, axis=2)
        step_sizes, pace, stalls = np.ones(len(starts)), np.zeros(len(starts)), np.zeros(len(starts), int)
        active = np.flatnonzero(np.isfinite(starts.log_densities))
        for iteration in range(self.iterations):
            if not active.size:
                break
            now = searches[active]
            direction, smooth = self._direction(density, now, first_sds[active])
            gain, taken = _line_search(density, now, direction, step_sizes[active])
            searches[active] = now
            step_sizes[active] = np.where(gain > 0, taken, step_sizes[active] / np.where(smooth, 30, 1))

            np.maximum.at(best, now.members[now.converged], now.log_densities[now.converged])
            stalls[active] = np.where(gain > self.tolerance / 10, 0, stalls[active] + 1)
            pace[active] = np.maximum(gain, pace[active] / 4)
            lagging = now.log_densities + 20 * pace[active] < best[now.members] - self.hopeless
            going = ~now.converged & ~(lagging & (iteration >= 12)) & (stalls[active] < 8)
            active = active[going & (np.abs(now.scales) < 1e100).all((1, 2))]
            if self.merging:
                merged = _rises_to_best(density, searches, active, best)
                searches.log_densities[active[merged]], active = -np.inf, active[~merged]
        units = np.where(searches.converged, _unit(searches.log_densities), 1.0)
        searches.scales /= np.sqrt(units)[:, None, None]
        return searches

    def _direction(
        self, density: LogDensity, now: Searches, first_sds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The full Newton step (P, d), and whether the derivatives are finite (P,).

        It also fits the scales of ``now`` to the curvature, and marks the searches that have converged.
        """
        unit = _unit(now.log_densities)
        gradient, curvature = derivatives(density, now, self.step)
        gradient, curvature = gradient / unit[:, None], curvature / unit[:, None, None]
        smooth = np.isfinite(gradient).all(1) & (np.abs(curvature) < 1e200).all((1, 2))
        # Beside an impossible region, stay and look closer.
        gradient[~smooth], curvature[~smooth] = 0.0, 1e3 * np.eye(density.dimension)
        eigenvalues, eigenvectors = np.linalg.eigh(curvature)
        gradient, axes = (gradient[:, None] @ eigenvectors)[:, 0], now.scales @ eigenvectors
        sizes = np.abs(eigenvalues)
        damped = np.maximum(sizes, np.maximum(1e-3, 1e-13 * sizes.max(1, keepdims=True)))
        # A bound's log Jacobian is a straight slope, on which steps and scales would grow without end.
        spans = np.abs(axes / (np.abs(now.points) + first_sds)[..., None]).max(1)
        straight = (sizes < 0.5) & (gradient**2 > damped)
        damped = np.where(straight, np.maximum(damped, np.abs(gradient) * spans), damped)

        now.scales = axes / np.sqrt(np.minimum(damped, 1e6))[:, None]
        decrement = (gradient**2 / damped).sum(1) * unit
        well_scaled = ((eigenvalues > 0.5) & (eigenvalues < 2)).all(1)
        now.converged = well_scaled & (decrement < np.maximum(self.tolerance, 1e-7 * unit))
        return (axes @ (gradient / damped)[..., None])[..., 0], smooth


def _unit(log_densities: np.ndarray) -> np.ndarray:
    """The unit of log density. Far from the mode it is so low that differences of 1 drown in rounding."""
    return np.maximum(np.abs(log_densities) * 1e-7, 1.0)


def _line_search(
    density: LogDensity, now: Searches, direction: np.ndarray, step_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gain (P,) and the size (P,) of the best of four steps. Moves ``now`` wherever that is a gain."""
    sizes = np.sort([np.ones(len(now)), 3 * step_sizes, step_sizes / 2, step_sizes / 8], axis=0).T
    points = now.points[:, None] + sizes[..., None] * direction[:, None]
    log_densities = density(now.members, points)
    # Stop at the first dip: a leap across a valley would leave the nearer mode unvisited.
    dips = np.diff(np.column_stack([now.log_densities, log_densities]), axis=1) < 0
    best = np.arange(len(now)), np.maximum((~dips).cumprod(1).sum(1) - 1, 0)
    gain = log_densities[best] - now.log_densities
    better = gain > 0
    now.points[better], now.log_densities[better] = points[best][better], log_densities[best][better]
    return gain, sizes[best]


def _rises_to_best(
    density: LogDensity, searches: Searches, active: np.ndarray, best: np.ndarray
) -> np.ndarray:
    """For each active search: does the density rise all along the line to its data set's best maximum?"""
    at_best = np.flatnonzero(searches.log_densities == best[searches.members])
    leaders = np.full(len(best), -1)
    leaders[searches.members[at_best]] = at_best
    rising = leaders[searches.members[active]] >= 0
    if rising.any():
        now = searches[active[rising]]
        line = (searches.points[leaders[now.members]] - now.points)[:, None] * _LINE_CHECKS[:, None]
        profile = [now.log_densities, density(now.members, now.points[:, None] + line), best[now.members]]
        rising[rising] = (np.diff(np.column_stack(profile)) > -0.01).all(1)
    return rising
