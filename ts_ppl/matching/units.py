"""Robust standard units for the measurements, and the directions along which vector data are compared."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

MAD_TO_SD = 1.482602218505602


class Units(NamedTuple):
    """For each problem, the map ``(values - center) @ matrix``; shapes ``(b, 1, d)`` and ``(b, d, d)``."""

    center: np.ndarray
    matrix: np.ndarray

    def apply(self, values: np.ndarray) -> np.ndarray:
        return times(values - self.center, self.matrix)


def times(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``values @ matrix``; NumPy's product is slow over an axis of length one."""
    return values * matrix if values.shape[-1] == 1 else values @ matrix


def center_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and a robust, always positive, standard deviation along axis 1, which is kept."""
    center = np.median(values, axis=1, keepdims=True)
    deviation = np.abs(values - center)
    spread = MAD_TO_SD * np.median(deviation, axis=1, keepdims=True)
    # The MAD vanishes when most values tie.
    spread = np.where(spread > 0, spread, deviation.mean(axis=1, keepdims=True))
    return center, np.where(spread > 0, spread, np.where(center != 0, np.abs(center), 1.0))


def standardized_center_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for values of about unit size, where a tiny spread is rounding error on a constant."""
    center, spread = center_and_spread(values)
    return center, np.maximum(spread, 0.05)


def column_units(values: np.ndarray) -> Units:
    """Units in which each column of ``values`` has median 0 and spread 1."""
    center, spread = center_and_spread(values)
    return Units(center, np.eye(values.shape[2]) / spread)


def standard_units(values: np.ndarray) -> Units:
    """Column units, then decorrelated, so that a thin cloud is compared across its width too."""
    units = column_units(values)
    if values.shape[2] == 1:
        return units
    for _ in range(2):
        scaled = units.apply(values)
        scaled *= np.sqrt(closeness(scaled / 2))
        variances, axes = np.linalg.eigh(scaled.mT @ scaled)
        variances = np.maximum(variances / variances[:, -1:], 1e-2)
        matrix = units.matrix @ (axes / np.sqrt(np.nan_to_num(variances, nan=1.0))[:, None]) @ axes.mT
        spread = standardized_center_and_spread((values - units.center) @ matrix)[1]
        units = Units(units.center, matrix / spread)
    return units


def closeness(values: np.ndarray) -> np.ndarray:
    """Weights of shape ``(b, m, 1)`` that fall from 1 as rows in standard units leave the origin."""
    return 1 / (1 + np.mean(values**2, axis=2, keepdims=True))


@functools.cache
def slices(columns: int) -> np.ndarray:
    """Unit directions as columns of a ``(d, r)`` array: the axes first, then enough to fix a covariance."""
    axes = np.eye(columns)
    directions = list(axes)
    if columns == 2:
        angles = np.pi / 8 * np.array([1, 2, 3, 5, 6, 7])
        directions.extend(np.column_stack([np.cos(angles), np.sin(angles)]))
    elif columns > 2:
        if columns <= 6:
            directions.extend(a + sign * b for a, b in itertools.combinations(axes, 2) for sign in (1, -1))
        count = min(max(len(directions), columns * (columns + 1) // 2) + 8, 1024)
        directions.extend(np.random.default_rng(0).normal(size=(count - len(directions), columns)))
    stacked = np.array(directions).T
    return stacked / np.linalg.norm(stacked, axis=0)
