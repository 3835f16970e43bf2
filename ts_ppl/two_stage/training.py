"""``train``: simulate, summarise, regress, calibrate."""

import os
import time
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import numpy as np

from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_choice, require_count, require_probability
from ts_ppl._core.seeds import Seed, entropy
from ts_ppl._core.threads import single_blas
from ts_ppl.losses import Loss, resolve
from ts_ppl.model.problem import Problem
from ts_ppl.regressors.automatic import fit_automatically
from ts_ppl.regressors.base import Examples, Regressor, Task
from ts_ppl.regressors.external import as_regressor
from ts_ppl.regressors.linear.regressor import ALL_ROWS, Linear
from ts_ppl.regressors.minimax.search import Minimax
from ts_ppl.regressors.network.steps import check_loss, freeze_loss
from ts_ppl.simulation import Simulations
from ts_ppl.simulation.runner import Runner
from ts_ppl.summaries.base import Context
from ts_ppl.summaries.defaults import as_in_old_caches
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.examples import (
    MOST_STREAMED,
    Collector,
    Weight,
    hold_out,
    require_room,
    require_summary,
)
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.focus import with_local_fits
from ts_ppl.two_stage.joint.learning import MOST_EXAMPLES, fit_joint, require_few_entries
from ts_ppl.two_stage.minimax import bayes_draws, fit_minimax
from ts_ppl.two_stage.reader import Reader
from ts_ppl.two_stage.sizes import SizedSource, checked_sizes
from ts_ppl.two_stage.sources import SLOW_FIRST, ModelSource, RecordedSource, SimulationPlan, Source
from ts_ppl.two_stage.stages import Probes, SecondStageFit, calibrate
from ts_ppl.two_stage.support import Support, angle_columns

# Default numbers of simulations: for a linear second stage, and for a network.
_FIRST, _FULL = 2**15 + 2**13, 200_000
_LEAST = 50
# A linear second stage holds as many simulations as its corrections read, and at least so many draws.
_HELD, _HELD_DRAWS = 50_000 + 2**13, 2048


def train(
    source: Problem | Simulations,
    *,
    joint: bool = False,
    summary: Any = None,
    regressor: Any = None,
    loss: str | Loss = "squared",
    risk: Literal["bayes", "minimax", "relative minimax"] = "bayes",
    num_simulations: int | None = None,
    simulations: Simulations | None = None,
    repeats: int | None = None,
    proposal: Mapping[str, Any] | None = None,
    weight: Weight | None = None,
    sizes: tuple[int, int] | None = None,
    slack: float = 0.01,
    tail: float = 0.005,
    false_alarm: float = 0.005,
    seed: Seed = 0,
    executor: Any = None,
    cache: str | os.PathLike[str] | None = None,
    chunk_size: int | None = None,
) -> Estimator:
    """Train an amortised Two-Stage estimator.

    Args:
        source: A ``Problem`` to simulate, or recorded ``Simulations`` where there is no model.
        joint: Also learn the joint posterior, for ``estimator.posterior``.
        summary: The first stage: an object from ``ts.summaries``, a function of one data set, or a list of
            these. None chooses from the model's structure.
        regressor: The second stage: an object from ``ts.regressors`` or a scikit-learn regressor. None fits a
            linear one, and goes on to a network if held-out simulations show that there is more to learn.
        loss: ``"squared"``, ``"absolute"``, an object from ``ts.losses``, or ``loss(estimate, truth)``.
        risk: ``"bayes"`` minimises the loss on average over the prior. ``"minimax"`` minimises each
            parameter's worst risk over the prior's range, and ``"relative minimax"`` its worst ratio of risk
            to the local error scale.
        num_simulations: How many parameter draws to use, held-out ones included. None follows the cost of a
            draw and the second stage: for a ``BlackBox`` it is 5,000, or 10,000 for a network. It also
            allows local fits, where a prior is vague or the fit is poor near the bound data.
        simulations: Draws from ``ts.simulate`` to use in place of new ones.
        repeats: Data sets for each parameter draw. None is one for Bayes risk; minimax then spends most
            where the risk is worst. Minimax with 1 bounds the largest error, not the largest risk.
        proposal: Distributions to draw from instead of the priors, by site.
        weight: A function of the parameter dict that weights each draw's loss.
        sizes: The least and the greatest number of rows that the estimator should take, for i.i.d. data or
            a series. Sites that are bound to different lengths vary independently.
        slack: For minimax, the share of the least worst risk that may be given up for a lower average risk.
        tail: For minimax, the probability cut from each unbounded side of a prior.
        false_alarm: The share of the model's own data that may be called ``"atypical"``.
        seed: An int or a JAX key. The estimator does not depend on the three options that follow.
        executor: A ``concurrent.futures.Executor`` or a Dask ``Client``, to simulate and summarise on.
        cache: A folder that keeps the summaries of finished chunks, from which a later call resumes.
        chunk_size: Simulations in each task and each file. None follows their number.
    """
    started = time.perf_counter()
    loss, regressor = resolve(loss), as_regressor(regressor)
    require_choice("risk", risk, ("bayes", "minimax", "relative minimax"))
    if not isinstance(joint, bool | np.bool_):
        raise TypeError(f"joint= takes True or False, not {joint!r}.")
    require_probability("false_alarm", false_alarm)
    if repeats is not None:
        require_count("repeats", repeats)
    if num_simulations is not None:
        require_count("num_simulations", num_simulations, _LEAST)
    sizes = None if sizes is None else checked_sizes(sizes)
    minimax = (
        None if risk == "bayes" else Minimax(loss, risk != "minimax", slack, tail, repeats, num_simulations)
    )
    if minimax and sizes:
        raise ValueError("The worst risk depends on the sample size. Train minimax without sizes=.")
    draws, each = num_simulations, repeats or 1
    if minimax and isinstance(source, Problem) and simulations is None:
        # Repeats serve the constraints. The Bayes rule underneath learns more from distinct draws.
        draws, each = bayes_draws(minimax), 1
    runner = Runner.of(executor, cache, chunk_size)
    plan = SimulationPlan(entropy(seed), proposal or {}, each, sizes, draws and draws * each, runner, joint)

    with single_blas(), np.errstate(all="ignore"):  # the result is checked instead
        # 1. Simulate. Pairs are drawn on demand, since the regression decides how many it needs.
        pairs = _pairs(source, simulations, plan)
        check_loss(loss, pairs.shapes)
        if joint:
            require_few_entries(pairs)

        # 2. Summarise.
        context = pairs.context()
        first_stage = _first_stage(summary, context, pairs)
        collector = Collector(pairs, first_stage, weight)

        # 3. Regress.
        fit, collectors = _regress(collector, regressor, loss, not minimax, joint), [collector]
        regions = [_held_examples(collector, fit.task)] if joint else []
        if minimax:
            rule, further = fit_minimax(minimax, fit.rule, fit.task, regressor, collector)
            fit, collectors = fit._replace(rule=rule), [collector, *further]
        for used in collectors:
            used.warn()

        # 4. Calibrate, on errors that the fit has not seen. Only then may those rows join it.
        final_rule = fit.rule.details.pop(ALL_ROWS, fit.rule)
        stages = calibrate(fit, collector, _reader(pairs), false_alarm)

        # 5. Where the choices are left open, fit again in the regions that one fit serves badly.
        chosen = regressor, num_simulations, minimax, weight, proposal or None, pairs.available
        if all(option is None for option in chosen) and each == 1:
            stages, further = with_local_fits(stages, fit.task, collector, local_tasks := list[Task]())
            collectors += further
            regions += [(task.training, task.held_out) for task in local_tasks]

        # 6. Learn the density of the parameters given the same summaries.
        if joint:
            stages = replace(stages, joint=fit_joint(pairs, first_stage, regions))

    targets = pairs.problem.targets if pairs.problem else ()
    record = {
        "simulations": sum(used.count for used in collectors),
        "dropped": sum(used.dropped for used in collectors),
        "nuisance": [name for name in targets if name not in pairs.shapes],
        "risk": risk,
        "seconds": time.perf_counter() - started,
    }
    probes = Probes.keep(context, first_stage, fit.task, recorded=pairs.available is not None)
    return Estimator.of(replace(stages, rule=final_rule, training=record, probes=probes))


def _pairs(source: Any, simulations: Simulations | None, plan: SimulationPlan) -> Source:
    """New simulations of a problem, or those that the user has."""
    if isinstance(source, Simulations):
        source, simulations = None, source
    elif not isinstance(source, Problem):
        raise TypeError(
            f"ts.train takes a Problem from model.bind(...) or Simulations, not {type(source).__name__}."
        )
    pairs: Source
    if simulations is None:
        if plan.limit and plan.limit > MOST_STREAMED:
            require_room(plan.limit, 100)  # a usual width, as the true one may take slow draws to find
        pairs = model = ModelSource(source, plan)
        if plan.runner.cache:
            model.claim(plan.runner.cache)
    elif plan.runner.executor or plan.runner.cache:
        raise ValueError(
            "executor= and cache= serve new simulations, and these exist already. Leave them out."
        )
    elif plan.proposal:
        raise ValueError(
            "proposal= cannot change simulations that already exist. Reweight them with weight=."
        )
    elif len(simulations) < _LEAST:
        raise DataError(
            f"{len(simulations)} simulations are too few to train and calibrate on. Give at least {_LEAST}."
        )
    else:
        pairs = RecordedSource(simulations, plan, source)
    return SizedSource(pairs, plan.sizes) if plan.sizes else pairs


def _first_stage(summary: Any, context: Context, pairs: Source) -> FirstStage:
    """A cache that holds an earlier release's default summaries goes on with those."""
    first_stage = FirstStage.of(summary, context)
    if cache := pairs.plan.runner.cache:
        try:
            require_summary(cache, pairs, first_stage)
        except DataError:
            if summary is not None:
                raise
            first_stage = FirstStage.of(None, as_in_old_caches(context))
            require_summary(cache, pairs, first_stage)
    if len(angles := angle_columns(pairs.supports()[0], pairs.shapes)):
        count = int(np.clip(2**23 // pairs.data_size, 256, 4096))
        first_stage = first_stage.for_angles(angles, *context.examples(count))
    return first_stage


def _held_examples(collector: Collector, task: Task) -> tuple[Examples, Examples]:
    """The task's own, unless the collector holds more."""
    if len(collector.targets) <= len(task.training) + len(task.held_out) + collector.dropped:
        return task.training, task.held_out
    return hold_out(copy(collector).examples(len(collector.targets)), collector.repeats)


def _regress(
    collector: Collector, regressor: Regressor | None, loss: Loss, stream: bool, joint: bool
) -> SecondStageFit:
    """The rule of least average risk.

    With ``stream``, a linear rule holds only the first simulations, and sees the rest once. A ``joint``
    posterior needs them again, so then the collector holds more.
    """
    source, repeats = collector.source, collector.repeats
    linear_count, network_count = _counts(collector)
    starts_linear = regressor is None or isinstance(regressor, Linear)
    count = linear_count if starts_linear else network_count
    stream = stream and starts_linear and count <= MOST_STREAMED
    most_held = max(_HELD // repeats, _HELD_DRAWS) * repeats if stream else count
    held = collector.examples(min(count, max(most_held, joint * MOST_EXAMPLES // repeats * repeats)))
    examples, later = held.take(slice(most_held)), held.take(slice(most_held, None))
    support = Support.fit(source.shapes, *source.supports(), examples.targets)
    loss = freeze_loss(loss, examples.targets, source.shapes)
    tasks: list[Task] = []

    def task_for(examples: Examples) -> Task:
        parts = hold_out(examples, repeats)
        tasks.append(Task(*parts, source.shapes, support.low, support.high, loss, source.plan.seed, repeats))
        return tasks[-1]

    task = replace(
        task_for(examples), rest=(lambda: chain(later.blocks(), collector.rest(count))) if stream else None
    )
    if regressor is None:
        rule = fit_automatically(task, lambda: task_for(collector.examples(network_count)))
    else:
        rule = regressor.fit(task)
    return SecondStageFit(rule, tasks[-1], support)


def _counts(collector: Collector) -> tuple[int, int]:
    """How many data sets a linear second stage gets, and a network. Neither depends on the clock."""
    source, repeats = collector.source, collector.repeats
    if limits := [limit for limit in (source.plan.limit, source.available) if limit]:
        return min(limits), min(limits)
    linear_count, network_count = (
        max(min(count, collector.affordable) // repeats, _LEAST) * repeats
        for count in (SLOW_FIRST if source.slow else _FIRST, _FULL)
    )
    return linear_count, network_count


def _reader(pairs: Source) -> Reader:
    if pairs.problem is None:
        return Reader.for_pairs(pairs.data_shapes).for_sizes(pairs.plan.sizes)
    return Reader.for_problem(pairs.problem, list(pairs.shapes)).for_sizes(pairs.plan.sizes)
