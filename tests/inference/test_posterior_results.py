"""Given draws, decisions, batches, and what a Posterior shows and exports."""

import warnings
from types import SimpleNamespace

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from inference_models import (
    assert_matches,
    lifetime_data,
    lifetimes,
    lifetimes_on_grid,
    located,
    regression,
    regression_data,
    squared,
)
from scipy import optimize, special, stats

import ts_ppl as ts
from ts_ppl.inference import evaluation, solver

Y = lifetime_data(0, 23)
FACTOR = 1.0


@pytest.fixture(scope="module")
def result():
    return ts.posterior(lifetimes.bind(Y))


def unreliable(call, *args, match, **kwargs):
    with pytest.warns(ts.ReliabilityWarning, match=match) as caught:
        fit = call(*args, **kwargs)
    assert len(caught) == 1
    return fit


def test_given_draws_replace_the_prior_and_carry_the_likelihood_as_it_is():
    draws = np.random.default_rng(0).exponential(size=5000)
    weights = special.softmax(stats.norm.logpdf(1.5, draws))
    fit = ts.weighted(located.bind(1.5, -50.0, 0.1), draws={"m": draws})
    assert fit.reliable is True
    np.testing.assert_allclose(fit.weights, weights, rtol=1e-10)
    assert fit.mmse["m"] == pytest.approx(weights @ draws)
    assert fit.mmae["m"] == np.quantile(draws, 0.5, weights=weights, method="inverted_cdf")
    assert fit.ess == pytest.approx(1 / (weights**2).sum())


def test_the_weighted_median_of_three_draws_is_the_heavy_one():
    side = np.sqrt(2 * np.log(8))
    fit = unreliable(ts.weighted, located.bind(0.0), draws={"m": [side, -side, 0.0]}, match="collapsed")
    np.testing.assert_allclose(fit.weights, [0.1, 0.1, 0.8])
    assert fit.mmae["m"] == 0


def test_sites_without_draws_come_from_their_priors_and_few_draws_collapse():
    rng, problem = np.random.default_rng(0), lifetimes.bind(Y)
    assert_matches(ts.weighted(problem, draws={"scale": rng.uniform(1, 200, 200_000)}), *lifetimes_on_grid(Y))
    draws = {"scale": rng.uniform(1, 200, 5000), "shape": rng.uniform(0.5, 20, 5000)}
    fit = unreliable(ts.weighted, problem, draws=draws, num_draws=500, match="500 draws")
    assert fit.reliable is False
    assert fit.reason in repr(fit)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"size": [1.0]}, "'size', which is no site"),
        ({"scale": [1.0, np.nan]}, "'scale': 1 of 2 values are NaN"),
        ({"scale": np.ones((4, 2))}, r"'scale'.*shape \(4, 2\)"),
        ({"scale": [1.0, 2.0], "shape": [1.0]}, "equally many"),
        ({"b10": [1.0]}, "'b10' is derived"),
        ({"scale": [-1.0], "shape": [1.5]}, "zero likelihood"),
        ({}, "one or more"),
        ([1.0], "dict of arrays"),
    ],
)
def test_bad_draws_are_explained(draws, message):
    with pytest.raises(ts.DataError, match=message):
        ts.weighted(lifetimes.bind(Y), draws=draws)


def test_a_prior_without_a_sampler_serves_the_search_but_needs_draws():
    class OnlyDensity(dist.Normal):
        def sample(self, key, sample_shape=()):
            raise NotImplementedError

    @ts.simulator
    def model(y):
        a, b = numpyro.sample("a", dist.Normal()), numpyro.sample("b", OnlyDensity().expand([1]))
        numpyro.sample("y", dist.Normal(a + b[0]), obs=y)

    problem = model.bind(3.0)
    assert_matches(ts.weighted(problem), {"a": 1.0}, {"a": (2 / 3) ** 0.5})
    with pytest.raises(ts.DataError, match="'b' has no prior to draw from"):
        ts.weighted(problem, draws={"a": np.zeros(200)})


def test_bad_options_are_explained(result):
    problem = result.problem
    for call, message in [
        (lambda: ts.weighted(problem, num_draws=10**12), "num_draws"),
        (lambda: ts.nuts(problem, num_chains=0), "num_chains"),
        (lambda: ts.nuts(problem, target_accept_prob=1), "target_accept_prob"),
        (lambda: result.interval(90), "between 0 and 1"),
        (lambda: result.minimize("cubed"), "Unknown loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_intervals_are_the_exact_quantiles():
    fit = ts.weighted(located.bind(1.5))
    np.testing.assert_allclose(fit.interval(0.8)["m"], stats.norm(1.2, 0.8**0.5).interval(0.8), atol=0.01)


def test_seeds_repeat_and_no_global_option_changes(result):
    assert ts.posterior(result.problem).mmse == result.mmse
    assert ts.posterior(result.problem, seed=jax.random.key(1)).mmse != result.mmse
    assert not jax.config.jax_enable_x64


def test_named_losses(result):
    assert result.minimize("squared") == result.mmse
    assert result.minimize("absolute") == result.mmae
    assert result.minimize(ts.losses.Quantile(0.95))["b10"] == result.interval(0.9)["b10"][1]
    draws, huber = result.draws["scale"], ts.losses.Huber(2.0)
    exact = optimize.minimize_scalar(lambda e: result.weights @ huber.of_error(e - draws)).x
    assert result.minimize(huber)["scale"] == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize(("batch_size", "within"), [(None, 1e-3), (64, 0.1)])
def test_a_joint_loss(result, batch_size, within):
    def loss(estimate, truth):
        ratios = [values["scale"] / values["shape"] for values in (estimate, truth)]
        return 1e-12 * ((ratios[0] - ratios[1]) ** 2 + 50 * jnp.log(estimate["shape"] / truth["shape"]) ** 2)

    draws, fit = result.draws, result.minimize(loss, batch_size=batch_size)
    shape = np.exp(result.weights @ np.log(draws["shape"]))
    exact = {"shape": shape, "scale": shape * (result.weights @ (draws["scale"] / draws["shape"]))}
    for name, value in exact.items():
        assert abs(fit[name] - value) < within * result.sd[name]


def test_a_loss_is_read_afresh_and_an_equal_one_compiles_nothing(result, monkeypatch, caplog):
    def minimiser():
        return result.minimize(lambda e, t: (e["scale"] - FACTOR * t["scale"]) ** 2, steps=200)["scale"]

    assert minimiser() == pytest.approx(result.mmse["scale"])
    monkeypatch.setitem(globals(), "FACTOR", 1.1)
    with jax.log_compiles():
        assert minimiser() == pytest.approx(1.1 * result.mmse["scale"])
        assert "Compiling" in caplog.text
        caplog.clear()
        assert minimiser() == pytest.approx(1.1 * result.mmse["scale"])
    assert "Compiling" not in caplog.text


def test_a_bounded_loss_picks_the_heavier_mode():
    fit = ts.posterior(squared.bind(np.full(20, 4.0), 1.0))
    assert fit.minimize(lambda e, t: -jnp.exp(-((e["m"] - t["m"]) ** 2) * 50))["m"] == pytest.approx(
        2, abs=0.01
    )


def test_arviz_takes_the_datatree(result):
    tree = result.to_datatree(log_likelihood=True)
    np.testing.assert_array_equal(tree.observed_data["y"], Y)
    assert tree.log_likelihood["y"].dims == ("chain", "draw", "units")
    draw = tree.posterior.isel(chain=1, draw=7)
    exact = stats.weibull_min.logpdf(Y, float(draw["shape"]), scale=float(draw["scale"]))
    np.testing.assert_allclose(tree.log_likelihood["y"][1, 7], exact)
    summary = arviz_stats.summary(tree, round_to="none")
    assert abs(summary.loc["shape", "mean"] - result.mmse["shape"]) < 0.05 * result.sd["shape"]
    assert 1 < arviz_stats.loo(tree).p < 3
    assert "log_likelihood" not in result.to_datatree().children


def test_odd_site_names_stay_text():
    names = ["σ", "a/b", "<b>", "draw", "ess"]

    @ts.simulator
    def odd(y):
        with numpyro.plate("σ's", 2):
            total = sum(numpyro.sample(name, dist.Normal()) for name in names)
            numpyro.sample("y", dist.Normal(total, 1), obs=y)

    fit = ts.weighted(odd.bind(np.zeros(2)))
    assert list(fit.to_pandas().index[::2]) == [f"{name}[0]" for name in names]
    assert "&lt;b&gt;" in fit._repr_html_()
    assert "<b>" not in fit._repr_html_()
    assert len(arviz_stats.summary(fit.to_datatree(log_likelihood=True))) == 10


def test_a_ragged_labelled_batch_with_an_invalid_member():
    sets = {"north": lifetime_data(1, 23), "bad": -Y, "south": lifetime_data(2, 40), "west": Y}
    groups = pd.concat({name: pd.Series(y) for name, y in sets.items()}).groupby(level=0, sort=False)
    fit = unreliable(ts.posterior, lifetimes.bind(Y).batch(y=groups), match="1 of 4 data sets are invalid")
    table = fit.to_pandas()
    assert table["method"].to_dict() == dict.fromkeys(sets, "weighted") | {"bad": "invalid"}
    assert fit.reliable.tolist() == [True, False, True, True]
    assert "outside its support" in fit.reason[1]
    assert table.loc["bad"].iloc[:-2].isna().all()
    for name in ("north", "south", "west"):
        means, sds = lifetimes_on_grid(sets[name])
        assert abs(table.loc[name, "b10"] - means["b10"]) < 0.05 * sds["b10"]
    np.testing.assert_allclose((fit.draws["shape"] * fit.weights).sum(1), fit.mmse["shape"])
    tree = fit.to_datatree(log_likelihood=True)
    assert tree.log_likelihood["y"].dims == ("chain", "draw", "dataset")
    assert tree.sel(dataset="south").log_likelihood.sizes["dataset"] == 40
    assert tree.observed_data["y"].count("units").values.tolist() == [23, 0, 40, 23]
    assert "3 are reliable" in repr(fit)


def test_a_batch_has_its_own_covariates_and_compiles_once():
    x, y = regression_data(2, rows=9 * 30)
    x, y = x.reshape(9, 30, 2), y.reshape(9, 30)
    problem = regression.bind(x[0], y[0])
    ts.posterior(problem.batch(x=x[:2], y=y[:2]))
    compiled = evaluation._compiled.cache_info().misses
    fit = ts.posterior(problem.batch(x=x, y=y))
    assert evaluation._compiled.cache_info().misses == compiled
    exact = np.linalg.solve(x.mT @ x + np.eye(2) / 9, x.mT @ y[..., None])[..., 0]
    assert (np.abs(fit.mmse["beta"] - exact) < 0.02 * fit.sd["beta"]).all()


def test_a_large_batch_keeps_fewer_draws_and_the_same_summaries(monkeypatch):
    batch = lifetimes.bind(Y).batch(y=lifetime_data(0, 4, 23))
    full = ts.posterior(batch)
    monkeypatch.setattr(solver, "_KEPT_VALUES", 1)
    thin = ts.posterior(batch)
    assert thin.draws["scale"].shape == (4, 128)
    pd.testing.assert_frame_equal(thin.to_pandas(0.95), full.to_pandas(0.95))


@ts.simulator
def needle(y):
    """Nearly all of the mass lies in a peak that a search from the prior does not find."""
    m = numpyro.sample("m", dist.Normal(0, 3))
    numpyro.factor("y", jnp.logaddexp(-(m**2), 30 - ((m - y) / 1e-4) ** 2))


def estimator_giving(estimate):
    return SimpleNamespace(estimate=estimate, estimate_many=estimate)


def test_the_search_starts_at_the_estimate():
    fit = ts.posterior(needle.bind(4.0), estimator_giving(lambda _: SimpleNamespace(point={"m": 4.0002})))
    assert fit.mmse["m"] == pytest.approx(4, abs=1e-5)


@pytest.mark.parametrize("point", [{"b10": 20.0}, {"shape": 20.0}, {"scale": np.nan, "shape": 1.0}])
def test_a_partial_or_poor_estimate_does_no_harm(result, point):
    def estimate(_):
        warnings.warn("atypical", ts.ReliabilityWarning, stacklevel=1)
        return SimpleNamespace(point=point)

    assert_matches(ts.posterior(result.problem, estimator_giving(estimate)), result.mmse, result.sd)


def test_an_estimator_for_another_size_is_passed_over_with_a_warning(result):
    def refuse(_):
        raise ts.DataError("It was trained for 50 values.")

    with pytest.warns(UserWarning, match="trained for 50"):
        assert ts.posterior(result.problem, estimator_giving(refuse)).mmse == result.mmse
