"""Lets JAX trace arguments that a model reads as pandas objects, or hands to NumPy's elementwise functions.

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
from numpyro import handlers

from ts_ppl.model.arguments import Arguments
from ts_ppl.model.execution import Message


def _bare(value: Any) -> Any:
    return value.values if isinstance(value, _Column) else value


class _Column:
    """A Series."""

    def __init__(self, values: Any):
        self.values, self.shape, self.size, self.ndim = values, values.shape, values.size, values.ndim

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
        return self._like((getattr(jnp, function.__name__) if traced else function)(*arrays))

    def _like(self, values: Any) -> Any:
        return _Column(values)

    def to_numpy(self, dtype: Any = None) -> Any:
        return self.values if dtype is None else self.values.astype(dtype)

    def astype(self, dtype: Any) -> Any:
        return self._like(self.values.astype(dtype))


class _Array(_Column):
    """A NumPy array."""

    def _like(self, values: Any) -> Any:
        return _Array(values)

    def __getitem__(self, index: Any) -> Any:
        return _Array(self.values[index])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.values, name)


def _delegate(name: str, reflected: bool) -> None:
    def method(self: _Column, *others: Any) -> Any:
        operands = [self.values, *map(_bare, others)]
        result = getattr(operator, f"__{name}__")(*(operands[::-1] if reflected else operands))
        # Combined with a site's value it is a JAX array, as it would be without a stand-in.
        return result if any(isinstance(other, jax.Array) for other in others) else self._like(result)

    setattr(_Column, f"__{'r' * reflected}{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or"):
    _delegate(_name, True)
for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "neg", "invert", "abs"):
    _delegate(_name, False)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _delegate(_name, False)


class _Table:
    """A DataFrame."""

    def __init__(self, columns: Mapping[Any, Any]):
        self._columns = {key: column for key, column in columns.items() if column is not None}

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    @property
    def shape(self) -> tuple[int, None]:
        return len(self), None  # columns of text are left out, so their number is not known

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return _Matrix([self._columns[name] for name in key])
        return _Column(self._columns[key])

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._columns:
            raise AttributeError(key)
        return self[key]


class _Matrix(_Column):
    """Some of a DataFrame's columns."""

    def __init__(self, columns: list[Any]):
        stack = jnp.stack if any(isinstance(column, jax.Array) for column in columns) else np.stack
        super().__init__(stack(columns, axis=1))


KINDS: dict[str, Callable[[Any], Any]] = {"table": _Table, "series": _Column, "array": _Array}


def _observe_bare(site: Message) -> Any:
    return _bare(site["value"]) if site["type"] in ("sample", "deterministic") else None


@functools.lru_cache(maxsize=64)
def with_stand_ins(model: Callable[..., Any], kinds: tuple[tuple[str, str], ...]) -> Callable[..., Any]:
    """The model, taking arrays at the paths in ``kinds``, and a dict of columns for a table."""
    wrappers = {path: KINDS[kind] for path, kind in kinds}

    @functools.wraps(model, updated=())
    def adapted(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.bind(model, args, kwargs)
        wrapped = arguments.map(lambda path, value: wrappers[path](value) if path in wrappers else value)
        with handlers.substitute(substitute_fn=_observe_bare):
            return wrapped.call(model)

    return adapted
