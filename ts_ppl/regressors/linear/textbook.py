"""Ordinary and ridge least squares on any number of examples, in fixed memory."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ts_ppl.regressors.algebra import with_intercept
from ts_ppl.regressors.base import Examples
from ts_ppl.regressors.pilot import Pilot, solve_ridge

_GUARD = 1e-13


class Textbook:
    """Refits the coefficients of ``pilot``. A QR factor stands in for the rows that have been added."""

    def __init__(self, pilot: Pilot, ridge: float | None):
        self.pilot, self.ridge = pilot, ridge
        self._factors = [np.zeros((0, sum(own.shape))) for own in pilot.coefficients]

    def add(self, blocks: Iterable[Examples]) -> Pilot:
        """The solution on these examples and all the earlier ones."""
        pilot = self.pilot
        for block in blocks:
            targets, root = pilot.link(block.targets), np.sqrt(block.weights)[:, None]
            for i, (features, scaler) in enumerate(zip(pilot.features, pilot.scalers, strict=True)):
                rows = with_intercept(scaler(features(block.inputs)), targets[:, pilot.columns[i]]) * root
                self._factors[i] = np.linalg.qr(np.vstack([self._factors[i], rows]), mode="r")
        coefficients = []
        for factor, scaler in zip(self._factors, pilot.scalers, strict=True):
            design, targets = np.split(factor, [len(scaler.columns) + 1], axis=1)
            if self.ridge is None:
                penalty = np.diag(_GUARD**0.5 * np.linalg.norm(design, axis=0))
            else:
                penalty = scaler.ridge_rows(self.ridge)
            coefficients.append(solve_ridge(design, penalty, targets))
        return replace(pilot, coefficients=tuple(coefficients))
