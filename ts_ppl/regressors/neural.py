"""A network as one step of a rule, and what it is trained to minimise."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl.descent import Schedule, Weights, dense, descend, initial_weights, perceptron
from ts_ppl.errors import ModelError
from ts_ppl.labels import unflatten
from ts_ppl.losses import Loss, Separable, Squared
from ts_ppl.regressors.algebra import Scaler
from ts_ppl.regressors.base import Examples, Guess, Inputs, Rule, Step, Task
from ts_ppl.regressors.frame import Chart
from ts_ppl.seeds import generator


def _heads(weights: Weights, features: Any, count: int, xp: Any) -> list[Any]:
    """The shift of the centre, the log of the scale, and any shift of the point, in units of the old scale."""
    outputs = dense(weights[-1], perceptron(weights[:-1], features, xp))
    return xp.split(outputs, outputs.shape[1] // count, axis=1)


@dataclass(frozen=True)
class _Risk:
    """A Gaussian likelihood for the centre and scale, plus the user's loss for the point.

    The loss is divided by its typical size for each data set. That depends on the data alone, so it leaves
    the minimiser where it is.
    """

    loss: Loss
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    bounds: tuple[tuple[float, ...], tuple[float, ...]]
    point_only: bool

    def __call__(self, weights: Weights, features: Any, errors: Any, importance: Any, *guess: Any) -> Any:
        heads = _heads(weights, features, errors.shape[1], jnp)
        shift, log_scale = (jnp.zeros_like(errors),) * 2 if self.point_only else heads[:2]
        squares = jnp.square((errors - shift) * jnp.exp(-log_scale))
        # Quadratic to ten sds and linear beyond, so that one wild simulation cannot wreck a step.
        total = (log_scale + 100 * (jnp.sqrt(1 + squares / 100) - 1)).mean(1)
        if guess:
            centre, scale = guess
            shift, spread = jax.lax.stop_gradient((shift, jnp.exp(log_scale)))
            moved = scale * (shift + spread * heads[-1])
            total += jax.vmap(self._relative_loss)(centre, moved, scale * errors, scale * spread)
        return (importance * total).mean()

    def _relative_loss(self, centre: Any, moved: Any, error: Any, spread: Any) -> Any:
        if isinstance(self.loss, Separable):
            typical = (self.loss.of_error(spread) + self.loss.of_error(-spread)) / 2
            return (self.loss.of_error(moved - error) / typical).mean()
        low, high = (np.array(end) for end in self.bounds)

        def between(estimate: Any, truth: Any) -> Any:
            inside = [jnp.clip(v, low + 1e-3 * spread, high - 1e-3 * spread) for v in (estimate, truth)]
            # The gradient passes through the clip, so that an estimate outside the bounds can come back.
            estimate += jax.lax.stop_gradient(inside[0] - estimate)
            return self.loss(*(unflatten(v, dict(self.shapes)) for v in (estimate, inside[1])))

        steps = jnp.concatenate([jnp.diag(spread), -jnp.diag(spread)])
        typical = jnp.abs(
            jax.vmap(lambda step: between(centre + step, centre))(steps) - between(centre, centre)
        )
        truth = centre + error
        return (between(centre + moved, truth) - between(truth, truth)) / (typical.sum() / 2 + 1e-150)


@dataclass(frozen=True, eq=False)
class Encoder:
    """The network's inputs: the guess so far and the summaries, scaled and squashed."""

    chart: Chart
    scale_scaler: Scaler
    core_scaler: Scaler

    def __call__(self, inputs: Inputs, guess: Guess) -> np.ndarray:
        parts = self.chart.position(guess), self.scale_scaler.squashed(np.log(guess.scale))
        return np.concatenate([*parts, self.core_scaler.squashed(inputs.core)], axis=1)

    @classmethod
    def fit(cls, rule: Rule, inputs: Inputs, guess: Guess) -> "Encoder":
        return cls(Chart.fit(guess, rule.link, 1), Scaler.fit(np.log(guess.scale)), Scaler.fit(inputs.core))


@dataclass(frozen=True, eq=False)
class Neural(Step):
    encoder: Encoder
    weights: tuple[np.ndarray, ...]
    point_only: bool

    @property
    def description(self) -> str:
        return "network" if len(self.weights) > 1 else "linear shift for the loss"

    def apply(self, inputs: Inputs, guess: Guess) -> Guess:
        heads = _heads(list(self.weights), self.encoder(inputs, guess), guess.centre.shape[1], np)
        centre, scale = guess.centre, guess.scale
        if not self.point_only:
            centre, scale = centre + scale * heads[0], scale * np.exp(np.clip(heads[1], -20, 20))
        return Guess(centre, scale, centre if len(heads) == 2 else centre + scale * heads[-1])


def check_loss(loss: Loss, shapes: dict[str, tuple[int, ...]]) -> None:
    values = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    try:
        shape = jax.eval_shape(lambda a, b: jnp.asarray(loss(a, b)), values, values).shape
    except (KeyError, TypeError, ValueError) as failure:
        raise ModelError(
            f"The loss failed on parameters {list(shapes)} ({type(failure).__name__}: {failure}). "
            "Write loss(estimate, truth) on two dicts of these parameters, with jax.numpy."
        ) from failure
    if shape:
        raise ModelError(f"The loss must return one number, not an array of shape {shape}. Sum it.")


def with_network(
    rule: Rule, task: Task, hidden: list[int], schedule: Schedule, point_only: bool = False
) -> Rule:
    """``rule`` and a network after it. With ``point_only``, the centre and scale stay as they are."""
    guess = rule.predict(task.training.inputs)
    encoder = Encoder.fit(rule, task.training.inputs, guess)
    has_point = task.loss != Squared()

    def arrays(examples: Examples, guess: Guess) -> list[np.ndarray]:
        pieces = [slice(i, i + 4096) for i in range(0, len(examples), 4096)]
        features = np.concatenate([encoder(examples.inputs.take(rows), guess.take(rows)) for rows in pieces])
        errors = np.clip((examples.targets - guess.centre) / guess.scale, -1e3, 1e3).astype(np.float32)
        return [features, errors, examples.weights.astype(np.float32), *(guess[:2] if has_point else ())]

    training = arrays(task.training, guess)
    held = task.limited(8192).held_out
    rng = generator(task.seed, 6)
    outputs = len(task.low) * (1 if point_only else 2 + has_point)
    weights = initial_weights(rng, [training[0].shape[1], *hidden, outputs])
    risk = _Risk(task.loss, tuple(task.shapes.items()), (tuple(task.low), tuple(task.high)), point_only)
    weights = descend(risk, weights, training, arrays(held, rule.predict(held.inputs)), schedule, rng)
    return rule.then(Neural(encoder, tuple(weights), point_only))
