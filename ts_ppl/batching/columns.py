"""A batch's arguments as one column of values for each array inside them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.limits import require_memory, require_no_times
from ts_ppl.batching.stand_ins import SELECTIONS, Recipe, follow
from ts_ppl.batching.tables import Tables, entry
from ts_ppl.model.labelled import pandas_copy
from ts_ppl.model.problem import Problem

# By path: a stacked array, or a list of arrays and of whatever is not numeric.
Columns = dict[str, Any]
SPLIT = "Fit fewer data sets at a time."


def like(bound: Any, value: Any) -> Any:
    """One data set's value of an argument, in the form in which the bound problem has it."""
    if isinstance(bound, np.ndarray) and isinstance(value, pd.DataFrame):
        value = value.iloc[:, 0] if bound.ndim == 1 == value.shape[1] else value
    elif isinstance(bound, pd.Series) and isinstance(value, np.ndarray | list) and np.ndim(value) == 1:
        return pandas_copy(
            pd.Series(value, bound.index if len(value) == len(bound) else None, name=bound.name)
        )
    elif isinstance(bound, pd.Series | pd.DataFrame):
        return pandas_copy(value) if isinstance(value, pd.Series) else value
    elif isinstance(bound, int | np.integer) and isinstance(value, np.number | np.bool_ | int | float):
        kind = bool if isinstance(bound, bool) else int
        return kind(value) if np.isfinite(value) and kind(value) == value else value
    elif bound is None and isinstance(value, np.integer) and not isinstance(value, np.timedelta64):
        return int(value)
    elif isinstance(value, pd.DataFrame):
        return value
    array = as_numbers(value) if not isinstance(value, int | tuple) or isinstance(bound, np.ndarray) else None
    return value if array is None else array


def _typed(bound: Any, values: list[Any]) -> list[Any]:
    """The arrays with one type, the bound argument's if they allow it. One with NaN has to stay as it is."""
    kinds = {value.dtype for value in values if isinstance(value, np.ndarray)}
    if (
        not isinstance(bound, np.ndarray)
        or kinds <= {bound.dtype}
        or any(k.kind not in "biuf" for k in kinds)
    ):
        return values
    if bound.dtype.kind == "f":
        return [value.astype(float) if isinstance(value, np.ndarray) else value for value in values]
    flat = np.concatenate([value.ravel() for value in values if isinstance(value, np.ndarray)])
    finite = flat[np.isfinite(flat)]
    with np.errstate(invalid="ignore"):
        kind = bound.dtype if (finite.astype(bound.dtype) == finite).all() else flat.dtype
    whole = kind.kind == "f" or len(finite) == len(flat)
    return [
        v.astype(kind, copy=False) if isinstance(v, np.ndarray) and (whole or np.isfinite(v).all()) else v
        for v in values
    ]


def _columns(path: str, bound: Any, values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(bound, np.ndarray | int) and getattr(bound, "dtype", np.dtype(int)).kind in "biuf":
        require_no_times(f"Argument {path}", values[0])
    if type(bound) is dict and all(
        isinstance(v, pd.DataFrame) for v in ([] if isinstance(values, Tables) else values)
    ):
        for key in (key for key in bound if bound[key] is not None):
            if isinstance(values, Tables) and key in values.table:
                column: Any = values.cut(values.table[key])
            else:
                column = [None] * len(values) if isinstance(values, Tables) else [v.get(key) for v in values]
            yield from _columns(f"{path}[{key!r}]", bound[key], column)
    elif type(bound) is dict and all(isinstance(v, Mapping) and v.keys() == bound.keys() for v in values):
        for key in bound:
            yield from _columns(f"{path}[{key!r}]", bound[key], [value[key] for value in values])
    elif type(bound) is tuple and all(isinstance(v, tuple) and len(v) == len(bound) for v in values):
        for i, part in enumerate(bound):
            yield from _columns(f"{path}[{i}]", part, [value[i] for value in values])
    elif isinstance(bound, np.ndarray) and isinstance(values, Tables):
        yield from _columns(path, bound, values.cut(like(bound, values.table)))
    elif isinstance(bound, np.ndarray) and isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        if values.dtype != bound.dtype:
            require_memory(16 * values.size, f"Converting argument {path} to {bound.dtype}", SPLIT)
            values = _typed(bound, [values if bound.dtype.kind == "f" else as_numbers(values)])[0]
        yield path, values
    else:
        entries = (entry(values, i) for i in range(len(values))) if isinstance(bound, pd.Series) else values
        yield path, _typed(bound, [like(bound, value) for value in entries])


def _selection(recipe: Recipe, arrays: Mapping[str, Any]) -> np.ndarray | None:
    """None if a bad data set has no such selection."""
    with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError), np.errstate(all="ignore"):
        values, flags = (follow(part, arrays) for part in recipe[1:])
        return values[flags] if flags.dtype == bool else None
    return None


def columns_of(problem: Problem, arguments: Mapping[str, Sequence[Any]]) -> Columns:
    bound = problem.arguments.named
    columns = dict(pair for name, values in arguments.items() for pair in _columns(name, bound[name], values))
    if recipes := getattr(problem.simulator.model, SELECTIONS, ()):
        members = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        columns |= {
            f"{SELECTIONS}[{i}]": [_selection(r, member) for member in members] for i, r in enumerate(recipes)
        }
    return columns
