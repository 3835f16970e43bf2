"""Rough estimates of the parameters that are angles.

An angle jumps by a turn somewhere, and a regression would average across the jump. Taken within half a turn
of a rough estimate, which is itself an input, it is an ordinary real target.
"""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.domain import nearest_turn
from ts_ppl._core.least_squares import WeightedRidge
from ts_ppl.regressors.columns import Scaler, with_intercept


@dataclass(frozen=True, eq=False)
class Directions:
    """A regression of the cosine and the sine of the targets in ``columns``, with the prior's ``centre``."""

    columns: np.ndarray
    centre: np.ndarray
    scaler: Scaler
    coefficients: np.ndarray

    @classmethod
    def fit(cls, core: np.ndarray, targets: np.ndarray, columns: np.ndarray) -> "Directions":
        scaler, angles = Scaler.fit(core), targets[:, columns]
        solver = WeightedRidge(with_intercept(scaler.squashed(core)).astype(float), np.ones(len(core)), 1e-3)
        coefficients = solver.solve(np.hstack([np.cos(angles), np.sin(angles)]))
        return cls(columns, np.angle(np.exp(1j * angles).mean(0)), scaler, coefficients)

    def __call__(self, core: np.ndarray) -> np.ndarray:
        cosine, sine = np.split(with_intercept(self.scaler.squashed(core)) @ self.coefficients, 2, axis=1)
        return nearest_turn(np.arctan2(sine, cosine), self.centre)

    def unwrapped(self, targets: np.ndarray, core: np.ndarray) -> np.ndarray:
        """``targets``, with each angle in the turn of its rough estimate."""
        targets = targets.copy()
        targets[:, self.columns] = nearest_turn(targets[:, self.columns], self(core))
        return targets
