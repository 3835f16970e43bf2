"""Random streams from the ``seed`` that public calls take: an int or a JAX key."""

from typing import Any, TypeAlias

import jax
import numpy as np

Seed: TypeAlias = int | np.integer | jax.Array | np.ndarray


def generator(seed: Seed, *stream: int) -> np.random.Generator:
    """A NumPy generator. Different ``stream`` numbers give independent generators from one seed."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    words = np.asarray(seed)
    if words.dtype.kind not in "iu" or words.ndim > 1 or (words < 0).any():
        raise ValueError(f"seed must be a non-negative int or one JAX key, not {seed!r}.")
    return np.random.default_rng(np.random.SeedSequence(words.tolist(), spawn_key=stream))


def key_words(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Raw JAX keys of shape ``(*shape, 2)``, made on the host so that nothing is compiled for them."""
    return rng.integers(0, 2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(words: Any) -> Any:
    """A JAX key from a pair of uint32, whatever the default generator is."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def entropy(seed: Seed, *stream: int) -> int:
    """One large random integer, from which numbered draws take their own streams."""
    return int(generator(seed, *stream).integers(2**62))
