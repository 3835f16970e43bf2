"""Weighted least squares: many small fits at once, in NumPy or JAX, and one large fit with a ridge path."""

from typing import Any

import numpy as np

from ts_ppl._core.arrays import namespace


def times(table: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``table @ matrix`` as one large product, which is much faster than a stack of small ones."""
    return (table.reshape(-1, table.shape[-1]) @ matrix).reshape(*table.shape[:-1], -1)


def solve_normal_equations(
    gram: np.ndarray, moments: np.ndarray, ridge: Any = 1e-300, relative: float = 0.0
) -> np.ndarray:
    """Coefficients ``(..., k, m)`` from ``gram`` ``(..., k, k)`` and ``moments`` ``(..., k, m)``.

    The diagonal grows by the share ``relative`` of itself, and by ``ridge``, which may be one for each fit.
    """
    xp, unit = namespace(gram), np.eye(gram.shape[-1])
    gram = xp.nan_to_num(gram) * (1 + relative * unit) + xp.asarray(ridge)[..., None, None] * unit
    return xp.linalg.solve(gram, moments)


def solve_weighted(design: np.ndarray, weights: np.ndarray, moments: np.ndarray, ridge: Any) -> np.ndarray:
    """Coefficients ``(..., k)`` on one ``design`` ``(rows, k)``, under each of ``weights`` ``(..., rows)``.

    ``moments`` is ``(weights * values) @ design`` for a fit, and the gradient for a Newton step.
    """
    size = design.shape[1]
    if len(weights) > size:
        gram = times(weights, (design[:, :, None] * design[:, None]).reshape(len(design), -1))
    else:
        gram = (design.T * weights[..., None, :]) @ design
    gram = gram.reshape(*weights.shape[:-1], size, size)
    return solve_normal_equations(gram, moments[..., None], ridge)[..., 0]


def triangular_factor(rows: np.ndarray) -> np.ndarray:
    """At most as many rows as there are columns, which stand in for ``rows`` in any least-squares fit."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


class RidgePath:
    """Ridge regression from the products of a design's columns, factorised once for any ridge term."""

    def __init__(self, gram: np.ndarray):
        # Equilibrating makes the ridge term relative, and the solve indifferent to the columns' units.
        self._norms = np.sqrt(np.diag(gram))[:, None] + 1e-150
        eigenvalues, self._vectors = np.linalg.eigh(gram / self._norms / self._norms.T)
        self._eigenvalues = np.maximum(eigenvalues, 0)[:, None]

    def solve(self, moments: np.ndarray, ridges: list[float]) -> list[np.ndarray]:
        """The coefficients ``(features, targets)`` for each ridge term."""
        rotated = self._vectors.T @ (moments / self._norms)
        return [self._vectors @ (rotated / (self._eigenvalues + ridge)) / self._norms for ridge in ridges]

    def degrees_of_freedom(self, ridge: float) -> float:
        """The effective number of coefficients."""
        return float((self._eigenvalues / (self._eigenvalues + ridge)).sum())


class WeightedRidge:
    """Weighted ridge regression on one design, factorised once for any number of right-hand sides."""

    def __init__(self, design: np.ndarray, weights: np.ndarray, ridge: float = 1e-7):
        self._root = np.sqrt(weights).astype(design.dtype)[:, None]
        self._design, self._ridge = design * self._root, ridge
        self._path = RidgePath((self._design.T @ self._design).astype(float))

    def path(self, targets: np.ndarray, ridges: list[float]) -> list[np.ndarray]:
        """The coefficients ``(features, targets)`` for each ridge term."""
        return self._path.solve(self._design.T @ (targets * self._root).astype(self._design.dtype), ridges)

    def solve(self, targets: np.ndarray) -> np.ndarray:
        return self.path(targets, [self._ridge])[0]
