"""Three published fits, with models whose priors are wide. The data are in ``../shared/data``."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, sample
from numpyro.contrib.control_flow import scan

import ts_ppl as ts


def maxima(y):
    loc, scale = sample("loc", dist.Normal(0, 10)), sample("scale", dist.LogNormal(0, 1.5))
    sample("y", ts.distributions.GEV(loc, scale, sample("shape", dist.Uniform(-0.5, 0.5))), obs=y)


def autoregression(y):
    mean, phi = sample("mean", dist.Normal(0, 10)), sample("phi", dist.Uniform(-1, 1))
    sigma = sample("sigma", dist.HalfNormal(2))
    first = sample("first", dist.Normal(mean, sigma / jnp.sqrt(1 - phi**2)), obs=y[0])

    def step(previous, observed):
        return sample("y", dist.Normal(mean + phi * (previous - mean), sigma), obs=observed), None

    scan(step, first, y[1:])


def returns(y, mean, omega, alpha, beta):
    def step(variance, observed):
        value = sample("y", dist.Normal(mean, jnp.sqrt(variance)), obs=observed)
        return omega + alpha * (value - mean) ** 2 + beta * variance, None

    scan(step, 0.22, y)


def garch(y):
    mean, omega = sample("mean", dist.Normal(0, 0.5)), sample("omega", dist.LogUniform(1e-3, 1))
    alpha = sample("alpha", dist.Uniform(0, 1))
    returns(y, mean, omega, alpha, sample("beta", dist.Uniform(0, 1 - alpha)))


def garch_by_persistence(y):
    mean, variance = sample("mean", dist.Normal(0, 0.1)), sample("variance", dist.LogNormal(-1, 1))
    persistence, share = sample("persistence", dist.Uniform(0.5, 0.999)), sample("share", dist.Beta(1, 2))
    alpha, beta = persistence * share, persistence * (1 - share)
    omega = deterministic("omega", variance * (1 - persistence))
    returns(y, mean, omega, deterministic("alpha", alpha), deterministic("beta", beta))


class Published(NamedTuple):
    model: Any
    file: str
    fit: dict[str, tuple[float, float]]  # the estimate and its standard error

    def problem(self, folder):
        return ts.simulator(self.model).bind(pd.read_csv(folder / self.file).iloc[:, -1])

    def errors(self, point):
        """The distances from the published fit, in its standard errors."""
        return {name: float(point[name] - value) / error for name, (value, error) in self.fit.items()}


_GARCH = {"alpha": (0.1531, 0.0265), "beta": (0.8060, 0.0336)}
PUBLISHED = {
    "port_pirie": Published(
        maxima,
        "port_pirie.csv",
        {"loc": (3.8747, 0.0279), "scale": (0.1980, 0.0202), "shape": (-0.0501, 0.0983)},
    ),
    "lh": Published(autoregression, "lh.csv", {"phi": (0.5739, 0.1161)}),
    "dem_gbp": Published(garch, "dem_gbp.csv", _GARCH),
    "dem_gbp_by_persistence": Published(garch_by_persistence, "dem_gbp.csv", _GARCH),
}
