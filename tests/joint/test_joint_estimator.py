"""``joint=True`` on a regression with a conjugate posterior, through every public call."""

import pickle
from dataclasses import replace

import arviz_stats
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from joint_models import X, Y, assert_like_line_posterior, boxed_line, line, line_posterior

import ts_ppl as ts
from ts_ppl.regressors.base import Examples
from ts_ppl.regressors.density.coverage import Coverage


@pytest.fixture(scope="module")
def problem():
    return line.bind(X, Y)


@pytest.fixture(scope="module")
def estimator(problem):
    return ts.train(problem, joint=True, num_simulations=8000)


def test_draws_follow_the_conjugate_posterior(estimator, problem):
    posterior = estimator.posterior(problem)
    assert (posterior.method, posterior.reliable, posterior.draws["b"].shape) == (
        "amortised",
        True,
        (4000, 2),
    )
    assert np.ptp(posterior.weights) == 0
    assert_like_line_posterior(posterior.draws["b"], Y)
    np.testing.assert_allclose(posterior.draws["growth"], np.exp(posterior.draws["b"] @ [1, 2]), rtol=1e-12)
    assert "joint posterior" in repr(estimator)


def test_point_estimates_are_those_without_it(estimator, problem):
    plain = ts.train(problem, num_simulations=8000)
    np.testing.assert_equal(estimator.estimate(Y).point, plain.estimate(Y).point)
    with pytest.raises(ts.ModelError, match="joint=True"):
        plain.posterior(Y)


def test_any_loss_and_arviz(estimator, problem):
    posterior, (mean, covariance) = estimator.posterior(problem), line_posterior(Y)
    best = posterior.minimize(lambda estimate, truth: ((estimate["b"] - truth["b"]) ** 4).sum())
    np.testing.assert_array_less(np.abs(best["b"] - mean), 0.15 * np.diag(covariance) ** 0.5)
    tree = posterior.to_datatree()
    assert tree["posterior"]["b"].dims == ("chain", "draw", "term")
    np.testing.assert_array_equal(tree["observed_data"]["y"], Y)
    assert arviz_stats.summary(estimator.posterior(Y).to_datatree())["ess_bulk"].min() > 3000
    with pytest.raises(ts.ModelError, match=r"ts\.posterior"):
        posterior.to_datatree(log_likelihood=True)


def test_a_batch_keeps_its_labels_and_marks_what_is_unusable(estimator, problem):
    groups = {"a": Y, "hole": np.where(X > 2, np.nan, Y), "b": -Y, "noisy": Y + 9 * (-1) ** np.arange(12)}
    with pytest.warns(ts.ReliabilityWarning):
        many = estimator.posterior_many(problem.batch(y=groups), num_draws=3000)
    assert many.draws["b"].shape == (4, 3000, 2)
    assert many.to_pandas()["reliable"].to_dict() == {"a": True, "hole": False, "b": True, "noisy": False}
    assert np.isnan(many.draws["growth"][1]).all()
    assert "unlike the simulations" in many.reason[3]
    assert_like_line_posterior(many.draws["b"][2], -Y)
    assert many.to_datatree()["posterior"]["dataset"].values.tolist() == list(groups)
    with pytest.raises(ts.DataError, match="NaN"):
        estimator.posterior(groups["hole"])
    with pytest.warns(ts.ReliabilityWarning, match="unlike the simulations"):
        assert not estimator.posterior(groups["noisy"]).reliable


def test_a_file_draws_the_same_without_compiling(estimator, tmp_path, caplog):
    expected = estimator.posterior(Y, seed=3).draws
    estimator.save(tmp_path / "joint")
    jax.clear_caches()
    with jax.log_compiles():
        loaded = ts.load(tmp_path / "joint")
        np.testing.assert_equal(loaded.posterior(pd.Series(Y), seed=3).draws, expected)
    assert "Compiling" not in caplog.text
    np.testing.assert_equal(pickle.loads(pickle.dumps(loaded)).posterior(Y, seed=3).draws, expected)
    assert not np.array_equal(loaded.posterior(Y, seed=4).draws["b"], expected["b"])


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"num_draws": 0}, ValueError, "num_draws"),
        ({"num_draws": 10**13}, (ValueError, MemoryError), "num_draws"),
        ({"num_simulations": -1}, ValueError, "num_simulations"),
        ({"num_simulations": 1000}, TypeError, r"model\.bind"),
        ({"cache": "folder"}, ValueError, "num_simulations="),
    ],
)
def test_bad_options_are_named(estimator, options, error, text):
    with pytest.raises(error, match=text):
        estimator.posterior(Y, **options)


def test_a_density_that_fails_on_held_out_simulations_is_not_relied_on(estimator, problem):
    pairs, (density,) = ts.simulate(problem, 2000), estimator.joint.densities
    inputs = estimator.first_stage.encode(estimator.first_stage.summarise(pairs.data))
    # As if the density were half as wide as it should be, wherever the slope is positive.
    centres = estimator.estimate_many(pairs.data).point["b"]
    truths = centres + (pairs.params["b"] - centres) * np.where(centres[:, 1:] > 0, 2, 1)
    coverage = Coverage.fit(density, Examples(inputs, truths, np.ones(2000)), np.random.default_rng(0))
    checked = replace(estimator, joint=replace(estimator.joint, coverages=(coverage,)))
    assert checked.posterior(Y - X).reliable
    with pytest.warns(ts.ReliabilityWarning, match="90% regions hold the truth only"):
        assert not checked.posterior(Y + 1.5 * X).reliable


def test_too_many_parameters_are_refused_before_any_simulation():
    @ts.simulator(targets=["a"])
    def wide(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(np.zeros(600), 1)), 1), obs=y)

    with pytest.raises(ts.ModelError, match="at most 512"):
        ts.train(wide.bind(np.zeros(600)), joint=True)


def test_assess_checks_joint_regions(estimator, problem):
    def shuffled(batch):
        """Right margins, with the correlation lost."""
        posterior = estimator.posterior_many(batch, num_draws=199)
        posterior.values[:, :, 0] = posterior.values[:, ::-1, 0].copy()
        return posterior

    assessment = ts.assess(problem, {"joint": estimator, "margins": shuffled}, repeats=600)
    covered = assessment.table.groupby("method")["joint_coverage"].first()
    assert covered["joint"] == pytest.approx(0.9, abs=0.04)
    assert [note.split(":")[0] for note in assessment.notes] == ["The joint posterior of 'margins' is off"]
    figure = assessment.plot_ranks("b")
    assert [panel.get_title() for panel in figure.axes[:3]] == [
        "b[0], joint",
        "b[1], joint",
        "all together, joint",
    ]
    plt.close(figure)


@pytest.mark.slow
def test_compare_sets_the_joint_posterior_beside_nuts(estimator, problem, tmp_path):
    comparison = ts.compare(problem, {"joint": estimator})
    assert "has the shape of the exact posterior" in comparison.verdict
    assert "Joint posterior</h2>" in comparison.save_html(tmp_path / "page.html").read_text(encoding="utf-8")
    figure = comparison.plot_pairs("b")
    assert [text.get_text() for text in figure.legends[0].texts] == ["NUTS", "joint"]
    plt.close(figure)


@pytest.mark.slow
def test_posterior_needs_no_likelihood(problem):
    boxed = boxed_line.bind(Y)
    assert "ts.posterior, by simulation: yes" in repr(boxed)
    posterior = ts.posterior(boxed)
    assert (posterior.method, posterior.reliable) == ("amortised", True)
    assert_like_line_posterior(posterior.draws["b"], Y, 0.15)
    assert_like_line_posterior(ts.posterior(boxed.batch(y=[Y, -Y])).draws["b"][1], -Y, 0.2)
    with pytest.raises(ValueError, match="no likelihood"):
        ts.posterior(problem, num_simulations=1000)
