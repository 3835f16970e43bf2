"""The models that several benchmarks measure. Each entry of GALLERY builds a Problem bound to filler data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

import ts_ppl as ts


@ts.simulator
def weibull(y):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    shape = numpyro.sample("shape", dist.Uniform(1, 20))
    with numpyro.plate("units", len(y)):
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


def weibull_bound(scale, shape, size):
    """The closed-form CRLB of scale and shape."""
    return np.array([1.108665 * (scale / shape) ** 2, 0.607927 * shape**2]) / size


@ts.simulator
def small_weibull(y):
    scale = numpyro.sample("scale", dist.LogUniform(10.0, 1000.0))
    shape = numpyro.sample("shape", dist.LogUniform(0.5, 10.0))
    with numpyro.plate("units", len(y)):
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


@ts.simulator
def gev(y):
    loc = numpyro.sample("loc", dist.Normal(0, 10))
    scale = numpyro.sample("scale", dist.LogNormal(0, 1))
    concentration = numpyro.sample("concentration", dist.Uniform(-0.4, 0.4))
    with numpyro.plate("years", len(y)):
        numpyro.sample("y", ts.distributions.GEV(loc, scale, concentration), obs=y)


@ts.simulator(targets=["theta1", "theta2"])
def ma2(y):
    """A stationary MA(2), uniform on the invertibility triangle, with its exact likelihood."""
    width = numpyro.sample("area", dist.Uniform(0, 1)) ** 0.5
    theta2 = numpyro.deterministic("theta2", 2 * width - 1)
    theta1 = numpyro.deterministic("theta1", 2 * width * numpyro.sample("across", dist.Uniform(-1, 1)))
    gamma0, gamma1, gamma2 = 1 + theta1**2 + theta2**2, theta1 * (1 + theta2), theta2

    def step(state, inputs):  # one row of the banded Cholesky factor of the covariance
        (sd1, sd2, link, noise1, noise2), (t, observed) = state, inputs
        lag2 = jnp.where(t >= 2, gamma2 / sd2, 0.0)
        lag1 = jnp.where(t >= 1, (gamma1 - lag2 * link) / sd1, 0.0)
        mean, sd = lag1 * noise1 + lag2 * noise2, jnp.sqrt(gamma0 - lag1**2 - lag2**2)
        value = numpyro.sample("y", dist.Normal(mean, sd), obs=observed)
        return (sd, sd1, lag1, (value - mean) / sd, noise1), None

    scan(step, (1.0, 1.0, 0.0, 0.0, 0.0), (jnp.arange(len(y)), y))


@ts.simulator
def logistic(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 1.5).expand([x.shape[1] + 1]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=beta[0] + x @ beta[1:]), obs=y)


@ts.simulator(targets=["means", "sds", "weight"])
def mixture(y):
    means = numpyro.deterministic(
        "means", jnp.sort(numpyro.sample("unsorted", dist.Normal(0, 2).expand([2])))
    )
    sds = numpyro.sample("sds", dist.HalfNormal(2).expand([2]))
    weight = numpyro.sample("weight", dist.Beta(5, 5))
    components = dist.Categorical(jnp.stack([weight, 1 - weight]))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.MixtureSameFamily(components, dist.Normal(means, sds)), obs=y)


GALLERY = {
    "small Weibull": lambda: small_weibull.bind(np.ones(23)),
    "GEV": lambda: gev.bind(np.zeros(65)),
    "MA(2)": lambda: ma2.bind(np.zeros(200)),
    "logistic": lambda: logistic.bind(np.random.default_rng(0).normal(size=(200, 4)), np.zeros(200, int)),
    "mixture": lambda: mixture.bind(np.zeros(1000)),
}
