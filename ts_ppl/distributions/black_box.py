"""Any NumPy function as a distribution that can be drawn from."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import ModelError
from ts_ppl._jax.callbacks import on_host
from ts_ppl.distributions.code_digest import code_digest

# JAX keeps only the text of an exception that is raised in a callback, so the last few are kept here.
callback_failures: deque[Exception] = deque(maxlen=8)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | float) or (
        isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind in "biuf"
    )


@dataclass(frozen=True, eq=False)
class _Call:
    """``fn`` with the arguments that are not arrays. ``settings`` holds None in place of the others."""

    fn: Callable[..., Any]
    structure: Any
    settings: tuple[Any, ...]

    def __call__(self, rng: np.random.Generator, arrays: Sequence[np.ndarray]) -> Any:
        # Copies, as a simulator may work in place.
        own = (np.array(a, float if a.dtype.kind == "f" else None)[()] for a in arrays)
        leaves = [next(own) if setting is None else setting for setting in self.settings]
        try:
            return self.fn(rng, *jax.tree.unflatten(self.structure, leaves))
        except StopIteration as stop:  # the generators that it would pass through cannot carry it
            raise RuntimeError(f"The BlackBox function raised {stop!r}") from stop


class BlackBox(Distribution):
    """The law of ``fn(rng, *params)``, where ``rng`` is a fresh ``numpy.random.Generator`` for each draw.

    It has no density, so it serves ``ts.simulate``, ``ts.train``, ``refine`` and NumPyro's ``Predictive``.

    Args:
        fn: Plain Python and NumPy. It should take all its randomness from ``rng``.
        params: Real numbers arrive as float64; integers, strings and other objects as they are. In a plate
            ``fn`` is called for each element, and an array whose first axis fits the plate is dealt out.
        shape: The shape of one result of ``fn``.
        iid: The rows of a result are independent draws of one distribution.
        support: The values that each entry can take. A discrete constraint gives integer draws.
        identity: Stands in for the digest of ``fn``, by which caches and estimators recognise it.
    """

    pytree_data_fields = ("params", "entries")
    pytree_aux_fields = ("call", "iid", "identity")

    def __init__(
        self,
        fn: Callable[..., Any],
        *params: Any,
        shape: int | Sequence[int] = (),
        iid: bool = False,
        support: constraints.Constraint = constraints.real,
        identity: str | None = None,
    ):
        if not callable(fn):
            raise ModelError(f"BlackBox takes a function fn(rng, *params) first, not {fn!r}.")
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if not all(isinstance(n, Integral) and n > 0 for n in sizes):
            raise ModelError(f"The shape of a BlackBox holds positive whole numbers, not {shape!r}.")
        leaves, structure = jax.tree.flatten(params)
        self.params = tuple(np.asarray(p) if isinstance(p, float) else p for p in leaves if _is_numeric(p))
        self.call = _Call(fn, structure, tuple(None if _is_numeric(leaf) else leaf for leaf in leaves))
        self.entries, self.iid = support, bool(iid)
        arguments = None, *jax.tree.unflatten(structure, self.call.settings)
        # If an array could tell the function its number of rows, an equal number may be a mere constant.
        counted = iid and sizes and not any(sizes[0] in p.shape for p in self.params)
        try:
            self.identity = identity or code_digest(fn, arguments, int(sizes[0]) if counted else None)
        except jax.errors.TracerArrayConversionError:
            raise ModelError(
                "The function of a BlackBox encloses a value that the model computes. "
                "Pass it as a parameter: BlackBox(fn, value, ...) calls fn(rng, value, ...)."
            ) from None
        super().__init__((), tuple(map(int, sizes)), validate_args=False)  # type: ignore[arg-type]

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        extra = self.event_dim - self.entries.event_dim
        return constraints.independent(self.entries, extra) if extra else self.entries

    @property
    def dtype(self) -> type:
        return int if self.entries.is_discrete else float

    def expand(self, batch_shape: Sequence[int]) -> "BlackBox":
        expanded = copy.copy(self)
        Distribution.__init__(expanded, tuple(batch_shape), self.event_shape)
        return expanded

    def _dealt_axes(self, shape: tuple[int, ...]) -> int:
        """How many of a parameter's first axes run along the plates."""
        batch = self.batch_shape
        for count in range(min(len(shape), len(batch)), 0, -1):
            pairs = list(zip(shape[:count], batch[-count:], strict=True))
            if all(own in (1, size) for own, size in pairs) and any(own == size for own, size in pairs):
                return count
        return 0

    @property
    def has_iid_rows(self) -> bool:
        """Are the entries along the first axis of a draw known to be i.i.d.?"""
        if not self.batch_shape:
            return self.iid
        shapes: list[tuple[int, ...]] = [p.shape for p in self.params]
        return not any(self._dealt_axes(s) == len(self.batch_shape) and s[0] > 1 for s in shapes)

    def draw(self, words: Sequence[int], params: Sequence[np.ndarray]) -> np.ndarray:
        """One draw on the host, from the seed ``words``, with NumPy arrays in place of ``self.params``."""
        dealt = [self._dealt_axes(p.shape) for p in params]
        spread = [
            np.broadcast_to(p, self.batch_shape + p.shape[k:]) for p, k in zip(params, dealt, strict=True)
        ]
        values: np.ndarray = np.empty(self.shape(), self.dtype)
        for number, index in enumerate(np.ndindex(self.batch_shape)):
            rng = np.random.default_rng([*words, number])
            values[index] = self._checked(self.call(rng, [p[*index, ...] for p in spread]))
        return values

    def _checked(self, result: Any) -> np.ndarray:
        array, shape = as_numbers(result), self.event_shape
        name = f"The BlackBox function {getattr(self.call.fn, '__name__', type(self.call.fn).__name__)}"
        if array is None:
            raise ModelError(
                f"{name} must return a regular array of real numbers with shape {shape}, not {result!r:.80}."
            )
        if not array.ndim and np.isnan(array):
            array = np.full(shape, np.nan)
        if array.shape != shape and not array.size == 1 == np.prod(shape):
            raise ModelError(
                f"{name} returned shape {array.shape}, but shape={shape} was declared. Change one of them."
            )
        if (
            self.dtype is int
            and array.dtype == float
            and not (np.isfinite(array) & (array == array.round())).all()
        ):
            raise ModelError(f"{name} must return whole numbers, as its support is {self.entries}.")
        return array.reshape(shape)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        def draws(words: np.ndarray, *params: np.ndarray) -> np.ndarray:
            values: np.ndarray = np.empty(words.shape[:-1] + sample_shape + self.shape(), self.dtype)
            last = None
            for index in np.ndindex(words.shape[:-1]):
                own = [np.asarray(p[index]) for p in params]
                # The rows that pad a batch repeat their neighbour.
                if last != (last := [a.tobytes() for a in (words[index], *own)]):
                    count = int(np.prod(sample_shape))
                    found = [self.draw([*words[index].tolist(), i], own) for i in range(count)]
                values[index] = np.reshape(found, sample_shape + self.shape())
            return values

        def remembering(*arrays: np.ndarray) -> np.ndarray:
            try:
                return draws(*arrays)
            except Exception as failure:
                callback_failures.append(failure)
                raise

        arrays = jax.random.key_data(key), *self.params
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return on_host(remembering, sample_shape + self.shape(), self.dtype, *arrays)
        return jnp.asarray(draws(*map(np.asarray, arrays)))

    def log_prob(self, value: Any) -> Any:
        raise NotImplementedError("a BlackBox can only be simulated, so it has no likelihood")
