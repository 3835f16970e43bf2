"""Minimax through ``ts.train``, on problems whose minimax rules are known."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.stats import binom, norm

import ts_ppl as ts

# The far tails of the quadrature are atypical by design.
pytestmark = pytest.mark.filterwarnings("ignore:.*atypical:ts_ppl.ReliabilityWarning")
LINEAR, PLAIN = ts.regressors.Linear(), ts.regressors.Linear(transform=None, weighted=False)
VALUES = np.linspace(-8, 8, 801)


@ts.simulator
def bounded_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Uniform(-1, 1)), 1), obs=y)


@ts.simulator
def free_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, 1)), 1), obs=y)


BOUNDED = bounded_mean.bind(0.0)


def risk(estimator, means=None, loss=np.square):
    means = (np.linspace(-1, 1, 41) if means is None else np.asarray(means))[:, None]
    errors = estimator.estimate_many(VALUES).point["m"] - means
    return (norm.pdf(VALUES, means) * loss(errors)).sum(1) * (VALUES[1] - VALUES[0])


def recorded(count, repeats=1):
    rng = np.random.default_rng(0)
    means = np.repeat(rng.uniform(-1, 1, count), repeats)
    return ts.Simulations(params={"m": means}, data={"y": rng.normal(means)})


@pytest.fixture(scope="module")
def default():
    return ts.train(BOUNDED, risk="minimax")


def test_the_default_is_near_the_exact_minimax_rule(default):
    assert 0.449 < risk(default).max() <= 0.475
    values = np.linspace(-1.5, 1.5, 7)  # the slack goes into shrinking a little more than tanh does
    np.testing.assert_allclose(default.estimate_many(values).point["m"], np.tanh(values), atol=0.12)
    assert default.worst_case.loc["m", "risk"] == pytest.approx(0.4496, abs=0.025)
    assert "minimax risk" in repr(default)


def test_the_least_favourable_prior_is_even_on_the_two_ends(default):
    prior = default.least_favourable["m"]
    assert prior["probability"][prior["m"] > 0.9].sum() == pytest.approx(0.5, abs=0.05)
    assert prior["probability"][prior["m"] < -0.9].sum() == pytest.approx(0.5, abs=0.05)


def test_intervals_keep_their_coverage(default):
    fresh = ts.simulate(BOUNDED, 4000, seed=1)
    low, high = default.estimate_many(fresh.data["y"]).interval(0.9)["m"]
    assert np.mean((low <= fresh.params["m"]) & (fresh.params["m"] <= high)) == pytest.approx(0.9, abs=0.025)


def test_a_plain_regression_gives_the_best_linear_rule():
    regressor = ts.regressors.Linear(lambda summaries: summaries, transform=None, weighted=False)
    estimator = ts.train(
        BOUNDED, summary=ts.summaries.Identity(), regressor=regressor, risk="minimax", slack=0
    )
    np.testing.assert_allclose(estimator.estimate_many([-1.0, 1.0]).point["m"], [-0.5, 0.5], atol=0.03)


@pytest.mark.slow
def test_network_with_given_repeats():
    network = ts.regressors.Network(width=16, depth=2, steps=200)
    estimator = ts.train(BOUNDED, regressor=network, risk="minimax", num_simulations=50, repeats=1500)
    assert risk(estimator).max() < 0.49


def test_one_data_set_per_draw_bounds_the_error_not_the_risk():
    """Any observation can come from either end, so the rule of least largest error is about zero."""
    estimator = ts.train(BOUNDED, regressor=PLAIN, risk="minimax", num_simulations=5000, repeats=1)
    assert estimator.worst_case.loc["m", "risk"] == pytest.approx(1, abs=0.05)
    assert risk(estimator).max() > 0.85


def test_absolute_loss():
    estimator = ts.train(BOUNDED, regressor=LINEAR, risk="minimax", loss="absolute", num_simulations=3000)
    bayes = ts.train(BOUNDED, regressor=LINEAR, loss="absolute", num_simulations=40_000)
    assert risk(estimator, loss=np.abs).max() < 0.88 * risk(bayes, loss=np.abs).max()


def test_weight_multiplies_the_risk():
    estimator = ts.train(
        BOUNDED,
        regressor=LINEAR,
        risk="minimax",
        weight=lambda p: 1 + 2.0 * (p["m"] > 0),
        num_simulations=5000,
    )
    means = np.linspace(-1, 1, 40)
    weighted = risk(estimator, means) * (1 + 2 * (means > 0))
    assert weighted[means > 0].max() == pytest.approx(weighted[means < 0].max(), rel=0.12)


@pytest.mark.parametrize(
    "options",
    [{"tail": norm.cdf(-1)}, pytest.param({"proposal": {"m": dist.Uniform(-1, 1)}}, marks=pytest.mark.slow)],
    ids=["tail", "proposal"],
)
def test_an_unbounded_prior_is_cut_or_replaced(options):
    estimator = ts.train(free_mean.bind(0.0), regressor=LINEAR, risk="minimax", **options)
    np.testing.assert_allclose(estimator.worst_case.loc["m", ["low", "high"]], [-1, 1], atol=0.04)
    assert risk(estimator).max() < 0.49


@pytest.mark.parametrize(("count", "repeats"), [(40_000, None), (100, 400)])
def test_recorded_pairs(count, repeats):
    estimator = ts.train(recorded(count, repeats or 1), regressor=LINEAR, risk="minimax", repeats=repeats)
    assert risk(estimator).max() < 0.52  # the posterior mean has 0.62


def test_binomial_absolute_and_relative():
    """The minimax rule has the constant risk 1 / (4 (1 + sqrt n)^2). Relative minimax spares the ends."""

    @ts.simulator
    def coin(y):
        p = numpyro.sample("p", dist.Uniform(0, 1))
        with numpyro.plate("tosses", len(y)):
            numpyro.sample("y", dist.Bernoulli(p), obs=y)

    problem, chances = coin.bind(np.zeros(16)), np.linspace(0, 1, 41)[:, None]
    data, values = np.tri(17, 16, -1), {}
    for kind in ("minimax", "relative minimax"):
        point = ts.train(problem, regressor=LINEAR, risk=kind).estimate_many(data).point["p"]
        values[kind] = (binom.pmf(np.arange(17), 16, chances) * (point - chances) ** 2).sum(1)
    assert values["minimax"].max() == pytest.approx(0.01, rel=0.12)
    assert values["relative minimax"][[0, -1]].max() < 0.6 * values["minimax"][[0, -1]].min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": "maximin"}, "'relative minimax'"),
        ({"risk": "minimax", "loss": lambda a, b: (a["m"] - b["m"]) ** 4}, "convex program"),
        ({"risk": "minimax", "slack": -0.1}, "slack must"),
        ({"risk": "minimax", "tail": 0.5}, "tail must"),
        ({"risk": "minimax", "repeats": 0}, "repeats must"),
        ({"risk": "minimax", "repeats": 10, "regressor": PLAIN}, "share their parameters"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        ts.train(recorded(500), **options)


def test_a_bayes_estimator_has_no_least_favourable_prior():
    with pytest.raises(AttributeError, match="risk='minimax'"):
        _ = ts.train(recorded(500), regressor=PLAIN).least_favourable
