"""Models in the styles of NumPyro's documentation, each with a small data set."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

import ts_ppl as ts

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=100), RNG.integers(0, 8, 100)


def schools(errors, y=None):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", len(errors)):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), errors), obs=y)


def varying_intercepts(group, x, y=None):
    mu, tau = sample("mu", dist.Normal(0, 2)), sample("tau", dist.HalfNormal(1))
    slope, sigma = sample("slope", dist.Normal(0, 1)), sample("sigma", dist.HalfNormal(1))
    with plate("groups", len(np.unique(group))):
        intercept = deterministic("intercept", mu + tau * sample("offset", dist.Normal()))
    with plate("rows", len(group)):
        sample("y", dist.Normal(intercept[group] + slope * x, sigma), obs=y)


def batting(trials, y=None):
    mean, strength = sample("mean", dist.Uniform(0, 1)), sample("strength", dist.Pareto(1, 1.5))
    with plate("players", len(trials)):
        chance = sample("chance", dist.Beta(mean * strength, (1 - mean) * strength))
        sample("y", dist.Binomial(trials, chance), obs=y)


def line(x):
    return sample("intercept", dist.Normal(0, 1.5)) + sample("slope", dist.Normal(0, 1)) * x


def poisson(x, exposure, y=None):
    sample("y", dist.Poisson(jnp.exp(line(x) + jnp.log(exposure))), obs=y)


def binomial(x, trials, y=None):
    sample("y", dist.Binomial(trials, logits=line(x)), obs=y)


def negative_binomial(x, y=None):
    sample("y", dist.NegativeBinomial2(jnp.exp(line(x)), sample("size", dist.LogNormal(1, 1))), obs=y)


def ordinal(x, y=None):
    slope = sample("slope", dist.Normal(0, 1))
    ordered = dist.transforms.OrderedTransform()
    cuts = sample("cuts", dist.TransformedDistribution(dist.Normal(0, 1).expand([3]), ordered))
    with plate("rows", len(x)):
        sample("y", dist.OrderedLogistic(slope * x, cuts), obs=y)


def zero_inflated(x, y=None):
    sample("y", dist.ZeroInflatedPoisson(sample("gate", dist.Beta(2, 2)), jnp.exp(line(x))), obs=y)


def components():
    weights = sample("weights", dist.Dirichlet(2 * np.ones(2)))
    ordered = dist.transforms.OrderedTransform()
    means = sample("means", dist.TransformedDistribution(dist.Normal(0, 1.5).expand([2]), ordered))
    return dist.Categorical(weights), means, sample("sigma", dist.LogNormal(0, 0.5))


def mixture(size, y=None):
    labels, means, sigma = components()
    with plate("rows", size):
        sample("y", dist.MixtureSameFamily(labels, dist.Normal(means, sigma)), obs=y)


def enumerated_mixture(size, y=None):
    labels, means, sigma = components()
    with plate("rows", size):
        label = sample("label", labels, infer={"enumerate": "parallel"})
        sample("y", dist.Normal(means[label], sigma), obs=y)


def change_point(size, y=None):
    early, late = sample("early", dist.Exponential(0.3)), sample("late", dist.Exponential(0.3))
    change = sample("change", dist.DiscreteUniform(1, size - 1), infer={"enumerate": "parallel"})
    with plate("years", size):
        sample("y", dist.Poisson(jnp.where(np.arange(size) < change, early, late)), obs=y)


def state_space(size, y=None):
    phi = sample("phi", dist.Uniform(0, 1))
    drift, noise = sample("drift", dist.LogNormal(-0.5, 0.5)), sample("noise", dist.LogNormal(-0.5, 0.5))

    def step(previous, observed):
        state = sample("state", dist.Normal(phi * previous, drift))
        sample("y", dist.Normal(state, noise), obs=observed)
        return state, None

    scan(step, 0.0, y, length=size)


def stochastic_volatility(size, y=None):
    step, df = sample("step", dist.Gamma(4, 20)), sample("df", dist.Gamma(2, 0.1))
    log_scale = sample("log_scale", dist.GaussianRandomWalk(step, size))
    sample("y", dist.StudentT(df, 0, jnp.exp(log_scale)), obs=y)


def lotka_volterra(size, y=None):
    def slopes(z, _, rates):
        return jnp.stack([(rates[0] - rates[1] * z[1]) * z[0], (rates[3] * z[0] - rates[2]) * z[1]])

    start = sample("start", dist.LogNormal(np.log(10), 0.5).expand([2]))
    rates = sample("rates", dist.LogNormal(np.log([0.7, 0.05, 0.7, 0.05]), 0.3))
    z = odeint(slopes, start, jnp.arange(float(size)), rates, rtol=1e-5, atol=1e-4, mxstep=1000)
    sample("y", dist.LogNormal(jnp.log(z), sample("sigma", dist.LogNormal(-1.5, 0.5).expand([2]))), obs=y)


def gaussian_process(x, y=None):
    variance, noise = sample("variance", dist.LogNormal(0, 1)), sample("noise", dist.LogNormal(-2, 1))
    kernel = jnp.exp(-0.5 * ((x[:, None] - x) / sample("length", dist.LogNormal(-1, 0.7))) ** 2)
    covariance = variance * kernel + (noise + 1e-6) * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def _simulated(model, *arguments, **truth):
    """The model bound to a data set that it drew at ``truth``."""
    model = ts.simulator(model, data="y")
    return model.bind(*arguments, ts.simulate(model.bind(*arguments), 1, given=truth, seed=1).data["y"][0])


_SCHOOLS = [15.0, 10, 16, 11, 9, 11, 10, 18], [28.0, 8, -3, 7, -1, 1, 18, 12]
_LINE = {"intercept": 1.0, "slope": 0.6}
_CLUSTERS = {"weights": [0.35, 0.65], "means": [-1.0, 2.0], "sigma": 0.8}
ZOO = {
    "centred": lambda: ts.simulator(schools).bind(*_SCHOOLS),
    "reparameterised": lambda: ts.simulator(
        numpyro.handlers.reparam(schools, {"theta": LocScaleReparam(0)})
    ).bind(*_SCHOOLS),
    "varying_intercepts": lambda: _simulated(varying_intercepts, GROUP, X, mu=1.0, tau=0.7, sigma=0.8),
    "batting": lambda: _simulated(batting, np.full(12, 45), mean=0.27, strength=20.0),
    "poisson": lambda: _simulated(poisson, X, np.exp(X[::-1]), **_LINE),
    "binomial": lambda: _simulated(binomial, X, 3 * GROUP + 1, **_LINE),
    "negative_binomial": lambda: _simulated(negative_binomial, X, size=2.0, **_LINE),
    "ordinal": lambda: _simulated(ordinal, X, slope=1.0, cuts=[-1.0, 0.2, 1.5]),
    "zero_inflated": lambda: _simulated(zero_inflated, X, gate=0.3, **_LINE),
    "mixture": lambda: _simulated(mixture, 100, **_CLUSTERS),
    "enumerated_mixture": lambda: _simulated(enumerated_mixture, 100, **_CLUSTERS),
    "change_point": lambda: _simulated(change_point, 60, early=3.0, late=1.0, change=22),
    "state_space": lambda: _simulated(state_space, 60, phi=0.8, drift=0.7, noise=0.6),
    "stochastic_volatility": lambda: _simulated(stochastic_volatility, 100, step=0.2, df=10.0),
    "lotka_volterra": lambda: _simulated(lotka_volterra, 20, start=[20.0, 6.0], sigma=[0.25, 0.25]),
    "gaussian_process": lambda: _simulated(
        gaussian_process, np.sort(X[:40]), variance=1.0, noise=0.1, length=0.5
    ),
}
