"""The user's functions count by what they compute, and an estimator keeps them as they were at training."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ts_ppl as ts
from ts_ppl.regressors import Linear
from ts_ppl.summaries import Moments

COST = 1.0
Y = np.random.default_rng(0).exponential(size=6)


@ts.simulator
def waits(y):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Exponential(rate), obs=y)


PROBLEM = waits.bind(Y)


def lopsided(estimate, truth):
    error = estimate["rate"] - truth["rate"]
    return jnp.where(error > 0, COST, 1.0) * error**2


def traceable(y):
    return jnp.log(COST + y.sum())


def plain(y):
    return np.log(COST + float(y.sum()))


def with_callback(y):
    total = jax.ShapeDtypeStruct((), y.dtype)
    return jax.pure_callback(lambda s: np.log(COST + s), total, y.sum(), vmap_method="expand_dims")


def features(summaries):
    return 1 / (COST + 6 * summaries)


def weight(params):
    return params["rate"] ** (COST / 3)


@pytest.fixture
def set_cost(monkeypatch):
    return lambda cost: monkeypatch.setitem(globals(), "COST", cost)


def train(**options):
    return ts.train(
        PROBLEM, **{"summary": Moments(1), "regressor": Linear(), "num_simulations": 1000} | options
    )


def point(estimator, y=Y):
    return estimator.quietly(y).point["rate"]


@pytest.mark.parametrize(
    ("options", "least_change"),
    [
        ({"loss": lopsided}, 0.15),
        ({"weight": weight}, 0.15),
        ({"summary": traceable, "regressor": Linear(transform=None, weighted=False)}, 0.02),
        ({"regressor": Linear(features, transform=None, weighted=False)}, 0.02),
    ],
    ids=["loss", "weight", "summary", "features"],
)
def test_training_again_sees_what_a_function_reads_now(options, least_change, set_cost):
    points = []
    for cost in (1.0, 9.0, 1.0):
        set_cost(cost)
        points.append(point(train(**options)))
    assert abs(points[1] - points[0]) > least_change
    assert points[2] == points[0]


def test_a_traceable_summary_is_frozen_until_it_is_needed_again(set_cost, tmp_path):
    estimator = train(summary=traceable)
    before = point(estimator)
    assert point(pickle.loads(pickle.dumps(estimator))) == before
    set_cost(9.0)
    assert point(estimator) == before
    assert estimator.estimate_many([Y] * 3).point["rate"] == pytest.approx([before] * 3)
    with pytest.raises(ts.ModelError, match=r"summary traceable .* train again"):
        point(pickle.loads(pickle.dumps(estimator)))
    estimator.save(tmp_path / "file")
    with pytest.raises(ts.ModelError, match="traceable gives other values"):
        ts.load(tmp_path / "file", summary=traceable)
    set_cost(1.0)
    loaded = ts.load(tmp_path / "file", summary=traceable)
    set_cost(9.0)
    assert point(loaded) == before


def test_a_new_size_needs_the_summary_unchanged(set_cost):
    estimator = train(summary=traceable, sizes=(5, 6))
    before = point(estimator)
    set_cost(9.0)
    assert point(estimator) == before
    with pytest.raises(ts.ModelError, match="train again"):
        estimator.first_stage.parts[0].summarise({"y": np.ones((1, 7))})


@pytest.mark.parametrize(
    "options",
    [{"summary": plain}, {"summary": with_callback}, {"regressor": Linear(features)}],
    ids=["NumPy", "callback", "features"],
)
def test_what_cannot_be_frozen_is_refused_while_it_differs(options, set_cost, tmp_path):
    estimator = train(**options)
    before = point(estimator)
    assert point(pickle.loads(pickle.dumps(estimator))) == before
    set_cost(9.0)
    for call in (
        lambda: estimator.estimate(Y),
        lambda: estimator.estimate_many([Y, Y]),
        lambda: estimator.refine(PROBLEM),
        lambda: estimator.save(tmp_path / "file"),
    ):
        with pytest.raises(ts.ModelError, match=r"other values than it did in training.* train again"):
            call()
    set_cost(1.0)
    assert point(estimator) == before


@pytest.mark.slow
def test_refine_keeps_the_loss_of_training(set_cost):
    def refined(estimator):
        return estimator.refine(PROBLEM, num_simulations=300).point["rate"]

    estimator = train(loss=lopsided)
    before = refined(estimator)
    assert refined(pickle.loads(pickle.dumps(estimator))) == before
    set_cost(9.0)
    assert refined(estimator) == before
    with pytest.raises(ts.ModelError, match=r"loss lopsided .* train again"):
        refined(pickle.loads(pickle.dumps(estimator)))


def test_a_summary_that_draws_random_numbers_still_estimates():
    rng = np.random.default_rng(0)
    assert np.isfinite(point(train(summary=lambda y: float(y.mean()) + 0.01 * rng.random())))


@pytest.mark.slow
def test_a_worker_refuses_a_summary_that_differs_there(set_cost):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for summary in (traceable, plain):
            set_cost(1.0)
            assert point(train(summary=summary, executor=pool)) == point(train(summary=summary))
            set_cost(9.0)  # the worker imports this module, with a cost of 1
            with pytest.raises(ts.ModelError, match="differs in this process"):
                train(summary=summary, executor=pool)
