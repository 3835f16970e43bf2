"""Rules for an expectation under one distribution: values at which to evaluate, and their weights.

Each rule is exact, or unbiased for a uniformly random ``shift`` or ``key``. The spread between repeats
then gives the Monte Carlo error.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.seeds import as_key
from ts_ppl.bounds.ends import end_rules, is_unresolved
from ts_ppl.distributions.quantiles import has_quantile, quantile

_GOLDEN = (5**0.5 - 1) / 2
_ENUMERABLE = (dist.BernoulliProbs, dist.BernoulliLogits, dist.CategoricalProbs, dist.CategoricalLogits)


class Quadrature(NamedTuple):
    values: Any  # (nodes, *rows, *event)
    weights: Any  # broadcasts against (nodes, *rows)
    exact: bool = False  # for the first two moments of the score
    unresolved: Any = False  # marks the values so near an end of the support that rounding spoils them


class Resolution(NamedTuple):
    nodes: int  # about how many to use
    with_ends: bool  # whether to spend six more on probability that lies within rounding of an end


def _column(values: Any, rows: tuple[int, ...]) -> Any:
    return values.reshape((-1,) + (1,) * len(rows))


def _stretched(count: int, rows: tuple[int, ...], shift: Any, reach: float) -> tuple[jax.Array, jax.Array]:
    """A shifted grid on the real line that widens outwards to ``sinh(reach)``, and its spacing."""
    # Each row has its own shift, so that the errors of similar rows cancel.
    shifts = (shift + _GOLDEN * jnp.arange(int(np.prod(rows))).reshape(rows)) % 1
    grid = reach * (2 * (_column(np.arange(count), rows) + shifts) / count - 1)
    return jnp.sinh(grid), 2 * reach / count * jnp.cosh(grid)


def _through_quantiles(
    fn: dist.Distribution, rows: tuple[int, ...], resolution: Resolution, shift: Any
) -> Quadrature:
    """Strata of probability that narrow into both tails, where scores are large, down to 1e-15."""
    grid, spacing = _stretched(resolution.nodes, rows, shift, reach=3.14)
    ends = end_rules(fn, rows, resolution.with_ends)
    below, above = (end.mass for end in ends) if ends else (0.0, 0.0)
    shares, between = jax.nn.sigmoid(3 * grid), 1 - below - above
    values = jnp.concatenate([quantile(fn, below + between * shares), *(end.values for end in ends)])
    weights = between * 3 * spacing * shares * jax.nn.sigmoid(-3 * grid)
    weights = jnp.concatenate([weights, *(end.weights for end in ends)])
    return Quadrature(values, weights, unresolved=not ends and is_unresolved(fn, values))


def _over_counts(fn: dist.Distribution, rows: tuple[int, ...], count: int, shift: Any) -> Quadrature:
    """The sum over counts, as an integral over log(count + 1) around the mean."""
    grid, spacing = _stretched(count, rows, shift, reach=4.0)
    centre = fn.mean + 1
    width = jnp.minimum(jnp.sqrt(fn.variance + 1) / centre, 1)
    position = centre * jnp.exp(width * grid)
    values = jnp.round(jnp.minimum(position, 2.0**53)).astype(int) - 1
    mass = jnp.where(fn.support(values), jnp.exp(fn.log_prob(values)), 0.0)
    return Quadrature(values, mass * position * width * spacing)


def _linear_score(fn: dist.Distribution, rows: tuple[int, ...], top: Any) -> Quadrature:
    """Where the score is linear in the count, two counts that match its variance are exact."""
    top, mean = jnp.broadcast_to(jnp.maximum(top, 1), rows), fn.mean
    # Without variance, as for a binomial count out of no trials, there is no information.
    weights = jnp.where(fn.variance == 0, 0.0, fn.variance / top / jnp.stack([mean + 0 * top, top - mean]))
    return Quadrature(jnp.stack([0 * top, top]), weights, exact=True)


def _has_moments(fn: dist.Distribution) -> bool:
    try:
        jax.eval_shape(lambda: (fn.mean, fn.variance))
    except NotImplementedError:
        return False
    return True


def choose_quadrature(
    fn: dist.Distribution, rows: tuple[int, ...], resolution: Resolution, shift: Any, key: Any
) -> Quadrature:
    """The most precise rule for ``fn``, whose batch shape is ``rows``."""
    if type(fn) is dist.Normal:  # three Gauss-Hermite nodes are exact for products of its scores
        nodes = _column(np.array([-(3**0.5), 0, 3**0.5]), rows)
        return Quadrature(fn.loc + fn.scale * nodes, _column(np.array([1, 4, 1]) / 6, rows), exact=True)
    if type(fn) is dist.Poisson:
        return _linear_score(fn, rows, jnp.ceil(2 * fn.rate))
    if type(fn) in (dist.BinomialProbs, dist.BinomialLogits):
        return _linear_score(fn, rows, fn.total_count)
    if isinstance(fn, _ENUMERABLE):
        outcomes = 2 if fn.support is dist.constraints.boolean else jnp.shape(fn.probs)[-1]
        values = jnp.broadcast_to(_column(np.arange(outcomes), rows), (outcomes, *rows))
        return Quadrature(values, jnp.exp(fn.log_prob(values)), exact=True)
    if not fn.event_shape:
        support = fn.support
        counts_up = support is not None and support.is_discrete and not isinstance(fn, dist.DiscreteUniform)
        if counts_up and _has_moments(fn):
            return _over_counts(fn, rows, resolution.nodes, shift)
        if has_quantile(fn):
            return _through_quantiles(fn, rows, resolution, shift)
    count = max(resolution.nodes, 16)
    return Quadrature(
        fn.expand(rows).sample(as_key(key), (count,)).reshape(count, *rows, *fn.event_shape), 1 / count
    )
