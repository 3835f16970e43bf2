"""Logarithms and powers that the CPU can vectorise.

In float64 XLA calls the C library for these one value at a time, which is most of the cost of a typical
likelihood. The forms here use only arithmetic and ``exp``, and agree with the library's to rounding error.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


def log(x: Any) -> Any:
    """With x = m 2^e and m near 1, log x = e log 2 + 2 atanh((m - 1) / (m + 1))."""
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series: Any = 2 / 19
    for odd in range(17, 0, -2):
        series = series * square + 2 / odd
    result = exponent.astype(np.int32).astype(np.float64) * math.log(2) + ratio * series
    return jnp.where(x > 0, jnp.where(x < np.inf, result, np.inf), jnp.where(x == 0, -np.inf, np.nan))


def log1p(x: Any) -> Any:
    """The second term restores what rounding 1 + x has lost. The max keeps XLA from cancelling it."""
    total = 1 + x
    return log(total) + jnp.where(jnp.abs(x) < 0.5, (x - (jnp.maximum(total, 0.25) - 1)) * (1 - x), 0.0)


def thin_log(x: Any) -> Any:
    """The log of an array that is about to be broadcast.

    XLA would repeat cheap arithmetic for every entry of the larger array, but it never repeats a division.
    """
    return jnp.log(x) if np.size(x) <= 64 else log(x) / jnp.where(x < 0, np.nan, 1.0)


def _log_size(top: Any, bottom: Any) -> tuple[Any, Any]:
    """The log of a ratio's size, and whether it is negative. Two small arrays need few logs."""
    return thin_log(abs(top)) - thin_log(abs(bottom)), (top < 0) ^ (bottom < 0)


def log_of_ratio(top: Any, bottom: Any) -> Any:
    size, negative = _log_size(top, bottom)
    return jnp.where(negative & (size > -np.inf), np.nan, size)


def power(x: Any, y: Any, ratio: Sequence[Any] | None = None) -> Any:
    """``ratio`` holds x's numerator and denominator, if they are known."""
    log_size, negative = (
        ((log if np.shape(x)[-1] > 1 else thin_log)(abs(x)), x < 0) if ratio is None else _log_size(*ratio)
    )
    size, half = jnp.exp(y * log_size), y / 2
    fractional = jnp.where(jnp.abs(log_size) < np.inf, np.nan, 1.0)
    sign = jnp.where(jnp.floor(y) != y, fractional, jnp.where(jnp.floor(half) == half, 1.0, -1.0))
    return jnp.where((y == 0) | (log_size == 0) & ~negative, 1.0, jnp.where(negative, sign * size, size))
