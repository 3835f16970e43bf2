"""Models that lack something which the likelihood methods or the bound need can still be trained."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from only_draws import OnlyDraws

import ts_ppl as ts

Y = np.random.default_rng(0).normal(1, 1, 40)


def quick(problem, **options):
    return ts.train(problem, num_simulations=2000, regressor=ts.regressors.Linear(), **options)


def by_callback(m):
    return dist.Normal(jax.pure_callback(np.positive, jax.typeof(m), m, vmap_method="expand_dims"))


def by_raw_noise(m):
    return dist.Normal(m + 0.8 * jax.random.normal(numpyro.prng_key(), (40,)), 0.6)


@pytest.mark.parametrize(
    ("law", "message"),
    [
        (OnlyDraws, "'y' has no log_prob"),
        (by_callback, "'y' has no gradient"),
        (by_raw_noise, "'y'.*prng_key"),
    ],
)
def test_training_needs_no_density(law, message):
    model = ts.simulator(lambda y: numpyro.sample("y", law(numpyro.sample("m", dist.Normal(0, 2))), obs=y))
    problem = model.bind(Y)
    assert quick(problem).estimate(Y).point["m"] == pytest.approx(Y.sum() / 40.25, abs=0.05)
    for method in (ts.nuts, ts.mle, lambda problem: ts.crlb(problem, {"m": 1.0})):
        with pytest.raises(ts.ModelError, match=message):
            method(problem)


def test_a_callback_keeps_double_precision_in_large_batches_and_inside_loops():
    def model(y):
        m = numpyro.sample("m", dist.Normal(1e9, 2))
        copied = jax.lax.fori_loop(0, 2, lambda _, value: by_callback(value).loc, m)
        numpyro.sample("y", dist.Normal(copied), obs=y)

    y = 1e9 + np.tile(Y, 5)
    draws = ts.simulate(problem := ts.simulator(model).bind(y), 5000)
    assert np.std(draws.data["y"].mean(1) - draws.params["m"]) == pytest.approx(200**-0.5, rel=0.05)
    assert ts.weighted(problem).mmse["m"] - 1e9 == pytest.approx(5 * Y.sum() / 200.25, abs=0.01)


def test_a_support_that_moves_is_learned_and_a_constant_summary_is_ignored():
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.LogUniform(1, 20))), obs=y)

    y = np.random.default_rng(0).uniform(0, 5, 40)
    problem = ts.simulator(model).bind(y)
    # The posterior is a Pareto law from the largest value, with an sd of 0.13.
    for summary in (None, [ts.summaries.Quantiles(), lambda y: jnp.ones(2)]):
        point = quick(problem, summary=summary).estimate(y).point["top"]
        assert point == pytest.approx(y.max() * 40 / 39, abs=0.04)
