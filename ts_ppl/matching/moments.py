"""Moment matching, and its robust counterparts, which match a location and a spread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_memory, require_positive
from ts_ppl.matching.problems import MAD_TO_SD, ProblemStack, StandardUnits, slice_directions
from ts_ppl.matching.solvers import EstimatingEquations, Method

MAX_POWER = 12

# Which of (location, spread) to match, in order of preference.
_LOCATION_OR_SPREAD = [(True, False), (False, True), (True, True)]
_SPREAD_ONLY = [(False, True)]
_REMEDY = 'A location and a spread are all that this method matches. Use method="correlation".'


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
            powers = require_positive("powers", self.powers)
            if powers.max() > MAX_POWER or not (self.absolute or (powers % 1 == 0).all()):
                raise ValueError(
                    f"powers must be whole numbers up to {MAX_POWER}, not {self.powers!r}; with "
                    "absolute=True they may be fractional."
                )

    def fit(self, problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = slice_directions(problems.generator.columns)
        powers = self._powers(len(directions), theta.shape[1])
        require_memory(
            48 * (problems.x.shape[1] + problems.rows) * directions.shape[1] * len(powers),
            "The table of powers",
            "Use fewer powers, or pass subsamples.",
            DataError,
        )
        units = problems.by_column.units
        # Powers 1 to k say the same about any origin, and a central one loses no digits.
        if self.absolute or powers[-1] != len(powers):
            size = np.abs(problems.measurements).mean(axis=1, keepdims=True)
            units = StandardUnits(0 * units.center, np.eye(len(directions)) / np.where(size > 0, size, 1))

        def raised(along: np.ndarray, exponents: np.ndarray) -> np.ndarray:
            base = np.abs(along) if self.absolute else along
            return np.stack([base ** float(exponent) for exponent in exponents], axis=2)

        def statistics(rows: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            slopes = raised(along, powers - 1) * (powers[:, None] / along.shape[2])
            if self.absolute:
                slopes = np.nan_to_num(slopes * np.sign(along)[:, :, None])
            return raised(along, powers).mean(axis=3), slopes

        limits = powers if self.powers is None else powers[-1:]
        equations = EstimatingEquations(replace(problems, units=units), statistics, directions).select(
            theta, [(powers <= limit).tolist() for limit in limits], "Give Moments more powers."
        )
        pooled = np.concatenate([equations.problems.x, equations.problems.simulate(theta)], axis=1)
        terms = raised(equations.along_directions(pooled), powers).reshape(len(theta), -1, pooled.shape[1])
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


@dataclass(frozen=True, eq=False)
class Huber(Method):
    """Matches Huber locations and, where the parameters need it, median absolute deviations.

    For a shift the estimate is the Huber location of ``x`` minus that of ``z``.

    Args:
        threshold: Where the loss turns from squared to absolute, in standard deviations. The default is 95%
            efficient on Gaussian data.
        scale: That standard deviation, in the units of ``x``. By default each sample's own, from its MAD.
        max_steps: The limit on optimiser steps.
    """

    threshold: float = 1.345
    scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("threshold", self.threshold)
        if self.scale is not None:
            require_positive("scale", self.scale)

    def fit(self, problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        problems, directions = _by_column(problems, theta)
        per_unit = np.linalg.norm(problems.units.matrix @ directions, axis=1)[..., None]

        def statistics(rows: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            median, median_slope = _median(along)
            spread, spread_slope = _spread(along, median, median_slope)
            scale = spread if self.scale is None else self.scale * per_unit[rows]
            location = _huber_location(along, median, self.threshold * scale)
            inside = np.abs(along - location) <= self.threshold * scale
            slope = inside.astype(np.float64)
            if self.scale is None:
                slope -= (
                    np.nan_to_num(((along - location) * inside).sum(2, keepdims=True) / scale) * spread_slope
                )
            count = inside.sum(axis=2, keepdims=True)
            slope = np.where(count > 0, slope / count, median_slope)
            return np.concatenate([location, spread], axis=2), np.stack([slope, spread_slope], axis=2)

        equations = EstimatingEquations(problems, statistics, directions)
        return equations.select(theta, _LOCATION_OR_SPREAD, _REMEDY).solve(theta, 1e-9, self.max_steps)


@dataclass(frozen=True, eq=False)
class Robust(Method):
    """Matches medians and, where the parameters need it, median absolute deviations.

    Args:
        center: A known centre, in the units of ``x``. Then only the median distance from it is matched: with
            ``center=0`` a gain is estimated as ``median |x| / median |z|``.
        max_steps: The limit on optimiser steps.
    """

    center: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.center is not None and not np.isfinite(self.center).all():
            raise ValueError(f"center must be finite, not {self.center!r}.")

    def fit(self, problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        problems, directions = _by_column(problems, theta)
        if self.center is not None:
            center = np.broadcast_to(np.asarray(self.center, np.float64), problems.units.center.shape)
            problems = replace(problems, units=problems.units._replace(center=center))

        def statistics(rows: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            median, median_slope = _median(along)
            moves = self.center is None
            spread, spread_slope = _spread(along, median * moves, median_slope * moves)
            return np.concatenate([median, spread], axis=2), np.stack([median_slope, spread_slope], axis=2)

        choices = _LOCATION_OR_SPREAD if self.center is None else _SPREAD_ONLY
        equations = EstimatingEquations(problems, statistics, directions)
        return equations.select(theta, choices, _REMEDY).solve(theta, 1e-9, self.max_steps)


def _by_column(problems: ProblemStack, theta: np.ndarray) -> tuple[ProblemStack, np.ndarray]:
    """The problems with their columns unmixed, and the axes alone unless there are too many parameters."""
    columns = problems.generator.columns
    directions = slice_directions(columns)[:, : columns if theta.shape[1] <= 2 * columns else None]
    return problems.by_column, directions


def _median(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median along the last axis, which is kept, and its slope in each value."""
    middle = [(values.shape[2] - 1) // 2, values.shape[2] // 2]
    at = np.argpartition(values, middle, axis=2)[..., middle]
    slope = np.zeros_like(values)
    np.put_along_axis(slope, at, 1 / len(set(middle)), axis=2)
    return np.take_along_axis(values, at, axis=2).mean(axis=2, keepdims=True), slope


def _spread(
    values: np.ndarray, center: np.ndarray, center_slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The median distance from ``center``, scaled to a standard deviation, and its slope."""
    distance = np.abs(values - center)
    spread, slope = _median(distance)
    # Where most values tie the median distance is zero whatever the gain; the mean distance is not.
    slope = np.where(spread > 0, slope, 1 / values.shape[2]) * np.sign(values - center)
    spread = np.where(spread > 0, spread, distance.mean(axis=2, keepdims=True))
    return MAD_TO_SD * spread, MAD_TO_SD * (slope - slope.sum(axis=2, keepdims=True) * center_slope)


def _huber_location(values: np.ndarray, median: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The root of the clipped residuals' sum, by Newton's method inside a shrinking bracket."""
    location, low, high = median, median - reach, median + reach
    for _ in range(60):
        total = np.clip(values - location, -reach, reach).sum(axis=2, keepdims=True)
        step = total / np.maximum((np.abs(values - location) <= reach).sum(axis=2, keepdims=True), 1)
        moving = np.abs(step) > 1e-13 * (reach + np.abs(location))
        if not moving.any():
            break
        low, high = np.where(total > 0, location, low), np.where(total < 0, location, high)
        inside = (low < location + step) & (location + step < high)
        location = np.where(moving, np.where(inside, location + step, (low + high) / 2), location)
    return location
