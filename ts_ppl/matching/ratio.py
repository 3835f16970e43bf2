"""The correlation ratio ``(sum K(x, y))^2 / sum K(y, y')`` as a loss. Its bandwidth is the problems' unit."""

import numpy as np

from ts_ppl.matching.frame import Frame
from ts_ppl.matching.kernels import Kernel
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.quasi_newton import minimize


def correlation_loss(
    kernel: Kernel, x: np.ndarray, y: np.ndarray, leave_out: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Minus the log of the correlation ratio, and its slope in ``y``.

    The denominator omits the pairs inside each run of ``leave_out`` rows, which share a reference sample.
    """
    totals, slopes = kernel.sums(x, y)
    cross, own, own_slope = totals[:, 0], totals[:, 1], slopes[:, 1]
    if leave_out:
        runs = y.reshape(-1, leave_out, y.shape[2])
        inside = kernel.sums(runs[:, :0], runs)
        own = own - inside.totals[:, 1].reshape(len(y), -1).sum(axis=1)
        own_slope = own_slope - inside.slopes[:, 1].reshape(y.shape)
    slope = own_slope / own[:, None, None] - 2 * slopes[:, 0] / cross[:, None, None]
    return np.log(own) - 2 * np.log(cross), slope


def loss_at(kernel: Kernel, problems: Problems, theta: np.ndarray) -> np.ndarray:
    """The loss of each problem. Samples out of the kernel's reach rank last but for non-finite ones."""
    y = problems.simulate(theta)
    loss = correlation_loss(kernel, problems.x, np.nan_to_num(y))[0]
    return np.where(np.isfinite(y).all(axis=(1, 2)), np.nan_to_num(loss, nan=1e300, posinf=1e300), np.inf)


def climb(
    kernel: Kernel,
    problems: Problems,
    theta: np.ndarray,
    frame: Frame,
    max_steps: int,
    *,
    rough: bool = False,
    leave_out: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The nearest maximum of the ratio, and whether each problem reached one.

    ``leave_out`` drops the denominator's diagonal. That removes a bias, but the ratio then grows for ever as
    the samples spread, so a problem that wanders off stays where it began and counts as not converged.
    """
    found, converged = minimize(
        lambda rows, y: correlation_loss(kernel, problems.x[rows], y, problems.draws * leave_out),
        problems,
        theta,
        frame,
        max_steps,
        rough=rough,
        radius=1.0 if leave_out else np.inf,
    )
    return np.where((converged | (not leave_out))[:, None], found, theta), converged
