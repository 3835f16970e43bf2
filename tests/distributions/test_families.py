import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

from ts_ppl.distributions import GEV, GAndK

LEVELS = np.array([1e-9, 1e-3, 0.1, 0.37, 0.5, 0.9, 1 - 1e-6])[:, None]


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def test_gev_matches_scipy_with_the_other_sign():
    xi = np.array([-0.9, -0.4, -0.04, -1e-9, 0.0, 1e-5, 0.049, 0.051, 0.3, 0.45])
    reference = stats.genextreme(-xi, 3.0, 2.0)
    x = reference.ppf(LEVELS)

    @jax.jit
    def evaluate(xi):
        d = GEV(3.0, 2.0, xi)
        return d.log_prob(x), d.cdf(x), d.icdf(LEVELS), d.icdf(np.array([[0.0], [1.0]])), d.mean, d.variance

    log_prob, cdf, quantiles, ends, mean, variance = evaluate(xi)
    np.testing.assert_allclose(log_prob, reference.logpdf(x), rtol=1e-8)
    np.testing.assert_allclose(cdf, reference.cdf(x), rtol=1e-10)
    np.testing.assert_allclose(quantiles, x, rtol=1e-10)
    np.testing.assert_allclose(ends, reference.support(), rtol=1e-10)
    clear = np.abs(xi) > 0.01  # SciPy's moments cancel near zero
    np.testing.assert_allclose(mean[clear], reference.mean()[clear], rtol=1e-7)
    np.testing.assert_allclose(variance[clear], reference.var()[clear], rtol=1e-4)
    np.testing.assert_allclose([mean[4], variance[4]], stats.gumbel_r(3, 2).stats(), rtol=1e-8)


def test_gev_gradient_is_right_at_zero_concentration_and_clean_outside_the_support():
    gradient = jax.jit(jax.value_and_grad(lambda p, x: GEV(*p).log_prob(x)))
    z = 1.7
    expected = z**2 / 2 * (1 - np.exp(-z)) - z
    for xi in (0.0, 1e-12, -1e-9):
        assert gradient(np.array([0, 1, xi]), z)[1][2] == pytest.approx(expected, rel=1e-6)
    for xi, x in [(-0.5, 2.0), (-0.5, 9.0), (0.5, -2.0), (0.5, -30.0), (0.0, -1e4)]:
        value, slope = gradient(np.array([0, 1, xi]), x)
        assert value == -np.inf
        np.testing.assert_array_equal(slope, 0)


def g_and_k_quantile(z, a, b, g, k):
    return a + b * (1 + 0.8 * (1 - np.exp(-g * z)) / (1 + np.exp(-g * z))) * (1 + z**2) ** k * z


def test_g_and_k_inverts_its_quantile_function_across_the_usual_prior():
    rng = np.random.default_rng(0)
    a, b, g, k = rng.uniform(0, 10, (4, 500))
    g, k = g * rng.choice([-1, 1], 500), k * rng.choice([0, 0.05, 1], 500)
    z = stats.norm.ppf(LEVELS)
    x = g_and_k_quantile(z, a, b, g, k)
    slope = g_and_k_quantile(z + 1e-20j, a, b, g, k).imag * 1e20
    log_prob, cdf, quantiles = jax.jit(lambda d: (d.log_prob(x), d.cdf(x), d.icdf(LEVELS)))(GAndK(a, b, g, k))
    np.testing.assert_allclose(quantiles, x, rtol=1e-8)
    np.testing.assert_allclose(cdf, np.broadcast_to(LEVELS, x.shape), rtol=1e-7)
    np.testing.assert_allclose(log_prob, stats.norm.logpdf(z) - np.log(slope), rtol=1e-7, atol=1e-7)


def test_g_and_k_has_first_and_second_derivatives():
    x, point = np.array([-1.0, 2.5, 3.0, 3.1, 40.0]), np.array([3.0, 1.0, 2.0, 0.5])
    total = jax.jit(jax.value_and_grad(lambda p: GAndK(*p).log_prob(x).sum()))
    numerical = optimize.approx_fprime(point, lambda p: np.append(*total(p)), 1e-7)
    np.testing.assert_allclose(total(point)[1], numerical[0], rtol=1e-4)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(lambda p: total(p)[1]))(point), numerical[1:], rtol=1e-3)


@pytest.mark.parametrize(
    "family", [lambda: GEV(1, 2, -0.2), lambda: GAndK(3, 1, 2, 0.5)], ids=["GEV", "GAndK"]
)
def test_draws_follow_the_cdf_in_single_precision(family):
    def transformed(key):
        draws = family().sample(key, (5000,))
        return family().cdf(draws), family().log_prob(draws)

    with jax.enable_x64(False):
        uniform, log_prob = jax.jit(transformed)(jax.random.key(0))
    assert log_prob.dtype == jnp.float32
    assert np.isfinite(log_prob).all()
    assert stats.kstest(uniform, "uniform").pvalue > 0.01
