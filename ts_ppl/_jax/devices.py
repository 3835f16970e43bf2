"""Where arrays are worked on: by NumPy on a CPU, where it is the faster, and by JAX on an accelerator."""

from typing import Any

import jax
import numpy as np


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def resident(array: jax.Array) -> Any:
    """A result of compiled code, as the kind of array that is fastest where it lies. Nothing is copied."""
    return array if has_accelerator() else np.asarray(array)
