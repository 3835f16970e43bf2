"""Sorts the data sets of a batch into as few programs as give exact answers."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_memory
from ts_ppl.batching.by_label import labelled_member
from ts_ppl.batching.columns import SPLIT, Columns, columns_of
from ts_ppl.batching.group import Group
from ts_ppl.batching.padding import PaddedProgram, buckets, padded_stack, rounded_up, sizes_to_compare
from ts_ppl.batching.template import Template, form, traceable, with_traced_number
from ts_ppl.model.problem import ModelChangedError, Problem


def _alike(rows: Iterable[int], key: Callable[[int], Any]) -> list[list[int]]:
    by_key: dict[Any, list[int]] = {}
    for i in rows:
        by_key.setdefault(key(i), []).append(i)
    return list(by_key.values())


def _forms(columns: list[Any], i: int) -> tuple[Any, ...]:
    return tuple(form(column[i], False) for column in columns)


def _length(value: Any) -> int:
    """The number of rows that an array has, or that a whole number may stand for; otherwise -1."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim and value.dtype != object else -1
    return value if type(value) is int else -1


def _agree(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where two columns of lengths differ by their usual amount."""
    gaps, counts = np.unique(a - b, return_counts=True)
    return a - b == gaps[counts.argmax()]


class Grouping:
    """Gives ``groups``, and in ``invalid`` why each of the other data sets cannot be used.

    With ``by_label`` the model reads each data set's pandas objects, as ``bind`` would.
    """

    def __init__(self, problem: Problem, arguments: Mapping[str, Sequence[Any]], count: int, by_label: bool):
        require_memory(200 * count, f"Sorting {count:,} data sets", SPLIT)
        self.groups: list[Group] = []
        self.invalid: dict[int, str] = {}
        self._template = Template(problem)
        if by_label:
            members = [labelled_member(problem.arguments, arguments, i) for i in range(count)]
            self._columns: Columns = {path: [member[path] for member in members] for path in members[0]}
        else:
            self._template.improve(traceable, frozenset(arguments))
            self._columns = columns_of(self._template.problem, arguments)
        self._ragged = {} if by_label else self._varying_lengths(arguments)
        lists = {path: column for path, column in self._columns.items() if isinstance(column, list)}

        def kind(path: str, value: Any) -> Any:
            # Axes of no or one entry broadcast differently, so they are never padded.
            if path in self._ragged and _length(value) > 1:
                return (value.shape[1:], value.dtype) if isinstance(value, np.ndarray) else int
            return form(value, self._template.may_trace(path))

        kinds = [[kind(path, value) for value in column] for path, column in lists.items()]
        for rows in (
            _alike(range(count), list(zip(*kinds, strict=True)).__getitem__) if lists else [range(count)]
        ):
            self._exact(self._pad(np.asarray(rows)))
        self.groups = _with_common_targets([group for group in self.groups if len(group.rows)])

    def _varying_lengths(self, arguments: Mapping[str, Sequence[Any]]) -> dict[str, np.ndarray]:
        """The arrays and size arguments whose lengths differ. Other whole numbers that differ get traced."""
        template, before = self._template, self._template.problem
        lengths = {
            p: np.fromiter(map(_length, c), int) for p, c in self._columns.items() if isinstance(c, list)
        }
        lengths = {path: column for path, column in lengths.items() if np.ptp(column)}
        arrays, sizes = {path: column for path, column in lengths.items() if template.may_trace(path)}, {}
        for path in (path for path in before.arguments.find(int, np.integer) if path in lengths):
            if any(_agree(lengths[path], column).mean() > 0.5 for column in arrays.values()):
                sizes[path] = lengths[path]
            else:
                template.improve(with_traced_number, path)
        if template.problem is not before:
            self._columns = columns_of(template.problem, arguments)
        return arrays | sizes

    def _values(self, i: int) -> dict[str, Any]:
        return {
            path: column[i] if isinstance(column, list) else column[i, ...]
            for path, column in self._columns.items()
        }

    def _stack(self, path: str, rows: np.ndarray) -> np.ndarray:
        column = self._columns[path]
        if isinstance(column, list):
            return np.stack([column[i] for i in rows])
        return column if len(rows) == len(column) else column[rows]

    def _pad(self, rows: np.ndarray) -> np.ndarray:
        """Make padded groups of what can be padded, and give the other rows."""
        lengths: dict[str, int] = {}
        leaders: list[np.ndarray] = []
        usual = np.ones(len(rows), bool)
        for path, column in (
            (path, column[rows]) for path, column in self._ragged.items() if np.ptp(column[rows])
        ):
            matches = [_agree(column, leader) for leader in leaders]
            lengths[path] = next((k for k, match in enumerate(matches) if match.mean() > 0.5), len(leaders))
            if lengths[path] == len(leaders):
                leaders.append(column)
            else:
                usual &= matches[lengths[path]]
        if not leaders or not usual.any():
            return rows
        left = [rows[:0] if usual.all() else self._pad(rows[~usual])]
        sizes, rows = np.stack(leaders, 1)[usual], rows[usual]
        for part in buckets(sizes.sum(1)):
            # A slice of a very short array can have one entry, or none, so try again without those.
            long = sizes[part].min(1) >= 8
            if self._bucket(rows[part], sizes[part], lengths):
                continue
            served = not long.all() and self._bucket(rows[part[long]], sizes[part[long]], lengths)
            left.append(rows[part[~long] if served else part])
        return np.concatenate(left)

    def _bucket(self, rows: np.ndarray, sizes: np.ndarray, lengths: dict[str, int]) -> bool:
        if len(rows) < 2 or not np.ptp(sizes, axis=0).any():
            return False
        full = np.array([rounded_up(size, len(rows)) for size in sizes.max(0).tolist()])
        first, padding = self._values(rows[0]), full - sizes
        ends = {path: int(self._ragged[path][rows[0]] + padding[0, k]) for path, k in lengths.items()}
        arrays = [
            path
            for path, value in first.items()
            if isinstance(value, np.ndarray) and self._template.may_trace(path)
        ]
        size = sum(len(rows) * ends[path] * first[path][0].nbytes for path in arrays if path in ends)
        require_memory(3 * size, f"Padding {len(rows):,} data sets", SPLIT)
        stacks = {
            path: padded_stack([self._columns[path][i] for i in rows], ends[path])
            if path in ends
            else self._stack(path, rows)
            for path in arrays
        }
        for i in dict.fromkeys([0, len(rows) // 2, len(rows) - 1]):  # the model may reject a bad member
            try:
                problem = self._template.read(
                    first | ends | {path: stack[i, ...] for path, stack in stacks.items()}
                )
                break
            except ModelChangedError:
                raise
            except (DataError, ModelError):
                continue
        else:
            return False
        if not stacks.keys() <= problem.inputs.keys():
            return False
        shortfalls = np.array([gaps for gaps in full - sizes_to_compare(sizes) if gaps.any()])
        fixed = (form(value, False) for path, value in first.items() if path not in stacks | ends)
        key = problem.program, *fixed, *lengths.items(), shortfalls.tobytes()

        def shorten(gaps: Sequence[int]) -> Any:
            return self._template.shortened(problem, {path: gaps[k] for path, k in lengths.items()})

        program = self._template.remembered(key, lambda: PaddedProgram.of(problem, shorten, shortfalls))
        if program is None or any(
            k is not None for s in program.of_kind("data", "factor") for k in program.axes(s.name)[1:]
        ):
            return False
        if not program.holds_at(problem, shorten, padding):
            return False
        # Fitted values for each row cannot be stacked. They are left out unless they were asked for.
        targets = tuple(name for name in problem.targets if all(k is None for k in program.axes(name)))
        if targets != problem.targets and (problem.simulator.targets or not targets):
            return False
        problem = problem if targets == problem.targets else replace(problem, targets=targets)
        self.groups.append(Group(problem, rows, stacks, program, padding).checked(self.invalid))
        return True

    def _exact(self, rows: np.ndarray) -> None:
        """Make a group for each shape."""
        pending = _alike(
            np.sort(rows).tolist(), lambda i: tuple(column[i] for column in self._ragged.values())
        )
        pending.reverse()
        while pending:
            members = pending.pop()
            values = self._values(members[0])
            try:
                problem = self._template.read(values)
            except ModelChangedError:
                raise
            except (DataError, ModelError) as error:
                count = len(members) if self._template.fails_for_any(values) else 1
                self.invalid |= dict.fromkeys(members[:count], str(error))
                pending += [members[count:]] if members[count:] else []
                continue
            # An argument that cannot be traced is part of the program, so it has to be equal across a group.
            if fixed := [self._columns[path] for path in values if path not in problem.inputs]:
                members, *others = _alike(members, functools.partial(_forms, fixed))
                pending += others[::-1]
            rows = np.array(members)
            stacks = {path: self._stack(path, rows) for path in values if path in problem.inputs}
            self.groups.append(Group(problem, rows, stacks).checked(self.invalid))


def _with_common_targets(groups: list[Group]) -> list[Group]:
    """Without the default derived targets that only some sizes have, or whose shapes follow the size."""
    if len(groups) < 2 or groups[0].problem.simulator.targets:
        return groups
    common = set.intersection(*({(n, g.problem.sites[n].shape) for n in g.problem.targets} for g in groups))

    def trimmed(group: Group) -> Group:
        problem = group.problem
        sites = [problem.sites[name] for name in problem.targets]
        targets = tuple(s.name for s in sites if s.kind == "latent" or (s.name, s.shape) in common)
        return (
            replace(group, problem=replace(problem, targets=targets))
            if () != targets != problem.targets
            else group
        )

    return [trimmed(group) for group in groups]
