"""Estimators for series that are written with shifted arrays, and for data sets of several lengths."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import signal, stats

import ts_ppl as ts
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.series.given_start import ConditionalLeastSquares

LINEAR = {"regressor": ts.regressors.Linear(), "num_simulations": 6000}


@ts.simulator
def autoregression(y, noise=1.0):
    sample("y", dist.Normal(sample("phi", dist.Uniform(-0.9, 0.9)) * y[:-1], noise), obs=y[1:])


def series(count, length, rng):
    """With first values of their own."""
    shocks = rng.normal(size=(count, length)) * np.r_[2, np.ones(length - 1)]
    return np.array([signal.lfilter([1], [1, -rng.uniform(-0.9, 0.9)], each) for each in shocks])


def distance(result, y):
    """The rms distance from the exact posterior mean, in its standard deviations."""
    sd = np.sum(y[:, :-1] ** 2, 1) ** -0.5
    centre = np.sum(y[:, 1:] * y[:, :-1], 1) * sd**2
    exact = stats.truncnorm((-0.9 - centre) / sd, (0.9 - centre) / sd, centre, sd)
    return np.sqrt(np.mean(((result.point["phi"] - exact.mean()) / exact.std()) ** 2))


def test_whole_series_with_other_first_values_get_their_own_posterior(tmp_path):
    y, problem = series(200, 40, np.random.default_rng(0)), autoregression.bind(np.zeros(40))
    ts.train(problem, **LINEAR).save(tmp_path / "file")
    estimator = ts.load(tmp_path / "file")
    result = estimator.estimate_many(y)
    assert distance(result, y) < 0.25
    assert estimator.estimate(autoregression.bind(y[0])).point["phi"] == pytest.approx(result.point["phi"][0])
    for batch in (problem.batch(y=y[:2]), problem.batch(y=y[:2], noise=[1.0, 1.0])):
        np.testing.assert_allclose(estimator.estimate_many(batch).point["phi"], result.point["phi"][:2], 1e-5)
    with pytest.raises(ts.DataError, match="another design"):
        estimator.estimate(autoregression.bind(y[0], 1.5))
    with pytest.raises(ts.DataError, match=r"shape \(39,\).*takes \(40,\)"):
        estimator.estimate(y[0, 1:])


@pytest.mark.slow
def test_a_cache_knows_the_first_values_and_not_the_others(tmp_path):
    first = ts.simulate(autoregression.bind(np.zeros(40)), 10, cache=tmp_path)
    again = ts.simulate(autoregression.bind(np.arange(40.0)), 10, cache=tmp_path)
    np.testing.assert_array_equal(first.data["y"], again.data["y"])
    with pytest.raises((ts.ModelError, ts.DataError, ValueError), match="loc of site 'y'"):
        ts.simulate(autoregression.bind(np.ones(40)), 10, cache=tmp_path)


@pytest.mark.slow
def test_one_estimator_serves_series_of_many_lengths():
    estimator, rng = (
        ts.train(autoregression.bind(np.zeros(40)), sizes=(30, 1100), **LINEAR),
        np.random.default_rng(0),
    )
    for length in (30, 1100):
        y = series(200, length, rng)
        assert distance(result := estimator.estimate_many(y), y) < 0.3
    assert estimator.estimate(autoregression.bind(y[0])).point["phi"] == pytest.approx(result.point["phi"][0])


@pytest.mark.slow
def test_a_series_that_reads_its_length_or_has_covariates_keeps_its_size():
    def walk(y, drift):
        step = sample("step", dist.Normal())
        scan(
            lambda last, row: (sample("y", dist.Normal(last + step * row[1]), obs=row[0]), None),
            0.0,
            (y, drift(len(y))),
        )

    for drift, cause in [
        (lambda n: jnp.ones(n) / n, "depends on the number of rows"),
        (np.arange, "covariates"),
    ]:
        with pytest.raises(ts.ModelError, match=cause):
            ts.train(ts.simulator(walk).bind(np.zeros(40), drift), sizes=(30, 60))


@pytest.mark.slow
def test_sites_of_different_lengths_vary_separately():
    @ts.simulator
    def two_samples(a, b):
        mean = sample("mean", dist.Normal())
        sample("a", dist.Normal(mean), obs=a)
        sample("b", dist.Normal(mean, 2), obs=b)

    estimator = ts.train(two_samples.bind(np.zeros(10), np.zeros(12)), sizes=(5, 60), num_simulations=20_000)
    rng, lengths = np.random.default_rng(0), [(6, 50), (50, 6), (20, 20)] * 100
    sets = [
        {"a": rng.normal(m, 1, i), "b": rng.normal(m, 2, j)}
        for (i, j), m in zip(lengths, rng.normal(size=300), strict=True)
    ]
    precision = 1 + np.array(lengths) @ [1, 0.25]
    exact = np.array([each["a"].sum() + each["b"].sum() / 4 for each in sets]) / precision
    result = estimator.estimate_many(sets)
    assert np.mean((result.point["mean"] - exact) ** 2 * precision) < 0.35**2
    np.testing.assert_allclose((result.sd["mean"] * precision**0.5).reshape(-1, 3).mean(0), 1, rtol=0.3)
    assert estimator.estimate(two_samples.bind(**sets[2])).point["mean"] == pytest.approx(
        result.point["mean"][2], 1e-5
    )


def test_the_summary_is_least_squares_drawn_towards_the_intercepts_prior():
    y = 50 + np.random.default_rng(0).normal(size=60).cumsum()
    design = np.column_stack([y[2:-1], y[1:-2], y[:-3], np.ones(57)])
    noise = np.linalg.lstsq(design, y[3:])[1][0] / 57
    precision = design.T @ design / noise + np.diag([0, 0, 0, 1 / 4])
    mean = np.linalg.solve(precision, design.T @ y[3:] / noise + [0, 0, 0, 1 / 4])
    summary = ConditionalLeastSquares(3, np.array([1.0, 4.0])).reduce(y[None, None], Block(("y",), 60))[0]
    np.testing.assert_allclose(summary[:5], [*mean, np.log(noise) / 2], rtol=1e-6)
    sums = np.array([[0, 0, 0, 1], [1, 1, 1, 0]])
    np.testing.assert_allclose(
        np.exp(2 * summary[8:10]), np.diag(sums @ np.linalg.solve(precision, sums.T)), 1e-6
    )
