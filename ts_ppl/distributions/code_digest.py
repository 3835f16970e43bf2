"""A digest of a function with all that it reads, which is the same in every process.

Caches hold these digests, so the description below belongs to their format.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import random
from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl.distributions.code_changes import CONTAINERS, MISSING, Changes, is_library, own_imports, variable
from ts_ppl.distributions.code_reading import GROWERS, SHAPE, Key, Path, text, uses

# Locks, files, queues, loggers and the state of a generator are no part of a simulator's law.
_PLUMBING = {
    "thread",
    "threading",
    "io",
    "tempfile",
    "queue",
    "logging",
    "multiprocessing",
    "concurrent",
    "os",
}
_RUNNING = (random.Random, np.random.Generator, np.random.RandomState, itertools.count)


def code_digest(value: Any, arguments: tuple[Any, ...] = (), rows: int | None = None) -> str:
    """Of a function, a callable object or a class, and the ``arguments`` that it is called with.

    It covers the code, default arguments, and the enclosed and global values that the code reads, through
    the user's other functions and objects. Installed packages count by name. What a call plainly overwrites,
    such as a count of calls, is left out. In doubt a value counts.

    A function that returns ``rows`` rows has that number from somewhere. If just one whole number equals it,
    that is the one, and it is left out too.
    """
    changes = Changes()
    # Each call gets its own copy of a container, so what it writes there does not last.
    changes.call(value, {i: own for i, own in enumerate(arguments) if not isinstance(own, CONTAINERS)})
    for argument in arguments:
        changes.call(argument, {})
    names: set[str] = set()
    while True:
        describer, known = _Describer(changes, names, rows), len(names)
        description = describer((value, arguments))
        if describer.row_counts > 1:
            rows = None
        elif not describer.met_module or len(names) == known:
            return hashlib.sha256(ascii(description).encode()).hexdigest()[:16]


class _Describer:
    """Turns a value into nested lists of text. Of a module it takes the ``names`` that any code mentions."""

    def __init__(self, changes: Changes, names: set[str], rows: int | None):
        self.rows, self.row_counts = rows, 0
        self.changes, self.names, self.met_module = changes, names, False
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is int and value == self.rows:
            self.row_counts += 1
            return "rows"
        if value is None or isinstance(value, numbers.Number | str | bytes | range | slice | Enum):
            return repr(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, tuple):
            return [self(item) for item in value]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._compound(self._unwritten(value))

    def _unwritten(self, value: Any) -> Any:
        """An array or a list with zeros in the entries that a call assigns."""
        keys = [key.value for key in self.changes.assigned.get(id(value), ()) if isinstance(key, Key)]
        if not keys or not isinstance(value, np.ndarray | list):
            return value
        rest = value.copy()
        for key in keys:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                rest[key] = 0
        return [] if isinstance(value, list) and ... in keys else rest

    def _members(self, owner: Any, members: Iterable[tuple[Any, Any]]) -> Any:
        return [
            (self(name), self(own)) for name, own in members if not self.changes.ignores(owner, name, own)
        ]

    def _compound(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | jax.Array):
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                value = jax.random.key_data(value)
            array = np.asarray(value, order="C")
            if array.dtype.hasobject:
                return self(array.tolist())
            return array.dtype.str, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
        if isinstance(value, pd.Series | pd.Index):
            return self((value.to_numpy(), getattr(value, "index", None)))
        if isinstance(value, dict | pd.DataFrame) or (isinstance(value, Mapping) and value is not os.environ):
            return self._members(value, ((Key(key), value[key]) for key in sorted(value, key=ascii)))
        if isinstance(value, list | deque | set | frozenset):
            return self(tuple(sorted(value, key=ascii) if isinstance(value, set | frozenset) else value))
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords))
        if isinstance(value, ModuleType):
            if is_library(value.__name__):
                return value.__name__
            self.met_module = True
            names = sorted(name for name in self.names & vars(value).keys() if not name.startswith("__"))
            return self._members(value, ((name, vars(value)[name]) for name in names))
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            return self(getattr(value, "__func__", value.__name__)), self(owner)
        if isinstance(value, FunctionType) and (
            "<" in value.__qualname__  # a closure or a lambda, which no name identifies
            or not is_library(value.__globals__.get("__name__"))
        ):
            return self._function(value)
        if isinstance(value, type):
            constants = [own for base in _own_bases(value) for own in self._members(base, _constants(base))]
            return [*map(self, _methods(value)), *constants] or value.__name__
        if callable(value) and hasattr(value, "__name__") and is_library(type(value).__module__):
            # A library's function, perhaps wrapped around the user's.
            inner = getattr(value, "__wrapped__", None) or getattr(value, "pyfunc", None)
            package = str(value.__module__).partition(".")[0] if isinstance(value, FunctionType) else ""
            return (
                package,
                value.__name__,
                self(inner) if inner and not is_library(inner.__module__) else None,
            )
        return self._object(value)

    def _function(self, function: FunctionType) -> Any:
        found, reads = uses(function.__code__), []
        self.names |= found.names
        for root, *names in sorted(found.read, key=ascii):
            holder, value = variable(function, root)
            if value is not MISSING and not self.changes.ignores(holder, root):
                reads.append((root, self._read(value, tuple(names))))
        outside = function.__defaults__, function.__kwdefaults__, *own_imports(function)
        return text(function.__code__), self(outside), reads

    def _read(self, value: Any, names: Path) -> Any:
        """Only the attribute that is read counts, so that ``len(y)`` does not bring in the data."""
        for name in names:
            grown = id(value) in self.changes.grown
            if self.changes.ignores(value, name) or (grown and (name in GROWERS or name == SHAPE)):
                return "changing"
            if isinstance(value, ModuleType) and is_library(value.__name__):
                return value.__name__
            if name == SHAPE and (hasattr(value, "shape") or isinstance(value, list | tuple)):
                return self(value.shape if hasattr(value, "shape") else (len(value),))
            if isinstance(name, Key) and isinstance(value, dict) and name.value in value:
                value = value[name.value]
            elif isinstance(name, Key) or name == SHAPE:
                break
            else:
                value = getattr(value, name, None)
        return self(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__.partition(".")[0].lstrip("_") in _PLUMBING or isinstance(value, _RUNNING):
            return kind.__name__
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
        state = {name: getattr(value, name, None) for name in (*getattr(value, "__dict__", ()), *slots)}
        hidden: list[Any] = []
        if is_library(kind.__module__):
            # What a library would pickle includes the state that it holds in compiled code.
            with contextlib.suppress(Exception):
                recipe = value.__reduce_ex__(4)
                hidden = [recipe] if isinstance(recipe, str) else list(recipe[1:3])
                state = hidden.pop() if isinstance(hidden[-1], dict) else state
        members = [
            (name, own)
            for name, own in sorted(state.items())
            if not isinstance(getattr(kind, name, None), functools.cached_property)
            and (name == "__wrapped__" or not name.startswith("__"))
        ]
        return self((kind, hidden)), self._members(value, members)


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library(base.__module__)]


def _constants(kind: type) -> list[tuple[str, Any]]:
    """All that a class holds, but its plain methods and its properties."""
    return [
        (name, getattr(own, "__func__", own))
        for name, own in vars(kind).items()
        if not name.startswith(("__", "_abc_"))
        and not (inspect.isdatadescriptor(own) or isinstance(own, FunctionType | functools.cached_property))
    ]


def _methods(kind: type) -> list[FunctionType]:
    """The functions that the user wrote in a class and its bases."""
    members = [member for base in _own_bases(kind) for member in vars(base).values()]
    inner = (
        getattr(m, "__func__", None) or getattr(m, "fget", None) or getattr(m, "func", m) for m in members
    )
    # Those that a dataclass generates differ between releases of Python.
    return [f for f in inner if isinstance(f, FunctionType) and not _is_generated(f)]


def _is_generated(function: FunctionType) -> bool:
    return "__create_fn__" in function.__code__.co_qualname or is_library(
        function.__globals__.get("__name__")
    )
