"""What ArviZ makes of an exported posterior, against a normal mean's closed forms."""

import arviz_stats
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import ts_ppl as ts

Y = np.random.default_rng(0).normal(1, 1, 30)
SEEN = np.arange(30) % 4 > 0


@ts.simulator
def located(y, seen=True, prior_sd=3.0):
    mean = numpyro.sample("mean", dist.Normal(0, prior_sd))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mean, 1).mask(seen), obs=y)


def left_out(y):
    """The distribution of each value, given the others."""
    variance = 1 / (len(y) - 1 + 1 / 9)
    return stats.norm((y.sum() - y) * variance, np.sqrt(1 + variance))


def elpd(tree):
    return arviz_stats.loo(tree).elpd


def in_rows(hours, running, rate):
    numpyro.sample("y", dist.Exponential(rate).mask(~running), obs=hours)
    numpyro.factor("survivors", jnp.where(running, -rate * hours, 0.0))


def in_subsets(hours, running, rate):
    numpyro.sample("y", dist.Exponential(rate), obs=hours[~running])
    numpyro.factor("survivors", -rate * hours[running])


def as_a_factor(hours, running, rate):
    numpyro.factor("y", jnp.where(running, 0.0, jnp.log(rate)) - rate * hours)


@pytest.mark.parametrize(
    "form", [in_rows, *(pytest.param(f, marks=pytest.mark.slow) for f in (in_subsets, as_a_factor))]
)
def test_factors_count_in_the_log_likelihood(form):
    model = ts.simulator(
        lambda hours, running: form(hours, running, numpyro.sample("rate", dist.Gamma(1, 1)))
    )
    hours = np.random.default_rng(0).exponential(size=60).clip(max=1.2)
    failed = (hours < 1.2).astype(int)
    shape, rate = 1 + failed.sum(), 1 + hours.sum()
    exact = special.gammaln(shape) - shape * np.log(rate)
    exact -= special.gammaln(shape - failed) - (shape - failed) * np.log(rate - hours)
    tree = ts.posterior(model.bind(hours, failed == 0)).to_datatree(log_likelihood=True)
    assert elpd(tree) == pytest.approx(exact.sum(), abs=0.1)


def test_masked_rows_are_left_out():
    tree = ts.posterior(located.bind(np.where(SEEN, Y, np.nan), SEEN)).to_datatree(log_likelihood=True)
    np.testing.assert_array_equal(tree.log_likelihood["y_observation"], np.flatnonzero(SEEN))
    assert elpd(tree) == pytest.approx(left_out(Y[SEEN]).logpdf(Y[SEEN]).sum(), abs=0.1)


@pytest.mark.slow
def test_padded_rows_are_left_out():
    sets = {"short": Y[:18], "long": Y}
    tree = ts.posterior(located.bind(Y).batch(y=sets)).to_datatree(log_likelihood=True)
    exact = {label: left_out(y).logpdf(y).sum() for label, y in sets.items()}
    assert elpd(tree) == pytest.approx(sum(exact.values()), abs=0.2)
    for label in sets:
        assert elpd(tree.sel(dataset=label)) == pytest.approx(exact[label], abs=0.1)


@pytest.mark.slow
def test_the_log_prior_shows_a_conflict():
    tree = ts.posterior(located.bind(Y, prior_sd=0.1)).to_datatree(log_likelihood=True)
    np.testing.assert_allclose(tree.log_prior["mean"], stats.norm(0, 0.1).logpdf(tree.posterior["mean"]))
    weak = ts.posterior(located.bind(Y)).to_datatree(log_prior=True)
    assert (
        arviz_stats.psense(weak, group="prior")["mean"]
        < 0.05
        < arviz_stats.psense(tree, group="prior")["mean"]
    )


@pytest.mark.parametrize("prior_sd", [1.0, 300.0, pytest.param(1000.0, marks=pytest.mark.slow)])
def test_arviz_does_not_overrate_weighted_draws(prior_sd):
    draws = {"mean": np.random.default_rng(0).normal(0, prior_sd, 4000)}
    with pytest.warns(ts.ReliabilityWarning) if prior_sd > 1 else np.errstate():
        fit = ts.weighted(located.bind(Y), draws=draws)
    shown = float(arviz_stats.ess(fit.to_datatree())["mean"])
    assert fit.ess / 3 < shown < 2 * fit.ess + 12


@pytest.mark.slow
@pytest.mark.parametrize("seen", [True, SEEN])
def test_replicates_come_from_their_own_draws(seen):
    tree = ts.compare(located.bind(Y, seen), estimators={}).to_datatree(log_likelihood=True)
    y = Y[np.broadcast_to(seen, 30)]
    noise = tree.posterior_predictive["y"] - tree.posterior["mean"]
    assert float(noise.mean(noise.dims[-1]).var()) == pytest.approx(1 / len(y), rel=0.1)
    np.testing.assert_allclose(arviz_stats.loo_pit(tree)["y"], left_out(y).cdf(y), atol=0.04)
