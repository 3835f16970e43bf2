"""What an executor's worker runs, and how the work reaches it."""

import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import jax

from ts_ppl._core.errors import ModelError
from ts_ppl._core.threads import single_blas
from ts_ppl.simulation.chunking import Chunk, joined
from ts_ppl.simulation.failures import Failure

Make = Callable[[int, int], Iterator[Chunk]]
_IMPORTED_IN = os.getpid()


class Parcel:
    """``make(first, last)``, pickled once if an executor sends it away, and never for threads."""

    def __init__(self, make: Make | None, token: str | None = None, content: bytes = b""):
        # Dask takes equal arguments for one task, even if that was cancelled or has failed.
        self.make, self.token, self.content = make, token or uuid.uuid4().hex, content

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.content:
            try:
                self.content = cloudpickle.dumps(self.make)
            except (pickle.PicklingError, TypeError, RuntimeError) as failure:
                raise ModelError(
                    f"The model or the summary cannot be sent to the workers ({failure}). Open files, locks "
                    "and connections inside the simulator, or use a ThreadPoolExecutor."
                ) from failure
        return Parcel, (None, self.token, self.content)

    def __dask_tokenize__(self) -> str:
        return self.token


@functools.lru_cache(maxsize=4)
def _opened(content: bytes) -> Make:
    """Kept, so that a worker traces and compiles a model once."""
    return pickle.loads(content)


def draw_chunk(parcel: Parcel, first: int, last: int) -> Chunk | Failure:
    if parcel.make is not None:
        return joined(parcel.make(first, last))
    if os.getpid() != _IMPORTED_IN or isinstance(multiprocessing.current_process(), _FORKED):
        return _delegate(parcel, first, last)
    try:
        with jax.enable_x64(True):  # or JAX arrays would arrive in single precision
            make = _opened(parcel.content)
        with single_blas():
            return joined(make(first, last))
    except Exception as failure:
        return Failure.of(failure)


_FORKED = getattr(multiprocessing.context, "ForkProcess", ())  # Windows has none
_deputy_lock = threading.Lock()


@functools.cache
def _deputy() -> Any:
    """A fresh interpreter that works for this one, as JAX's threads do not survive a fork.

    ``multiprocessing`` would run the user's script again in it. It ends when this process does.
    """
    ours, theirs = multiprocessing.Pipe()
    script = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve(int(sys.argv[1]))"
    command = [sys.executable, "-c", script, str(theirs.fileno()), *map(str, sys.path)]
    with theirs:
        ours.process = subprocess.Popen(command, pass_fds=[theirs.fileno()])  # type: ignore[attr-defined]
    return ours


def _delegate(*task: Any) -> Chunk | Failure:
    with _deputy_lock:
        try:
            _deputy().send(task)
            return _deputy().recv()
        except (EOFError, ConnectionError):
            _deputy.cache_clear()
            raise BrokenExecutor(
                "A worker process died. Run again; cache= keeps what was finished."
            ) from None


def serve(descriptor: int) -> None:
    with Connection(descriptor) as connection:
        try:
            while True:
                connection.send(draw_chunk(*connection.recv()))
        except (EOFError, ConnectionError, KeyboardInterrupt):
            return
