"""Small estimators that between them hold every class that a file can.

The kept files were saved with the models and the user's code below, so those must go on computing the same.
"""

from dataclasses import dataclass, replace

import box_models
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ts_ppl as ts
from ts_ppl.regressors import Linear, Network
from ts_ppl.summaries.base import Part, TableSummary
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.iid.censored import CensoredQuantiles
from ts_ppl.summaries.iid.mixture import MixtureQuantiles
from ts_ppl.summaries.regression.bands import Bands
from ts_ppl.summaries.regression.excess_zeros import ExcessZeros
from ts_ppl.summaries.regression.nearest_curves import NearestCurves
from ts_ppl.summaries.regression.quadratic_forms import QuadraticForms
from ts_ppl.summaries.series import dynamics
from ts_ppl.two_stage.data_sets import read_many

COVARIATE = np.arange(24) / 8 - 1
SEEN = np.arange(24) % 7 != 3


@ts.simulator
def lifetimes(y, most=20.0, family=dist.Weibull):
    scale = numpyro.sample("σ", dist.Uniform(1.0, most))
    shape = numpyro.sample("a/b", dist.Uniform(1.0, 5.0))
    with numpyro.plate("units", len(y)):
        numpyro.sample("__metadata__", family(scale, shape), obs=y)


@ts.simulator
def regression(y, x=COVARIATE, seen=SEEN):
    slope = numpyro.sample("slope", dist.Normal(0.0, 0.5))
    numpyro.deterministic("doubled", 2 * slope)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Poisson(jnp.exp(1 + slope * x)).mask(seen), obs=y)


def extremes(y):
    return np.array([np.log(y.min()), np.log(y.max())])


@dataclass(frozen=True, eq=False)
class Exceedances(TableSummary):
    runs_on_jax = False
    threshold: float | None = None

    def fitted(self, block, context):
        return replace(self, threshold=float(np.median(block.read(context.sample()))))

    def reduce(self, table, block):
        return (table > self.threshold).mean(-1)


class Distance(Part):
    description = "distance"

    def __init__(self, centre):
        self.centre = centre

    def summarise(self, data):
        return np.abs(data["y"] - self.centre).mean(1, keepdims=True)


class FromTypical(ts.summaries.Summary):
    def attach(self, context):
        return [Distance(np.median(context.sample()["y"], axis=0))]


def with_squares(summaries):
    return np.hstack([summaries, summaries**2])


class Centred(ts.features.FeatureMap):
    def fitted(self, inputs, rng):
        self.centre = inputs.raw.mean(0)
        return self

    def __call__(self, inputs):
        return np.hstack([inputs.raw, np.abs(inputs.raw - self.centre)])


def lopsided(estimate, truth):
    errors = jnp.stack([estimate[name] - truth[name] for name in estimate])
    return (jnp.where(errors > 0, 3.0, 1.0) * errors**2).sum()


def weibull_pairs(count=400, seed=0):
    rng = np.random.default_rng(seed)
    scale, shape = rng.uniform(1, 5, (2, count))
    y = scale[:, None] * rng.weibull(shape[:, None], (count, 30))
    return ts.Simulations(params={"scale": scale, "shape": shape}, data={"y": y})


def capped_pairs(count=400, seed=0):
    pairs = weibull_pairs(count, seed)
    return ts.Simulations(params={"scale": pairs.params["scale"]}, data={"y": pairs.data["y"].clip(max=4)})


def series_pairs(count=400, seed=0):
    rng = np.random.default_rng(seed)
    memory, y = rng.uniform(-0.8, 0.8, count), rng.normal(size=(count, 40, 2))
    for t in range(1, 40):
        y[:, t] += memory[:, None] * y[:, t - 1]
    return ts.Simulations(params={"memory": memory}, data={"y": y, "first": y[:, 0, 0]})


def train_sizes():
    return ts.train(lifetimes.bind(np.ones(30)), sizes=(20, 60), num_simulations=3000)


def train_design():
    summary = [ts.summaries.LeastSquares(), dynamics.LaggedRegression(), ts.summaries.Score({"slope": 0.5})]
    summary += [Bands.of_curves(COVARIATE[SEEN, None]), ExcessZeros()]
    summary += [QuadraticForms.of(np.eye(SEEN.sum())[None], None)]
    steps = np.tri(SEEN.sum())[np.arange(200) % (SEEN.sum() - 1), None]
    summary += [NearestCurves.of(steps, Block(("y",), SEEN.sum()))]
    regressor = Linear(ts.features.Radial(4))
    problem = regression.bind(np.zeros(24))
    return ts.train(
        problem, summary=summary, regressor=regressor, loss=ts.losses.Quantile(0.3), num_simulations=400
    )


def train_series():
    own = ts.summaries
    summary = [own.Autoregressive(1, site="y"), own.MovingAverage(site="y"), own.Spectrum(2, site="y")]
    summary += [own.Volatility(0, site="y"), own.Moments(2, site="y"), own.Identity(site="first")]
    summary += [
        kind(site="y") for kind in (dynamics.Dynamics, dynamics.CrossLags, dynamics.Ends, dynamics.PooledLags)
    ]
    return ts.train(
        series_pairs(),
        summary=summary,
        regressor=Linear(ts.features.Polynomial(), transform=None, weighted=False),
    )


def train_network():
    summary = [ts.summaries.Frequencies(range(4, 5)), CensoredQuantiles(np.array([4.0]))]
    summary += [MixtureQuantiles(5), ts.summaries.Learned(2, steps=10)]
    return ts.train(capped_pairs(), summary=summary, regressor=Network(4, 1, 100), loss="absolute")


def train_paper():
    features = {"scale": ts.features.QuantileRatios(), "shape": ts.features.QuantileMonomials()}
    regressor = Linear(features, ridge=1e-6, transform=None, weighted=False)
    summary = ts.summaries.Quantiles([0.2, 0.5, 0.8])
    return ts.train(weibull_pairs(), summary=summary, regressor=regressor, risk="minimax", repeats=1)


def train_minimax():
    summary, loss = ts.summaries.Quantiles([0.5]), ts.losses.Huber(0.5)
    return ts.train(weibull_pairs(), summary=summary, regressor=Linear(), risk="minimax", loss=loss)


def own_code():
    features = {"scale": with_squares, "shape": Centred()}
    return {"summary": [extremes, Exceedances(), FromTypical()], "features": features, "loss": lopsided}


def train_own():
    code = own_code()
    return ts.train(
        weibull_pairs(), summary=code["summary"], regressor=Linear(code["features"]), loss=lopsided
    )


@ts.simulator
def bearings(y):
    heading = numpyro.sample("heading", dist.VonMises(0.0, 0.5))
    focus = numpyro.sample("focus", dist.Uniform(2.0, 10.0))
    numpyro.sample("y", dist.VonMises(heading, focus).expand([len(y)]), obs=y)


def train_angles():
    return ts.train(bearings.bind(np.zeros(30)), regressor=Linear(), num_simulations=1000)


@ts.simulator
def counts(y):
    numpyro.sample(
        "y", dist.Poisson(numpyro.sample("rate", dist.Gamma(0.001, 0.001))).expand([len(y)]), obs=y
    )


def train_vague():
    return ts.train(counts.bind(np.ones(30)), summary=ts.summaries.Moments(2))


def train_joint():
    """With a formula, a bound that moves, a discrete site, a simplex, and a prior-aware logistic fit."""

    @ts.simulator
    def choices(y):
        sign = 2 * numpyro.sample("which", dist.Bernoulli(0.3)) - 1
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        slope = numpyro.sample("slope", dist.Uniform(0, numpyro.sample("most", dist.Gamma(4, 2)) ** 2))
        numpyro.deterministic("effect", slope * shares[:2].sum())
        numpyro.sample("y", dist.Bernoulli(logits=sign * slope * COVARIATE + shares[0]), obs=y)

    return ts.train(choices.bind(np.ones(24, int)), joint=True, num_simulations=1000)


def train_recursion():
    @ts.simulator
    def autoregression(y):
        phi = numpyro.sample("phi", dist.Uniform(-0.9, 0.9))
        numpyro.sample("y", dist.Normal(phi * y[:-1], 1), obs=y[1:])

    y = np.random.default_rng(0).normal(size=60)
    return ts.train(autoregression.bind(y), regressor=Linear(), num_simulations=1000)


def train_volatility():
    @ts.simulator
    def garch(y):
        level = numpyro.sample("level", dist.LogNormal(-2, 1))
        shock = numpyro.sample("shock", dist.Uniform(0, 0.4))
        memory = numpyro.sample("share", dist.Uniform(0, 1)) * (1 - shock)
        variance = jax.lax.scan(lambda h, last: (level + shock * last**2 + memory * h,) * 2, 1.0, y[:-1])[1]
        numpyro.sample("y", dist.Normal(0, variance**0.5), obs=y[1:])

    y = np.random.default_rng(0).normal(size=1000)
    return ts.train(garch.bind(y), regressor=Linear(), num_simulations=1000)


def new_data(name):
    """Six data sets by site, of which one is far from the simulations and one is invalid."""
    if name == "sizes":
        data = {"__metadata__": weibull_pairs(6, 1).data["y"][:, :25]}
    elif name == "design":
        data = {"y": np.random.default_rng(1).poisson(np.exp(1 + 0.3 * COVARIATE), (6, 24)).astype(float)}
    elif name == "angles":
        data = {"y": np.random.default_rng(1).vonmises(2.5, 5, (6, 30))}
    elif name == "joint":
        data = {"y": (np.random.default_rng(1).logistic(size=(6, 24)) < 2 * COVARIATE).astype(float)}
    elif name in ("recursion", "volatility"):
        data = {"y": np.random.default_rng(1).normal(size=(6, 60 if name == "recursion" else 1000))}
    elif name == "vague":
        data = {"y": np.random.default_rng(1).poisson(4, (6, 30)).astype(float)}
    elif name in box_models.TRAINERS:
        data = {"y": np.random.default_rng(1).exponential(0.7, (6, 30))}
    else:
        data = {"series": series_pairs, "network": capped_pairs}.get(name, weibull_pairs)(6, 1).data
    data = {site: values.copy() for site, values in data.items()}
    first = next(iter(data.values()))
    first[4] *= 30
    first[5] = np.nan
    return data


def needs(name):
    """The arguments that ``ts.load`` needs."""
    return {"own": own_code, "design": lambda: {"problem": regression.bind(np.ones(24))}}.get(name, dict)()


def results(estimator, data):
    """Everything that a user can read off the estimates, as arrays."""
    with pytest.warns(ts.ReliabilityWarning):
        many = estimator.estimate_many(data)
    single = estimator.quietly({site: values[0] for site, values in data.items()})
    found = {"status": many.status}
    for label, estimate in (("many", many), ("single", single)):
        for name, point in estimate.point.items():
            found[f"{label} {name}"] = np.stack([point, estimate.sd[name], *estimate.interval(0.9)[name]])
    if estimator.joint:
        # Draws change with the last bits of the network, but the density at given points does not.
        rows, inputs = next(estimator.summarised(read_many(estimator.reader, data), {}))
        parameters, points = estimator.joint.parameters, np.tile([0.3, -0.2, 0.5, 0.1, 1], (len(rows), 1, 1))
        density = np.exp(estimator.joint.densities[0].log_density(inputs, points)[0])
        found["density"] = np.tile(
            [*density, *parameters.draws(points, np.random.default_rng(0))[0, 0]], (2, 1)
        )
    return found


TRAINERS = {
    "sizes": train_sizes,
    "design": train_design,
    "series": train_series,
    "network": train_network,
    "paper": train_paper,
    "minimax": train_minimax,
    "own": train_own,
    "angles": train_angles,
    "vague": train_vague,
    "joint": train_joint,
    "recursion": train_recursion,
    "volatility": train_volatility,
    **box_models.TRAINERS,
}
