import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import special

from ts_ppl._jax.vectorise import map_points
from ts_ppl.inference.psis import smoothed

SPECIAL = np.array([0.0, 1.0, -1.0, 2.0, -2.0, 3.0, 0.5, -0.5, np.inf, np.nan])


def both_ways(function, shared, points):
    with jax.enable_x64(True):
        traced = jax.make_jaxpr(function)(shared, points[0])
        fast = jax.jit(lambda shared, points: map_points(traced, [shared], points))
        plain = jax.jit(jax.vmap(function, (None, 0)))
        return np.asarray(fast(shared, points)), np.asarray(plain(shared, points))


def test_logs_agree_with_the_library_to_rounding():
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [10 ** rng.uniform(-300, 300, 9000), rng.normal(1, 1e-6, 999), rng.normal(size=9000), SPECIAL]
    )
    np.testing.assert_allclose(*both_ways(lambda _, x: jnp.log(x), 0.0, x[None]), rtol=1e-15)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            both_ways(lambda _, x: jnp.log1p(x), 0.0, x[None])[0][0], np.log1p(x), rtol=1e-15
        )


def test_powers_agree_with_the_library():
    rng = np.random.default_rng(0)
    x, y = (np.concatenate([rng.normal(size=150) * 5, SPECIAL]) for _ in range(2))
    y = y[~np.isinf(y)]
    np.testing.assert_allclose(*both_ways(lambda x, y: x**y, x, y), rtol=1e-13)
    np.testing.assert_allclose(*both_ways(lambda x, y: (x / y) ** y, x, y), rtol=1e-13)
    np.testing.assert_allclose(*both_ways(lambda x, y: jnp.log(x / y), x, y), atol=1e-14)


def test_short_reductions_agree_with_the_library():
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    x[:10, 1] = SPECIAL
    np.testing.assert_allclose(*both_ways(lambda _, x: jax.nn.logsumexp(x), 0.0, x), atol=1e-14)


@pytest.mark.parametrize("count", [40, 2048])
def test_smoothed_weights_agree_with_arviz(count):
    log_weights = np.random.default_rng(0).normal(size=(4, count)) * np.array([[0.05], [1], [2], [6]])
    weights, pareto_k = smoothed(special.softmax(log_weights, axis=1))
    expected = array_stats.psislw(-log_weights)  # it negates its input
    np.testing.assert_allclose(np.log(weights), expected[0], atol=1e-6)
    np.testing.assert_allclose(pareto_k, expected[1], atol=1e-6)
