"""Ordinary ways of holding data and writing models that could give a wrong number without a word."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import ts_ppl as ts

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 50))
sample = numpyro.sample


def quick(source, count=3000, **options):
    return ts.train(source, num_simulations=count, regressor=ts.regressors.Linear(), **options)


@ts.simulator
def location(y):
    sample("y", dist.Normal(sample("m", dist.Uniform(-5, 5)), 1), obs=y)


def test_a_table_cannot_slip_other_covariates_past_the_design_check():
    model = ts.simulator(
        lambda t: sample("y", dist.Normal(sample("b", dist.Normal()) * t["x"], 1), obs=t["y"])
    )
    table = pd.DataFrame({"x": np.arange(50), "y": Y})
    estimator = quick(model.bind(table))
    with pytest.raises(ts.DataError, match=r"model\.bind"):
        estimator.estimate(table.assign(x=2 * table["x"]))
    same = estimator.estimate(model.bind(table.astype(float)))
    assert same.point["b"] == estimator.estimate(table[["y"]]).point["b"]


def test_a_proposal_may_reach_past_the_prior():
    result = quick(location.bind(Y), proposal={"m": dist.Normal(0, 5)}).estimate(Y)
    assert result.point["m"] == pytest.approx(Y.mean(), abs=0.06)
    assert result.sd["m"] == pytest.approx(50**-0.5, rel=0.25)


def test_a_users_summary_never_sees_fillers():
    def model(y):
        sample("y", dist.Normal(sample("m", dist.Normal(0, 5)), 1).mask(np.arange(50) < 30), obs=y)

    y = np.r_[4 + Y[:30], np.zeros(20)]
    point = quick(ts.simulator(model).bind(y), summary=jnp.mean).estimate(y).point["m"]
    assert point == pytest.approx(y[:30].mean(), abs=0.05)


def test_distributions_that_read_counts_or_numpy_noise_are_refused():
    games = ts.simulator(
        lambda won, lost: sample("w", dist.Binomial(won + lost, sample("p", dist.Uniform())), obs=won)
    )
    with pytest.raises(ts.ModelError, match="total"):
        ts.train(games.bind(6, 3))
    frozen = ts.simulator(
        lambda: numpyro.deterministic("y", sample("m", dist.Normal()) + RNG.normal(size=9)), data="y"
    )
    with pytest.raises(ts.ModelError, match=r"numpy\.random"):
        ts.train(frozen.bind())


def test_data_that_share_values_with_a_covariate_are_not_refused():
    x = np.arange(50.0)
    model = handlers.condition(
        lambda: sample("y", dist.Normal(sample("b", dist.Normal()) * x, 1)), {"y": (x / 2 + 3 * Y).round()}
    )
    assert "ts.train: yes" in str(ts.simulator(model).bind())


def test_a_model_may_check_its_own_data():
    def model(y):
        assert (y > 0).all()
        sample("y", dist.Exponential(sample("rate", dist.Uniform(0.1, 5))), obs=y)

    y = np.exp(Y)
    assert quick(ts.simulator(model).bind(y)).quietly(y).point["rate"] == pytest.approx(1 / y.mean(), rel=0.1)


def test_malformed_members_and_plain_group_bys_do_not_stop_a_batch():
    model = ts.simulator(
        lambda x, y: sample("y", dist.Normal(sample("b", dist.Normal()) * x[: len(y)] + x, 1), obs=y)
    )
    assert list(model.bind(X, Y).batch(y={1: Y, 2: Y[:9], 3: None}.values()).invalid) == [1, 2]
    groups = pd.DataFrame({"g": ["b", "a"] * 25, "y": Y}).groupby("g", as_index=False)["y"]
    assert list(location.bind(Y).batch(y=groups).labels) == ["a", "b"]


def test_large_poisson_rates_keep_their_variance():
    model = ts.simulator(
        lambda: sample("y", dist.Poisson(sample("rate", dist.Uniform())).expand([100])), data="y"
    )
    for rate in (3.0, 1e8):
        y = ts.simulate(model.bind(), 200, given={"rate": rate}).data["y"]
        assert y.var() / rate == pytest.approx(1, abs=0.04)


@pytest.mark.slow
def test_the_vaguest_precision_prior_leaves_the_mean_learnable():
    def model(y):
        m, precision = sample("m", dist.Normal(0, 100)), sample("precision", dist.Gamma(0.01, 0.01))
        numpyro.deterministic("one", 0 * m + 1)
        sample("y", dist.Normal(m, precision**-0.5), obs=y)

    with warnings.catch_warnings(action="ignore", category=ts.ReliabilityWarning):  # a few draws overflow
        result = ts.train(ts.simulator(model).bind(Y), num_simulations=40_000).quietly(5 + Y)
    assert result.point["m"] == pytest.approx(5 + Y.mean(), abs=0.15)
    assert result.point["precision"] == pytest.approx(1 / Y.var(ddof=1), rel=0.15)
    assert result.point["one"] == pytest.approx(1)


GROUP = np.arange(100) % 2


def group_scales():
    sample("y", dist.StudentT(5, 0, sample("p", dist.LogNormal(0, 1).expand([2]))[GROUP]))


def panel():
    phi = sample("p", dist.Uniform(-0.9, 0.9))
    scan(lambda past, _: (sample("y", dist.Normal(phi * past, 1)), None), np.zeros(33), None, length=12)


def classes():
    sample(
        "y",
        dist.Categorical(logits=np.r_[X, Y][:, None] * jnp.append(sample("p", dist.Normal().expand([3])), 0)),
    )


@pytest.mark.parametrize(("model", "most"), [(group_scales, 0.2), (panel, 0.15), (classes, 0.45)])
@pytest.mark.slow
def test_default_summaries_see_groups_panels_and_classes(model, most):
    assert quick(ts.simulator(model, data="y").bind(), 6000).validation["shrinkage"].max() < most


@pytest.mark.parametrize("seed", range(6))
def test_recorded_features_of_mixed_scale_are_kept_whole(seed):
    rng = np.random.default_rng(seed)
    theta, loadings = rng.normal(size=4000), rng.normal(size=40)
    features = (theta[:, None] * loadings + rng.normal(size=(4000, 40))) * 10 ** rng.uniform(-2, 2, 40)
    estimator = quick(ts.Simulations({"theta": theta}, {"x": features}), 4000)
    assert "Identity" in estimator.first_stage.description
    assert estimator.validation.loc["theta", "rmse"] < 1.15 * (1 + loadings @ loadings) ** -0.5


@pytest.mark.slow
def test_extreme_tails_do_not_hide_the_location():
    def model():
        parameters = [sample(name, dist.Uniform(0, 10)) for name in "abgk"]
        sample("y", ts.distributions.GAndK(*parameters).expand([10_000]))

    estimator = ts.train(ts.simulator(model, data="y").bind(), num_simulations=20_000)
    # The sample median's sd is 1.25 b / 100, so its median error over the prior is about 0.03.
    assert estimator.validation.loc["a", "median error"] < 0.045
