"""The quick samplers, against SciPy."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from ts_ppl.distributions.sampling import sample
from ts_ppl.distributions.variates import binomial_quantile, poisson_quantile

LEVELS = np.linspace(1e-9, 1 - 1e-9, 20_001)


def largest_gap(found, law, levels):
    """How far each level lies outside the step of the distribution function at its quantile."""
    return max((law.cdf(found - 1) - levels).max(), (levels - law.cdf(found)).max())


def test_count_quantiles_at_any_mean():
    rates = np.c_[[0, 1e-9, 0.3, 7, 24, 24.01, 30, 100, 1e4, 1e9]]
    totals = np.c_[[0, 1, 9, 9, 48, 49, 60, 200, 1000, 1000, 10**9, 10**9]]
    chances = np.c_[[0.4, 0.3, 0, 1, 0.5, 0.5, 0.59, 0.125, 0.0241, 0.99, 1e-8, 0.2]]
    with jax.enable_x64(True):
        poisson = np.asarray(jax.jit(poisson_quantile)(LEVELS + 0 * rates, rates))
        binomial = np.asarray(jax.jit(binomial_quantile)(LEVELS + 0 * totals, totals, chances))
    assert largest_gap(poisson, stats.poisson(rates), LEVELS) < 1e-5
    levels = np.where(chances > 0.5, 1 - LEVELS, LEVELS)
    assert largest_gap(binomial, stats.binom(totals, chances), levels) < 1e-5


SHAPES = np.array([0.05, 0.9, 1.0, 3.0, 1e4])
FAMILIES = {
    "gamma": (lambda: dist.Gamma(SHAPES, 2.0), stats.gamma(SHAPES, scale=0.5)),
    "inverse gamma": (lambda: dist.InverseGamma(SHAPES, 2.0), stats.invgamma(SHAPES, scale=2)),
    "beta": (lambda: dist.Beta(SHAPES, 2.0), stats.beta(SHAPES, 2)),
    "dirichlet": (lambda: dist.Dirichlet(SHAPES), stats.beta(SHAPES, SHAPES.sum() - SHAPES)),
    "student": (lambda: dist.StudentT(SHAPES + 1, 1.0, 2.0), stats.t(SHAPES + 1, 1, 2)),
    "negative binomial": (
        lambda: dist.NegativeBinomial2(30.0, SHAPES),
        stats.nbinom(SHAPES, SHAPES / (SHAPES + 30)),
    ),
    "beta binomial": (lambda: dist.BetaBinomial(SHAPES, 2.0, 80), stats.betabinom(80, SHAPES, 2)),
    "zero-inflated": (
        lambda: dist.ZeroInflatedDistribution(dist.Binomial(1, np.ones(5)), gate=0.7),
        stats.bernoulli(0.3),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_draws_follow_their_law(family):
    make, law = FAMILIES[family]

    def draw(key):
        base = make()
        return sample(base.expand((20_000, *base.batch_shape)), base, key)

    with jax.enable_x64(True):
        draws = np.asarray(jax.jit(draw)(jax.random.key(0)))
    for point in law.ppf(np.c_[[0.01, 0.1, 0.5, 0.9, 0.99]]):
        share = law.cdf(point)
        assert (
            np.abs((draws <= point).mean(0) - share) <= 4 * (share * (1 - share) / 20_000) ** 0.5 + 1e-9
        ).all()
