"""Models whose joint posteriors are known."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ts_ppl as ts

X = np.linspace(1, 3, 12)
Y = 0.5 - 0.3 * X + 0.3 * np.random.default_rng(0).normal(size=12)


@ts.simulator
def line(x, y):
    with numpyro.plate("term", 2):
        b = numpyro.sample("b", dist.Normal(0, 1))
    numpyro.deterministic("growth", jnp.exp(b[0] + 2 * b[1]))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(b[0] + b[1] * x, 0.3), obs=y)


def line_posterior(y):
    design = np.column_stack([np.ones(len(X)), X])
    covariance = np.linalg.inv(design.T @ design / 0.09 + np.eye(2))
    return covariance @ design.T @ y / 0.09, covariance


def assert_like_line_posterior(draws, y, tolerance=0.1):
    mean, covariance = line_posterior(y)
    scores = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    np.testing.assert_allclose(scores.mean(1), 0, atol=tolerance)
    np.testing.assert_allclose(np.cov(scores), np.eye(2), atol=2 * tolerance)


def noisy_line(rng, b):
    return b[0] + b[1] * X + 0.3 * rng.normal(size=len(X))


@ts.simulator
def boxed_line(y):
    b = numpyro.sample("b", dist.Normal(0, 1).expand([2]).to_event(1))
    numpyro.sample("y", ts.distributions.BlackBox(noisy_line, b, shape=len(X)), obs=y)


@ts.simulator
def rings(y):
    """The posterior is a thin ring, cut by the prior's bounds."""
    point = numpyro.sample("point", dist.Uniform(np.array([-2.0, -0.7]), 2.0).to_event(1))
    numpyro.sample("y", dist.Normal(jnp.sqrt((point**2).sum()), 0.05), obs=y)


def ring_draws(y, count=4000):
    rng = np.random.default_rng(0)
    points = rng.uniform([-2, -0.7], 2, (2_000_000, 2))
    weights = np.exp(-0.5 * ((np.hypot(*points.T) - y) / 0.05) ** 2)
    return points[rng.choice(len(points), count, p=weights / weights.sum())]
