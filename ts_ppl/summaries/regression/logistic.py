"""Logistic regressions of many data sets on one design."""

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl._core.least_squares import solve_weighted, times


def ridge_fit(outcomes: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """A few Newton steps, with a penalty that keeps separated data finite."""
    xp = namespace(outcomes)
    moments, single = times(outcomes - 0.5, basis), basis.astype(np.float32)
    coefficients = 6 * moments / len(basis)
    for _ in range(3):
        half = xp.tanh(times(coefficients.astype(np.float32), single.T / 2)) / 2  # the probability, less 0.5
        gradient = moments - times(half, single) - 0.3 * coefficients
        coefficients += solve_weighted(single, 0.25 - half**2, gradient, 0.3)
    return coefficients


def posterior(
    moments: np.ndarray, start: np.ndarray, basis: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate means and covariances of the coefficients, from the means of outcomes times ``basis``.

    ``prior`` is a normal one: its precision, then a row of means. A row's probability is averaged over the
    doubt about its logit, which carries the estimate from the mode towards the mean.
    """
    size, precision, centre = basis.shape[1], prior[:-1], prior[-1]
    products = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)
    means, damping = start, np.ones(1)
    for _ in range(3):
        half = np.tanh(damping * (means @ basis.T) / 2) / 2
        curvature = ((0.25 - half**2) * damping) @ products
        covariances = np.linalg.inv(curvature.reshape(-1, size, size) + precision)
        gradient = len(basis) * moments - (half + 0.5) @ basis - (means - centre) @ precision
        step = (covariances @ gradient[..., None])[..., 0]
        means = means + step / np.maximum(np.linalg.norm(step, axis=1, keepdims=True) / 3, 1)
        damping = (1 + np.pi / 8 * covariances.reshape(len(means), -1) @ products.T) ** -0.5
    return means, covariances


def empirical_prior(moments: np.ndarray, start: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The normal prior that the data sets' coefficients suggest, by EM."""
    finite = np.isfinite(start).all(1)
    moments, means, doubt = moments[finite], start[finite], 1e-3 * np.eye(basis.shape[1])
    for _ in range(8):
        prior = np.vstack([np.linalg.inv(np.cov(means.T, bias=True) + doubt), means.mean(0)])
        means, covariances = posterior(moments, means, basis, prior)
        doubt = covariances.mean(0)
    return prior
