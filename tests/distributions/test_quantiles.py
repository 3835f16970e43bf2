import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ts_ppl as ts
from ts_ppl.distributions.quantiles import has_quantile, quantile
from ts_ppl.simulation.sampler import Sampler, order_statistic_cost


def mixture():
    return dist.MixtureSameFamily(
        dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([-2.0, 3.0]), 1.0)
    )


FAMILIES = {
    "Weibull": (lambda: dist.Weibull(3.0, 0.7), stats.weibull_min(0.7, scale=3)),
    "Gamma": (lambda: dist.Gamma(0.4, 2.0), stats.gamma(0.4, scale=0.5)),
    "Beta": (lambda: dist.Beta(0.5, 3.0), stats.beta(0.5, 3)),
    "StudentT": (lambda: dist.StudentT(2.5, 1.0, 2.0), stats.t(2.5, 1, 2)),
    "InverseGamma": (lambda: dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
    "LogNormal": (lambda: dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "Kumaraswamy": (lambda: dist.Kumaraswamy(2.0, 1.0), stats.beta(2, 1)),
    "mixture": (
        mixture,
        stats.Mixture([stats.Normal(mu=-2, sigma=1), stats.Normal(mu=3, sigma=1)], weights=[0.3, 0.7]),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_quantiles_match_scipy_in_double_precision(name):
    make, reference = FAMILIES[name]
    levels = np.array([1e-9, 0.01, 0.5, 0.9, 1 - 1e-6])
    with jax.enable_x64(True):
        values = np.asarray(jax.jit(lambda: quantile(make(), levels))())
    np.testing.assert_allclose(reference.cdf(values), levels, rtol=1e-6)


def test_a_subclass_with_its_own_sampler_does_not_inherit_quantiles():
    class Clipped(dist.Normal):
        def sample(self, key, sample_shape=()):
            return super().sample(key, sample_shape).clip(0)

    assert not has_quantile(Clipped(0.0, 1.0))
    assert not has_quantile(dist.Poisson(2.0))


@pytest.mark.parametrize("name", ["Weibull", "Gamma", "Beta", "StudentT", "mixture"])
def test_order_statistics_have_the_law_of_drawing_and_sorting(name):
    make, reference = FAMILIES[name]

    @ts.simulator(data=["y"])
    def model():
        numpyro.sample("unused", dist.Uniform())
        numpyro.sample("y", make(), sample_shape=(60,))

    problem, ranks = model.bind(), np.array([0, 1, 17, 18, 45, 59])
    assert order_statistic_cost(problem, "y")
    direct = next(Sampler(problem, ("y",), 1, ranks={"y": (60, ranks)}).chunks(0, 2048))["y"]
    rng = np.random.default_rng(0)
    draws = (
        reference.sample((2048, 60), rng=rng)
        if name == "mixture"
        else reference.rvs((2048, 60), random_state=rng)
    )
    sorted_ = np.sort(draws)[:, ranks]
    # The gaps test the joint law.
    for a, b in ((direct, sorted_), (np.diff(direct), np.diff(sorted_))):
        assert stats.ks_2samp(a, b).pvalue.min() > 1e-4


@pytest.mark.parametrize(
    ("name", "shape"), [("mixture", (50,)), ("Beta", ()), ("StudentT", (3,)), ("InverseGamma", ())]
)
def test_shortcuts_in_sampling_keep_the_law(name, shape):
    make, reference = FAMILIES[name]

    @ts.simulator(data=["y"])
    def model():
        numpyro.sample("unused", dist.Uniform())
        numpyro.sample("y", make(), sample_shape=shape)

    assert stats.kstest(ts.simulate(model.bind(), 4000).data["y"].ravel(), reference.cdf).pvalue > 1e-3
