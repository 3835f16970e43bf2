"""A transform's values and derivatives for a stack of problems: exact under JAX, by differences otherwise.

The engines take ``theta`` of shape ``(b, p)`` and inputs stacked along the same axis. They give values of
shape ``(b, m, d)``, Jacobians of shape ``(b, m, d, p)`` and gradients of shape ``(b, p)``.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl.matching.compiled import in_blocks

# Up to this many parameters the Jacobian is cheap, and one compiled function serves every request.
FORWARD_PARAMETERS = 16


class Automatic:
    """Derivatives of a function that JAX can trace."""

    precision = 1e-14

    def __init__(self, function: Callable[..., Any]) -> None:
        def linearize(theta: Any, *inputs: Any) -> tuple[Any, Any]:
            def column(tangent: Any) -> Any:
                return jax.jvp(lambda point: function(point, *inputs), (theta,), (tangent,))[1]

            columns = jax.lax.map(column, jnp.eye(len(theta)), batch_size=min(len(theta), 32))
            return function(theta, *inputs), jnp.moveaxis(columns, 0, -1)

        def pull_back(theta: Any, slope: Any, *inputs: Any) -> Any:
            return jax.vjp(lambda point: function(point, *inputs), theta)[1](slope)

        self._values = jax.jit(jax.vmap(lambda *args: (function(*args),)))
        self._linearize = jax.jit(jax.vmap(linearize))
        self._pull_back = jax.jit(jax.vmap(pull_back))

    def values(self, block: int, theta: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        function = self._linearize if theta.shape[1] <= FORWARD_PARAMETERS else self._values
        return in_blocks(function, block, theta, *inputs)[0]

    def linearize(self, block: int, theta: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        return in_blocks(self._linearize, block, theta, *inputs)

    def pull_back(self, block: int, theta: np.ndarray, slope: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        return in_blocks(self._pull_back, block, theta, slope, *inputs)[0]


def bucket(rows: int) -> int:
    """The power of two that ``rows`` rounds up to."""
    return 1 << (rows - 1).bit_length()


class Padded:
    """Runs samples of any length through a function compiled for their bucket, by repeating their rows."""

    precision = Automatic.precision

    def __init__(self, engine: Automatic, rows: int) -> None:
        self._engine, self._rows = engine, rows

    def _pad(self, inputs: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        return [array[:, np.arange(bucket(self._rows)) % self._rows] for array in inputs]

    def values(self, block: int, theta: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        return self._engine.values(block, theta, *self._pad(inputs))[:, : self._rows]

    def linearize(self, block: int, theta: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        return [part[:, : self._rows] for part in self._engine.linearize(block, theta, *self._pad(inputs))]

    def pull_back(self, block: int, theta: np.ndarray, slope: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        slope = np.pad(slope, [(0, 0), (0, bucket(self._rows) - self._rows), (0, 0)])
        return self._engine.pull_back(block, theta, slope, *self._pad(inputs))


class Differences:
    """Derivatives of a function written with NumPy, SciPy or Python control flow."""

    precision = 1e-11

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def values(self, block: int, theta: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        return np.stack([self._call(*problem) for problem in zip(theta, *inputs, strict=True)])

    def linearize(self, block: int, theta: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        values = self.values(block, theta, *inputs)
        jacobian = np.empty((*values.shape, theta.shape[1]))
        for row, index in np.ndindex(theta.shape):
            samples = [array[row] for array in inputs]
            jacobian[row, ..., index] = self._column(theta[row], samples, index, values[row])
        return [values, jacobian]

    def _call(self, theta: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        # Copies, because a NumPy transform may write into its arguments.
        with jax.enable_x64(True):
            return np.asarray(self._function(theta.copy(), *(array.copy() for array in inputs)), np.float64)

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
            change, bend = np.abs(high - low).max(), np.abs(high + low - 2 * value).max()
            if column is not None and not bend <= 1e-3 * change + 1e-14 * size:
                break
            column = (high - low) / (above[index] - below[index])
            if change > 1e-3 * size:
                break
            step *= 1e3
        return column


Engine = Automatic | Padded | Differences
