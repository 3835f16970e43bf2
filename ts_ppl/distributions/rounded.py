"""Values that were recorded to the nearest multiple of a step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape

from ts_ppl._core.errors import ModelError
from ts_ppl.distributions.quantiles import quantile
from ts_ppl.distributions.supports import Range
from ts_ppl.distributions.tails import Tails, log1mexp, log_tails, tails_inside
from ts_ppl.distributions.wrapping import aligned, harmless, require_scalar, validate_array

_SLACK = 1e-3  # of a step: 0.3 / 0.1 is just under 3


class Rounded(Distribution):
    """Draws from the continuous distribution ``base``, rounded to the nearest multiple of ``step``.

    ``log_prob(value)`` is the log probability that ``base`` falls within half a step of ``value``, so a
    lifetime or a wind speed that was recorded as zero is possible. ``step`` may differ from unit to unit.
    """

    arg_constraints = {"step": constraints.positive}  # noqa: RUF012
    pytree_data_fields = ("base_dist", "step")

    def __init__(self, base: Distribution, step: Any = 1.0, *, validate_args: bool | None = None):
        require_scalar("Rounded", base)
        if Range.of(base).discrete:
            raise ModelError(
                f"Rounded needs a continuous distribution, and {type(base).__name__} is discrete."
            )
        shape, self.base_dist, self.step = aligned(base, step)
        super().__init__(shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        low, high, *_ = Range.of(self.base_dist)
        low = None if low is None else low - self.step / 2
        high = None if high is None else high + self.step / 2
        return Range(low, high, open_low=True, discrete=False).constraint()

    def _round(self, value: Any) -> jax.Array:
        return jnp.round(value / self.step) * self.step

    def previous(self, value: Any) -> jax.Array:
        """The largest multiple of the step that is below ``value``."""
        return (jnp.ceil(value / self.step - _SLACK) - 1) * self.step

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self._round(self.base_dist.expand(self.batch_shape).sample(key, sample_shape))

    @validate_array
    def log_prob(self, value: Any) -> jax.Array:
        value = jnp.asarray(value, float)
        value = jnp.broadcast_to(value, np.broadcast_shapes(value.shape, self.batch_shape))
        lower, upper = log_tails(self.base_dist, jnp.stack([value - self.step / 2, value + self.step / 2]))
        # The difference is taken in the smaller tail, where the digits are.
        on_right = upper[0] < lower[1]
        outer, inner = jnp.where(on_right, upper[0], lower[1]), jnp.where(on_right, upper[1], lower[0])
        possible = ~(outer == -jnp.inf)
        outer = jnp.where(possible, outer, 0.0)
        gap = inner - outer
        # A cell that holds a sliver of its tail would cancel, but the density is flat across it.
        narrow = gap > -max(float(jnp.finfo(gap.dtype).eps) ** (1 / 3), 1e-3)
        midpoint = self.base_dist.log_prob(harmless(self.base_dist, value))
        wide = outer + log1mexp(jnp.where(narrow, -1.0, gap))
        return jnp.where(possible, jnp.where(narrow, midpoint + jnp.log(self.step), wide), -jnp.inf)

    def cdf(self, value: Any) -> jax.Array:
        return jnp.exp(log_tails(self, value)[0])

    def icdf(self, q: Any) -> jax.Array:
        return self._round(quantile(self.base_dist, q))


@tails_inside.register
def _tails(d: Rounded, value: jax.Array) -> Tails:
    return log_tails(d.base_dist, (jnp.floor(value / d.step + _SLACK) + 0.5) * d.step)


@promote_batch_shape.register
def _stacked(d: Rounded) -> Rounded:
    return Rounded(promote_batch_shape(d.base_dist), d.step)
