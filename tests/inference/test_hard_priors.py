"""Vague priors, priors in conflict with the data, heavy tails and angles, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from inference_models import located
from scipy import integrate, special, stats

import ts_ppl as ts
from ts_ppl.distributions.precise import precise
from ts_ppl.inference import solver
from ts_ppl.report.predictive import latent_draws

ANGLES = np.array([2.7, 2.9, 3.1, -2.7, -2.9, -3.1])
COUNTS, SHARES = np.array([0, 3, 7]), np.array([0.2, 0.3, 0.5])


def one_parameter(prior, family):
    return ts.simulator(lambda y: numpyro.sample("y", family(numpyro.sample("t", prior)), obs=y))


@ts.simulator
def overdispersed(y):
    mean, c = (numpyro.sample(name, dist.LogNormal(0, 5)) for name in ("mean", "c"))
    numpyro.sample("y", dist.NegativeBinomial2(mean, c), obs=y)


@pytest.mark.parametrize(
    ("family", "limit"),
    [
        (lambda c: dist.NegativeBinomial2(4.0, c), stats.poisson.logpmf(COUNTS, 4)),
        (lambda c: dist.NegativeBinomialLogits(c, jnp.log(4 / c)), stats.poisson.logpmf(COUNTS, 4)),
        (
            lambda c: dist.ZeroInflatedNegativeBinomial2(4.0, c, gate=0.5),
            np.log(stats.poisson.pmf(COUNTS, 4) / 2 + (COUNTS == 0) / 2),
        ),
        (lambda c: dist.StudentT(c, 1.0, 2.0), stats.norm.logpdf(COUNTS, 1, 2)),
        (
            lambda c: dist.MultivariateStudentT(c, jnp.ones(3), 2 * jnp.eye(3)),
            stats.norm.logpdf(COUNTS, 1, 2).sum(),
        ),
        (lambda c: dist.BetaBinomial(0.3 * c, 0.7 * c, 10), stats.binom.logpmf(COUNTS, 10, 0.3)),
        (lambda c: dist.DirichletMultinomial(SHARES * c, 10), stats.multinomial.logpmf(COUNTS, 10, SHARES)),
    ],
)
def test_densities_are_numpyros_and_reach_their_limits(family, limit):
    with jax.enable_x64(True):
        both = jax.jit(lambda c: (precise(family(c)).log_prob(COUNTS), family(c).log_prob(COUNTS)))
        for concentration in (0.01, 3.0, 1500.0, 1e4):
            np.testing.assert_allclose(*both(concentration), rtol=1e-6)
        for concentration in (1e12, 1e17, 1e200):
            np.testing.assert_allclose(both(concentration)[0], limit, rtol=1e-9)


def test_a_beta_negative_binomial_reaches_both_of_its_limits():
    with jax.enable_x64(True):
        log_prob = jax.jit(lambda *values: precise(dist.BetaNegativeBinomial(*values)).log_prob(COUNTS))
        for a, b, n in [(0.1, 0.2, 3), (4.0, 9.0, 2), (2000.0, 5000.0, 4)]:
            np.testing.assert_allclose(
                log_prob(a, b, float(n)), stats.betanbinom.logpmf(COUNTS, n, b, a), 1e-8
            )
        for values in [(1e17, 2e17, 3.0), (3.0, 2e17, 1e17)]:
            np.testing.assert_allclose(log_prob(*values), stats.nbinom.logpmf(COUNTS, 3, 2 / 3), 1e-9)


def test_shares_of_exactly_zero_or_one_are_named():
    with pytest.raises(ts.DataError, match="exactly 0 or 1 at 'y'"):
        ts.mle(one_parameter(dist.Exponential(), lambda t: dist.Beta(t, 2.0)).bind(np.array([0.0, 0.4, 1.0])))


def test_a_vague_negative_binomial_matches_the_grid():
    y = np.random.default_rng(0).negative_binomial(3, 3 / 8, 200)
    mean, c = np.meshgrid(np.geomspace(3, 8, 80), np.geomspace(0.8, 8, 80))
    log_likelihood = stats.nbinom.logpmf(y[:, None, None], c, c / (c + mean)).sum(0)
    weights = special.softmax(log_likelihood - (np.log(mean) ** 2 + np.log(c) ** 2) / 50)
    result = ts.posterior(overdispersed.bind(y))
    for name, values in {"mean": mean, "c": c}.items():
        exact = (weights * values).sum()
        assert result.mmse[name] == pytest.approx(exact, abs=0.01)
        assert result.sd[name] == pytest.approx((weights * (values - exact) ** 2).sum() ** 0.5, rel=0.02)
    assert not any(result.heavy_tailed.values())


def test_a_maximum_at_infinity_is_named_and_spares_the_other_parameters():
    with pytest.warns(ts.ReliabilityWarning, match="on the boundary for 'c'"):
        result = ts.mle(overdispersed.bind(np.array([6, 7, 8, 8, 9, 10])))
    assert (result.point["mean"], result.sd["mean"]) == pytest.approx((8, (8 / 6) ** 0.5), rel=1e-3)
    assert np.isnan(result.sd["c"])


@ts.simulator
def student_by_factor(y):
    numpyro.factor("y", dist.StudentT(numpyro.sample("t", dist.LogNormal(0, 10))).log_prob(y).sum())


@pytest.mark.parametrize(
    "model",
    [
        student_by_factor,
        pytest.param(one_parameter(dist.LogNormal(0, 10), dist.StudentT), marks=pytest.mark.slow),
    ],
)
def test_vague_degrees_of_freedom_match_the_grid(model):
    y, df = np.random.default_rng(1).standard_t(4, 50), np.geomspace(0.3, 1e8, 4000)
    weights = special.softmax(stats.t.logpdf(y[:, None], df).sum(0) - np.log(df) ** 2 / 200)
    result = ts.posterior(model.bind(y))
    assert result.mmae["t"] == pytest.approx(np.interp(0.5, weights.cumsum(), df), rel=0.02)


def test_modes_and_maxima_far_outside_the_prior_are_reached():
    model = one_parameter(dist.Normal(0, 3), lambda t: dist.Cauchy(t, 1.0))
    noise, grid = np.random.default_rng(0).normal(size=100), np.linspace(-10, 510, 52_001)
    for far in (50, 500):  # the posterior follows the larger cluster only to the nearer place
        y = noise + far * (np.arange(100) >= 30)
        log_likelihood = stats.cauchy.logpdf(y[:, None], grid).sum(0)
        assert ts.mle(model.bind(y)).point["t"] == pytest.approx(grid[log_likelihood.argmax()], abs=0.01)
        exact = special.softmax(log_likelihood - grid**2 / 18) @ grid
        assert ts.posterior(model.bind(y)).mmse["t"] == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
def test_a_remote_maximum_need_not_lie_on_an_axis():
    prior = dist.Normal(0, 1).expand([2])
    model, rng = (
        one_parameter(prior, lambda t: dist.MultivariateStudentT(2.0, t, jnp.eye(2))),
        np.random.default_rng(0),
    )
    centres = rng.choice([-1, 1], (10, 2)) * rng.uniform(10, 20, (10, 2))
    y = rng.normal(size=(10, 600, 2)) + (np.arange(600) % 10 < 7)[:, None] * centres[:, None]
    batch = model.bind(y[0]).batch(y=y)
    np.testing.assert_allclose(ts.mle(batch).point["t"], centres, atol=0.4)
    np.testing.assert_allclose(ts.posterior(batch).mmse["t"], centres, atol=0.4)


@pytest.mark.parametrize(
    ("prior", "family", "y", "exact"),
    [
        (lambda: dist.Beta(0.001, 0.001), dist.Bernoulli, np.ones(10), stats.beta(10.001, 0.001)),
        pytest.param(
            lambda: dist.Gamma(0.001, 0.001), dist.Poisson, np.zeros(10),
            stats.gamma(0.001, scale=1 / 10.001), marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: dist.Dirichlet(np.full(3, 0.01)), dist.Categorical, np.zeros(10),
            stats.beta([10.01, 0.01, 0.01], [0.02, 10.02, 10.02]), marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: dist.InverseGamma(0.001, 0.001), lambda t: dist.Normal(0, t**0.5), np.ones(20),
            stats.invgamma(10.001, scale=10.001), marks=pytest.mark.slow,
        ),
    ],
)  # fmt: skip
def test_mass_within_rounding_of_a_bound_counts(prior, family, y, exact):
    result = ts.posterior(one_parameter(prior(), family).bind(y))
    np.testing.assert_allclose((result.mmse["t"] - exact.mean()) / exact.std(), 0, atol=0.02)
    np.testing.assert_allclose(result.sd["t"], exact.std(), rtol=0.06)


@pytest.mark.parametrize(
    ("prior", "method"),
    [
        (lambda: dist.VonMises(0.0, 1e-4), ts.posterior),
        pytest.param(lambda: dist.Uniform(-np.pi, np.pi), ts.posterior, marks=pytest.mark.slow),
        pytest.param(lambda: dist.VonMises(0.0, 1e-4), ts.nuts, marks=pytest.mark.slow),
    ],
)
def test_an_angle_is_summarised_on_the_circle(prior, method):
    model = one_parameter(prior(), lambda t: dist.VonMises(t, 6.0))
    exact = stats.vonmises(-6 * np.cos(ANGLES).sum())
    for turned in (0.0, -0.1, 0.1):
        problem = model.bind((ANGLES + turned) % (2 * np.pi))
        result, maximum = method(problem), ts.mle(problem)
        for point, interval in ((result.mmse, result.interval()), (maximum.point, maximum.interval())):
            assert abs(point["t"]) <= np.pi + 1e-9
            assert abs(np.exp(1j * point["t"]) + np.exp(1j * turned)) < 0.015
            np.testing.assert_allclose(interval["t"] - point["t"], exact.interval(0.9), atol=0.025)
        assert (result.sd["t"], maximum.sd["t"]) == pytest.approx((exact.std(),) * 2, rel=0.05)
    with pytest.raises(ts.DataError, match="radians"):
        model.bind(np.degrees(ANGLES))


@pytest.mark.slow
@pytest.mark.parametrize("method", [ts.posterior, ts.nuts])
def test_replicates_come_from_the_fitted_angle_though_it_is_no_target(method):
    def model(y):
        mu, kappa = numpyro.sample("mu", dist.VonMises(0.0, 1e-4)), numpyro.sample("kappa", dist.Gamma(20, 2))
        numpyro.sample("y", dist.VonMises(mu, kappa), obs=y)

    angles = latent_draws(method(ts.simulator(model, targets=["kappa"]).bind(ANGLES)))["mu"]
    assert np.exp(1j * angles).mean() == pytest.approx(-1, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("y", [[1.0], [1.0, 3.0]])
def test_a_heavy_tail_is_followed_and_named(y):
    @ts.simulator
    def model(y):
        mu, s = numpyro.sample("mu", dist.Normal(0, 1000)), numpyro.sample("s", dist.HalfCauchy(5))
        numpyro.sample("y", dist.Normal(mu, s), obs=y)

    s, n = np.geomspace(1e-6, 1e9, 4000), len(y)
    density = s ** (1 - n) * np.exp(-n * np.var(y) / s**2 / 2) / np.sqrt(1e6 + s**2 / n) / (25 + s**2)
    variance = integrate.trapezoid(density / (1e-6 + n / s**2), s) / integrate.trapezoid(density, s)
    for seed in range(4):
        result = ts.posterior(model.bind(np.array(y)), seed=seed)
        assert result.sd["mu"] == pytest.approx(variance**0.5, rel=0.25)
        assert "'mu', 's' rest on a heavy tail" in str(result)


@pytest.mark.slow
def test_weights_reach_the_ends_of_a_curved_ridge():
    @ts.simulator
    def banana(y):
        a, b = numpyro.sample("a", dist.Normal(0, 1)), numpyro.sample("b", dist.Normal(0, 1000))
        numpyro.sample("y", dist.Normal(b - a**2, 0.5), obs=y)

    for seed in range(15):
        result = ts.weighted(banana.bind(np.zeros(1)), seed=seed)
        assert (result.mmse["b"], result.sd["b"]) == pytest.approx((1, 1.5), rel=0.1)


def test_any_quantile_survives_the_thinning_of_a_large_batch(monkeypatch):
    monkeypatch.setattr(solver, "_KEPT_VALUES", 1)
    y = np.random.default_rng(0).normal(size=(50, 4))
    result = ts.posterior(located.bind(y[0]).batch(y=y))
    assert result.num_draws == 128
    for level in (1e-4, 0.37, 0.9973, 0.999):
        exact = stats.norm.ppf(level, y.sum(1) / 4.25, 4.25**-0.5)
        np.testing.assert_allclose(result.quantile(level)["m"], exact, atol=0.1 * 4.25**-0.5)
