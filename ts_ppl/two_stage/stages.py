"""The two stages once they are trained: calibrating them, and applying them to any number of data sets."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ts_ppl._core.labels import flatten, unflatten
from ts_ppl._core.limits import require_memory
from ts_ppl._core.progress import progress
from ts_ppl._core.threads import in_threads, single_blas
from ts_ppl.losses import Loss
from ts_ppl.regressors.base import Guess, Inputs, Rule, Task, pieces
from ts_ppl.regressors.feature_maps import FeatureFunction
from ts_ppl.regressors.pilot import Pilot
from ts_ppl.results.estimate import Estimate, Intervals
from ts_ppl.summaries.base import NUM_PROBES, Applied, Context
from ts_ppl.summaries.block import SIZE, Block, Data
from ts_ppl.summaries.function import FunctionPart
from ts_ppl.two_stage.calibration import Calibration, Predictions
from ts_ppl.two_stage.data_sets import DataSets
from ts_ppl.two_stage.examples import Collector
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.joint_fit import JointFit
from ts_ppl.two_stage.local_fit import LocalFit, Tally
from ts_ppl.two_stage.reader import Reader
from ts_ppl.two_stage.support import Support
from ts_ppl.two_stage.typicality import Typicality, poor_bands

_CHUNKS_AT_ONCE, _FAR = 16, 3.0
_Summaries = tuple[np.ndarray, list[np.ndarray]]  # the data sets' positions, and each part's summaries


class SecondStageFit(NamedTuple):
    """A rule, the largest task that was tried for it, and the parameters' support."""

    rule: Rule
    task: Task
    support: Support


@dataclass(frozen=True, eq=False)
class Probes:
    """A few examples, by which the user's code is recognised when an estimator is loaded.

    They are summaries with their parameters; and, if the first stage runs the user's code, some data sets.
    Recorded pairs may be private, so theirs are made up.
    """

    inputs: Inputs
    targets: np.ndarray
    data: Data
    blocks: tuple[Block, ...]

    @classmethod
    def keep(cls, context: Context, first_stage: FirstStage, task: Task, recorded: bool) -> "Probes":
        held, count = task.held_out, min(NUM_PROBES, len(task.held_out))
        *inputs, targets = (
            _made_up(a, count) if recorded else a[:count].copy() for a in (*held.inputs, held.targets)
        )
        if all(
            isinstance(part, Applied) and type(part.summary).__module__.startswith("ts_ppl.")
            for part in first_stage.parts
        ):
            return cls(Inputs(*inputs), targets, {}, ())
        data = context.probes()
        if recorded:
            sample = context.sample()
            data = {s: _made_up(sample[s], len(v))[:, *map(slice, v.shape[1:])] for s, v in data.items()}
        return cls(Inputs(*inputs), targets, data, tuple(context.blocks))


def _made_up(records: np.ndarray, count: int) -> np.ndarray:
    """``count`` rows in the range of ``records`` that are none of them.

    An entry lies between the middle two of eight records. A whole number, which may be a label, comes from a
    record that is chosen anew for each entry.
    """
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(count):
        some = np.sort(records[rng.choice(len(records), 8, replace=False)], axis=0)
        labels = np.take_along_axis(some, rng.integers(8, size=(1, *some.shape[1:])), 0)[0]
        between = some[3] + rng.uniform(0.2, 0.8) * np.subtract(some[4], some[3], dtype=float)
        rows.append(np.where((some % 1 == 0).all(0), labels, between))
    return np.array(rows).astype(records.dtype)


class _Answers(NamedTuple):
    """A row for each data set, of NaN where it is invalid, and the reasons by position."""

    guess: Guess
    excess: np.ndarray  # above 1 where the data are atypical
    atypical: dict[int, str]
    invalid: dict[int, str]
    fit: np.ndarray


class _Verdict(NamedTuple):
    """A row for each data set, from the ``fit`` that serves it: the main one (0), a local one or a tally."""

    guess: Guess
    excess: np.ndarray
    reasons: dict[int, str]
    fit: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class TrainedStages:
    """All that an estimator has learned, which is what a file holds of it.

    Attributes:
        held_out: The columns of ``Estimator.validation``.
        local_fits: Second stages for parts of the prior. A later one goes before an earlier one.
        tallies: Posteriors of single summaries, which go before any fit.
    """

    reader: Reader
    first_stage: FirstStage
    rule: Rule
    support: Support
    calibration: Calibration
    typicality: Typicality
    loss: Loss
    held_out: dict[str, np.ndarray]
    training: dict[str, Any] = field(default_factory=dict)
    probes: Probes | None = None
    local_fits: tuple[LocalFit, ...] = ()
    tallies: tuple[Tally, ...] = ()
    joint: JointFit | None = None

    def judge(self, inputs: Inputs) -> _Verdict:
        """The guesses for finite summaries, and how atypical those are."""

        def answer(
            fit: "TrainedStages | LocalFit", inputs: Inputs
        ) -> tuple[Guess, np.ndarray, dict[int, str]]:
            guesses = fit.rule.guesses(inputs)
            return guesses[-1], *fit.typicality.check(inputs, guesses[0], guesses[-1])

        verdict = _Verdict(*answer(self, inputs), np.zeros(len(inputs.raw), int))
        if self.local_fits or self.tallies:  # the centre and the point may be one array
            verdict = verdict._replace(guess=Guess(*map(np.copy, verdict.guess)))
        for number, local in enumerate(self.local_fits, 1):
            if not len(rows := np.flatnonzero(local.covers(inputs))):
                continue
            guess, excess, reasons = answer(local, inputs.take(rows))
            # Data that are far from all that a local fit has seen may have been placed there by mistake.
            taken = (excess < _FAR) | (verdict.excess[rows] > 1)
            for whole, part in zip(verdict.guess[:3], guess[:3], strict=True):
                whole[rows[taken]] = part[taken]
            verdict.excess[rows[taken]], verdict.fit[rows[taken]] = excess[taken], number
            verdict.reasons.update({int(rows[i]): why for i, why in reasons.items() if taken[i]})
        for number, tally in enumerate(self.tallies, 1 + len(self.local_fits)):
            same, guess = tally.matches(inputs), verdict.guess
            guess.centre[same], guess.scale[same], guess.point[same] = tally.mean, tally.scale, tally.mean
            verdict.excess[same], verdict.fit[same] = 0, number
        return verdict._replace(
            reasons={i: why for i, why in verdict.reasons.items() if verdict.excess[i] > 1}
        )

    def _verify_functions(self) -> None:
        """Raise ``ModelError`` if estimating would run a function of the user's that has since changed."""
        features = [maps for step in self.rule.steps if isinstance(step, Pilot) for maps in step.features]
        for holder in (*self.first_stage.parts, *features):
            if isinstance(holder, FunctionPart | FeatureFunction):
                holder.frozen.verify()

    def _apply(self, sets: DataSets, single: bool) -> tuple[Estimate, np.ndarray]:
        """The estimates, and for each data set a number that is above 1 if it is atypical."""
        self._verify_functions()
        count, width = len(sets.labels), len(self.support.low)
        if count > 1:
            require_memory(count * (48 * width + 50), f"{count:,} estimates", "Pass the data sets in parts.")
        known = np.zeros((count, len(self.reader.groups) if self.first_stage.sizes else 0))
        centre, scale, point = np.full((3, count, width), np.nan)
        answers = _Answers(
            Guess(centre, scale, point, known),
            np.zeros(count),
            {},
            dict(sets.invalid),
            np.zeros(count, np.int8),
        )
        with progress("Estimating", count, "data sets") as bar, np.errstate(all="ignore"), single_blas():
            # The first stage may trace the user's model, which only one thread at a time can do.
            chunks = self.summaries(sets, answers.invalid)
            while some := list(islice(chunks, _CHUNKS_AT_ONCE)):
                in_threads(lambda chunk: self._regress(chunk, answers), some)
                bar.update(sum(len(rows) for rows, _ in some))
        return self._as_estimate(answers, None if single else sets.labels), answers.excess

    def summaries(self, sets: DataSets, invalid: dict[int, str]) -> Iterator[_Summaries]:
        """The usable data sets' summaries, a few megabytes at a time. Adds the others to ``invalid``."""
        for stacks in sets.chunks():
            positions, summaries = [], []
            for rows, data in stacks:
                if faults := self.reader.faults(data):
                    invalid |= {int(rows[i]): why for i, why in faults.items()}
                    rows = np.delete(rows, list(faults))
                    data = {site: np.delete(values, list(faults), 0) for site, values in data.items()}
                data = {site: self.reader.domains[site].wrap(values) for site, values in data.items()}
                if self.first_stage.sizes:
                    data[SIZE] = self.reader.lengths(data)
                if len(rows):
                    positions.append(rows)
                    summaries.append(self.first_stage.summarise(data))
            if positions:
                by_part = zip(*summaries, strict=True)
                yield np.concatenate(positions), [np.concatenate(arrays) for arrays in by_part]

    def summarised(self, sets: DataSets, invalid: dict[int, str]) -> Iterator[tuple[np.ndarray, Inputs]]:
        """The positions of the usable data sets, and what a second stage sees of them."""
        self._verify_functions()
        encoded = (self._encoded(chunk, invalid) for chunk in self.summaries(sets, invalid))
        return ((rows, inputs) for rows, inputs in encoded if len(rows))

    def _encoded(self, chunk: _Summaries, invalid: dict[int, str]) -> tuple[np.ndarray, Inputs]:
        rows, inputs = chunk[0], self.first_stage.encode(chunk[1])
        if not (finite := inputs.finite()).all():
            site = next(iter(self.reader.shapes))
            why = f"The summary of site {site!r} is not finite. Rescale the data, or check the summary."
            invalid.update(dict.fromkeys(rows[~finite].tolist(), why))
            rows, inputs = rows[finite], inputs.take(finite)
        return rows, inputs

    def _regress(self, chunk: _Summaries, answers: _Answers) -> None:
        """Fills in the chunk's rows of ``answers``, with each point inside the support."""
        rows, inputs = self._encoded(chunk, answers.invalid)
        if len(rows):
            guess, answers.excess[rows], reasons, answers.fit[rows] = self.judge(inputs)
            answers.atypical.update({int(rows[i]): why for i, why in reasons.items()})
            point = flatten(self.support.project(guess.point, guess.scale), self.support.shapes)
            for whole, part in zip(answers.guess, guess._replace(point=point), strict=True):
                whole[rows] = part

    def _as_estimate(self, answers: _Answers, labels: Any) -> Estimate:
        """Without ``labels``, there is one data set and no leading axis."""
        guess, shapes, single = answers.guess, self.support.shapes, labels is None
        calibrations: list[Calibration | Tally] = [self.calibration]
        calibrations += [*(fit.calibration for fit in self.local_fits), *self.tallies]

        def by_site(flat: np.ndarray) -> dict[str, np.ndarray]:
            values = unflatten(flat[0] if single else flat, shapes)
            return {name: values[name][()] for name in shapes}

        def served() -> Iterator[tuple[Calibration | Tally, np.ndarray]]:
            for number, calibration in enumerate(calibrations):
                rows = np.flatnonzero(answers.fit == number)
                yield from ((calibration, rows[piece]) for piece in pieces(len(rows)))

        def limits(prob: float) -> Intervals:
            ends = np.empty((2, *guess.centre.shape))
            with np.errstate(all="ignore"):
                for calibration, rows in served():
                    ends[:, rows] = calibration.limits(guess.take(rows), prob)
            ends += self.support.beside(guess.centre, guess.point) - guess.centre
            low, high = (by_site(self.support.clip(end)) for end in ends)
            return {name: (low[name], high[name]) for name in shapes}

        status: Any = np.where(answers.excess > 1, "atypical", "ok")
        status[list(answers.invalid)] = "invalid"
        flat_sd = np.empty_like(guess.scale)
        with np.errstate(all="ignore"):
            for calibration, rows in served():
                flat_sd[rows] = calibration.sd(guess.take(rows))
        point, sd = by_site(guess.point), by_site(flat_sd)
        reasons = dict(sorted((answers.atypical | answers.invalid).items()))
        return Estimate(point, sd, str(status[0]) if single else status, "Two-Stage", limits, labels, reasons)


def calibrate(fit: SecondStageFit, collector: Collector, reader: Reader, false_alarm: float) -> TrainedStages:
    """The stages with their intervals, their test for atypical data and their errors on held-out examples."""
    rule, task, support = fit
    predictions = Predictions.of(rule, task)
    calibration = Calibration.fit(predictions)
    typicality = Typicality.fit(predictions, task.training.inputs.core, collector.names, false_alarm)
    typicality = replace(typicality, poor_bands=poor_bands(predictions, calibration))
    held, guess = predictions.task.held_out, predictions.held_out
    points = flatten(support.project(guess.point, guess.scale), support.shapes)
    errors = np.abs(support.beside(points, held.targets) - held.targets)
    spread = np.abs(held.targets - np.median(held.targets, axis=0))
    # Where most draws are one value, or all but, the medians say nothing and the means have to.
    by_median, by_mean = (size(errors, axis=0) / size(spread, axis=0) for size in (np.median, np.mean))
    shrinkage = np.where(by_median < 2, by_median, np.nan_to_num(by_mean, nan=1.0).clip(max=2))
    scores = {
        "rmse": np.sqrt(held.mean(errors**2)),
        "prior sd": np.sqrt(held.mean((held.targets - held.mean(held.targets)) ** 2)),
        "median error": np.median(errors, axis=0),
        "shrinkage": shrinkage,
    }
    return TrainedStages(
        reader, collector.first_stage, rule, support, calibration, typicality, task.loss, scores
    )
