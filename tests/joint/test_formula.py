"""Formulas give what JAX gives, for many draws at once and from a file's tree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ts_ppl._jax.formula import Formula, InexpressibleError
from ts_ppl.two_stage.saving.registry import REGISTRY

MATRIX = np.arange(12.0).reshape(4, 3)


def decay(a, v, k):
    def step(level, rate):
        return level * jnp.exp(-(rate**2)) + a, (level, 1.0)

    last, (levels, ones) = jax.lax.scan(step, 1.0, v, reverse=True)
    return jnp.append(levels * ones, last)


FUNCTIONS = {
    "ratio": lambda a, v, k: a / v[0] - v[-1] ** 2 + a**-3 + 2.0**a,
    "links": lambda a, v, k: jax.nn.softmax(v) + jax.nn.sigmoid(a) + jax.nn.softplus(v),
    "special": lambda a, v, k: jax.scipy.special.gammaln(1 + 1 / a) + jax.scipy.stats.norm.cdf(v),
    "products": lambda a, v, k: MATRIX @ v + (jnp.outer(v, v) @ MATRIX.T).sum(0) + v @ v,
    "batched product": lambda a, v, k: jnp.einsum("ij,ik->kji", MATRIX * a, MATRIX[:, :2] + v[:2]),
    "moves": lambda a, v, k: jnp.stack([v[::-1], jnp.roll(v, 1), v[np.array([2, 2, 0])]]).T.ravel()[1:],
    "updates": lambda a, v, k: jnp.pad(v.at[1].set(a), 1, constant_values=a),
    "order": lambda a, v, k: jnp.sort(v).cumsum() + v.argmax() + v.min() + v.std() + jnp.diff(v).prod(),
    "choice": lambda a, v, k: (
        jnp.where(k == 1, a, jnp.clip(v, -0.5, 0.5)) + (v > 0).all() + (k - 4) // 2 + k % 2
    ),
    "constant": lambda a, v, k: jnp.ones(2),
    "scan": decay,
}


def formula_of(function):
    with jax.enable_x64(True):
        return Formula.of(jax.make_jaxpr(function)(1.0, np.ones(3), 1))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_agrees_with_jax(name):
    rng = np.random.default_rng(0)
    inputs = [rng.lognormal(size=20), rng.normal(size=(20, 3)), rng.integers(3, size=20)]
    with jax.enable_x64(True):
        expected = np.asarray(jax.jit(jax.vmap(FUNCTIONS[name]))(*inputs))
    stored = REGISTRY.decode(*REGISTRY.encode(formula_of(FUNCTIONS[name])))
    np.testing.assert_allclose(np.broadcast_to(stored(inputs)[0], expected.shape), expected, rtol=1e-11)


@pytest.mark.parametrize(
    "function",
    [lambda a, v, k: jax.lax.while_loop(lambda x: x < 9, lambda x: 2 * x, a), lambda a, v, k: v.at[k].set(a)],
)
def test_what_is_no_formula_is_refused(function):
    with pytest.raises(InexpressibleError):
        formula_of(function)
