"""The values that a function can reach: in its closure, its globals, its object, and containers in those."""

import copy
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"jax", "numpy", "numpyro", "pandas", "scipy", "ts_ppl"}
_DEPTH, _MOST_ITEMS = 12, 10_000


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _function_parts(function: FunctionType) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    enclosed = {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}
    names = () if is_library(function.__globals__.get("__name__")) else _global_names(function.__code__)
    read = {name: function.__globals__[name] for name in names if name in function.__globals__}
    defaults = {"<defaults>": function.__defaults__, "<keywords>": function.__kwdefaults__}

    def rebuild(new: dict[str, Any]) -> Any:
        closure = tuple(CellType(new[name]) if name in enclosed else cell for name, cell in cells.items())
        variables = function.__globals__ | {name: new[name] for name in read.keys() - enclosed.keys()}
        twin = FunctionType(function.__code__, variables, function.__name__, new["<defaults>"], closure)
        twin.__kwdefaults__ = new["<keywords>"]
        return twin

    return read | enclosed | defaults, rebuild


def _namespace_parts(space: type | ModuleType) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """The arrays and tables in a class or a module of the user's."""
    if is_library(space.__module__ if isinstance(space, type) else space.__name__):
        return {}, dict

    def rebuild(new: dict[str, Any]) -> Any:
        if isinstance(space, type):
            return type(space.__name__, (space,), new)
        vars(twin := ModuleType(space.__name__)).update(vars(space) | new)
        return twin

    return {name: part for name, part in vars(space).items() if hasattr(type(part), "__array__")}, rebuild


def _parts(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]]:
    """What ``value`` holds, and the function that makes a copy of it from other such contents."""
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return dict(value), lambda new: operator.ior(copy.copy(value), new)
    if isinstance(value, type | ModuleType):
        return _namespace_parts(value)
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        return dict(enumerate(value)), lambda new: getattr(value, "_make", type(value))(new.values())
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, MethodType):
        return {"<code>": value.__func__, "self": value.__self__}, lambda new: MethodType(*new.values())
    if isinstance(value, functools.partial):
        parts = {"<code>": value.func, "<defaults>": value.args, "<keywords>": value.keywords}
        return parts, lambda new: functools.partial(new["<code>"], *new["<defaults>"], **new["<keywords>"])
    holds_values = callable(value) or isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    if is_library(type(value).__module__) and not holds_values:
        return {}, dict
    shared = {name: part for name, part in vars(type(value)).items() if hasattr(part, "__array__")}
    slots = [name for name, part in vars(type(value)).items() if isinstance(part, MemberDescriptorType)]
    attributes = shared | {
        name: getattr(value, name) for name in slots if name != "__dict__" and hasattr(value, name)
    }
    attributes |= getattr(value, "__dict__", {})

    def rebuild(new: dict[str, Any]) -> Any:
        twin = copy.copy(value)
        for name in (name for name in new if new[name] is not attributes[name]):
            object.__setattr__(twin, name, new[name])
        return twin

    return attributes, rebuild


def replace_enclosed(root: Any, change: Callable[[Any, Any], Any]) -> Any:
    """``root`` with ``change(name, value)`` in place of each value that it reaches, from the outside in.

    ``change`` returns its input to go deeper. Whatever holds a new value is copied, so nothing is modified.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def visit(name: Any, value: Any, depth: int) -> Any:
        if id(value) not in done:
            done[id(value)] = value, value  # ends a circle of references, and keeps the id in use
            new = change(name, value)
            if new is value and depth < _DEPTH and not isinstance(value, int | float | str | None):
                parts, rebuild = _parts(value)
                changed = {key: visit(key, part, depth + 1) for key, part in parts.items()}
                new = value if all(map(operator.is_, changed.values(), parts.values())) else rebuild(changed)
            done[id(value)] = value, new
        return done[id(value)][1]

    return visit("", root, 0)


def find_enclosed(root: Any, wanted: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
    """The values that ``root`` reaches and that are ``wanted``, each with the name that it goes by."""
    pairs = []

    def note(name: Any, value: Any) -> Any:
        if wanted(value):
            pairs.append((name, value))
        return value

    replace_enclosed(root, note)
    return pairs
