"""For each constraint that joins the entries of a site, a map to unconstrained vectors and its inverse.

Values are ``(draws, *site shape)`` and vectors ``(draws, k)``. They are in NumPy, so that drawing compiles
nothing, and belong to the estimator's file format.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

Map = Callable[[np.ndarray], np.ndarray]


class Bijection(NamedTuple):
    """Both act on the last axis, or ``forward`` on the last ``event_dim``."""

    forward: Map
    inverse: Map
    event_dim: int = 1


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, np.finfo(float).tiny))


def _break_stick(shares: np.ndarray) -> np.ndarray:
    return _log(shares[..., :-1]) - _log(shares[..., :0:-1].cumsum(-1)[..., ::-1])


def _mend_stick(logits: np.ndarray) -> np.ndarray:
    zero = np.zeros_like(logits[..., :1])
    left = np.concatenate([zero, log_expit(-logits).cumsum(-1)], -1)
    return np.exp(left + np.concatenate([log_expit(logits), zero], -1))


def _gaps(ordered: np.ndarray) -> np.ndarray:
    return np.concatenate([ordered[..., :1], _log(np.diff(ordered))], -1)


def _ordered(gaps: np.ndarray) -> np.ndarray:
    return np.concatenate([gaps[..., :1], np.exp(gaps[..., 1:])], -1).cumsum(-1)


def _slopes(root: np.ndarray) -> np.ndarray:
    """The entries below the diagonal of a triangular matrix, over the diagonal entry of their row."""
    rows, columns = np.tril_indices(root.shape[-1], -1)
    return np.arcsinh(root[..., rows, columns] / np.maximum(root[..., rows, rows], 1e-150))


def _unit_triangle(slopes: np.ndarray) -> np.ndarray:
    size = round(0.5 + (0.25 + 2 * slopes.shape[-1]) ** 0.5)
    root = np.zeros((*slopes.shape[:-1], size, size)) + np.eye(size)
    root[..., *np.tril_indices(size, -1)] = np.sinh(slopes.clip(-300, 300))
    return root


def _correlation_root(slopes: np.ndarray) -> np.ndarray:
    root = _unit_triangle(slopes)
    return root / np.linalg.norm(root, axis=-1, keepdims=True)


def _scales_and_slopes(root: np.ndarray) -> np.ndarray:
    return np.concatenate([_log(np.linalg.norm(root, axis=-1)), _slopes(root)], -1)


def _covariance_root(vector: np.ndarray) -> np.ndarray:
    size = round((0.25 + 2 * vector.shape[-1]) ** 0.5 - 0.5)
    return np.exp(vector[..., :size, None]) * _correlation_root(vector[..., size:])


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """Of matrices that may be singular to rounding, or NaN."""
    matrix = np.where(np.isfinite(matrix).all((-2, -1), keepdims=True), matrix, np.eye(matrix.shape[-1]))
    return np.linalg.cholesky(matrix + (1e-12 * matrix + 1e-300) * np.eye(matrix.shape[-1]))


def _square(root: np.ndarray) -> np.ndarray:
    return root @ root.mT


BIJECTIONS = {
    "simplex": Bijection(_break_stick, _mend_stick),
    "ordered_vector": Bijection(_gaps, _ordered),
    "positive_ordered_vector": Bijection(
        lambda v: _log(np.diff(v, prepend=0)), lambda v: np.exp(v).cumsum(-1)
    ),
    "corr_cholesky": Bijection(_slopes, _correlation_root, 2),
    "corr_matrix": Bijection(lambda v: _slopes(_cholesky(v)), lambda v: _square(_correlation_root(v)), 2),
    "lower_cholesky": Bijection(_scales_and_slopes, _covariance_root, 2),
    "positive_definite": Bijection(
        lambda v: _scales_and_slopes(_cholesky(v)), lambda v: _square(_covariance_root(v)), 2
    ),
}
