"""Small networks and the gradient descent that trains them.

The optimiser is SOAP (Vyas and others, 2024): Adam in the eigenbasis of each layer's gradient covariance. On
these precise regressions it reaches a lower risk than Adam in the same time. The eigenvectors are refreshed
on the host between runs of the one compiled loop, which keeps compilation short.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.errors import FitError
from ts_ppl._core.progress import progress

Weights = list[Any]  # one matrix per layer; its last row is the bias
Arrays = Sequence[Any]  # with a row for each example
# Equal objectives share compiled code, so one holds a user's function only as a ``Traced``.
Objective = Callable[[Weights, Arrays], Any]
_ROUND, _CHECK_EVERY = 25, 4
_MOMENTUM, _MEMORY, _CLIP = 0.9, 0.99, 2.0


def initial_weights(rng: np.random.Generator, widths: Sequence[int], last_is_zero: bool = True) -> Weights:
    weights = [
        np.vstack([rng.normal(size=(a, b)) / max(a, 1) ** 0.5, np.zeros(b)]) for a, b in pairwise(widths)
    ]
    weights[-1] *= not last_is_zero
    return [matrix.astype(np.float32) for matrix in weights]


def dense(matrix: Any, values: Any) -> Any:
    return values @ matrix[:-1] + matrix[-1]


def silu(values: Any, xp: Any) -> Any:
    half = 0.5 * values
    gate = xp.tanh(half)
    gate += 1
    gate *= half
    return gate


def perceptron(weights: Weights, values: Any, xp: Any) -> Any:
    """SiLU layers, residual after the first. ``xp`` is NumPy or jax.numpy."""
    for i, matrix in enumerate(weights):
        activation = silu(dense(matrix, values), xp)
        values = values + activation if i else activation
    return values


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int | None  # None for the full batch
    learning_rate: float
    weight_decay: float = 0.01
    patience: int = 4  # checks, 100 steps apart, that may show overfitting before training stops
    remedy: str = "Narrow the priors, or choose another summary."  # what the user can do if it diverges


class _SoapState(NamedTuple):
    weights: Weights
    momentum: Weights
    variance: Weights
    left: Weights
    right: Weights
    steps: Any


# The lower level compiles a quarter sooner, and runs as fast.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 1})
def _run(objective: Objective, state: _SoapState, bases: Any, whole: Arrays | None, steps: Any) -> Any:
    """A round of ``steps``, which are each one's batch (None for the ``whole``), rate and weight decay."""

    def step(state: _SoapState, current: Any) -> tuple[_SoapState, Any]:
        batch, rate, decay = current
        value, gradients = jax.value_and_grad(objective)(state.weights, batch or whole)
        shrink = jnp.maximum(jnp.sqrt(sum(jnp.square(g).sum() for g in gradients)) / _CLIP, 1)
        count, layers = state.steps + 1, []
        for gradient, (u, v), weights, momentum, variance, left, right in zip(
            gradients, bases, *state[:5], strict=True
        ):
            gradient = gradient / shrink
            momentum = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradient
            variance = _MEMORY * variance + (1 - _MEMORY) * jnp.square(u.T @ gradient @ v)
            spread = jnp.sqrt(variance / (1 - _MEMORY**count)) + 1e-8
            move = (u.T @ momentum @ v) / (1 - _MOMENTUM**count) / spread
            weights = weights - rate * (u @ move @ v.T + decay * weights)
            left, right = _MEMORY * left + gradient @ gradient.T, _MEMORY * right + gradient.T @ gradient
            layers.append((weights, momentum, variance, left, right))
        return _SoapState._make([*map(list, zip(*layers, strict=True)), count]), value

    return jax.lax.scan(step, state, steps)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(objective: Objective, weights: Weights, arrays: Arrays) -> Any:
    return objective(weights, arrays)


def _rebased(state: _SoapState, bases: list[Any]) -> tuple[_SoapState, list[Any]]:
    """Fresh eigenvectors, with Adam's variances carried over to them."""
    fresh = [
        tuple(np.linalg.eigh(np.asarray(g))[1] for g in pair)
        for pair in zip(state.left, state.right, strict=True)
    ]
    variance = [
        np.square(u.T @ old_u) @ np.asarray(values) @ np.square(old_v.T @ v)
        for (u, v), (old_u, old_v), values in zip(fresh, bases, state.variance, strict=True)
    ]
    return state._replace(variance=variance), fresh


def _batches(rng: np.random.Generator, arrays: Arrays, size: int | None) -> Iterator[tuple[Any, Any]]:
    """For each round, the whole data or else its steps' batches, from shuffled passes over the data.

    Batches are gathered on the host, so that one compiled loop serves any number of examples.
    """
    order, count = np.zeros(0, np.int32), len(arrays[0])
    while size is not None and size < count:
        while len(order) < _ROUND * size:
            order = np.concatenate([order, rng.permutation(count).astype(np.int32)])
        yield None, [array.take(order[: _ROUND * size].reshape(_ROUND, size), 0) for array in arrays]
        order = order[_ROUND * size :]
    yield from repeat((jax.device_put(arrays), None))


def descend(
    objective: Objective,
    weights: Weights,
    data: tuple[Arrays, Arrays],
    schedule: Schedule,
    rng: np.random.Generator,
    on_host: Objective | None = None,
) -> Weights:
    """The weights of least held-out objective along a descent. ``data`` is for training, then held out.

    ``on_host`` scores the held-out data in NumPy, which saves a compilation.
    """

    def evaluate(weights: Weights) -> float:
        if on_host:
            return float(on_host([np.asarray(matrix) for matrix in weights], data[1]))
        return float(_evaluate(objective, weights, data[1]))

    rounds = -(-schedule.steps // _ROUND)
    steps = np.arange(rounds * _ROUND)
    warm_up = np.minimum((steps + 1) / min(50, schedule.steps / 4), 1)
    rates = warm_up * np.clip((1 - steps / schedule.steps) / 0.8, 0, 1)
    rates = (schedule.learning_rate * rates).astype(np.float32).reshape(rounds, _ROUND)
    decays = np.full(_ROUND, schedule.weight_decay, np.float32)
    bases = [tuple(np.eye(size, dtype=np.float32) for size in matrix.shape) for matrix in weights]
    zeros = [np.zeros_like(matrix) for matrix in weights]
    state = _SoapState(
        weights, zeros, zeros, [0 * u for u, _ in bases], [0 * v for _, v in bases], np.float32(0)
    )
    batches = _batches(rng, data[0], schedule.batch_size)
    with jax.enable_x64(True), progress("Training the network", schedule.steps, "steps") as bar:
        start = best = evaluate(weights)
        best_fit, recent, worse = np.inf, [], 0
        for i in range(rounds):
            whole, by_step = next(batches)
            state, values = _run(objective, state, bases, whole, (by_step, rates[i], decays))
            recent.append(float(np.median(values)))
            if not (np.isfinite(state.right[0]).all() and recent[-1] < start + 10):
                raise FitError(
                    f"The network diverged by step {(i + 1) * _ROUND}: its loss went from {start:.3g} to "
                    f"{recent[-1]:.3g}. {schedule.remedy}"
                )
            state, bases = _rebased(state, bases)
            bar.update(_ROUND)
            if (i + 1) % _CHECK_EVERY == 0 or i < _CHECK_EVERY or i + 1 == rounds:
                score = evaluate(state.weights)
                fit, recent = float(np.mean(recent)), []
                if score < best + 0.002:  # of near equals, the later has had a lower rate and is less noisy
                    best, best_fit, weights, worse = min(score, best), fit, state.weights, 0
                # While the rate is high the score wanders, so only a rise against a better fit counts.
                worse += bool(i >= _CHECK_EVERY and score > best + 0.02 and fit < best_fit - 0.02)
                if worse >= schedule.patience:
                    break
    return [np.asarray(matrix) for matrix in weights]
