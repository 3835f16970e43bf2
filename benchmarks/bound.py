"""The accuracy and the cost of ts.crlb, against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from gallery_models import GALLERY, weibull, weibull_bound
from harness import best_time, options, print_table, timed
from numpyro.contrib.control_flow import scan
from scipy import special

import ts_ppl as ts


@ts.simulator
def censored(y):
    rate = numpyro.sample("rate", dist.HalfNormal(1))
    numpyro.sample("y", ts.distributions.Censored(dist.Exponential(rate), high=1.0), obs=y)


@ts.simulator
def gamma(y):
    shape, rate = numpyro.sample("p", dist.HalfNormal(5).expand([2]))
    numpyro.sample("y", dist.Gamma(shape, rate), obs=y)


@ts.simulator
def counts(x, y):
    beta = numpyro.sample("beta", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(x @ beta), 2.0), obs=y)


@ts.simulator
def autoregression(y):
    phi = numpyro.sample("phi", dist.Uniform(-1, 1))
    scan(lambda last, seen: (numpyro.sample("y", dist.Normal(phi * last), obs=seen), None), 0.0, y)


def inverse_diagonal(matrix):
    return np.diag(np.linalg.inv(matrix))


def cases(quick):
    """A name, a problem, a point, and the exact bound."""
    for size in (100,) if quick else (100, 10_000, 1_000_000):
        at = {"scale": 2, "shape": 8}
        yield f"Weibull, N = {size:,}", weibull.bind(np.ones(size)), at, weibull_bound(2, 8, size)
    half = np.log(2)
    yield "Exponential, half censored", censored.bind(np.ones(1000)), {"rate": half}, half**2 / 500
    if quick:
        return
    fisher = 1000 * np.array([[special.polygamma(1, 3), -1 / 2], [-1 / 2, 3 / 4]])
    yield "Gamma", gamma.bind(np.ones(1000)), {"p": [3, 2]}, inverse_diagonal(fisher)
    logistic, beta = GALLERY["logistic"](), np.linspace(-1, 1, 5)
    x = np.column_stack([np.ones(200), logistic.inputs["x"]])
    p = special.expit(x @ beta)
    yield "Logistic regression, 200 x 5", logistic, {"beta": beta}, inverse_diagonal(x.T * p * (1 - p) @ x)
    for rows, columns in ((1000, 10), (10_000, 10)):
        x, beta = np.random.default_rng(0).normal(size=(rows, columns)), np.full(columns, 0.1)
        problem, weights = counts.bind(x, np.zeros(rows, int)), 1 / (np.exp(-x @ beta) + 1 / 2)
        exact = inverse_diagonal(x.T * weights @ x)
        yield f"Negative binomial regression, {rows:,} x {columns}", problem, {"beta": beta}, exact
    exact = 0.36 / (1 - 0.64 ** np.arange(200)).sum()
    yield "AR(1) in a scan, N = 200", autoregression.bind(np.zeros(200)), {"phi": 0.8}, exact


def measure(name, problem, at, exact, seeds):
    first, cold = timed(ts.crlb, problem, at)
    tables = [first.to_pandas(), *(ts.crlb(problem, at, seed=seed).to_pandas() for seed in range(1, seeds))]
    worst = max(abs(table["variance"] / exact - 1).max() for table in tables)
    return {
        "Model": name,
        f"Worst error over {seeds} seeds (%)": f"{100 * worst:.3f}",
        "Stated standard error (%)": f"{100 * (tables[0]['mc_error'] / exact).max():.3f}",
        "First call (s)": f"{cold:.2f}",
        "Later calls (ms)": f"{1000 * best_time(lambda: ts.crlb(problem, at), 3):.1f}",
    }


if __name__ == "__main__":
    quick = options(__doc__).quick
    rows = [measure(*case, seeds=2 if quick else 5) for case in cases(quick)]
    print_table("ts.crlb against closed forms (target: within 1%)", rows)
