"""The user's functions, held as they were at training.

What JAX can trace is frozen by its trace. The function itself is needed again for a new shape, in another
process, or if it is plain NumPy or holds a callback. It must then still give its values at a few probes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.arrays import as_numbers, padded_rows
from ts_ppl._core.errors import ModelError
from ts_ppl._jax.identity import is_opaque
from ts_ppl._jax.tracing import Traced, trace


def agree(values: np.ndarray | None, stored: np.ndarray) -> bool:
    """Are matrices equal up to the rounding of another machine, which may have worked in single precision?"""
    if values is None or values.shape != stored.shape:
        return False
    if np.array_equal(values, stored):
        return True
    sizes = np.where(np.isfinite(stored), np.abs(stored), 0.0)
    slack = 1e-6 * np.median(sizes, axis=0) + 1e-13 * np.minimum(sizes.max(1, keepdims=True), 1e3)
    return bool(np.isclose(values, stored, 1e-5, slack, equal_nan=True).all())


class FrozenFunction:
    """A function of arrays, or of dicts of them, that gives numbers.

    Args:
        role: What messages call it, such as ``"summary"``.
        probes: A few values of each argument, along a leading axis. Without them nothing is checked.
        traceable: False always calls the function itself.
    """

    def __init__(
        self, function: Callable[..., Any], role: str, probes: tuple[Any, ...] = (), *, traceable: bool = True
    ):
        self.function, self.role, self.traceable, self._probes = function, role, traceable, probes
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._traces: dict[Any, Traced] = {}
        self._has_callback = self._just_arrived = False
        self._expected: np.ndarray | None = None
        # A function that draws random numbers cannot be known by its values.
        if (
            probes
            and (values := self._at_probes()) is not None
            and agree(self._afresh()._at_probes(), values)
        ):
            self._expected = values

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traces": {}, "_just_arrived": True}  # a jaxpr does not pickle

    def __call__(self, *arguments: Any) -> Any:
        """The traced function. Inside JAX's transformations, call ``verify`` beforehand."""
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        return self._traced(shapes)(*arguments)

    def map(self, *arguments: Any) -> np.ndarray | list[Any]:
        """The result, in double precision, for each entry along the leading axis of ``arguments``."""
        if self._just_arrived:
            self.verify()
        return self._map(arguments)

    def verify(self) -> None:
        """Raise ``ModelError`` if a call would now run code that has changed since training."""
        if self._has_callback or not (self.traceable and self._traces):
            self._require_expected(self)
        self._just_arrived = False

    def _map(self, arguments: tuple[Any, ...]) -> np.ndarray | list[Any]:
        count = len(jax.tree.leaves(arguments)[0])
        with jax.enable_x64(True):
            if self.traceable and (results := self._map_compiled(arguments, count)) is not None:
                return results
            each = [self.function(*(_entry(argument, i) for argument in arguments)) for i in range(count)]
        self.traceable = False
        return each

    def _map_compiled(self, arguments: tuple[Any, ...], count: int) -> np.ndarray | None:
        """None if the function is plain NumPy, or has a fault that calling it will show."""
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), arguments)
        rows = padded_rows(0, count, 2 ** int(np.ceil(np.log2(count))))  # so that few shapes are compiled
        try:
            traced = self._traced(shapes)
            return np.asarray(_vectorised(traced, jax.tree.map(lambda leaf: leaf[rows], arguments)))[:count]
        except ModelError:
            raise
        except Exception:
            return None

    def _traced(self, shapes: tuple[Any, ...]) -> Traced:
        key = jax.tree.structure(shapes), *jax.tree.leaves(shapes)
        if key not in self._traces:
            self._require_expected(self._afresh())
            traced = trace(lambda *arguments: jnp.asarray(self.function(*arguments)), *shapes)
            self._has_callback |= is_opaque(traced.computation.jaxpr)
            self._traces[key] = traced
        return self._traces[key]

    def _afresh(self) -> "FrozenFunction":
        """The function as it is now."""
        current = FrozenFunction(self.function, self.role, traceable=self.traceable)
        current._probes = self._probes
        return current

    def _at_probes(self) -> np.ndarray | None:
        with np.errstate(all="ignore"):
            values = as_numbers(self._map(self._probes))
        return None if values is None else values.reshape(len(values), values[0].size).astype(float)

    def _require_expected(self, candidate: "FrozenFunction") -> None:
        if self._expected is not None and not agree(candidate._at_probes(), self._expected):
            raise ModelError(
                f"The {self.role} {self.__name__} gives other values than it did in training: its code, or "
                "something that it reads, has changed or differs in this process. Restore it, or train again."
            )


@jax.jit
def _vectorised(function: Traced, arguments: tuple[Any, ...]) -> Any:
    return jax.vmap(function)(*arguments)


def _entry(argument: Any, i: int) -> Any:
    """A copy, which the function may overwrite. A dict keeps its order."""
    if isinstance(argument, Mapping):
        return {name: values[i].copy() for name, values in argument.items()}
    return argument[i].copy()
