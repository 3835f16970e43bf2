"""Sorts the data sets of a batch into as few programs as give exact answers."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from ts_ppl.errors import DataError, ModelError
from ts_ppl.limits import require_memory
from ts_ppl.model.adapting import traceable, with_traced_number
from ts_ppl.model.columns import SPLIT, Columns, columns_of
from ts_ppl.model.group import Group
from ts_ppl.model.padding import PaddedProgram, buckets, padded, probes, rounded_up
from ts_ppl.model.problem import Problem, observe

_MOST_REMEMBERED = 64
# What earlier batches of a problem have found out about its model.
_known: WeakKeyDictionary[Problem, dict[Any, Any]] = WeakKeyDictionary()


def _alike(rows: Iterable[int], key: Callable[[int], Any]) -> list[list[int]]:
    found: dict[Any, list[int]] = {}
    for i in rows:
        found.setdefault(key(i), []).append(i)
    return list(found.values())


def _form(value: Any, traced: bool) -> Any:
    """Equal for two values if one program can take both."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.shape, value.dtype, None if traced else value.tobytes()
    return (type(value), value) if isinstance(value, int | str | None) else object()


def _length(value: Any) -> int:
    """The number of rows that an array has, or that a whole number may stand for; otherwise -1."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim and value.dtype != object else -1
    return value if type(value) is int else -1


def _agree(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where two columns of lengths differ by their usual amount."""
    gaps, counts = np.unique(a - b, return_counts=True)
    return a - b == gaps[counts.argmax()]


class Sorter:
    """Gives ``groups``, and in ``invalid`` why each of the other data sets cannot be used."""

    def __init__(self, problem: Problem, arguments: Mapping[str, Sequence[Any]], count: int):
        require_memory(200 * count, f"Sorting {count:,} data sets", SPLIT)
        self.groups: list[Group] = []
        self.invalid: dict[int, str] = {}
        self._memory = _known.setdefault(problem, {})
        self._adopt(problem, arguments)
        lists = {path: own for path, own in self._columns.items() if isinstance(own, list)}

        def kind(path: str, value: Any) -> Any:
            # Axes of no or one entry broadcast differently, so they are never padded.
            if path in self._ragged and _length(value) > 1:
                return (value.shape[1:], value.dtype) if isinstance(value, np.ndarray) else int
            return _form(value, self._may_trace(path))

        kinds = [[kind(path, value) for value in own] for path, own in lists.items()]
        for rows in (
            _alike(range(count), list(zip(*kinds, strict=True)).__getitem__) if lists else [range(count)]
        ):
            self._exact(self._pad(np.asarray(rows)))
        self.groups = _with_common_targets([group for group in self.groups if len(group.rows)])

    def _recalled(self, key: Any, find: Callable[[], Any]) -> Any:
        if key not in self._memory:
            if len(self._memory) >= _MOST_REMEMBERED:
                del self._memory[next(iter(self._memory))]
            self._memory[key] = find()
        return self._memory[key]

    def _adopt(self, problem: Problem, arguments: Mapping[str, Sequence[Any]]) -> None:
        """Choose the form of the model that traces the most, and find the lengths that vary."""

        def improve(change: Callable[[Problem, Any], Problem], subject: Any) -> None:
            old, self._history = self._problem, (*self._history, subject)
            # None stands for no change, since a problem that remembered itself could never be freed.
            self._problem = (
                self._recalled(self._history, lambda: None if (new := change(old, subject)) is old else new)
                or old
            )

        self._problem, self._history = problem, ()  # type: Problem, tuple[Any, ...]
        improve(traceable, frozenset(arguments))
        self._columns: Columns = columns_of(self._problem, arguments)
        self._unbound = self._problem.program.arguments.find(type(None))
        lists = {path: own for path, own in self._columns.items() if isinstance(own, list)}
        lengths = {path: np.fromiter(map(_length, own), int) for path, own in lists.items()}
        self._ragged = {path: own for path, own in lengths.items() if self._may_trace(path) and np.ptp(own)}
        arrays = list(self._ragged.values())
        for path in self._problem.program.arguments.find(int, np.integer).keys() & lists.keys():
            if any(_agree(lengths[path], own).mean() > 0.5 for own in arrays) and np.ptp(lengths[path]):
                self._ragged[path] = lengths[path]
            elif np.ptp(lengths[path]):
                improve(with_traced_number, path)
        if len(self._history) > 1:
            self._columns = columns_of(self._problem, arguments)

    def _may_trace(self, path: str) -> bool:
        return path in self._problem.inputs or path in self._unbound

    def _read(self, values: dict[str, Any]) -> Problem:
        """The problem with these values. The model is read again only for shapes that are new to it."""
        problem = self._problem
        arguments = problem.program.arguments.with_values(values)
        forms = {path: _form(value, path in problem.inputs) for path, value in values.items()}
        if any(
            type(form) is object or (path not in problem.inputs and isinstance(values[path], np.ndarray))
            for path, form in forms.items()
        ):
            return Problem.read(problem.simulator, arguments, check=False)
        if any(
            path not in problem.inputs or form != _form(problem.inputs[path], True)
            for path, form in forms.items()
        ):
            key = self._history, *forms.items()
            problem = self._recalled(key, lambda: Problem.read(problem.simulator, arguments, check=False))
        own = {
            path: np.array(value)
            for path, value in values.items()
            if isinstance(value, np.ndarray | np.generic)
        }
        if not own.keys() <= problem.inputs.keys():
            return Problem.read(problem.simulator, arguments, check=False)
        hash(problem.program)  # so that the copy inherits its identity, which takes a trace to work out
        program, inputs = copy.copy(problem.program), problem.inputs | own
        object.__setattr__(program, "arguments", program.arguments.with_values(own))
        try:
            return replace(problem, program=program, inputs=inputs, observations=observe(program, inputs))
        except Exception:  # the model rejects these values, and a full reading says why
            return Problem.read(problem.simulator, arguments, check=False)

    def _values(self, i: int) -> dict[str, Any]:
        return {path: own[i] if isinstance(own, list) else own[i, ...] for path, own in self._columns.items()}

    def _stack(self, path: str, rows: np.ndarray) -> np.ndarray:
        own = self._columns[path]
        if isinstance(own, list):
            return np.stack([own[i] for i in rows])
        return own if len(rows) == len(own) else own[rows]

    def _pad(self, rows: np.ndarray) -> np.ndarray:
        """Make padded groups of what can be padded, and give the other rows."""
        lengths: dict[str, int] = {}
        leaders: list[np.ndarray] = []
        usual = np.ones(len(rows), bool)
        for path, own in ((path, own[rows]) for path, own in self._ragged.items() if np.ptp(own[rows])):
            matches = [_agree(own, leader) for leader in leaders]
            lengths[path] = next((k for k, match in enumerate(matches) if match.mean() > 0.5), len(leaders))
            if lengths[path] == len(leaders):
                leaders.append(own)
            else:
                usual &= matches[lengths[path]]
        if not leaders or not usual.any():
            return rows
        left, sizes, rows = (
            [rows[:0] if usual.all() else self._pad(rows[~usual])],
            np.stack(leaders, 1)[usual],
            rows[usual],
        )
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
            path for path, value in first.items() if isinstance(value, np.ndarray) and self._may_trace(path)
        ]
        size = sum(len(rows) * ends[path] * first[path][0].nbytes for path in arrays if path in ends)
        require_memory(3 * size, f"Padding {len(rows):,} data sets", SPLIT)
        stacks = {
            path: padded([self._columns[path][i] for i in rows], ends[path])
            if path in ends
            else self._stack(path, rows)
            for path in arrays
        }
        for i in dict.fromkeys([0, len(rows) // 2, len(rows) - 1]):  # the model may reject a bad member
            try:
                problem = self._read(first | ends | {path: stack[i, ...] for path, stack in stacks.items()})
                break
            except (DataError, ModelError):
                continue
        else:
            return False
        if not stacks.keys() <= problem.inputs.keys():
            return False
        shortfalls = np.array([gaps for gaps in full - probes(sizes) if gaps.any()])
        key = problem.program, *lengths.items(), shortfalls.tobytes()
        program = self._recalled(key, lambda: PaddedProgram.of(problem.program, lengths, shortfalls))
        if program is None or any(
            k is not None for s in program.of_kind("data") for k in program.axes(s.name)[1:]
        ):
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
        pending = _alike(np.sort(rows).tolist(), lambda i: tuple(own[i] for own in self._ragged.values()))[
            ::-1
        ]
        while pending:
            members = pending.pop()
            values = self._values(members[0])
            try:
                problem = self._read(values)
            except (DataError, ModelError) as error:
                count = len(members) if self._fails_for_any(values) else 1
                self.invalid |= dict.fromkeys(members[:count], str(error))
                pending += [members[count:]] if members[count:] else []
                continue
            # An argument that cannot be traced is part of the program, so it has to be equal across a group.
            if fixed := [self._columns[path] for path in values if path not in problem.inputs]:
                members, *others = _alike(
                    members, lambda i, fixed=fixed: tuple(_form(own[i], False) for own in fixed)
                )  # type: ignore[misc]
                pending += others[::-1]
            own = np.array(members)
            stacks = {path: self._stack(path, own) for path in values if path in problem.inputs}
            self.groups.append(Group(problem, own, stacks).checked(self.invalid))

    def _fails_for_any(self, values: dict[str, Any]) -> bool:
        """Does the model fail on all arrays of these shapes, whatever they hold?"""
        program = self._problem.program
        arrays = {path: value for path, value in values.items() if isinstance(value, np.ndarray)}
        if not arrays.keys() <= program.input_types.keys() or any(a.dtype == object for a in arrays.values()):
            return False
        try:
            with jax.enable_x64(True):
                jax.eval_shape(lambda own: program.trace(values | own, {}) and None, arrays)
        except Exception:
            return True
        return False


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
