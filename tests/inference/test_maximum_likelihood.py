import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from inference_models import (
    censored,
    flat_normal,
    lifetime_data,
    lifetimes,
    located,
    regression,
    regression_data,
    squared,
    summed,
)
from scipy import stats

import ts_ppl as ts


def atypical(problem, match):
    with pytest.warns(ts.ReliabilityWarning, match=match):
        fit = ts.mle(problem)
    assert fit.status == "atypical"
    return fit


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1e9, 1), (1e-9, 1e-10)])
def test_the_normal_closed_form_at_any_scale(centre, spread):
    y = centre + spread * np.random.default_rng(0).normal(size=50)
    fit, sigma = ts.mle(flat_normal.bind(y)), y.std()
    assert fit.status == "ok"
    assert abs(fit.point["mu"] - y.mean()) < 1e-4 * sigma
    np.testing.assert_allclose(fit.point["sigma"], sigma, rtol=1e-5)
    np.testing.assert_allclose([fit.sd["mu"], fit.sd["sigma"]], sigma / np.sqrt([50, 100]), rtol=2e-3)
    np.testing.assert_allclose(fit.interval(0.95)["sigma"], sigma * np.exp([-0.196, 0.196]), rtol=1e-3)


def test_the_prior_has_no_pull():
    y = np.random.default_rng(0).normal(30, 1, 20)
    for spread in (0.1, 1e-4):
        fit = ts.mle(located.bind(y, 0.0, spread))
        assert [fit.point["m"], fit.sd["m"]] == pytest.approx([y.mean(), 20**-0.5], rel=1e-4)


@pytest.mark.parametrize(
    ("failures", "survivors", "shape", "scale"),
    [
        ([1, 2, 3, 4, 5], [6] * 100, 1.2155, 71.83),
        ([2] + [8] * 9 + [9] * 5 + [20] * 10, [20] * 75, 1.8094, 40.07),
    ],
)
@pytest.mark.slow
def test_heavily_censored_fits(failures, survivors, shape, scale):
    time = np.array(failures + survivors, float)
    fit = ts.mle(censored.bind(time, np.arange(len(time)) >= len(failures)))
    assert [fit.point["shape"], fit.point["scale"]] == pytest.approx([shape, scale], rel=2e-4)


@pytest.mark.parametrize(
    ("file", "columns", "shape", "scale"),
    [
        ("shock_absorbers", ("km", "failed"), 3.1605, 27719),
        ("generator_fans", ("hours", "status"), 1.0584, 26296.8),
    ],
)
def test_published_censored_fits(reference_data, file, columns, shape, scale):
    table = pd.read_csv(reference_data / f"{file}.csv")
    fit = ts.mle(censored.bind(table[columns[0]], table[columns[1]] == 0))
    assert [fit.point["shape"], fit.point["scale"]] == pytest.approx([shape, scale], rel=2e-4)


def test_published_standard_errors(reference_data):
    @ts.simulator
    def maxima(y):
        loc, scale = numpyro.sample("loc", dist.Normal(0, 10)), numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("y", ts.distributions.GEV(loc, scale, numpyro.sample("xi", dist.Normal())), obs=y)

    table = ts.mle(maxima.bind(pd.read_csv(reference_data / "port_pirie.csv")["SeaLevel"])).to_pandas()
    np.testing.assert_allclose(table["estimate"], [3.8747, 0.1980, -0.0501], atol=1e-4)
    np.testing.assert_allclose(table["sd"], [0.0279, 0.0202, 0.0983], atol=1e-4)


def test_many_parameters():
    x, y = regression_data(20)
    fit = ts.mle(regression.bind(x, y))
    np.testing.assert_allclose(fit.point["beta"], np.linalg.lstsq(x, y)[0], atol=1e-6)
    np.testing.assert_allclose(fit.sd["beta"], np.diag(np.linalg.inv(x.T @ x)) ** 0.5, rtol=1e-4)


def test_a_batch_matches_scipy_and_marks_its_invalid_member():
    y = lifetime_data(0, 12, 23)
    y[3, 0] = np.nan
    with pytest.warns(ts.ReliabilityWarning, match="1 of 12") as caught:
        fit = ts.mle(lifetimes.bind(y[0]).batch(y=y))
    assert len(caught) == 1
    assert fit.status.tolist() == ["ok"] * 3 + ["invalid"] + ["ok"] * 8
    assert fit.to_pandas().iloc[3, :-1].isna().all()
    low, high = fit.interval()["b10"]
    for i in (0, 4, 11):
        shape, _, scale = stats.weibull_min.fit(y[i], floc=0)
        assert [fit.point["shape"][i], fit.point["scale"][i]] == pytest.approx([shape, scale], rel=1e-4)
        assert low[i] < stats.weibull_min.ppf(0.1, shape, scale=scale) < high[i]


@pytest.mark.slow
def test_the_maximum_may_lie_on_a_kink():
    @ts.simulator
    def laplace(y):
        loc, scale = numpyro.sample("loc", dist.Normal(0, 5)), numpyro.sample("scale", dist.HalfNormal(5))
        numpyro.sample("y", dist.Laplace(loc, scale), obs=y)

    for seed in range(6):
        y = np.random.default_rng(seed).laplace(1, 2, 200 + seed % 2)
        fit, scale = ts.mle(laplace.bind(y)), np.abs(y - np.median(y)).mean()
        assert np.abs(y - fit.point["loc"]).mean() == pytest.approx(scale, rel=1e-6)
        assert fit.point["scale"] == pytest.approx(scale, rel=1e-3)
        assert fit.sd["loc"] == pytest.approx(scale / 200**0.5, rel=0.45)


def test_a_maximum_beyond_the_prior_is_a_boundary():
    y = 10 * lifetime_data(0, 23)
    fit = atypical(lifetimes.bind(y), "boundary.*'scale'")
    assert fit.point["scale"] == pytest.approx(200, rel=1e-5)
    assert fit.point["shape"] == pytest.approx(stats.weibull_min.fit(y, floc=0, fscale=200)[0], rel=1e-3)
    assert np.isnan(fit.sd["scale"])


def test_a_singular_information_matrix_is_named():
    y = np.random.default_rng(0).normal(2, 1, 500)
    fit = atypical(summed.bind(y), "singular.*'a', 'b',")
    assert fit.point["total"] == pytest.approx(y.mean(), abs=1e-4)
    assert fit.sd["total"] == pytest.approx(500**-0.5, rel=0.01)
    assert fit.interval()["a"] == (-np.inf, np.inf)


@pytest.mark.slow
def test_a_curved_ridge_is_named():
    @ts.simulator
    def product(y):
        a, b = numpyro.sample("a", dist.Uniform(0, 5)), numpyro.sample("b", dist.Normal(1, 2))
        numpyro.sample("y", dist.Normal(a * b, numpyro.sample("sigma", dist.HalfNormal(2))), obs=y)

    y = np.random.default_rng(0).normal(2, 1, (60, 500))
    with pytest.warns(ts.ReliabilityWarning, match="60 of 60"):
        fit = ts.mle(product.bind(y[0]).batch(y=y))
    assert all("flat in 'a', 'b', so" in reason for reason in fit.reasons.values())
    np.testing.assert_allclose(fit.sd["sigma"], y.std(1) / 1000**0.5, rtol=0.02)


def test_equal_maxima_are_named():
    fit = atypical(squared.bind(np.full(20, 4.0), 1.0), "several equal maxima")
    assert abs(fit.point["m"]) == pytest.approx(2, rel=1e-5)


@pytest.mark.slow
def test_likelihoods_without_a_maximum():
    @ts.simulator
    def separated(x, y):
        beta = numpyro.sample("beta", dist.Normal(0, 2).expand([2]))
        numpyro.sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * x), obs=y)

    x = np.linspace(-1, 1, 20)
    atypical(separated.bind(x, x > 0.3), "infinite|no maximum")
    atypical(flat_normal.bind(np.full(50, 2.0)), "no maximum|boundary")


def test_random_effects_are_refused():
    @ts.simulator
    def hierarchy(y):
        effects = numpyro.sample("effects", dist.Normal(numpyro.sample("mu", dist.Normal()), 1).expand([2]))
        numpyro.sample("y", dist.Normal(jnp.repeat(effects, 5), 1), obs=y)

    with pytest.raises(ts.ModelError, match="'effects' is a random effect"):
        ts.mle(hierarchy.bind(np.arange(10.0)))


@pytest.mark.slow
def test_the_mle_and_the_bound_agree_on_what_is_a_random_effect():
    def model(y):
        with numpyro.plate("groups", 2):
            means = numpyro.sample("means", dist.Normal(0, 10))
        numpyro.sample(
            "y", dist.Normal(jnp.repeat(means, 20), numpyro.sample("sd", dist.HalfNormal(9))), obs=y
        )

    y, at = np.arange(40.0) % 25, {"means": [0, 1], "sd": 2}
    fixed, nuisance = ts.simulator(model).bind(y), ts.simulator(model, targets=["sd"]).bind(y)
    np.testing.assert_allclose(ts.mle(fixed).point["means"], y.reshape(2, 20).mean(1), rtol=1e-4)
    assert ts.crlb(fixed, at).variance["sd"] == pytest.approx(4 / 80)
    for method in (ts.mle, lambda problem: ts.crlb(problem, at)):
        with pytest.raises(ts.ModelError, match="'means' is a random effect"):
            method(nuisance)
