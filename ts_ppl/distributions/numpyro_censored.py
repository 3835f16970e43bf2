"""NumPyro's censored distributions, with probabilities that stay accurate far into the tails.

NumPyro clips one minus the CDF. A survivor then never costs more than 36 in log-likelihood, which makes
false modes and biases fits with a long-lived unit. It also takes ends that agree to five digits for one exact
value, and its unused branches give NaN gradients.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from ts_ppl._core.errors import ModelError
from ts_ppl.distributions.precise import precise
from ts_ppl.distributions.supports import Range, is_discrete, support_of
from ts_ppl.distributions.tails import log1mexp, log_tails
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.distributions.wrapping import harmless, rewrap, unwrap


def _moves(base: dist.Distribution) -> bool:
    return any(isinstance(end, jax.core.Tracer) for end in Range.of(base)[:2])


def _density(base: dist.Distribution, value: Any, used: Any) -> Any:
    """The density where it is ``used``. Elsewhere it is taken inside the support, for finite gradients."""
    terms = base.log_prob(harmless(base, value))
    return jnp.where(used & ~support_of(base)(value), -jnp.inf, terms) if _moves(base) else terms


class _Anywhere(dist.constraints.Constraint):
    def __call__(self, value: Any) -> Any:
        return True

    def feasible_like(self, prototype: Any) -> Any:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> Any:
        return (), ((), {})


def _support(fn: Any) -> dist.constraints.Constraint:
    """A censored value may lie beyond an end that moves: a unit can be withdrawn before any could fail."""
    return _Anywhere() if _moves(fn.base_dist) else support_of(fn.base_dist)


def _one_sided(fn: Any, value: Any, side: int) -> Any:
    tail = log_tails(fn.base_dist, value)[side]
    return jnp.where(fn.censored, tail, _density(fn.base_dist, value, ~fn.censored))


class _Left(dist.LeftCensoredDistribution):
    support = property(_support)

    def log_prob(self, value: Any) -> Any:
        return _one_sided(self, value, 0)


class _Right(dist.RightCensoredDistribution):
    support = property(_support)

    def log_prob(self, value: Any) -> Any:
        base = self.base_dist
        if type(base) is not dist.Weibull:
            return _one_sided(self, value, 1)
        # The usual family for lifetimes. Its density and its survival share the one costly term.
        log_age, shape = jnp.log(value), base.concentration
        log_hazard = shape * (log_age - jnp.log(base.scale))  # cumulative
        terms = jnp.where(self.censored, 0.0, jnp.log(shape) + log_hazard - log_age)
        return terms - jnp.exp(log_hazard)


class _Interval(dist.IntervalCensoredDistribution):
    support = property(_support)

    def log_prob(self, value: Any) -> Any:
        left, right, base = self.left_censored, self.right_censored, self.base_dist
        # The end that a one-sided row does not use may hold anything.
        low = jnp.where(left & ~right, value[..., 1], value[..., 0])
        high = jnp.where(right & ~left, value[..., 0], value[..., 1])
        (below_low, above_low), (below_high, above_high) = log_tails(base, low), log_tails(base, high)
        # From the nearer tail, in which the two probabilities still differ.
        upper = above_low < below_high
        larger, smaller = jnp.where(upper, above_low, below_high), jnp.where(upper, above_high, below_low)
        apart = smaller < larger
        gap = jnp.where(apart, smaller, -1.0) - jnp.where(apart, larger, 0.0)
        between = jnp.where(apart, larger + log1mexp(gap), -jnp.inf)
        exact = (jnp.abs(high - low) <= 1e-12 * jnp.abs(low)) & ~left & ~right
        outside = jnp.logaddexp(*(jnp.where(left & right, tail, 0.0) for tail in (below_low, above_high)))
        return jnp.select(
            [left & right, left, right, exact],
            [outside, below_high, above_low, _density(base, low, exact)],
            between,
        )


_ACCURATE = {kind.__base__: kind for kind in (_Left, _Right, _Interval)}


def _has_tails(base: dist.Distribution) -> bool:
    try:
        jax.eval_shape(lambda: log_tails(base, jnp.ones(base.batch_shape)))
    except ModelError:  # a discrete family with a CDF of its own
        return False
    return True


def accurate(fn: dist.Distribution) -> dist.Distribution:
    """``fn``, with an accurate ``log_prob`` where NumPyro's loses its digits."""
    return precise(_with_accurate_tails(fn))


def _with_accurate_tails(fn: dist.Distribution) -> dist.Distribution:
    inner = unwrap(fn)[0]
    if type(inner) not in _ACCURATE or (is_discrete(inner.base_dist) and not _has_tails(inner.base_dist)):
        return fn
    fields, settings = inner.tree_flatten()
    return rewrap(fn, _ACCURATE[type(inner)].tree_unflatten(settings, fields))


def visible(fn: dist.Distribution, value: Any) -> Any:
    """Which entries of an observation have to lie in the support: those under its mask that are read.

    An interval's unused end may hold anything, and a used one may be an end of the support, such as 0 or inf.
    """
    inner, mask = unwrap(fn)
    if isinstance(inner, TracedDistribution) and "visible" in inner.methods:
        return mask & inner.apply("visible", value)
    if not isinstance(inner, dist.IntervalCensoredDistribution):
        return mask
    left, right, ends = inner.left_censored, inner.right_censored, Range.of(inner.base_dist)
    low, high = value[..., 0], value[..., 1]
    open_low = (low == (-jnp.inf if ends.low is None else ends.low)) & (low < high)
    unread = (left & ~right) | open_low, (right & ~left) | ((high == jnp.inf) & (low < high))
    return mask & ~jnp.stack(jnp.broadcast_arrays(*unread), -1)
