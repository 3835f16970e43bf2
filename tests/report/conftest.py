from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ts_ppl as ts

NAME = "<b>μ/$x^$"  # markup, a path and a broken formula in one


@dataclass
class Shrunken:
    """``sum(y) / (size + shrinkage) + shift``, whose errors are known. Shrinkage 1 is the posterior mean."""

    shrinkage: float
    shift: float = 0.0

    def estimate(self, problem):
        return self.estimate_many(problem.observed)

    def estimate_many(self, data):
        precision = data["y"].shape[-1] + self.shrinkage
        mean = np.asarray(data["y"].sum(-1) / precision + self.shift)
        sd = np.full(mean.shape, precision**-0.5)
        status = np.full(mean.shape, "ok")[()]
        return ts.Estimate(
            {NAME: mean}, {NAME: sd}, status, "formula", lambda p: {NAME: stats.norm.interval(p, mean, sd)}
        )


@pytest.fixture(scope="session")
def shrunken():
    return Shrunken


@pytest.fixture(scope="session")
def gaussian():
    """A standard normal mean under unit noise."""

    @ts.simulator
    def gaussian(y):
        mean = numpyro.sample(NAME, dist.Normal())
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mean), obs=y)

    return gaussian


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
