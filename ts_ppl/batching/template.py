"""The problem from which a batch's problems are made, in the form that lets JAX trace the most of it."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.batching.stand_ins import SELECTIONS, Kinds, Recipe, call_with_stand_ins, follow, with_stand_ins
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.problem import Declaration, Problem, observe
from ts_ppl.model.recording import Recording
from ts_ppl.model.tracer import record

_MOST_REMEMBERED = 64
_known: WeakKeyDictionary[Problem, dict[Any, Any]] = WeakKeyDictionary()


def form(value: Any, traced: bool) -> Any:
    """Equal for two values if one program can take both."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.shape, value.dtype, None if traced else value.tobytes()
    return (type(value), value) if isinstance(value, int | str | None) else object()


class Template:
    """``problem`` starts as the bound problem, and may give way to forms of it that trace more.

    What earlier batches of the same problem have read is remembered. Any new reading of the model raises
    ``ModelChangedError`` if it has changed since it was bound.
    """

    def __init__(self, problem: Problem):
        self.problem = self._bound = problem
        self._memory = _known.setdefault(problem, {})
        self._history: tuple[Any, ...] = ()
        self._unbound = problem.arguments.find(type(None))
        self._unchanged = False

    def _require_unchanged(self) -> None:
        if not self._unchanged:
            self._bound.require_unchanged()
            self._unchanged = True

    def remembered(self, key: Any, compute: Callable[[], Any]) -> Any:
        key = self._history, key
        if key not in self._memory:
            if len(self._memory) >= _MOST_REMEMBERED:
                del self._memory[next(iter(self._memory))]
            self._memory[key] = compute()
        return self._memory[key]

    def improve(self, change: Callable[[Problem, Any], Problem], subject: Any) -> None:
        def changed() -> Problem | None:
            # None stands for no change, since a problem that remembered itself could never be freed.
            if (new := change(self.problem, subject)) is self.problem:
                return None
            self._require_unchanged()
            return new

        self._history = (*self._history, subject)
        self.problem = self.remembered(change, changed) or self.problem

    def may_trace(self, path: str) -> bool:
        return path in self.problem.inputs or path in self._unbound

    def read(self, values: dict[str, Any]) -> Problem:
        """The problem with these values, unchecked. The model is read again only for shapes that are new."""
        problem = self.problem

        def afresh() -> Problem:
            self._require_unchanged()
            return Problem.read(self.problem.simulator, self.problem.arguments.with_values(values))

        arrays = {path: np.array(v) for path, v in values.items() if isinstance(v, np.ndarray | np.generic)}
        forms = {path: form(value, True) for path, value in values.items()}
        if object in map(type, forms.values()) or not arrays.keys() <= problem.traced:
            return afresh()
        if forms != {path: form(array, True) for path, array in problem.inputs.items() if path in forms}:
            problem = self.remembered(tuple(forms.items()), afresh)
        if arrays.keys() <= problem.traced:
            arguments, inputs = problem.arguments.with_values(arrays), problem.inputs | arrays
            with contextlib.suppress(Exception):  # if the model rejects these values, a full reading says why
                seen = observe(problem.program, inputs)
                return replace(problem, arguments=arguments, inputs=inputs, observations=seen)
        return afresh()

    def shortened(self, problem: Problem, gaps: Mapping[str, int]) -> tuple[Recording, dict[str, np.ndarray]]:
        """A run of ``problem`` with fewer rows in the arrays at these paths, and these sizes smaller."""

        def shorter(path: str, value: Any) -> Any:
            if path not in gaps:
                return value
            return value[: len(value) - gaps[path]] if path in problem.traced else value - gaps[path]

        self._require_unchanged()
        return problem.record(problem.arguments.map(shorter))

    def fails_for_any(self, values: dict[str, Any]) -> bool:
        """Does the model fail on all arrays of these shapes, whatever they hold?"""
        arrays = {path: value for path, value in values.items() if isinstance(value, np.ndarray)}
        if not arrays.keys() <= self.problem.traced or any(a.dtype == object for a in arrays.values()):
            return False
        try:
            record(self.problem.simulator.model, self.problem.arguments.with_values(values), arrays)
        except Exception:
            return True
        return False


def _under(path: str, roots: Iterable[str]) -> bool:
    return any(path == root or path.startswith(f"{root}[") for root in roots)


def _if_traced(problem: Problem, simulator: Declaration, arguments: Arguments, paths: set[str]) -> Problem:
    """The problem read anew, if that traces all the arrays under ``paths`` and changes nothing else."""
    with contextlib.suppress(DataError, ModelError):
        new = Problem.read(simulator, arguments)
        arrays = [path for path in arguments.find(np.ndarray) if _under(path, paths)]
        if (
            new.traced >= {*arrays, *problem.traced}
            and {n: (s.kind, s.shape) for n, s in new.sites.items()}
            == {n: (s.kind, s.shape) for n, s in problem.sites.items()}
            and new.observed.keys() == problem.observed.keys()
            and all(np.allclose(new.observed[n], v, 1e-12, 0, True) for n, v in problem.observed.items())
        ):
            return new
    return problem


def _stood_in(problem: Problem, arguments: Arguments, kinds: Kinds) -> Problem:
    """The problem with these stand-ins, if the model takes them."""
    simulator, arrays = problem.simulator, arguments.find(np.ndarray)
    selections: dict[Recipe, np.ndarray] = {}

    def select(recipe: Recipe) -> np.ndarray:
        return selections.setdefault(recipe, follow(recipe, arrays))

    def rehearse(*args: Any, **kwargs: Any) -> None:
        call_with_stand_ins(simulator.model, Arguments.bind(simulator.model, args, kwargs), kinds, select)

    # Traced, so that a value computed from the data in another way cannot pass for a recipe's fixed number.
    try:
        record(rehearse, arguments, [p for p in arrays if p in problem.traced or _under(p, dict(kinds))])
    except Exception:
        return problem
    model = with_stand_ins(simulator.model, kinds, tuple(selections))
    arguments = replace(arguments, named=arguments.named | {SELECTIONS: dict(enumerate(selections.values()))})
    return _if_traced(problem, simulator.with_model(model), arguments, {*dict(kinds), SELECTIONS})


def traceable(problem: Problem, names: frozenset[str]) -> Problem:
    """The problem with stand-ins for the tables and untraced arrays in these arguments, if it takes them."""
    kinds: dict[str, str] = {}
    dropped = set()

    def visit(path: str, value: Any) -> Any:
        if not _under(path, names):
            return value
        if isinstance(value, pd.DataFrame):
            kinds[path] = "table"
            return {key: as_numbers(column) for key, column in value.items()}
        if isinstance(value, pd.Series) and as_numbers(value) is None:
            dropped.add(path)  # a column of text, which the model may never read
            return None
        if (
            isinstance(value, pd.Series | np.ndarray)
            and value.ndim
            and (array := as_numbers(value)) is not None
        ):
            kinds[path] = "series" if isinstance(value, pd.Series) else "array"
            return array
        return value

    arguments = problem.arguments.map(visit)
    needed = tuple(pair for pair in kinds.items() if pair[0] not in problem.inputs)
    if not needed:
        return _if_traced(problem, problem.simulator, arguments, set()) if dropped else problem
    adapted = _stood_in(problem, arguments, needed)
    # Flags can select only from other stand-ins.
    if adapted is problem and len(kinds) > len(needed):
        return _stood_in(problem, arguments, tuple(kinds.items()))
    return adapted


def with_traced_number(problem: Problem, path: str) -> Problem:
    """The problem with the whole number at ``path`` as an array, unless the model needs it as a number."""
    arguments = problem.arguments.map(lambda at, value: np.array(value) if at == path else value)
    return _if_traced(problem, problem.simulator, arguments, {path})
