"""The families of estimates that minimax searches. Each is linear, and moves only the point."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ts_ppl.losses import Separable
from ts_ppl.regressors.base import ERROR_LIMIT, Examples, Guess, Inputs, Step, Task
from ts_ppl.regressors.columns import with_intercept
from ts_ppl.regressors.minimax.program import Risks
from ts_ppl.regressors.pilot import Pilot

_KNOTS, _MOST_COUPLED, _TINY = 12, 12, 1e-100


class Line(NamedTuple):
    """One parameter's estimates are ``start + design @ coefficients``."""

    start: np.ndarray
    design: np.ndarray


def ranks(values: np.ndarray) -> np.ndarray:
    """Each column's values replaced by their position in it, from 0 to 1. Ties share a position."""
    return np.column_stack([np.sort(column).searchsorted(column) for column in values.T]) / len(values)


def typical_loss(loss: Separable, scale: np.ndarray) -> np.ndarray:
    return (loss.of_error(scale) + loss.of_error(-scale)) / 2


class Family(Step):
    """A last step whose coefficients, one vector for each parameter, are found by the minimax program."""

    coefficients: tuple[np.ndarray, ...]

    @abstractmethod
    def line(self, inputs: Inputs, guess: Guess, column: int) -> Line: ...

    @abstractmethod
    def average(self, examples: Examples, guess: Guess, column: int, loss: Separable) -> Risks:
        """The average risk that decides among nearly minimax coefficients."""

    @abstractmethod
    def ridge(self, column: int) -> np.ndarray:
        """The penalty, as ``program.solve`` takes it."""

    def apply(self, inputs: Inputs, guess: Guess) -> Guess:
        lines = (self.line(inputs, guess, j) for j in range(len(self.coefficients)))
        points = [start + design @ self.coefficients[j] for j, (start, design) in enumerate(lines)]
        return guess._replace(point=np.column_stack(points))


@dataclass(frozen=True, eq=False)
class Refit(Family):
    """Other coefficients for the features of a plain linear regression: the paper's family."""

    pilot: Pilot
    penalty: float
    coefficients: tuple[np.ndarray, ...] = ()

    @property
    def description(self) -> str:
        return "minimax coefficients"

    def _find(self, column: int) -> tuple[int, np.ndarray]:
        """The group of features that a parameter uses, and its least-squares coefficients."""
        group = next(i for i, columns in enumerate(self.pilot.columns) if column in columns)
        return group, self.pilot.coefficients[group][:, self.pilot.columns[group].tolist().index(column)]

    def line(self, inputs: Inputs, guess: Guess, column: int) -> Line:
        group, fitted = self._find(column)
        design = with_intercept(self.pilot.scalers[group](self.pilot.features[group](inputs)))
        return Line(design @ fitted, design)

    def average(self, examples: Examples, guess: Guess, column: int, loss: Separable) -> Risks:
        start, design = self.line(examples.inputs, guess, column)
        errors, weights = start - examples.targets[:, column], examples.weights / examples.weights.sum()
        return Risks(design, errors, weights, np.zeros(len(errors), int), loss)

    def ridge(self, column: int) -> np.ndarray:
        group, fitted = self._find(column)
        rows = self.pilot.scalers[group].ridge_rows(self.penalty)
        return np.column_stack([rows, rows @ fitted])


@dataclass(frozen=True, eq=False)
class Shift(Family):
    """The Bayes estimate plus a multiple of its error scale.

    The multiple is piecewise linear in the parameter's own estimate, so that one end of the range can move
    alone. It also varies with the error scale and with the other estimates.

    Attributes:
        knots, log_scales: For each parameter, quantiles of the estimates and of the log of their scales.
        low, high: Generous limits on the Bayes estimate, which can run wild at a corner of the prior.
    """

    knots: tuple[np.ndarray, ...]
    log_scales: tuple[np.ndarray, ...]
    low: np.ndarray
    high: np.ndarray
    coefficients: tuple[np.ndarray, ...] = ()

    @classmethod
    def fit(cls, task: Task, targets: np.ndarray, guess: Guess, gap: float) -> Self:
        """Knots that draws ``gap`` apart, as a share of the prior, can hold in place.

        With knots between the draws, the solver would pull estimates towards each draw and raise the risk
        everywhere else. Noisy estimates cover the space between the draws by themselves.
        """
        points, most = np.clip(guess.point, task.low, task.high), int(np.clip(len(targets) // 100, 3, _KNOTS))
        uncovered = 2 * gap - 4 * (ranks(points) - ranks(targets)).std(0)
        knots = []
        for column, spacing in zip(points.T, uncovered, strict=True):
            if spacing <= 0:
                levels = 0.5 - 0.499 * np.cos(np.linspace(0, np.pi, most))
            else:
                levels = np.linspace(0.001, 0.999, int(np.clip(1 + 1 / spacing, 2, most)))
            knots.append(np.unique(np.quantile(column, levels)))
        log_scales = np.quantile(np.log(guess.scale + _TINY), [0.001, 0.999], axis=0)
        margin = np.ptp(targets, axis=0) / 4
        low = np.maximum(task.low, targets.min(0) - margin)
        high = np.minimum(task.high, targets.max(0) + margin)
        return cls(tuple(knots), tuple(log_scales.T), low, high)

    @property
    def description(self) -> str:
        return "minimax shift"

    def _scale(self, guess: Guess, column: int) -> np.ndarray:
        return np.minimum(guess.scale[:, column], self.high[column] - self.low[column]) + _TINY

    def line(self, inputs: Inputs, guess: Guess, column: int) -> Line:
        def position(j: int) -> np.ndarray:
            return np.interp(guess.point[:, j], self.knots[j], np.linspace(0, 1, len(self.knots[j])))

        last, scale = len(self.knots[column]) - 1, self._scale(guess, column)
        hats = np.maximum(1 - np.abs(position(column) * last - np.arange(last + 1)[:, None]), 0)
        rows = [hats]
        if len(self.knots) > 1:
            rows.append(hats * np.interp(np.log(scale), self.log_scales[column], [-1, 1]))
        if len(self.knots) <= _MOST_COUPLED:
            rows += [2 * position(j)[None] - 1 for j in range(len(self.knots)) if j != column]
        start = np.clip(guess.point[:, column], self.low[column], self.high[column])
        return Line(start, (np.concatenate(rows) * scale).T)

    def average(self, examples: Examples, guess: Guess, column: int, loss: Separable) -> Risks:
        # As in the Bayes steps, each loss counts relative to its typical size for that data set. A plain
        # average would give away all accuracy wherever the errors are small.
        (start, design), scale = self.line(examples.inputs, guess, column), self._scale(guess, column)
        errors = np.clip(start - examples.targets[:, column], -ERROR_LIMIT * scale, ERROR_LIMIT * scale)
        weights = examples.weights / examples.weights.sum() / typical_loss(loss, scale)
        # One made-up example for each coefficient keeps those that few data sets inform near zero.
        count, unit = design.shape[1], np.median(scale)
        return Risks(
            np.vstack([design, unit * np.eye(count)]),
            np.append(errors, np.zeros(count)),
            np.append(weights, np.full(count, 5 / len(errors) / typical_loss(loss, unit))),
            np.zeros(len(errors) + count, int),
            loss,
        )

    def ridge(self, column: int) -> np.ndarray:
        count, size = len(self.knots), len(self.knots[column])
        return np.zeros((0, size * min(count, 2) + (count - 1) * (count <= _MOST_COUPLED) + 1))


def with_coefficients(family: Family, coefficients: list[np.ndarray]) -> Family:
    return replace(family, coefficients=tuple(coefficients))  # type: ignore[type-var]
