"""Reads the user's samples into checked float64 arrays, for one problem or for many."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ts_ppl._core.errors import DataError

MAX_COLUMNS = 100
MAX_NUMBERS = 250_000_000


def read(values: Any, name: str) -> np.ndarray:
    """``values`` as a finite float64 array with at least two samples along its first axis."""
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its values have type {array.dtype}")
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{name} is not an array of real numbers ({error}). Pass numbers only, one sample per row, "
            "in rows of equal length and without missing values."
        ) from error
    if array.size == 0:
        raise DataError(f"{name} is empty. Pass at least 2 samples.")
    if array.ndim == 0 or len(array) < 2:
        raise DataError(f"{name} holds one sample. Pass at least 2, one per row.")
    bad = ~np.isfinite(array)
    if np.ma.isMaskedArray(values):
        bad |= np.ma.getmaskarray(values)
    if bad.any():
        raise DataError(
            f"{name} has {bad.sum()} missing or non-finite value(s), the first in row "
            f"{np.argwhere(bad)[0, 0]}. Drop or correct those rows."
        )
    return array


def read_measurements(values: Any, name: str) -> np.ndarray:
    """The measurements as an array of shape ``(n, d)``."""
    array = read(values, name)
    if array.ndim > 2 or array[0].size > MAX_COLUMNS:
        raise DataError(
            f"{name} has shape {array.shape}. Pass shape (n,) or (n, d), one sample per row, with d at most "
            f"{MAX_COLUMNS}; for many problems at once use match_many."
        )
    if (array == array[0]).all():
        raise DataError(f"All samples in {name} are equal, so it has no density to match. Check the column.")
    return array.reshape(len(array), -1)


def column_names(values: Any) -> list[str] | None:
    """The names that a DataFrame or a named Series gives its columns."""
    if hasattr(values, "columns"):
        return [str(column) for column in values.columns]
    name = getattr(values, "name", None)
    return None if name is None else [str(name)]


def check_column_order(x: Any, z: Any) -> None:
    """Refuses two DataFrames that hold the same columns in different orders."""
    first, second = column_names(x), column_names(z)
    if first and second and first != second and sorted(first) == sorted(second):
        raise DataError(
            f"x has columns {first} but z has them in the order {second}. Columns are matched by position: "
            "pass z[x.columns]."
        )


def _is_labelled(values: Any) -> bool:
    return isinstance(values, Mapping) or hasattr(values, "ngroups")


def split(values: Any, name: str) -> dict[Hashable, Any]:
    """One entry per problem, by label, from a stacked array, a list, a mapping or a pandas group-by."""
    if _is_labelled(values):
        groups = dict(values.items() if isinstance(values, Mapping) else iter(values))
    elif isinstance(values, list | tuple):
        groups = dict(enumerate(values))
    elif np.ndim(values) >= 2:
        groups = dict(zip(getattr(values, "index", range(len(values))), np.asarray(values), strict=True))
        if len(groups) < len(values):
            raise DataError(f"The row labels of {name} repeat. Give each problem its own label.")
    else:
        raise DataError(
            f"{name} must hold one sample per problem: a stacked array, a list, a mapping or a group-by. "
            "For one problem use match."
        )
    if not groups:
        raise DataError(f"{name} is empty. Pass at least one problem.")
    return groups


def read_each(values: Any, name: str, x: dict[Hashable, Any]) -> list[np.ndarray]:
    """For each problem in ``x``, its own sample out of ``values``, or the one sample that all share."""
    if not _is_labelled(values):
        rows = values if isinstance(values, list | tuple) else np.atleast_1d(values)
        if len(rows) == 0 or np.ndim(rows[0]) < np.ndim(next(iter(x.values()))):
            return [read(values, name)] * len(x)
        if len(rows) != len(x):
            raise DataError(
                f"x holds {len(x)} problems but {name} holds {len(rows)}. Pass one sample for all, or one "
                f"for each; a shared sample with more axes than x's goes in as [{name}] * {len(x)}."
            )
        values = dict(zip(x, rows, strict=True))
    groups = split(values, name)
    if missing := [label for label in x if label not in groups]:
        raise DataError(f"{name} has no sample for {missing[:5]}. Give it the same labels as x.")
    return [read(groups[label], f"{name}[{label!r}]") for label in x]


def refuse_oversized(numbers: int, what: str, remedy: str) -> None:
    """Refuses work whose largest array would not fit in an ordinary machine's memory."""
    if numbers > MAX_NUMBERS:
        raise DataError(f"{what} would hold {numbers:,} numbers; the limit is {MAX_NUMBERS:,}. {remedy}")


def check_count(value: Any, name: str, low: int, high: int) -> None:
    """Refuses an option that is not a whole number from ``low`` to ``high``."""
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")


def positive(value: Any, name: str) -> np.ndarray:
    """An option as a float array, refused unless every entry is positive and finite."""
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.size == 0 or not (np.isfinite(array) & (array > 0)).all():
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")
    return array.astype(np.float64)
