"""Posteriors of awkward models against closed forms and grids."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from inference_models import (
    FLAT,
    assert_matches,
    ceiling,
    censored,
    flat_normal,
    lifetime_data,
    lifetimes,
    lifetimes_on_grid,
    located,
    regression,
    regression_data,
    squared,
    summed,
)
from scipy import special, stats

import ts_ppl as ts


def on_line(grid, log_density, name="m"):
    weights = special.softmax(log_density)
    mean = weights @ grid
    return {name: mean}, {name: np.sqrt(weights @ (grid - mean) ** 2)}


@pytest.mark.parametrize("seed", range(5))
def test_small_samples_match_the_grid(seed):
    y = lifetime_data(seed, 23)
    assert_matches(ts.weighted(lifetimes.bind(y), seed=seed), *lifetimes_on_grid(y), mean_within=0.05)


@pytest.mark.slow
def test_heavy_ties_in_a_large_sample_match_the_grid_in_little_memory(monkeypatch):
    from ts_ppl.inference import evaluation

    shapes, compiled = [], evaluation._compiled
    monkeypatch.setattr(evaluation, "_compiled", lambda *a: shapes.append(block := compiled(*a)) or block)
    y = np.ceil(lifetime_data(0, 130_000) / 6) * 6 - 3
    result = ts.weighted(lifetimes.bind(y), num_draws=256)
    assert_matches(result, *lifetimes_on_grid(y, (49, 51), (1.9, 2.1)))
    assert max(block.tiles * block.tile for block in shapes if block.tiles * block.tile < 512) <= 32


@pytest.mark.parametrize("centre", [0.0, 1.0, 3.0])
@pytest.mark.parametrize("seed", range(4))
def test_a_second_mode_gets_its_weight(centre, seed):
    y, grid = 4 + 0.5 * np.random.default_rng(seed).normal(size=20), np.linspace(-3, 3, 60_001)
    exact = on_line(grid, -((grid - centre) ** 2) / 8 - 2 * ((y[:, None] - grid**2) ** 2).sum(0))
    result = ts.posterior(squared.bind(y, centre), seed=seed)
    assert_matches(result, *exact, mean_within=0.03)
    assert (result.method, result.diagnostics["modes"]) == ("weighted", 2)


@pytest.mark.slow
def test_a_second_mode_in_the_tail_of_the_prior_is_not_lost():
    rng, grid = np.random.default_rng(6), np.linspace(-8, 8, 8001)
    y, centre = rng.normal(0, 1.5, (100, 1)) ** 2 + 0.5 * rng.normal(size=(100, 20)), rng.normal(0, 3, 100)
    exact = special.softmax(
        -((grid - centre[:, None]) ** 2) / 8 - 40 * (y.mean(1)[:, None] - grid**2) ** 2, 1
    )
    result = ts.posterior(squared.bind(y[0], 0.0).batch(y=y, centre=centre))
    np.testing.assert_allclose(result.sd["m"], np.sqrt(exact @ grid**2 - (exact @ grid) ** 2), rtol=0.05)


@pytest.mark.slow
def test_the_one_narrow_mode_among_many_is_found():
    @ts.simulator
    def wave(t, y):
        numpyro.sample("y", dist.Normal(jnp.sin(numpyro.sample("m", dist.Uniform(0, 3)) * t), 0.5), obs=y)

    rng, t, grid = np.random.default_rng(0), np.arange(200.0), np.linspace(2.1, 2.2, 5001)
    y = np.sin(2.15 * t) + 0.5 * rng.normal(size=200)
    exact = on_line(grid, -2 * ((y - np.sin(grid[:, None] * t)) ** 2).sum(1))
    for seed in range(5):
        assert_matches(ts.posterior(wave.bind(t, y), seed=seed), *exact)


def test_a_mode_on_a_kink_gets_its_weight():
    @ts.simulator
    def kinked(y):
        m = numpyro.sample("m", FLAT)
        numpyro.factor("y", jnp.logaddexp(-jnp.abs(m) - m**2 / 8, 1 - 2 * (m - y) ** 2))

    grid = np.linspace(-12, 12, 24_001)
    exact = on_line(grid, np.logaddexp(-np.abs(grid) - grid**2 / 8, 1 - 2 * (grid - 3) ** 2))
    assert_matches(ts.posterior(kinked.bind(3.0)), *exact, mean_within=0.05)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1e9, 1), (1e-9, 1e-10), (-3e9, 1e8)])
def test_flat_priors_at_any_scale(centre, spread):
    y = centre + spread * np.random.default_rng(0).normal(size=50)
    total = ((y - y.mean()) ** 2).sum()
    sigma = np.sqrt(total / 2) * np.exp(special.gammaln(23.5) - special.gammaln(24))
    means = {"mu": y.mean(), "sigma": sigma}
    sds = {"mu": np.sqrt(total / 46 / 50), "sigma": np.sqrt(total / 46 - sigma**2)}
    for seed in range(3):
        assert_matches(ts.weighted(flat_normal.bind(y), seed=seed), means, sds)


@pytest.mark.parametrize(("centre", "spread"), [(1e9, 10.0), (0.0, 1e10), (0.0, 0.1)])
def test_data_far_from_zero_or_from_the_prior(centre, spread):
    y = 1e9 * (spread > 1) + 30 + np.random.default_rng(0).normal(size=20)
    precision = 20 + spread**-2
    mean = y.mean() + (centre - y.mean()) / spread**2 / precision
    assert_matches(ts.posterior(located.bind(y, centre, spread)), {"m": mean}, {"m": precision**-0.5})


@pytest.mark.parametrize("top", [2.0, 5.0, 4000.0])
def test_impossible_draws_get_no_weight(top):
    y = np.random.default_rng(0).uniform(0, top, 40)
    exact, result = stats.pareto(43, scale=y.max()), ts.posterior(ceiling.bind(y))
    assert_matches(result, {"theta": exact.mean()}, {"theta": exact.std()})
    assert result.draws["theta"][result.weights > 0].min() >= y.max()


def test_both_ends_of_the_support_may_move():
    @ts.simulator
    def between(y):
        low, high = numpyro.sample("low", dist.Uniform(-10, 0)), numpyro.sample("high", dist.Uniform(0, 10))
        numpyro.sample("y", dist.Uniform(low, high), obs=y)

    y = np.random.default_rng(0).uniform(-2, 3, 1000)
    gap = np.ptp(y) / 997
    means = {"low": y.min() - gap, "high": y.max() + gap}
    assert_matches(ts.weighted(between.bind(y)), means, {"low": gap, "high": gap})
    with pytest.warns(ts.ReliabilityWarning, match="boundary"):
        fit = ts.mle(between.bind(y))
    assert [fit.point["low"], fit.point["high"]] == pytest.approx([y.min(), y.max()], abs=1e-6)
    with pytest.raises(ts.DataError, match=r"'y'.*zero likelihood"):
        ts.posterior(between.bind(y + 20))


def test_unidentified_parameters_stay_as_wide_as_the_truth():
    y = np.random.default_rng(0).normal(2, 1, 500)
    covariance = np.linalg.inv(500 + np.eye(2) / 9)
    mean, sd = covariance.sum(1)[0] * y.sum(), np.sqrt(covariance[0, 0])
    assert_matches(ts.posterior(summed.bind(y)), {"a": mean, "b": mean}, {"a": sd, "b": sd})


def test_an_improper_posterior_is_not_reliable():
    @ts.simulator
    def improper(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", FLAT) + numpyro.sample("b", FLAT), 1.0), obs=y)

    with pytest.warns(ts.ReliabilityWarning):
        assert not ts.weighted(improper.bind(np.arange(5.0))).reliable


def test_factors_scales_masks_and_several_sites_add_up():
    @ts.simulator
    def mixed(y, seen, z):
        m = numpyro.sample("m", dist.Normal(0, 1).mask(False))
        numpyro.factor("penalty", -((m - 1) ** 2) / 2)
        with numpyro.plate("rows", len(y)), numpyro.handlers.mask(mask=seen):
            numpyro.sample("y", dist.Normal(m * numpyro.param("one", 1.0), 1), obs=y)
        with numpyro.handlers.scale(scale=3.0):
            numpyro.sample("z", dist.Normal(m, 1), obs=z)

    y = np.array([1.0, np.nan, 3.0, 1e30])
    problem = mixed.bind(y, np.array([True, False, True, False]), 5.0)
    assert_matches(ts.posterior(problem), {"m": 20 / 6}, {"m": 6**-0.5})
    assert ts.mle(problem).point["m"] == pytest.approx(20 / 6)


def test_constrained_vectors_keep_their_shapes():
    @ts.simulator
    def constrained(counts):
        chances = numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))
        numpyro.sample("one", dist.Normal().expand([1]))
        numpyro.sample("root", dist.LKJCholesky(2, 3.0))
        numpyro.sample("counts", dist.Multinomial(20, chances), obs=counts)

    exact, result = stats.dirichlet([13, 8, 2]), ts.posterior(constrained.bind(np.array([12, 7, 1])))
    assert_matches(result, {"p": exact.mean(), "one": np.zeros(1)}, {"p": exact.var() ** 0.5, "one": 1})
    assert result.sd["root"][1, 0] == pytest.approx(7**-0.5, rel=0.05)
    assert result.mmse["p"].sum() == pytest.approx(1)


@pytest.mark.slow
def test_numpyros_censored_distribution():
    time, survived = np.r_[1:6, [6.0] * 100], np.arange(105) >= 5
    logs, shape = np.linspace(1, 24, 900)[:, None], np.exp(np.linspace(-2.5, 2, 400))
    hazard = np.exp(special.logsumexp(shape[:, None] * np.log(time), axis=1) - shape * logs)
    density = 5 * (np.log(shape) - shape * logs) + shape * np.log(120) - hazard
    weights = special.softmax(density - (logs - 5) ** 2 / 32 - np.log(shape) ** 2 / 2).sum(0)
    assert_matches(
        ts.posterior(censored.bind(time, survived)), *on_line(shape, np.log(weights + 1e-300), "shape")
    )


def test_many_parameters():
    x, y = regression_data(20)
    covariance = np.linalg.inv(x.T @ x + np.eye(20) / 9)
    result = ts.posterior(regression.bind(x, y))
    assert_matches(result, {"beta": covariance @ x.T @ y}, {"beta": np.diag(covariance) ** 0.5})
    assert result.method == "weighted"


def test_weights_need_no_gradient_and_the_others_say_that_they_do():
    @ts.simulator
    def opaque(y):
        m = numpyro.sample("m", dist.Normal(0, 1))
        mean = jax.pure_callback(
            lambda m: 2 * m, jax.ShapeDtypeStruct((), m.dtype), m, vmap_method="expand_dims"
        )
        numpyro.sample("y", dist.Normal(mean, 1), obs=y)

    problem = opaque.bind(2.0)
    assert_matches(ts.weighted(problem), {"m": 0.8}, {"m": 0.2**0.5})
    with pytest.raises(ts.ModelError, match="gradient"):
        ts.nuts(problem)


@pytest.mark.parametrize("method", ["weighted", "nuts", "posterior", "mle"])
def test_a_model_without_data_is_refused(method):
    with pytest.raises(ts.ModelError, match="'y' has no observed data"):
        getattr(ts, method)(ts.simulator(located.model, data=["y"]).bind(None))
    with pytest.raises(TypeError, match="bind"):
        getattr(ts, method)(located)


@pytest.mark.parametrize("name", ["eight_schools", "kidiq", "ar5"])
def test_posteriordb(name, reference_data, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "benchmarks")])
    from posterior_models import posteriordb

    problem, errors = posteriordb(reference_data / "posteriordb", name)
    result = ts.posterior(problem)
    assert result.reliable
    np.testing.assert_array_less(errors(result), 0.1)
