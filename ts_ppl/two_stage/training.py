"""``train``: from a model, or from recorded pairs, to an estimator."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_count
from ts_ppl._core.seeds import Seed, entropy
from ts_ppl._core.threads import single_blas
from ts_ppl.losses import Loss, resolve
from ts_ppl.model.problem import Problem
from ts_ppl.regressors.automatic import fit_automatically
from ts_ppl.regressors.base import Examples, Regressor, Rule, Task
from ts_ppl.regressors.external import External
from ts_ppl.regressors.linear.regressor import ALL_ROWS, Linear
from ts_ppl.regressors.minimax.search import Minimax
from ts_ppl.regressors.network.steps import check_loss
from ts_ppl.simulation import Simulations
from ts_ppl.simulation.runner import Runner
from ts_ppl.summaries.defaults import default_parts
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.examples import MOST_STREAMED, Collector, Weight, make_task, require_room
from ts_ppl.two_stage.first_stage import FirstStage, Sizes, attach
from ts_ppl.two_stage.minimax import bayes_draws, fit_minimax
from ts_ppl.two_stage.probes import Probes
from ts_ppl.two_stage.reader import Reader
from ts_ppl.two_stage.recorded import RecordedSource
from ts_ppl.two_stage.reduction import require_summary
from ts_ppl.two_stage.sizes import SizedSource, checked_sizes
from ts_ppl.two_stage.sources import SLOW_FIRST, ModelSource, Source
from ts_ppl.two_stage.support import Support

# Default numbers of simulations: for a linear second stage, and for a network.
_FIRST, _FULL = 2**15 + 2**13, 200_000
_LEAST = 50
# A linear second stage holds as many simulations as its corrections read, and at least so many draws.
_HELD, _HELD_DRAWS = 50_000 + 2**13, 2048


def train(
    source: Problem | Simulations,
    *,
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
        summary: The first stage: an object from ``ts.summaries``, a function of one data set, or a list of
            these. None chooses from the model's structure.
        regressor: The second stage: an object from ``ts.regressors`` or a scikit-learn regressor. None fits a
            linear one, and goes on to a network if held-out simulations show that there is more to learn.
        loss: ``"squared"``, ``"absolute"``, an object from ``ts.losses``, or ``loss(estimate, truth)``.
        risk: ``"bayes"`` minimises the loss on average over the prior. ``"minimax"`` minimises each
            parameter's worst risk over the prior's range, and ``"relative minimax"`` its worst ratio of risk
            to the local error scale.
        num_simulations: How many parameter draws to use, held-out ones included. None follows the cost of a
            draw and the second stage: for a ``BlackBox`` it is 5,000, or 10,000 for a network.
        simulations: Draws from ``ts.simulate`` to use in place of new ones.
        repeats: Data sets for each parameter draw. None is one for Bayes risk; minimax then spends most
            where the risk is worst. Minimax with 1 bounds the largest error, not the largest risk.
        proposal: Distributions to draw from instead of the priors, by site.
        weight: A function of the parameter dict that weights each draw's loss.
        sizes: For i.i.d. data, the least and the greatest number of rows that the estimator should take.
        slack: For minimax, the share of the least worst risk that may be given up for a lower average risk.
        tail: For minimax, the probability cut from each unbounded side of a prior.
        false_alarm: The share of the model's own data that may be called ``"atypical"``.
        seed: An int or a JAX key. The estimator does not depend on the three options that follow.
        executor: A ``concurrent.futures.Executor`` or a Dask ``Client``, to simulate and summarise on.
        cache: A folder that keeps the summaries of finished chunks, from which a later call resumes.
        chunk_size: Simulations in each task and each file. None follows their number.
    """
    started = time.perf_counter()
    loss, regressor = resolve(loss), _regressor(regressor)
    if repeats is not None:
        require_count("repeats", repeats)
    if num_simulations is not None:
        require_count("num_simulations", num_simulations, _LEAST)
    if risk not in ("bayes", "minimax", "relative minimax"):
        raise ValueError(f"risk must be 'bayes', 'minimax' or 'relative minimax', not {risk!r}.")
    if not 0 < false_alarm < 1:
        raise ValueError(f"false_alarm must lie strictly between 0 and 1, not {false_alarm!r}.")
    minimax = None if risk == "bayes" else Minimax(loss, risk != "minimax", slack, tail)
    if sizes is not None:
        sizes = checked_sizes(sizes)
        if minimax:
            raise ValueError("The worst risk depends on the sample size. Train minimax without sizes=.")
    draws, each = num_simulations, repeats or 1
    if minimax and isinstance(source, Problem) and simulations is None:
        # Repeats serve the constraints. The Bayes rule underneath learns more from distinct draws.
        draws, each = bayes_draws(num_simulations, repeats), 1
    runner = Runner.of(executor, cache, chunk_size)
    with single_blas(), np.errstate(all="ignore"):  # the result is checked instead
        pairs = _source(
            source, simulations, proposal, each, entropy(seed), sizes, runner, draws and draws * each
        )
        pairs = SizedSource(pairs, sizes) if sizes else pairs
        check_loss(loss, pairs.shapes)
        context = pairs.context()
        first_stage = FirstStage(
            tuple(default_parts(context, pairs.is_smooth) if summary is None else attach(summary, context)),
            sizes,
        )
        if runner.cache:
            require_summary(runner.cache, pairs, first_stage)
        collectors = [collector := Collector(pairs, first_stage, weight, each)]
        rule, task, support = _fit_bayes(collector, regressor, loss, draws, stream=not minimax)
        if minimax:
            rule, further = fit_minimax(minimax, rule, task, regressor, collector, repeats, num_simulations)
            collectors += further
        for used in collectors:
            used.warn()
        problem = pairs.problem
        reader = Reader.for_problem(problem, list(pairs.shapes)) if problem else _recorded_reader(pairs)
        # Intervals come from errors that the fit has not seen, and only then do those rows join it.
        final = rule.details.pop(ALL_ROWS, rule)
        estimator = Estimator.calibrated(
            reader.for_sizes(sizes), first_stage, collector.names, rule, task, support, false_alarm
        )
    record = {"simulations": sum(c.count for c in collectors), "dropped": sum(c.dropped for c in collectors)}
    nuisance = [name for name in problem.targets if name not in pairs.shapes] if problem else []
    return replace(
        estimator,
        rule=final,
        probes=Probes.keep(context, first_stage, task),
        training=record | {"nuisance": nuisance} | {"risk": risk, "seconds": time.perf_counter() - started},
    )


def _fit_bayes(
    collector: Collector, regressor: Regressor | None, loss: Loss, draws: int | None, stream: bool
) -> tuple[Rule, Task, Support]:
    """The rule of least average risk, the largest task that was tried, and the parameters' support.

    With ``stream``, a linear rule holds only the first simulations, and sees the rest once.
    """
    source, repeats, (first, full) = collector.source, collector.repeats, _counts(collector, draws)
    first = first if regressor is None or isinstance(regressor, Linear) else full
    stream = stream and first <= MOST_STREAMED and (regressor is None or isinstance(regressor, Linear))
    examples = collector.examples(
        min(first, max(_HELD // repeats, _HELD_DRAWS) * repeats) if stream else first
    )
    support = Support.fit(source.shapes, *source.supports(), examples.targets)
    tasks: list[Task] = []

    def task_for(examples: Examples) -> Task:
        tasks.append(
            make_task(examples, source.shapes, support.low, support.high, loss, source.seed, repeats)
        )
        return tasks[-1]

    task = replace(task_for(examples), rest=(lambda: collector.rest(first)) if stream else None)
    if regressor is None:
        rule = fit_automatically(task, lambda: task_for(collector.examples(full)))
    else:
        rule = regressor.fit(task)
    return rule, tasks[-1], support


def _regressor(regressor: Any) -> Regressor | None:
    if regressor is None or isinstance(regressor, Regressor):
        return regressor
    if isinstance(regressor, type) or not (hasattr(regressor, "fit") and hasattr(regressor, "predict")):
        raise TypeError(
            "regressor= takes an object such as ts.regressors.Network(), or a scikit-learn regressor, "
            f"not {regressor!r}."
        )
    return External(regressor)


def _source(
    source: Any,
    simulations: Simulations | None,
    proposal: Any,
    repeats: int,
    seed: int,
    sizes: Sizes | None,
    runner: Runner,
    limit: int | None,
) -> Source:
    if isinstance(source, Simulations):
        source, simulations = None, source
    elif not isinstance(source, Problem):
        raise TypeError(
            f"ts.train takes a Problem from model.bind(...) or Simulations, not {type(source).__name__}."
        )
    if simulations is None:
        if limit and limit > MOST_STREAMED:
            require_room(limit, 100)  # a usual width, as the true one may take slow draws to find
        model = ModelSource(source, seed, proposal, repeats, bool(sizes), runner, limit)
        if runner.cache:
            model.claim(runner.cache, sizes)
        return model
    if runner.executor or runner.cache:
        raise ValueError(
            "executor= and cache= serve new simulations, and these exist already. Leave them out."
        )
    if proposal:
        raise ValueError(
            "proposal= cannot change simulations that already exist. Reweight them with weight=."
        )
    if len(simulations) < _LEAST:
        raise DataError(
            f"{len(simulations)} simulations are too few to train and calibrate on. Give at least {_LEAST}."
        )
    return RecordedSource(
        simulations, seed, source and ModelSource(source, seed, any_size=bool(sizes)), repeats, limit
    )


def _recorded_reader(source: Source) -> Reader:
    # The supports were only guessed from the pairs, so new data outside them are atypical, not invalid.
    return Reader(
        source.data_shapes, dict.fromkeys(source.data_shapes, Domain()), dict.fromkeys(source.data_shapes, "")
    )


def _counts(collector: Collector, requested: int | None) -> tuple[int, int]:
    """How many data sets to use at first, and if a network is needed. Neither depends on the clock."""
    source, repeats = collector.source, collector.repeats
    if requested is not None or source.available:
        count = min((requested or 2**62) * repeats, source.available or 2**62)
        return count, count
    first, full = (
        max(int(min(count, collector.affordable)) // repeats, _LEAST) * repeats
        for count in (SLOW_FIRST if source.slow else _FIRST, _FULL)
    )
    return first, full
