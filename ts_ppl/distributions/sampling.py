"""Draws from a distribution, by a faster route than its own ``sample`` where there is one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ts_ppl.distributions.quantiles import quantile, quantile_cost
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.distributions.variates import binomial_quantile, log_gamma, open_uniform, poisson_quantile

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


def _gamma(key: Any, concentration: Any, shape: tuple[int, ...]) -> Any:
    return jnp.exp(log_gamma(key, concentration, shape)).clip(jnp.finfo(float).tiny)


def _beta(key: Any, first: Any, second: Any, shape: tuple[int, ...]) -> Any:
    both = log_gamma(key, jnp.stack([jnp.broadcast_to(c, shape) for c in (first, second)]), (2, *shape))
    return _inside(jax.nn.sigmoid(both[0] - both[1]))


def _inside(shares: Any) -> Any:
    return shares.clip(jnp.finfo(float).tiny, 1 - jnp.finfo(float).eps)


def _by_gamma(d: Any, shape: tuple[int, ...], key: Any, other: Any) -> Any:
    """A draw from a family that is built on gamma variates; None for any other."""
    match type(d).sample:  # a subclass that draws in its own way matches nothing
        case dist.Gamma.sample:
            return _gamma(key, d.concentration, shape) / d.rate
        case dist.Beta.sample:
            return _beta(key, d.concentration1, d.concentration0, shape)
        case dist.Dirichlet.sample:
            return _inside(jax.nn.softmax(log_gamma(key, d.concentration, shape)))
        case dist.StudentT.sample:
            return (
                d.loc
                + d.scale * jax.random.normal(other, shape) * (d.df / 2 / _gamma(key, d.df / 2, shape)) ** 0.5
            )
        case dist.GammaPoisson.sample:
            return poisson_quantile(open_uniform(other, shape), _gamma(key, d.concentration, shape) / d.rate)
        case dist.BetaBinomial.sample:
            chance = _beta(key, d.concentration1, d.concentration0, shape)
            return binomial_quantile(open_uniform(other, shape), d.total_count, chance)
    return 1 / _by_gamma(d.base_dist, shape, key, other) if type(d) is dist.InverseGamma else None


def sample(distribution: dist.Distribution, base: dist.Distribution, key: Any) -> Any:
    """One draw of ``distribution``, which is ``base`` up to expansion and masks."""
    shape = distribution.shape()
    if isinstance(base, TracedDistribution):
        return base.draw(key, shape)
    # A rejection sampler takes a second to compile, which a few quantiles from SciPy do not.
    if np.prod(shape) <= 4 and type(base) in _GAMMA_BASED:
        return quantile(base, open_uniform(key, shape))
    if type(base) is dist.MixtureSameFamily and not base.shape() and base.mixture_size <= 8:
        component = _unexpanded(base.component_distribution)
        if type(component).__module__ == dist.Normal.__module__ and quantile_cost(component) == 1:
            return _mixture(base, jax.random.uniform(key, shape))
    if type(base) is dist.Poisson:
        return poisson_quantile(open_uniform(key, shape), jnp.asarray(base.rate, float))
    if type(base) in (dist.BinomialProbs, dist.BinomialLogits):
        return binomial_quantile(open_uniform(key, shape), base.total_count, jnp.asarray(base.probs, float))
    if type(base).sample is dist.discrete.ZeroInflatedProbs.sample:
        key, other = jax.random.split(key)
        inner = base.base_dist.expand(shape)
        return jnp.where(
            jax.random.bernoulli(other, base.gate, shape), 0, sample(inner, _unexpanded(inner), key)
        )
    drawn = _by_gamma(base, shape, *jax.random.split(key))
    return distribution.sample(key) if drawn is None else drawn
