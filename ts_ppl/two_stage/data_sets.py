"""Many checked data sets, handed out in chunks of bounded memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_CHUNK_VALUES, _CHUNK_SETS = 2**23, 2048
Stack = tuple[np.ndarray, dict[str, np.ndarray]]  # positions, and data of one shape with a leading axis


class DataSets(NamedTuple):
    """By site, a stacked array or a list with one entry per data set; None where ``invalid`` says why."""

    labels: pd.Index
    columns: Mapping[str, np.ndarray | Sequence[np.ndarray | None]]
    invalid: dict[int, str]

    def chunks(self) -> Iterator[list[Stack]]:
        """The valid data sets. Those of one size come together, and a stacked array is never copied."""
        columns: Mapping[str, Any] = self.columns
        if all(isinstance(own, np.ndarray) for own in columns.values()):
            step = _step(sum(math.prod(own.shape[1:]) for own in columns.values()))
            for start in range(0, len(self.labels), step):
                rows = np.arange(start, min(start + step, len(self.labels)))
                yield [(rows, {site: np.asarray(own[start : start + step]) for site, own in columns.items()})]
            return
        valid = np.delete(np.arange(len(self.labels)), list(self.invalid))
        sizes = np.array([sum(own[i].size for own in columns.values()) for i in valid.tolist()], int)
        order = np.argsort(-sizes, kind="stable")
        while len(order):
            chunk, order = np.split(order, [_step(sizes[order[0]])])
            yield [
                (rows, {site: np.stack([own[i] for i in rows.tolist()]) for site, own in columns.items()})
                for rows in np.split(valid[chunk], np.flatnonzero(np.diff(sizes[chunk])) + 1)
            ]


def _step(values: int) -> int:
    return int(np.clip(_CHUNK_VALUES // values, 1, _CHUNK_SETS))
