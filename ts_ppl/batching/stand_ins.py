"""Lets JAX trace arguments that a model reads as pandas objects, hands to NumPy, or indexes with flags.

Otherwise their values are part of the program, and every data set of a batch has to be compiled on its own.
The stand-ins offer only what pandas, NumPy and JAX all compute alike, so any other use of them fails.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ts_ppl.model.arguments import Arguments, StandIn

# How NumPy computes an array from the arguments: a path, a number, or a function with its operands' recipes.
Recipe = Any
Kinds = tuple[tuple[str, str], ...]  # pairs of a path and "table", "series" or "array"
# A selection such as hours[failed] has no fixed shape in JAX. It is made beforehand, and passed in here.
SELECTIONS = "<selections>"


def follow(recipe: Recipe, arrays: Mapping[str, Any]) -> Any:
    if isinstance(recipe, tuple):
        return recipe[0](*(follow(part, arrays) for part in recipe[1:]))
    return arrays[recipe] if isinstance(recipe, str) else recipe


def _bare(value: Any) -> Any:
    if isinstance(value, pd.Series | pd.DataFrame):
        raise TypeError("A stand-in has no labels by which to align a pandas object.")
    return value.values if isinstance(value, _Column) else value


def _cast(values: Any, dtype: Any) -> Any:
    return values.astype(dtype)


class _Column(StandIn):
    """A Series. Its recipe is None if it is not known."""

    def __init__(self, values: Any, recipe: Recipe, select: Callable[[Recipe], Any]):
        self.values, self.shape, self.size, self.ndim = values, values.shape, values.size, values.ndim
        self._recipe, self._select = recipe, select

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __jax_array__(self) -> Any:
        return jnp.asarray(self.values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.values, dtype)

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any) -> Any:
        arrays = [_bare(operand) for operand in operands]
        if method != "__call__" or function.signature:
            return NotImplemented
        traced = any(isinstance(array, jax.Array) for array in arrays)
        return self._like(
            (getattr(jnp, function.__name__) if traced else function)(*arrays), function, *operands
        )

    def _like(self, values: Any, function: Any, *operands: Any) -> Any:
        plain = int | float | np.dtype
        parts = [
            o._recipe if isinstance(o, _Column) else o if isinstance(o, plain) else None for o in operands
        ]
        return type(self)(values, None if any(p is None for p in parts) else (function, *parts), self._select)

    def _selected(self, flags: "_Column") -> Any:
        recipe = self._like(self.values, operator.getitem, self, flags)._recipe
        if recipe is None or flags.values.dtype != bool:
            raise TypeError("Only flags that are computed from the arguments alone can select rows.")
        return self._select(recipe)

    def __getitem__(self, flags: Any) -> Any:
        return _Column(self._selected(flags), None, self._select)

    def to_numpy(self, dtype: Any = None) -> Any:
        return self.values if dtype is None else self.values.astype(dtype)

    def astype(self, dtype: Any) -> Any:
        return self._like(self.values.astype(dtype), _cast, self, np.dtype(dtype))


class _Array(_Column):
    """A NumPy array."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, _Column) and index.values.dtype == bool:
            return self._selected(index)
        return _Array(self.values[_bare(index)], None, self._select)

    def __iter__(self) -> Any:
        return iter(self.values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.values, name)


def _delegate(name: str, reflected: bool) -> None:
    function = getattr(operator, f"__{name}__")

    def method(self: _Column, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        result = function(*map(_bare, operands))
        # Combined with a site's value it is a JAX array, as it would be without a stand-in.
        return (
            result
            if any(isinstance(o, jax.Array) for o in others)
            else self._like(result, function, *operands)
        )

    setattr(_Column, f"__{'r' * reflected}{name}__", method)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "and", "or")
for _name in (*_ARITHMETIC, "neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    _delegate(_name, False)
for _name in _ARITHMETIC:
    _delegate(_name, True)


class _Table:
    """A DataFrame."""

    def __init__(self, columns: Mapping[Any, Any], path: str, select: Callable[[Recipe], Any]):
        self._columns = {k: _Column(c, f"{path}[{k!r}]", select) for k, c in columns.items() if c is not None}
        self._select = select

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    @property
    def shape(self) -> tuple[int, None]:
        return len(self), None  # columns of text are left out, so their number is not known

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, list):
            return self._columns[key]
        columns = [self._columns[name].values for name in key]
        stack = jnp.stack if any(isinstance(column, jax.Array) for column in columns) else np.stack
        return _Column(stack(columns, axis=1), None, self._select)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._columns or hasattr(pd.DataFrame, key):
            raise AttributeError(key)
        return self[key]


_KINDS: dict[str, Callable[..., Any]] = {"table": _Table, "series": _Column, "array": _Array}


def call_with_stand_ins(
    model: Callable[..., Any], arguments: Arguments, kinds: Kinds, select: Callable[[Recipe], Any]
) -> Any:
    by_path = dict(kinds)
    wrapped = arguments.map(
        lambda path, value: _KINDS[by_path[path]](value, path, select) if path in by_path else value
    )
    return wrapped.call(model)


@functools.lru_cache(maxsize=64)
def with_stand_ins(
    model: Callable[..., Any], kinds: Kinds, recipes: tuple[Recipe, ...]
) -> Callable[..., Any]:
    """The model, taking arrays at the paths in ``kinds``, dicts for tables, and ``SELECTIONS``."""

    @functools.wraps(model, updated=())
    def adapted(*args: Any, **kwargs: Any) -> Any:
        selected = kwargs.pop(SELECTIONS)

        def select(recipe: Recipe) -> Any:
            if (selection := selected[recipes.index(recipe)]) is None:
                raise IndexError("the flags are not booleans with one entry for each row")
            return selection

        return call_with_stand_ins(model, Arguments.bind(model, args, kwargs), kinds, select)

    vars(adapted)[SELECTIONS] = recipes
    return adapted
