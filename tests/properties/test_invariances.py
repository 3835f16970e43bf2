"""What must not change an answer: being in a batch, being padded, and the order of the rows."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import ts_ppl as ts

# Shrinking a seed explains nothing, and the first example of a shape waits for its compilation.
seeded = settings(
    derandomize=True,
    database=None,
    max_examples=8,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)

# Every size that is fitted alone costs a compilation.
SIZE = 40
SHORT_SIZE = 33
ragged_sizes = st.permutations([SIZE, SHORT_SIZE, SHORT_SIZE])


@ts.simulator
def lifetimes(y):
    scale = numpyro.sample("scale", dist.LogUniform(0.3, 30.0))
    shape = numpyro.sample("shape", dist.LogUniform(0.3, 10.0))
    with numpyro.plate("units", len(y)):
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


@ts.simulator
def counts(x, y):
    intercept = numpyro.sample("intercept", dist.Normal(1, 1))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Poisson(np.e ** (intercept + slope * x)), obs=y)


def draw_lifetimes(rng, size):
    return {"y": rng.uniform(1, 8) * rng.weibull(rng.uniform(1, 4), size)}


def draw_counts(rng, size):
    x = rng.uniform(-1, 1, size)
    return {"x": x, "y": rng.poisson(np.exp(rng.uniform(0.5, 1.5) + rng.uniform(-1, 1) * x))}


models = pytest.mark.parametrize(
    ("model", "draw"), [(lifetimes, draw_lifetimes), (counts, draw_counts)], ids=["iid", "regression"]
)


@pytest.fixture(scope="module")
def estimator():
    problem = lifetimes.bind(np.ones(SIZE))
    return ts.train(problem, sizes=(SHORT_SIZE, SIZE), num_simulations=2000, regressor=ts.regressors.Linear())


def as_batch(model, members):
    return model.bind(**members[0]).batch(**{name: [data[name] for data in members] for name in members[0]})


def shuffled(rng, data):
    order = rng.permutation(len(data["y"]))
    return {name: column[order] for name, column in data.items()}


def assert_same_estimate(result, expected, row=()):
    for name, sd in expected.sd.items():
        assert np.asarray(result.point[name])[row] == pytest.approx(expected.point[name], abs=0.01 * sd)
        assert np.asarray(result.sd[name])[row] == pytest.approx(sd, rel=0.01)


def assert_same_posterior(result, expected, row=()):
    """Equal within five Monte Carlo errors of the difference."""
    error = 5 * np.sqrt(1 / np.asarray(result.ess)[row] + 1 / expected.ess)
    for name, sd in expected.sd.items():
        assert np.asarray(result.mmse[name])[row] == pytest.approx(expected.mmse[name], abs=error * sd)
        assert np.asarray(result.sd[name])[row] == pytest.approx(sd, rel=error)


fits = pytest.mark.parametrize(
    ("fit", "assert_same"),
    [(ts.mle, assert_same_estimate), (ts.posterior, assert_same_posterior)],
    ids=["mle", "posterior"],
)


def assert_batch_equals_members(fit, assert_same, model, members):
    together = fit(as_batch(model, members))
    for row, data in enumerate(members):
        assert_same(together, fit(model.bind(**data)), row)


@fits
@seeded
@given(rng=generators)
def test_a_batch_equals_its_members(fit, assert_same, rng):
    assert_batch_equals_members(fit, assert_same, lifetimes, [draw_lifetimes(rng, SIZE) for _ in range(3)])


@models
@fits
@seeded
@given(rng=generators, sizes=ragged_sizes)
def test_padding_changes_nothing(model, draw, fit, assert_same, rng, sizes):
    assert_batch_equals_members(fit, assert_same, model, [draw(rng, size) for size in sizes])


@models
@fits
@seeded
@given(rng=generators)
def test_the_order_of_the_rows_changes_nothing(model, draw, fit, assert_same, rng):
    data = draw(rng, SIZE)
    assert_same(fit(model.bind(**shuffled(rng, data))), fit(model.bind(**data)))


@pytest.mark.filterwarnings("ignore::ts_ppl.ReliabilityWarning")  # one data set in a hundred is atypical
@seeded
@given(rng=generators, sizes=st.lists(st.integers(SHORT_SIZE, SIZE), min_size=1, max_size=5))
def test_an_estimator_ignores_the_batch_the_padding_and_the_order(estimator, rng, sizes):
    members = [draw_lifetimes(rng, size) for size in sizes]
    together = estimator.estimate_many([shuffled(rng, data)["y"] for data in members])
    for row, data in enumerate(members):
        alone = estimator.estimate(data["y"])
        assert_same_estimate(together, alone, row)
        assert together.status[row] == alone.status
