"""Matching on a robust location and a robust spread."""

from dataclasses import dataclass, replace

import numpy as np

from ts_ppl.matching import samples
from ts_ppl.matching.equations import Equations, Statistics
from ts_ppl.matching.method import Method
from ts_ppl.matching.problems import Problems
from ts_ppl.matching.units import MAD_TO_SD, slices

_LOCATION, _SPREAD, _BOTH = (True, False), (False, True), (True, True)
_REMEDY = 'A location and a spread are all that this method matches. Use method="correlation".'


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
        samples.positive(self.threshold, "threshold")
        if self.scale is not None:
            samples.positive(self.scale, "scale")

    def fit(self, problems: Problems, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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

        return _solve(problems, statistics, directions, [_LOCATION, _SPREAD, _BOTH], theta, self.max_steps)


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

    def fit(self, problems: Problems, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        problems, directions = _by_column(problems, theta)
        if self.center is not None:
            center = np.broadcast_to(np.asarray(self.center, np.float64), problems.units.center.shape)
            problems = replace(problems, units=problems.units._replace(center=center))

        def statistics(rows: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            median, median_slope = _median(along)
            moves = self.center is None
            spread, spread_slope = _spread(along, median * moves, median_slope * moves)
            return np.concatenate([median, spread], axis=2), np.stack([median_slope, spread_slope], axis=2)

        choices = [_LOCATION, _SPREAD, _BOTH] if self.center is None else [_SPREAD]
        return _solve(problems, statistics, directions, choices, theta, self.max_steps)


def _by_column(problems: Problems, theta: np.ndarray) -> tuple[Problems, np.ndarray]:
    """The problems with their columns unmixed, and the axes alone unless there are too many parameters."""
    columns = problems.generator.columns
    directions = slices(columns)[:, : columns if theta.shape[1] <= 2 * columns else None]
    return problems.by_column, directions


def _solve(
    problems: Problems,
    statistics: Statistics,
    directions: np.ndarray,
    choices: list[tuple[bool, bool]],
    theta: np.ndarray,
    max_steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    equations = Equations(problems, statistics, directions).select(theta, choices, _REMEDY)
    return equations.solve(theta, 1e-9, max_steps)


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
