"""One estimator for a range of sample sizes, against conjugate posteriors and the bound."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import ts_ppl as ts
from ts_ppl.simulation.chunking import joined
from ts_ppl.summaries import Quantiles
from ts_ppl.summaries.block import SIZE
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.sizes import SizedSource
from ts_ppl.two_stage.sources import ModelSource, SimulationPlan

LINEAR = ts.regressors.Linear()


@ts.simulator
def waits(y):
    rate = numpyro.sample("rate", dist.Gamma(3, 2))
    with numpyro.plate("units", len(y)):
        numpyro.sample("y", dist.Exponential(rate), obs=y)


@pytest.fixture(scope="module")
def estimator():
    return ts.train(waits.bind(np.ones(50)), sizes=(10, 3000), num_simulations=60_000)


@pytest.mark.parametrize("size", [10, 47, 3000])
def test_estimates_and_intervals_follow_the_conjugate_posterior(estimator, size):
    rng = np.random.default_rng(size)
    y = rng.exponential(size=(500, size)) / rng.gamma(3, 0.5, (500, 1))
    exact, result = stats.gamma(3 + size, scale=1 / (2 + y.sum(1))), estimator.estimate_many(y)
    assert np.mean(((result.point["rate"] - exact.mean()) / exact.std()) ** 2) < 0.08
    low, high = result.interval(0.9)["rate"]
    assert np.mean(exact.cdf(high) - exact.cdf(low)) == pytest.approx(0.9, abs=0.025)
    assert np.mean(result.status == "atypical") < 0.025


def test_every_ragged_form_gives_the_one_by_one_results(estimator):
    rng = np.random.default_rng(0)
    groups = {f"g{i:02}": rng.exponential(size=size) for i, size in enumerate(rng.integers(10, 60, 30))}
    expected = np.array([estimator.quietly(y).to_pandas().iloc[0, :4] for y in groups.values()], float)
    table = pd.concat({key: pd.Series(y) for key, y in groups.items()}).sample(frac=1, random_state=0)
    batch = waits.bind(np.ones(7)).batch(y=groups)
    for data in (groups, list(groups.values()), table.groupby(level=0), batch):
        results = estimator.estimate_many(data).to_pandas()
        np.testing.assert_allclose(results.iloc[:, :4], expected, rtol=1e-5)
        assert isinstance(data, list) or list(results.index) == list(groups)
    assert estimator.estimate(waits.bind(groups["g03"])).point["rate"] == pytest.approx(expected[3, 0])


def test_sizes_outside_the_range_are_refused_or_invalid(estimator):
    rng = np.random.default_rng(1)
    with pytest.raises(ts.DataError, match=r"10 to 3000 values.*sizes="):
        estimator.estimate(np.ones(9))
    with pytest.warns(ts.ReliabilityWarning, match="3 of 4"):
        result = estimator.estimate_many([rng.exponential(size=n) for n in (0, 3001, 20)] + [-np.ones(20)])
    assert result.status.tolist() == ["invalid", "invalid", "ok", "invalid"]


def test_refine_takes_any_size(estimator):
    y = np.random.default_rng(2).exponential(size=400)
    exact = stats.gamma(403, scale=1 / (2 + y.sum()))
    point = estimator.refine(waits.bind(y), num_simulations=4000).point["rate"]
    assert point == pytest.approx(exact.mean(), abs=0.25 * exact.std())


@pytest.mark.slow
def test_simulated_quantiles_are_those_of_whole_samples():
    source = SizedSource(ModelSource(waits.bind(np.ones(7)), SimulationPlan(0)), (5, 40))
    first_stage = FirstStage(tuple(Quantiles(9).attach(source.context())), source.sizes)
    results = []
    for ranks in (source.shortcuts(first_stage.ranks()), {}):
        parts = [
            np.hstack([first_stage.summarise(chunk, ranks)[0] * chunk["rate"][:, None], chunk[SIZE][:, None]])
            for chunk in source.chunks(0, 6000, ranks)
        ]
        results.append(np.concatenate(parts))
        first = next(source.chunks(5000, 5003, ranks))
        np.testing.assert_allclose(
            first_stage.summarise(first, ranks)[0][0] * first["rate"][0], results[-1][5000, :-1]
        )
    assert (results[0][:, -1] == results[1][:, -1]).all()
    for rows in (results[0][:, -1] < 9, results[0][:, -1] > 25):
        assert stats.ks_2samp(results[0][rows, :-1], results[1][rows, :-1]).pvalue.min() > 1e-3
    assert len(joined(source.chunks(0, 3, source.shortcuts(first_stage.ranks())))["y"]) == 3


@pytest.mark.slow
def test_row_latents_transformed_data_and_a_size_argument():
    @ts.simulator
    def noisy(y, n):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        with numpyro.plate("rows", n):
            level = numpyro.sample("level", dist.Normal(mean, 0.6))
            numpyro.sample("log_y", dist.Normal(level, 0.8), obs=np.log(y))

    estimator = ts.train(noisy.bind(np.ones(12), 12), sizes=(5, 100), regressor=LINEAR, num_simulations=8000)
    data = [np.random.default_rng(n).lognormal(0.5, 1, n) for n in (5, 30, 31, 100)]
    result = estimator.estimate_many(noisy.bind(np.ones(12), 12).batch(y=data, n=[len(y) for y in data]))
    assert list(result.point) == ["mean"]
    for y, point, sd in zip(data, result.point["mean"], result.sd["mean"], strict=True):
        assert point == pytest.approx(np.log(y).sum() / (len(y) + 1), abs=0.3 * sd)
        assert sd == pytest.approx((len(y) + 1) ** -0.5, rel=0.2)


def test_recorded_counts_with_a_function_as_summary():
    rng = np.random.default_rng(0)
    rate = rng.gamma(4, 1, 8000)
    pairs = ts.Simulations({"rate": rate}, {"y": rng.poisson(rate[:, None], (8000, 80))})
    estimator = ts.train(pairs, sizes=(4, 80), summary=np.mean, regressor=LINEAR)
    for y in (np.array([9, 7, 8, 10]), np.tile([2, 3, 4], 20)):
        exact = stats.gamma(4 + y.sum(), scale=1 / (1 + len(y)))
        assert estimator.estimate(y).point["rate"] == pytest.approx(exact.mean(), abs=0.25 * exact.std())
    with pytest.raises(ts.DataError, match="80 rows"):
        ts.train(pairs, sizes=(4, 81))


@pytest.mark.slow
def test_models_and_options_that_cannot_vary_in_size_are_refused():
    def model(y, distribution):
        numpyro.sample("y", distribution(numpyro.sample("mean", dist.Normal(0, 1)), len(y)), obs=y)

    distributions = {
        "covariates": lambda mean, n: dist.Normal(mean * np.linspace(0, 1, n), 1),
        "depends on the number of rows": lambda mean, n: dist.Normal(mean, n**0.5),
        "'y' depends on the number": lambda mean, n: dist.Normal(mean, 1 if n < 100 else 3),
        "'total' depends.*targets=": lambda mean, n: dist.Normal(
            [numpyro.deterministic("total", n * mean), mean][1]
        ),
        "need 24 rows": lambda mean, n: dist.GaussianRandomWalk(abs(mean) + 1, n),
    }
    for cause, distribution in distributions.items():
        with pytest.raises(ts.ModelError, match=cause):
            ts.train(ts.simulator(model).bind(np.ones(40), distribution), sizes=(10, 100))
    problem = waits.bind(np.ones(20))
    for summary in (ts.summaries.Identity(), ts.summaries.Score()):
        with pytest.raises(ts.ModelError, match="tied to one sample size"):
            ts.train(problem, sizes=(10, 100), summary=summary)
    for sizes in (100, (100, 10), (0, 10), (10.5, 20), "ab"):
        with pytest.raises(ValueError, match="sizes must be"):
            ts.train(problem, sizes=sizes)


@pytest.mark.slow
def test_a_batch_whose_design_follows_the_size_is_refused():
    @ts.simulator
    def hits(y, trials):
        numpyro.sample("y", dist.Binomial(trials, numpyro.sample("chance", dist.Beta(2, 2))), obs=y)

    problem = hits.bind(np.ones(30, int), 20)
    estimator = ts.train(problem, sizes=(10, 40), num_simulations=300, regressor=LINEAR)
    with pytest.raises(ts.DataError, match="design"):
        estimator.estimate_many(problem.batch(y=[np.ones(20, int), np.ones(25, int)], trials=[20, 25]))


@pytest.mark.slow
def test_the_largest_size_raises_no_more_false_alarms():
    @ts.simulator
    def level(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Uniform(1, 20))), obs=y)

    estimator, rng = ts.train(level.bind(np.ones(30)), sizes=(5, 30)), np.random.default_rng(0)
    for size in (5, 29, 30):
        result = estimator.estimate_many(rng.uniform(1, 20, (4000, 1)) + rng.normal(size=(4000, size)))
        assert np.mean(result.status == "atypical") < 0.015


@pytest.mark.slow
def test_irish_wind_by_station_and_month(reference_data):
    @ts.simulator
    def speeds(y):
        scale = numpyro.sample("scale", dist.LogUniform(1, 50))
        numpyro.sample("y", dist.Weibull(scale, numpyro.sample("shape", dist.LogUniform(0.5, 10))), obs=y)

    table = pd.read_csv(reference_data / "irish_wind.csv")
    long = table.melt("month", table.columns[3:], "station", "speed")
    exact = pd.read_csv(reference_data / "irish_wind_mle.csv").query("month != 'all'").astype({"month": int})
    exact = exact.set_index(["station", "month"]).sort_index()
    estimator = ts.train(speeds.bind(np.ones(540)), sizes=(400, 700))
    with pytest.warns(ts.ReliabilityWarning, match="atypical"):  # wind is only nearly Weibull
        results = estimator.estimate_many(long[long.speed > 0].groupby(["station", "month"])["speed"]).point
    np.testing.assert_allclose(results["shape"], exact["shape"], rtol=0.03)
    np.testing.assert_allclose(results["scale"], exact["scale_knots"], rtol=0.03)
    with pytest.warns(ts.ReliabilityWarning):
        status = estimator.estimate_many(long.groupby(["station", "month"])["speed"]).status
    np.testing.assert_array_equal(status == "invalid", exact["n_zero_dropped"] > 0)
