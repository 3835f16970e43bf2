"""The problem from which a batch's own problems are made, and what earlier batches found out about it."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from ts_ppl.model.problem import Problem, observe

_MOST_REMEMBERED = 64
_known: WeakKeyDictionary[Problem, dict[Any, Any]] = WeakKeyDictionary()


def form(value: Any, traced: bool) -> Any:
    """Equal for two values if one program can take both."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.shape, value.dtype, None if traced else value.tobytes()
    return (type(value), value) if isinstance(value, int | str | None) else object()


class Template:
    """``problem`` starts as the bound problem, and may give way to forms of it that trace more."""

    def __init__(self, problem: Problem):
        self.problem = problem
        self._memory = _known.setdefault(problem, {})
        self._history: tuple[Any, ...] = ()
        self._unbound = problem.program.arguments.find(type(None))

    def recalled(self, key: Any, find: Callable[[], Any]) -> Any:
        key = self._history, key
        if key not in self._memory:
            if len(self._memory) >= _MOST_REMEMBERED:
                del self._memory[next(iter(self._memory))]
            self._memory[key] = find()
        return self._memory[key]

    def improve(self, change: Callable[[Problem, Any], Problem], subject: Any) -> None:
        old, self._history = self.problem, (*self._history, subject)
        # None stands for no change, since a problem that remembered itself could never be freed.
        self.problem = (
            self.recalled(change, lambda: None if (new := change(old, subject)) is old else new) or old
        )

    def may_trace(self, path: str) -> bool:
        return path in self.problem.inputs or path in self._unbound

    def read(self, values: dict[str, Any]) -> Problem:
        """The problem with these values, unchecked. The model is read again only for shapes that are new."""
        problem = self.problem

        def afresh() -> Problem:
            return Problem.read(
                self.problem.simulator, self.problem.program.arguments.with_values(values), check=False
            )

        own = {path: np.array(v) for path, v in values.items() if isinstance(v, np.ndarray | np.generic)}
        forms = {path: form(value, True) for path, value in values.items()}
        if object in map(type, forms.values()) or not own.keys() <= problem.inputs.keys():
            return afresh()
        if forms != {path: form(array, True) for path, array in problem.inputs.items() if path in forms}:
            problem = self.recalled(tuple(forms.items()), afresh)
        if own.keys() <= problem.inputs.keys():
            hash(problem.program)  # so that the copy inherits its identity, which takes a trace to work out
            program, inputs = copy.copy(problem.program), problem.inputs | own
            object.__setattr__(program, "arguments", program.arguments.with_values(own))
            with contextlib.suppress(Exception):  # if the model rejects these values, a full reading says why
                return replace(problem, program=program, inputs=inputs, observations=observe(program, inputs))
        return afresh()

    def fails_for_any(self, values: dict[str, Any]) -> bool:
        """Does the model fail on all arrays of these shapes, whatever they hold?"""
        program = self.problem.program
        arrays = {path: value for path, value in values.items() if isinstance(value, np.ndarray)}
        if not arrays.keys() <= program.input_types.keys() or any(a.dtype == object for a in arrays.values()):
            return False
        try:
            with jax.enable_x64(True):
                jax.eval_shape(lambda own: program.trace(values | own, {}) and None, arrays)
        except Exception:
            return True
        return False
