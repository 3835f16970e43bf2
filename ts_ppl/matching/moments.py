"""Moment matching."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl.matching import samples
from ts_ppl.matching.equations import Equations
from ts_ppl.matching.method import Method
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.units import Units, slices

MAX_POWER = 12


@dataclass(frozen=True, eq=False)
class Moments(Method):
    """Makes the means of ``y ** power`` equal those of ``x ** power``. One outlier can ruin it.

    Where there are more moments than parameters they are weighted by their inverse covariance.

    Args:
        powers: The powers. By default 1, 2, ... up to the first that lets the moments fix all parameters.
            For vector data they apply along several directions, and so cover the mixed moments.
        absolute: Take powers of absolute values; these may be fractional.
        max_steps: The limit on optimiser steps.
    """

    powers: float | Sequence[float] | None = None
    absolute: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.powers is not None:
            powers = samples.positive(self.powers, "powers")
            if powers.max() > MAX_POWER or not (self.absolute or (powers % 1 == 0).all()):
                raise ValueError(
                    f"powers must be whole numbers up to {MAX_POWER}, not {self.powers!r}; with "
                    "absolute=True they may be fractional."
                )

    def fit(self, problems: Problems, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = slices(problems.generator.columns)
        powers = self._powers(len(directions), theta.shape[1])
        samples.refuse_oversized(
            2 * (problems.x.shape[1] + problems.rows) * directions.shape[1] * len(powers),
            "The table of powers",
            "Use fewer powers, or pass subsamples.",
        )
        units = problems.by_column.units
        # Powers 1 to k say the same about any origin, and a central one loses no digits.
        if self.absolute or powers[-1] != len(powers):
            size = np.abs(problems.measurements).mean(axis=1, keepdims=True)
            units = Units(0 * units.center, np.eye(len(directions)) / np.where(size > 0, size, 1))

        def raised(along: np.ndarray, exponents: np.ndarray) -> np.ndarray:
            base = np.abs(along) if self.absolute else along
            return np.stack([base ** float(exponent) for exponent in exponents], axis=2)

        def statistics(rows: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            slopes = raised(along, powers - 1) * (powers[:, None] / along.shape[2])
            if self.absolute:
                slopes = np.nan_to_num(slopes * np.sign(along)[:, :, None])
            return raised(along, powers).mean(axis=3), slopes

        limits = powers if self.powers is None else powers[-1:]
        equations = Equations(replace(problems, units=units), statistics, directions).select(
            theta, [(powers <= limit).tolist() for limit in limits], "Give Moments more powers."
        )
        pooled = np.concatenate([equations.problems.x, equations.problems.simulate(theta)], axis=1)
        terms = raised(equations.project(pooled), powers).reshape(len(theta), -1, pooled.shape[1])
        chosen = np.asarray(equations.weights)
        weights = _whitener(chosen @ terms) @ chosen
        return replace(equations, weights=weights).solve(theta, 1e-9, self.max_steps)

    def _powers(self, columns: int, parameters: int) -> np.ndarray:
        if self.powers is not None:
            return np.unique(np.asarray(self.powers, dtype=np.float64))
        for degree in range(1, MAX_POWER):
            if math.comb(columns + degree, degree) - 1 >= parameters:
                return np.arange(1.0, degree + 2)
        raise ModelError(f'Moments cannot fix {parameters} parameters. Use method="correlation".')


def _whitener(terms: np.ndarray) -> np.ndarray:
    """Weights that decorrelate the rows of ``terms``, and drop the combinations that never vary."""
    centered = terms - terms.mean(axis=2, keepdims=True)
    scale = np.nan_to_num(1 / centered.std(axis=2, keepdims=True), posinf=0.0)
    centered = np.nan_to_num(centered * scale)
    variances, axes = np.linalg.eigh(centered @ centered.mT / terms.shape[2])
    variances = np.where(variances > 1e-13 * variances[:, -1:], variances, np.inf)
    return (axes * scale).mT / np.sqrt(variances)[..., None]
