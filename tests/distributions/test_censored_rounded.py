import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import optimize, special, stats

import ts_ppl as ts
from ts_ppl.distributions import GEV, Censored, Rounded
from ts_ppl.distributions.numpyro_censored import accurate
from ts_ppl.distributions.tails import log_tails

FAMILIES = {
    "Weibull": (lambda: dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "LogNormal": (lambda: dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "Pareto": (lambda: dist.Pareto(2.0, 3.0), stats.pareto(3, scale=2)),
    "Gumbel": (lambda: dist.Gumbel(1.0, 2.0), stats.gumbel_r(1, 2)),
    "GEV": (lambda: GEV(1.0, 2.0, 0.2), stats.genextreme(-0.2, 1, 2)),
    "Logistic": (lambda: dist.Logistic(1.0, 2.0), stats.logistic(1, 2)),
    "Laplace": (lambda: dist.Laplace(1.0, 2.0), stats.laplace(1, 2)),
    "Cauchy": (lambda: dist.Cauchy(1.0, 2.0), stats.cauchy(1, 2)),
    "Gompertz": (lambda: dist.Gompertz(0.5, 2.0), stats.gompertz(0.5, scale=0.5)),
    "Gamma": (lambda: dist.Gamma(np.array([0.3, 3, 500]), 2.0), stats.gamma([0.3, 3, 500], scale=0.5)),
    "StudentT": (lambda: dist.StudentT(np.array([1.0, 4, 50]), 1.0, 2.0), stats.t([1, 4, 50], 1, 2)),
    "Beta": (lambda: dist.Beta(2.0, 30.0), stats.beta(2, 30)),
    "Poisson": (lambda: dist.Poisson(40.0), stats.poisson(40)),
    "NegativeBinomial": (lambda: dist.NegativeBinomial2(6.0, 2.0), stats.nbinom(2, 0.25)),
    "Binomial": (lambda: dist.Binomial(50, 0.3), stats.binom(50, 0.3)),
    "Geometric": (lambda: dist.Geometric(0.2), stats.geom(0.2, loc=-1)),
}


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", FAMILIES)
def test_tails_match_scipy(name):
    family, reference = FAMILIES[name]
    small = np.array([1e-9, 1e-3, 0.2, 0.5])[:, None]
    far = small if name in ("Poisson", "Binomial", "Geometric") else np.vstack([small, [1e-60]])
    x = np.vstack([reference.ppf(small), reference.isf(far), reference.ppf(small[:1]) * 0 - 1])
    lower, upper = jax.jit(lambda x: log_tails(family(), x))(x)
    np.testing.assert_allclose(lower, reference.logcdf(x), rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(upper, reference.logsf(x), rtol=1e-5, atol=1e-9)


def test_tails_of_a_mixture_and_of_a_decreasing_transform():
    x = np.array([-30.0, 0.0, 4.0, 40.0])

    def tails(x):
        mixture = dist.MixtureSameFamily(
            dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([0, 9.0]))
        )
        return log_tails(mixture, x), log_tails(dist.InverseGamma(3.0, 2.0), x)

    mixture, inverse_gamma = jax.jit(tails)(x)
    expected = special.logsumexp(stats.norm.logsf(x[:, None], [0, 9]), b=[0.3, 0.7], axis=1)
    np.testing.assert_allclose(mixture[1], expected, atol=1e-10)
    np.testing.assert_allclose(inverse_gamma[1], stats.invgamma(3, scale=2).logsf(x), rtol=1e-6)


def test_censoring_far_into_the_tail_in_single_precision():
    def far():
        weibull = Censored(dist.Weibull(1.0, 2.0), high=30.0).log_prob(30.0)
        normal = Censored(dist.Normal(0.0, 1.0), low=-40.0).log_prob(-40.0)
        gamma = Censored(dist.Gamma(2.0, 1.0), high=900.0).log_prob(900.0)
        return weibull, normal, gamma, Rounded(dist.Normal(0.0, 1.0), 1.0).log_prob(30.0)

    with jax.enable_x64(False):
        found = jax.jit(far)()
    expected = [-900, stats.norm.logcdf(-40), np.log(901) - 900, stats.norm.logsf(29.5)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_per_unit_limits_give_scipys_likelihood_and_its_gradient():
    y = np.array([0.5, 1.0, 2.0, 3.0, 7.0])
    low, high = np.array([0.5, -np.inf, 0.0, 1.0, 1.0]), np.array([4, 1, np.inf, 3, np.inf])

    def reference(p):
        t = stats.t(*p)
        return t.logcdf(y[0]) + t.logsf(y[[1, 3]]).sum() + t.logpdf(y[[2, 4]]).sum()

    point = np.array([4.0, 1.0, 2.0])
    total = jax.value_and_grad(lambda p: Censored(dist.StudentT(*p), low, high).log_prob(y).sum())
    value, gradient = jax.jit(total)(point)
    assert value == pytest.approx(reference(point), rel=1e-7)
    np.testing.assert_allclose(gradient, optimize.approx_fprime(point, reference, 1e-7), rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "atoms"),
    [
        (lambda: Rounded(dist.Weibull(2.0, 0.8), 0.5), np.arange(0, 200, 0.5)),
        (lambda: Censored(dist.Poisson(4.0), low=2, high=6), np.arange(2, 7)),
        (lambda: Censored(Rounded(dist.Normal(0.1, 0.2), 0.1), low=-0.1, high=0.3), np.arange(-1, 4) / 10),
        (lambda: Rounded(Censored(dist.Normal(0.0, 2.0), low=-1.0, high=2.0), 1.0), np.arange(-1.0, 3)),
    ],
    ids=["rounded", "counts", "rounded then censored", "censored then rounded"],
)
def test_draws_and_probabilities_agree(family, atoms):
    evaluate = jax.jit(
        lambda key: (family().sample(key, (20_000,)), family().log_prob(atoms), family().cdf(atoms))
    )
    draws, log_prob, cdf = map(np.asarray, evaluate(jax.random.key(0)))
    assert np.exp(log_prob).sum() == pytest.approx(1, abs=1e-7)
    np.testing.assert_allclose(cdf, np.exp(log_prob).cumsum(), atol=1e-7)
    np.testing.assert_allclose(np.isclose(draws[:, None], atoms).mean(0), np.exp(log_prob), atol=0.012)


def test_rounding_to_a_fine_step_gives_the_density_and_zero_has_a_gradient():
    def log_prob(shape, step, y):
        return Rounded(dist.Weibull(2.0, shape), step).log_prob(y)

    evaluate = jax.jit(jax.value_and_grad(log_prob))
    for step in (1e-13, 1e-4, 1e-2):
        expected = stats.weibull_min.logpdf(1.5, 3.0, scale=2) + np.log(step)
        assert evaluate(3.0, step, 1.5)[0] == pytest.approx(expected, abs=1e-4)
    for shape in (0.5, 3.0):
        value, slope = evaluate(shape, 1e-6, 0.0)
        assert value == pytest.approx(stats.weibull_min.logcdf(5e-7, shape, scale=2))
        assert slope == pytest.approx(np.log(2.5e-7), rel=1e-3)


def test_quantile_functions():
    levels = np.array([0.01, 0.3, 0.6, 0.99])
    exact = stats.weibull_min.ppf(levels, 1.5, scale=2)
    censored, rounded = jax.jit(
        lambda base: (Censored(base, 0.5, 3.0).icdf(levels), Rounded(base, 0.5).icdf(levels))
    )(dist.Weibull(2.0, 1.5))
    np.testing.assert_allclose(censored, exact.clip(0.5, 3))
    np.testing.assert_allclose(rounded, np.round(exact * 2) / 2)


def lifetimes(y, observe):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    numpyro.sample("y", observe(dist.Weibull(scale, 2.0)), obs=y)


@pytest.mark.parametrize("limit", [0.1, 6.1])  # float32 rounds one up and the other down
def test_single_precision_data_at_the_limit_count_as_censored(limit):
    y = np.array([0.05, limit], np.float32)
    problem = ts.simulator(lifetimes).bind(y, lambda base: Censored(base, high=limit))
    density = jax.jit(lambda inputs: problem.program.density(inputs, {"scale": 2.0}))(problem.inputs)
    assert density.pointwise["y"][1] == pytest.approx(-((limit / 2) ** 2))


def test_supports_admit_rounded_zeros_and_refuse_impossible_values():
    model = ts.simulator(lifetimes)
    assert model.bind([0.0, 1.0], lambda base: Rounded(base, 0.5)).observed["y"][0] == 0
    for y, observe in [
        ([-0.5, 1.0], lambda base: Rounded(base, 0.5)),
        ([0.0, 1.0], lambda base: Censored(base, high=6)),
        ([1.0, 6.5], lambda base: Censored(base, high=6)),
    ]:
        with pytest.raises(ts.DataError, match="outside its support"):
            model.bind(y, observe)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Censored(dist.Normal()), "needs a limit"),
        (lambda: Censored(dist.Normal(), 2, 1), "low < high"),
        (lambda: Censored(dist.Normal(), high=[1, np.nan]), "NaN"),
        (lambda: Censored(dist.Poisson(1.0), high=2.5), "whole numbers"),
        (lambda: Censored(dist.Normal().expand([2]).to_event(1), high=1), "event shape"),
        (lambda: Rounded(dist.Poisson(1.0), 5), "continuous"),
        (lambda: Rounded(dist.Normal, 5), "wraps a NumPyro distribution"),
        (lambda: Rounded(dist.Normal(), 0), "step"),
    ],
)
def test_bad_arguments_are_explained(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_censoring_inside_a_scan_with_a_limit_per_column():
    high, y = np.array([1.0, 2.0]), np.array([[0.3, 2.0], [1.0, -1.0], [0.5, 0.7]])

    @ts.simulator
    def series(y):
        phi = numpyro.sample("phi", dist.Uniform(-1, 1))

        def step(previous, observed):
            law = Censored(dist.StudentT(5.0, phi * previous), high=high)
            return numpyro.sample("y", law, obs=observed).sum(), None

        scan(step, 0.0, y)

    problem = series.bind(y)
    found = jax.jit(lambda inputs: problem.program.density(inputs, {"phi": 0.5}))(problem.inputs)
    z = y - 0.5 * np.append(0, y.sum(1)[:-1])[:, None]
    expected = np.where(y == high, stats.t.logsf(z, 5), stats.t.logpdf(z, 5))
    np.testing.assert_allclose(found.pointwise["y"], expected, rtol=1e-6)


def test_numpy_data_meet_traced_limits_and_steps():
    y, base = np.array([1.0, 2.0]), dist.Exponential(1.0)
    censored, rounded = jax.jit(lambda x: (Censored(base, low=x).log_prob(y), Rounded(base, x).log_prob(y)))(
        1.0
    )
    np.testing.assert_allclose(censored, [np.log1p(-np.exp(-1)), -2])
    np.testing.assert_allclose(rounded, np.log(2 * np.sinh(0.5)) - y)


def test_integrated_tails_have_second_derivatives_in_a_shape_parameter():
    def log_prob(shape):
        return Censored(dist.Gamma(shape), high=4.0).log_prob(4.0)

    values = stats.gamma.logsf(4.0, 2.5 + 1e-3 * np.arange(-1, 2))
    assert jax.jit(jax.hessian(log_prob))(2.5) == pytest.approx(np.diff(values, 2)[0] / 1e-6, rel=1e-4)


@pytest.mark.parametrize(
    ("base", "exact"),
    [
        (dist.TruncatedNormal(70.0, 15.0, high=100.0), stats.truncnorm(-np.inf, 2, 70, 15)),
        (dist.TruncatedNormal(70.0, 15.0, low=40.0), stats.truncnorm(-2, np.inf, 70, 15)),
        (dist.Levy(10.0, 30.0), stats.levy(10, 30)),
    ],
)
def test_tails_keep_their_sides_whichever_end_the_support_has(base, exact):
    limits = np.array([50.0, 90.0])

    @jax.jit
    def terms(values):
        return [
            Censored(base, low=limits).log_prob(values),
            accurate(dist.LeftCensoredDistribution(base, np.ones(2, bool))).log_prob(values),
            Censored(base, high=limits).log_prob(values),
            accurate(dist.RightCensoredDistribution(base, np.ones(2, bool))).log_prob(values),
        ]

    with jax.enable_x64(True):
        np.testing.assert_allclose(
            terms(limits), [exact.logcdf(limits)] * 2 + [exact.logsf(limits)] * 2, rtol=1e-6
        )
