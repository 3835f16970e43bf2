"""A transform's values and derivatives for a stack of problems: exact under JAX, by differences otherwise.

The engines take ``theta`` of shape ``(b, p)`` and inputs stacked along the same axis. They give values of
shape ``(b, m, d)``, Jacobians of shape ``(b, m, d, p)`` and gradients of shape ``(b, p)``.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.arrays import padded_rows
from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl._jax.tracing import Traced, trace

# Up to this many parameters the Jacobian is cheap, and one compiled function serves every request.
FORWARD_PARAMETERS = 16


def trace_differentiable(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Traced:
    """``function`` of float64 arrays. Raises unless JAX can differentiate it in its first argument."""
    with jax.enable_x64(True):
        examples = [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes]
        traced = trace(function, *examples)
        # A callback traces but has no derivative; the caller must learn that now.
        _derivative.eval_shape(traced, examples[0], *examples)
    return traced


def in_blocks(function: Callable[..., Any], block: int, *arrays: np.ndarray) -> list[np.ndarray]:
    """The outputs of a batched function, run on ``block`` rows at a time so that it sees one shape."""
    count = len(arrays[0])
    pieces = []
    with jax.enable_x64(True):
        for first in range(0, count, block):
            rows = slice(first, first + block) if first + block <= count else padded_rows(first, count, block)
            pieces.append([np.asarray(output) for output in function(*(array[rows] for array in arrays))])
    return [np.concatenate(outputs)[:count] for outputs in zip(*pieces, strict=True)]


@jax.jit
def _derivative(function: Traced, tangent: Any, theta: Any, *inputs: Any) -> Any:
    return jax.jvp(lambda point: function(point, *inputs), (theta,), (tangent,))[1]


def _for_stacks(one_problem: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for stacked arguments. The traced function is an argument, so equal ones compile once."""

    def run(function: Traced, *stacks: Any) -> Any:
        return with_exact_callbacks(jax.vmap(functools.partial(one_problem, function)))(*stacks)

    return jax.jit(run)


@_for_stacks
def _values(function: Traced, theta: Any, *inputs: Any) -> tuple[Any]:
    return (function(theta, *inputs),)


@_for_stacks
def _linearize(function: Traced, theta: Any, *inputs: Any) -> tuple[Any, Any]:
    def column(tangent: Any) -> Any:
        return _derivative(function, tangent, theta, *inputs)

    columns = jax.lax.map(column, jnp.eye(len(theta)), batch_size=min(len(theta), 32))
    return function(theta, *inputs), jnp.moveaxis(columns, 0, -1)


@_for_stacks
def _pull_back(function: Traced, theta: Any, slope: Any, *inputs: Any) -> tuple[Any]:
    return jax.vjp(lambda point: function(point, *inputs), theta)[1](slope)


@dataclass(frozen=True)
class Autodiff:
    """Derivatives of a function that JAX has traced.

    Attributes:
        block: The number of problems in each compiled call.
        padding: How many more rows the function was traced for than the inputs have.
    """

    function: Traced
    block: int
    padding: int
    precision = 1e-14

    def values(self, theta: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
        compiled = _linearize if theta.shape[1] <= FORWARD_PARAMETERS else _values
        return self._unpad(self._run(compiled, theta, *map(self._pad, inputs))[0])

    def linearize(self, theta: np.ndarray, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._unpad(part) for part in self._run(_linearize, theta, *map(self._pad, inputs))]

    def pull_back(self, theta: np.ndarray, slope: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
        slope = np.pad(slope, [(0, 0), (0, self.padding), (0, 0)])
        return self._run(_pull_back, theta, slope, *map(self._pad, inputs))[0]

    def _run(self, compiled: Callable[..., Any], *stacks: np.ndarray) -> list[np.ndarray]:
        return in_blocks(functools.partial(compiled, self.function), self.block, *stacks)

    def _pad(self, stack: np.ndarray) -> np.ndarray:
        rows = stack.shape[1]
        return stack[:, padded_rows(0, rows, rows + self.padding)] if self.padding else stack

    def _unpad(self, stack: np.ndarray) -> np.ndarray:
        return stack[:, : stack.shape[1] - self.padding]


@dataclass(frozen=True)
class FiniteDifferences:
    """Derivatives of a function written with NumPy, SciPy or Python control flow."""

    function: Callable[..., Any]
    precision = 1e-11

    def values(self, theta: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack([self._call(*problem) for problem in zip(theta, *inputs, strict=True)])

    def linearize(self, theta: np.ndarray, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self.values(theta, inputs)
        jacobian = np.empty((*values.shape, theta.shape[1]))
        for row, index in np.ndindex(theta.shape):
            samples = [array[row] for array in inputs]
            jacobian[row, ..., index] = self._column(theta[row], samples, index, values[row])
        return [values, jacobian]

    def _call(self, theta: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        # Copies, because a NumPy transform may write into its arguments.
        with jax.enable_x64(True):
            return np.asarray(self.function(theta.copy(), *(array.copy() for array in inputs)), np.float64)

    def _column(self, theta: np.ndarray, inputs: list[np.ndarray], index: int, value: np.ndarray) -> Any:
        """A central difference over the widest step on which the function is still straight.

        A parameter's size says little about its scale: an offset may be 0 beside data near 1e9.
        """
        size = np.abs(value).max()
        step = np.zeros_like(theta)
        step[index] = 1e-12 * (abs(theta[index]) or 1e-9)
        column = None
        for _ in range(16):
            above, below = theta + step, theta - step
            high, low = self._call(above, *inputs), self._call(below, *inputs)
            change, curvature = np.abs(high - low).max(), np.abs(high + low - 2 * value).max()
            if column is not None and not curvature <= 1e-3 * change + 1e-14 * size:
                break
            column = (high - low) / (above[index] - below[index])
            if change > 1e-3 * size:
                break
            step *= 1e3
        return column
