"""The main job, against the closed-form bound."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import ts_ppl as ts

SIZE = 1000


@ts.simulator
def lifetimes(y):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    shape = numpyro.sample("<b>σ", dist.Uniform(1, 20))
    numpyro.deterministic("b10", scale * (-np.log(0.9)) ** (1 / shape))
    with numpyro.plate("units", len(y)):
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


def draws(count, scale=5, shape=3, seed=0):
    return scale * np.random.default_rng(seed).weibull(shape, (count, SIZE))


@pytest.fixture(scope="module")
def estimator():
    return ts.train(lifetimes.bind(np.ones(SIZE)))


@pytest.mark.parametrize(("scale", "shape"), [(2, 2), (8, 8), (16, 3)])
def test_estimates_reach_the_bound_and_intervals_cover(estimator, scale, shape):
    result = estimator.estimate_many(draws(3000, scale, shape))
    truths = {"scale": scale, "<b>σ": shape, "b10": scale * (-np.log(0.9)) ** (1 / shape)}
    for name, bound in {
        "scale": 1.108665 * (scale / shape) ** 2 / SIZE,
        "<b>σ": 0.607927 * shape**2 / SIZE,
    }.items():
        assert np.mean((result.point[name] - truths[name]) ** 2) / bound < 1.15
        low, high = result.interval(0.9)[name]
        assert np.mean(high - low) < 1.15 * 2 * 1.645 * bound**0.5
    for name, (low, high) in result.interval(0.9).items():
        assert 0.86 < np.mean((low <= truths[name]) & (truths[name] <= high)) < 0.94
    assert np.mean(result.status == "atypical") < 0.02


def test_training_does_not_depend_on_the_sample_size():
    size = 10**6
    estimator = ts.train(lifetimes.bind(np.ones(size)), num_simulations=10_000)
    point = estimator.estimate(5 * np.random.default_rng(0).weibull(3, size)).point
    assert point["<b>σ"] == pytest.approx(3, abs=4 * 3 * (0.608 / size) ** 0.5)


def test_misfit_is_flagged_and_explained(estimator):
    with pytest.warns(ts.ReliabilityWarning, match="atypical"):
        result = estimator.estimate_many(np.random.default_rng(0).lognormal(1.5, 0.3, (200, SIZE)))
    assert np.mean(result.status == "atypical") > 0.95
    assert "quantile of y" in result.reasons[0]


@pytest.mark.parametrize("y", [draws(1, 500)[0], draws(1, 23)[0], draws(1, 1e-9)[0], np.full(SIZE, 3.0)])
def test_data_beyond_the_prior_are_atypical_and_stay_in_the_support(estimator, y):
    with pytest.warns(ts.ReliabilityWarning, match="unlike the simulations"):
        result = estimator.estimate(y)
    assert result.status == "atypical"
    assert (
        1
        <= result.interval(0.99)["scale"][0]
        <= result.point["scale"]
        <= result.interval(0.99)["scale"][1]
        <= 20
    )


def test_containers_give_one_result(estimator):
    y = np.round(draws(1, 15, 4)[0]).clip(1)
    expected = estimator.quietly(y).point
    for held in (
        list(y),
        y.astype(int),
        y.astype("f4"),
        pd.Series(y),
        xr.DataArray(y),
        jnp.asarray(y),
        {"y": y},
    ):
        assert estimator.quietly(held).point == expected
    assert estimator.quietly(lifetimes.bind(y)).point == expected


def test_collections_give_one_result_and_keep_labels(estimator):
    stack = draws(3)
    expected = estimator.estimate_many(stack).point["scale"]
    assert expected[1] == pytest.approx(estimator.estimate(stack[1]).point["scale"], rel=1e-7)
    table = pd.DataFrame({"site": list("abc") * SIZE, "y": stack.T.ravel()})
    groups, mapping = table.groupby("site")["y"], dict(zip("abc", stack, strict=True))
    for many in (groups, table.groupby("site"), mapping, lifetimes.bind(stack[0]).batch(y=groups)):
        frame = estimator.estimate_many(many).to_pandas()
        assert list(frame.index) == list("abc")
        np.testing.assert_allclose(frame["scale"], expected)
    for many in (list(stack), {"y": stack}, [lifetimes.bind(y) for y in stack], jnp.asarray(stack)):
        np.testing.assert_allclose(estimator.estimate_many(many).point["scale"], expected, rtol=1e-6)


def test_invalid_members_get_nan_and_one_warning(estimator):
    stack = draws(5)
    stack[1, 7], stack[3, 0] = np.nan, 0
    with pytest.warns(ts.ReliabilityWarning, match="3 of 6 data sets are invalid") as caught:
        result = estimator.estimate_many([*stack, stack[0, :10]])
    assert len(caught) == 1
    assert list(result.status) == ["ok", "invalid", "ok", "invalid", "ok", "invalid"]
    np.testing.assert_array_equal(np.isnan(result.interval()["scale"][0]), result.status == "invalid")
    assert result.point["scale"][4] == pytest.approx(estimator.estimate(stack[4]).point["scale"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.r_[np.ones(SIZE - 1), np.nan], f"'y': 1 of {SIZE}.*position {SIZE - 1}"),
        (np.r_[0, np.ones(SIZE - 1)], "'y'.*Rounded"),
        ([], "'y'.*empty"),
        (np.ones(10), "'y'.*sizes="),
        (np.ones((SIZE, 1)), "'y'.*ravel"),
        (np.ones((2, SIZE)), "estimate_many"),
        ({"x": np.ones(SIZE)}, r"\['x'\].*\['y'\]"),
    ],
)
def test_bad_data_are_named(estimator, data, message):
    with pytest.raises(ts.DataError, match=message):
        estimator.estimate(data)


def test_printing_tells_the_choices_and_keeps_names_as_text(estimator):
    assert "Quantiles(y)" in str(estimator)
    assert estimator.validation.loc["scale", "shrinkage"] < 0.02
    for result in (estimator, estimator.estimate(draws(1)[0]), estimator.estimate_many(draws(2))):
        assert "<b>σ" in repr(result)
        assert "&lt;b&gt;σ" in result._repr_html_()
