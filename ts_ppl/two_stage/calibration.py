"""Intervals from the errors on held-out simulations."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from ts_ppl._core.errors import FitError
from ts_ppl._core.least_squares import WeightedRidge
from ts_ppl.regressors.base import Examples, Guess, Rule, Task
from ts_ppl.regressors.coordinates import PositionBasis
from ts_ppl.regressors.error_scale import fit_log_scale
from ts_ppl.regressors.network.quantiles import QuantileNetwork, pinball

_LEVELS = 1001
_HEAVY = 1.2  # a mean square of the scaled errors that Gaussian ones do not reach
# A network learns the quantiles where the errors have this kurtosis, from at least so many examples.
_LONG_TAILED, _LEAST_EXAMPLES = 5.0, 8000


@dataclass(frozen=True, eq=False)
class Predictions:
    """A rule's guesses for the two parts of ``task``, which is ``whole`` cut to a size that will do."""

    rule: Rule
    whole: Task
    task: Task
    training: Guess
    held_out: Guess

    @classmethod
    def of(cls, rule: Rule, whole: Task) -> "Predictions":
        task = whole.limited(16_000)
        held_guess = rule.predict(task.held_out.inputs)
        if not all(np.isfinite(part).all() for part in held_guess):
            raise FitError(
                "The second stage gives NaN or infinite estimates on held-out simulations. The simulated "
                "values span too many orders of magnitude: narrow the priors, or model the logs."
            )
        return cls(rule, whole, task, rule.predict(task.training.inputs), held_guess)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Errors below and above the centre each get a local scale; held-out quantiles then set the widths.

    Attributes:
        sides: Coefficients ``(2, basis, parameters)`` of the log of those scales, over the guess's own.
        levels, quantiles: The distribution of the scaled held-out errors, for each parameter.
        spread: The root mean square of the errors over the guess's scale.
        log_spread: Where heavy tails make that vary, coefficients ``(basis, parameters)`` of a factor on it.
        network: Takes the place of the two scales for parameters with long-tailed posteriors. Their
            ``quantiles`` are those of its normal scores.
    """

    positions: PositionBasis
    sides: np.ndarray
    levels: np.ndarray
    quantiles: np.ndarray
    spread: np.ndarray
    log_spread: np.ndarray | None = None
    network: QuantileNetwork | None = None

    @classmethod
    def fit(cls, predictions: Predictions) -> "Calibration":
        training, held = predictions.task.training, predictions.task.held_out
        guess, held_guess = predictions.training, predictions.held_out
        positions = PositionBasis.fit(guess, predictions.rule.link, min(21, len(training) // 200))
        basis, errors = positions(guess)[1], training.errors(guess)
        sides = np.zeros((2, basis.shape[1], errors.shape[1]), np.float32)
        for side, j in np.ndindex(2, errors.shape[1]):
            if (rows := errors[:, j] * (2 * side - 1) > 0).sum() > 100:
                solver = WeightedRidge(basis[rows], training.weights[rows], 1e-3 + 50 / rows.sum())
                sides[side, :, j] = fit_log_scale(basis[rows], solver, errors[rows, j : j + 1], steps=1)[:, 0]
        below, above = _side_scales(positions, sides, held_guess)
        residuals = held.targets - held_guess.centre
        levels, quantiles = _distribution(residuals / np.where(residuals < 0, below, above), held)
        held_errors, log_spread = held.errors(held_guess), None
        if (heavy := held.mean(held_errors**2) > _HEAVY).any() and len(training) >= 2000:
            log_spread = heavy * _fit_log_spread(basis, training.weights, errors)
            # One wild simulation, where the factor is small, must not widen every data set's sd.
            limit = max(len(held) / 50, 36) ** 0.5
            held_errors = (held_errors / _factor(positions, log_spread, held_guess)).clip(-limit, limit)
        spread = np.sqrt(held.mean(held_errors**2))
        calibration = cls(positions, sides, levels, quantiles, spread, log_spread)
        is_long = training.mean(errors**4) > _LONG_TAILED * training.mean(errors**2) ** 2
        if is_long.any() and len(predictions.whole.training) >= _LEAST_EXAMPLES:
            with suppress(FitError):  # a network that diverges leaves the two scales
                return calibration._with_network(predictions, np.flatnonzero(is_long))
        return calibration

    def _with_network(self, predictions: Predictions, columns: np.ndarray) -> "Calibration":
        """With a network for those of the ``columns`` whose held-out quantile loss it lowers."""
        held, guess = predictions.task.held_out, predictions.held_out
        network = QuantileNetwork.fit(predictions.rule, predictions.whole.limited(100_000), columns)
        quantiles = _distribution(network.scores(guess, held.targets), held)[1]

        def using(kept: np.ndarray) -> "Calibration":
            merged = self.quantiles.copy()
            merged[:, columns[kept]] = quantiles[:, kept]
            return replace(self, quantiles=merged, network=network.keeping(kept))

        def risk(calibration: Calibration) -> np.ndarray:
            truth, total = network.reduced(guess, held.targets), np.zeros(len(columns))
            for score in np.array([0.5, 1.0, 2.0]):
                low, high = (
                    network.reduced(guess, end) for end in calibration.limits(guess, 2 * ndtr(score) - 1)
                )
                total += held.mean(pinball(truth - low, -score) + pinball(truth - high, score))
            return total

        is_better = risk(using(np.ones(len(columns), bool))) < risk(self)
        return using(is_better) if is_better.any() else self

    def sd(self, guess: Guess) -> np.ndarray:
        factor = 1.0 if self.log_spread is None else _factor(self.positions, self.log_spread, guess)
        return guess.scale * self.spread * factor

    def _quantile(self, level: float) -> np.ndarray:
        inner = float(np.clip(level, self.levels[0], self.levels[-1]))
        values = np.array([np.interp(inner, self.levels, column) for column in self.quantiles.T])
        # Past the most extreme held-out error, the tail is taken to be at least as heavy as a Laplace one.
        return values if inner == level else values * (ndtri(level) / ndtri(inner)) ** 2

    def limits(self, guess: Guess, prob: float) -> tuple[np.ndarray, np.ndarray]:
        below, above = _side_scales(self.positions, self.sides, guess)
        ends = [self._quantile(level) for level in ((1 - prob) / 2, (1 + prob) / 2)]
        low, high = (guess.centre + end * np.where(end < 0, below, above) for end in ends)
        if network := self.network:
            for limit, end in zip((low, high), ends, strict=True):
                limit[:, network.columns] = network.quantiles(guess, end[network.columns])
        return low, high


def _side_scales(positions: PositionBasis, sides: np.ndarray, guess: Guess) -> np.ndarray:
    return guess.scale * _factor(positions, sides, guess)


def _factor(positions: PositionBasis, coefficients: np.ndarray, guess: Guess) -> np.ndarray:
    return np.exp(np.clip(positions(guess)[1] @ coefficients, -2, 2))


def _fit_log_spread(basis: np.ndarray, weights: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Of the root mean square itself, by scoring. A robust fit would lend one region's tails to all."""
    solver = WeightedRidge(basis.astype(float), weights, 1e-2)
    coefficients = np.zeros((basis.shape[1], errors.shape[1]))
    for _ in range(12):
        step = solver.solve(errors**2 * np.exp(-2 * np.clip(basis @ coefficients, -2, 2)) - 1) / 2
        coefficients += step * np.minimum(1, 0.15 / (np.sqrt(np.square(basis @ step).mean(0)) + 1e-30))
    return coefficients


def _distribution(scores: np.ndarray, held: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Weighted quantiles at the plotting positions k / (n + 1), which give exact coverage on average."""
    count = len(scores)
    levels = (1 - np.cos(np.linspace(0, np.pi, _LEVELS))) / 2 * (count - 1) / (count + 1) + 1 / (count + 1)
    columns = []
    for column in scores.T:
        order = np.argsort(column)
        weights = held.weights[order] / held.weights.mean()
        positions = (np.cumsum(weights) - weights / 2 + 0.5) / (count + 1)
        columns.append(np.interp(levels, positions, column[order]))
    return levels, np.column_stack(columns)
