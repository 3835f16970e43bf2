"""Rounds of simulation near one data set, each steered by the posterior that the last one gave.

A round draws its parameters from the prior times a window that covers that posterior. The density that is
learned from the round is the posterior times the window, so its draws are resampled with weights of one over
the window.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_count
from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import entropy, generator
from ts_ppl.model.prior import from_free
from ts_ppl.regressors.base import Examples, Inputs
from ts_ppl.regressors.density.conditional import ConditionalDensity
from ts_ppl.regressors.density.coverage import Coverage
from ts_ppl.regressors.density.fitting import DensityRecipe
from ts_ppl.results.amortised import Drawn
from ts_ppl.two_stage.calibration import Predictions
from ts_ppl.two_stage.data_sets import DataSets
from ts_ppl.two_stage.examples import Collector, hold_out, require_room
from ts_ppl.two_stage.joint.cover import Cover
from ts_ppl.two_stage.joint.posterior import require_joint, served
from ts_ppl.two_stage.refinement import near_data
from ts_ppl.two_stage.sources import ModelSource
from ts_ppl.two_stage.stages import TrainedStages
from ts_ppl.two_stage.typicality import Typicality
from ts_ppl.two_stage.windows import Steering, Window, steerable

_LEAST, _LEAST_TRIAL, _MOST_TRIAL = 200, 800, 6000  # simulations
_POOL, _MOST_POOLED = 24, 2**22  # draws for each one that is kept, and their values in all
_STRAYS, _MOST_OUTSIDE, _ELSEWHERE = 0.02, 0.1, 0.25  # shares of the draws
_UNSETTLED = "The rounds did not close in on these data. Allow more simulations."


class _Belief(NamedTuple):
    """A density, the data's summaries as it takes them, and the window over its first coordinates, if any."""

    density: ConditionalDensity
    observed: Inputs
    window: Cover | None = None

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.window is None:
            return self.density.draw(self.observed, count, rng)[0]
        size = int(np.clip(_MOST_POOLED // len(self.density.region.low), 4 * count, _POOL * count))
        pool = self.density.draw(self.observed, size, rng)[0]
        reached = softmax(self.window.log_weights(pool)).cumsum()
        return pool[rng.permutation(reached[:-1].searchsorted((np.arange(count) + rng.random()) / count))]


@dataclass(frozen=True, eq=False)
class _ShapedWindow(Window):
    """Its Gaussian only tells ``Steering`` where to look."""

    height: Callable[[np.ndarray], np.ndarray] = field(kw_only=True)

    def log_height(self, points: np.ndarray) -> np.ndarray:
        return self.height(points)


class _Round(NamedTuple):
    belief: _Belief
    training: Examples
    held_out: Examples


class Rounds:
    """For the data of ``source``, which simulates their model."""

    def __init__(self, stages: TrainedStages, source: ModelSource, data: DataSets):
        self.stages, self.source, self.parameters = stages, source, require_joint(stages).parameters
        self.first_stage, self.observed = near_data(stages, source)
        self.recipe = DensityRecipe(self.parameters.region, source.plan.seed, self.first_stage.num_plain)
        self.rng, self.collectors = generator(source.plan.seed, 11), list[Collector]()
        invalid: dict[int, str] = {}
        if (start := next(served(stages, data, invalid), None)) is None:
            raise DataError(invalid[0])
        self.start, self.data = start, data
        names = steerable(source.problem, list(source.shapes))
        self.steering = Steering(source, self.first_stage, names) if names else None
        self.steered = list(takewhile(names.__contains__, self.parameters.charts))

    def draws(self, num_simulations: int, num_draws: int) -> Drawn:
        """Trial rounds go on while they sharpen the window, and the last window takes all that are left."""
        require_count("num_simulations", num_simulations, _LEAST)
        require_room(
            num_simulations, sum(part.shape[1] for part in self.observed) + len(self.stages.support.low)
        )
        belief = first = _Belief(self.start.density, self.start.inputs)
        trial = int(np.clip(num_simulations // 6, _LEAST_TRIAL, _MOST_TRIAL))
        with progress("Rounds", num_simulations, "simulations") as bar:
            while True:
                window, collector = self._aim(belief, num_simulations - self._spent)
                left = num_simulations - self._spent
                if window is None or left - trial < 0.45 * num_simulations:
                    break
                latest = self._round(belief, window, collector, trial)
                is_sharper = self._gain(latest, belief) > 0.6 + 0.1 * window.size
                if not (is_sharper or self._outside(latest.belief) > _ELSEWHERE):
                    break
                belief = latest.belief
                bar.update(trial)
            last = self._round(belief, window, collector, left)
        collector.warn()
        coverage, reason = self._judged(last)
        belief = last.belief
        # Many simulations over the prior can be worth more than a few near the data.
        if not self.start.reasons[0] and self._gain(last, first) < 0:
            belief, coverage, reason = first, self.start.coverage, ""
        values = self.parameters.draws(belief.draw(num_draws, self.rng)[None], self.rng)
        return Drawn(values, coverage, {0: reason} if reason else {}, {})

    @property
    def _spent(self) -> int:
        return sum(collector.count for collector in (self.steering or self).collectors)

    def _aim(self, belief: _Belief, count: int) -> tuple[Cover | None, Collector]:
        """The window, unless it is too wide to matter; and what simulates in it."""
        steering, source, parameters = self.steering, self.source, self.parameters
        if steering is None:
            wide = source.near({}, source.shapes, entropy(source.plan.seed, 11))
            self.collectors.append(Collector(wide, self.first_stage))
            return None, self.collectors[-1]
        if not self.steered:  # the targets are all derived or discrete
            found = steering.search(self.observed, None, count // 20)[0] if count >= 20 * _LEAST else None
            return None, steering.collector(found and replace(found, tilt=None), count)
        draws = belief.draw(2048, self.rng)
        # The faint tails that any network has would spread the simulations over the whole prior.
        levels = belief.density.log_density(belief.observed, draws[None])[0]
        draws = draws[levels >= np.quantile(levels.clip(-1e9), _STRAYS)]
        window = Cover.of(draws[:, : sum(name in self.steered for name in parameters.names)])
        values = parameters.values(draws)
        free = steering.free(
            source.prior_draws(steering.names, len(draws)) | {n: values[n] for n in self.steered}
        )
        free = free[np.isfinite(free).all(1)]
        free = free if len(free) > 10 * free.shape[1] else np.nan_to_num(steering.prior).clip(-700, 700)
        outline = Window.around(free.mean(0), (free - free.mean(0)) * min(window.width, 2))

        def height(points: np.ndarray) -> np.ndarray:
            return window.log_height(
                parameters.coordinates(from_free(source.problem, steering.names, points)[0], self.steered)
            )

        return window, steering.collector(_ShapedWindow(outline.centre, outline.root, height=height), count)

    def _round(self, earlier: _Belief, window: Cover | None, collector: Collector, count: int) -> _Round:
        examples = self.parameters.charted(collector.examples(count), collector.source.shapes)
        training, held_out = hold_out(examples)
        start = earlier.density if earlier.observed.core.shape == self.observed.core.shape else None
        density = self.recipe.fit(training, held_out, min(count / 4000, 1.0), start)
        return _Round(_Belief(density, self.observed, window), training, held_out)

    def _gain(self, latest: _Round, earlier: _Belief) -> float:
        """In the mean log density of the round's held-out examples, with both beliefs put in its window."""
        held, window = latest.held_out.take(slice(512)), latest.belief.window
        inputs = self._as_trained(held.inputs) if earlier.density is self.start.density else held.inputs
        points = np.concatenate([held.targets[:, None], earlier.density.draw(inputs, 96, self.rng)], 1)
        flat = points.reshape(-1, points.shape[-1])
        moved: np.ndarray = np.zeros(len(flat)) if window is None else window.log_height(flat)
        moved += 0.0 if earlier.window is None else earlier.window.log_weights(flat)
        moved = np.nan_to_num(moved).reshape(points.shape[:2])
        old = earlier.density.log_density(inputs, points[:, :1])[:, 0] + moved[:, 0]
        old -= logsumexp(moved[:, 1:], axis=1) - np.log(moved.shape[1] - 1)
        new = latest.belief.density.log_density(held.inputs, points[:, :1])[:, 0]
        return float(np.nan_to_num(new - old).clip(-20, 20).mean())

    def _as_trained(self, inputs: Inputs) -> Inputs:
        """For an estimator of many sample sizes, the summaries at this size together with that size."""
        first_stage = self.stages.first_stage
        if not first_stage.sizes:
            return inputs
        summaries = next(self.stages.summaries(self.data, {}))[1]
        cuts = np.cumsum([part.shape[1] for part in summaries[: len(first_stage.parts)]])[:-1]
        sizes = [np.repeat(size, len(inputs.raw), 0) for size in summaries[len(first_stage.parts) :]]
        return first_stage.encode([*np.hsplit(inputs.raw, cuts), *sizes])

    def _outside(self, belief: _Belief) -> float:
        """The share of the posterior that lies where the belief's window had all but ended."""
        window = belief.window
        return (
            0.0
            if window is None
            else float((window.log_height(belief.draw(512, self.rng)) < window.floor).mean())
        )

    def _judged(self, last: _Round) -> tuple[np.ndarray, str]:
        """The held-out coverage near the data, and why the round is not to be relied on, if it is not."""
        density = last.belief.density
        coverage, (fault,) = Coverage.fit(density, last.held_out, self.rng).check(density, self.observed)
        rule, task = density.standardiser.rule, self.recipe.task(last.training, last.held_out)
        names, false_alarm = (self.steering or self).collectors[-1].names, self.stages.typicality.false_alarm
        typicality = Typicality.fit(Predictions.of(rule, task), last.training.inputs.core, names, false_alarm)
        guesses = rule.guesses(self.observed)
        misfit = replace(typicality, target_names=self.parameters.names).check(
            self.observed, guesses[0], guesses[-1]
        )[1]
        return coverage, misfit.get(0) or (
            _UNSETTLED if self._outside(last.belief) > _MOST_OUTSIDE else fault
        )
