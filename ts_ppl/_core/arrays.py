"""Conversions of arrays: from whatever the user holds, and onto a scale with gentle tails."""

from typing import Any

import jax
import numpy as np
import pandas as pd


def as_numbers(value: Any) -> np.ndarray | None:
    """``value`` as a bool, int64 or float64 array with NaN for missing entries; None if it is not numeric."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return None
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim and not any(isinstance(v, str | bytes) for v in array.flat):
            if (kind := pd.api.types.infer_dtype(array.ravel())).startswith(("timedelta", "datetime")):
                return None
            missing = pd.isna(array)
            array = np.where(missing, np.nan, array).astype(
                bool if kind == "boolean" and not missing.any() else float
            )
    except (TypeError, ValueError):
        return None
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        return array.astype(np.float64)
    dtype = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}.get(array.dtype.kind)
    return None if dtype is None else array.astype(dtype, copy=False)


def namespace(array: Any) -> Any:
    """NumPy or jax.numpy, whichever ``array`` belongs to."""
    return array.__array_namespace__()


def padded_rows(start: Any, stop: Any, size: int) -> np.ndarray:
    """``size`` row numbers: those from ``start`` up to ``stop``, then repeats of the last.

    Indexing with them gives compiled code one shape, and no row that the data do not hold. ``start`` and
    ``stop`` may be columns, for many ranges at once.
    """
    return np.minimum(start + np.arange(size), stop - 1)


def squash(values: np.ndarray, knee: float = 3.0) -> np.ndarray:
    """``knee * arcsinh(values / knee)``: nearly the identity up to ``knee``, and logarithmic beyond.

    NumPy's own arcsinh is several times slower than this, and would take half the time of an estimate.
    """
    xp, size = namespace(values), abs(values) * (1 / knee)
    size += xp.sqrt(xp.square(xp.minimum(size, 1e18)) + 1)
    return xp.copysign(knee * xp.log(size), values)
