"""Control of the BLAS library's threads."""

import functools
from typing import Any

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)


def single_blas() -> Any:
    """A context in which BLAS uses one thread.

    Its idle threads spin. Beside JAX's threads, or on a busy machine, that makes the many small products of
    training and estimation up to ten times slower.
    """
    return _controller().limit(limits=1, user_api="blas")
