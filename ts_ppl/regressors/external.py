"""Any scikit-learn regressor as a second stage."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from ts_ppl._core.least_squares import WeightedRidge
from ts_ppl.losses import Squared
from ts_ppl.regressors.base import Guess, Inputs, Regressor, Rule, Step, Task
from ts_ppl.regressors.columns import with_intercept
from ts_ppl.regressors.error_scale import fit_log_scale
from ts_ppl.regressors.network.steps import Encoder
from ts_ppl.regressors.pilot import fit_pilot


@dataclass(frozen=True, eq=False)
class ExternalStep(Step):
    encoder: Encoder
    models: tuple[Any, ...]
    log_scale: np.ndarray

    @property
    def description(self) -> str:
        return type(self.models[0]).__name__

    def apply(self, inputs: Inputs, guess: Guess) -> Guess:
        features = self.encoder(inputs, guess).astype(float)
        shift = np.column_stack([model.predict(features) for model in self.models])
        stretch = np.exp(np.clip(with_intercept(features) @ self.log_scale, -5, 3))
        return guess.moved(shift, stretch, self.encoder.positions.link)


@dataclass(frozen=True, eq=False)
class External(Regressor):
    """A copy of ``model`` for each parameter learns the standardised error of a ridge regression."""

    model: Any

    def fit(self, task: Task) -> Rule:
        if task.loss != Squared():
            raise ValueError(
                f"{type(self.model).__name__} minimises its own loss, so loss= cannot apply. "
                "Set the loss on the regressor, or use ts.regressors.Network."
            )
        rule, training = Rule((fit_pilot(task),)), task.training
        guess = rule.predict(training.inputs)
        encoder = Encoder.fit(rule, training.inputs, guess)
        features, errors = encoder(training.inputs, guess).astype(float), training.errors(guess)
        options = {} if (training.weights == 1).all() else {"sample_weight": training.weights}
        models = [deepcopy(self.model) for _ in errors.T]
        for model, column in zip(models, errors.T, strict=True):
            model.fit(features, column, **options)
        # Flexible models fit their own training errors too well, so the scale comes from held-out ones.
        held, held_guess = task.held_out, rule.predict(task.held_out.inputs)
        features = encoder(held.inputs, held_guess).astype(float)
        left = held.errors(held_guess) - np.column_stack([model.predict(features) for model in models])
        design = with_intercept(features)
        solver = WeightedRidge(design, held.weights, 0.01 + 100 / len(held))
        return rule.then(ExternalStep(encoder, tuple(models), fit_log_scale(design, solver, left)))


def as_regressor(regressor: Any) -> Regressor | None:
    """The second stage that a ``regressor=`` argument stands for."""
    if regressor is None or isinstance(regressor, Regressor):
        return regressor
    if isinstance(regressor, type) or not (hasattr(regressor, "fit") and hasattr(regressor, "predict")):
        raise TypeError(
            "regressor= takes an object such as ts.regressors.Network(), or a scikit-learn regressor, "
            f"not {regressor!r}."
        )
    return External(regressor)
