"""Coordinates for the parameters in which a unit step moves the samples by about one spread.

They free the solvers from the user's units, and from the near-collinearity of a gain and an offset on data
far from zero.
"""

from typing import NamedTuple

import numpy as np

from ts_ppl.matching.problems import Problems
from ts_ppl.matching.units import closeness

_PROBE = 0.05
_FLOOR = 0.02


class Frame(NamedTuple):
    """Steps are ``basis @ u``. A direction that moves no sample has a zero column in ``basis``."""

    basis: np.ndarray
    full_rank: np.ndarray

    def move(self, theta: np.ndarray, step: np.ndarray) -> np.ndarray:
        return theta + (self.basis @ step[..., None])[..., 0]


def decompose(
    matrix: np.ndarray, norms: np.ndarray, precision: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``left, singular, right`` with ``matrix @ right == left * singular``, after scaling the columns.

    Singular values at the level of rounding error come back as zero.
    """
    norms = np.where(norms > 0, norms, 1.0)
    left, singular, right = np.linalg.svd(
        np.nan_to_num(matrix / norms[:, None], posinf=0, neginf=0), full_matrices=False
    )
    return left, singular * (singular > precision * singular[:, :1]), right.mT / norms[..., None]


def local_frame(problems: Problems, theta: np.ndarray, *, probe: bool = True) -> Frame:
    """The frame at ``theta``. ``probe`` shortens each direction to where the transform is about linear."""
    problems = problems.thin
    values, jacobian = problems.linearize(theta)
    weights = np.nan_to_num(closeness(values - np.median(values, axis=1, keepdims=True)))
    weights = np.sqrt(weights / weights.sum(axis=1, keepdims=True))
    weighted = (jacobian * weights[..., None]).reshape(len(theta), -1, theta.shape[1])
    _, singular, right = decompose(weighted, problems.layout.column_scales(weighted), problems.precision)
    basis = right / np.where(singular > 0, singular, np.inf)[:, None]

    def bent(rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The rows whose transform is far from linear over a short step."""
        step = _PROBE * direction[rows]
        moved = (problems.take(rows).simulate(theta[rows] + step) - values[rows]) * weights[rows]
        error = moved.reshape(len(rows), -1) - (weighted[rows] @ step[..., None])[..., 0]
        return rows[~(np.linalg.norm(error, axis=1) < _PROBE / 4)]

    if probe and problems.layout.flexible:
        # A network has many directions that barely move a sample. Stretching them would wreck its weights.
        rows = bent(np.arange(len(theta)), basis.sum(axis=2))
        basis[rows] = (right / np.hypot(singular, _FLOOR * singular[:, :1])[:, None])[rows]
    elif probe:
        for index in range(basis.shape[2]):
            rows = np.arange(len(theta))
            for _ in range(16):
                if not len(rows := bent(rows, basis[..., index])):
                    break
                basis[rows, :, index] /= 8
    return Frame(basis, (singular > 0).sum(axis=1) == theta.shape[1])


def orientation(y: np.ndarray) -> np.ndarray:
    """The signs of the gaps between a few samples: shape ``(b, k, d)``."""
    return np.sign(np.diff(y[:, :: max(y.shape[1] // 32, 1)], axis=1))


def mirrored(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Whether two orientations are opposite in some column.

    On symmetric data a mirror image fits equally well, so a step that lands on one, across a zero or a pole
    of the gain, would pick the gain's sign by chance.
    """
    return ((before * after).mean(axis=1) < -0.5).any(axis=1)
