"""Log densities that keep their digits at the extreme values which a vague prior reaches.

NumPyro subtracts log-gamma functions of a concentration. Near the Poisson, binomial or normal limit the
difference is all rounding error, which a search takes for a mode. And a value that has rounded onto a bound
of its support no longer tells its density, although a vague beta or gamma prior has most of its mass there.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import log_sigmoid
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, xlogy
from numpyro.distributions.util import validate_sample

_STIRLING = 1e3  # from here on, the series is exact to 1e-11


def _log_rising_ratio(a: Any, k: Any) -> Any:
    """``log(Gamma(a + k) / Gamma(a) / a**k)``, which tends to zero as ``a`` grows."""
    small, large = jnp.where(a < _STIRLING, a, 1.0), jnp.where(a < _STIRLING, _STIRLING, a)
    series = (large + k - 0.5) * jnp.log1p(k / large) - k + (1 / (large + k) - 1 / large) / 12
    direct = gammaln(small + k) - gammaln(small) - k * jnp.log(small)
    return jnp.where(a < _STIRLING, direct, series)


def _negative_binomial(d: Any, value: Any) -> Any:
    shape, value = d.concentration * 1.0, value * 1.0
    poisson = xlogy(value, shape / (1 + d.rate)) - shape * jnp.log1p(1 / d.rate) - gammaln(value + 1)
    return poisson + _log_rising_ratio(shape, value)


def _student(df: Any, squares: Any, dimension: int) -> Any:
    constant = _log_rising_ratio(df / 2, dimension / 2) - dimension / 2 * float(np.log(2 * np.pi))
    return constant - (df + dimension) / 2 * jnp.log1p(squares / df)


def _multivariate_student(d: Any, value: Any) -> Any:
    dimension = d.scale_tril.shape[-1]
    inverse = solve_triangular(
        d.scale_tril, jnp.broadcast_to(jnp.eye(dimension), d.scale_tril.shape), lower=True
    )
    squares = ((inverse @ (value - d.loc)[..., None]) ** 2).sum((-2, -1))
    return _student(d.df, squares, dimension) - jnp.log(jnp.diagonal(d.scale_tril, 0, -2, -1)).sum(-1)


def _category(concentration: Any, total: Any, count: Any) -> Any:
    """One category's factor in the probability of overdispersed counts."""
    return _log_rising_ratio(concentration, count) + xlogy(count, concentration / total) - gammaln(count + 1)


def _beta_binomial(d: Any, value: Any) -> Any:
    a, b, trials = d.concentration1 * 1.0, d.concentration0 * 1.0, d.total_count * 1.0
    categories = _category(a, a + b, value * 1.0) + _category(b, a + b, trials - value)
    return categories + gammaln(trials + 1) - _log_rising_ratio(a + b, trials)


def _beta_negative_binomial(d: Any, value: Any) -> Any:
    a, b, n, value = d.concentration1 * 1.0, d.concentration0 * 1.0, d.n * 1.0, value * 1.0
    # It is symmetric in a and n, and either may be the one that grows.
    small, large = jnp.where(a < n, a, n), jnp.where(a < n, n, a)
    zero = _log_rising_ratio(b, small) - _log_rising_ratio(b + large, small) - small * jnp.log1p(large / b)
    ratios = _log_rising_ratio(a, value) + _log_rising_ratio(n, value) - _log_rising_ratio(a + b + n, value)
    return zero + ratios + xlogy(value, large / (a + b + n) * small) - gammaln(value + 1)


def _dirichlet_multinomial(d: Any, value: Any) -> Any:
    total, trials = d.concentration.sum(-1) * 1.0, value.sum(-1) * 1.0
    categories = _category(d.concentration * 1.0, total[..., None], value * 1.0).sum(-1)
    return categories + gammaln(trials + 1) - _log_rising_ratio(total, trials)


# By the method that they replace, so that they serve the subclasses too.
_LOG_PROBS: dict[Any, Callable[[Any, Any], Any]] = {
    dist.GammaPoisson.log_prob: _negative_binomial,
    dist.NegativeBinomialLogits.log_prob: _negative_binomial,
    dist.StudentT.log_prob: lambda d, x: _student(d.df, ((x - d.loc) / d.scale) ** 2, 1) - jnp.log(d.scale),
    dist.MultivariateStudentT.log_prob: _multivariate_student,
    dist.BetaBinomial.log_prob: _beta_binomial,
    dist.DirichletMultinomial.log_prob: _dirichlet_multinomial,
    dist.BetaNegativeBinomial.log_prob: _beta_negative_binomial,
}


def precise(fn: Any) -> Any:
    """``fn`` with a precise ``log_prob``, also in those that it is built on. Flattening undoes it."""
    if type(fn) in (list, tuple) and any(isinstance(part, dist.Distribution) for part in fn):
        return type(fn)(map(precise, fn))
    if not isinstance(fn, dist.Distribution):
        return fn
    result = copy.copy(fn)
    vars(result).update({name: precise(part) for name, part in vars(fn).items()})
    if form := _LOG_PROBS.get(type(fn).log_prob):
        vars(result)["log_prob"] = functools.partial(validate_sample(form), result)
    return result


def log_shares(free: Any) -> Any:
    """The log of the point on the simplex that NumPyro's stick-breaking map gives."""
    logits, zero = free - np.log(np.arange(free.shape[-1], 0, -1)), jnp.zeros_like(free[..., :1])
    left = jnp.concatenate([zero, log_sigmoid(-logits).cumsum(-1)], -1)
    return left + jnp.concatenate([log_sigmoid(logits), zero], -1)


def _gamma(d: Any, log_value: Any) -> Any:
    shape, rate = d.concentration * 1.0, d.rate * 1.0
    return (shape - 1) * log_value - rate * jnp.exp(log_value) + shape * jnp.log(rate) - gammaln(shape)


def _beta(d: Any, logit: Any) -> Any:
    a, b = d.concentration1 * 1.0, d.concentration0 * 1.0
    return (
        (a - 1) * log_sigmoid(logit)
        + (b - 1) * log_sigmoid(-logit)
        - gammaln(a)
        - gammaln(b)
        + gammaln(a + b)
    )


def _dirichlet(d: Any, free: Any) -> Any:
    alpha = d.concentration * 1.0
    return ((alpha - 1) * log_shares(free) - gammaln(alpha)).sum(-1) + gammaln(alpha.sum(-1))


# The log density of a value, from its unconstrained coordinates.
FROM_UNCONSTRAINED: dict[type, Callable[[Any, Any], Any]] = {
    dist.Gamma: _gamma,
    dist.InverseGamma: lambda d, log_value: _gamma(d.base_dist, -log_value) - 2 * log_value,
    dist.Beta: _beta,
    dist.BetaProportion: _beta,
    dist.Dirichlet: _dirichlet,
}
