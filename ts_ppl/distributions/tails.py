"""``log P(X <= x)`` and ``log P(X > x)``, accurate where one minus the CDF would round to zero.

Every result can be differentiated twice in every parameter, which JAX's incomplete gamma and beta
functions cannot.
"""

from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from numpyro.distributions.transforms import biject_to

from ts_ppl._core.errors import ModelError
from ts_ppl.distributions.g_and_k import GAndK
from ts_ppl.distributions.gev import GEV
from ts_ppl.distributions.supports import Range

Tails = tuple[jax.Array, jax.Array]

# The exp-sinh rule for an integral over (0, inf). It spans 27 decades, which power-law tails need.
_GRID = np.arange(-3.4, 3.9, 0.1)
_NODES = np.exp(np.pi / 2 * np.sinh(_GRID))
_LOG_WEIGHTS = np.log(0.1 * np.pi / 2 * np.cosh(_GRID) * _NODES)


def log_tails(distribution: dist.Distribution, value: Any) -> Tails:
    """The two log probabilities, for any value. Gradients are zero, never NaN, outside the support."""
    low, high, _, discrete = Range.of(distribution)
    value = jnp.floor(value).astype(float) if discrete else jnp.asarray(value, float)
    below, above = value == -jnp.inf, value == jnp.inf
    inner: Any = 0.0
    if low is not None:
        below, inner = value < low if discrete else value <= low, low + (0.0 if discrete else 1.0)
    if high is not None:
        above, inner = value >= high, high - 1.0
    if low is not None and high is not None and not discrete:
        inner = jnp.where(jnp.isinf(high), low + 1.0, jnp.where(jnp.isinf(low), high - 1.0, (low + high) / 2))
    lower, upper = tails_inside(distribution, jnp.where(below | above, inner, value))
    return (
        jnp.where(below, -jnp.inf, jnp.where(above, 0.0, lower)),
        jnp.where(above, -jnp.inf, jnp.where(below, 0.0, upper)),
    )


def log1mexp(x: Any) -> jax.Array:
    """``log(1 - exp(x))`` for negative x."""
    near = x > -0.7
    far = jnp.log1p(-jnp.exp(jnp.where(near, -1.0, x)))
    return jnp.where(near, jnp.log(-jnp.expm1(jnp.where(near, x, -1.0))), far)


def _choose(is_upper: Any, first: Any, second: Any) -> Tails:
    return jnp.where(is_upper, second, first), jnp.where(is_upper, first, second)


def _from_tail(is_upper: Any, log_tail: Any) -> Tails:
    return _choose(is_upper, log_tail, log1mexp(log_tail))


def _from_hazard(log_hazard: Any) -> Tails:
    """The tails where ``P(X > x) = exp(-exp(log_hazard))``."""
    limit = 0.9 * float(np.log(jnp.finfo(log_hazard.dtype).max))
    tiny, hazard = log_hazard < -30, jnp.exp(jnp.minimum(log_hazard, limit))
    lower = jnp.where(tiny, log_hazard, log1mexp(-jnp.where(tiny, 1.0, hazard)))
    return lower, jnp.where(log_hazard > limit, -jnp.inf, -hazard)


def _integrated(distribution: dist.Distribution, value: jax.Array) -> Tails:
    """Integrates the density from ``value`` away from its mode, in unconstrained space."""
    fixed = jax.lax.stop_gradient(distribution)

    def log_density(family: dist.Distribution, u: jax.Array) -> jax.Array:
        bijection = biject_to(family.support)
        # Rounding must not put a node on an end of the support, where validation would warn.
        x = bijection(u)
        x = jnp.where(family.support(x) & jnp.isfinite(x), x, jnp.broadcast_to(value, x.shape))
        return jnp.where(
            x == bijection(u), family.log_prob(x) + bijection.log_abs_det_jacobian(u, x), -jnp.inf
        )

    def slope(u: jax.Array) -> jax.Array:
        return jax.jvp(lambda u: log_density(fixed, u), (u,), (jnp.ones_like(u),))[1]

    shape = jax.eval_shape(distribution.log_prob, value).shape  # batch_shape can lag behind in a scan
    start = jnp.broadcast_to(biject_to(distribution.support).inv(value), shape)
    first, second = jax.lax.stop_gradient(jax.jvp(slope, (start,), (jnp.ones_like(start),)))
    is_upper, reach = first < 0, jax.lax.rsqrt(first**2 + jnp.abs(second))
    column = (-1,) + (1,) * len(shape)
    nodes = start + jnp.where(is_upper, reach, -reach) * _NODES.reshape(column)
    # Nodes that carry no weight may overflow, and would turn the gradient into NaN.
    probe = log_density(fixed, jax.lax.stop_gradient(nodes))
    counts = jnp.isfinite(probe) & (probe > probe[0] - 100)
    terms = log_density(distribution, jnp.where(counts, nodes, start)) + _LOG_WEIGHTS.reshape(column)
    log_tail = jax.nn.logsumexp(jnp.where(counts, terms, -jnp.inf), axis=0) + jnp.log(reach)
    # The bijection onto a support with only an upper end is decreasing.
    bijection = biject_to(fixed.support)
    return _from_tail(is_upper ^ (bijection(jnp.ones(shape)) < bijection(jnp.zeros(shape))), log_tail)


@singledispatch
def tails_inside(distribution: dist.Distribution, value: jax.Array) -> Tails:
    """``log_tails`` for a value inside the support. Families with a closed form register it here."""
    family = type(distribution)
    if Range.of(distribution).discrete:
        raise ModelError(
            f"{family.__name__} has no tail probabilities. Of the discrete families, Poisson, "
            "negative binomial, binomial and geometric can be censored."
        )
    integrated = _integrated(distribution, value)
    if family.cdf.__module__.partition(".")[0] == "numpyro":
        return integrated
    # A user's own family may have several modes, so its CDF serves wherever it has digits left.
    cdf = distribution.cdf(value)
    body = jnp.abs(cdf - 0.5) < 0.5 - float(jnp.finfo(value.dtype).eps) ** 0.5
    cdf = jnp.where(body, cdf, 0.5)
    return jnp.where(body, jnp.log(cdf), integrated[0]), jnp.where(body, jnp.log1p(-cdf), integrated[1])


@tails_inside.register
def _transformed(d: dist.TransformedDistribution, value: jax.Array) -> Tails:
    try:
        signs = [transform.sign for transform in d.transforms]
    except NotImplementedError:  # not monotone, as in a folded distribution
        return _integrated(d, value)
    flipped: Any = False
    for transform, sign in zip(reversed(d.transforms), reversed(signs), strict=True):
        value, flipped = transform.inv(value), flipped ^ (sign < 0)
    return _choose(flipped, *log_tails(d.base_dist, value))


def _mix(d: Any, tails: Any) -> Tails:
    log_weights = jax.nn.log_softmax(d.mixing_distribution.logits)
    floor = jnp.finfo(tails[0].dtype).min / 2  # the gradient of a sum of nothing but -inf is NaN
    lower, upper = (jax.nn.logsumexp(log_weights + jnp.maximum(tail, floor), axis=-1) for tail in tails)
    return lower, upper


def _general_mixture(d: dist.MixtureGeneral, value: jax.Array) -> Tails:
    parts = zip(*(log_tails(component, value) for component in d.component_distributions), strict=True)
    return _mix(d, [jnp.stack(jnp.broadcast_arrays(*part), axis=-1) for part in parts])


def _normal(z: Any) -> Tails:
    return log_ndtr(z), log_ndtr(-z)


def _standard(d: Any, value: jax.Array) -> jax.Array:
    return (value - d.loc) / d.scale


def _symmetric(z: jax.Array, log_tail: Any) -> Tails:
    # Not abs(z), whose gradient at the centre is not the one-sided one.
    return _from_tail(z > 0, log_tail(jnp.where(z > 0, z, -z)))


def _beta(a: Any, b: Any, value: Any) -> Tails:
    return log_tails(dist.Beta(a, b), value)


_CLOSED_FORMS: dict[Any, Any] = {
    dist.ExpandedDistribution: lambda d, x: tails_inside(d.base_dist, x),
    dist.MixtureSameFamily: lambda d, x: _mix(d, log_tails(d.component_distribution, x[..., None])),
    dist.MixtureGeneral: _general_mixture,
    dist.Normal: lambda d, x: _normal(_standard(d, x)),
    GAndK: lambda d, x: _normal(d.to_normal(x)),
    dist.Logistic: lambda d, x: _symmetric(_standard(d, x), lambda z: jax.nn.log_sigmoid(-z)),
    dist.Laplace: lambda d, x: _symmetric(_standard(d, x), lambda z: -z - float(np.log(2))),
    dist.Cauchy: lambda d, x: _symmetric(_standard(d, x), lambda z: jnp.log(jnp.arctan2(1.0, z) / np.pi)),
    dist.Levy: lambda d, x: _from_tail(False, float(np.log(2)) + log_ndtr(-(_standard(d, x) ** -0.5))),
    dist.Uniform: lambda d, x: (
        jnp.log((x - d.low) / (d.high - d.low)),
        jnp.log((d.high - x) / (d.high - d.low)),
    ),
    dist.Exponential: lambda d, x: _from_hazard(jnp.log(d.rate * x)),
    dist.Weibull: lambda d, x: _from_hazard(d.concentration * jnp.log(x / d.scale)),
    dist.Gompertz: lambda d, x: _from_hazard(jnp.log(d.concentration) + d.rate * x + log1mexp(-d.rate * x)),
    dist.Gumbel: lambda d, x: _from_hazard(-_standard(d, x))[::-1],
    GEV: lambda d, x: _from_hazard(d.log_log_cdf(x))[::-1],
    dist.Poisson: lambda d, k: log_tails(dist.Gamma(k + 1), d.rate)[::-1],
    dist.GammaPoisson: lambda d, k: _beta(d.concentration, k + 1, d.rate / (1 + d.rate)),
    dist.BinomialProbs | dist.BinomialLogits: lambda d, k: _beta(k + 1, d.total_count - k, d.probs)[::-1],
    dist.GeometricProbs | dist.GeometricLogits: lambda d, k: _from_tail(True, (k + 1) * jnp.log1p(-d.probs)),
}
for _family, _form in _CLOSED_FORMS.items():
    tails_inside.register(_family, _form)
