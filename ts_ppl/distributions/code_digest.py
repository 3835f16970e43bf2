"""A digest of a function with all that it reads, which is the same in every process.

Caches hold these digests, so the description below belongs to their format.
"""

import functools
import hashlib
import inspect
import numbers
import os
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl.distributions.code_reading import SHAPE, Path, text, uses

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_CONTAINERS = (list, dict, set, deque, np.ndarray)
_MISSING = object()


def code_digest(value: Any, rows: int | None = None) -> str:
    """Of a function, a callable object or a class, or a tuple of these and plain values.

    It covers the code, default arguments, and the enclosed and global values that the code reads, through
    the user's other functions and objects. Installed packages count by name. What the code itself changes,
    such as a count of calls, is left out; so is a whole number equal to ``rows``.
    """
    first = _Describer(set(), rows)
    description = first(value)
    if first.changing:  # a value may have been read before the code that changes it was found
        description = _Describer(first.changing, rows)(value)
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:16]


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    known = package == "ts_ppl" or package in sys.stdlib_module_names
    return package != "__main__" and (known or file.startswith(_LIBRARIES))


def _follow(value: Any, names: Path) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, _MISSING), names, value)


class _Describer:
    """Turns a value into nested lists of text. ``changing`` collects the places that code writes to."""

    def __init__(self, changing: set[Any], rows: int | None):
        self.changing, self.rows = changing, rows
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self.changing:
            return "changing"
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is int and value == self.rows:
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
        return self._compound(value)

    def _compound(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | jax.Array):
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                value = jax.random.key_data(value)
            array = np.asarray(value, order="C")
            if array.dtype.hasobject:
                return self(array.tolist())
            return array.dtype.str, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
        if isinstance(value, pd.Series | pd.Index):
            return self(value.to_numpy())
        if isinstance(value, dict | pd.DataFrame) or (isinstance(value, Mapping) and value is not os.environ):
            return [(self(key), self(value[key])) for key in sorted(value, key=ascii)]
        if isinstance(value, list | deque | set | frozenset):
            return self(tuple(sorted(value, key=ascii) if isinstance(value, set | frozenset) else value))
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords))
        if isinstance(value, ModuleType):
            return value.__name__
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            return self(getattr(value, "__func__", value.__name__)), self(owner)
        if isinstance(value, FunctionType) and (
            "<" in value.__qualname__  # a closure or a lambda, which no name identifies
            or not _is_library(value.__globals__.get("__name__"))
        ):
            return self._function(value)
        if isinstance(value, type):
            return [self(own) for own in _methods(value)] or value.__name__
        if callable(value) and hasattr(value, "__name__"):  # a library's, perhaps wrapped around the user's
            inner = getattr(value, "__wrapped__", None) or getattr(value, "pyfunc", None)
            package = str(value.__module__).partition(".")[0] if isinstance(value, FunctionType) else ""
            return (
                package,
                value.__name__,
                self(inner) if inner and not _is_library(inner.__module__) else None,
            )
        return self._object(value)

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def place(name: str) -> Any:
            return id(cells[name]) if name in cells else (id(function.__globals__), name)

        def lookup(name: str) -> Any:
            try:
                return cells[name].cell_contents if name in cells else function.__globals__[name]
            except (KeyError, ValueError):
                return _MISSING

        found = uses(code)
        self.changing |= {place(path[0]) for path in found.assigned if len(path) == 1}
        self._note_changes(function, lookup)
        reads = []
        for root, *names in sorted(found.read):
            if (value := lookup(root)) is not _MISSING and place(root) not in self.changing:
                reads.append((root, self._read(value, tuple(names))))
        return text(code), self((function.__defaults__, function.__kwdefaults__)), reads

    def _note_changes(self, function: FunctionType, lookup: Any) -> None:
        found = uses(function.__code__)
        for root, *names in found.assigned:
            if names:
                self.changing.add((id(_follow(lookup(root), tuple(names[:-1]))), names[-1]))
        for root, *names in found.filled:
            if isinstance(value := _follow(lookup(root), tuple(names)), _CONTAINERS):
                self.changing.add(id(value))

    def _read(self, value: Any, names: Path) -> Any:
        """Only the attribute that is read counts, so that ``len(y)`` does not bring in the data."""
        for name in names:
            if id(value) in self.changing or (id(value), name) in self.changing:
                return "changing"
            if isinstance(value, ModuleType) and _is_library(value.__name__):
                return value.__name__
            if name == SHAPE:
                if hasattr(value, "shape") or isinstance(value, list | tuple):
                    return self(value.shape if hasattr(value, "shape") else (len(value),))
                break
            value = getattr(value, name, None)
        return self(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names and kind is not SimpleNamespace:
            return kind.__name__  # locks, files, queues and loggers are no part of a simulator's law
        for method in _methods(kind):
            if method.__name__ not in ("__init__", "__post_init__"):
                self._note_changes(method, lambda root: _MISSING if root else value)
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
        names = [
            name
            for name in sorted({*getattr(value, "__dict__", ()), *slots})
            if (id(value), name) not in self.changing
            and not isinstance(getattr(kind, name, None), functools.cached_property)
            and not name.startswith("_" if _is_library(kind.__module__) else "__")
        ]
        constants = [
            (name, own)
            for base in kind.__mro__
            if not _is_library(base.__module__)
            for name, own in vars(base).items()
            if isinstance(own, numbers.Number | str | tuple | np.ndarray) and not name.startswith("__")
        ]
        return self((kind, constants, [(name, getattr(value, name, None)) for name in names]))


def _methods(kind: type) -> list[FunctionType]:
    """The functions that the user wrote in a class and its bases."""
    members = [m for base in kind.__mro__ if not _is_library(base.__module__) for m in vars(base).values()]
    inner = (
        getattr(m, "__func__", None) or getattr(m, "fget", None) or getattr(m, "func", m) for m in members
    )
    # Those that a dataclass generates differ between releases of Python.
    return [f for f in inner if isinstance(f, FunctionType) and not _is_generated(f)]


def _is_generated(function: FunctionType) -> bool:
    return "__create_fn__" in function.__code__.co_qualname or _is_library(
        function.__globals__.get("__name__")
    )
