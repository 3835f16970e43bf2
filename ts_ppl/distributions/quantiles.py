"""Quantile functions, also for the families where NumPyro has none or needs TensorFlow Probability."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from ts_ppl._jax.callbacks import ufunc_on_host
from ts_ppl.distributions.supports import is_discrete
from ts_ppl.distributions.traced import TracedDistribution

# Rough costs of one quantile, in draws, which decide whether drawing a whole sample is cheaper.
_CLOSED_FORM, _SCIPY, _BISECTION = 1, 10, 64


def _transformed(distribution: dist.TransformedDistribution, probabilities: Any) -> Any:
    sign: Any = 1
    for transform in distribution.transforms:
        sign = sign * transform.sign
    values = quantile(distribution.base_dist, jnp.where(sign < 0, 1 - probabilities, probabilities))
    for transform in distribution.transforms:
        values = transform(values)
    return values


def _bisect(distribution: dist.Distribution, probabilities: Any) -> jax.Array:
    """The least value at which the CDF reaches each probability.

    Halving the range of bit patterns, not of values, finds it to the last bit at any scale.
    """
    probabilities = jnp.asarray(probabilities, float)
    dtype, bits = probabilities.dtype, 8 * probabilities.dtype.itemsize
    integer = jnp.dtype(f"int{bits}")

    def to_value(order: jax.Array) -> jax.Array:
        return jnp.sign(order) * jax.lax.bitcast_convert_type(jnp.abs(order), dtype)

    def to_order(bound: Any) -> jax.Array:
        limit = np.sqrt(jnp.finfo(dtype).max)
        value = jnp.clip(jnp.asarray(bound, dtype), -limit, limit)
        order = jnp.sign(value).astype(integer) * jax.lax.bitcast_convert_type(jnp.abs(value), integer)
        return jnp.broadcast_to(order, jnp.broadcast_shapes(probabilities.shape, distribution.batch_shape))

    def halve(_: Any, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        below = distribution.cdf(to_value(middle)) < probabilities
        return jnp.where(below, middle + 1, low), jnp.where(below, high, middle)

    support = distribution.support
    ends = (
        to_order(getattr(support, "lower_bound", -np.inf)),
        to_order(getattr(support, "upper_bound", np.inf)),
    )
    return to_value(jax.lax.fori_loop(0, bits, halve, ends)[1])


_BY_FAMILY: dict[type, tuple[int, Callable[[Any, Any], Any]]] = {
    dist.Weibull: (_CLOSED_FORM, lambda d, p: d.scale * (-jnp.log1p(-p)) ** (1 / d.concentration)),
    dist.Kumaraswamy: (
        _CLOSED_FORM,
        lambda d, p: (-jnp.expm1(jnp.log1p(-p) / d.concentration0)) ** (1 / d.concentration1),
    ),
    dist.Gamma: (_SCIPY, lambda d, p: ufunc_on_host(special.gammaincinv, d.concentration, p) / d.rate),
    dist.Beta: (
        _SCIPY,
        lambda d, p: ufunc_on_host(special.betaincinv, d.concentration1, d.concentration0, p),
    ),
    dist.StudentT: (_SCIPY, lambda d, p: d.loc + d.scale * ufunc_on_host(special.stdtrit, d.df, p)),
}


def _definer(distribution: dist.Distribution, method: str) -> int:
    """How far up the class hierarchy ``method`` is defined."""
    return next(i for i, cls in enumerate(type(distribution).__mro__) if method in vars(cls))


def _route(distribution: dist.Distribution) -> tuple[int, Callable[[Any, Any], Any]] | None:
    if distribution.event_shape:
        return None
    if isinstance(distribution, TracedDistribution):
        cost = distribution.static.quantile_cost
        return (cost, TracedDistribution.icdf) if cost else None
    if isinstance(distribution, dist.ExpandedDistribution):
        inner = _route(distribution.base_dist)
        return inner and (inner[0], lambda d, p: quantile(d.base_dist, p + jnp.zeros(d.batch_shape)))
    # A subclass that draws in its own way does not have its parent's quantiles.
    depth = _definer(distribution, "sample")
    sampler = type(distribution).__mro__[depth]
    if sampler in _BY_FAMILY:
        return _BY_FAMILY[sampler]
    routes: list[tuple[int, Callable[[Any, Any], Any]]] = []
    if sampler is dist.TransformedDistribution:
        if inner := _route(distribution.base_dist):
            routes.append((inner[0], _transformed))
    elif _definer(distribution, "icdf") <= depth:
        routes.append((_CLOSED_FORM, lambda d, p: d.icdf(p)))
    if _definer(distribution, "cdf") <= depth and not is_discrete(distribution):
        routes.append((_BISECTION, _bisect))
    for route in routes:
        try:
            jax.eval_shape(route[1], distribution, 0.5)
        except (NotImplementedError, ImportError):
            continue
        return route
    return None


def has_quantile(distribution: dist.Distribution) -> bool:
    """Can ``quantile`` serve this distribution?"""
    return _route(distribution) is not None


def quantile_cost(distribution: dist.Distribution) -> int | None:
    """About how many draws one quantile costs; None if there is no quantile function."""
    route = _route(distribution)
    return route[0] if route else None


def quantile(distribution: dist.Distribution, probabilities: Any) -> Any:
    """The quantiles of a univariate distribution, broadcast against its batch shape."""
    route = _route(distribution)
    if route is None:
        raise NotImplementedError(f"{type(distribution).__name__} has neither an icdf nor a continuous cdf.")
    return route[1](distribution, probabilities)
