"""Joins the user's transform, parameters and noise into one map from samples to simulated measurements."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._jax.identity import digest, is_opaque
from ts_ppl.matching.derivatives import Autodiff, FiniteDifferences, trace_differentiable
from ts_ppl.matching.samples import Noise, Paired

MAX_PARAMETERS = 1000
FEW_PARAMETERS = 32


class ParameterLayout:
    """Where each number of ``init`` sits in the flat vector ``theta``. Its other leaves stay fixed.

    Attributes:
        flexible: Whether the parameters describe a curve, as the weights of a network do, and mean nothing
            singly. Any long list of parameters is taken to.
    """

    def __init__(self, init: Any, *, flexible: bool = False) -> None:
        paths, self._tree = jax.tree_util.tree_flatten_with_path(init)
        self._leaves = [leaf for _, leaf in paths]
        self._slots: dict[int, tuple[slice, tuple[int, ...]]] = {}
        self.names: list[str] = []
        numbers: list[float] = []
        for position, (path, leaf) in enumerate(paths):
            if callable(leaf) or (array := np.asarray(leaf)).dtype.kind not in "iuf":
                continue
            if len(numbers) + array.size > MAX_PARAMETERS:
                raise ModelError(f"init holds over {MAX_PARAMETERS:,} numbers. Use a smaller transform.")
            self._slots[position] = slice(len(numbers), len(numbers) + array.size), array.shape
            numbers.extend(array.ravel().tolist())
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            if not path or isinstance(path[0], jax.tree_util.SequenceKey):
                stem = "params" + jax.tree_util.keystr(path)
            self.names.extend(f"{stem}{list(index) if index else ''}" for index in np.ndindex(array.shape))
        self.start = np.array(numbers, dtype=np.float64)
        self.flexible = flexible or len(numbers) > FEW_PARAMETERS
        if not numbers or not np.isfinite(self.start).all():
            raise ModelError(
                f"init must hold finite starting values, as a number, an array or a pytree, not {init!r}."
            )

    def column_scales(self, jacobian: np.ndarray) -> np.ndarray:
        """The size ``(b, p)`` of each parameter's effect, from Jacobians of shape ``(b, rows, p)``.

        The weights of one layer share a scale; otherwise a saturated unit would be driven ever further.
        """
        norms = np.linalg.norm(jacobian, axis=1)
        if self.flexible:
            for span, _ in self._slots.values():
                norms[:, span] = norms[:, span].max(axis=1, keepdims=True, initial=0.0)
        return norms

    def unflatten(self, flat: Any, pack: Any = None) -> Any:
        """``flat``, of shape ``(..., p)``, as a tree like ``init``; ``pack`` is applied to each leaf."""
        leaves = list(self._leaves)
        for position, (span, shape) in self._slots.items():
            leaf = flat[..., span].reshape(flat.shape[:-1] + shape)[()]
            leaves[position] = leaf if pack is None else pack(leaf)
        return jax.tree.unflatten(self._tree, leaves)


@dataclass(frozen=True, eq=False)
class Generator:
    """Simulates ``columns`` columns from flat parameters and the inputs ``(z,)`` or ``(z, w)``.

    With additive noise each reference sample gives ``draws`` consecutive rows.

    Attributes:
        many: Whether each compiled call runs a block of problems.
        ragged: Whether reference samples of similar lengths share one compilation.
    """

    transform: Callable[..., Any]
    layout: ParameterLayout
    noise: Noise | Paired | None
    columns: int
    many: bool = False
    ragged: bool = False
    _engines: dict[Any, Autodiff | FiniteDifferences] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        # Traces cannot be pickled, and results must be able to leave a worker process.
        return self.__dict__ | {"_engines": {}}

    def draws(self, *sizes: int) -> int:
        """Rows simulated per reference sample, for inputs of these lengths."""
        return self.noise.draws_for(*sizes) if isinstance(self.noise, Noise) else 1

    def engine(self, inputs: Sequence[np.ndarray]) -> Autodiff | FiniteDifferences:
        """What evaluates and differentiates the transform on stacked inputs of these shapes."""
        shapes = tuple(array.shape[1:] for array in inputs)
        if shapes not in self._engines:
            try:
                self._engines[shapes] = self._autodiff(shapes)
            except (DataError, ModelError):
                raise
            except Exception:
                # NumPy code fails under JAX in many ways. A real fault fails again, and is reported then.
                self._engines[shapes] = self._finite_differences(inputs)
        return self._engines[shapes]

    def _autodiff(self, shapes: Sequence[tuple[int, ...]]) -> Autodiff:
        rows, start = shapes[0][0], self.layout.start
        # The pairing of additive noise depends on the exact lengths.
        padding = _next_power_of_two(rows) - rows if self.ragged and not isinstance(self.noise, Noise) else 0
        padded = [(length + padding, *rest) for length, *rest in shapes]
        function = trace_differentiable(functools.partial(self._simulate, jnp), start.shape, *padded)
        simulated = _next_power_of_two(rows * self.draws(*(shape[0] for shape in shapes)))
        block = min(max(2**15 // (simulated * self.columns * len(start)), 1), 64) if self.many else 1
        return Autodiff(function, block, padding)

    def _finite_differences(self, inputs: Sequence[np.ndarray]) -> FiniteDifferences:
        engine = FiniteDifferences(functools.partial(self._simulate, np))
        try:
            engine.values(self.layout.start[None], [array[:1] for array in inputs])
        except (DataError, ModelError):
            raise
        except Exception as error:
            call = "transform(z, w, params)" if isinstance(self.noise, Paired) else "transform(z, params)"
            # NumPy and JAX raise these two on a clash of shapes, whose usual cause is unlike columns.
            unlike_columns = any(array[0, 0].size != self.columns for array in inputs)
            kind = DataError if unlike_columns and isinstance(error, ValueError | TypeError) else ModelError
            raise kind(
                f"{call} failed on z of shape {inputs[0].shape[1:]} with params = init: {error!r}. It must "
                "take a plain array of any number of samples, one per row, and parameters shaped like init."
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


class TransformSnapshot:
    """What a generator computed when it was fitted, to tell later whether the user's functions changed.

    That is its trace. Where the trace cannot show it all, as with NumPy or a callback, it is the values at
    one problem's estimate ``theta`` and ``inputs``.
    """

    def __init__(self, generator: Generator, theta: np.ndarray, inputs: Sequence[np.ndarray]) -> None:
        self._generator, self._theta, self._inputs = generator, theta, inputs
        self._digest, self._values = self._read(generator)

    def _read(self, generator: Generator) -> tuple[str, np.ndarray]:
        inputs = [array[None] for array in self._inputs]
        engine = generator.engine(inputs)
        if isinstance(engine, Autodiff) and not is_opaque(engine.function.computation.jaxpr):
            return digest(engine.function.computation.digest, engine.function.constants), np.zeros(())
        with np.errstate(all="ignore"):
            return "", engine.values(self._theta[None], inputs)

    def require_unchanged(self) -> None:
        current, values = self._read(replace(self._generator))  # a copy has no traces yet
        if current != self._digest or not np.allclose(values, self._values, 1e-12, 0, equal_nan=True):
            raise ModelError(
                "The transform has changed since this match, perhaps through a variable that it reads, so "
                "the estimates no longer belong to it. Restore it, or call match again."
            )


def _next_power_of_two(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
