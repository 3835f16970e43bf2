"""Values that are recorded as a limit whenever they pass it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape

from ts_ppl._core.errors import ModelError
from ts_ppl.distributions.quantiles import quantile
from ts_ppl.distributions.rounded import Rounded
from ts_ppl.distributions.supports import Range
from ts_ppl.distributions.tails import Tails, log_tails, tails_inside
from ts_ppl.distributions.wrapping import aligned, harmless, require_scalar, validate_array


def _namespace(*arrays: Any) -> Any:
    """NumPy for fixed numbers, so that reading a model's support compiles nothing."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _single(limit: Any) -> Any:
    """The limit as float32 data would record it."""
    if isinstance(limit, jax.Array):
        return jax.lax.reduce_precision(limit.astype(float), exponent_bits=8, mantissa_bits=23)
    with np.errstate(over="ignore"):
        return limit.astype(np.float32).astype(float)


class Censored(Distribution):
    """Draws from ``base``, recorded as ``low`` if they fall below it and as ``high`` if they exceed it.

    A value at a limit has the probability of the whole tail beyond it; any other has the density of
    ``base``. Give either limit or both. Each is a number, or an array with one entry per unit, in which an
    infinite entry means no censoring.
    """

    pytree_data_fields = ("base_dist", "low", "high")

    def __init__(
        self, base: Distribution, low: Any = None, high: Any = None, *, validate_args: bool | None = None
    ):
        require_scalar("Censored", base)
        shape, self.base_dist, self.low, self.high = aligned(base, low, high)
        limits = [limit for limit in (self.low, self.high) if limit is not None]
        if not limits:
            raise ModelError("Censored needs a limit: pass low=, high= or both.")
        known = [np.asarray(limit) for limit in limits if not isinstance(limit, jax.core.Tracer)]
        if any(np.isnan(limit).any() for limit in known):
            raise ModelError("A limit of Censored is NaN. Use an infinite limit for a unit that has none.")
        if len(known) == 2 and not (known[0] < known[1]).all():
            raise ModelError("Censored needs low < high for every unit. Swap or correct the limits.")
        if Range.of(base).discrete and any((limit != np.floor(limit)).any() for limit in known):
            raise ModelError(f"{type(base).__name__} is discrete, so give Censored whole numbers as limits.")
        super().__init__(shape, validate_args=validate_args)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        ends = Range.of(self.base_dist)
        if self.low is not None:
            xp = _namespace(self.low, ends.low)
            low = xp.minimum(self.low, _single(self.low))
            ends = ends._replace(low=low if ends.low is None else xp.maximum(low, ends.low), open_low=False)
        if self.high is not None:
            xp = _namespace(self.high, ends.high)
            high = xp.maximum(self.high, _single(self.high))
            ends = ends._replace(high=high if ends.high is None else xp.minimum(high, ends.high))
        return ends.constraint()

    def is_censored(self, value: Any) -> tuple[Any, Any]:
        """Which values lie at the lower limit, and which at the upper, in single or double precision."""
        return (
            False if self.low is None else (value <= self.low) | (value == _single(self.low)),
            False if self.high is None else (value >= self.high) | (value == _single(self.high)),
        )

    def _clip(self, value: jax.Array) -> jax.Array:
        return jnp.clip(value, self.low, self.high).astype(value.dtype)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self._clip(self.base_dist.expand(self.batch_shape).sample(key, sample_shape))

    @validate_array
    def log_prob(self, value: Any) -> jax.Array:
        base = self.base_dist
        value = jnp.broadcast_to(value, np.broadcast_shapes(value.shape, self.batch_shape))
        at_low, at_high = self.is_censored(value)
        result = base.log_prob(jnp.where(at_low | at_high, harmless(base, value), value))
        if self.low is not None:
            result = jnp.where(at_low, log_tails(base, self.low)[0], result)
        if self.high is not None:
            # The limit itself belongs to the tail, which matters where it has a probability of its own.
            edge = base.previous(self.high) if isinstance(base, Rounded) else self.high
            result = jnp.where(at_high, log_tails(base, edge - Range.of(base).discrete)[1], result)
        return result

    def cdf(self, value: Any) -> jax.Array:
        return jnp.exp(_tails(self, value)[0])

    def icdf(self, q: Any) -> jax.Array:
        return self._clip(quantile(self.base_dist, q))


@tails_inside.register
def _tails(d: Censored, value: jax.Array) -> Tails:
    if d.low is not None:
        value = jnp.where(value < jnp.minimum(d.low, _single(d.low)), -jnp.inf, value)
    return log_tails(d.base_dist, jnp.where(d.is_censored(value)[1], jnp.inf, value))


@promote_batch_shape.register
def _stacked(d: Censored) -> Censored:
    return Censored(promote_batch_shape(d.base_dist), d.low, d.high)
