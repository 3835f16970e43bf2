"""Distributions that wrap another one: how to see into them, and what ours share."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.util import promote_shapes, validate_sample

from ts_ppl._core.errors import ModelError
from ts_ppl.distributions.supports import support_of

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def unwrap(fn: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """The distribution inside any expansion, ``to_event`` and mask; and the mask, aligned with the value."""
    mask: Any = True
    while type(fn) in _WRAPPERS:
        if isinstance(fn, dist.MaskedDistribution):
            # The mask is a pytree field: data if it is an array, static if it is a bool.
            data, static = fn.tree_flatten()
            layer = data[fn.gather_pytree_data_fields().index("_mask")]
            if layer is None:
                layer = static[fn.gather_pytree_aux_fields().index("_mask")]
            else:
                layer = layer.reshape(layer.shape + (1,) * fn.event_dim)
            mask = layer if mask is True else mask & layer
        fn = fn.base_dist
    return fn, mask


def rewrap(fn: dist.Distribution, base: dist.Distribution) -> dist.Distribution:
    """``fn`` with another distribution inside its expansions, ``to_event`` and masks."""
    if type(fn) not in _WRAPPERS:
        return base
    fn = copy.copy(fn)
    fn.base_dist = rewrap(fn.base_dist, base)
    return fn


def layers(fn: dist.Distribution) -> list[dist.Distribution]:
    """The distribution, and each that it is built on in turn."""
    return [fn, *layers(fn.base_dist)] if hasattr(fn, "base_dist") else [fn]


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
    support = support_of(jax.lax.stop_gradient(base))
    return jnp.where(support(value), value, support.feasible_like(value))


def validate_array(log_prob: Callable[[Any, Any], jax.Array]) -> Callable[[Any, Any], jax.Array]:
    """NumPyro's ``validate_sample`` on a JAX array. It cannot check NumPy data against traced bounds."""
    validated = validate_sample(log_prob)
    return functools.wraps(log_prob)(lambda self, value: validated(self, jnp.asarray(value)))
