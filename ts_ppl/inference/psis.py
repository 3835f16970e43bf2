"""Pareto-smoothed importance weights (Vehtari and others, 2024), for many samples at once.

ArviZ gives the same numbers, but it takes a millisecond for each sample, more than the likelihood does.
"""

import numpy as np

_PRIOR_DRAWS = 10  # the shape is shrunk towards one half, as if by this many draws


def _fitted(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and the scale of a generalised Pareto fit to each sorted row (Zhang and Stephens, 2009)."""
    count = excess.shape[1]
    grid = 30 + int(count**0.5)
    quartile = excess[:, int(count / 4 - 0.5), None]
    rates = 1 / excess[:, -1:] + (1 - np.sqrt(grid / (np.arange(grid) + 0.5))) / (3 * quartile)
    shapes = np.stack([np.log(1 - rate[:, None] * excess).mean(1) for rate in rates.T], 1)
    fits = count * (np.log(-rates / shapes) - shapes)
    chances = np.exp(fits - fits.max(1, keepdims=True))
    rate = (rates * chances).sum(1) / chances.sum(1)
    shape = np.log1p(-rate[:, None] * excess).mean(1)
    shrunk = np.nan_to_num((count * shape + _PRIOR_DRAWS / 2) / (count + _PRIOR_DRAWS), nan=np.inf)
    return np.where(quartile[:, 0] > excess[:, 0], shrunk, np.nan), -shape / rate


@np.errstate(all="ignore")
def smoothed(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised ``weights`` (P, S) with a smoothed tail, and Pareto k (P,); NaN where there is no tail."""
    count = weights.shape[1]
    length = int(3 * count**0.5) if count > 225 else count // 5
    if length < 5:
        return weights, np.full(len(weights), np.nan)
    rows, largest = np.arange(len(weights))[:, None], weights.argpartition(-length - 1)[:, -length - 1 :]
    largest = largest[rows, weights[rows, largest].argsort(1)]
    cutoff, tail = weights[rows, largest[:, :1]], weights[rows, largest[:, 1:]]
    shape, scale = _fitted(tail - cutoff)
    shape[tail[:, -5] > tail[:, -1] * (1 - 1e-9)] = np.nan  # a plateau, as under a uniform density
    levels = -np.log1p(-(np.arange(length) + 0.5) / length)
    expected = np.minimum(cutoff + (scale / shape)[:, None] * np.expm1(shape[:, None] * levels), tail[:, -1:])
    result = weights.copy()
    result[rows, largest[:, 1:]] = np.where(np.isfinite(expected) & (tail > 0), expected, tail)
    return result / result.sum(1, keepdims=True), shape
