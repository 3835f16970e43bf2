"""A model's arguments: converted to arrays, addressed by path, and swapped for others."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl.model.labelled import labelled, pandas_copy


class StandIn:
    """Takes the place of an array among the arguments. Sites see its ``values``."""

    values: Any


def _walk(value: Any, path: str, visit: Callable[[str, Any], Any]) -> Any:
    """Rebuild ``value`` with ``visit`` applied from the outside in; it returns its input to go deeper."""
    if (new := visit(path, value)) is not value:
        return new
    if type(value) is dict:
        return {key: _walk(item, f"{path}[{key!r}]", visit) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_walk(item, f"{path}[{i}]", visit) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


@dataclass(frozen=True, eq=False)
class Arguments:
    """Arguments by parameter name. A path such as ``data['y']`` names one array inside them.

    The arrays at the paths in ``as_jax`` reach the model as JAX arrays, which a traced value can index. If
    ``labelled``, pandas objects reach it in a form that JAX takes too. ``originals`` holds, by path, the
    pandas objects that arrays have replaced.
    """

    signature: inspect.Signature
    named: dict[str, Any]
    as_jax: frozenset[str] = frozenset()
    labelled: bool = False
    originals: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def bind(cls, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        signature = inspect.signature(model)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named |= value if is_keywords else {name: value}
        return cls(signature, named)

    def call(self, model: Callable[..., Any]) -> Any:
        args: list[Any] = []
        arrays = self.find(np.ndarray) if self.as_jax else {}
        values = {path: jnp.asarray(array) for path, array in arrays.items() if path in self.as_jax}
        if self.labelled:
            values |= {path: labelled(value) for path, value in self.find(pd.Series, pd.DataFrame).items()}
        kwargs = self.with_values(values).named
        parameters = self.signature.parameters.values()
        has_rest = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        for p in parameters:
            if p.kind is p.VAR_POSITIONAL:
                args += kwargs.pop(p.name)
            elif p.kind is p.POSITIONAL_ONLY or (has_rest and p.kind is p.POSITIONAL_OR_KEYWORD):
                args.append(kwargs.pop(p.name))
        return model(*args, **kwargs)

    def map(self, visit: Callable[[str, Any], Any]) -> "Arguments":
        return replace(self, named={name: _walk(value, name, visit) for name, value in self.named.items()})

    def with_values(self, values: Mapping[str, Any]) -> "Arguments":
        """The same arguments with the entries at the given paths replaced."""
        return self.map(lambda path, value: values.get(path, value))

    def with_named(self, named: dict[str, Any]) -> "Arguments":
        return replace(self, named=named)

    def find(self, *types: type) -> dict[str, Any]:
        """Every entry of one of ``types``, by path."""
        entries: dict[str, Any] = {}
        self.map(lambda path, value: entries.setdefault(path, value) if isinstance(value, types) else value)
        return entries

    def columns(self) -> dict[str, np.ndarray]:
        """The numbers of every array, Series and column of a table, by path."""
        parts = self.find(np.ndarray, pd.Series)
        for path, table in self.find(pd.DataFrame).items():
            parts |= {f"{path}[{key!r}]": column for key, column in table.items()}
        return {path: array for path, part in parts.items() if (array := as_numbers(part)) is not None}

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> "Arguments":
        """The same arguments with other numbers in some of their ``columns``."""

        def visit(path: str, value: Any) -> Any:
            if isinstance(value, pd.DataFrame):
                value = value.copy()
                for key in [key for key in value if f"{path}[{key!r}]" in columns]:
                    value[key] = columns[f"{path}[{key!r}]"]
            elif isinstance(value, pd.Series) and path in columns:
                return pd.Series(columns[path], value.index, name=value.name)
            return columns.get(path, value)

        return self.map(visit)

    def conversions(self) -> Iterator["Arguments"]:
        """Ways to hand the arguments to the model, to try in turn.

        Arrays come first, since JAX can trace them. The others serve models that call pandas or JAX methods,
        or that treat a table as a matrix or as a mapping of columns.
        """
        yield (first := self.map(_arrays(pandas_copy)))
        yield (second := self.map(_arrays(pandas_copy, only=(np.ndarray, jax.Array))))
        if self.find(pd.DataFrame):
            yield self.map(_arrays(lambda table: {key: _copied(column) for key, column in table.items()}))
            yield self.map(_arrays(_copied))
        for paths in dict.fromkeys(map(frozenset, [self.find(jax.Array), first.find(np.ndarray)])):
            if paths:
                yield replace(first, as_jax=paths)
        if series := second.find(pd.Series, pd.DataFrame):
            yield replace(first.with_values(series), labelled=True)


def _copied(value: Any) -> Any:
    """A private copy as an array, so that later changes by the caller cannot reach a bound problem."""
    array = as_numbers(value)
    return value if array is None else array.copy()


def _arrays(table: Callable[[pd.DataFrame], Any], only: tuple[type, ...] = (object,)) -> Callable[..., Any]:
    def visit(_: str, value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            return table(value)
        if isinstance(value, pd.Series) and not isinstance(value, only):
            return pandas_copy(value)
        is_list = isinstance(value, list | range) and not any(hasattr(v, "shape") and v.shape for v in value)
        is_array = hasattr(value, "__array__") and not isinstance(value, type | np.integer | np.bool_)
        wanted = (is_list or is_array or isinstance(value, float)) and isinstance(value, only)
        return _copied(value) if wanted else value

    return visit
