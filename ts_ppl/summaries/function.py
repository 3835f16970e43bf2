"""The user's own function as a first stage."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import ModelError
from ts_ppl.summaries.base import Context, Part, Summary
from ts_ppl.summaries.block import SIZE, Data


@dataclass(frozen=True, eq=False)
class Function(Summary):
    """``function`` takes one data set, as an array or, with several sites, a dict, and gives some numbers."""

    function: Callable[[Any], Any]

    def attach(self, context: Context) -> list[Part]:
        return [FunctionPart(self.function, tuple(context.sites), dict(context.masks))]


@dataclass(frozen=True, eq=False)
class FunctionPart(Part):
    function: Callable[[Any], Any]
    sites: tuple[str, ...]
    masks: dict[str, np.ndarray]

    @property
    def description(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def _visible(self, site: str, values: Any) -> np.ndarray:
        """The values in double precision, without the rows or entries that a mask hides."""
        values = as_numbers(values)
        if site not in self.masks:
            return values
        by_row = self.masks[site].reshape(len(self.masks[site]), -1)
        return values[:, by_row[:, 0] if (by_row == by_row[:, :1]).all() else self.masks[site]]

    def _one(self, data: Data) -> Any:
        return self.function(data[self.sites[0]] if len(self.sites) == 1 else dict(data))

    @cached_property
    def _compiled(self) -> Callable[[Data], Any]:
        return jax.jit(jax.vmap(lambda data: jax.numpy.asarray(self._one(data))))

    def _results(self, data: Data, any_size: bool) -> Any:
        count = len(data[self.sites[0]])
        each = (self._one({site: values[i].copy() for site, values in data.items()}) for i in range(count))
        # Where sizes vary, compiling for each would cost more than it saves, unless JAX has to anyway.
        if any_size and not isinstance(first := next(each), jax.Array):
            return [first, *each]
        try:
            # Padding to a power of two keeps the number of compilations small.
            rows = np.minimum(np.arange(2 ** int(np.ceil(np.log2(count)))), count - 1)
            return np.asarray(self._compiled({site: values[rows] for site, values in data.items()}))[:count]
        except Exception:  # it is written in plain NumPy; a real fault is raised again here
            return [first, *each] if any_size else list(each)

    def summarise(self, data: Data) -> np.ndarray:
        count = len(data[self.sites[0]])
        with jax.enable_x64(True):
            results = self._results({s: self._visible(s, data[s]) for s in self.sites}, SIZE in data)
        summary = as_numbers(results)
        if summary is None or summary.ndim > 2 or not summary.size:
            shapes = sorted(
                {getattr(as_numbers(result), "shape", ("not numbers",)) for result in results}, key=str
            )
            raise ModelError(
                f"The summary {self.description} must return a number or a vector of one fixed length for "
                f"each data set, but its results have shape {', '.join(map(str, shapes[:3]))}. "
                "Flatten or pad them."
            )
        return summary.reshape(count, -1).astype(float)
