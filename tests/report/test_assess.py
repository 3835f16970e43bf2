import io
import tracemalloc
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ts_ppl as ts


@pytest.fixture(scope="module")
def problem(gaussian):
    return gaussian.bind(np.zeros(4))


@pytest.fixture(scope="module")
def at_points(problem, shrunken):
    points = [{problem.targets[0]: value} for value in (0, 3)]
    return ts.assess(problem, {"mean": shrunken(0), "_bayes": shrunken(1)}, at=points, repeats=4000)


@pytest.fixture(scope="module")
def over_prior(problem, shrunken):
    return ts.assess(problem, {"bayes": shrunken(1), "shifted": shrunken(1, 0.5)}, prob=0.8)


def test_errors_at_points_match_their_closed_forms(at_points):
    table = at_points.table
    assert table[["method", "point", "truth"]].values.tolist() == [
        [method, point, truth] for method in ("mean", "_bayes") for point, truth in enumerate((0, 3))
    ]
    bias, variance = np.array([0, 0, 0, -0.6]), np.array([0.25, 0.25, 0.16, 0.16])
    assert (abs(table["bias"] - bias) < 4 * table["bias_se"]).all()
    assert (abs(table["mse"] - bias**2 - variance) < 4 * table["mse_se"]).all()
    np.testing.assert_allclose(
        table["mse_se"], np.sqrt((2 * variance**2 + 4 * variance * bias**2) / 4000), rtol=0.12
    )
    np.testing.assert_allclose(table["crlb"], 0.25)
    np.testing.assert_allclose(table["mse_over_crlb"], 4 * table["mse"])
    half = stats.norm.ppf(0.95) / np.sqrt([4, 4, 5, 5])
    error = stats.norm(bias, np.sqrt(variance))
    np.testing.assert_allclose(table["width"], 2 * half)
    np.testing.assert_allclose(table["coverage"], error.cdf(half) - error.cdf(-half), atol=0.025)


def test_over_the_prior_the_posterior_mean_is_calibrated_and_a_shifted_one_is_not(over_prior):
    bayes = over_prior.table.iloc[0]
    assert bayes["mse"] == pytest.approx(0.2, abs=4 * bayes["mse_se"])
    assert bayes["coverage"] == pytest.approx(0.8, abs=0.04)
    assert bayes["crlb"] == pytest.approx(0.25)
    assert np.isnan(bayes["truth"])
    uniformity = over_prior.trials.groupby("method")["level"].agg(lambda u: stats.kstest(u, "uniform").pvalue)
    assert uniformity["shifted"] < 1e-6 < 0.01 < uniformity["bayes"]


@pytest.mark.slow
def test_the_seed_fixes_the_draws_and_they_are_not_those_of_simulate(problem, shrunken, over_prior):
    truth = ts.assess(problem, shrunken(1)).trials["truth"]
    np.testing.assert_array_equal(truth, over_prior.trials["truth"][:1000])
    assert not np.isin(truth, ts.simulate(problem, 1000).params[problem.targets[0]]).any()


@pytest.mark.parametrize("plot", ["plot_recovery", "plot_risk", "plot_calibration"])
def test_plots_and_tables_show_names_as_text(at_points, over_prior, plot):
    for assessment in (at_points, over_prior):
        figure = getattr(assessment, plot)()
        figure.savefig(io.BytesIO(), dpi=30)
        assert figure.axes[0].get_title().startswith(r"<b>μ/\$x^\$")
        assert "<b>μ/$x^$" in repr(assessment)
        assert "&lt;b&gt;μ" in assessment._repr_html_()
    with pytest.raises(ValueError, match="Choose from"):
        getattr(at_points, plot)(["other"])


@pytest.mark.slow
def test_memory_holds_a_chunk_of_data_not_all_of_them(gaussian, shrunken):
    problem = gaussian.bind(np.zeros(100_000))
    seen = []

    class Watched(shrunken):
        def estimate_many(self, data):
            seen.append(data["y"].nbytes)
            return super().estimate_many(data)

    tracemalloc.start()
    table = ts.assess(problem, {"mean": Watched(0)}, at={problem.targets[0]: 1}, repeats=200).table
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(seen) == 160e6 > 8 * max(peak, *seen)
    assert table["mse_over_crlb"][0] == pytest.approx(1, abs=0.35)


def test_failures_are_counted_and_announced(problem, shrunken):
    class Patchy(shrunken):
        def estimate_many(self, data):
            estimate = super().estimate_many({"y": np.where(data["y"][:, :1] > 0, np.nan, data["y"])})
            return replace(estimate, status=np.where(data["y"][:, 0] > 0, "invalid", "ok"))

    with pytest.warns(ts.ReliabilityWarning, match="'patchy' gave no estimate"):
        row = ts.assess(problem, {"patchy": Patchy(1)}).table.iloc[0]
    assert row["failed"] == row["flagged"] == pytest.approx(0.5, abs=0.06)
    assert row["coverage"] == pytest.approx(0.9, abs=0.05)


def test_a_likelihood_method_is_assessed_on_the_same_data(problem, shrunken):
    table = ts.assess(problem, {"mean": shrunken(0), "MLE": ts.mle}, repeats=50).table
    np.testing.assert_allclose(*table[["bias", "mse", "width"]].to_numpy(), rtol=1e-3)


@pytest.mark.slow
def test_a_trained_estimator_is_assessed_where_no_bound_exists():
    @ts.simulator
    def tanks(y, most=10):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Uniform(1, most))), obs=y)

    problem = tanks.bind(np.full(50, 0.5))
    estimator = ts.train(problem, num_simulations=5000)
    assessment = ts.assess(problem, {"default": estimator}, at=[{"top": 5}])
    assert assessment.table["crlb"].isna().all()
    assert "support that depends" in repr(assessment)
    assert "another" not in repr(assessment)
    assert "another" in ts.assess(tanks.bind(np.full(50, 0.5), 9), estimator, repeats=2).notes[0]
    assert assessment.table["mse"][0] == pytest.approx(
        25 / (50 * 52), rel=0.35
    )  # the best unbiased estimator's


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"estimators": {}}, ValueError, "empty"),
        ({"estimators": [1]}, TypeError, "dict"),
        ({"estimators": {"a": 3}}, TypeError, "'a'"),
        ({"at": []}, ValueError, "empty"),
        ({"at": [{"other": 1}]}, ts.ModelError, "'other'"),
        ({"repeats": 1}, ValueError, "repeats"),
        ({"repeats": 10**12}, ValueError, "GB"),
        ({"prob": 90}, ValueError, "prob"),
    ],
)
def test_bad_requests_are_explained(problem, shrunken, options, error, message):
    with pytest.raises(error, match=message):
        ts.assess(problem, **{"estimators": {"mean": shrunken(0)}} | options)
