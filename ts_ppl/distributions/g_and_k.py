"""The g-and-k distribution, which is defined by its quantile function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

_C = 0.8  # by convention; it keeps the quantile function increasing for every g when k >= 0


def _standard(z: Any, g: Any, k: Any) -> jax.Array:
    return (1 + _C * jnp.tanh(g * z / 2)) * (1 + z**2) ** k * z


def _stretch(z: Any, g: Any, k: Any) -> tuple[jax.Array, jax.Array]:
    """``log(_standard(z) / z)``, and the slope of ``log|_standard(z)|`` in ``log|z|``."""
    skew = jnp.tanh(g * z / 2)
    elasticity = 1 + 2 * k * z**2 / (1 + z**2) + _C * g * z * (1 - skew**2) / (2 + 2 * _C * skew)
    return jnp.log1p(_C * skew) + k * jnp.log1p(z**2), elasticity


@jax.custom_jvp
def _invert(x: jax.Array, g: jax.Array, k: jax.Array) -> jax.Array:
    """The z at which ``_standard`` equals x: Newton's method on log|z|, kept inside a bracket."""
    precision = jnp.finfo(x.dtype)
    sign, target = jnp.sign(x), jnp.log(jnp.clip(jnp.abs(x), precision.tiny, precision.max))

    def asymptote(level: jax.Array) -> jax.Array:
        return jnp.where(level < 0, level, level / (1 + 2 * k))

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, low, high, at, _ = state
        stretch, slope = _stretch(sign * jnp.exp(at), g, k)
        excess = at + stretch - target
        low, high = jnp.where(excess < 0, at, low), jnp.where(excess < 0, high, at)
        change = excess / slope
        # A Newton step within the nearer half of the bracket cannot cycle.
        trusted = (slope > 0) & (jnp.abs(change) <= (high - low) / 2)
        new = jnp.where(trusted, at - change, (low + high) / 2)
        return count + 1, low, high, new, jnp.any(jnp.abs(new - at) > float(precision.eps) ** 0.6)

    knee = k * float(np.log(2))
    low = asymptote(target - float(np.log(1 + _C)) - jnp.maximum(knee, 0)) - 0.1
    high = asymptote(target - float(np.log(1 - _C)) - jnp.minimum(knee, 0)) + 0.1
    start = (0, low, high, asymptote(target), jnp.array(True))
    return sign * jnp.exp(jax.lax.while_loop(lambda s: s[4] & (s[0] < 60), step, start)[3])


@_invert.defjvp
def _invert_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    z = _invert(*primals)
    (stretch, slope), shift = jax.jvp(lambda g, k: _stretch(z, g, k), primals[1:], tangents[1:])
    return z, (tangents[0] * jnp.exp(-stretch) - z * shift[0]) / slope


class GAndK(Distribution):
    """The distribution of ``a + b * (1 + 0.8 * tanh(g * z / 2)) * (1 + z**2) ** k * z`` for z ~ Normal(0, 1).

    ``a`` is the median, ``b`` the scale, ``g`` the skewness and ``k`` the weight of the tails. The density
    and the CDF come from inverting that map, and can be differentiated in every parameter to any order.
    The map is increasing for all ``k >= 0``; for a negative ``k`` only if ``g`` is small.
    """

    arg_constraints = {  # noqa: RUF012
        "a": constraints.real,
        "b": constraints.positive,
        "g": constraints.real,
        "k": constraints.greater_than(-0.5),
    }
    support = constraints.real
    reparametrized_params = ["a", "b", "g", "k"]  # noqa: RUF012

    def __init__(self, a: Any, b: Any, g: Any, k: Any, *, validate_args: bool | None = None):
        self.a, self.b, self.g, self.k = promote_shapes(a, b, g, k)
        super().__init__(np.broadcast_shapes(*map(jnp.shape, (a, b, g, k))), validate_args=validate_args)

    def to_normal(self, value: Any) -> jax.Array:
        """The standard normal value at the same quantile."""
        parts = jnp.broadcast_arrays((value - self.a) / self.b, self.g, self.k)
        return _invert(*(part.astype(jnp.result_type(*parts, float)) for part in parts))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        z = jax.random.normal(key, sample_shape + self.batch_shape)
        return self.a + self.b * _standard(z, self.g, self.k)

    @validate_sample
    def log_prob(self, value: Any) -> jax.Array:
        z = self.to_normal(value)
        stretch, slope = _stretch(z, self.g, self.k)
        return -(z**2 + float(np.log(2 * np.pi))) / 2 - stretch - jnp.log(self.b * slope)

    def cdf(self, value: Any) -> jax.Array:
        return jnp.where(jnp.isinf(value), value > 0, ndtr(self.to_normal(value)))

    def icdf(self, q: Any) -> jax.Array:
        z = ndtri(jnp.asarray(q, float))
        inner = self.a + self.b * _standard(jnp.where(jnp.isinf(z), 0.0, z), self.g, self.k)
        return jnp.where(jnp.isinf(z), z, inner)
