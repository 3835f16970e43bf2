"""Finds rough parameters from a poor start by matching quantiles, which pull from any distance.

A kernel or a discriminator sees nothing of samples that lie many bandwidths away.
"""

import functools
from dataclasses import replace

import numpy as np

from ts_ppl.matching.correlation import correlation_objective, loss_at
from ts_ppl.matching.kernels import Laplace
from ts_ppl.matching.problems import ProblemStack, slice_directions
from ts_ppl.matching.solvers import BFGS, EstimatingEquations, preconditioner

RESTARTS = 32
_BANDS = 12


def rough_fit(problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best of ``theta`` and two quantile fits from it, with its loss."""
    problems = problems.subsampled
    # A gain of exactly zero ties all samples, which leaves their order, and so the gain's sign, to chance.
    tied = (np.ptp(problems.by_column.simulate(theta), axis=1) == 0).any(axis=1)
    theta = np.where(tied[:, None] & (theta == 0), 1e-3, theta)
    directions = slice_directions(problems.generator.columns)
    # The wide fit sees the tails and small clusters; the narrow one withstands outliers.
    trims = (0.002, 0.03) if problems.layout.flexible else (0.02, 0.25)
    bands = max(_BANDS, min(2 * theta.shape[1], 400) // directions.shape[1])

    def solve(view: ProblemStack, trim: float, begin: np.ndarray) -> np.ndarray:
        equations = EstimatingEquations(view, functools.partial(_band_means, trim, bands), directions)
        return equations.solve(begin, 1e-3, 200)[0]

    # While one column is far too wide it drowns the others in every direction that mixes them.
    begin = theta if problems.by_column is problems else solve(problems.by_column, trims[0], theta)
    fits = [solve(problems, trim, begin) for trim in trims]
    gap = np.minimum(np.abs(problems.simulate(fits[0]) - problems.simulate(fits[1])), 2).mean(axis=(1, 2))
    # Fits that disagree may lie near different local optima, and only those tell which is better.
    if not problems.layout.flexible and len(rows := np.flatnonzero(gap > 0.4)):
        part = problems.take(rows)
        # Clusters that unequal shares have pulled apart still meet under a bandwidth as wide as the data.
        extent = np.ptp(np.quantile(part.x, [0.03, 0.97], axis=1), axis=0)[:, None]
        broad = replace(part, units=part.units._replace(matrix=part.units.matrix / np.maximum(extent / 4, 1)))
        for fit, view in ((fits[0], broad), (fits[0], part), (fits[1], part)):
            loss, basis = correlation_objective(Laplace(), view), preconditioner(view, fit[rows])
            fit[rows] = BFGS(25, rough=True).minimize(loss, view, fit[rows], basis)[0]
    candidates = [theta, *fits]
    losses = np.stack([loss_at(Laplace(), problems, candidate) for candidate in candidates])
    return np.stack(candidates)[losses.argmin(axis=0), np.arange(len(theta))], losses.min(axis=0)


def restart(problems: ProblemStack, theta: np.ndarray) -> np.ndarray:
    """For each problem, the best rough fit from starts scattered around ``theta`` and ``init``.

    Signs change too: a mirrored sample is the commonest false optimum.
    """
    rng = np.random.default_rng([problems.seed, 3])
    init = problems.layout.start
    shape = (RESTARTS // 2, len(init))
    signs = np.where(rng.random(shape) < 0.5, -1.0, 1.0)
    signs[: len(init)] = (1 - 2 * np.eye(len(init)))[: len(signs)]
    scattered = init * np.exp(1.5 * rng.normal(size=shape)) + np.abs(init).max() * rng.normal(size=shape)
    scattered += (not init.any()) * rng.normal(size=shape)
    best = np.empty_like(theta)
    for row, estimate in enumerate(theta):
        starts = np.concatenate([signs * estimate, scattered])
        fits, losses = rough_fit(problems.subsampled.take(np.full(RESTARTS, row)), starts)
        # Among fits that sampling error cannot tell apart, the user's start decides.
        fits = fits[losses <= losses.min() + problems.subsampled.sampling_variance]
        flips = (fits * init < 0).sum(axis=1)
        distance = np.nansum(np.abs(fits - init) / np.abs(fits - init).max(axis=0), axis=1)
        best[row] = fits[np.lexsort([distance, flips])[0]]
    return best


def _band_means(
    trim: float, bands: int, rows: np.ndarray, along: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Means of the quantile function over equal bands between ``trim`` and ``1 - trim``, with slopes."""
    size = along.shape[2]
    edges = size * np.linspace(trim, 1 - trim, bands + 1)
    weights = np.diff(np.clip(edges - np.arange(size)[:, None], 0, 1), axis=1) / (edges[1] - edges[0])
    order = np.argsort(along, axis=2)
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, np.arange(size), axis=2)
    return np.take_along_axis(along, order, axis=2) @ weights, weights[ranks].mT
