"""Joins the user's transform, parameters and noise into one map from samples to simulated measurements."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.matching.compiled import compile_once
from ts_ppl.matching.derivatives import Automatic, Differences, Engine, Padded, bucket
from ts_ppl.matching.noise import Noise, Paired
from ts_ppl.matching.parameters import Layout


class Generator:
    """Simulates ``d`` columns from flat parameters and the inputs ``(z,)`` or ``(z, w)``.

    With additive noise each reference sample gives ``draws`` consecutive rows.
    """

    def __init__(
        self, transform: Callable[..., Any], layout: Layout, noise: Noise | Paired | None, columns: int
    ) -> None:
        if not callable(transform):
            raise ModelError(f"transform must be a function transform(z, params), not {transform!r}.")
        self.transform, self.layout, self.noise, self.columns = transform, layout, noise, columns
        self.many = self._ragged = False
        self._engines: dict[tuple[Any, ...], Engine] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Compiled functions cannot be pickled, and results must be able to leave a worker process.
        return self.__dict__ | {"_engines": {}}

    def for_many(self, *, ragged: bool = False) -> "Generator":
        """The same generator, set to run blocks of problems in each compiled call.

        ``ragged`` lets reference samples of similar lengths share one compilation. The pairing of additive
        noise depends on the exact lengths, so it cannot.
        """
        twin = copy.copy(self)
        twin._engines = self._engines
        twin.many, twin._ragged = True, self._ragged or (ragged and not isinstance(self.noise, Noise))
        return twin

    def draws(self, *sizes: int) -> int:
        """Rows simulated per reference sample, for inputs of these lengths."""
        return self.noise.draws_for(*sizes) if isinstance(self.noise, Noise) else 1

    def engine(self, inputs: tuple[np.ndarray, ...]) -> Engine:
        """What evaluates and differentiates the transform on stacked inputs of these shapes."""
        shapes = tuple(array.shape[1:] for array in inputs)
        if shapes not in self._engines:
            self._engines[shapes] = self._choose_engine([array[0] for array in inputs])
        return self._engines[shapes]

    def _choose_engine(self, inputs: list[np.ndarray]) -> Engine:
        start = self.layout.start
        rows = len(inputs[0])
        shapes = [(bucket(rows), *array.shape[1:]) if self._ragged else array.shape for array in inputs]
        try:
            compiled = compile_once(functools.partial(self._simulate, jnp), [start.shape, *shapes], Automatic)
            return Padded(compiled, rows) if self._ragged else compiled
        except (DataError, ModelError):
            raise
        except Exception:
            # NumPy code fails under JAX in many ways. A real fault fails again below, and is reported there.
            engine = Differences(functools.partial(self._simulate, np))
        try:
            engine.values(1, start[None], *(array[None] for array in inputs))
        except (DataError, ModelError):
            raise
        except Exception as error:
            call = "transform(z, w, params)" if isinstance(self.noise, Paired) else "transform(z, params)"
            kind = DataError if "broadcast" in str(error) or "mismatch" in str(error) else ModelError
            raise kind(
                f"{call} failed on z of shape {inputs[0].shape} with params = init: {error!r}. It must take "
                "a plain array of any number of samples, one per row, and parameters shaped like init."
            ) from error
        return engine

    def _simulate(self, xp: Any, theta: Any, *inputs: Any) -> Any:
        params = self.layout.unflatten(theta)
        if not isinstance(self.noise, Noise):
            return self._as_rows(xp.asarray(self.transform(*inputs, params)), len(inputs[0]), "transform")
        z, w = inputs
        signal = self._as_rows(xp.asarray(self.transform(z, params)), len(z), "transform")
        noise = w if self.noise.transform is None else xp.asarray(self.noise.transform(w, params))
        noise = self._as_rows(noise, len(w), "noise")
        draws = self.draws(len(z), len(w))
        return xp.repeat(signal, draws, axis=0) + noise[xp.arange(len(z) * draws) % len(w)]

    def _as_rows(self, values: Any, count: int, source: str) -> Any:
        if values.shape[:1] != (count,) or values.ndim > 2 or values.size != count * self.columns:
            expected = (count,) if self.columns == 1 else (count, self.columns)
            raise DataError(
                f"The {source} gives shape {values.shape}, but {count} samples like those in x have shape "
                f"{expected}. Pass one sample per row, with as many columns as x has."
            )
        if values.dtype.kind == "c":
            raise ModelError(
                f"The {source} gives complex values. Return real and imaginary parts as columns."
            )
        return values.reshape(count, self.columns).astype(np.float64)
