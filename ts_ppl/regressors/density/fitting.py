"""Fits a conditional density: a stiff one first, and a flexible one if that finds much to learn."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ts_ppl._core.errors import FitError
from ts_ppl._core.seeds import generator
from ts_ppl._jax.descent import Schedule, descend
from ts_ppl.losses import Squared
from ts_ppl.regressors.base import Examples, Rule, Task
from ts_ppl.regressors.columns import Scaler
from ts_ppl.regressors.density.conditional import ConditionalDensity, Region, Standardiser
from ts_ppl.regressors.density.mixture import WORST_SCORE, Deviance, mixture_weights, widened
from ts_ppl.regressors.linear.correction import corrected
from ts_ppl.regressors.pilot import fit_pilot

# Error scales, over the spread of all the draws: one that smooth corrections can improve, and one that a
# network does not reach by itself.
_PRECISE, _SHARP = 0.2, 0.02
_LEAST_SHARE = 0.08  # of an earlier region's width
_LASSO = 45  # the most; it is the number of features, over that of the examples
_NOT_GAUSSIAN = 0.2  # a gain in one coordinate's mean log density
_FEW_COORDINATES, _WATCHED = 6, 2048
_WIDENINGS = np.array([-0.04, 0.0, 0.04, 0.08, 0.16, 0.32])


class _Candidate(NamedTuple):
    density: ConditionalDensity
    score: float  # the mean log density of the held-out examples
    gains: np.ndarray  # in each coordinate, over a normal


@dataclass(frozen=True, eq=False)
class DensityRecipe:
    """If the first ``num_plain`` summaries are the data themselves, a flexible network reads those alone.

    The others help a regression, but give a network more ways to overfit.
    """

    region: Region
    seed: int
    num_plain: int | None = None

    def task(self, training: Examples, held_out: Examples) -> Task:
        low, high, _ = self.region
        return Task(training, held_out, {"coordinates": low.shape}, low, high, Squared(), self.seed)

    def fit(
        self,
        training: Examples,
        held_out: Examples,
        effort: float = 1.0,
        earlier: ConditionalDensity | None = None,
    ) -> ConditionalDensity:
        """The examples' targets are the coordinates. ``effort`` scales the number of gradient steps.

        An ``earlier`` density of the same summaries, from a wider region, is the start if it is fine enough.
        """
        (count, size), task, rng = (
            training.targets.shape,
            self.task(training, held_out),
            generator(self.seed, 9),
        )
        standardiser, shrinkage = _regression(task, self.region)
        batch_size = 512 if count > 30_000 else min(256, count // 2)

        def untrained(standardiser: Standardiser, large: bool) -> ConditionalDensity:
            weights = mixture_weights(rng, len(standardiser.gains), size, large)
            return ConditionalDensity(
                self.region, _whitened(standardiser, training, self.region), tuple(weights)
            )

        def trained(start: ConditionalDensity, steps: float, rate: float, decay: float) -> _Candidate:
            return _trained(
                start, task, Schedule(max(int(effort * steps), 200), batch_size, rate, decay), rng
            )

        steps, decay = np.clip(count / 18, 300, 800), np.clip(4500 / count, 0.04, 1)
        stiff = trained(untrained(standardiser, size <= _FEW_COORDINATES), steps, 7e-3, decay)
        if stiff.gains.max() < _NOT_GAUSSIAN:
            return stiff.density
        if earlier and _resolves(earlier, standardiser):
            start, rate = earlier, 0.007
        else:
            low, high = np.quantile(training.targets[:20_000], [0.001, 0.999], axis=0)
            follows = (shrinkage < _SHARP) | (high - low > 12 * standardiser.spread)
            gains = standardiser.gains * (standardiser.scaler.columns < (self.num_plain or np.inf))
            start, rate = untrained(replace(standardiser, follows=follows, gains=gains), True), 0.015
        steps = np.clip(count / (1.5 + 0.9 * size), 9000 / (4 + size) + 100, 21_000 / (4 + size) + 300)
        decay = np.clip(130 * np.count_nonzero(start.standardiser.gains) ** 0.5 / count, 0.005, 0.4)
        try:
            return max(stiff, trained(start, steps, rate, decay), key=lambda fit: fit.score).density
        except FitError:  # a network that diverges leaves the stiff one
            return stiff.density


def _resolves(earlier: ConditionalDensity, local: Standardiser) -> bool:
    wide = earlier.standardiser
    return not wide.follows.any() and bool((local.spread > _LEAST_SHARE * wide.spread).all())


def _regression(task: Task, region: Region) -> tuple[Standardiser, np.ndarray]:
    """A standardiser that does not whiten yet; and each coordinate's typical error over its spread."""
    sample, size = task.limited(8192).training, len(task.low)
    low, middle, high = np.quantile(sample.targets, [0.1, 0.5, 0.9], axis=0)
    spread = np.where(high > low, (high - low) / 2.56, sample.targets.std(0) + 1e-150)
    spread = np.maximum(spread, 0.3 * region.discrete)
    rule = Rule((fit_pilot(task),))
    if (np.median(rule.predict(sample.inputs).scale, axis=0) < _PRECISE * spread).any():
        rule = corrected(rule, task)[0]
    scaler = Scaler.fit(task.training.inputs.core)
    gains = 1 / np.maximum(scaler.squashed(sample.inputs.core).std(0), 1)
    draft = Standardiser(
        rule, scaler, gains, middle, spread, 0.0, np.ones(size, bool), np.zeros(size), np.eye(size)
    )
    shrinkage = np.median(draft.guess(sample.inputs, region).scale, axis=0) / spread
    return replace(draft, log_shrinkage=float(np.median(np.log(shrinkage)))), shrinkage


def _whitened(standardiser: Standardiser, examples: Examples, region: Region) -> Standardiser:
    examples = examples.take(slice(30_000))
    guess = standardiser.guess(examples.inputs, region)
    origin, scale = (part[:, 0] for part in standardiser.frame(guess))
    errors = (examples.targets - origin) / scale
    # Wild rows are shrunk whole, since clipping single entries would blur a sharp ridge.
    errors = np.nan_to_num(errors / np.maximum(np.abs(errors).max(1, keepdims=True) / 6, 1))
    bias = examples.mean(errors)
    covariance = np.atleast_2d(np.cov(errors.T, aweights=examples.weights))
    jitter = np.diag(1e-10 * np.diag(covariance) + 1e-12)
    return replace(standardiser, bias=bias, root=np.linalg.cholesky(covariance + jitter))


def _trained(
    density: ConditionalDensity,
    task: Task,
    schedule: Schedule,
    rng: np.random.Generator,
) -> _Candidate:
    region, standardiser = density.region, density.standardiser
    objective = Deviance(bool(region.bounded.any()), bool(region.discrete.any()))

    def arrays(examples: Examples) -> tuple[list[np.ndarray], np.ndarray]:
        """What the objective reads, and the mean log Jacobian of the innovations."""
        guess = standardiser.guess(examples.inputs, region)
        *innovations, rate = (
            a[:, 0] for a in standardiser.innovations(guess, region, examples.targets[:, None])
        )
        lasso = np.full(
            len(examples),
            min(int(np.count_nonzero(standardiser.gains)), _LASSO) / max(len(task.training), 5000),
        )
        features = standardiser.features(examples.inputs)
        parts = features, standardiser.own(guess), *innovations, rate / 2 * region.discrete
        parts += examples.weights, lasso
        return [part.astype(np.float32) for part in parts], examples.mean(np.log(rate) @ ~region.discrete)

    held_out = task.held_out.take(slice(_WATCHED))
    training, (held, log_jacobian) = arrays(task.training)[0], arrays(held_out)

    def scores(weights: list[np.ndarray]) -> np.ndarray:
        return held_out.mean(objective.log_densities(weights, held).clip(WORST_SCORE))

    start = list(density.weights)
    weights = descend(objective, start, (training, held), schedule, rng, objective.on_held_out)
    # Errors on the examples of the fit are a little too small, and the held-out ones show by how much.
    by_widening = np.array([scores(widened(weights, np.full(len(region.low), w))) for w in _WIDENINGS])
    best = by_widening.sum(1).argmax()
    weights = widened(weights, np.full(len(region.low), _WIDENINGS[best]))
    return _Candidate(
        replace(density, weights=tuple(weights)),
        float(by_widening[best].sum() + log_jacobian),
        by_widening[best] - scores(start),
    )
