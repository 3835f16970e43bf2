"""Rounds of simulation near one data set, and a second stage for that data set alone."""

from dataclasses import replace

import numpy as np

from ts_ppl._core.errors import FitError, ModelError
from ts_ppl._core.labels import flatten
from ts_ppl._core.limits import require_count, require_memory
from ts_ppl._core.seeds import generator
from ts_ppl.model.resizing import sample_sizes
from ts_ppl.regressors.automatic import fit_automatically
from ts_ppl.regressors.base import Inputs, Task
from ts_ppl.regressors.links import Link
from ts_ppl.results.estimate import Estimate
from ts_ppl.two_stage.examples import Collector, hold_out, require_summary
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.sources import ModelSource
from ts_ppl.two_stage.stages import SecondStageFit, TrainedStages, calibrate
from ts_ppl.two_stage.support import Support
from ts_ppl.two_stage.tilt import untilted
from ts_ppl.two_stage.windows import SEARCH_WIDTH, Steering, Window, steerable


def _first_window(support: Support, start: Estimate, steering: Steering) -> Window | None:
    """Around the amortised estimate, if that is sound and covers the sites to steer."""
    if start.status != "ok" or not start.point.keys() >= set(steering.names):
        return None
    point, sd = flatten(start.point, support.shapes), flatten(start.sd, support.shapes)
    scattered = point + sd * generator(0).normal(size=(4096, len(point)))
    # Folding at the bounds keeps the draws off them, where unconstrained coordinates are infinite.
    folded = 2 * support.clip(scattered) - scattered
    free = steering.free(support.project(folded, np.broadcast_to(sd, folded.shape)))
    free = free[np.isfinite(free).all(1) & (support.clip(folded) == folded).all(1)]
    if len(free) < len(folded) / 10:
        return None
    return Window.around(free.mean(0), SEARCH_WIDTH * (free - free.mean(0)))


def near_data(stages: TrainedStages, source: ModelSource) -> tuple[FirstStage, Inputs]:
    """The first stage at the size of the source's data, and their summaries.

    The source gets the estimator's targets, and any cache is checked.
    """
    support, problem, plan = stages.support, source.problem, source.plan
    first_stage = stages.first_stage.at(sample_sizes(problem)) if plan.sizes else stages.first_stage
    if missing := support.shapes.keys() - problem.sites.keys():
        raise ModelError(
            f"The estimator's parameter {min(missing)!r} is no site of this model. "
            "Use the model that made it."
        )
    source.shapes = support.shapes
    if plan.runner.cache:
        source.claim(plan.runner.cache)
        require_summary(plan.runner.cache, source, first_stage)
    data = {site: values[None] for site, values in stages.reader.one(problem).items()}
    return first_stage, first_stage.encode(first_stage.summarise(data))


def round_size(source: ModelSource, first_stage: FirstStage) -> int:
    """The default number of simulations in a round."""
    return min(12_288, Collector(source, first_stage).affordable // 4)


def refined_stages(
    stages: TrainedStages, source: ModelSource, start: Estimate, count: int | None
) -> TrainedStages:
    """``stages`` retrained near ``start``, their estimate for the source's data, in rounds of ``count``."""
    support, problem, plan = stages.support, source.problem, source.plan
    first_stage, observed = near_data(stages, source)
    if not (names := steerable(problem, list(support.shapes))):
        raise ModelError(
            f"refine needs a continuous latent site to steer, not an angle, and {list(support.shapes)} "
            "has none. Use estimate."
        )
    count = count or round_size(source, first_stage)
    require_count("num_simulations", count, 200)
    width = sum(part.shape[1] for part in observed) + 4 * sum(problem.sites[name].size for name in names)
    require_memory(24 * count * float(width), f"Rounds of {count:,} simulations", "Lower num_simulations.")

    steering = Steering(source, first_stage, names)
    window = steering.search(observed, _first_window(support, start, steering), min(count, 4096))[0]
    collector = steering.collector(window, count)
    examples, free = steering.examples(collector, count)
    try:
        examples = untilted(examples, window.log_tilt(free), Link(support.low, support.high), plan.seed)
    except FitError:  # then the draws fall short of the data, and the result says so
        collector = steering.collector(replace(window, tilt=None), count)
        examples = steering.examples(collector, count)[0]
    task = Task(*hold_out(examples), support.shapes, support.low, support.high, stages.loss, plan.seed)
    fit = SecondStageFit(fit_automatically(task, lambda: task, local=True), task, support)
    return calibrate(fit, collector, stages.reader, stages.typicality.false_alarm)
