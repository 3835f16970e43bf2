"""Further second stages, for the regions of a wide prior in which real data are likely to lie.

A fit to the whole prior spends its simulations where the prior does. So a vague prior gets a fit at ordinary
magnitudes, and the bound data get one if the others are coarse there. Each is kept only if its held-out
errors are smaller. It is trained on the data sets that it will serve, and a choice by the data alone leaves
their posterior as it was.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import FitError, ModelError
from ts_ppl.losses import Squared
from ts_ppl.model.generative import bound_data
from ts_ppl.regressors.automatic import fit_automatically
from ts_ppl.regressors.base import Examples, Guess, Inputs, Rule, Task
from ts_ppl.regressors.linear.correction import corrected
from ts_ppl.regressors.links import Link
from ts_ppl.regressors.network.steps import NetworkStep
from ts_ppl.regressors.pilot import fit_pilot
from ts_ppl.summaries.block import SIZE
from ts_ppl.two_stage.examples import Collector, hold_out
from ts_ppl.two_stage.local_fit import WIDEST, LocalFit, Tally, is_inside
from ts_ppl.two_stage.stages import SecondStageFit, TrainedStages, calibrate
from ts_ppl.two_stage.tilt import untilted
from ts_ppl.two_stage.windows import FINAL_WIDTH, Steering, Window, fit_locator, steerable

# For the log of a positive parameter, and for a real one that acts as a log: the range of the middle 96% of
# a prior that is vague, and the standard deviation of the window of ordinary magnitudes.
_VAGUE_LOG, _ORDINARY_LOG, _VAGUE_REAL, _ORDINARY_REAL = 16.0, 3.5, 30.0, 2.5
_SEARCH, _LINEAR, _NETWORK = 4096, 24_576, 81_920  # simulations
_WIDE_LOG = 4.0  # the range of the middle 68%
_MOST_STEERED = 64  # parameters; a round of the search is too small for more
_LEAST_GAIN = 0.04
# Shares of simulations: enough near the data; too few beyond them; too many that are called atypical.
_PLENTY, _EDGE, _MOST_FLAGGED = 0.02, 0.005, 0.04


def with_local_fits(
    stages: TrainedStages, task: Task, collector: Collector, kept: list[Task]
) -> tuple[TrainedStages, list[Collector]]:
    """``stages``, as fitted to ``task``, with the local fits that help; and what simulated for them.

    Each local fit's task is added to ``kept``.
    """
    source = collector.source
    assert source.problem is not None
    logs = Domain(task.low, task.high).to_real(task.held_out.targets)
    bounded = np.isfinite(task.low) | np.isfinite(task.high)
    is_vague = _vague(logs, bounded, collector).any() or collector.dropped > 0.01 * collector.count
    is_poor = stages.typicality.poor_bands is not None
    if (is_vague or is_poor) and task.loss == Squared():
        stages = replace(stages, tallies=Tally.find(task.training))
    observed = _bound_summaries(stages, collector)
    if not (is_vague or is_poor or (observed and _is_coarse(stages, task, observed, source.slow))):
        return stages, []
    names = steerable(source.problem, list(source.shapes))
    if not 0 < sum(source.problem.sites[name].size for name in names) <= _MOST_STEERED:
        return stages, []
    steering, budget = Steering(source, stages.first_stage, names), collector.affordable
    # A region in which simulation or fitting fails is left to the wider fits, and to their own checks.
    if ordinary := _ordinary_window(steering, collector, is_poor):
        with suppress(FitError, ModelError, np.linalg.LinAlgError):
            stages = _with_fit(stages, task, steering, (ordinary, "at ordinary magnitudes"), kept)
    if observed and not any(tally.matches(observed)[0] for tally in stages.tallies):
        with suppress(FitError, ModelError, np.linalg.LinAlgError):
            window, examples = steering.search(observed, ordinary, min(_SEARCH, budget // 8))
            trial = _task(task, examples)
            if is_vague or _gains(corrected(Rule((fit_pilot(trial),)), trial)[0], stages, trial.held_out):
                stages = _with_fit(stages, task, steering, (window, "near the bound data"), kept)
        for last in steering.collectors[-1:]:
            last.warn()  # failures that are rare in the prior can be common near the data
    return stages, steering.collectors


def _vague(free: np.ndarray, bounded: np.ndarray, collector: Collector) -> np.ndarray:
    """The unconstrained coordinates whose draws span so many magnitudes that few give ordinary data."""
    low, high = np.quantile(free.clip(-1e300, 1e300), [0.02, 0.98], axis=0)
    # Bounded data, such as counts, feel a real parameter through its exponential.
    acts_as_log = all(np.isfinite(domain.low).any() for domain in collector.source.data_domains.values())
    is_wide = np.where(bounded, high - low > _VAGUE_LOG, acts_as_log & (high - low > _VAGUE_REAL))
    return is_wide & (np.nanmin(free, axis=0) < 0) & (np.nanmax(free, axis=0) > 0)


def _ordinary_window(steering: Steering, collector: Collector, is_poor: bool) -> Window | None:
    """Around one where the priors are vague; or, if the main fit is poor, the middle of the wide ones."""
    problem, flags = steering.problem, []
    for name in steering.names:
        domain = problem.domain(name)
        is_bounded = bool(domain.joint) or np.isfinite(domain.low).any() or np.isfinite(domain.high).any()
        flags += [is_bounded] * int(np.prod(problem.sites[name].free_shape or ()))
    bounded = np.array(flags)
    vague = _vague(np.nan_to_num(steering.prior), bounded, collector)
    if vague.any():
        return Window(
            np.zeros(len(vague)), np.diag(1 / np.where(bounded, _ORDINARY_LOG, _ORDINARY_REAL))[vague]
        )
    low, middle, high = np.quantile(np.nan_to_num(steering.prior), [0.16, 0.5, 0.84], axis=0)
    wide = bounded & (high - low > _WIDE_LOG)
    return Window(middle, np.diag(4 / (high - low))[wide]) if is_poor and wide.any() else None


def _bound_summaries(stages: TrainedStages, collector: Collector) -> Inputs | None:
    """None if no data are bound, or if they are one value throughout, as a placeholder is."""
    problem, sizes = collector.source.problem, stages.reader.sizes
    assert problem is not None
    data = {
        site: values[None] for site, values in bound_data(problem).items() if site in stages.reader.shapes
    }
    if len(data) < len(stages.reader.shapes) or all(
        v.size > 1 and (v == v.flat[0]).all() for v in data.values()
    ):
        return None
    if sizes:
        data[SIZE] = stages.reader.lengths(data)
        if (data[SIZE] != np.clip(data[SIZE], *sizes)).any():
            return None
    inputs = stages.first_stage.encode(stages.first_stage.summarise(data))
    return inputs if inputs.finite().all() else None


def _is_coarse(stages: TrainedStages, task: Task, observed: Inputs, slow: bool) -> bool:
    """Do these data fail the fit's checks, or did it see only few simulations near them?

    The second is too little reason to call a slow simulator thousands of times. A linear rule needs none
    nearby, short of the edge of all that it saw.
    """
    verdict = stages.judge(observed)
    if verdict.excess[0] > 1:
        return True
    if slow:
        return False
    centres = stages.rule.predict(task.held_out.inputs).centre
    below, above = ((side * centres <= side * verdict.guess.centre).mean(0) for side in (1, -1))
    if np.minimum(below, above).min() < _EDGE / centres.shape[1]:
        return True
    offsets = (task.held_out.targets - verdict.guess.centre) / (FINAL_WIDTH * verdict.guess.scale)
    is_network = any(isinstance(step, NetworkStep) and not step.point_only for step in stages.rule.steps)
    return is_network and np.exp(-0.5 * np.square(offsets).sum(1)).mean() < _PLENTY


def _task(task: Task, examples: Examples) -> Task:
    training, held_out = hold_out(examples)
    return replace(task, training=training, held_out=held_out, rest=None)


def _gains(rule: Rule, stages: TrainedStages, held_out: Examples) -> bool:
    """Does ``rule`` predict some parameter clearly better than ``stages`` do, and all no worse on average?

    To do as well is enough where ``stages`` vouch for too few of the data sets.
    """

    def deviance(guess: Guess) -> np.ndarray:
        errors = np.abs(held_out.targets - guess.centre) / guess.scale
        return np.nan_to_num(np.log(guess.scale) + 5.5 * np.log1p(errors.clip(max=1e9) ** 2 / 8), nan=1e3)

    verdict = stages.judge(held_out.inputs)
    gains = (deviance(verdict.guess) - deviance(rule.predict(held_out.inputs))).clip(-3, 3)
    mean, error = held_out.mean(gains), gains.std(0) / len(gains) ** 0.5
    if (verdict.excess > 1).mean() > _MOST_FLAGGED + 2 * stages.typicality.false_alarm:
        return bool(mean.mean() > -_LEAST_GAIN)
    return bool(mean.mean() > 0 and (mean > _LEAST_GAIN + 2 * error).any())


def _with_fit(
    stages: TrainedStages, task: Task, steering: Steering, region: tuple[Window, str], kept: list[Task]
) -> TrainedStages:
    window, where = region
    budget = Collector(steering.source, steering.first_stage).affordable
    first, most = min(_LINEAR, budget // 2), min(_NETWORK, budget // 2)
    collector = steering.collector(window, most)
    examples, free = steering.examples(collector, first)
    standard = window.standardise(free)
    # Draws in a tilted window fill only a part of it, and the rest is better left to the wider fits.
    middle, unit = (0.0, 1.0) if window.tilt is None else (standard.mean(0), standard.std(0).clip(max=1))
    located = replace(examples, targets=(standard - middle) / unit).take(slice(3 * _SEARCH))
    locator = fit_locator(located, task.seed)[0]

    def served(examples: Examples, free: np.ndarray) -> Task:
        location = locator.predict(examples.inputs)
        examples = untilted(examples, window.log_tilt(free), Link(task.low, task.high), task.seed)
        # Dividing by the window restores the prior. Its height at the estimate depends on the data alone, and
        # keeps the weights near one.
        log_weights = -0.5 * np.square(middle + unit * location.centre).sum(1) - window.log_height(free)
        weighted = replace(examples, weights=np.exp(log_weights.clip(-3, 2))).take(
            is_inside(location, WIDEST / unit)
        )
        if len(weighted) < 200:
            raise FitError("Too few data sets fall inside the window.")
        tasks.append(_task(task, replace(weighted, weights=weighted.weights / weighted.weights.mean())))
        return tasks[-1]

    tasks: list[Task] = []
    rule = fit_automatically(
        served(examples, free), lambda: served(*steering.examples(collector, most)), local=True
    )
    if not _gains(rule, stages, tasks[-1].held_out):
        return stages
    fit = SecondStageFit(rule, tasks[-1], stages.support)
    local = calibrate(fit, collector, stages.reader, stages.typicality.false_alarm)
    kept.append(tasks[-1])
    added = LocalFit(where, locator, rule, local.calibration, local.typicality, WIDEST / unit)
    return replace(stages, local_fits=(*stages.local_fits, added))
