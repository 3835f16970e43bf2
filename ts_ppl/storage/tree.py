"""Nested values as strict JSON and a table of tensors, and back, with nothing lost."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

Tensors = dict[str, np.ndarray]


class UnstorableError(TypeError):
    """A value is neither plain data nor of a registered class."""


class Registry:
    """The dataclasses and named tuples that a tree may hold, by tag.

    ``stored_names`` gives, by class and field, the name in files of a field that has since been renamed.
    """

    def __init__(self, classes: Mapping[str, type], stored_names: Mapping[type, Mapping[str, str]]):
        self.classes, self.stored_names = classes, stored_names
        self.tags = {kind: tag for tag, kind in classes.items()}

    def fields(self, kind: Any) -> dict[str, str]:
        """The names of a class's fields, by their names in files."""
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        return {self.stored_names.get(kind, {}).get(name, name): name for name in names}

    def encode(self, root: Any) -> tuple[Any, Tensors]:
        tensors: Tensors = {}
        names: dict[tuple[str, tuple[int, ...], bytes], str] = {}

        def array(values: np.ndarray) -> dict[str, Any]:
            if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
                raise UnstorableError(f"an array of {values.dtype}")
            distinct = np.ascontiguousarray(values[_unrepeated(values)], values.dtype.newbyteorder("="))
            name = names.setdefault((distinct.dtype.str, distinct.shape, distinct.tobytes()), str(len(names)))
            tensors[name] = distinct
            # The order of a product's sums follows the layout in memory, and so does its last bit.
            return {"tensor": name, "shape": list(values.shape), "strides": list(values.strides)}

        def node(value: Any) -> Any:
            if type(value) in self.tags:
                fields = {key: node(getattr(value, name)) for key, name in self.fields(type(value)).items()}
                return {"tag": self.tags[type(value)], "fields": fields}
            if value is None or isinstance(value, str) or type(value) in (bool, int):
                return value
            if type(value) is float:
                return value if math.isfinite(value) else {"float": str(value)}
            if type(value) is list:
                return [node(item) for item in value]
            if type(value) is tuple:
                return {"tuple": [node(item) for item in value]}
            if isinstance(value, Mapping):
                return {"dict": [[node(key), node(item)] for key, item in value.items()]}
            if isinstance(value, np.generic):
                return {"scalar": array(np.asarray(value))}
            if isinstance(value, jax.Array):
                return {"jax": array(np.asarray(value))}
            if isinstance(value, np.ndarray | range | pd.Series | pd.Index):
                return array(np.asarray(value))
            raise UnstorableError(f"an object of class {type(value).__name__}")

        return node(root), tensors

    def decode(self, node: Any, tensors: Tensors) -> Any:
        match node:
            case list():
                return [self.decode(item, tensors) for item in node]
            case {"tag": tag, "fields": fields}:
                names = self.fields(kind := self.classes[tag])
                return kind(**{names[key]: self.decode(item, tensors) for key, item in fields.items()})
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(self.decode(items, tensors))
            case {"dict": pairs}:
                return dict(self.decode(pairs, tensors))
            case {"scalar": values}:
                return self.decode(values, tensors)[()]
            case {"jax": values}:
                with jax.enable_x64(True):
                    return jax.device_put(self.decode(values, tensors))
            case {"tensor": name, "shape": shape, "strides": strides}:
                return _laid_out(tensors[name], shape, strides)
            case dict():
                raise ValueError(f"unknown entry {list(node)}")
        return node


def _unrepeated(values: np.ndarray) -> tuple[Any, ...]:
    """The index that keeps one entry along each axis that is only broadcast."""
    return (*(slice(None if stride else 1) for stride in values.strides), ...)


def _laid_out(distinct: np.ndarray, shape: list[int], strides: list[int]) -> np.ndarray:
    if not math.prod(shape):
        return np.empty(shape, distinct.dtype)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    memory = np.empty(sum(map(abs, reaches)) // distinct.itemsize + 2, distinct.dtype)
    values = np.ndarray(shape, distinct.dtype, memory, -sum(min(reach, 0) for reach in reaches), strides)
    unrepeated = values[_unrepeated(values)]
    unrepeated[...] = distinct.reshape(unrepeated.shape)
    return values
