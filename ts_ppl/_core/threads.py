"""Threads: one for BLAS, and one per core for independent pieces of NumPy work."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import proclimits
from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)


def usable_cores() -> int:
    """How many cores this process may keep busy, given its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, math.ceil(proclimits.get_cpu_limit() or allowed))


def single_blas() -> Any:
    """A context in which BLAS uses one thread.

    Its idle threads spin. Beside JAX's threads, or on a busy machine, that makes the many small products of
    training and estimation up to ten times slower.
    """
    return _controller().limit(limits=1, user_api="blas")


def in_threads(function: Callable[[Any], Any], pieces: Sequence[Any]) -> list[Any]:
    """``function`` of each piece. NumPy releases the GIL; overflow is left to the caller to find."""

    def quietly(piece: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(piece)

    if len(pieces) < 4:
        return [quietly(piece) for piece in pieces]
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        return list(pool.map(quietly, pieces))
