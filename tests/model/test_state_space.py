"""A centred state-space model has its joint mode where the noise is almost nil, far from all its mass."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import ts_ppl as ts


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ts_ppl.ReliabilityWarning")  # so few draws are flagged
def test_nuts_does_not_start_in_the_neck_of_the_funnel():
    def model(y):
        step, noise = sample("step", dist.LogNormal(-0.5, 0.5)), sample("noise", dist.LogNormal(-0.5, 0.5))
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(step, len(y))), noise), obs=y)

    rng, times, logs = np.random.default_rng(0), np.arange(1, 65), np.linspace(-2.5, 1, 70)
    y = rng.normal(rng.normal(0, 0.5, 64).cumsum(), 0.8)
    variances, vectors = np.linalg.eigh(np.minimum.outer(times, times))
    sds = np.sqrt(np.exp(2 * logs)[:, None, None] * variances + np.exp(2 * logs)[:, None])
    prior = stats.norm.logpdf(logs, -0.5, 0.5)
    weights = special.softmax(stats.norm.logpdf(y @ vectors, 0, sds).sum(-1) + prior + prior[:, None])
    result = ts.nuts(ts.simulator(model).bind(y), num_chains=2)
    assert result.mmse["noise"] == pytest.approx(weights.sum(0) @ np.exp(logs), abs=0.05)
    assert result.mmse["step"] == pytest.approx(weights.sum(1) @ np.exp(logs), abs=0.05)
