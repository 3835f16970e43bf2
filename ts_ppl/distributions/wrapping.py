"""What the distributions that wrap another one share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.util import promote_shapes, validate_sample

from ts_ppl._core.errors import ModelError


def require_scalar(wrapper: str, base: Any) -> None:
    if not isinstance(base, dist.Distribution):
        raise ModelError(f"{wrapper} wraps a NumPyro distribution, such as dist.Normal(0, 1), not {base!r}.")
    if base.event_shape:
        raise ModelError(
            f"{wrapper} needs a distribution of single numbers, but this one has event shape "
            f"{base.event_shape}. Apply .to_event() to the {wrapper} distribution instead."
        )


def aligned(base: dist.Distribution, *settings: Any) -> tuple[Any, ...]:
    """The batch shape, then ``base`` and the settings as arrays of one rank, which a scan can stack."""
    arrays = [s if s is None or isinstance(s, jax.Array) else np.asarray(s, float) for s in settings]
    shape = np.broadcast_shapes(base.batch_shape, *(a.shape for a in arrays if a is not None))
    if len(shape) > len(base.batch_shape):
        base = jax.tree.map(lambda leaf: promote_shapes(leaf, shape=shape)[0], base)
    return shape, base, *(a if a is None else a[(None,) * (len(shape) - a.ndim)] for a in arrays)


def harmless(base: dist.Distribution, value: jax.Array) -> jax.Array:
    """``value`` inside the support of ``base``, and elsewhere a point at which gradients are finite."""
    support = jax.lax.stop_gradient(base).support or dist.constraints.real
    return jnp.where(support(value), value, support.feasible_like(value))


def validate_array(log_prob: Callable[[Any, Any], jax.Array]) -> Callable[[Any, Any], jax.Array]:
    """NumPyro's ``validate_sample`` on a JAX array. It cannot check NumPy data against traced bounds."""
    validated = validate_sample(log_prob)
    return functools.wraps(log_prob)(lambda self, value: validated(self, jnp.asarray(value)))
