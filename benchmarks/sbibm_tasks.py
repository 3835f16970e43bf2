"""Six tasks of the sbibm benchmark (Lueckmann and others, 2021) as NumPyro models, and its test."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import DATA

import ts_ppl as ts


@ts.simulator
def gaussian_linear(y):
    theta = numpyro.sample("theta", dist.Normal(0, 0.1**0.5).expand([10]).to_event(1))
    numpyro.sample("y", dist.Normal(theta, 0.1**0.5).to_event(1), obs=y)


@ts.simulator
def gaussian_linear_uniform(y):
    theta = numpyro.sample("theta", dist.Uniform(-1, 1).expand([10]).to_event(1))
    numpyro.sample("y", dist.Normal(theta, 0.1**0.5).to_event(1), obs=y)


@ts.simulator
def bernoulli_glm(design, y):
    difference = np.eye(9) - np.eye(9, k=-1)
    smoothing = difference @ difference + np.diag(np.sqrt(np.arange(9) / 9))
    precision = np.diag(np.r_[0.5, np.zeros(9)])
    precision[1:, 1:] = smoothing.T @ smoothing
    root = np.linalg.cholesky(np.linalg.inv(precision))
    theta = numpyro.sample("theta", dist.MultivariateNormal(np.zeros(10), scale_tril=root))
    with numpyro.plate("bins", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=design @ theta), obs=y)


@ts.simulator
def sir(y):
    rates = numpyro.sample("theta", dist.LogNormal(np.log([0.4, 0.125]), np.array([0.5, 0.2])).to_event(1))

    def slope(state):  # of the logs of the susceptible and infected shares
        return jnp.stack([-rates[0] * jnp.exp(state[1]), rates[0] * jnp.exp(state[0]) - rates[1]])

    def day(state, _):  # one Runge-Kutta step
        k1 = slope(state)
        k2 = slope(state + k1 / 2)
        k3 = slope(state + k2 / 2)
        return state + (k1 + 2 * k2 + 2 * k3 + slope(state + k3)) / 6, state[1]

    infected = jnp.exp(jax.lax.scan(day, np.log([1 - 1e-6, 1e-6]), length=154)[1][::17])
    numpyro.sample("y", dist.Binomial(1000, infected).to_event(1), obs=y)


@ts.simulator
def slcp(y):
    theta = numpyro.sample("theta", dist.Uniform(-3, 3).expand([5]).to_event(1))
    sds = theta[2:4] ** 2
    cross = jnp.tanh(theta[4]) * sds[0] * sds[1]
    covariance = jnp.diag(sds**2 + 1e-6) + cross * (1 - np.eye(2))
    with numpyro.plate("points", 4):
        numpyro.sample("y", dist.MultivariateNormal(theta[:2], covariance), obs=y)


def crescent(rng, theta):
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2), rng.normal(0.1, 0.01)
    shift = np.array([-abs(theta[0] + theta[1]), theta[1] - theta[0]]) / 2**0.5
    return radius * np.array([np.cos(angle), np.sin(angle)]) + [0.25, 0] + shift


@ts.simulator
def two_moons(y):
    theta = numpyro.sample("theta", dist.Uniform(-1, 1).expand([2]).to_event(1))
    numpyro.sample("y", ts.distributions.BlackBox(crescent, theta, shape=(2,)), obs=y)


TASKS = ("gaussian_linear", "gaussian_linear_uniform", "bernoulli_glm", "sir", "slcp", "two_moons")
WITH_MOMENTS = ("gaussian_linear", "bernoulli_glm", "sir", "slcp")


def _problems(name, data):
    if name == "bernoulli_glm":
        design = np.loadtxt(DATA / "sbibm" / "bernoulli_glm_design_matrix.csv", delimiter=",", skiprows=1)
        return [bernoulli_glm.bind(design, y) for y in data]
    return [globals()[name].bind(y.reshape(4, 2) if name == "slcp" else y) for y in data]


def task(name):
    """The problem, its ten observations, and the reference posterior means and sds."""
    cases = json.loads((DATA / "sbibm" / f"{name}.json").read_text())
    problems = _problems(name, np.array([case.get("observation_raw", case["observation"]) for case in cases]))
    data = np.array([problem.observed["y"] for problem in problems])
    return problems[0], data, *(np.array([case[key] for case in cases]) for key in ("mean", "sd"))


def references(name):
    """A problem for each of three observations, and 5,000 exact posterior draws for each."""
    stored = np.load(DATA / "sbibm" / f"{name}_draws.npz")
    return _problems(name, stored["observations"].astype(float)), stored["draws"]


def two_sample_score(draws, reference):
    """The accuracy with which a classifier tells the two samples apart; 0.5 if it cannot."""
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    both = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    classifier = MLPClassifier((10 * reference.shape[1],) * 2, max_iter=300, random_state=0)
    labels, folds = np.arange(len(both)) < len(reference), KFold(2, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return float(cross_val_score(classifier, both.astype(np.float32), labels, cv=folds).mean())
