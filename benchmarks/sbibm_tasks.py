"""Four tasks of the sbibm benchmark (Lueckmann and others, 2021) as NumPyro models."""

import json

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


TASKS = ("gaussian_linear", "bernoulli_glm", "sir", "slcp")


def task(name):
    """The problem, its ten observations, and the reference posterior means and sds."""
    cases = json.loads((DATA / "sbibm" / f"{name}.json").read_text())
    data = np.array([case.get("observation_raw", case["observation"]) for case in cases])
    if name == "bernoulli_glm":
        design = np.loadtxt(DATA / "sbibm" / "bernoulli_glm_design_matrix.csv", delimiter=",", skiprows=1)
        problem = bernoulli_glm.bind(design, data[0])
    else:
        data = data.reshape(-1, 4, 2) if name == "slcp" else data
        problem = globals()[name].bind(data[0])
    return problem, data, *(np.array([case[key] for case in cases]) for key in ("mean", "sd"))
