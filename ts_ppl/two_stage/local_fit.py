"""Second stages that serve only some data sets: those in one region of the prior, or a single one."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from ts_ppl.regressors.base import Examples, Guess, Inputs, Rule
from ts_ppl.two_stage.calibration import Calibration
from ts_ppl.two_stage.typicality import Typicality

WIDEST = 0.45  # of a posterior that the window leaves nearly whole, in the window's standard deviations
_LEAST_RECURRENCES, _MOST_TALLIES = 1000, 32
_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 201))) / 2


def is_inside(location: Guess, widest: np.ndarray | float) -> np.ndarray:
    """Which data sets have their posterior well inside a window, from estimates in its standard units?"""
    is_central = np.square(location.centre).sum(1) < chdtri(location.centre.shape[1], 0.005)
    return is_central & (location.scale < widest).all(1)


@dataclass(frozen=True, eq=False)
class LocalFit:
    """``locator`` estimates the parameters in the standard units of the window that the draws came from.

    The fit serves the data sets that it places there with scales below ``widest``.
    """

    description: str
    locator: Rule
    rule: Rule
    calibration: Calibration
    typicality: Typicality
    widest: np.ndarray | float = WIDEST

    def covers(self, inputs: Inputs) -> np.ndarray:
        return is_inside(self.locator.predict(inputs), self.widest)


@dataclass(frozen=True, eq=False)
class Tally:
    """The posterior of one summary that many simulations share, read off their parameters.

    Under a vague prior most counts are all zeros, and their posterior is too skewed for any regression.
    """

    core: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    quantiles: np.ndarray

    @classmethod
    def find(cls, examples: Examples) -> tuple["Tally", ...]:
        core = examples.inputs.core
        keys = (core.astype(np.float32) * np.sqrt(np.arange(2, core.shape[1] + 2))).sum(1)
        distinct, counts = np.unique(keys, return_counts=True)
        tallies = []
        for i in np.argsort(-counts, kind="stable")[
            : min((counts >= _LEAST_RECURRENCES).sum(), _MOST_TALLIES)
        ]:
            shared = core[(keys == distinct[i]).argmax()].copy()
            if len(targets := examples.targets[_agree(core, shared)]) >= _LEAST_RECURRENCES:
                unit = np.abs(targets).max(0) + 1e-300  # squares may overflow
                sd = np.maximum((targets / unit).std(0), 1e-15) * unit
                tallies.append(cls(shared, targets.mean(0), sd, np.quantile(targets, _LEVELS, axis=0)))
        return tuple(tallies)

    def sd(self, guess: Guess) -> np.ndarray:
        return guess.scale

    def matches(self, inputs: Inputs) -> np.ndarray:
        return _agree(inputs.core, self.core)

    def limits(self, guess: Guess, prob: float) -> tuple[np.ndarray, np.ndarray]:
        ends = np.array([np.interp([(1 - prob) / 2, (1 + prob) / 2], _LEVELS, q) for q in self.quantiles.T])
        return np.broadcast_to(ends[:, 0], guess.centre.shape), np.broadcast_to(
            ends[:, 1], guess.centre.shape
        )


def _agree(core: np.ndarray, shared: np.ndarray) -> np.ndarray:
    return (np.abs(core - shared) <= 1e-9 * (1 + np.abs(shared))).all(1)
