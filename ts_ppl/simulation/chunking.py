"""Ranges of draw numbers, and the arrays that hold those draws."""

from collections.abc import Iterable, Iterator

import numpy as np

from ts_ppl._core.arrays import padded_rows

Chunk = dict[str, np.ndarray]


def joined(chunks: Iterable[Chunk]) -> Chunk:
    parts = list(chunks)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def length(chunk: Chunk) -> int:
    return len(next(iter(chunk.values())))


def cut(chunk: Chunk, rows: slice | np.ndarray) -> Chunk:
    return {name: values[rows] for name, values in chunk.items()}


def spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """The range, split at the multiples of ``size``."""
    for first in range(start - start % size, stop if start < stop else 0, size):
        yield max(first, start), min(first + size, stop)


def regrouped(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """The same rows, ``size`` at a time."""
    parts: list[Chunk] = []
    count = 0
    for chunk in chunks:
        while (room := size - count) <= length(chunk):
            yield joined([*parts, cut(chunk, slice(room))])
            parts, count, chunk = [], 0, cut(chunk, slice(room, None))
        parts.append(chunk)
        count += length(chunk)
    if count:
        yield joined(parts)


def padded(first: int, last: int, size: int) -> tuple[np.ndarray, slice]:
    """The draw numbers for a span, repeated at both ends to fill its ``size`` places; and where it lies.

    Vector code may round differently at each place in a batch, so every draw keeps its own.
    """
    base = first - first % size
    return np.maximum(padded_rows(base, last, size), first), slice(first - base, last - base)
