"""Matches the samples on an estimate of their own score function, as maximum likelihood would.

Maximal correlation weights every feature of a kernel by a fixed amount. Here the weights are the inverse of
the features' covariance in the pooled sample, shrunk towards the fixed ones. The estimate is consistent
whatever the weights, and has the least variance that the features allow when they are right.
"""

import numpy as np

from ts_ppl.matching.frame import local_frame
from ts_ppl.matching.harmonics import SCORE_BASIS
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.units import closeness, standardized_center_and_spread

_SHRINKAGE = 0.55
_MAX_FEATURES = 1000


def refine(problems: Problems, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Refined parameters, and where the refinement held; elsewhere ``theta`` comes back unchanged."""
    count = len(theta)
    settled = np.zeros(count, dtype=bool)
    if SCORE_BASIS.size(problems.generator.columns) > _MAX_FEATURES:
        return theta, settled
    frame = local_frame(problems, theta)
    center, spread = _pooled_units(problems.thin, theta)

    def linearize(rows: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        basis = frame.basis[rows]
        y, jacobian = problems.take(rows).linearize(theta[rows] + (basis @ point[..., None])[..., 0])
        velocity = (jacobian.reshape(len(rows), -1, theta.shape[1]) @ basis).reshape(*y.shape, -1)
        return (y - center[rows]) / spread[rows], velocity / spread[rows, ..., None]

    rows, point = np.arange(count), np.zeros((count, frame.basis.shape[2]))
    x = (problems.x - center) / spread
    y, velocity = linearize(rows, point)
    measured = SCORE_BASIS.moments(x)
    covariance = measured.pooled_covariance(SCORE_BASIS.moments(y), problems.share)
    mean, response = SCORE_BASIS.response(y, velocity)
    ridge = _SHRINKAGE * problems.sampling_variance * np.eye(covariance.shape[1])
    scores = np.linalg.solve(covariance + ridge, response + problems.share * _response_gap(x, y, velocity)).mT
    for _ in range(25):
        slope = np.nan_to_num(scores[rows] @ response)
        step = (np.linalg.pinv(slope) @ scores[rows] @ (measured.mean[rows] - mean)[..., None])[..., 0]
        length = np.linalg.norm(step, axis=1)
        point[rows] += step / np.maximum(4 * length, 1)[:, None]
        # Newton's error is about the square of its last step.
        settled[rows] = length < 1e-5
        rows = rows[length >= 1e-5]
        if not len(rows):
            break
        mean, response = SCORE_BASIS.response(*linearize(rows, point[rows]))
    settled &= np.linalg.norm(point, axis=1) < np.sqrt(point.shape[1])
    return np.where(settled[:, None], frame.move(theta, point), theta), settled


def _pooled_units(problems: Problems, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    y = problems.simulate(theta)[:, :: problems.draws]
    return standardized_center_and_spread(np.concatenate([problems.x, y], axis=1))


def _response_gap(x: np.ndarray, y: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """How the features' response on ``x`` differs from that on ``y``.

    Weights fitted to one sample alone share its errors. ``x`` has no velocity of its own, so the part of the
    velocity that is linear in position stands in for it, on both sides.
    """
    designs = [np.concatenate([np.ones((*points.shape[:2], 1)), points], axis=2) for points in (x, y)]
    weighted = (designs[1] * closeness(y)).mT
    fit = np.linalg.pinv(weighted @ designs[1]) @ (weighted @ velocity.reshape(*y.shape[:2], -1))
    on_x, on_y = (
        SCORE_BASIS.response(points, (design @ fit).reshape(*points.shape, -1))[1]
        for points, design in zip((x, y), designs, strict=True)
    )
    return on_x - on_y
