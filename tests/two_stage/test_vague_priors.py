"""Default training under priors that put few draws near the data, against closed forms and grids."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import optimize, special, stats

import ts_ppl as ts

pytestmark = pytest.mark.slow


def iid(family, **priors):
    def model(y):
        sample("y", family(*(sample(name, prior) for name, prior in priors.items())).expand([len(y)]), obs=y)

    return ts.simulator(model)


def assert_near(result, name, mean, sd, most=0.25, sd_slack=None):
    assert np.mean(result.status == "ok") >= 0.9
    assert np.sqrt(np.mean(((result.point[name] - mean) / sd) ** 2)) < most
    assert np.median(result.sd[name] / sd) == pytest.approx(1, abs=sd_slack or 0.6 * most)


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


@pytest.mark.parametrize(
    ("prior", "log_prior"),
    [
        (dist.Gamma(0.01, 0.01), lambda rate: 0.01 * (np.log(rate) - rate)),
        (dist.LogNormal(0, 10), lambda rate: -(np.log(rate) ** 2) / 200),
    ],
    ids=["gamma", "lognormal"],
)
def test_counts_near_four_under_other_vague_priors(prior, log_prior):
    y, rate = np.random.default_rng(0).poisson(4, (50, 100)), np.geomspace(2, 8, 500)
    result = ts.train(iid(dist.Poisson, rate=prior).bind(y[0])).estimate_many(y)
    log_density = y.sum(1)[:, None] * np.log(rate) - 100 * rate + log_prior(rate)
    assert_near(result, "rate", *moments(rate, log_density), 0.15, sd_slack=0.35)


def test_data_that_conflict_with_a_tight_prior():
    y = np.random.default_rng(0).exponential(1 / 3, (30, 1000))  # ten prior sds out
    problem = iid(dist.Exponential, rate=dist.Gamma(25, 25)).bind(y[0])
    estimator, exact = ts.train(problem), stats.gamma(1025, scale=1 / (25 + y.sum(1)))
    assert_near(estimator.estimate_many(y), "rate", exact.mean(), exact.std())
    assert_near(estimator.refine(problem), "rate", exact.mean()[0], exact.std()[0], 0.4)


def test_data_far_along_the_tails_of_cauchy_priors():
    y = np.random.default_rng(0).normal(14_000, 13_000, (30, 1000))
    result = ts.train(
        iid(dist.Normal, mu=dist.Cauchy(0, 2.5), s=dist.HalfCauchy(25)).bind(y[0])
    ).estimate_many(y)
    mu, s = np.meshgrid(np.linspace(10_000, 18_000, 150), np.linspace(11_000, 15_000, 150))
    squares = y.var(1)[:, None, None] + (y.mean(1)[:, None, None] - mu) ** 2
    log_density = -1002 * np.log(s) - 500 * squares / s**2 - 2 * np.log(mu)
    assert_near(result, "mu", *moments(mu, log_density))
    assert_near(result, "s", *moments(s, log_density))


def test_intervals_follow_a_posterior_that_keeps_the_priors_heavy_tail():
    y, df = np.random.default_rng(0).standard_t(5, (30, 20)), np.geomspace(0.1, 1e6, 1000)
    estimator = ts.train(iid(dist.StudentT, df=dist.HalfCauchy(10)).bind(y[0]))
    log_density = stats.t.logpdf(y[..., None], df).sum(1) + np.log(df) - np.log1p(df**2 / 100)
    reached = special.softmax(log_density, axis=1).cumsum(1)
    for prob in (0.5, 0.9):
        ends = estimator.estimate_many(y).interval(prob)["df"]
        for end, level in zip(ends, ((1 - prob) / 2, (1 + prob) / 2), strict=True):
            scores = special.ndtri(reached[np.arange(30), df.searchsorted(end)])
            assert np.sqrt(np.mean((scores - special.ndtri(level)) ** 2)) < 0.3


def test_ordered_cutpoints_are_as_precise_as_by_maximum_likelihood():
    rng, truth = np.random.default_rng(0), np.array([1.0, -1.0, 0.5])
    x = rng.normal(size=240)
    y = truth[1:].searchsorted(truth[0] * x + rng.logistic(size=(60, 240)))

    def model(y):
        prior = dist.TransformedDistribution(
            dist.Normal(0, 3).expand([2]), dist.transforms.OrderedTransform()
        )
        sample("y", dist.OrderedLogistic(sample("slope", dist.Normal()) * x, sample("cuts", prior)), obs=y)

    def deviance(point, y):
        cuts = np.r_[-np.inf, point[1:], np.inf]
        return -np.log(np.diff(special.expit(cuts[[y, y + 1]] - point[0] * x), axis=0)).sum()

    point = ts.train(ts.simulator(model).bind(y[0])).estimate_many(y).point
    efficient = np.array([optimize.minimize(deviance, truth, row, method="Nelder-Mead").x for row in y])
    errors = np.column_stack([point["slope"], point["cuts"]]) - truth
    np.testing.assert_array_less(np.square(errors).mean(0), 1.2 * np.square(efficient - truth).mean(0))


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
