"""Kernels and their sums over all pairs, in memory linear in the sample sizes."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.linalg.blas import dtbsv

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_choice
from ts_ppl._jax.tracing import Traced
from ts_ppl.matching.derivatives import in_blocks, trace_differentiable
from ts_ppl.matching.problems import project, slice_directions

MAX_PAIRS = 10**10
_PAIRS_PER_BLOCK = 2**17


class KernelSums(NamedTuple):
    """``totals[:, 0]`` sums K(x, y) over all pairs and ``totals[:, 1]`` sums K(y, y'), diagonal included.

    ``slopes``, of shape ``(b, 2, m, d)``, holds their derivatives in ``y``.
    """

    totals: np.ndarray
    slopes: np.ndarray


class Kernel(abc.ABC):
    """A symmetric positive-definite kernel on points that are already divided by the bandwidth."""

    @abc.abstractmethod
    def sums(self, x: np.ndarray, y: np.ndarray) -> KernelSums:
        """The sums for stacked samples of shapes ``(b, n, d)`` and ``(b, m, d)``."""

    def bandwidth(self, columns: int) -> float:
        """The default bandwidth, in robust standard deviations of the measurements."""
        return 1.5 * np.sqrt(columns)


@dataclass(frozen=True)
class Laplace(Kernel):
    """``exp(-|a - b|)``, summed exactly in O((n + m) log(n + m)) for scalar data.

    For vector data it is averaged over fixed one-dimensional projections, which keeps that cost.
    ``sliced=False`` takes the Euclidean distance instead, at a cost of O((n + m) m).
    """

    sliced: bool = True

    def bandwidth(self, columns: int) -> float:
        return 2.0 if self.sliced else 2.0 * np.sqrt(columns)

    def sums(self, x: np.ndarray, y: np.ndarray) -> KernelSums:
        if x.shape[2] > 1 and not self.sliced:
            return _sum_pairs(_euclidean_laplace, x, y)
        directions = slice_directions(x.shape[2])
        totals, slopes = np.zeros((len(y), 2)), np.zeros((len(y), 2, *y.shape[1:]))
        for direction in directions.T:
            line = _sum_on_line(*(project(points, direction[:, None])[..., 0] for points in (x, y)))
            totals += line.totals / directions.shape[1]
            slopes += line.slopes * (direction / directions.shape[1])
        return KernelSums(totals, slopes)


@dataclass(frozen=True)
class Gaussian(Kernel):
    """``exp(-|a - b|^2 / 2)``."""

    def sums(self, x: np.ndarray, y: np.ndarray) -> KernelSums:
        return _sum_pairs(_gaussian, x, y)


@dataclass(frozen=True)
class FunctionKernel(Kernel):
    """``function(a, b)`` on two single points, written with ``jax.numpy``.

    The points are scalars, or vectors of shape ``(d,)``, centred and divided by the bandwidth.
    """

    function: Callable[[Any, Any], Any]
    _by_columns: dict[int, Traced] = field(default_factory=dict, compare=False)

    def sums(self, x: np.ndarray, y: np.ndarray) -> KernelSums:
        def on_vectors(a: Any, b: Any) -> Any:
            return jnp.reshape(self.function(a[0], b[0]) if len(a) == 1 else self.function(a, b), ())

        columns = x.shape[2]
        if columns not in self._by_columns:
            try:
                self._by_columns[columns] = trace_differentiable(on_vectors, (columns,), (columns,))
            except Exception as error:
                raise ModelError(
                    f"kernel(a, b) failed on two single points ({type(error).__name__}). Write it with "
                    "jax.numpy, and return one number."
                ) from error
        return _sum_pairs(self._by_columns[columns], x, y)


def as_kernel(kernel: str | Kernel | Callable[[Any, Any], Any]) -> Kernel:
    """The kernel that a name, an object or a function stands for."""
    if isinstance(kernel, Kernel):
        return kernel
    if callable(kernel) and not isinstance(kernel, type):
        return FunctionKernel(kernel)
    require_choice("kernel", kernel, ("laplace", "gaussian"), otherwise="a Kernel or a function")
    return Laplace() if kernel == "laplace" else Gaussian()


def _sum_on_line(x: np.ndarray, y: np.ndarray) -> KernelSums:
    """Laplace sums by one sort and the running sums s[i] = weight[i] + exp(-gap[i]) s[i - 1].

    That recurrence is a bidiagonal system, which BLAS solves for the whole stack in one pass. Only gaps
    enter it, so nothing overflows however far apart the points lie.
    """
    count, size = y.shape
    pooled = np.concatenate([y, x], axis=1)
    order = np.argsort(pooled, axis=1)
    from_y = (order < size).ravel()
    band = np.zeros((*pooled.shape, 2))
    band[:, :-1, 1] = -np.exp(-np.diff(np.take_along_axis(pooled, order, axis=1), axis=1))
    band = band.reshape(-1, 2).T
    y_ranks = np.flatnonzero(from_y)
    y_rows = order.ravel()[y_ranks].reshape(count, size)
    totals, slopes = np.empty((count, 2)), np.empty((count, 2, size))
    for within_y, members in enumerate((~from_y, from_y)):
        weights = members.astype(np.float64)
        below, above = (
            dtbsv(1, band, weights, lower=1, trans=backwards, diag=1)[y_ranks].reshape(count, size)
            for backwards in (0, 1)
        )
        totals[:, within_y] = (below + above).sum(axis=1) - within_y * size
        np.put_along_axis(slopes[:, within_y], y_rows, (1 + within_y) * (above - below), axis=1)
    return KernelSums(totals, slopes[..., None])


@jax.jit
def _pair_sums(function: Traced | Partial, xs: Any, ys: Any) -> tuple[Any, Any]:
    """The sums over all pairs, holding one block of rows at a time."""

    def one_problem(x: Any, y: Any) -> tuple[Any, Any]:
        def against(point: Any, others: Any) -> tuple[Any, Any]:
            values, slopes = jax.vmap(jax.value_and_grad(function), (None, 0))(point, others)
            # A kernel of a distance has no derivative where two points meet.
            return values.sum(), jnp.where(jnp.isfinite(slopes), slopes, 0.0).sum(axis=0)

        def one_row(point: Any) -> tuple[Any, Any]:
            (cross, cross_slope), (within, within_slope) = against(point, x), against(point, y)
            return jnp.stack([cross, within]), jnp.stack([cross_slope, 2 * within_slope])

        rows = min(len(y), max(_PAIRS_PER_BLOCK // (x.size + y.size), 1))
        totals, slopes = jax.lax.map(one_row, y, batch_size=rows)
        return totals.sum(axis=0), slopes.swapaxes(0, 1)

    return jax.vmap(one_problem)(xs, ys)


def _sum_pairs(function: Traced | Partial, x: np.ndarray, y: np.ndarray) -> KernelSums:
    pairs = (x.shape[1] + y.shape[1]) * y.shape[1]
    if pairs > MAX_PAIRS:
        raise DataError(
            f"This kernel would sum {pairs:,} pairs at each step; the limit is {MAX_PAIRS:,}. Use the "
            "default Laplace kernel, whose cost is nearly linear, or pass subsamples."
        )
    return KernelSums(*in_blocks(functools.partial(_pair_sums, function), 1 if pairs > 4096 else 64, x, y))


_gaussian = Partial(lambda a, b: jnp.exp(-0.5 * jnp.sum((a - b) ** 2)))
_euclidean_laplace = Partial(lambda a, b: jnp.exp(-jnp.sqrt(jnp.sum((a - b) ** 2))))
