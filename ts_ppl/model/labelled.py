"""Series and DataFrames that keep pandas' meaning inside a model, and become arrays where they meet JAX.

Plain ones cannot be multiplied by a traced value, or handed to ``jax.numpy``.
"""

import operator
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError


def pandas_copy(value: pd.Series | pd.DataFrame) -> Any:
    """A private copy whose numbers have the types that arrays get, with NaN for missing entries."""
    if isinstance(value, pd.DataFrame):
        table = value.copy()
        for i, dtype in enumerate(value.dtypes):
            if dtype not in (np.float64, np.int64, np.bool_):
                table.isetitem(i, pandas_copy(value.iloc[:, i]))
        return table
    array = None if isinstance(value.dtype, pd.CategoricalDtype | pd.StringDtype) else as_numbers(value)
    return value.copy() if array is None else pd.Series(array, value.index, name=value.name, copy=True)


class _LabelledSeries(pd.Series):
    @property
    def _constructor(self) -> type:
        return _LabelledSeries

    @property
    def _constructor_expanddim(self) -> type:
        return _LabelledTable

    def __getitem__(self, key: Any) -> Any:
        try:
            return super().__getitem__(key)
        except KeyError as missing:
            if not isinstance(key, pd.Series | np.ndarray | list):
                raise
            raise DataError(
                f"The model looks up labels that the Series {self.name!r} does not have ({missing}). "
                "Correct its index, or use .iloc or .to_numpy() to look up by position."
            ) from missing


class _LabelledTable(pd.DataFrame):
    @property
    def _constructor(self) -> type:
        return _LabelledTable

    @property
    def _constructor_sliced(self) -> type:
        return _LabelledSeries


def _leave_to_jax(kind: type, name: str, reflected: bool = False) -> None:
    special = f"__{'r' * reflected}{name}__"
    function, inherited = getattr(operator, f"__{name}__"), getattr(kind, special)

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, jax.Array):
            return inherited(self, other)
        return function(other, as_numbers(self)) if reflected else function(as_numbers(self), other)

    setattr(kind, special, method)


for _kind in (_LabelledSeries, _LabelledTable):
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
        _leave_to_jax(_kind, _name)
        _leave_to_jax(_kind, _name, reflected=True)
    for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
        _leave_to_jax(_kind, _name)
    _kind.__jax_array__ = as_numbers
    # Compiled functions and scans take their arguments apart, and these come back as arrays.
    jax.tree_util.register_pytree_node(_kind, lambda v: ([as_numbers(v)], None), lambda _, leaves: leaves[0])


def labelled(value: pd.Series | pd.DataFrame) -> Any:
    """A copy for one run of a model, which may change it."""
    return (_LabelledSeries if isinstance(value, pd.Series) else _LabelledTable)(value.copy())
