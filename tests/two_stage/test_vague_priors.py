"""Default training under priors that put few draws near the data, against closed forms and grids."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import ts_ppl as ts

pytestmark = pytest.mark.slow


def iid(family, **priors):
    def model(y):
        sample("y", family(*(sample(name, prior) for name, prior in priors.items())).expand([len(y)]), obs=y)

    return ts.simulator(model)


def assert_near(result, name, mean, sd, most=0.25):
    assert np.mean(result.status == "ok") >= 0.9
    assert np.sqrt(np.mean(((result.point[name] - mean) / sd) ** 2)) < most
    assert np.median(result.sd[name] / sd) == pytest.approx(1, abs=0.6 * most)


def moments(values, log_density):
    """The mean and the sd of ``values`` on a grid, for each data set along the first axis."""
    masses = special.softmax(log_density.reshape(len(log_density), -1), axis=1)
    mean = masses @ values.ravel()
    return mean, np.sqrt(masses @ values.ravel() ** 2 - mean**2)


def test_a_bugs_prior_serves_ordinary_counts_and_zeros_though_a_placeholder_is_bound(tmp_path):
    estimator = ts.train(iid(dist.Poisson, rate=dist.Gamma(0.001, 0.001)).bind(np.zeros(100)))
    for rate in (0.2, 4, 300):
        y = np.random.default_rng(0).poisson(rate, (50, 100))
        exact = stats.gamma(0.001 + y.sum(1), scale=1 / 100.001)
        assert_near(estimator.estimate_many(y), "rate", exact.mean(), exact.std())
    zeros = estimator.estimate(np.zeros(100))
    assert zeros.point["rate"] == pytest.approx(1e-5, abs=1e-5)
    assert zeros.interval(0.9)["rate"][1] < 1e-15
    estimator.save(tmp_path / "file")
    np.testing.assert_equal(ts.load(tmp_path / "file").estimate_many(y).sd, estimator.estimate_many(y).sd)


def test_two_vague_priors_with_overflow_and_data_on_a_scale_of_their_own():
    y = np.random.default_rng(0).beta(2, 5, (30, 100))
    vague = dist.LogNormal(0, 10)
    result = ts.train(iid(dist.Beta, a=vague, b=vague).bind(y[0])).estimate_many(y)
    a, b = np.meshgrid(np.geomspace(0.5, 8, 150), np.geomspace(1, 20, 150))
    sums = (np.log(values).sum(1)[:, None, None] for values in (y, 1 - y))
    log_density = a * next(sums) + b * next(sums) - 100 * special.betaln(a, b)
    log_density -= (np.log(a) ** 2 + np.log(b) ** 2) / 200
    assert_near(result, "a", *moments(a, log_density))
    assert_near(result, "b", *moments(b, log_density))


def test_sizes_from_two_rows_leave_the_scale_learnable():
    y = np.random.default_rng(0).normal(3, 2, (50, 50))
    problem = iid(dist.Normal, mu=dist.Normal(0, 1000), s=dist.HalfCauchy(5)).bind(np.ones(50))
    result = ts.train(problem, sizes=(2, 200), num_simulations=40_000).estimate_many(y)
    s = np.linspace(0.5, 6, 500)
    mean, sd = moments(s, -49 * np.log(s) - 25 * y.var(1)[:, None] / s**2 - np.log1p(s**2 / 25))
    assert_near(result, "s", mean, sd, 0.4)
    assert_near(result, "mu", y.mean(1), np.hypot(mean, sd) / 50**0.5, 0.4)


def test_collinear_coefficients_far_out_in_the_prior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1)) + 0.05 * rng.normal(size=(500, 8))
    y = x @ np.r_[6, -6, 6, rng.normal(size=5)] + 0.05 * rng.normal(size=500)

    def model(y):
        sample("y", dist.Normal(x @ sample("b", dist.Normal().expand([8])), 0.05), obs=y)

    problem = ts.simulator(model).bind(y)
    covariance = np.linalg.inv(x.T @ x / 0.05**2 + np.eye(8))
    estimator = ts.train(problem)
    for result in (estimator.estimate(problem), estimator.refine(problem)):
        assert_near(result, "b", covariance @ x.T @ y / 0.05**2, np.diag(covariance) ** 0.5)


def test_an_angle_is_estimated_across_the_cut_in_either_convention():
    y = np.array([2.7, -2.7, 2.9, -2.9, 3.1, -3.1])
    problem = iid(lambda mu: dist.VonMises(mu, 6.0), mu=dist.VonMises(0, 0.01)).bind(y)
    estimator = ts.train(problem, num_simulations=20_000)
    for values in (y, y % (2 * np.pi)):
        result = estimator.estimate(values)
        low, high = result.interval(0.9)["mu"]
        assert abs(result.point["mu"]) == pytest.approx(np.pi, abs=0.03)
        assert result.sd["mu"] == pytest.approx(0.172, rel=0.1)
        assert low < result.point["mu"] < high < low + 0.65
    assert estimator.validation.loc["mu", "rmse"] < 0.19


def test_a_cache_serves_other_bound_data_and_a_sharp_beta_prior_keeps_its_coverage(tmp_path):
    model = iid(dist.Bernoulli, p=dist.Beta(0.01, 0.01))
    y = np.random.default_rng(0).binomial(1, np.r_[0.3, 0, 1, np.linspace(0.1, 0.9, 40)][:, None], (43, 50))
    estimator = ts.train(model.bind(np.zeros(50)), cache=tmp_path)
    files = set(tmp_path.iterdir())
    exact = stats.beta(0.01 + y.sum(1), 0.01 + 50 - y.sum(1))
    result = ts.train(model.bind(y[0]), cache=tmp_path).estimate_many(y)
    assert files < set(tmp_path.iterdir())
    for each in (result, estimator.estimate_many(y)):
        assert_near(each, "p", exact.mean(), exact.std())
        low, high = each.interval(0.9)["p"]
        assert np.median(exact.cdf(high) - exact.cdf(low)) == pytest.approx(0.9, abs=0.03)
