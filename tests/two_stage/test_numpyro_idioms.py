"""Flat priors and NumPyro's censored distributions, trained as they are written."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import stats

import ts_ppl as ts
from ts_ppl.model.generative import generative

LINEAR = {"regressor": ts.regressors.Linear(), "num_simulations": 4000}
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


@pytest.mark.parametrize("prior", [FLAT, pytest.param(dist.Normal().mask(False), marks=pytest.mark.slow)])
def test_a_flat_prior_trains_with_a_proposal(prior, tmp_path):
    model = ts.simulator(lambda y: sample("y", dist.Normal(sample("m", prior)), obs=y))
    problem = model.bind(y := np.random.default_rng(0).normal(6, 1, 25))
    ts.train(problem, proposal={"m": dist.Uniform(-10, 10)}, **LINEAR).save(tmp_path / "file")
    result = ts.load(tmp_path / "file").estimate(problem)
    assert result.point["m"] == pytest.approx(y.mean(), abs=0.07)
    assert result.sd["m"] == pytest.approx(0.2, rel=0.1)
    assert ts.simulate(problem, 100, given={"m": 3.0}).data["y"].mean() == pytest.approx(3, abs=0.1)


@ts.simulator
def lifetimes(y, limit):
    rate = sample("rate", dist.Gamma(3, 2))
    with plate("units", len(y)):
        sample("y", dist.RightCensoredDistribution(dist.Exponential(rate), censored=y >= limit), obs=y)


@pytest.mark.slow
def test_flags_that_the_model_computes_give_the_limits():
    rng, problem = np.random.default_rng(0), lifetimes.bind(np.full(40, 0.5), 1.0)
    y = np.minimum(rng.exponential(size=(200, 40)) / rng.uniform(0.5, 3, (200, 1)), 1.0)
    estimator, exact = ts.train(problem, **LINEAR), stats.gamma(3 + (y < 1).sum(1), scale=1 / (2 + y.sum(1)))
    result = estimator.estimate_many(problem.batch(y=y))
    assert np.mean(((result.point["rate"] - exact.mean()) / exact.std()) ** 2) < 0.25**2
    assert estimator.estimate(lifetimes.bind(y[0], 1.0)).point["rate"] == pytest.approx(
        result.point["rate"][0]
    )
    with pytest.raises(ts.DataError, match="another design"):
        estimator.estimate(lifetimes.bind(y[0], 2.0))
    assert ts.crlb(problem, {"rate": 2.0}).variance["rate"] == pytest.approx(
        4 / 40 / (1 - np.exp(-2)), rel=0.01
    )


LIMITS = np.linspace(1, 2, 6)
FLAGS = {
    "at the limit": (dist.RightCensoredDistribution, lambda y: y == LIMITS, "high"),
    "not an event": (dist.RightCensoredDistribution, lambda y: (y < LIMITS).astype(int) == 0, "high"),
    "below": (dist.LeftCensoredDistribution, lambda y: ~(y > LIMITS), "low"),
    "strictly beyond": (dist.RightCensoredDistribution, lambda y: y > LIMITS, None),
    "the wrong side": (dist.LeftCensoredDistribution, lambda y: y >= LIMITS, None),
    "at the largest value": (dist.RightCensoredDistribution, lambda y: y >= y.max(), None),
}


@pytest.mark.parametrize("name", FLAGS)
def test_only_a_comparison_that_censoring_would_satisfy_gives_limits(name):
    family, flags, side = FLAGS[name]
    model = ts.simulator(
        lambda y: sample("y", family(dist.Normal(sample("m", dist.Normal())), flags(y)), obs=y)
    )
    problem = model.bind(LIMITS)
    if side is None:
        with pytest.raises(ts.ModelError, match=r"flags do not say.*censored=y [<>]= limit"):
            ts.simulate(problem, 2)
    else:
        np.testing.assert_allclose(getattr(generative(problem).domain("y"), side), LIMITS, rtol=1e-6)
