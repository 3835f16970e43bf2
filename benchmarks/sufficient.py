"""Default training on models with a small sufficient statistic, against closed-form posteriors."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import DATA, has_data, options, print_table, timed
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import ts_ppl as ts
from ts_ppl._core.labels import flatten


def iid(prior, law, size):
    def model():
        theta = numpyro.sample("theta", prior)
        with numpyro.plate("rows", size):
            numpyro.sample("y", law(theta))

    return ts.simulator(model, data=["y"]).bind()


def moments(posterior):
    return posterior.mean()[:, None], posterior.std()[:, None]


def dirichlet(y):
    counts = 2 + (y[..., None] == np.arange(4)).sum(1)
    return (law := stats.beta(counts, counts.sum(1, keepdims=True) - counts)).mean(), law.std()


def conjugate_regression(design, y):
    """Normal-inverse-gamma: the variance, then the coefficients. ``design`` is (sets or 1, rows, k)."""
    covariance = np.linalg.inv(design.mT @ design + np.eye(design.shape[-1]) / 4)
    moment = (y[:, None] @ design)[:, 0]
    mean = (covariance @ moment[..., None])[..., 0]
    variance = stats.invgamma(3 + y.shape[1] / 2, scale=2 + ((y**2).sum(1) - (mean * moment).sum(1)) / 2)
    sds = np.sqrt(variance.mean()[:, None] * np.diagonal(covariance, axis1=1, axis2=2))
    return np.column_stack([variance.mean(), mean]), np.column_stack([variance.std(), sds])


def regression(rows, columns):
    x = np.column_stack([np.ones(rows), np.random.default_rng(3).normal(2, 1, (rows, columns - 1))])

    def model():
        sd = numpyro.sample("variance", dist.InverseGamma(3, 2)) ** 0.5
        beta = numpyro.sample("beta", dist.Normal(0, 2 * sd).expand([columns]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ beta if columns > 1 else beta[0], sd).expand([rows]).to_event(1))

    return ts.simulator(model, data=["y"]).bind(), lambda y: conjugate_regression(x[None], y)


def autoregression(limits, rows):
    def model():
        phi = numpyro.sample("phi", dist.Uniform(-np.array(limits), np.array(limits)).to_event(1))

        def step(past, _):
            value = numpyro.sample("y", dist.Normal(phi @ past, 1.0))
            return past.at[1:].set(past[:-1]).at[0].set(value), None

        scan(step, np.zeros(len(limits)), None, length=rows)

    def exact(y):
        axes = [
            (np.arange(count) + 0.5) / count * 2 - 1
            for count in [round(8000 ** (0.6 if limits[1:] else 1))] * len(limits)
        ]
        grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(limits)) * limits
        lags = np.stack([np.pad(y, ((0, 0), (k + 1, 0)))[:, :rows] for k in range(len(limits))], -1)
        products = (grid[:, :, None] * grid[:, None]).reshape(len(grid), -1)
        weights = special.softmax(
            (y[:, None] @ lags)[:, 0] @ grid.T - (lags.mT @ lags).reshape(len(y), -1) @ products.T / 2, 1
        )
        return weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)

    return ts.simulator(model, data=["y"]).bind(), exact


CASES = {
    "Beta-Bernoulli, N = 50": lambda: (
        iid(dist.Beta(2, 3), dist.Bernoulli, 50),
        lambda y: moments(stats.beta(2 + y.sum(1), 53 - y.sum(1))),
    ),
    "Gamma-Poisson, N = 100": lambda: (
        iid(dist.Gamma(2, 0.2), dist.Poisson, 100),
        lambda y: moments(stats.gamma(2 + y.sum(1), scale=1 / 100.2)),
    ),
    "Gamma-exponential, N = 2,000": lambda: (
        iid(dist.Gamma(2, 1), dist.Exponential, 2000),
        lambda y: moments(stats.gamma(2002, scale=1 / (1 + y.sum(1)))),
    ),
    "Pareto-uniform, N = 100": lambda: (
        iid(dist.Pareto(1, 3), lambda t: dist.Uniform(0, t), 100),
        lambda y: moments(stats.pareto(103, scale=y.max(1).clip(1))),
    ),
    "Dirichlet-categorical, N = 200": lambda: (
        iid(dist.Dirichlet(np.full(4, 2.0)), dist.Categorical, 200),
        dirichlet,
    ),
    "Normal mean and variance, N = 500": lambda: regression(500, 1),
    "Linear regression, 100 x 4": lambda: regression(100, 4),
    "Linear regression, 300 x 20": lambda: regression(300, 20),
    "AR(1), N = 100": lambda: autoregression([0.99], 100),
    "AR(2), N = 200": lambda: autoregression([0.5, 0.45], 200),
}


def measure(name, quick):
    problem, exact = CASES[name]()
    estimator, seconds = timed(ts.train, problem, num_simulations=2000 if quick else None)
    y = ts.simulate(problem, 500, seed=1).data["y"]
    means, sds = exact(y)
    z = (flatten(estimator.estimate_many(y).point, estimator.support.shapes) - means) / sds
    stages = f"{estimator.first_stage.description}; {estimator.rule.description}"
    return {"model": name, "relative risk": 1 + float((z**2).mean()), "training s": seconds, "chosen": stages}


if __name__ == "__main__":
    warnings.simplefilter("ignore", ts.ReliabilityWarning)
    chosen = options(__doc__)
    names = [name for name in CASES if not chosen.sections or any(part in name for part in chosen.sections)]
    print_table("Relative risk over 500 prior data sets", [measure(name, chosen.quick) for name in names])
    if has_data("the sunspots"):
        sunspots = np.loadtxt(DATA / "sunspot_year.csv", delimiter=",", skiprows=1)[:, -1]
        print(
            "\nYule-Walker AR(9) of the yearly sunspots:",
            ts.summaries.Autoregressive(9)(sunspots)[:9].round(4),
        )
