"""Models whose distributions read the data are simulated as they are written."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from recursion_models import REAL, SERIES, A, ar2, garch
from scipy import stats

import ts_ppl as ts
from ts_ppl._jax.jaxprs import Scan, equations, pruned
from ts_ppl.model.generative import generative
from ts_ppl.report.predictive import check

slow = pytest.mark.slow


def bound(body, *data):
    return ts.simulator(lambda *data: body(sample("a", dist.Uniform()), *data)).bind(*data)


def drawn(problem):
    return ts.simulate(problem, 1000, given={"a": A}).data


def assert_uniform(levels):
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    "name", [n if n in ("AR(2)", "ARMA") else pytest.param(n, marks=slow) for n in SERIES]
)
def test_each_row_follows_the_density_given_those_before_it(name):
    body, y, levels = SERIES[name]
    series = drawn(bound(body, y))["y"]
    assert series.shape[1:] == y.shape
    assert_uniform(levels(series))


@slow
def test_series_that_read_each_other_and_a_site_for_the_first_value():
    def body(a, x, y):
        sample("x", dist.Normal(a * x[:-1] - 0.5 * y[:-1]), obs=x[1:])
        sample("start", dist.Normal(0, 3), obs=y[0])
        sample("y", dist.Normal(x[1:] + 0.2 * y[:-1]), obs=y[1:])

    data = drawn(bound(body, REAL, -REAL))
    x, y = data["x"], np.column_stack([data["start"], data["y"]])
    assert (x[:, 0] == REAL[0]).all()
    for shocks in (
        x[:, 1:] - A * x[:, :-1] + 0.5 * y[:, :-1],
        y[:, 0] / 3,
        y[:, 1:] - x[:, 1:] - 0.2 * y[:, :-1],
    ):
        assert_uniform(stats.norm.cdf(shocks))


@slow
def test_a_python_loop():
    def body(a, y):
        for t in range(1, len(y)):
            sample(f"y{t}", dist.Normal(a * y[t - 1]), obs=y[t])

    y = np.column_stack([np.full(1000, 3.0), *drawn(bound(body, REAL[:5])).values()])
    assert_uniform(stats.norm.cdf(y[:, 1:] - A * y[:, :-1]))


@pytest.mark.parametrize("body", [garch, pytest.param(SERIES["counts"][0], marks=slow)])
def test_a_step_computes_nothing_as_long_as_the_series(body):
    problem = generative(bound(body, np.ones(500)))
    with jax.enable_x64(True):
        draw = lambda key: problem.program.draw(problem.inputs, key)  # noqa: E731
        traced = pruned(jax.make_jaxpr(draw)(np.zeros(2, np.uint32)))
    (loop,) = (Scan.of(e) for e in traced.eqns if e.primitive.name == "scan" and e.params["length"] >= 499)
    long = {e.primitive.name for e in equations(loop.body) if any(v.aval.size >= 499 for v in e.outvars)}
    assert long <= {"scatter", "dynamic_update_slice", "while", "jit"}  # which write in place


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, y: a * y[:-1] + y.mean(),
        lambda a, y: jnp.where(a > 2, y[1:], y[:-1]),
        lambda a, y: jax.lax.cond(a > 2, lambda: y[1:], lambda: y[:-1]),
        lambda a, y: jnp.asarray(y)[jnp.arange(23) + (a > 2)],
    ],
)
@slow
def test_a_row_that_may_read_itself_is_refused(mean):
    with pytest.raises(ts.ModelError, match=r"site 'y' reads values.*circular"):
        ts.simulate(bound(lambda a, y: sample("y", dist.Normal(mean(a, y)), obs=y[1:]), REAL), 2)


@slow
def test_the_bound_is_that_given_the_first_value():
    problem = bound(lambda a, y: sample("y", dist.Normal(a * y[:-1]), obs=y[1:]), REAL)
    decay = A ** (2 * np.arange(23))
    information = (9 * decay + (1 - decay) / (1 - A**2)).sum()
    assert ts.crlb(problem, {"a": A}, tolerance=0.005).variance["a"] == pytest.approx(
        1 / information, rel=0.02
    )


def test_predictive_checks_follow_their_own_past():
    problem = bound(ar2, y := drawn(bound(ar2, REAL))["y"][0])
    table = check(problem, {"a": np.full(2000, A)}, np.random.default_rng(0)).table.set_index("statistic")
    assert not table["misfit"].any()
    assert table.loc["mean", "observed"] == pytest.approx(y[2:].mean())
    width = 2 * 1.96 * 0.5 / (1 - A + 0.3) / 22**0.5
    assert table.loc["mean", "high"] - table.loc["mean", "low"] == pytest.approx(width, rel=0.1)


def plain_model(y):
    ar2(sample("a", dist.Uniform()), y)


def test_a_worker_gets_the_same_recursion():
    problem = generative(ts.simulator(plain_model).bind(REAL))
    assert pickle.loads(pickle.dumps(problem)).program == problem.program
