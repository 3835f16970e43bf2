"""Any NumPy function as a distribution that can be drawn from."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import ModelError
from ts_ppl._jax.callbacks import on_host

NUM_EXAMPLES = 4


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | float) or (
        isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind in "biuf"
    )


class Example(NamedTuple):
    """One call of a black box, which can be made again to see whether the box still does the same."""

    seed: list[int]
    params: list[np.ndarray]
    result: np.ndarray


@dataclass(frozen=True, eq=False)
class _Call:
    """``fn`` with the arguments that are not arrays. ``settings`` holds None in place of the others.

    Attributes:
        examples: The latest calls.
        failures: Exceptions that were raised inside compiled code, of which JAX keeps only the text.
    """

    fn: Callable[..., Any]
    structure: Any
    settings: tuple[Any, ...]
    examples: deque[Example] = field(default_factory=lambda: deque(maxlen=NUM_EXAMPLES), compare=False)
    failures: deque[Exception] = field(default_factory=lambda: deque(maxlen=1), compare=False)

    def __call__(self, rng: np.random.Generator, arrays: Sequence[np.ndarray]) -> Any:
        # Copies, as a simulator may work in place.
        copies = (np.array(a, float if a.dtype.kind == "f" else None)[()] for a in arrays)
        leaves = [next(copies) if setting is None else setting for setting in self.settings]
        try:
            return self.fn(rng, *jax.tree.unflatten(self.structure, leaves))
        except StopIteration as stop:  # the generators that it would pass through cannot carry it
            raise RuntimeError(f"The BlackBox function raised {stop!r}") from stop


class BlackBox(Distribution):
    """The distribution of ``fn(rng, *params)``, with a fresh ``numpy.random.Generator`` for each draw.

    It has no density, so it serves what simulates: ``ts.train``, ``ts.posterior``, ``Predictive``.

    Args:
        fn: Plain Python and NumPy. It should take all its randomness from ``rng``.
        params: Real numbers arrive as float64; integers, strings and other objects as they are. In a plate
            ``fn`` is called for each element, and an array whose first axis fits the plate is dealt out.
        shape: The shape of one result of ``fn``.
        iid: The rows of a result are independent draws of one distribution.
        support: The values that each entry can take. A discrete constraint gives integer draws.
        identity: A name by which caches and estimators recognise ``fn``, in place of a few seeded calls.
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
        self.entries, self.iid, self.identity = support, bool(iid), identity
        super().__init__((), tuple(map(int, sizes)), validate_args=False)  # type: ignore[arg-type]

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        extra = self.event_dim - self.entries.event_dim
        return constraints.independent(self.entries, extra) if extra else self.entries

    @property
    def dtype(self) -> type:
        return int if self.entries.is_discrete else float

    @property
    def settings(self) -> str:
        """The whole numbers and the strings among the parameters, as text."""
        return repr([setting for setting in self.call.settings if isinstance(setting, Integral | str)])

    def expand(self, batch_shape: Sequence[int]) -> "BlackBox":
        expanded = copy.copy(self)
        Distribution.__init__(expanded, tuple(batch_shape), self.event_shape)
        return expanded

    def _dealt_axes(self, shape: tuple[int, ...]) -> int:
        """How many of a parameter's first axes run along the plates."""
        batch = self.batch_shape
        for count in range(min(len(shape), len(batch)), 0, -1):
            pairs = list(zip(shape[:count], batch[-count:], strict=True))
            if all(size in (1, plate) for size, plate in pairs) and any(
                size == plate for size, plate in pairs
            ):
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
            seed, dealt_out = [*words, number], [p[*index, ...] for p in spread]
            values[index] = self.result(seed, dealt_out)
            self.call.examples.append(Example(seed, dealt_out, values[*index, ...]))
        return values

    def result(self, seed: list[int], params: Sequence[np.ndarray]) -> np.ndarray:
        """One checked call of the function."""
        result = self.call(np.random.default_rng(seed), params)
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
                arrays = [np.asarray(p[index]) for p in params]
                # The rows that pad a batch repeat their neighbour.
                if last != (last := [a.tobytes() for a in (words[index], *arrays)]):
                    count = int(np.prod(sample_shape))
                    drawn = [self.draw([*words[index].tolist(), i], arrays) for i in range(count)]
                values[index] = np.reshape(drawn, sample_shape + self.shape())
            return values

        def remembering(*arrays: np.ndarray) -> np.ndarray:
            try:
                return draws(*arrays)
            except Exception as failure:
                self.call.failures.append(failure)
                raise

        arrays = jax.random.key_data(key), *self.params
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return on_host(remembering, sample_shape + self.shape(), self.dtype, *arrays)
        return jnp.asarray(draws(*map(np.asarray, arrays)))

    def log_prob(self, value: Any) -> Any:
        raise NotImplementedError("a BlackBox can only be simulated, so it has no likelihood")


def boxes_in(tree: Any) -> list[BlackBox]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, BlackBox))
    return [leaf for leaf in leaves if isinstance(leaf, BlackBox)]
