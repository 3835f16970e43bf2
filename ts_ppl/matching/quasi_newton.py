"""BFGS on a loss of the transformed samples, for a stack of problems at once."""

from collections.abc import Callable

import numpy as np

from ts_ppl.matching.frame import Frame, mirrored, orientation
from ts_ppl.matching.problems import Problems

# (rows of the stack, their transformed samples) -> (loss, its slope in the samples)
Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_WINDOW = 10


def minimize(
    loss: Loss,
    problems: Problems,
    theta: np.ndarray,
    frame: Frame,
    max_steps: int,
    *,
    rough: bool = False,
    radius: float = np.inf,
) -> tuple[np.ndarray, np.ndarray]:
    """Local minimisers near ``theta``, and whether each converged within ``radius`` units of ``frame``.

    Each problem keeps its own step length and leaves the stack when it is done, so its answer does not
    depend on the others. A ``rough`` search stops within a small part of the sampling error.
    """

    def evaluate(rows: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        basis = frame.basis[rows]
        y, pull_back = problems.take(rows).with_gradient(theta[rows] + (basis @ point[..., None])[..., 0])
        finite = np.isfinite(y).all(axis=(1, 2))
        value, slope = loss(rows, y if finite.all() else np.where(finite[:, None, None], y, 0.0))
        gradient = (pull_back(slope)[:, None] @ basis)[:, 0]
        value = np.where(finite & np.isfinite(value + gradient.sum(axis=1)), value, np.inf)
        return value, gradient, orientation(y)

    count, _, size = frame.basis.shape
    point = np.zeros((count, size))
    value, gradient, facing = evaluate(np.arange(count), point)
    inverse = np.tile(3.0 * np.eye(size), (count, 1, 1))
    length, earlier = np.ones(count), value.copy()
    converged = np.zeros(count, dtype=bool)
    rows = np.flatnonzero(np.isfinite(value))
    # Sampling error moves the loss by about this variance. A flexible curve that chases less fits noise.
    negligible = problems.sampling_variance * (1e-2 if problems.layout.flexible else 1e-5)
    for iteration in range(1, max_steps + 1):
        if not len(rows):
            break
        step = -(inverse[rows] @ gradient[rows, :, None])[..., 0]
        step *= (length[rows] / np.maximum(2 * np.linalg.norm(step, axis=1), 1))[:, None]
        new_value, new_gradient, new_facing = evaluate(rows, point[rows] + step)
        new_value[mirrored(facing[rows], new_facing)] = np.inf
        better = new_value <= value[rows] + 1e-4 * (step * gradient[rows]).sum(axis=1)
        # A rejected step still shows the curvature, and across a kink it is the only step that does.
        seen = np.isfinite(new_value)
        change = (new_gradient - gradient[rows])[seen]
        inverse[rows[seen]] = _update(inverse[rows[seen]], step[seen], change, better[seen])
        moved = rows[better]
        point[moved] += step[better]
        value[moved], gradient[moved] = new_value[better], new_gradient[better]
        facing[moved] = new_facing[better]
        length[rows] = np.where(better, np.minimum(4 * length[rows], 1), 0.4 * length[rows])
        done = np.linalg.norm(step, axis=1) < (2e-2 if rough else 1e-5) * np.sqrt(problems.sampling_variance)
        if iteration % _WINDOW == 0:
            gain = earlier[rows] - value[rows]
            done |= (gain > 0) & (gain < negligible)
            earlier[rows] = value[rows]
        inside = np.linalg.norm(point[rows], axis=1) <= radius
        converged[rows] = done & inside
        rows = rows[~done & inside]
    return frame.move(theta, point), converged


def _update(inverse: np.ndarray, step: np.ndarray, change: np.ndarray, better: np.ndarray) -> np.ndarray:
    """The BFGS update. Where the loss curves downwards it is skipped, and good steps lengthen instead."""
    curvature = (step * change).sum(axis=1)[:, None, None]
    convex = curvature > 1e-10 * (step * step).sum(axis=1)[:, None, None]
    column = step[..., None] / np.where(convex, curvature, np.inf)
    image = inverse @ change[..., None]
    updated = inverse - column * image.mT - image * column.mT
    updated += (curvature + change[:, None] @ image) * column * column.mT
    return np.where(~convex & better[:, None, None], 2.0, 1.0) * updated
