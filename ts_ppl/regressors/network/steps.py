"""A network as one step of a rule, and what it is trained to minimise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import Shapes, unflatten
from ts_ppl._core.seeds import generator
from ts_ppl._core.threads import in_threads
from ts_ppl._jax.descent import Objective, Schedule, Weights, dense, descend, initial_weights, perceptron
from ts_ppl._jax.frozen import FrozenFunction
from ts_ppl._jax.tracing import Traced, trace
from ts_ppl.losses import Loss, Separable, Squared
from ts_ppl.regressors.base import Examples, Guess, Inputs, Rule, Step, Task, pieces
from ts_ppl.regressors.columns import Scaler
from ts_ppl.regressors.coordinates import PositionBasis

_PROBE_ROWS = 8


def _outputs(weights: Weights, features: Any, xp: Any) -> Any:
    return dense(weights[-1], perceptron(weights[:-1], features, xp))


def _gaussian_risk(weights: Weights, batch: Sequence[Any]) -> Any:
    """For outputs that shift the centre and stretch the scale, in units of the old scale."""
    features, errors, importance = batch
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

    loss: Traced  # of the errors if it is separable, and otherwise of a flat estimate and truth
    separable: bool
    bounds: tuple[tuple[float, ...], tuple[float, ...]]

    @classmethod
    def of(cls, task: Task) -> "_PointRisk":
        """Compiled code is shared by what the loss computes, never by which function it is."""
        loss, vector = task.loss, jax.ShapeDtypeStruct(task.low.shape, np.float64)
        with jax.enable_x64(True):
            if isinstance(loss, Separable):
                traced = trace(loss.of_error, vector)
            else:
                traced = trace(lambda *pair: loss(*(unflatten(v, task.shapes) for v in pair)), vector, vector)
        return cls(traced, isinstance(loss, Separable), (tuple(task.low), tuple(task.high)))

    def __call__(self, weights: Weights, batch: Sequence[Any]) -> Any:
        features, errors, importance, centre, scale = batch
        moved = scale * _outputs(weights, features, jnp)
        return (importance * jax.vmap(self._relative_loss)(centre, moved, scale * errors, scale)).mean()

    def _relative_loss(self, centre: Any, moved: Any, error: Any, spread: Any) -> Any:
        if self.separable:
            typical = (self.loss(spread) + self.loss(-spread)) / 2
            return (self.loss(moved - error) / typical).mean()
        low, high = (np.array(end) for end in self.bounds)

        def between(estimate: Any, truth: Any) -> Any:
            inside = [jnp.clip(v, low + 1e-3 * spread, high - 1e-3 * spread) for v in (estimate, truth)]
            # The gradient passes through the clip, so that an estimate outside the bounds can come back.
            estimate += jax.lax.stop_gradient(inside[0] - estimate)
            return self.loss(estimate, inside[1])

        steps = jnp.concatenate([jnp.diag(spread), -jnp.diag(spread)])
        nearby = jax.vmap(lambda step: between(centre + step, centre))(steps)
        typical = jnp.abs(nearby - between(centre, centre))
        truth = centre + error
        return (between(centre + moved, truth) - between(truth, truth)) / (typical.sum() / 2 + 1e-150)


@dataclass(frozen=True, eq=False)
class Encoder:
    """The network's inputs: the guess so far and the summaries, scaled and squashed."""

    positions: PositionBasis
    scale_scaler: Scaler
    core_scaler: Scaler

    def __call__(self, inputs: Inputs, guess: Guess) -> np.ndarray:
        parts = self.positions.position(guess), self.scale_scaler.squashed(np.log(guess.scale))
        return np.concatenate([*parts, self.core_scaler.squashed(inputs.core)], axis=1)

    @classmethod
    def fit(cls, rule: Rule, inputs: Inputs, guess: Guess) -> "Encoder":
        return cls(
            PositionBasis.fit(guess, rule.link, 1), Scaler.fit(np.log(guess.scale)), Scaler.fit(inputs.core)
        )


@dataclass(frozen=True, eq=False)
class NetworkStep(Step):
    """Shifts the centre and stretches the scale; or, with ``point_only``, shifts just the point."""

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
        return guess.moved(shift, np.exp(np.clip(log_scale, -20, 20)), self.encoder.positions.link)


def check_loss(loss: Loss, shapes: Shapes) -> None:
    """Refuse a loss that JAX cannot trace, or that gives more than one number."""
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


def freeze_loss(loss: Loss, targets: np.ndarray, shapes: Shapes) -> Loss:
    """``loss`` as it is now. It is known later by its values between the first rows of ``targets``."""
    if isinstance(loss, Separable):
        return loss
    truths = targets[:_PROBE_ROWS].copy()
    return FrozenFunction(loss, "loss", (unflatten(np.roll(truths, 1, 0), shapes), unflatten(truths, shapes)))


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
    risk: Objective = _PointRisk.of(task) if point_only else _gaussian_risk
    weights = descend(risk, weights, (training, arrays(held, rule.predict(held.inputs))), schedule, rng)
    return rule.then(NetworkStep(encoder, tuple(weights), point_only))


def with_decision(rule: Rule, task: Task, hidden: list[int]) -> Rule:
    """``rule``, which estimates the posterior mean, and a shift from there to the minimiser of the loss."""
    if task.loss == Squared():
        return rule
    remedy = "Check that a custom loss and its gradient are finite, or narrow the priors."
    schedule = Schedule(500, 1024, 0.01, weight_decay=0.0, remedy=remedy)
    return with_network(rule, task, hidden, schedule, point_only=True)
