"""Makes numbered draws chunk by chunk: here or on an executor, and not again if a cache has them."""

import contextlib
import os
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ts_ppl._core.limits import require_count
from ts_ppl.simulation.boxes import same_draws
from ts_ppl.simulation.cache import Cache, Stream
from ts_ppl.simulation.chunking import Chunk, joined, spans
from ts_ppl.simulation.failures import Failure
from ts_ppl.simulation.workers import Make, Parcel, draw_chunk

_MOST_IN_FLIGHT, _LEAST_IN_FLIGHT = 2048, 16
_MOST_REPLAYED = 16
_RESULT_BYTES, _PARCEL_BYTES = 2**26, 2**30


@dataclass(frozen=True)
class Work:
    """``make(first, last)`` gives those draws in pieces.

    Attributes:
        grain: Any split at multiples of this gives the same bits.
        values: About how many numbers one draw returns.
        slow: A draw calls the user's simulator, so it may take seconds.
        stream: Where a cache keeps these draws.
    """

    make: Make
    grain: int
    values: int
    slow: bool
    stream: Callable[[Cache], Stream]


class _Task(NamedTuple):
    first: int
    last: int
    file: tuple[int, int] | None = None  # the saved chunk that holds these draws


@dataclass(frozen=True)
class Runner:
    executor: Executor | None = None
    cache: Cache | None = None
    chunk_size: int | None = None
    _replayed: set[Stream] = field(default_factory=set)

    @classmethod
    def of(cls, executor: Any, cache: str | os.PathLike[str] | None, chunk_size: int | None) -> "Runner":
        """From the user's options."""
        if chunk_size is not None:
            require_count("chunk_size", chunk_size)
        if hasattr(executor, "get_executor") and not isinstance(executor, type):
            executor = executor.get_executor()
        if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
            raise TypeError(
                f"executor= takes a concurrent.futures.Executor or a Dask Client, not {executor!r}."
            )
        return cls(executor, None if cache is None else Cache(cache), chunk_size)

    def size(self, work: Work, count: int) -> int:
        """Draws in a chunk. By default chunks grow in size and in number with the job."""
        if self.chunk_size:
            return -(-self.chunk_size // work.grain) * work.grain
        wanted = count**0.5 / 6 if work.slow else min(count / 64, 16 * work.grain)
        fitting = max(min(wanted, 2**21 / work.values) / work.grain, 1)
        return work.grain * 2 ** round(np.log2(fitting))

    def run(self, work: Work, start: int, stop: int) -> Generator[Chunk, None, None]:
        """Draws ``start`` to ``stop``, in order. Closing the generator cancels what is pending."""
        if start >= stop:
            return
        if not (self.executor or self.cache or work.slow):
            yield from work.make(start, stop)
            return
        size, stream = self.size(work, stop - start), work.stream(self.cache) if self.cache else None
        if stream:
            self._replay(work, stream)
        steps = _plan(stream, start, stop, size, work.grain)
        if self.executor:
            window = int(
                np.clip(_RESULT_BYTES // (8 * size * work.values), _LEAST_IN_FLIGHT, _MOST_IN_FLIGHT)
            )
            yield from _PendingChunks(self.executor, work, stream).run(steps, window)
        else:
            yield from (_here(work, stream, step) for step in steps)

    def _replay(self, work: Work, stream: Stream) -> None:
        """Refuse the cache unless its first and last few draws come out again as they are stored."""
        cache = self.cache
        if not (cache and cache.doubt) or stream in self._replayed:
            return
        self._replayed.add(stream)
        saved = list(stream.saved())
        count = int(np.clip(sum(last - first for first, last in saved) // 500, 1, _MOST_REPLAYED // 2))
        for files, at_end in ((saved, False), (saved[::-1], True)):
            for first, last in files:
                rows = (max(last - count, first), last) if at_end else (first, min(first + count, last))
                if (stored := stream.load(first, last, rows)) is not None:
                    redrawn = self._redrawn(work, *rows)
                    if not all(same_draws(stored[name], redrawn[name]) for name in stored):
                        raise cache.refusal("model", cache.doubt)
                    break

    def _redrawn(self, work: Work, first: int, last: int) -> Chunk:
        """Here, which spares them a cluster's queue, unless the simulator runs only on the workers."""
        try:
            return joined(work.make(first, last))
        except Exception:
            if self.executor is None:
                raise
        return joined(Runner(self.executor).run(work, first, last))


def _plan(stream: Stream | None, start: int, stop: int, size: int, grain: int) -> Iterator[_Task]:
    for first, last in stream.saved() if stream else ():
        # The last draws of a shorter run were summarised among fewer others, which can move a last bit.
        end = stop if last >= stop else last - last % grain
        if stream and max(first, start) < end and stream.load(first, last, (first, first)) is not None:
            yield from (_Task(*span) for span in spans(start, first, size))
            yield _Task(max(first, start), end, (first, last))
            start = end
    yield from (_Task(*span) for span in spans(start, stop, size))


def _here(work: Work, stream: Stream | None, step: _Task) -> Chunk:
    chunk = stream.load(*step.file, step[:2]) if stream and step.file else None
    if chunk is None:
        chunk = joined(work.make(step.first, step.last))
        if stream:
            stream.save(step.first, step.last, chunk)
    return chunk


class _PendingChunks:
    """The chunks that are with an executor. They are saved as they finish, and handed on in order."""

    def __init__(self, executor: Executor, work: Work, stream: Stream | None):
        self.executor, self.work, self.stream = executor, work, stream
        self.parcel = Parcel(work.make)
        self.pending: dict[Future[Any], _Task] = {}
        self.finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self.ready: dict[_Task, Chunk] = {}

    def run(self, steps: Iterator[_Task], window: int) -> Iterator[Chunk]:
        order: deque[_Task] = deque()
        try:
            while True:
                # A scheduler keeps a copy of the model with each task.
                room = max(_PARCEL_BYTES // max(len(self.parcel.content), 1), _LEAST_IN_FLIGHT)
                self._collect()
                if len(self.pending) + len(self.ready) < min(window, room) and (step := next(steps, None)):
                    order.append(step)
                    if step.file is None:
                        future = self.executor.submit(draw_chunk, self.parcel, step.first, step.last)
                        self.pending[future] = step
                        future.add_done_callback(self.finished.put)
                elif not order:
                    return
                elif order[0].file:
                    yield _here(self.work, self.stream, order.popleft())
                elif order[0] in self.ready:
                    yield self.ready.pop(order.popleft())
                else:
                    self._take(self.finished.get())
                    # Having had to wait, this process can keep up with more workers.
                    window = min(window + (len(self.ready) < window / 2), _MOST_IN_FLIGHT)
        finally:
            for future in reversed(list(self.pending)):
                future.cancel()
            while not self.finished.empty():
                with contextlib.suppress(Exception):  # the first failure is on its way to the user
                    self._collect()

    def _collect(self) -> None:
        while not self.finished.empty():
            self._take(self.finished.get())

    def _take(self, future: Future[Any]) -> None:
        step, result = self.pending.pop(future), future.result()
        if isinstance(result, Failure):
            raise result.exception()
        if self.stream:
            self.stream.save(step.first, step.last, result)
        self.ready[step] = result
