"""One model on many data sets."""

import functools
import warnings
from collections.abc import Iterator, Mapping, ValuesView
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy

from ts_ppl.arrays import as_numbers
from ts_ppl.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Observation, Program


def _sizes(groups: SeriesGroupBy | DataFrameGroupBy) -> pd.Series:
    sizes = groups.size()  # a table of keys and sizes if the group-by has as_index=False
    return sizes.set_index(list(sizes.columns[:-1])).iloc[:, 0] if sizes.ndim == 2 else sizes


def split(collection: Any) -> tuple[pd.Index | None, Any]:
    """The labels, if any, and a stacked array or a list with one entry per data set."""
    if isinstance(collection, SeriesGroupBy):
        # One sort of the whole column, not one Series for each of thousands of groups.
        counts, codes = _sizes(collection), collection.ngroup().to_numpy(float, na_value=np.nan)
        values = as_numbers(collection.obj)
        values = collection.obj.to_numpy() if values is None else values
        counts = counts[counts > 0]
        parts = np.split(values[np.argsort(codes, kind="stable")], np.cumsum(counts.to_numpy()))
        return counts.index, parts[:-1]
    if isinstance(collection, DataFrameGroupBy):
        counts = _sizes(collection)
        return counts.index[counts > 0], [table for _, table in collection if len(table)]
    if isinstance(collection, Mapping):
        return pd.Index(list(collection)), list(collection.values())
    if isinstance(collection, list | tuple | Iterator | ValuesView):
        return None, list(collection)
    labels = collection.index if isinstance(collection, pd.DataFrame | pd.Series) else None
    if getattr(collection, "dims", None):
        labels = collection.get_index(collection.dims[0])
    array = collection if type(collection) in (np.ndarray, np.memmap) else as_numbers(collection)
    if array is None and labels is not None:
        array = np.asarray(collection)
    if array is None or not array.ndim:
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
    for name, (own, values) in columns.items():
        if own is not None and not own.equals(labels):
            order = own.get_indexer(labels) if own.is_unique else np.array([-1])
            if (order < 0).any():
                raise DataError(f"Argument {name!r} has other labels than the rest. Group them alike.")
            values = [values[i] for i in order]
        result[name] = values
    return labels, result


def warn_invalid(invalid: Mapping[int, str], labels: pd.Index) -> None:
    """One warning for all the data sets of a batch that could not be used."""
    if invalid:
        first = min(invalid)
        warnings.warn(
            f"{len(invalid)} of {len(labels)} data sets are invalid and have NaN results. "
            f"The first is {labels[first : first + 1].tolist()[0]!r}. {invalid[first]}",
            ReliabilityWarning,
            stacklevel=4,
        )


@dataclass(frozen=True, eq=False)
class Group:
    """Valid data sets that share one program: each has the inputs ``problem.inputs | varying[:][i]``."""

    problem: Problem
    rows: np.ndarray  # positions in the batch
    varying: dict[str, np.ndarray]
    sizes: np.ndarray | None = None  # each member's true number of rows; None if nothing is padded

    @property
    def fixed(self) -> dict[str, np.ndarray]:
        return {path: array for path, array in self.problem.inputs.items() if path not in self.varying}

    def inputs(self, i: int) -> dict[str, np.ndarray]:
        return self.fixed | {path: stack[i] for path, stack in self.varying.items()}

    @functools.cached_property
    def observations(self) -> dict[str, Observation]:
        """As ``Problem.observations``, with a leading axis on every array."""
        if not self.varying:
            return jax.tree.map(lambda array: array[None], self.problem.observations)
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, _observe_each(self.problem.program, self.fixed, self.varying))


@functools.partial(jax.jit, static_argnums=0)
def _observe_each(program: Program, fixed: dict[str, Any], varying: dict[str, Any]) -> dict[str, Observation]:
    return jax.vmap(lambda own: program.observations(fixed | own))(varying)


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """A problem and, for some of its arguments, one value per data set."""

    problem: Problem
    labels: pd.Index
    arguments: dict[str, Any]

    @classmethod
    def of(cls, problem: Problem, arguments: Mapping[str, Any]) -> "Batch":
        known = list(problem.program.arguments.named)
        if unknown := [name for name in arguments if name not in known] or not arguments:
            what = f"The model has no argument {unknown[0]!r}." if arguments else "No argument was named."  # type: ignore[index]
            raise DataError(f"{what} batch() takes the model's own arguments by name: {known}.")
        return cls(problem, *aligned(arguments))

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Batch of {len(self)} data sets for {self.problem.name}, over {', '.join(self.arguments)}"

    def member(self, i: int, *, check: bool = True) -> Problem:
        """The problem for the data set at position ``i``."""
        bound = self.problem.program.arguments
        own = {name: values[i] for name, values in self.arguments.items()}
        return Problem.read(self.problem.simulator, replace(bound, named=bound.named | own), check=check)

    @property
    def groups(self) -> list[Group]:
        return self._sorted[0]

    @property
    def invalid(self) -> dict[int, str]:
        """Why each unusable data set is so, by position."""
        return self._sorted[1]

    @functools.cached_property
    def _sorted(self) -> tuple[list[Group], dict[int, str]]:
        arrays = {name: [as_numbers(v) for v in values] for name, values in self.arguments.items()}
        alike: dict[Any, list[int]] = {}
        for i, own in enumerate(zip(*arrays.values(), strict=True)):
            alike.setdefault(i if any(a is None for a in own) else tuple(a.shape for a in own), []).append(i)
        groups: list[Group] = []
        invalid: dict[int, str] = {}
        for rows in alike.values():
            while rows:
                try:
                    groups.append(self._group(rows, arrays, invalid))
                except (DataError, ModelError) as error:
                    invalid[rows[0]] = str(error)
                taken = set(groups[-1].rows.tolist()) if groups else set()
                rows = [i for i in rows if i not in taken and i not in invalid]
        return groups, invalid

    def _group(self, rows: list[int], arrays: dict[str, list[Any]], invalid: dict[int, str]) -> Group:
        """The first of ``rows`` with all the others that its program can serve. Adds to ``invalid``."""
        problem = self.member(rows[0])
        # An argument that cannot be traced is part of the program, so it has to be equal across a group.
        for name in arrays.keys() - problem.inputs.keys():
            rows = [i for i in rows if i == rows[0] or np.array_equal(arrays[name][i], arrays[name][rows[0]])]
        stacks = {n: np.stack([arrays[n][i] for i in rows]) for n in arrays if n in problem.inputs}
        group = Group(problem, np.array(rows), stacks)
        valid = np.ones(len(rows), bool)
        for i in np.flatnonzero(_suspects(group)).tolist():
            try:
                problem.check(group.inputs(i), jax.tree.map(lambda array, i=i: array[i], group.observations))
            except DataError as error:
                valid[i], invalid[rows[i]] = False, str(error)
        return (
            group
            if valid.all()
            else Group(problem, group.rows[valid], {n: s[valid] for n, s in stacks.items()})
        )


def _suspects(group: Group) -> np.ndarray:
    """A vectorised screen: the members that need the full check."""
    count = len(group.rows)
    suspect = np.zeros(count, bool)
    for stack in group.varying.values():
        suspect |= np.isnan(stack).reshape(count, -1).any(1)
    for name, found in group.observations.items():
        if found.value is not None:
            ndim = found.value.ndim
            value, mask, low, high = (a.reshape(count, *(1,) * (ndim - a.ndim), *a.shape[1:]) for a in found)
            domain = group.problem.domain(name, Observation(value, mask, low, high))
            suspect |= (~domain.contains(value) & mask).reshape(count, -1).any(1)
    return suspect


def as_batch(source: Problem | Batch) -> tuple[Problem, list[Group], pd.Index | None, dict[int, str]]:
    """The problem, groups, labels and invalid members of either kind of source. One problem has no labels."""
    if isinstance(source, Batch):
        return source.problem, source.groups, source.labels, source.invalid
    if not isinstance(source, Problem):
        raise TypeError(f"Expected a Problem from model.bind(...) or a Batch, not {type(source).__name__}.")
    return source, [Group(source, np.zeros(1, int), {})], None, {}
