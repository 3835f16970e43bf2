"""A network as one step of a rule, and what it is trained to minimise."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import unflatten
from ts_ppl._core.seeds import generator
from ts_ppl._core.threads import in_threads
from ts_ppl._jax.descent import Objective, Schedule, Weights, dense, descend, initial_weights, perceptron
from ts_ppl.losses import Loss, Separable, Squared
from ts_ppl.regressors.algebra import Scaler
from ts_ppl.regressors.base import Examples, Guess, Inputs, Rule, Step, Task, pieces
from ts_ppl.regressors.coordinates import Chart


def _outputs(weights: Weights, features: Any, xp: Any) -> Any:
    return dense(weights[-1], perceptron(weights[:-1], features, xp))


def _gaussian_risk(weights: Weights, features: Any, errors: Any, importance: Any) -> Any:
    """For outputs that shift the centre and stretch the scale, in units of the old scale."""
    shift, log_scale = jnp.split(_outputs(weights, features, jnp), 2, axis=1)
    squares = (jnp.square(errors - shift) + 1e-8) * jnp.exp(-2 * log_scale)
    # Quadratic to ten sds and linear beyond, so that one wild simulation cannot wreck a step.
    return importance @ (log_scale + 100 * (jnp.sqrt(1 + squares / 100) - 1)).mean(1) / len(errors)


@dataclass(frozen=True)
class _PointRisk:
    """The user's loss, for outputs that shift the point from the centre.

    The loss is divided by its typical size for each data set. That depends on the data alone, so it leaves
    the minimiser where it is.
    """

    loss: Loss
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    bounds: tuple[tuple[float, ...], tuple[float, ...]]

    def __call__(
        self, weights: Weights, features: Any, errors: Any, importance: Any, centre: Any, scale: Any
    ) -> Any:
        moved = scale * _outputs(weights, features, jnp)
        return (importance * jax.vmap(self._relative_loss)(centre, moved, scale * errors, scale)).mean()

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
        return "shift for the loss" if self.point_only else "network"

    def apply(self, inputs: Inputs, guess: Guess) -> Guess:
        outputs = _outputs(list(self.weights), self.encoder(inputs, guess), np)
        if self.point_only:
            return guess._replace(point=guess.centre + guess.scale * outputs)
        shift, log_scale = np.split(outputs, 2, axis=1)
        return guess.moved(shift, np.exp(np.clip(log_scale, -20, 20)), self.encoder.chart.link)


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

    def arrays(examples: Examples, guess: Guess) -> list[np.ndarray]:
        parts = in_threads(
            lambda rows: encoder(examples.inputs.take(rows), guess.take(rows)), pieces(len(examples))
        )
        features = np.concatenate(parts)
        errors = np.clip((examples.targets - guess.centre) / guess.scale, -1e3, 1e3).astype(np.float32)
        # A constant target has no error, and its boundless precision would take the whole network.
        errors[:, np.ptp(task.held_out.targets, axis=0) == 0] = (-1) ** np.arange(len(errors))[:, None]
        return [features, errors, examples.weights.astype(np.float32), *(guess[:2] if point_only else ())]

    training = arrays(task.training, guess)
    held = task.limited(8192).held_out
    rng = generator(task.seed, 6)
    outputs = len(task.low) * (1 if point_only else 2)
    weights = initial_weights(rng, [training[0].shape[1], *hidden, outputs])
    risk: Objective = _gaussian_risk
    if point_only:
        risk = _PointRisk(task.loss, tuple(task.shapes.items()), (tuple(task.low), tuple(task.high)))
    weights = descend(risk, weights, training, arrays(held, rule.predict(held.inputs)), schedule, rng)
    return rule.then(Neural(encoder, tuple(weights), point_only))


def with_decision(rule: Rule, task: Task, hidden: list[int]) -> Rule:
    """``rule``, which estimates the posterior mean, and a shift from there to the minimiser of the loss."""
    if task.loss == Squared():
        return rule
    return with_network(rule, task, hidden, Schedule(500, 1024, 0.01, weight_decay=0.0), point_only=True)
