"""The information that lies nearer to an end of the support than floats can tell, by extrapolation.

A fortieth of a Beta(2, 0.1) rounds to one. But the density follows a power law there, so the scores at a few
values that can be told apart give all the others.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ts_ppl.distributions.censored import Censored
from ts_ppl.distributions.gev import GEV
from ts_ppl.distributions.quantiles import quantile
from ts_ppl.distributions.supports import Range
from ts_ppl.distributions.wrapping import layers

# Distances, from the outermost inwards: from an end at zero, in units of another end, and towards no end.
_FROM_ZERO = np.array([1e-290, 1e-245, 1e-200])
_FROM_END = 2.0 ** np.array([-38, -32, -26])
_UNBOUNDED = np.array([1e100, 1e80, 1e60])
_LEAST_MASS = 1e-10
_TAIL_LEVEL, _TAIL_STEP = 2.0**-36, 8.0


class EndRule(NamedTuple):
    """Nodes (nodes, *rows) and weights, which may be negative, for the last ``mass`` of probability."""

    values: Any
    weights: Any
    mass: Any


def _anchors(fn: dist.Distribution, rows: tuple[int, ...], side: int) -> tuple[Any, Any]:
    """Three values near the lower end for a ``side`` of -1, or the upper for 1; and their distances."""
    end, column = Range.of(fn)[side > 0], (3,) + (1,) * len(rows)
    end = jnp.broadcast_to(side * np.inf if end is None else end, rows)
    near = jnp.where(end == 0, _FROM_ZERO.reshape(column), jnp.abs(end) * _FROM_END.reshape(column))
    values = jnp.where(jnp.isinf(end), side * _UNBOUNDED.reshape(column), end - side * near)
    return values, jnp.abs(jnp.where(jnp.isinf(end), values, values - end))


def is_unresolved(fn: dist.Distribution, values: Any) -> Any:
    """Which of the nodes lie beyond the outermost anchors. A censoring limit is no such place."""
    low, high = (_anchors(fn, values.shape[1:], side)[0][0] for side in (-1, 1))
    beyond = (values < low) | (values > high)
    return beyond & ~jnp.logical_or(*fn.is_censored(values)) if isinstance(fn, Censored) else beyond


def _fixed_end(fn: dist.Distribution, rows: tuple[int, ...], side: int) -> EndRule:
    """Scores are linear in the log of the tail probability, whose excess over an anchor's is exponential.

    So their products are quadratics, which three nodes integrate exactly.
    """
    values, distances = _anchors(fn, rows, side)
    log_densities = fn.log_prob(values) + jnp.log(distances)  # of the log distance
    powers = (log_densities[1:] - log_densities[0]) / jnp.abs(jnp.log(distances[1:] / distances[0]))
    mass = jnp.exp(log_densities[0]) / powers[0]
    holds = (jnp.abs(powers[1] / powers[0] - 1) < 0.02) & (mass > _LEAST_MASS) & (mass < 1)
    excess = log_densities[0] - log_densities
    first, second = jnp.roll(excess, 1, 0), jnp.roll(excess, 2, 0)
    lagrange = (2 - first - second + first * second) / ((excess - first) * (excess - second))
    return EndRule(values, jnp.where(holds, mass * lagrange, 0.0), jnp.where(holds, mass, 0.0))


def _moving_end(fn: dist.Distribution, rows: tuple[int, ...], side: int) -> EndRule:
    """Scores grow as ``1 / d + log(d)``, where the distance ``d`` is a power of the tail probability.

    Three nodes integrate the leading terms of their products: ``1 / d**2``, ``1 / d`` and ``log(d) / d``.
    """
    steps = _TAIL_STEP ** np.arange(3).reshape(3, *(1,) * len(rows))
    values = quantile(fn, jnp.broadcast_to((side > 0) - side * _TAIL_LEVEL * steps, (3, *rows)))
    log_densities = fn.log_prob(values)
    power = 1 - (log_densities[2] - log_densities[0]) / (2 * np.log(_TAIL_STEP))
    square, linear, gap = 1 / (1 - 2 * power), 1 / (1 - power), 1 - _TAIL_STEP**-power
    logarithmic = -(linear**2) / np.log(_TAIL_STEP)
    last = (square - linear + logarithmic * gap) / gap**2
    weights = jnp.stack([linear - logarithmic + last, logarithmic - 2 * last, last]) * steps**power
    # At a lower power, or at an end that is none, the tail holds next to no information.
    weights = jnp.where((power > 0.25) & (power < 0.5), weights, steps == 1)
    return EndRule(values, _TAIL_LEVEL * weights, _TAIL_LEVEL)


def end_rules(fn: dist.Distribution, rows: tuple[int, ...], with_fixed: bool) -> list[EndRule]:
    """For the lower and the upper end; or none, if neither moves and ``with_fixed`` is false."""
    if any(isinstance(layer, GEV) for layer in layers(fn)):
        return [_moving_end(fn, rows, side) for side in (-1, 1)]
    return [_fixed_end(fn, rows, side) for side in (-1, 1)] if with_fixed else []
