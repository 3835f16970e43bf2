"""Other values for an argument, with which to find out what a model reads from it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class Variants(NamedTuple):
    """An argument changed in three ways: a threshold ignores a nudge, and a count ignores a shift too."""

    nudged: Any
    shifted: Any
    levelled: Any


def _nudge(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        return values * (1 - np.random.default_rng(0).uniform(0.001, 0.01, values.shape))
    if values.dtype.kind == "b" or np.isin(values, (0, 1)).all():
        return values == 0
    return np.where(values > 1, values - 1, values + 1)


def _changed(values: np.ndarray, rows: int, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Changes the finite values in the last ``rows`` rows. Earlier ones may start a recursion."""
    result = np.array(values, ndmin=1)
    tail = result[-rows:]
    if (finite := np.isfinite(tail)).any():
        tail[finite] = change(tail[finite])
    return result.reshape(values.shape)


def _of(values: np.ndarray, rows: int, wrap: Callable[[np.ndarray], Any] = lambda array: array) -> Variants:
    changes = _nudge, lambda v: np.roll(v, values[:1].size if values.ndim else 0), np.min
    return Variants(*(wrap(_changed(values, rows, change)) for change in changes))


def _with_column(table: Any, column: Any, values: np.ndarray) -> Any:
    table = table.copy()
    table[column] = values
    return table


def variants(value: Any, rows: int, by_column: bool = False) -> Iterator[Variants]:
    """For an int, an array or a Series; or for each column of a table, or ``by_column`` of a matrix."""
    if isinstance(value, int):
        yield Variants(value - 1 if value else 1, value, value)
    elif isinstance(value, pd.DataFrame):
        for column in value.select_dtypes(["number", "bool"]):
            yield _of(value[column].to_numpy(), rows, partial(_with_column, value, column))
    elif isinstance(value, pd.Series):
        if value.dtype.kind in "bif":
            yield _of(value.to_numpy(), rows, partial(pd.Series, index=value.index, name=value.name))
    elif not by_column:
        yield _of(value, rows)
    elif value.ndim == 2:
        for j in range(min(value.shape[1], 64)):
            yield _of(value[:, j], rows, partial(_with_column, value, np.s_[:, j]))
