"""The first step of every rule: ridge regression, weighted by a fitted scale of its own errors."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ts_ppl._core.least_squares import WeightedRidge
from ts_ppl._core.threads import in_threads
from ts_ppl.regressors.base import Examples, Guess, Inputs, Step, Task
from ts_ppl.regressors.columns import Scaler, with_intercept
from ts_ppl.regressors.error_scale import ErrorScale, Stepwise, is_scarce, scale_solver
from ts_ppl.regressors.feature_maps import Encoded, Squashed
from ts_ppl.regressors.links import Link, candidate_links

Groups = dict[Any, np.ndarray]  # for each feature map, the columns of the parameters that use it
_SEPARATE_WEIGHTS = 6  # with more parameters than this, they share their weights, and so one factorisation
_GUARD = 1e-13


@dataclass(frozen=True, eq=False)
class Pilot(Step):
    """``features`` maps the inputs to a design for each group of parameter columns."""

    features: tuple[Any, ...]
    columns: tuple[np.ndarray, ...]
    scalers: tuple[Scaler, ...]
    coefficients: tuple[np.ndarray, ...]
    link: Link
    error_scale: ErrorScale
    low: np.ndarray
    high: np.ndarray
    reach: np.ndarray  # on the link scale: the range of the training targets, and as much again on each side

    @property
    def description(self) -> str:
        return "ridge regression"

    def real(self, inputs: Inputs) -> np.ndarray:
        """The prediction on the link scale, before any bound is applied."""
        real = np.empty((len(inputs.raw), len(self.low)))
        for features, columns, scaler, fitted in zip(
            self.features, self.columns, self.scalers, self.coefficients, strict=True
        ):
            real[:, columns] = scaler(features(inputs)) @ fitted[1:] + fitted[0]
        return real

    def apply(self, inputs: Inputs, guess: None) -> Guess:
        real, scale = self.real(inputs), self.error_scale(inputs.core)
        real = np.clip(np.nan_to_num(real), *self.reach)
        scale = np.minimum(scale, np.ptp(self.reach, axis=0) / 2)
        centre = self.link.inverse(real)[0]
        if not self.link.is_identity:
            real = np.where(centre == (held := np.clip(centre, self.low, self.high)), real, self.link(held))
            scale = (self.link.inverse(real + scale)[0] - self.link.inverse(real - scale)[0]) / 2
        scale = np.maximum(np.minimum(scale, self.high - self.low), np.abs(centre) * 1e-15 + 1e-150)
        return Guess(centre, scale, centre, inputs.known)


def _first_weights(design: np.ndarray) -> np.ndarray:
    """Weights for a first fit: before any scale is known, distrust rows with huge features."""
    sizes = np.abs(design[:: -(-len(design) // 1000)])
    ordinary = np.maximum(4 * np.quantile(sizes, 0.25, axis=0), 1e-12).clip(max=1)
    ordinary[(sizes == 0).mean(0) > 0.1] = 1.0
    return 1 / (1 + np.square(np.clip(design / ordinary, -1e150, 1e150)).mean(1))


def solve_textbook(
    design: np.ndarray, targets: np.ndarray, scaler: Scaler, ridge: float | None
) -> np.ndarray:
    """Least squares with ``ridge`` on the raw features' coefficients. None only guards the solve."""
    guard = np.diag(_GUARD**0.5 * np.linalg.norm(design, axis=0))
    penalty = guard if ridge is None else scaler.ridge_rows(ridge)
    # Not by the normal equations, whose rounding would swamp a tiny ridge term on collinear features.
    padded = np.pad(targets, ((0, len(penalty)), (0, 0)))
    return np.linalg.lstsq(np.vstack([design, penalty]), padded, rcond=_GUARD)[0]


class _Reweighting:
    """Least squares, weighted by its own errors' scale, on some of the ``rows`` examples that there are."""

    def __init__(self, examples: Examples, groups: Groups, ridge: float | None, rows: int):
        self.examples, self.groups, self.ridge, self.rows = examples, groups, ridge, rows
        matrices = [features(examples.inputs) for features in groups]
        self.scalers = tuple(Scaler.fit(matrix) for matrix in matrices)
        self.designs = [with_intercept(s(matrix)) for s, matrix in zip(self.scalers, matrices, strict=True)]
        self.core_scaler = Scaler.fit(examples.inputs.core)
        self.scale_design = ErrorScale.design(self.core_scaler, examples.inputs.core)
        self.scale_solver = scale_solver(self.scale_design, examples.weights, rows)

    def fit_unweighted(self, targets: np.ndarray) -> tuple[list[np.ndarray], ErrorScale]:
        """The textbook coefficients of each group, and the scale of the errors."""
        coefficients, errors, root = [], targets.copy(), np.sqrt(self.examples.weights)[:, None]
        for design, scaler, columns in zip(self.designs, self.scalers, self.groups.values(), strict=True):
            coefficients.append(solve_textbook(design * root, targets[:, columns] * root, scaler, self.ridge))
            errors[:, columns] -= design @ coefficients[-1]
        return coefficients, ErrorScale.fit(self.core_scaler, self.scale_design, self.scale_solver, errors)

    def _step(
        self, design: np.ndarray, weights: np.ndarray, targets: np.ndarray, old: np.ndarray
    ) -> np.ndarray:
        """The change of the ``old`` coefficients that fits the remaining errors."""
        weights = weights * self.examples.weights
        if self.ridge is None and is_scarce(design, self.rows):
            return Stepwise(design, weights).solve(targets) - old
        # The default ridge term follows the noise: it stops nearly collinear features from cancelling wildly,
        # and vanishes as the fit becomes precise.
        errors = targets - design @ old
        noise, signal = (weights @ np.square(a - weights @ a / weights.sum()) for a in (errors, targets))
        ridge = np.clip(np.nan_to_num(noise / signal).min() / len(design), _GUARD, 1 / len(design))
        return WeightedRidge(design, weights, self.ridge or ridge).solve(errors)

    def fit(self, targets: np.ndarray, tolerance: float) -> tuple[list[np.ndarray], ErrorScale, np.ndarray]:
        """The coefficients of each group, the scale of the errors, and the errors' log-likelihood.

        Reweighting goes on while that improves by ``tolerance``, which takes longer under very wide priors.
        """
        groups = list(zip(self.designs, self.groups.values(), strict=True))
        coefficients = [np.zeros((design.shape[1], len(columns))) for design, columns in groups]
        errors, weights, score = targets.copy(), None, np.full(targets.shape[1], -np.inf)
        for _ in range(12):
            for (design, columns), fitted in zip(groups, coefficients, strict=True):
                if weights is None:
                    fitted += self._step(design, _first_weights(design), targets[:, columns], fitted)
                elif len(columns) > _SEPARATE_WEIGHTS:
                    shared = np.exp(np.log(weights[:, columns]).mean(1))
                    fitted += self._step(design, shared, targets[:, columns], fitted)
                else:
                    for i, j in enumerate(columns):
                        fitted[:, [i]] += self._step(design, weights[:, j], targets[:, [j]], fitted[:, [i]])
                errors[:, columns] = targets[:, columns] - design @ fitted
            error_scale = ErrorScale.fit(self.core_scaler, self.scale_design, self.scale_solver, errors)
            scale = error_scale.of(self.scale_design)
            relative = scale / np.median(scale, axis=0)
            squares = np.square(np.minimum(np.abs(errors) / scale, 1e50))
            # Student-t weights: the later steps remove the slight bias that this robustness brings.
            weights = 1 / (np.clip(relative, 1e-140, 1e140) ** 2 * (1 + squares / 30))
            deviance = np.log(scale) + 15.5 * np.log1p(squares / 30)
            earlier, score = score, -self.examples.mean(deviance)
            if (score < earlier + tolerance).all():
                break
        # Where a fit is vaguer than the prior, later steps fall back on the prior, so that is what it costs.
        spread = targets.std(0) + 1e-300
        deviance = np.where(scale > spread, np.log(spread) + 0.5, deviance)
        return coefficients, error_scale, -self.examples.mean(deviance)


def _choose(task: Task, groups: Groups, link: Link | None, ridge: float | None) -> tuple[Groups, Link]:
    """For each parameter, the link and the form of the default features under which a quick fit is best."""
    examples = task.limited(3000).training
    links = [link] if link else candidate_links(task.low, task.high)
    forms = [groups]
    if Encoded() in groups:
        squashed = Squashed.fit(examples.inputs)
        forms.append({squashed if key == Encoded() else key: columns for key, columns in groups.items()})
    scores = np.zeros((len(forms), len(links), len(task.low)))
    if scores[..., 0].size > 1:
        fitters = [_Reweighting(examples, form, ridge, len(task.training)) for form in forms]

        def score(pair: tuple[_Reweighting, Link]) -> np.ndarray:
            real = pair[1](examples.targets)
            return pair[0].fit(real, 0.1)[2] - examples.mean(np.log(pair[1].inverse(real)[1]))

        scores[:] = np.reshape(in_threads(score, list(product(fitters, links))), scores.shape)
    # Values on a bound, as of a discrete target, would give a log link a boundless likelihood.
    scores[:, 1:, ((examples.targets == task.low) | (examples.targets == task.high)).mean(0) > 0.01] = -np.inf
    by_choice = np.nan_to_num(scores, nan=-np.inf).reshape(-1, len(task.low))
    best_form, best = np.divmod(by_choice.argmax(0), len(links))
    if len(forms) > 1:
        columns = groups[Encoded()]
        is_squashed = best_form[columns] == 1
        groups = groups | {Encoded(): columns[~is_squashed], squashed: columns[is_squashed]}
    ends = (np.choose(best, ends) for ends in ([k.low for k in links], [k.high for k in links]))
    return {features: columns for features, columns in groups.items() if len(columns)}, Link(*ends)


def fit_pilot(
    task: Task,
    groups: Groups | None = None,
    link: Link | None = None,
    ridge: float | None = None,
    weighted: bool = True,
) -> Pilot:
    """The options are those of ``Linear``. Without a ``link``, the fit chooses one for each parameter."""
    groups = groups or {Encoded(): np.arange(len(task.low))}
    if weighted or link is None:
        groups, link = _choose(task, groups, link, ridge)
    examples = task.limited(30_000).training if weighted else task.training
    fitter, real = _Reweighting(examples, groups, ridge, len(task.training)), link(examples.targets)
    coefficients, error_scale = fitter.fit(real, 0.02)[:2] if weighted else fitter.fit_unweighted(real)
    reach = np.stack([2 * real.min(0) - real.max(0), 2 * real.max(0) - real.min(0)])
    regressions = tuple(groups), tuple(groups.values()), fitter.scalers, tuple(coefficients)
    return Pilot(*regressions, link, error_scale, task.low, task.high, reach)
