"""Default training on censored and rounded data, against the bound and SciPy's censored fit."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ts_ppl as ts


@ts.simulator
def life_test(y, record):
    scale = numpyro.sample("scale", dist.Uniform(2, 10))
    numpyro.sample("y", record(dist.Weibull(scale, numpyro.sample("shape", dist.Uniform(1, 5)))), obs=y)


@pytest.mark.slow
def test_half_censored_lifetimes_reach_the_bound():
    problem = life_test.bind(
        np.ones(1000), lambda distribution: ts.distributions.Censored(distribution, high=4.0)
    )
    truth = {"scale": 4 / np.log(2) ** 0.5, "shape": 2.0}
    y = (truth["scale"] * np.random.default_rng(0).weibull(2, (3000, 1000))).clip(max=4)
    result = ts.train(problem, num_simulations=40_000).estimate_many(y)
    for name, bound in ts.crlb(problem, truth).variance.items():
        assert np.mean((result.point[name] - truth[name]) ** 2) < 1.2 * bound
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(y[0], y[0] == 4), floc=0)
    assert result.point["shape"][0] == pytest.approx(shape, abs=0.5 * result.sd["shape"][0])
    assert result.point["scale"][0] == pytest.approx(scale, abs=0.5 * result.sd["scale"][0])


@pytest.mark.slow
def test_coarsely_rounded_lifetimes_with_zeros_reach_the_bound():
    problem = life_test.bind(np.ones(500), lambda distribution: ts.distributions.Rounded(distribution, 1.0))
    truth = {"scale": 4.0, "shape": 1.5}
    y = np.round(4 * np.random.default_rng(0).weibull(1.5, (2000, 500)))
    result = ts.train(problem, num_simulations=30_000).estimate_many(y)
    for name, bound in ts.crlb(problem, truth).variance.items():
        assert np.mean((result.point[name] - truth[name]) ** 2) < 1.25 * bound
