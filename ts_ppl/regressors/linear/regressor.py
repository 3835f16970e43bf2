"""The linear second stage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import unflatten
from ts_ppl._core.seeds import generator
from ts_ppl.losses import Squared
from ts_ppl.regressors.base import Regressor, Rule, Task
from ts_ppl.regressors.feature_maps import Custom, Encoded, FeatureMap
from ts_ppl.regressors.linear.correction import completed, corrected
from ts_ppl.regressors.linear.textbook import Textbook
from ts_ppl.regressors.links import Link
from ts_ppl.regressors.network.steps import with_decision
from ts_ppl.regressors.pilot import Pilot, fit_pilot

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
        if self.transform not in ("auto", "log", "support", None):
            raise ValueError(f"transform must be 'auto', 'log', 'support' or None, not {self.transform!r}.")
        if self.ridge is not None and not 0 <= self.ridge < np.inf:
            raise ValueError(f"ridge must be a non-negative number, not {self.ridge!r}.")

    def _groups(self, task: Task) -> dict[FeatureMap, np.ndarray]:
        columns = unflatten(np.arange(len(task.low)), task.shapes)
        given: Any = (
            self.features if isinstance(self.features, Mapping) else dict.fromkeys(columns, self.features)
        )
        if unknown := given.keys() - columns.keys():
            raise ModelError(f"features= names {min(unknown)!r}, but the parameters are {list(columns)}.")
        groups: dict[Any, list[int]] = {}
        for name, own in columns.items():
            groups.setdefault(given.get(name) or Encoded(), []).extend(own.ravel())
        rng = generator(task.seed, 5)
        return {
            (f if isinstance(f, FeatureMap) else Custom(f)).fitted(task.training.inputs, rng): np.array(own)
            for f, own in groups.items()
        }

    def _link(self, task: Task) -> Link | None:
        identity = Link.identity(len(task.low))
        if self.transform == "log" and (task.training.targets <= 0).any():
            raise ModelError("transform='log' needs positive parameters. Use 'auto', which decides for each.")
        log = Link(np.zeros(len(task.low)), identity.high)
        return {"auto": None, None: identity, "log": log, "support": Link(task.low, task.high)}[
            self.transform
        ]

    def pilot(self, task: Task) -> Pilot:
        return fit_pilot(task, self._groups(task), self._link(task), self.ridge, self.weighted)

    def fit(self, task: Task) -> Rule:
        pilot = self.pilot(task)
        if self.weighted:
            return with_decision(completed(corrected(Rule((pilot,)), task)[0], task), task, [])
        plain = pilot.link.is_identity
        if task.rest is not None:
            textbook = Textbook(pilot, self.ridge)
            pilot = textbook.add(task.every_block() or task.training.blocks())
            if plain and task.loss == Squared():
                return Rule((pilot,), {ALL_ROWS: Rule((textbook.add(task.held_out.blocks()),))})
        return with_decision(Rule((pilot,)) if plain else corrected(Rule((pilot,)), task)[0], task, [])
