"""Fits a conditional density: a stiff one first, and a flexible one if that finds much to learn."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ts_ppl._core.errors import FitError
from ts_ppl._core.seeds import generator
from ts_ppl._jax.descent import Schedule, descend
from ts_ppl.losses import Squared
from ts_ppl.regressors.base import Examples, Guess, Rule, Task
from ts_ppl.regressors.columns import Scaler
from ts_ppl.regressors.density.conditional import ConditionalDensity, Region, Standardiser
from ts_ppl.regressors.density.mixture import WORST_SCORE, Deviance, mixture_weights, widened
from ts_ppl.regressors.linear.correction import corrected
from ts_ppl.regressors.pilot import fit_pilot

# Error scales, over the spread of all the draws: one that smooth corrections can improve, and one that a
# network does not reach by itself.
_PRECISE, _SHARP = 0.2, 0.02
_LEAST_SHARE = 0.08  # of an earlier region's width
_LASSO = 45  # over the number of examples
_NOT_GAUSSIAN = 0.2  # a gain in one coordinate's mean log density
_FEW_COORDINATES, _WATCHED = 6, 2048
_WIDENINGS = np.array([-0.04, 0.0, 0.04, 0.08, 0.16, 0.32])


class _Candidate(NamedTuple):
    density: ConditionalDensity
    score: float  # the mean log density of the held-out examples
    gains: np.ndarray  # in each coordinate, over a normal


def fit_density(
    training: Examples,
    held_out: Examples,
    region: Region,
    seed: int,
    effort: float = 1.0,
    earlier: ConditionalDensity | None = None,
) -> ConditionalDensity:
    """The examples' targets are the coordinates. ``effort`` scales the number of gradient steps.

    An ``earlier`` density of the same summaries, from a wider region, is the start if it is fine enough.
    """
    count, size = training.targets.shape
    task = Task(training, held_out, {"coordinates": (size,)}, region.low, region.high, Squared(), seed)
    standardiser, shrinkage = _regression(task, region)
    guesses = [standardiser.guess(examples.inputs, region) for examples in (training, held_out)]
    batch_size, rng = 512 if count > 30_000 else min(256, count // 2), generator(seed, 9)

    def fitted(follows: np.ndarray, large: bool, steps: float, rate: float, decay: float) -> _Candidate:
        schedule = Schedule(max(int(effort * steps), 200), batch_size, rate, decay)
        whitened = _whitened(replace(standardiser, follows=follows), training, guesses[0])
        weights = mixture_weights(rng, len(standardiser.scaler.columns), size, large)
        return _trained(ConditionalDensity(region, whitened, tuple(weights)), task, guesses, schedule, rng)

    steps, decay = np.clip(count / 18, 300, 1500), np.clip(4700 / count, 0.04, 1)
    best = fitted(np.ones(size, bool), size <= _FEW_COORDINATES, steps, 7e-3, decay)
    if best.gains.max() > _NOT_GAUSSIAN:
        low, high = np.quantile(training.targets[:20_000], [0.001, 0.999], axis=0)
        follows = (shrinkage < _SHARP) | (high - low > 12 * standardiser.spread)
        steps = np.clip(count / (1.5 + 0.9 * size), 9000 / (4 + size) + 100, 21_000 / (4 + size) + 300)
        decay = np.clip(130 * len(standardiser.scaler.columns) ** 0.5 / count, 0.005, 0.4)
        with suppress(FitError):  # a network that diverges leaves the stiff one
            if earlier and _resolves(earlier, standardiser):
                guesses = [
                    earlier.standardiser.guess(examples.inputs, region) for examples in (training, held_out)
                ]
                schedule = Schedule(int(effort * steps), batch_size, 0.007, decay)
                flexible = _trained(earlier, task, guesses, schedule, rng)
            else:
                flexible = fitted(follows, True, steps, 0.015, decay)
            best = max(best, flexible, key=lambda candidate: candidate.score)
    return best.density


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


def _whitened(standardiser: Standardiser, examples: Examples, guess: Guess) -> Standardiser:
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
    guesses: list[Guess],
    schedule: Schedule,
    rng: np.random.Generator,
) -> _Candidate:
    region, standardiser = density.region, density.standardiser
    objective = Deviance(bool(region.bounded.any()), bool(region.discrete.any()))

    def arrays(examples: Examples, guess: Guess) -> tuple[list[np.ndarray], np.ndarray]:
        """What the objective reads, and the mean log Jacobian of the innovations."""
        *innovations, rate = (
            a[:, 0] for a in standardiser.innovations(guess, region, examples.targets[:, None])
        )
        lasso = np.full(len(examples), _LASSO / max(len(task.training), 5000))
        features = standardiser.features(examples.inputs)
        parts = features, standardiser.position(guess), *innovations, rate / 2 * region.discrete
        parts += examples.weights, lasso
        return [part.astype(np.float32) for part in parts], examples.mean(np.log(rate) @ ~region.discrete)

    watched = slice(_WATCHED)
    held_out = task.held_out.take(watched)
    training, (held, log_jacobian) = (
        arrays(task.training, guesses[0])[0],
        arrays(held_out, guesses[1].take(watched)),
    )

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
