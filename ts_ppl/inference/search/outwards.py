"""Looks outwards from a maximum for higher ones: past valleys, and far beyond the prior."""

from dataclasses import dataclass, replace

import numpy as np

from ts_ppl.inference.density import LogDensity
from ts_ppl.inference.search.newton import Newton, Searches

_CONFLICT = 5.0  # in log-likelihood
_STEPS = 24
_DIRECTIONS = 16  # tried for each remote start


@dataclass(frozen=True, eq=False)
class Surroundings:
    """Of one maximum for each data set. ``spread`` (P, dimension) is the prior's.

    The searches that it gives lie side by side for each maximum. Needless ones have a log density of -inf.
    """

    density: LogDensity
    maxima: Searches
    spread: np.ndarray

    @np.errstate(all="ignore")
    def past_valleys(self, rng: np.random.Generator, remote: int) -> list[Searches]:
        """Two more starts for the posterior, with the help of so many ``remote`` ones.

        One is where the density rises again along an axis, as at a mirror image. The other is where the
        likelihood is far higher, since a mode that conflicts with the prior is too narrow to meet by chance.
        """
        maxima, rays = self.maxima, self._rays(_STEPS)
        points = np.concatenate([maxima.points[:, None], rays.reshape(len(maxima), -1, rays.shape[-1])], 1)
        posterior, likelihood = self.density.with_likelihood(maxima.members, points)
        remote *= _falls_slowly((likelihood[:, :1] - likelihood[:, 1:]).reshape(rays.shape[:3]))
        needed, peaks = likelihood[:, 0] + _CONFLICT, self._peaks(rays, likelihood[:, 1:], 1)
        peaks.log_densities[peaks.log_densities < needed] = -np.inf
        ends = replace(self, density=replace(self.density, with_prior=False))._searched(peaks, remote, rng)
        best = ends.log_densities.reshape(len(maxima), -1).argmax(1)
        favoured = ends[best + np.arange(len(maxima)) * (1 + remote)]
        higher = favoured.log_densities > needed
        favoured.log_densities[~higher] = -np.inf
        if higher.any():
            favoured.log_densities[higher] = self.density.at(maxima.members[higher], favoured.points[higher])
        return [self._peaks(rays, posterior[:, 1:], 1), favoured]

    @np.errstate(all="ignore")
    def other_maxima(self, rng: np.random.Generator, remote: int) -> Searches:
        """The ends of short searches from eight peaks along the axes, and from so many ``remote`` starts."""
        maxima, dimension = self.maxima, self.density.dimension
        rays = self._rays(_STEPS)
        along = self.density(maxima.members, rays.reshape(len(rays), -1, dimension))
        peaks = self._peaks(rays, along, 8)
        steps = min(512, 2**21 // (len(maxima) * dimension**2))
        if (
            remote and steps > _STEPS and np.isfinite(peaks.log_densities).any()
        ):  # there may be narrow ones too
            finer = self._rays(steps)
            peaks = self._peaks(
                finer, self.density(maxima.members, finer.reshape(len(rays), -1, dimension)), 8
            )
        remote *= _falls_slowly(maxima.log_densities[:, None, None] - along.reshape(rays.shape[:3]))
        return self._searched(peaks, remote, rng)

    def _searched(self, starts: Searches, remote: int, rng: np.random.Generator) -> Searches:
        """The ends of short searches from ``starts`` and ``remote`` more, with the scales of the maxima."""
        rows = np.arange(len(self.maxima))
        owners = np.concatenate([rows.repeat(len(starts) // len(rows)), rows.repeat(remote)])
        starts = Searches.join([starts, self._remote(remote, rng)]) if remote else starts
        ends = replace(
            Newton(iterations=20).maximise(self.density, starts), scales=self.maxima.scales[owners]
        )
        return ends[owners.argsort(kind="stable")]

    @np.errstate(all="ignore")
    def _rays(self, steps: int) -> np.ndarray:
        """Points (P, 2 * dimension, 3 * steps / 2, dimension). The first ``steps`` span the prior."""
        points, axes = self.maxima.points, np.eye(self.density.dimension)
        near, far = 2 * np.linalg.norm(self.maxima.scales, axis=2), 8 * self.spread + 3 * np.abs(points)
        distances = near[..., None] * np.maximum(far / near, 2)[..., None] ** np.linspace(0, 1, steps)
        beyond = distances[..., -1:] * 1e5 ** np.linspace(0, 1, steps // 2 + 1)[1:] ** 1.5
        lengths = np.tile(np.concatenate([distances, beyond], -1), (1, 2, 1))
        return points[:, None, None] + np.nan_to_num(lengths[..., None] * np.vstack([axes, -axes])[:, None])

    def _peaks(self, rays: np.ndarray, log_densities: np.ndarray, count: int) -> Searches:
        """The ``count`` highest points at which a rise along a ray ends."""
        along = log_densities.reshape(rays.shape[:3])
        rising = along[..., 1:] > along[..., :-1] + 1e-3
        rising[..., :-1] &= ~rising[..., 1:]
        tops = np.where(rising, along[..., 1:], -np.inf).reshape(len(rays), -1)
        rows, best = np.arange(len(rays)).repeat(count), np.argsort(-tops, axis=1)[:, :count].ravel()
        points = rays[:, :, 1:].reshape(len(rays), -1, rays.shape[-1])[rows, best]
        return replace(self.maxima[rows], points=points, log_densities=tops[rows, best])

    def _remote(self, count: int, rng: np.random.Generator) -> Searches:
        """At each of ``count`` distances, up to 1,000 prior spreads, the highest of some random points."""
        maxima, dimension = self.maxima, self.density.dimension
        # Unequal lengths, since a location may be far out while a scale is not.
        directions = rng.normal(size=(count, _DIRECTIONS, dimension))
        directions *= 10 ** -(2 * rng.uniform(size=directions.shape) ** 3)
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
        offsets = np.geomspace(1000, 4, count)[:, None, None] * directions * self.spread[:, None, None]
        offsets = offsets.reshape(-1, _DIRECTIONS, dimension)
        starts = maxima[np.arange(len(maxima)).repeat(count)]
        log_densities = self.density(starts.members, starts.points[:, None] + offsets)
        best = np.arange(len(starts)), log_densities.argmax(1)
        widths = np.abs(offsets[best]) / 10 + self.spread.repeat(count, 0)
        starts.points, starts.log_densities = starts.points + offsets[best], log_densities[best]
        return replace(starts, scales=widths[:, None] * np.eye(dimension))


def _falls_slowly(falls: np.ndarray) -> bool:
    """Does the log-likelihood still fall at the end of some ray, but far more slowly than a straight line?

    Then it has heavy tails and can disregard a part of the data, so a remote maximum may fit that part.
    """
    growth = falls[..., -1] / falls[..., -4]  # over a fiftyfold distance
    return bool(((np.abs(growth - 1) > 1e-3) & (growth < 8) & (falls[..., -4] > 1)).any())
