"""Whether the data sets of a batch have to reach the model as pandas objects, with their labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ts_ppl._core.errors import DataError
from ts_ppl.batching.columns import like
from ts_ppl.batching.tables import Pieces, Tables, entry
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.problem import Problem
from ts_ppl.model.reading import labelled_reading
from ts_ppl.model.tracer import record

Collections = Mapping[str, Sequence[Any]]


def _with_labels(arguments: Collections) -> list[Sequence[Any]]:
    return [values for values in arguments.values() if isinstance(entry(values, 0), pd.Series | pd.DataFrame)]


def first_misaligned(arguments: Collections) -> int | None:
    """The position of a data set two of whose arguments have other labels, or the same in another order."""
    collections = _with_labels(arguments)
    if len(collections) < 2:
        return None
    cut = [values for values in collections if isinstance(values, Pieces | Tables)]
    if len(cut) == len(collections) and all(
        values.edges == cut[0].edges and values.table.index.equals(cut[0].table.index) for values in cut
    ):
        return None
    for i in range(len(collections[0])):
        entries = (entry(values, i) for values in collections)
        indexes = [value.index for value in entries if isinstance(value, pd.Series | pd.DataFrame)]
        if not all(index.equals(indexes[0]) for index in indexes):
            return i
    return None


def labelled_member(bound: Arguments, arguments: Collections, i: int) -> dict[str, Any]:
    """By path, one data set's values and the bound pandas objects, as the user holds them."""
    member = {}
    for name, values in arguments.items():
        value, form = entry(values, i), bound.originals.get(name, bound.named[name])
        if isinstance(value, pd.DataFrame) and getattr(form, "ndim", 0) == 1 == value.shape[1]:
            value = value.iloc[:, 0]
        member[name] = like(
            value if isinstance(value, pd.Series | pd.DataFrame) else bound.named[name], value
        )
    return {path: v for path, v in bound.originals.items() if path.partition("[")[0] not in member} | member


def labels_matter(problem: Problem, arguments: Collections) -> bool:
    """Does the model compute something else from the data sets' pandas objects than from their arrays?

    The bound data do not tell, as they may be arrays or a placeholder. A few of the data sets are tried.
    """
    collections, bound, model = _with_labels(arguments), problem.arguments, problem.simulator.model
    if not collections:
        return False
    count, misaligned = len(collections[0]), first_misaligned(arguments)
    if misaligned is not None and arguments.keys() & bound.find(pd.Series, pd.DataFrame).keys():
        return True  # stand-ins would pair the rows by position
    for i in {count // 2, count - 1 if misaligned is None else misaligned}:
        member = labelled_member(bound, arguments, i)
        plain = {name: like(bound.named[name], member[name]) for name in arguments}
        for name, value in plain.items():
            if isinstance(value, pd.DataFrame) and type(bound.named[name]) is dict:
                plain[name] = {key: like(None, column) for key, column in value.items()}
        originals = {p: v for p, v in member.items() if isinstance(v, pd.Series | pd.DataFrame)}
        try:
            as_arrays = record(model, bound.with_values(plain))
        except Exception:  # the data set is invalid
            continue
        try:
            if labelled_reading(model, bound.with_values(plain), originals, as_arrays):
                return True
        except DataError:
            return True
    return False
