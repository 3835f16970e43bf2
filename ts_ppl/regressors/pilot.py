"""The first step of every rule: ridge regression, weighted by a fitted scale of its own errors."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ts_ppl._core.arrays import squash
from ts_ppl._core.threads import in_threads
from ts_ppl.regressors.algebra import (
    LeastSquares,
    Scaler,
    Stepwise,
    fit_log_scale,
    is_scarce,
    scale_solver,
    with_intercept,
)
from ts_ppl.regressors.base import Examples, Guess, Inputs, Step, Task
from ts_ppl.regressors.feature_maps import Encoded, FeatureMap
from ts_ppl.regressors.links import Link, candidate_links

_OWN_WEIGHTS = 6  # with more parameters than this, they share one set of weights, and so one factorisation


@dataclass(frozen=True, eq=False)
class ErrorScale:
    """A log-linear model of the size of errors, held within the range seen in training."""

    scaler: Scaler
    coefficients: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @staticmethod
    def design(scaler: Scaler, core: np.ndarray) -> np.ndarray:
        # The log of a magnitude serves where errors grow with a location, as for very wide priors.
        squashed = scaler.squashed(core)
        return with_intercept(squashed, np.clip(scaler(core), -8, 8).astype(np.float32) - squashed)

    @classmethod
    def fit(
        cls, scaler: Scaler, design: np.ndarray, solver: LeastSquares | Stepwise, errors: np.ndarray
    ) -> "ErrorScale":
        coefficients = fit_log_scale(design, solver, errors).astype(np.float32)
        fitted = design @ coefficients
        return cls(scaler, coefficients, fitted.min(0) - 2, fitted.max(0) + 2)

    def of(self, design: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(design @ self.coefficients, self.least, self.most).astype(float))

    def __call__(self, core: np.ndarray) -> np.ndarray:
        return self.of(self.design(self.scaler, core))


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
        for features, columns, scaler, own in zip(
            self.features, self.columns, self.scalers, self.coefficients, strict=True
        ):
            real[:, columns] = scaler(features(inputs)) @ own[1:] + own[0]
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


def _modesty(design: np.ndarray) -> np.ndarray:
    """Weights for a first fit: before any scale is known, distrust rows with huge features."""
    sizes = np.abs(design[:: -(-len(design) // 1000)])
    ordinary = np.maximum(4 * np.quantile(sizes, 0.25, axis=0), 1e-12).clip(max=1)
    ordinary[(sizes == 0).mean(0) > 0.1] = 1.0
    return 1 / (1 + np.square(np.clip(design / ordinary, -1e150, 1e150)).mean(1))


def solve_ridge(design: np.ndarray, ridge_rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    # Not by the normal equations, whose rounding would swamp a tiny ridge term on collinear features.
    padded = np.pad(targets, ((0, len(ridge_rows)), (0, 0)))
    return np.linalg.lstsq(np.vstack([design, ridge_rows]), padded, rcond=1e-13)[0]


class _Fitter:
    """Reweighted least squares for one set of examples and feature maps, out of ``rows`` in all."""

    def __init__(
        self,
        examples: Examples,
        groups: dict[Any, np.ndarray],
        ridge: float | None,
        weighted: bool,
        rows: int,
    ):
        self.examples, self.groups, self.ridge, self.weighted = examples, groups, ridge, weighted
        matrices = [features(examples.inputs) for features in groups]
        self.scalers = tuple(Scaler.fit(matrix) for matrix in matrices)
        self.designs = [with_intercept(s(matrix)) for s, matrix in zip(self.scalers, matrices, strict=True)]
        self.core_scaler = Scaler.fit(examples.inputs.core)
        self.scale_design = ErrorScale.design(self.core_scaler, examples.inputs.core)
        self.scale_solver = scale_solver(self.scale_design, examples.weights, rows)
        self.rows = rows

    def _step(
        self,
        design: np.ndarray,
        weights: np.ndarray,
        errors: np.ndarray,
        targets: np.ndarray,
        old: np.ndarray,
    ) -> np.ndarray:
        """The change of the ``old`` coefficients that fits the remaining errors."""
        weights = weights * self.examples.weights
        if self.weighted and self.ridge is None and is_scarce(design, self.rows):
            return Stepwise(design, weights).solve(targets) - old
        # The default ridge term follows the noise: it stops nearly collinear features from cancelling wildly,
        # and vanishes as the fit becomes precise.
        noise, signal = (weights @ np.square(a - weights @ a / weights.sum()) for a in (errors, targets))
        ridge = np.clip(np.nan_to_num(noise / signal).min() / len(design), 1e-13, 1 / len(design))
        return LeastSquares(design, weights, self.ridge or (ridge if self.weighted else 1e-13)).solve(errors)

    def fit(self, targets: np.ndarray, tolerance: float) -> tuple[list[np.ndarray], ErrorScale, np.ndarray]:
        """The coefficients of each group, the scale of the errors, and the errors' log-likelihood.

        Reweighting goes on while that improves by ``tolerance``, which takes longer under very wide priors.
        """
        coefficients = [
            np.zeros((d.shape[1], len(c))) for d, c in zip(self.designs, self.groups.values(), strict=True)
        ]
        errors, weights, score = targets.copy(), None, np.full(targets.shape[1], -np.inf)
        for _ in range(12 if self.weighted else 1):
            for design, scaler, columns, own in zip(
                self.designs, self.scalers, self.groups.values(), coefficients, strict=True
            ):
                if not self.weighted and self.ridge is not None:
                    root = np.sqrt(self.examples.weights)[:, None]
                    own += solve_ridge(
                        design * root, scaler.ridge_rows(self.ridge), errors[:, columns] * root
                    )
                elif weights is None:
                    start = _modesty(design) if self.weighted else np.ones(len(design))
                    own += self._step(design, start, errors[:, columns], targets[:, columns], own)
                elif len(columns) > _OWN_WEIGHTS:
                    shared = np.exp(np.log(weights[:, columns]).mean(1))
                    own += self._step(design, shared, errors[:, columns], targets[:, columns], own)
                else:
                    for i, j in enumerate(columns):
                        own[:, i : i + 1] += self._step(
                            design, weights[:, j], errors[:, [j]], targets[:, [j]], own[:, [i]]
                        )
                errors[:, columns] = targets[:, columns] - design @ own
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
        return (
            coefficients,
            error_scale,
            -self.examples.mean(np.where(scale > spread, np.log(spread) + 0.5, deviance)),
        )


@dataclass(frozen=True, eq=False)
class Squashed(FeatureMap):
    """The default features, with the heavy-tailed ones squashed so that they extrapolate gently."""

    scaler: Scaler
    heavy: np.ndarray

    @classmethod
    def fit(cls, inputs: Inputs) -> "Squashed":
        scaler = Scaler.fit(matrix := Encoded()(inputs))
        return cls(scaler, np.abs(scaler(matrix)).max(0) > 8)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        scaled = self.scaler(Encoded()(inputs))
        scaled[:, self.heavy] = squash(scaled[:, self.heavy])
        return scaled


def _choose(
    task: Task, groups: dict[Any, np.ndarray], link: Link | None, ridge: float | None
) -> tuple[dict[Any, np.ndarray], Link]:
    """For each parameter, the link and the form of the default features under which a quick fit is best."""
    examples = task.limited(3000).training
    links = [link] if link else candidate_links(task.low, task.high)
    forms = [groups]
    if Encoded() in groups:
        squashed = Squashed.fit(examples.inputs)
        forms.append(
            {squashed if features == Encoded() else features: own for features, own in groups.items()}
        )
    scores = np.zeros((len(forms), len(links), len(task.low)))
    if scores[..., 0].size > 1:
        fitters = [_Fitter(examples, form, ridge, True, len(task.training)) for form in forms]

        def score(pair: tuple[_Fitter, Link]) -> np.ndarray:
            real = pair[1](examples.targets)
            return pair[0].fit(real, 0.1)[2] - examples.mean(np.log(pair[1].inverse(real)[1]))

        scores[:] = np.reshape(in_threads(score, list(product(fitters, links))), scores.shape)
    # Values on a bound, as of a discrete target, would give a log link a boundless likelihood.
    scores[:, 1:, ((examples.targets == task.low) | (examples.targets == task.high)).mean(0) > 0.01] = -np.inf
    best_form, best = np.divmod(
        np.nan_to_num(scores, nan=-np.inf).reshape(-1, len(task.low)).argmax(0), len(links)
    )
    if len(forms) > 1:
        own = groups[Encoded()]
        groups = groups | {Encoded(): own[best_form[own] == 0], squashed: own[best_form[own] == 1]}
    ends = (np.choose(best, ends) for ends in ([k.low for k in links], [k.high for k in links]))
    return {features: own for features, own in groups.items() if len(own)}, Link(*ends)


def fit_pilot(
    task: Task,
    groups: dict[Any, np.ndarray] | None = None,
    link: Link | None = None,
    ridge: float | None = None,
    weighted: bool = True,
) -> Pilot:
    """``groups`` maps feature functions to the parameter columns that use them."""
    groups = groups or {Encoded(): np.arange(len(task.low))}
    if weighted or link is None:
        groups, link = _choose(task, groups, link, ridge)
    examples = task.limited(30_000).training if weighted else task.training
    fitter = _Fitter(examples, groups, ridge, weighted, len(task.training))
    coefficients, error_scale, _ = fitter.fit(real := link(examples.targets), 0.02)
    return Pilot(
        tuple(groups),
        tuple(groups.values()),
        fitter.scalers,
        tuple(coefficients),
        link,
        error_scale,
        task.low,
        task.high,
        np.stack([2 * real.min(0) - real.max(0), 2 * real.max(0) - real.min(0)]),
    )
