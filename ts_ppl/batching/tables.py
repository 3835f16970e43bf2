"""Collections of data sets, from whatever the user holds: one entry for each, and their labels."""

from collections.abc import Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, Resampler, SeriesGroupBy

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_no_times


def _cut(values: Any, edges: list[int]) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise(edges)]


@dataclass(frozen=True, eq=False)
class Tables(Sequence[pd.DataFrame]):
    """The groups of a table, whose rows lie group after group. Columns are cut without a table for each."""

    table: pd.DataFrame
    edges: list[int]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, i: Any) -> Any:
        i = range(len(self))[i]
        if isinstance(i, range):
            return [self[j] for j in i]
        return self.table.iloc[self.edges[i] : self.edges[i + 1]]

    def cut(self, part: pd.Series | pd.DataFrame) -> list[np.ndarray]:
        """One or more of the table's columns as an array for each group."""
        return _cut(_values(part), self.edges)


class Pieces(list[np.ndarray]):
    """The groups of a Series as arrays. ``table`` holds them with their labels, group after group."""

    def __init__(self, table: pd.Series, edges: list[int]):
        super().__init__(_cut(_values(table), edges))
        self.table, self.edges = table, edges


def entry(values: Any, i: int) -> Any:
    """One data set of a collection that has been split, with its labels if it had any."""
    return (
        values.table.iloc[values.edges[i] : values.edges[i + 1]] if isinstance(values, Pieces) else values[i]
    )


def _values(part: pd.Series | pd.DataFrame) -> np.ndarray:
    values = as_numbers(part)
    return part.to_numpy() if values is None else values


def _grouped(groups: SeriesGroupBy | DataFrameGroupBy) -> tuple[pd.Index, Any]:
    """One sort of the whole table, not one slice of it for each of thousands of groups."""
    counts = groups.size()  # a table of keys and sizes if the group-by has as_index=False
    counts = counts.set_index(list(counts.columns[:-1])).iloc[:, 0] if counts.ndim == 2 else counts
    counts, codes = counts[counts > 0], groups.ngroup()
    if not codes.index.equals(groups.obj.index):  # bins of time sort the rows first
        return counts.index, [part for _, part in groups if len(part)]
    order = np.argsort(codes.to_numpy(float, na_value=np.nan), kind="stable")
    edges = [0, *counts.to_numpy().cumsum().tolist()]
    if isinstance(groups, SeriesGroupBy):
        return counts.index, Pieces(groups.obj.iloc[order], edges)
    return counts.index, Tables(groups.obj[list(groups.head(0).columns)].iloc[order], edges)


def split(collection: Any) -> tuple[pd.Index | None, Any]:
    """The labels, if any, and a stacked array or a sequence with one entry per data set."""
    if isinstance(collection, SeriesGroupBy | DataFrameGroupBy):
        return _grouped(collection)
    if isinstance(collection, Resampler):  # a period without data is an empty data set
        parts, labels = dict(iter(collection)), collection.size().index
        empty = collection.obj.iloc[:0]
        return labels, [parts.get(label, empty) for label in labels]
    if isinstance(collection, Mapping):
        return pd.Index(list(collection)), list(collection.values())
    if isinstance(collection, list | tuple | Tables | Iterator | ValuesView):
        return None, list(collection)
    labels = collection.index if isinstance(collection, pd.DataFrame | pd.Series) else None
    if getattr(collection, "dims", None):
        labels = collection.get_index(collection.dims[0])
    array = collection if type(collection) in (np.ndarray, np.memmap) else as_numbers(collection)
    if array is None and labels is not None:
        array = np.asarray(collection)
    if array is None or not array.ndim:
        require_no_times("The collection of data sets", collection)
        raise DataError(
            "Expected one entry per data set, as a stacked array, a list, a mapping or a pandas group-by, "
            f"but got {type(collection).__name__}."
        )
    return labels, list(array) if array.dtype == object else array


def aligned(arguments: Mapping[str, Any]) -> tuple[pd.Index, dict[str, Any]]:
    """The labels, and each collection split and put in their order."""
    columns = {name: split(collection) for name, collection in arguments.items()}
    counts = {name: len(values) for name, (_, values) in columns.items()}
    if len(set(counts.values())) > 1 or not min(counts.values()):
        raise DataError(f"Each argument needs one value for each of one or more data sets, not {counts}.")
    labelled = [labels for labels, _ in columns.values() if labels is not None]
    labels = labelled[0] if labelled else pd.RangeIndex(min(counts.values()))
    result = {}
    for name, (index, values) in columns.items():
        if index is not None and not index.equals(labels):
            order = index.get_indexer(labels) if index.is_unique else np.array([-1])
            if (order < 0).any():
                raise DataError(f"Argument {name!r} has other labels than the rest. Group them alike.")
            values = [entry(values, i) for i in order.tolist()]
        result[name] = values
    return labels, result
