"""Models and exact answers that several test files share, so that each model compiles once."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

import ts_ppl as ts

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
FLAT_POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


@ts.simulator
def lifetimes(y):
    scale = numpyro.sample("scale", dist.Uniform(1, 200))
    shape = numpyro.sample("shape", dist.Uniform(0.5, 20))
    numpyro.deterministic("b10", scale * (-np.log(0.9)) ** (1 / shape))
    with numpyro.plate("units", len(y)):
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


def lifetime_data(seed, *shape):
    return 50 * np.random.default_rng(seed).weibull(2.0, shape)


def lifetimes_on_grid(y, scales=(1, 200), shapes=(0.5, 20)):
    """The exact means and sds."""
    scale, shape = np.linspace(*scales, 500)[:, None], np.linspace(*shapes, 400)
    powers = np.exp(special.logsumexp(shape[:, None] * np.log(y), axis=1) - shape * np.log(scale))
    weights = special.softmax(len(y) * np.log(shape / scale**shape) + shape * np.log(y).sum() - powers)
    values = {"scale": scale, "shape": shape, "b10": scale * (-np.log(0.9)) ** (1 / shape)}
    means = {name: (weights * value).sum() for name, value in values.items()}
    return means, {name: np.sqrt((weights * (values[name] - means[name]) ** 2).sum()) for name in values}


@ts.simulator
def located(y, centre=0.0, spread=2.0):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(centre, spread)), 1.0), obs=y)


@ts.simulator
def squared(y, centre=0.0):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(centre, 2.0)) ** 2, 0.5), obs=y)


@ts.simulator
def flat_normal(y):
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("mu", FLAT), numpyro.sample("sigma", FLAT_POSITIVE)), obs=y
    )


@ts.simulator
def ceiling(y):
    numpyro.sample("y", dist.Uniform(0, numpyro.sample("theta", dist.Pareto(1.0, 3.0))), obs=y)


@ts.simulator
def summed(y):
    a, b = numpyro.sample("a", dist.Normal(0, 3)), numpyro.sample("b", dist.Normal(0, 3))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("total", a + b), 1.0), obs=y)


@ts.simulator
def censored(time, survived):
    scale = numpyro.sample("scale", dist.LogNormal(5, 4))
    shape = numpyro.sample("shape", dist.LogNormal(0, 1))
    with numpyro.plate("units", len(time)):
        numpyro.sample("time", dist.RightCensoredDistribution(dist.Weibull(scale, shape), survived), obs=time)


@ts.simulator
def regression(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 3).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ beta, 1.0), obs=y)


def regression_data(columns, rows=60):
    rng = np.random.default_rng(columns)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    return x, x @ rng.normal(size=columns) + rng.normal(size=rows)


def assert_matches(result, means, sds, *, mean_within=0.1, sd_within=0.1):
    assert result.reliable, result.reason
    for name in means:
        assert np.shape(result.mmse[name]) == np.shape(means[name])
        np.testing.assert_array_less(np.abs(result.mmse[name] - means[name]) / sds[name], mean_within)
        np.testing.assert_allclose(result.sd[name], sds[name], rtol=sd_within)
