"""The user's own function as a first stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import ModelError
from ts_ppl._jax.frozen import FrozenFunction
from ts_ppl.summaries.base import Context, Part, Summary
from ts_ppl.summaries.block import Data


@dataclass(frozen=True, eq=False)
class FunctionSummary(Summary):
    """``function`` takes one data set, as an array or, with several sites, a dict, and gives some numbers."""

    function: Callable[[Any], Any]

    def attach(self, context: Context) -> list[Part]:
        sites, masks = tuple(context.sites), dict(context.masks)
        probes = _argument(context.probes(), sites, masks)
        # Where sizes vary, compiling for each would cost more than it saves, unless JAX has to anyway.
        plain = FrozenFunction(self.function, "summary", traceable=False)
        traceable = context.sizes is None or isinstance(plain.map(probes)[0], jax.Array)
        frozen = FrozenFunction(self.function, "summary", (probes,), traceable=traceable)
        return [FunctionPart(frozen, sites, masks)]


@dataclass(frozen=True, eq=False)
class FunctionPart(Part):
    frozen: FrozenFunction
    sites: tuple[str, ...]
    masks: dict[str, np.ndarray]

    @property
    def function(self) -> Callable[[Any], Any]:
        return self.frozen.function

    @property
    def description(self) -> str:
        return self.frozen.__name__

    def summarise(self, data: Data) -> np.ndarray:
        results = self.frozen.map(_argument(data, self.sites, self.masks))
        summary = as_numbers(results)
        if summary is None or summary.ndim > 2 or not summary.size:
            shapes = {str(getattr(as_numbers(result), "shape", ("not numbers",))) for result in results}
            raise ModelError(
                f"The summary {self.description} must return a number or a vector of one fixed length for "
                f"each data set, but its results have shape {', '.join(sorted(shapes)[:3])}. "
                "Flatten or pad them."
            )
        return summary.reshape(len(results), -1).astype(float)


def _argument(data: Data, sites: tuple[str, ...], masks: dict[str, np.ndarray]) -> Any:
    """Data sets as the function takes them: in double precision, and without what a mask hides."""
    visible: dict[str, Any] = {site: as_numbers(data[site]) for site in sites}
    for site in visible.keys() & masks.keys():
        by_row = masks[site].reshape(len(masks[site]), -1)
        visible[site] = visible[site][:, by_row[:, 0] if (by_row == by_row[:, :1]).all() else masks[site]]
    return visible[sites[0]] if len(sites) == 1 else visible
