"""Where among the data sets a density fails on held-out simulations."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtr

from ts_ppl.regressors.base import Examples, Inputs
from ts_ppl.regressors.density.conditional import ConditionalDensity

_LEAST_IN_CELL, _MOST_CELLS = 150, 32
# What may be put up with: in the coverage of the 90% and the 50% regions, and as a bias in sds. Beyond that,
# so many standard errors.
_SHORTFALL, _EXCESS, _BIAS, _CHANCE = 0.06, 0.2, 0.25, 3.0


@dataclass(frozen=True, eq=False)
class Coverage:
    """The held-out simulations, in cells of data sets with like estimates and errors.

    Attributes:
        middles: Each cell's mean position.
        counts: Its effective number of simulations.
        covered: (cells, 2): how often the 50% and the 90% joint regions held the truth.
        biases: (cells, D): the mean normal score of each coordinate.
    """

    middles: np.ndarray
    counts: np.ndarray
    covered: np.ndarray
    biases: np.ndarray

    @classmethod
    def fit(cls, density: ConditionalDensity, held_out: Examples, rng: np.random.Generator) -> "Coverage":
        scores = density.normal_scores(held_out.inputs, held_out.targets[:, None], rng)[:, 0]
        inside = chdtr(scores.shape[1], np.square(scores).sum(1))[:, None] < [0.5, 0.9]
        positions, cells = _positions(density, held_out.inputs), [np.arange(len(held_out))]
        while len(cells) < _MOST_CELLS and len(cells[0]) >= 2 * _LEAST_IN_CELL:
            cells = [half for cell in cells for half in _halves(cell, positions[cell])]
        weights = [held_out.weights[cell] / held_out.weights[cell].sum() for cell in cells]
        middles, covered, biases = (
            np.array([w @ values[cell] for w, cell in zip(weights, cells, strict=True)])
            for values in (positions, inside, scores)
        )
        return cls(middles, np.array([1 / (w @ w) for w in weights]), covered, biases)

    def check(self, density: ConditionalDensity, inputs: Inputs) -> tuple[np.ndarray, list[str]]:
        """For each data set, the coverage of 90% regions near it, and what is amiss there, if anything."""
        positions = _positions(density, inputs)
        nearest = (np.square(self.middles).sum(1) - 2 * positions @ self.middles.T).argmin(1)
        faults = [self._fault(cell) for cell in range(len(self.counts))]
        return self.covered[nearest, 1], [faults[cell] for cell in nearest]

    def _fault(self, cell: int) -> str:
        (half, most), bias = self.covered[cell], np.abs(self.biases[cell]).max()
        chance = _CHANCE / self.counts[cell] ** 0.5
        if most < 0.9 - _SHORTFALL - 0.3 * chance:
            fault = f"90% regions hold the truth only {most:.0%} of the time"
        elif half > 0.5 + _EXCESS + 0.5 * chance:
            fault = f"the posterior is too wide: 50% regions hold the truth {half:.0%} of the time"
        elif bias > _BIAS + chance:
            fault = f"the posterior is off centre by {bias:.1f} standard deviations"
        else:
            return ""
        return f"On held-out simulations like these data, {fault}."


def _positions(density: ConditionalDensity, inputs: Inputs) -> np.ndarray:
    guess = density.standardiser.guess(inputs, density.region)
    return density.standardiser.position(guess).reshape(len(guess.centre), -1)


def _halves(cell: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """Split across the direction in which the cell is longest."""
    centred = positions - positions.mean(0)
    return np.array_split(cell[np.argsort(centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1])], 2)
