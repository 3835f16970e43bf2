"""The linear second stage."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import unflatten
from ts_ppl._core.least_squares import triangular_factor
from ts_ppl._core.limits import require_choice, require_positive
from ts_ppl._core.seeds import generator
from ts_ppl.losses import Squared
from ts_ppl.regressors.base import Examples, Regressor, Rule, Task
from ts_ppl.regressors.columns import with_intercept
from ts_ppl.regressors.feature_maps import Encoded, FeatureFunction, FeatureMap
from ts_ppl.regressors.linear.correction import completed, corrected
from ts_ppl.regressors.links import Link
from ts_ppl.regressors.network.steps import with_decision
from ts_ppl.regressors.pilot import Pilot, fit_pilot, solve_textbook

Features = FeatureMap | Callable[[np.ndarray], np.ndarray] | None
# The key of ``Rule.details`` for the same rule with the held-out examples fitted too.
ALL_ROWS = "all rows"


@dataclass(frozen=True, eq=False)
class Linear(Regressor):
    """Ridge regression on features of the summaries.

    Args:
        features: A map from ``ts.features``, a function of the summary matrix, or a dict of these by
            parameter name. By default, the coordinates that each summary offers.
        ridge: The ridge term, relative to each feature's sum of squares. With ``weighted=False`` it is the
            textbook one: ``ridge`` times the squared coefficients of the raw features is added to the sum of
            squared errors. The default only guards the solve.
        transform: The scale to regress on: None for the parameter's own, ``"log"``, ``"support"`` for the
            bijection of its support, or ``"auto"`` to choose for each parameter by the fit.
        weighted: Weight each simulation by its fitted precision.

    Weights and transforms would shift the estimate from the loss's own minimiser, so either brings a
    correction on the parameter's own scale, with coefficients that vary with the first estimate.
    """

    features: Features | Mapping[str, Features] = None
    ridge: float | None = None
    transform: Literal["auto", "log", "support"] | None = "auto"
    weighted: bool = True

    def __post_init__(self) -> None:
        require_choice("transform", self.transform, ("auto", "log", "support", None))
        if self.ridge is not None:
            require_positive("ridge", self.ridge, or_zero=True)

    def _groups(self, task: Task) -> dict[FeatureMap, np.ndarray]:
        columns = unflatten(np.arange(len(task.low)), task.shapes)
        by_name = isinstance(self.features, Mapping)
        given: Any = self.features if by_name else dict.fromkeys(columns, self.features)
        if unknown := given.keys() - columns.keys():
            raise ModelError(f"features= names {min(unknown)!r}, but the parameters are {list(columns)}.")
        groups: dict[Any, list[int]] = {}
        for name, numbers in columns.items():
            groups.setdefault(given.get(name) or Encoded(), []).extend(numbers.ravel())
        inputs, rng = task.training.inputs, generator(task.seed, 5)
        return {
            f.fitted(inputs, rng) if isinstance(f, FeatureMap) else FeatureFunction.of(f, inputs): np.array(
                numbers
            )
            for f, numbers in groups.items()
        }

    def _link(self, task: Task) -> Link | None:
        identity = Link.identity(len(task.low))
        if self.transform == "log" and (task.training.targets <= 0).any():
            raise ModelError("transform='log' needs positive parameters. Use 'auto', which decides for each.")
        log = Link(np.zeros(len(task.low)), identity.high)
        links = {"auto": None, None: identity, "log": log, "support": Link(task.low, task.high)}
        return links[self.transform]

    def fit(self, task: Task) -> Rule:
        pilot = fit_pilot(task, self._groups(task), self._link(task), self.ridge, self.weighted)
        if self.weighted:
            return with_decision(completed(corrected(Rule((pilot,)), task)[0], task), task, [])
        plain = pilot.link.is_identity
        if task.rest is not None:
            textbook = _StreamedTextbook(pilot, self.ridge)
            pilot = textbook.add(task.every_block() or task.training.blocks())
            if plain and task.loss == Squared():
                return Rule((pilot,), {ALL_ROWS: Rule((textbook.add(task.held_out.blocks()),))})
        return with_decision(Rule((pilot,)) if plain else corrected(Rule((pilot,)), task)[0], task, [])


class _StreamedTextbook:
    """Refits ``pilot`` on any number of examples, in fixed memory: a QR factor stands in for the rows."""

    def __init__(self, pilot: Pilot, ridge: float | None):
        self.pilot, self.ridge = pilot, ridge
        self._factors: list[np.ndarray] = [np.zeros((0, sum(fitted.shape))) for fitted in pilot.coefficients]

    def add(self, blocks: Iterable[Examples]) -> Pilot:
        """The solution on these examples and all the earlier ones."""
        pilot = self.pilot
        for block in blocks:
            targets, root = pilot.link(block.targets), np.sqrt(block.weights)[:, None]
            for i, (features, scaler) in enumerate(zip(pilot.features, pilot.scalers, strict=True)):
                rows = with_intercept(scaler(features(block.inputs)), targets[:, pilot.columns[i]]) * root
                self._factors[i] = triangular_factor(np.vstack([self._factors[i], rows]))
        coefficients = []
        for factor, scaler in zip(self._factors, pilot.scalers, strict=True):
            design, targets = np.split(factor, [len(scaler.columns) + 1], axis=1)
            coefficients.append(solve_textbook(design, targets, scaler, self.ridge))
        return replace(pilot, coefficients=tuple(coefficients))
