"""Rounded shares, trials under conditions, private records, and priors that are mostly one value."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, sample
from safetensors.numpy import load_file

import ts_ppl as ts


def quick(source, count=3000, **options):
    return ts.train(source, num_simulations=count, regressor=ts.regressors.Linear(), **options)


def test_a_summary_that_only_rounding_moves_gets_no_weight():
    def model(y):
        sample("y", dist.Dirichlet(sample("a", dist.Uniform(1, 10)) * np.ones(3)).expand([50]), obs=y)

    y = np.random.default_rng(0).dirichlet([4.5] * 3, 50)
    estimator = quick(ts.simulator(model).bind(y))
    exact = estimator.estimate(y).point["a"]
    for rounded in (y.astype(np.float32), y.round(12), y.round(7)):
        assert estimator.estimate(rounded).point["a"] == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("passed", [True, False])
def test_a_black_box_of_trials_is_read_by_its_conditions(passed):
    conditions = np.random.default_rng(0).choice([-2.0, -1, 0, 1, 2], 200)

    def trials(rng, slope, x=conditions):
        return rng.random(len(x)) < 1 / (1 + np.exp(-slope * x))

    def model(x):
        params = sample("slope", dist.Normal(0, 0.5)), *([x] if passed else [])
        sample("y", ts.distributions.BlackBox(trials, *params, shape=200))

    estimator = quick(ts.simulator(model, data="y").bind(conditions), 2000)
    assert estimator.first_stage.parts[-1].block.kind == "design"
    # Fisher's information at a typical slope gives 0.11.
    assert estimator.validation.loc["slope", "rmse"] < 0.14


@pytest.mark.parametrize("summary", [None, lambda y: np.array([y.mean(), y[0]])])
def test_a_file_holds_none_of_the_recorded_pairs(summary, tmp_path):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=300)
    y = theta[:, None] + rng.normal(size=(300, 20))
    estimator = quick(ts.Simulations({"theta": theta}, {"y": y}), 300, summary=summary)
    estimator.save(tmp_path / "file")
    stored = np.concatenate([values.ravel() for values in load_file(tmp_path / "file").values()])
    assert np.isin(y, stored).sum(1).max() <= 2  # a record may hold the least or the middle value of all
    assert np.isin(theta, stored).sum() <= 2
    assert ts.load(tmp_path / "file", summary=summary).quietly(y[0]).point == estimator.quietly(y[0]).point


def test_no_radial_centre_is_a_recorded_pairs_summary():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=200)
    y = theta[:, None] + rng.standard_t(3, size=(200, 20))
    regressor = ts.regressors.Linear(ts.features.Radial(100))
    estimator = ts.train(ts.Simulations({"theta": theta}, {"y": y}), regressor=regressor)
    (radial,), first_stage = estimator.rule.steps[0].features, estimator.first_stage
    records = radial.scaler.squashed(first_stage.encode(first_stage.summarise({"y": y})).core)
    assert np.abs(records[:, None] - radial.centres).max(-1).min() > 0.05


def test_shrinkage_is_modest_where_most_of_the_prior_is_one_value():
    def model():
        effect = deterministic(
            "effect", sample("on", dist.Bernoulli(0.2)) * sample("size", dist.Normal(0, 3))
        )
        sample("y", dist.Normal(effect, 1).expand([30]))

    shrinkage = quick(ts.simulator(model, data="y", targets=["effect"]).bind()).validation["shrinkage"]
    assert 0 < shrinkage["effect"] < 0.5
