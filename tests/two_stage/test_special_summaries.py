"""The summaries for volatility, Gaussian processes, short curves, extra zeros and unequal masks."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import ts_ppl as ts
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.regression.bands import Bands
from ts_ppl.summaries.regression.excess_zeros import ExcessZeros
from ts_ppl.summaries.regression.quadratic_forms import QuadraticForms

RNG = np.random.default_rng(0)
X, SEEN = RNG.normal(size=40), RNG.random(40) < 0.7
GRID = np.linspace(-0.9, 0.9, 121)[1::2]


def test_the_garch_fit_is_the_published_one_in_any_units(reference_data):
    y = pd.read_csv(reference_data / "dem_gbp.csv")["value"].to_numpy()
    mean, log_floor, _, response, beta = ts.summaries.Volatility()(y)[:5]
    # The published fit starts the variance otherwise, which moves it by under half a standard error.
    assert mean == pytest.approx(-0.00619, abs=0.001)
    assert np.exp(log_floor) * (1 - beta) == pytest.approx(0.01076, abs=0.0015)
    assert (response * (1 - beta), beta) == pytest.approx((0.1531, 0.8060), abs=0.016)
    np.testing.assert_allclose(ts.summaries.Volatility()(1e-9 * (y + 1e3))[3:5], (response, beta), rtol=1e-6)


@pytest.mark.parametrize(
    ("distribution", "order", "alone"),
    [
        (lambda past, sd: dist.Normal(0.6 * past[0], sd), 1, True),
        pytest.param(lambda past, sd: dist.Normal(0.4 * past[-1], sd), 0, False, marks=pytest.mark.slow),
    ],
)
def test_simulations_tell_what_the_garch_fit_needs_beside_it(distribution, order, alone):
    def model():
        alpha = sample("alpha", dist.Uniform(0.1, 0.4))

        def step(state, _):
            y = sample("y", now := distribution(state[0], state[1] ** 0.5))
            return (jnp.append(y, state[0][:-1]), 0.1 + alpha * (y - now.loc) ** 2 + 0.55 * state[1]), None

        scan(step, (np.zeros(12), 0.5), None, length=400)

    estimator = ts.train(
        ts.simulator(model, data="y").bind(), num_simulations=500, regressor=ts.regressors.Linear()
    )
    parts = estimator.first_stage.parts
    assert (parts[0].summary.order, len(parts) == 1) == (order, alone)


def kernel(t):
    return jnp.exp(-0.5 * ((X[:, None] - X) / jnp.exp(t - 1)) ** 2) + 0.1 * np.eye(40)


def process_density(y):
    covariances = np.exp(-0.5 * ((X[:, None] - X) / np.exp(GRID - 1)[:, None, None]) ** 2) + 0.1 * np.eye(40)
    return [stats.multivariate_normal(cov=covariance).logpdf(y) for covariance in covariances]


def inflated_density(y):
    counts = stats.poisson.pmf(y, np.exp(1.5 + GRID[:, None, None] * X))
    return np.log(0.4 * (y == 0) + 0.6 * counts + 1e-300).sum(-1)


def partly_seen(t):
    sample("y", dist.Normal(t * sample("x", dist.Normal().expand([40])), 1).mask(SEEN))


CASES = {
    "process": (lambda t: sample("y", dist.MultivariateNormal(0, kernel(t))), process_density, 0.1),
    "extra zeros": (
        lambda t: sample("y", dist.ZeroInflatedPoisson(0.4, jnp.exp(1.5 + t * X))),
        inflated_density,
        0.15,
    ),
    "unequal masks": (
        partly_seen,
        lambda x, y: stats.norm.logpdf(y, GRID[:, None, None] * x)[..., SEEN].sum(-1),
        0.25,
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        "process",
        pytest.param("extra zeros", marks=pytest.mark.slow),
        pytest.param("unequal masks", marks=pytest.mark.slow),
    ],
)
def test_the_default_summary_keeps_the_information(name):
    body, log_density, most = CASES[name]
    sites = ["x", "y"] if name == "unequal masks" else ["y"]
    problem = ts.simulator(lambda: body(sample("t", dist.Uniform(-0.9, 0.9))), data=sites).bind()
    draws = ts.simulate(problem, 4100)
    data = {site: values[-100:] for site, values in draws.data.items()}
    pairs = ts.Simulations(*({k: v[:-100] for k, v in part.items()} for part in (draws.params, draws.data)))
    estimator = ts.train(problem, simulations=pairs, regressor=ts.regressors.Linear())
    weights = special.softmax(log_density(**data), axis=0)
    mean = GRID @ weights
    errors = estimator.estimate_many(data).point["t"] - mean
    assert np.mean(errors**2) < most * np.mean(GRID**2 @ weights - mean**2)


def test_the_noise_is_learned_where_curves_span_all_the_rows():
    def growth():
        rate, middle = sample("rate", dist.LogNormal(0.5, 0.5)), sample("middle", dist.Uniform(0, 5))
        curve = 8 / (1 + jnp.exp(rate * (middle - np.linspace(0, 5, 15))))
        sample("y", dist.Normal(curve, sample("noise", dist.LogUniform(0.1, 1))))

    problem = ts.simulator(growth, data="y").bind()
    estimator = ts.train(problem, num_simulations=3000, regressor=ts.regressors.Linear())
    # Its prior sd is 0.25. With the curve known, 15 residuals would leave about 0.08.
    assert estimator.validation.loc["noise", "rmse"] < 0.125


@pytest.mark.slow
@pytest.mark.parametrize(
    "summary",
    [
        ts.summaries.Volatility(1),
        ExcessZeros(),
        Bands.of_curves(X[:, None]),
        QuadraticForms.of(np.eye(40)[None], None),
    ],
)
def test_jax_gives_the_same_summary_as_numpy(summary):
    table, block = RNG.poisson(2, (3, 2, 40)).astype(float), Block(("y",), 40, 2, design=X[:, None])
    with jax.enable_x64(True):
        compiled = jax.jit(lambda table: summary.reduce(table, block))(table)
    np.testing.assert_allclose(compiled, summary.reduce(table, block), rtol=1e-7, atol=1e-9)
