"""Ready-made transforms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core import seeds
from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_count
from ts_ppl.matching import samples
from ts_ppl.matching.problems import center_and_spread


def _array(values: Any) -> Any:
    """Lists become arrays; NumPy input stays NumPy, and so keeps float64 outside ``match``."""
    traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    return jnp.asarray(values) if traced else np.asarray(values)


def shift(z: Any, offset: Any) -> Any:
    """``z + offset``, for a number or one offset per column."""
    return _array(z) + _array(offset)


def scale(z: Any, gain: Any) -> Any:
    """``z * gain``, for a number or one gain per column."""
    return _array(z) * _array(gain)


def matrix(z: Any, theta: Any) -> Any:
    """``theta @ z[j]`` for each row ``z[j]``: shapes ``(m, k)`` and ``(d, k)`` give ``(m, d)``."""
    return _array(z) @ _array(theta).T


def affine(z: Any, params: dict[str, Any]) -> Any:
    """``params["gain"]``, a number, one per column or a matrix, times ``z``, plus ``params["offset"]``."""
    gain = _array(params["gain"])
    return shift(matrix(z, gain) if gain.ndim == 2 else scale(z, gain), params["offset"])


class Neural:
    """A network for a transform of unknown form: ``match(x, z, network, network.init)``.

    It is a linear map plus one hidden layer. Many maps carry one distribution to another; between scalars
    only one of them increases, and by default that is the one found.

    Args:
        x, z: The samples, which set the network's input and output units.
        width: The number of hidden units.
        monotone: Keep the map increasing. By default true when ``x`` and ``z`` are both scalar.
        seed: For the starting weights.

    Attributes:
        init: Starting parameters, at which the map is nearly linear.
    """

    def __init__(
        self, x: Any, z: Any, *, width: int = 16, monotone: bool | None = None, seed: seeds.Seed = 0
    ) -> None:
        require_count("width", width, 1, 300)
        measured, reference = samples.read_measurements(x, "x"), samples.read(z, "z")
        reference = reference.reshape(len(reference), -1)
        inputs, outputs = reference.shape[1], measured.shape[1]
        self.monotone = inputs == outputs == 1 if monotone is None else monotone
        if self.monotone and not inputs == outputs == 1:
            raise DataError("A monotone network needs scalar x and z. Pass monotone=False.")
        self._shape = np.shape(x)[1:]
        self._input, self._output = (
            [part[0] for part in center_and_spread(values[None])] for values in (reference, measured)
        )
        rng = seeds.generator(seed)
        scaled = (reference - self._input[0]) / self._input[1]
        hidden = rng.normal(size=(inputs, width)) / np.sqrt(inputs)
        # Each unit starts to curve at its own quantile of the reference.
        knots = np.quantile(
            scaled if self.monotone else scaled @ hidden, (np.arange(width) + 0.5) / width, axis=0
        )
        self.init = {
            "hidden": hidden / 10 if self.monotone else hidden,
            "knots": knots[:, 0] if self.monotone else np.diag(knots).copy(),
            "output": np.full((width, 1), 0.3) if self.monotone else rng.normal(size=(width, outputs)) / 100,
            "linear": np.eye(inputs, outputs) * (0.5 if self.monotone else 1.0),
            "offset": np.zeros(outputs),
        }

    def __call__(self, z: Any, params: dict[str, Any]) -> Any:
        z = _array(z)
        xp = np if all(not isinstance(leaf, jax.Array) for leaf in (z, *params.values())) else jnp
        scaled = (z.reshape(len(z), -1) - self._input[0]) / self._input[1]
        hidden, output, linear = params["hidden"], params["output"], params["linear"]
        if self.monotone:
            units = xp.tanh(xp.exp(hidden) * (scaled - params["knots"]))
            output, linear = output**2, linear**2
        else:
            units = xp.tanh(scaled @ hidden - params["knots"])
        mapped = scaled @ linear + units @ output + params["offset"]
        return (self._output[0] + self._output[1] * mapped).reshape(len(z), *self._shape)
