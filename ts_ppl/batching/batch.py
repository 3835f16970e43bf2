"""One model on many data sets."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import DataError, ReliabilityWarning
from ts_ppl._core.limits import require_no_times
from ts_ppl.batching.by_label import labelled_member, labels_matter
from ts_ppl.batching.columns import like
from ts_ppl.batching.group import Group
from ts_ppl.batching.grouping import Grouping
from ts_ppl.batching.tables import aligned, entry, split
from ts_ppl.model.problem import Problem

__all__ = ["Batch", "Group", "aligned", "as_batch", "split", "warn_invalid"]


def warn_invalid(invalid: Mapping[int, str], labels: pd.Index, stacklevel: int = 4) -> None:
    """One warning for all the data sets of a batch that could not be used."""
    if invalid:
        first = min(invalid)
        warnings.warn(
            f"{len(invalid)} of {len(labels)} data sets are invalid and have NaN results. "
            f"The first is {labels[first : first + 1].tolist()[0]!r}. {invalid[first]}",
            ReliabilityWarning,
            stacklevel=stacklevel,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """A problem and, for some of its arguments, one value per data set."""

    problem: Problem
    labels: pd.Index
    arguments: dict[str, Any]

    @classmethod
    def of(cls, problem: Problem, arguments: Mapping[str, Any]) -> "Batch":
        known = list(problem.arguments.named)
        if unknown := [name for name in arguments if name not in known] or not arguments:
            what = f"The model has no argument {unknown[0]!r}." if arguments else "No argument was named."  # type: ignore[index]
            raise DataError(f"{what} batch() takes the model's arguments by name: {known}.")
        labels, split_arguments = aligned(arguments)
        for name, values in split_arguments.items():
            if isinstance(bound := problem.arguments.named[name], np.ndarray) and bound.dtype.kind in "biuf":
                require_no_times(f"Argument {name}", values[0])
        return cls(problem, labels, split_arguments)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Batch of {len(self)} data sets for {self.problem.name}, over {', '.join(self.arguments)}"

    def member(self, i: int, *, check: bool = True) -> Problem:
        """The problem for the data set at position ``i``."""
        bound = self.problem.arguments
        if self._by_label:
            member = labelled_member(bound, self.arguments, i)
        else:
            member = {name: like(bound.named[name], entry(v, i)) for name, v in self.arguments.items()}
        self.problem.require_unchanged()
        read = Problem.bind if check else Problem.read
        return read(self.problem.simulator, bound.with_values(member))

    @property
    def groups(self) -> list[Group]:
        return self._grouping.groups

    @property
    def invalid(self) -> dict[int, str]:
        """Why each unusable data set is so, by position."""
        return self._grouping.invalid

    @functools.cached_property
    def _by_label(self) -> bool:
        return labels_matter(self.problem, self.arguments)

    @functools.cached_property
    def _grouping(self) -> Grouping:
        return Grouping(self.problem, self.arguments, len(self), self._by_label)


def as_batch(source: Problem | Batch) -> tuple[Problem, list[Group], pd.Index | None, dict[int, str]]:
    """The problem, groups, labels and invalid members of either kind of source. One problem has no labels."""
    if isinstance(source, Batch):
        return source.problem, source.groups, source.labels, source.invalid
    if not isinstance(source, Problem):
        raise TypeError(f"Expected a Problem from model.bind(...) or a Batch, not {type(source).__name__}.")
    return source, [Group(source, np.zeros(1, int), {})], None, {}
