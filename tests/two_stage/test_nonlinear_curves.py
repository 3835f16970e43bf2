"""Mean curves whose shape changes widely with the parameters, against exact posteriors."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special

import ts_ppl as ts

ROWS = np.arange(60)


def distance(result, name, weights, means, variances=0.0):
    """The rms error in posterior sds, where each posterior is a mixture with these weights and moments."""
    mean = (weights * means).sum(1)
    variance = (weights * (variances + means**2)).sum(1) - mean**2
    return np.sqrt(np.mean((result.point[name] - mean) ** 2 / variance))


@pytest.mark.slow
def test_the_rates_on_either_side_of_an_unknown_change():
    def model(y):
        early, late = sample("early", dist.Exponential(0.3)), sample("late", dist.Exponential(0.3))
        change = sample("change", dist.DiscreteUniform(1, 59), infer={"enumerate": "parallel"})
        sample("y", dist.Poisson(jnp.where(change > ROWS, early, late)), obs=y)

    y = np.random.default_rng(0).poisson(np.where(ROWS < 22, 3.0, 1.0), (50, 60))
    result = ts.train(ts.simulator(model).bind(y[0])).estimate_many(y)
    before = y.cumsum(1)[:, :-1]
    gammas = {
        "early": (1 + before, 0.3 + ROWS[1:]),
        "late": (1 + y.sum(1)[:, None] - before, 60.3 - ROWS[1:]),
    }
    weights = special.softmax(sum(special.gammaln(a) - a * np.log(b) for a, b in gammas.values()), axis=1)
    for name, (a, b) in gammas.items():
        assert distance(result, name, weights, a / b, a / b**2) < 0.3


def test_the_noise_about_a_wave_of_unknown_frequency():
    def model(y):
        wave = jnp.sin(sample("frequency", dist.Uniform(0.2, 2.5)) * ROWS)
        sample("y", dist.Normal(wave, sample("noise", dist.LogUniform(0.1, 1))), obs=y)

    y = np.sin(1.1 * ROWS) + np.random.default_rng(0).normal(0, 0.2, (30, 60))
    problem = ts.simulator(model, targets=["noise"]).bind(y[0])
    result = ts.train(problem, regressor=ts.regressors.Linear(), num_simulations=6000).estimate_many(y)
    squares = np.square(y[:, None] - np.sin(np.linspace(1.09, 1.11, 100)[:, None] * ROWS)).sum(-1)
    noise = np.geomspace(0.1, 1, 300)
    log_density = special.logsumexp(-squares[..., None] / noise**2 / 2, axis=1) - 60 * np.log(noise)
    assert distance(result, "noise", special.softmax(log_density, axis=1), noise) < 0.45
