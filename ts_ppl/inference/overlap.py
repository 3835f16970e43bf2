"""Keeps the compiled code busy with one part of a batch while NumPy works on another."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")
_THREADS = 2


def in_parts(
    function: Callable[[slice, np.random.Generator], list[Result]],
    count: int,
    share: int,
    rng: np.random.Generator,
) -> Iterator[Result]:
    """The results of ``function`` on runs of at most ``share`` of ``count`` members, in order.

    It must not trace a model, which NumPyro cannot do in two threads at once.
    """
    if count <= share:
        yield from function(slice(count), rng)
        return
    share = -(-count // -(-count // share))
    running: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, count, share):
            running.append(pool.submit(function, slice(start, start + share), rng.spawn(1)[0]))
            while running and (len(running) > _THREADS or start + share >= count):
                yield from running.popleft().result()
