"""A linear step whose coefficients vary smoothly with the estimate so far."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ts_ppl._core.least_squares import RidgePath, WeightedRidge
from ts_ppl.regressors.base import ERROR_LIMIT, Guess, Inputs, Rule, Step, Task
from ts_ppl.regressors.columns import highest_degree, polynomials
from ts_ppl.regressors.coordinates import Detrender, LocalCoordinates
from ts_ppl.regressors.error_scale import fit_log_scale, scale_solver
from ts_ppl.regressors.links import Link

_RIDGES = [1e-5, 1e-3, 0.01, 0.05, 0.2, 1.0, 5.0, 1e30]
_MOST_FEATURES = 420


def varying_features(local: LocalCoordinates, degree: int) -> np.ndarray:
    """The basis, then each departure times each polynomial of the position up to ``degree``."""
    factors = polynomials(np.tanh(local.position / 2.5), degree, chebyshev=True)
    products = factors[:, :, None] * local.whitened[:, None, :]
    return np.concatenate([local.basis, products.reshape(len(products), -1)], axis=1)


def _scale_features(local: LocalCoordinates) -> np.ndarray:
    return np.concatenate([local.basis, local.whitened], axis=1)


@dataclass(frozen=True, eq=False)
class Correction(Step):
    detrender: Detrender
    degree: int
    shift: np.ndarray
    log_scale: np.ndarray

    @property
    def description(self) -> str:
        return "varying coefficients"

    def apply(self, inputs: Inputs, guess: Guess) -> Guess:
        local = self.detrender(inputs.core, guess)
        shift = np.clip(varying_features(local, self.degree) @ self.shift, -ERROR_LIMIT, ERROR_LIMIT)
        stretch = np.exp(np.clip(_scale_features(local) @ self.log_scale, -5, 3))
        return guess.moved(shift, stretch, self.detrender.positions.link)


def _coordinates(task: Task, link: Link, guess: Guess) -> tuple[Detrender, LocalCoordinates, int]:
    """The detrender, the training examples' coordinates, and the highest degree that they can bear."""
    detrender = Detrender.fit(task.training.inputs.core, guess, link)
    local = detrender(task.training.inputs.core, guess)
    factors = min(_MOST_FEATURES, len(task.training) // 30) // max(local.whitened.shape[1], 1)
    dimensions = local.position.shape[1]
    return detrender, local, highest_degree(dimensions, factors, most=4) if factors > dimensions else 0


def _log_scale(local: LocalCoordinates, weights: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    design = _scale_features(local)
    solver = scale_solver(design, weights, len(weights))
    return fit_log_scale(design, solver, residuals).astype(np.float32)


def _least_risky(path: np.ndarray, risks: np.ndarray) -> np.ndarray:
    return np.take_along_axis(path, risks.argmin(0)[None, None], axis=0)[0].astype(np.float32)


def fit_correction(task: Task, link: Link, guess: Guess, held_guess: Guess) -> tuple[Correction, np.ndarray]:
    """The step, and the share of each parameter's held-out risk that it removes."""
    training, held_out = task.training, task.held_out
    detrender, local, degree = _coordinates(task, link, guess)
    held_local = detrender(held_out.inputs.core, held_guess)
    design, held_design = varying_features(local, degree), varying_features(held_local, degree)
    errors, held_errors = training.errors(guess), held_out.errors(held_guess)
    path = np.stack(WeightedRidge(design, training.weights).path(errors, _RIDGES)).astype(np.float32)
    risks = np.stack([held_out.mean((held_errors - held_design @ shift) ** 2) for shift in path])
    shift = _least_risky(path, risks)
    log_scale = _log_scale(local, training.weights, errors - design @ shift)
    return Correction(detrender, degree, shift, log_scale), 1 - risks.min(0) / (risks[-1] + 1e-300)


def completed(rule: Rule, task: Task) -> Rule:
    """``rule``, and a correction that is fitted to all the examples, if some are not held in memory."""
    if (blocks := task.every_block()) is None:
        return rule
    sample = task.limited(50_000)
    training, guess = sample.training, rule.predict(sample.training.inputs)
    detrender, local, degree = _coordinates(sample, rule.link, guess)
    products: Any = 0.0
    totals = np.zeros(2)
    for block in blocks:
        block_guess = rule.predict(block.inputs)
        design = varying_features(detrender(block.inputs.core, block_guess), degree)
        both = np.concatenate([design, block.errors(block_guess)], axis=1, dtype=np.float32)
        both *= np.sqrt(block.weights, dtype=np.float32)[:, None]
        products = products + (both.T @ both).astype(float)
        totals += block.weights.sum(), block.weights @ block.weights
    count = len(task.low)
    gram, moments = products[:-count, :-count], products[:-count, -count:]
    solver = RidgePath(gram)
    path = np.stack(solver.solve(moments, _RIDGES))
    # Mallows's Cp, as the held-out examples are too few to see what so many others can still gain.
    squares = np.diag(products)[-count:] + (path * (gram @ path - 2 * moments)).sum(1)
    price = 2 * task.repeats * totals[1] / totals[0] ** 2
    freedom = np.array([[solver.degrees_of_freedom(ridge)] for ridge in _RIDGES])
    shift = _least_risky(path, squares * (1 + price * freedom))
    residuals = training.errors(guess) - varying_features(local, degree) @ shift
    return rule.then(Correction(detrender, degree, shift, _log_scale(local, training.weights, residuals)))


def corrected(rule: Rule, task: Task, rounds: int = 4) -> tuple[Rule, float]:
    """``rule`` with corrections added while held-out risk still falls, and the last one's largest gain."""
    task = task.limited(50_000)
    guess, held_guess = rule.predict(task.training.inputs), rule.predict(task.held_out.inputs)
    for _ in range(rounds):
        step, gains = fit_correction(task, rule.link, guess, held_guess)
        rule = rule.then(step) if gains.max() > 1e-3 else rule
        if gains.max() < 0.02:
            break
        guess = step.apply(task.training.inputs, guess)
        held_guess = step.apply(task.held_out.inputs, held_guess)
    return rule, float(gains.max())
