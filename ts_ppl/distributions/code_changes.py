"""What a call of a function changes outside itself: counters, logs and scratch space."""

import contextlib
import functools
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ts_ppl.distributions.code_reading import GROWERS, SHAPE, Key, Path, uses

MISSING = object()
CONTAINERS = (list, dict, set, deque, np.ndarray)
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    known = package == "ts_ppl" or package in sys.stdlib_module_names
    return package != "__main__" and (known or file.startswith(_LIBRARIES))


def own_imports(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that ``function`` imports in its body. They are imported now, and libraries not."""
    for name in uses(function.__code__).imports:
        with contextlib.suppress(ImportError, ValueError):
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            package = name.partition(".")[0]
            if package not in sys.modules:
                spec = importlib.util.find_spec(package)
                if spec is None or (spec.origin or "").startswith(_LIBRARIES):
                    continue
            if not is_library(package) and not is_library((module := importlib.import_module(name)).__name__):
                yield module


def variable(function: FunctionType, name: str) -> tuple[Any, Any]:
    """What holds an enclosed or global variable, and its value."""
    if name not in (names := function.__code__.co_freevars):
        return function.__globals__, function.__globals__.get(name, MISSING)
    cell = (function.__closure__ or ())[names.index(name)]
    try:
        return cell, cell.cell_contents
    except ValueError:
        return cell, MISSING


class Changes:
    """Collects the writes of the code that a call reaches. One that it misses makes a digest stricter.

    Attributes:
        assigned: By the id of their owner, the variables, attributes and keys that are assigned.
        grown: The ids of containers that are written to at keys unknown, as by ``append``.
        read: The attributes and keys that are read for more than their length.
    """

    def __init__(self) -> None:
        self.assigned: defaultdict[int, set[Any]] = defaultdict(set)
        self.grown: set[int] = set()
        self.read: set[Any] = set()
        self._kept: dict[Any, Any] = {}  # so that no id is used again

    def ignores(self, owner: Any, name: Any, value: Any = MISSING) -> bool:
        """Is this attribute or key of ``owner`` assigned, or a log that nothing reads?"""
        owner = vars(owner) if isinstance(owner, ModuleType) else owner
        return name in self.assigned.get(id(owner), ()) or (id(value) in self.grown and name not in self.read)

    def call(self, callee: Any, arguments: Mapping[int | str, Any]) -> None:
        def after(*first: Any) -> dict[int | str, Any]:
            rest = {k + len(first) if isinstance(k, int) else k: v for k, v in arguments.items()}
            return {**dict(enumerate(first)), **rest}

        if isinstance(callee, functools.partial):
            self.call(callee.func, {**callee.keywords, **after(*callee.args)})  # type: ignore[dict-item]
        elif inspect.ismethod(callee):
            self.call(callee.__func__, after(callee.__self__))
        elif isinstance(callee, FunctionType) and not is_library(callee.__globals__.get("__name__")):
            names = dict[int | str, str](
                enumerate(callee.__code__.co_varnames[: callee.__code__.co_argcount])
            )
            bound = {f".{names.get(k, k)}": v for k, v in arguments.items() if v is not MISSING}
            if (key := (id(callee), *((k, id(v)) for k, v in bound.items()))) not in self._kept:
                self._kept[key] = callee, bound
                self._run(callee, bound)
        elif callable(callee) and not is_library(type(callee).__module__):
            self.call(type(callee).__call__, after(callee))
        elif callable(callee) and (inner := getattr(callee, "__wrapped__", getattr(callee, "pyfunc", None))):
            self.call(inner, arguments)

    def _step(self, owner: Any, name: Any) -> Any:
        """An attribute or an item, if it is stored and not computed."""
        if isinstance(name, Key):
            with contextlib.suppress(LookupError, TypeError):
                if isinstance(owner, dict | list | tuple):
                    return owner.get(name.value, MISSING) if isinstance(owner, dict) else owner[name.value]
            return MISSING
        stored = inspect.getattr_static(owner, name, MISSING)
        if isinstance(stored, property | functools.cached_property):
            self.call(stored.fget if isinstance(stored, property) else stored.func, {0: owner})
            return MISSING
        return MISSING if stored is MISSING else getattr(owner, name, MISSING)

    def _assign(self, owner: Any, name: Any) -> None:
        owner = vars(owner) if isinstance(owner, ModuleType) else owner
        self._kept[id(owner)] = owner
        self.assigned[id(owner)].add(name)

    def _run(self, function: FunctionType, bound: dict[str, Any]) -> None:
        def at(path: Path) -> Any:
            root = bound.get(path[0], variable(function, path[0])[1]) if path else MISSING
            return functools.reduce(self._step, path[1:], root)

        found = uses(function.__code__)
        for path in found.assigned:
            self._assign(at(path[:-1]) if path[1:] else variable(function, path[0])[0], path[-1])
        grown = set(found.grown)
        for path in found.read:
            if path[-1] in GROWERS and isinstance(at(path[:-1]), CONTAINERS):
                grown.add(path[:-1])
            elif path[-1] != SHAPE:
                self.read.update(path[1:])
                self.call(at(path), {})  # it may be handed to a library, which calls it
        for path in grown:
            if isinstance(value := at(path), CONTAINERS):
                self._kept[id(value)] = value
                self.grown.add(id(value))
        for callee, paths in found.calls:
            owner, arguments = at(callee[:-1]), {label: at(path) for label, path in paths.items()}
            if callee[-1] == "update" and isinstance(owner, dict):
                for keyword in (label for label in arguments if isinstance(label, str)):
                    self._assign(owner, Key(keyword))
            if isinstance(buffer := owner if callee[-1] == "fill" else arguments.get("out"), np.ndarray):
                self._assign(buffer, Key(...))
            self.call(at(callee), arguments)
        for module in own_imports(function):
            for name in found.names:
                self.call(vars(module).get(name), {})
