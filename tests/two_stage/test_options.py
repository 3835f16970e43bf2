"""Stages, losses and weights, on a model whose skewed posterior is known: exponential data, gamma prior."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats
from sklearn.ensemble import HistGradientBoostingRegressor

import ts_ppl as ts
from ts_ppl.regressors import Linear, Network
from ts_ppl.summaries import Learned, Moments, Quantiles, Score

SIZE = 6


@ts.simulator
def waits(y):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.sample("y", dist.Exponential(rate), obs=y)


PROBLEM = waits.bind(np.ones(SIZE))
DATA = np.random.default_rng(0).exponential(size=(200, SIZE)) / np.random.default_rng(1).gamma(
    2, size=(200, 1)
)


def posterior(shape=2.0, rate=1.0):
    return stats.gamma(shape + SIZE, scale=1 / (rate + DATA.sum(1)))


def distance(estimator, exact):
    """The root mean square and the mean of the error, in posterior sds."""
    z = (estimator.estimate_many(DATA).point["rate"] - exact) / posterior().std()
    return np.sqrt(np.mean(z**2)), abs(np.mean(z))


@pytest.mark.parametrize(
    "options",
    [
        {"regressor": Linear()},
        {"regressor": Linear(ts.features.Polynomial(3), transform="log"), "summary": Moments(1)},
        {"regressor": Linear({"rate": ts.features.Radial(20)}), "summary": Moments(1)},
        {
            "regressor": Linear(lambda s: 1 / (1 + SIZE * s), transform=None, weighted=False),
            "summary": np.mean,
        },
        pytest.param(
            {"regressor": Network(), "summary": Quantiles(3) + (lambda y: np.log(float(sum(y))))},
            marks=pytest.mark.slow,
        ),
        {"regressor": Network(batch_size=None, width=16, depth=2), "summary": Moments(1)},
        {"regressor": HistGradientBoostingRegressor(max_depth=2, max_iter=30), "summary": Moments(1)},
        {"regressor": Linear(), "summary": lambda y: jnp.array([jnp.log(y.mean()), 7.0])},
        {"summary": Score([{"rate": 1.0}])},
    ],
)
def test_squared_loss_gives_the_posterior_mean_not_a_back_transformed_one(options):
    rms, bias = distance(ts.train(PROBLEM, num_simulations=20_000, **options), posterior().mean())
    assert rms < 0.12
    assert bias < 0.06  # the back-transformed log mean is 0.17 away


def huber_minimiser():
    points = posterior().ppf(np.linspace(0.001, 0.999, 500)[:, None]).T
    return [optimize.brentq(lambda a, p=p: (a - p).clip(-0.2, 0.2).sum(), 0, 99) for p in points]


def relative(estimate, truth):
    return (estimate["rate"] / truth["rate"] - 1) ** 2


@pytest.mark.parametrize(
    ("loss", "regressor", "exact"),
    [
        pytest.param("absolute", None, lambda: posterior().median(), marks=pytest.mark.slow),
        (ts.losses.Quantile(0.9), Linear(), lambda: posterior().ppf(0.9)),
        pytest.param(ts.losses.Huber(0.2), Network(), huber_minimiser, marks=pytest.mark.slow),
        pytest.param(relative, Network(), lambda: SIZE / (1 + DATA.sum(1)), marks=pytest.mark.slow),
        (relative, Linear(), lambda: SIZE / (1 + DATA.sum(1))),
    ],
)
def test_the_estimate_minimises_the_loss(loss, regressor, exact):
    estimator = ts.train(PROBLEM, summary=Moments(1), loss=loss, regressor=regressor, num_simulations=30_000)
    rms, bias = distance(estimator, exact())
    assert rms < 0.12
    assert bias < 0.06


def test_intervals_are_the_posteriors_skewed_ones():
    result = ts.train(PROBLEM, summary=Moments(1), num_simulations=30_000).estimate_many(DATA)
    for values, exact in zip(result.interval(0.9)["rate"], posterior().interval(0.9), strict=True):
        assert np.median(np.abs(values - exact) / posterior().std()) < 0.1


@pytest.mark.parametrize(
    ("options", "prior"),
    [
        ({"proposal": {"rate": dist.Gamma(4.0, 1.0)}}, (4, 1)),
        ({"weight": lambda p: p["rate"]}, (3, 1)),
        (
            {"proposal": {"rate": dist.Gamma(2.0, 0.5)}, "weight": lambda p: np.exp(-float(p["rate"]) / 2)},
            (2, 1),
        ),
        ({"repeats": 3}, (2, 1)),
    ],
)
def test_proposal_and_weight_set_the_prior(options, prior):
    estimator = ts.train(PROBLEM, summary=Moments(1), regressor=Linear(), num_simulations=20_000, **options)
    z = (estimator.quietly(DATA[0]).point["rate"] - posterior(*prior).mean()[0]) / posterior().std()[0]
    assert abs(z) < 0.12


@pytest.mark.slow
def test_recorded_pairs_train_with_or_without_the_model():
    rng = np.random.default_rng(2)
    rate = np.sort(rng.gamma(2, size=20_000))
    pairs = ts.Simulations(
        params={"rate": rate}, data={"y": rng.exponential(size=(20_000, SIZE)) / rate[:, None]}
    )
    for estimator in (ts.train(pairs), ts.train(PROBLEM, simulations=pairs, regressor=Linear())):
        assert "Quantiles" in str(estimator)
        assert distance(estimator, posterior().mean())[0] < 0.15


def test_a_seed_fixes_the_estimator():
    points = [
        ts.train(PROBLEM, num_simulations=2000, seed=s).estimate(DATA[0]).point["rate"] for s in (1, 1, 2)
    ]
    assert points[0] == points[1] != points[2]


def test_the_learned_summary_ignores_order_and_finds_the_information():
    estimator = ts.train(PROBLEM, summary=Learned(steps=300), regressor=Linear(), num_simulations=8000)
    assert distance(estimator, posterior().mean())[0] < 0.3
    np.testing.assert_allclose(
        estimator.estimate(DATA[0]).point["rate"], estimator.estimate(DATA[0, ::-1]).point["rate"], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"regressor": Network(learning_rate=1e4)}, ts.FitError, "diverged.*learning_rate"),
        ({"loss": lambda e, t: jnp.sqrt(-e["rate"] - t["rate"])}, ts.FitError, "custom loss"),
        ({"summary": lambda y: y[y > 1]}, ts.ModelError, "fixed length"),
        ({"summary": lambda y: np.outer(y, y)}, ts.ModelError, r"shape \(6, 6\)"),
        ({"summary": lambda y: 1.0}, ts.ModelError, "same for every simulation"),
        ({"summary": lambda y: jnp.log(y[0] - 1)}, ts.ModelError, "NaN or infinite.*changes the prior"),
        ({"summary": Quantiles}, TypeError, "summary="),
        ({"loss": "cubic"}, ValueError, "Unknown loss"),
        ({"loss": lambda e, t: e["other"]}, ts.ModelError, "loss failed"),
        ({"weight": lambda p: -p["rate"]}, ts.ModelError, "non-negative"),
        ({"proposal": {"other": dist.Normal()}}, ts.ModelError, "'other'"),
        ({"num_simulations": 10**12}, ValueError, "GB"),
    ],
)
def test_failures_are_errors_that_name_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        ts.train(PROBLEM, **{"num_simulations": 1000} | options)


def test_a_few_failed_simulations_are_counted_and_reported():
    with pytest.warns(ts.ReliabilityWarning, match="of 2,000 simulations"):
        estimator = ts.train(
            PROBLEM, summary=lambda y: jnp.log(y.mean() - 0.12), regressor=Linear(), num_simulations=2000
        )
    assert f"{estimator.training['dropped']} dropped" in str(estimator)
