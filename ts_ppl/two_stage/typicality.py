"""Tells data sets that are unlike the simulations, at a set rate of false alarms."""

from dataclasses import dataclass, replace

import numpy as np

from ts_ppl._core.labels import entry_names
from ts_ppl.regressors.base import Guess, Inputs
from ts_ppl.regressors.coordinates import Detrender
from ts_ppl.two_stage.calibration import Calibration, Predictions

# Held-out simulations in a band, and a share of misses among them that chance gives once in 10^8 bands.
_BANDS = ((48, 0.4), (192, 0.23))


@dataclass(frozen=True, eq=False)
class Typicality:
    """Four statistics, each with a held-out threshold that spends a quarter of the false-alarm rate.

    They are the summaries' joint and largest departures from what the estimate predicts, how far a summary
    lies outside the simulated range, and how far the first linear estimate lies outside the prior's.

    Attributes:
        by_size: Rows of a log sample size and the relative levels of the first two statistics there.
        poor_bands: As ``poor_bands`` gives them. A data set in one of them is not vouched for.
    """

    detrender: Detrender
    summary_range: np.ndarray
    target_range: np.ndarray
    thresholds: np.ndarray
    summary_names: list[str]
    target_names: list[str]
    false_alarm: float
    by_size: np.ndarray
    poor_bands: np.ndarray | None = None

    @classmethod
    def fit(
        cls, predictions: Predictions, core: np.ndarray, names: list[str], false_alarm: float
    ) -> "Typicality":
        """``core`` holds the summaries of all the training simulations, and ``names`` names its columns."""
        rule, task, guess = predictions.rule, predictions.task, predictions.training
        training, held = task.training, task.held_out
        detrender = Detrender.fit(training.inputs.core, guess, rule.link)
        ranges = [np.stack([a.min(0), a.max(0)]) for a in (core, training.targets)]
        target_names, flat = entry_names(task.shapes), np.zeros((0, 3))
        draft = cls(detrender, ranges[0], ranges[1], np.zeros(4), names, target_names, false_alarm, flat)
        if guess.known.size:
            departures = draft._statistics(training.inputs, guess, guess)[:2]
            draft = replace(draft, by_size=_levels_by_size(guess.known.min(1), departures))
        statistics = draft._statistics(
            held.inputs, rule.steps[0].apply(held.inputs, None), predictions.held_out
        )
        largest = np.sort([values.max(1, initial=0) for values in statistics], axis=1)
        # The k-th largest of n is passed with probability k / (n + 1); too few examples call for a margin.
        rank = false_alarm / 4 * (len(held) + 1)
        thresholds = largest[:, -max(int(rank), 1)] * (1 + 0.3 * np.log(1 / min(rank, 1)))
        return replace(draft, thresholds=np.maximum(thresholds, [1.0, 3.0, 0.3, 3.0]))

    def _statistics(self, inputs: Inputs, first: Guess, guess: Guess) -> list[np.ndarray]:
        local = self.detrender(inputs.core, guess)
        # A summary that never moved in training must not move now.
        unit = np.ptp(self.summary_range, axis=0) / 6 + 1e-9 * (1 + np.abs(self.summary_range[0]))
        joint = np.square(local.whitened).sum(1, keepdims=True) / max(local.whitened.shape[1], 1)
        departures = [joint, np.abs(local.departures)]
        if len(self.by_size):
            sizes, *levels = self.by_size.T
            departures = [
                values / np.interp(guess.known.min(1, keepdims=True), sizes, level)
                for values, level in zip(departures, levels, strict=True)
            ]
        return [
            *departures,
            _outside(inputs.core, self.summary_range) / unit,
            _outside(first.centre, self.target_range) / first.scale,
        ]

    def check(self, inputs: Inputs, first: Guess, guess: Guess) -> tuple[np.ndarray, dict[int, str]]:
        """For each data set, its largest statistic over the threshold; and for those above 1, what is off."""
        statistics = self._statistics(inputs, first, guess)
        excess = np.stack([values.max(1, initial=0) for values in statistics]) / self.thresholds[:, None]
        excess = np.nan_to_num(excess, nan=np.inf)
        reasons = {}
        for i in np.flatnonzero(excess.max(0) > 1):
            _, departures, summaries_outside, targets_outside = (values[i] for values in statistics)
            parts = []
            if excess[3, i] > 1:
                name = self.target_names[targets_outside.argmax()]
                parts.append(f"they point to {name} outside the prior's range")
            if excess[2, i] > 1:
                name = self.summary_names[summaries_outside.argmax()]
                parts.append(f"the {name} is beyond all simulated values")
            if excess[:2, i].max() > 1:
                worst = [
                    self.summary_names[j] for j in self.detrender.scaler.columns[np.argsort(-departures)[:3]]
                ]
                parts.append(f"furthest from the fit are the {', the '.join(worst)}")
            reasons[int(i)] = f"The data are unlike the simulations: {'; '.join(parts)}."
        largest = excess.max(0)
        if self.poor_bands is not None:
            columns, targets, low, high = self.poor_bands.T
            values = _band_coordinates(inputs, guess)[:, columns.astype(int)]
            inside = (low <= values) & (values <= high)
            for i in np.flatnonzero(inside.any(1) & (largest <= 1)):
                name, largest[i] = self.target_names[int(targets[inside[i].argmax()])], 1.5
                reasons[int(i)] = (
                    f"On held-out simulations like these data, the estimates of {name} are poor."
                )
        return largest, reasons


def _band_coordinates(inputs: Inputs, guess: Guess) -> np.ndarray:
    return np.hstack([guess.centre, guess.scale, inputs.core])


def poor_bands(predictions: Predictions, calibration: Calibration) -> np.ndarray | None:
    """The ranges of an estimate, a scale or a summary in which 90% intervals miss far too often, if any.

    A row holds the coordinate's column, the parameter that is missed, and the two ends.
    """
    held, guess = predictions.task.held_out, predictions.held_out
    (low, high), margin = calibration.limits(guess, 0.9), calibration.sd(guess) / 4
    misses = (held.targets < low - margin) | (held.targets > high + margin)
    misses |= margin > 10 * np.ptp(held.targets, axis=0)  # so wide that it says nothing
    misses[:, np.ptp(held.targets, axis=0) == 0] = False
    bands = []
    for column, values in enumerate(_band_coordinates(held.inputs, guess).T):
        order = np.argsort(values)
        for size, most in _BANDS if values[order[0]] < values[order[-1]] else ():
            if count := len(order) // size:
                starts = np.arange(count) * len(order) // count
                shares = (
                    np.add.reduceat(misses[order], starts, dtype=float)
                    / np.diff(starts, append=len(order))[:, None]
                )
                # A band reaches halfway to its neighbours, and the outer ones have no end.
                cuts = (values[order[starts[1:] - 1]] + values[order[starts[1:]]]) / 2
                ends = np.concatenate([[-np.inf], cuts, [np.inf]])
                bands += [
                    (column, shares[i].argmax(), *ends[i : i + 2])
                    for i in np.flatnonzero(shares.max(1) > most)
                ]
    return np.array(bands) if bands else None


def _levels_by_size(sizes: np.ndarray, statistics: list[np.ndarray]) -> np.ndarray:
    """An upper quantile of each statistic in bands of the sizes, over that in all of them.

    Without this, the false alarms would gather at the ends of the range, which therefore get narrow bands.
    """
    largest = np.column_stack([values.max(1, initial=0) for values in statistics]) + 1e-6
    level = 1 - np.clip(400 / len(sizes), 0.02, 0.25)
    edges = len(sizes) * np.array([0.04, 0.12, 0.3, 0.5, 0.7, 0.88, 0.96])
    bands = [rows for rows in np.split(np.argsort(sizes), edges.astype(int)) if len(rows)]
    levels = np.array([np.quantile(largest[rows], level, axis=0) for rows in bands])
    return np.column_stack(
        [[sizes[rows].mean() for rows in bands], levels / np.quantile(largest, level, axis=0)]
    )


def _outside(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(ends[0] - values, values - ends[1]), 0)
