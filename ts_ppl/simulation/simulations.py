"""Pairs of parameters and data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError


def _arrays(role: str, given: Any) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping | pd.DataFrame) or not len(given.keys()):
        raise DataError(
            f"{role} must map site names to arrays with one row per simulation, such as {{'y': y}}."
        )
    arrays = {}
    for name, values in given.items():
        # A file may be larger than memory, so its rows are converted only as they are read.
        mapped = isinstance(values, np.memmap) and values.dtype.kind in "biuf"
        array = values if mapped else as_numbers(values)
        if array is None or not array.ndim or not array.size:
            raise DataError(
                f"{role}[{name!r}] is not a regular, non-empty array of numbers with one row per simulation. "
                "Stack the simulations along a first axis; they must share one shape."
            )
        arrays[str(name)] = array
    return arrays


@dataclass(frozen=True, eq=False, repr=False)
class Simulations:
    """Simulated or recorded pairs: ``params`` and ``data`` map site names to arrays with a leading axis."""

    params: dict[str, np.ndarray]
    data: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", _arrays("params", self.params))
        object.__setattr__(self, "data", _arrays("data", self.data))
        counts = {name: len(array) for name, array in (self.params | self.data).items()}
        if len(set(counts.values())) > 1:
            raise DataError(
                f"Every site needs the same number of simulations along its first axis, not {counts}."
            )

    def __len__(self) -> int:
        return len(next(iter(self.data.values())))

    def __getitem__(self, rows: slice | np.ndarray) -> "Simulations":
        return Simulations(
            *({name: a[rows] for name, a in part.items()} for part in (self.params, self.data))
        )

    def __repr__(self) -> str:
        def listing(part: dict[str, np.ndarray]) -> str:
            return ", ".join(f"{name}{list(array.shape[1:]) or ''}" for name, array in part.items())

        return f"{len(self):,} simulations of {listing(self.params)} -> {listing(self.data)}"
