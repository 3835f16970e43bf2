"""The input checks: options, arrays and sizes that are refused before any work is done.

Each takes the name that the user knows the value by, so that the message says what to change.
"""

import contextlib
import functools
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import proclimits
import psutil

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError


def require_count(name: str, value: Any, least: int = 1, most: int | None = None) -> None:
    """Refuse all but a whole number from ``least`` to ``most``."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        span = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}.")


def require_probability(name: str, value: Any) -> None:
    """Refuse all but one number strictly between 0 and 1."""
    number = _option_values(value)
    if number.size != 1 or not 0 < number < 1:
        example = ", such as 0.9 for a 90% interval" if name == "prob" else ""
        raise ValueError(f"{name} must lie strictly between 0 and 1{example}, not {value!r}.")


def require_share(name: str, value: Any, *, below: float | None = None) -> None:
    """Refuse all but numbers from 0 to 1, both included; or from 0 up to, but not including, ``below``."""
    shares = _option_values(value)
    if not ((shares >= 0) & (shares <= 1 if below is None else shares < below)).all():
        span = "lie between 0 and 1" if below is None else f"be at least 0 and under {below:g}"
        raise ValueError(f"{name} must {span}, not {value!r}.")


def require_positive(name: str, value: Any, *, or_zero: bool = False) -> np.ndarray:
    """A number or several as a float array, refused unless each is finite and above zero."""
    numbers = _option_values(value)
    if not (np.isfinite(numbers) & (numbers >= 0 if or_zero else numbers > 0)).all():
        raise ValueError(f"{name} must be {'zero or ' * or_zero}positive and finite, not {value!r}.")
    return numbers


def require_choice(name: str, value: Any, choices: Collection[str | None], *, otherwise: str = "") -> None:
    """Refuse all but one of ``choices``. ``otherwise`` describes what else the caller has already let by."""
    if not (isinstance(value, str | None) and value in choices):
        *others, last = [*map(repr, choices), *filter(None, [otherwise])]
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def require_no_times(name: str, values: Any) -> None:
    """Refuse durations and dates with a ``DataError``: as numbers they would have an arbitrary unit."""
    columns = [c for _, c in values.items()] if isinstance(values, pd.DataFrame) else [values]
    for column in columns:
        with contextlib.suppress(TypeError, ValueError):  # it is no array
            if pd.api.types.infer_dtype(np.ravel(column)).startswith(("timedelta", "date", "period")):
                break
    else:
        return
    raise DataError(
        f"{name} holds durations or dates, not numbers. Choose a unit, as in "
        "durations / pd.Timedelta(hours=1) or (dates - start) / pd.Timedelta(days=1)."
    )


def require_finite_array(name: str, values: Any) -> np.ndarray:
    """A float64 copy of ``values``, refused with a ``DataError`` unless all are real and finite."""
    array = as_numbers(values)
    if array is None:
        require_no_times(name, values)
        raise DataError(
            f"{name} is not an array of real numbers. Pass numbers only, in rows of equal length and "
            "without missing values."
        )
    if (missing := ~np.isfinite(np.atleast_1d(array))).any():
        raise DataError(
            f"{name} has {missing.sum()} missing or non-finite value(s), the first in row "
            f"{np.argwhere(missing)[0, 0]}. Drop or correct those rows."
        )
    return array.astype(np.float64)


@functools.cache
def _usable_memory() -> int:
    budget = proclimits.get_memory_budget()
    return psutil.virtual_memory().total if budget is None else budget.limit


def require_memory(size: float, what: str, remedy: str, error: type[ValueError] = ValueError) -> None:
    """Refuse a job of ``size`` bytes if that is over three quarters of the memory that may be used."""
    limit = 0.75 * _usable_memory()
    if size > limit:
        raise error(
            f"{what} would need about {size / 1e9:,.1f} GB, and the limit here is {limit / 1e9:,.1f} GB. "
            f"{remedy}"
        )


def _option_values(value: Any) -> np.ndarray:
    """An option's numbers as floats. Anything else, a bool included, gives a NaN, which fails every check."""
    array = as_numbers(value)
    if array is None or array.dtype == bool or array.size == 0:
        return np.array(np.nan)
    return array.astype(np.float64)
