"""Draws from a distribution, by a faster route than its own ``sample`` where there is one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ts_ppl.distributions.quantiles import quantile, quantile_cost

_GAMMA_BASED = (dist.Gamma, dist.Chi2, dist.InverseGamma, dist.Beta, dist.StudentT)


def _mixture(mixture: dist.MixtureSameFamily, uniforms: jax.Array) -> Any:
    """One uniform picks the component and, rescaled, the value. NumPyro draws every component each time."""
    shares = mixture.mixing_distribution.probs
    starts = jnp.cumsum(shares) - shares

    def pick(values: Any) -> Any:
        values = jnp.broadcast_to(values, shares.shape)
        return jnp.select([uniforms >= start for start in starts[::-1]], list(values[::-1]), values[0])

    component = jax.tree.map(pick, _unexpanded(mixture.component_distribution))
    within = jnp.clip((uniforms - pick(starts)) / pick(shares), 2.0**-53, 1 - 2.0**-53)
    if type(component) is dist.Normal:  # several times faster than its icdf
        return component.loc + component.scale * 2**0.5 * jax.lax.erf_inv(2 * within - 1)
    return quantile(component, within)


def _unexpanded(distribution: dist.Distribution) -> dist.Distribution:
    return distribution.base_dist if isinstance(distribution, dist.ExpandedDistribution) else distribution


def sample(distribution: dist.Distribution, base: dist.Distribution, key: Any) -> Any:
    """One draw of ``distribution``, which is ``base`` up to expansion and masks."""
    shape = distribution.shape()
    # JAX's gamma sampler takes seconds to compile, which a few quantiles from SciPy do not.
    if np.prod(shape) <= 4 and type(base) in _GAMMA_BASED:
        return quantile(base, jax.random.uniform(key, shape, minval=2.0**-54))
    if type(base) is dist.MixtureSameFamily and not base.shape() and base.mixture_size <= 8:
        component = _unexpanded(base.component_distribution)
        if type(component).__module__ == dist.Normal.__module__ and quantile_cost(component) == 1:
            return _mixture(base, jax.random.uniform(key, shape))
    if type(base) is dist.Poisson:
        # JAX's sampler works in single precision, and its variance goes wrong at large rates.
        small_key, large_key = jax.random.split(key)
        z = jax.random.normal(large_key, shape, jnp.float32)
        large = jnp.round(base.rate + z * base.rate**0.5 + (z**2 - 1) / 6).astype(int)
        return jnp.where(
            base.rate > 1e4, large, jax.random.poisson(small_key, jnp.minimum(base.rate, 1e4), shape)
        )
    return distribution.sample(key)
