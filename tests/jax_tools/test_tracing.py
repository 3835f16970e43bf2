"""A traced function is frozen, and equal to another only if it computes the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ts_ppl._jax.tracing import trace

X = np.arange(1, 4, dtype=np.float32)


def looped(x, factor=2.0, reverse=False, last=False):
    carry, steps = jax.lax.scan(lambda c, v: (factor * c + v,) * 2, 0.0, x, reverse=reverse)
    return carry if last else steps


def through_callback(power):
    return lambda x: jax.pure_callback(lambda v: v**power, x, x)


DIFFERENT = [
    lambda x: x + 1,
    lambda x: x + 1.0000001,
    lambda x: x - 1,
    lambda x: 1 - x,
    lambda x: x[::-1] - 1,
    lambda x: x**2,
    lambda x: x**3,
    lambda x: x * X,
    lambda x: x * X[::-1],
    lambda x: x.sum(),
    lambda x: (x.sum(),),
    lambda x: jax.lax.stop_gradient(x.sum()),
    lambda x: jnp.linalg.slogdet(jnp.diag(x))[0],
    lambda x: jnp.linalg.slogdet(jnp.diag(x))[1],
    lambda x: jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    lambda x: jax.lax.cond(x[0] > 0, jnp.cos, jnp.sin, x),
    lambda x: jax.lax.while_loop(lambda v: v[0] < 9, lambda v: 2 * v, x),
    lambda x: jax.lax.while_loop(lambda v: v[0] < 5, lambda v: 2 * v, x),
    lambda x: x + jax.random.normal(jax.random.key(0)),
    lambda x: x + jax.random.normal(jax.random.key(1)),
    lambda x: jax.lax.map(lambda u: jax.lax.map(lambda v: u - v, x), x),
    lambda x: jax.lax.map(lambda u: jax.lax.map(lambda v: v - u, x), x),
    jax.nn.relu,
    looped,
    lambda x: looped(x, 3.0),
    lambda x: looped(x, reverse=True),
    lambda x: looped(x, last=True),
]


def test_functions_are_equal_to_themselves_alone_and_compute_what_they_did():
    first, second = ([trace(function, X) for function in DIFFERENT] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(DIFFERENT)
    for traced, function in zip(first, DIFFERENT, strict=True):
        np.testing.assert_allclose(traced(X + 1), function(jnp.asarray(X + 1)), rtol=1e-6)


def test_later_changes_do_not_reach_it_and_other_arrays_compile_nothing():
    weights, settings, compilations = X.copy(), {"offset": 1.0}, []

    def function(x):
        return x @ weights + settings["offset"]

    @jax.jit
    def slope(traced):
        compilations.append(traced)
        return jax.grad(traced)(X)

    before = trace(function, X)
    weights *= 2
    np.testing.assert_array_equal([slope(before), slope(trace(function, X))], [X, 2 * X])
    assert len(compilations) == 1
    settings["offset"] = 2.0
    assert (before(X), trace(function, X)(X)) == (15, 30)
    with pytest.raises(TypeError, match="traced for the shapes"):
        before(X[:2])


def test_a_callback_shares_nothing():
    call = jax.jit(lambda traced: traced(X))
    np.testing.assert_array_equal([call(trace(through_callback(p), X)) for p in (1, 2)], [X, X**2])
