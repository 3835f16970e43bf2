"""``train``: from a model, or from recorded pairs, to an estimator."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from ts_ppl.domain import Domain
from ts_ppl.errors import DataError, ModelError
from ts_ppl.limits import require_count
from ts_ppl.losses import Loss, resolve
from ts_ppl.model.problem import Problem
from ts_ppl.regressors.algebra import Scaler
from ts_ppl.regressors.automatic import fit_automatically
from ts_ppl.regressors.base import Examples, Regressor, Task
from ts_ppl.regressors.external import External
from ts_ppl.regressors.linear import Linear
from ts_ppl.regressors.neural import check_loss
from ts_ppl.seeds import Seed, entropy
from ts_ppl.simulation import Simulations
from ts_ppl.threads import single_blas
from ts_ppl.two_stage.default_summaries import default_parts
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.examples import Collector, Weight
from ts_ppl.two_stage.first_stage import FirstStage, attach
from ts_ppl.two_stage.reader import Reader
from ts_ppl.two_stage.sources import ModelSource, RecordedSource, Source
from ts_ppl.two_stage.support import Support

# Default numbers of simulations: for a linear second stage, and for a network.
_FIRST, _FULL = 2**15 + 2**13, 200_000
_LEAST, _VALUE_BUDGET = 50, 1.2e8


def train(
    source: Problem | Simulations,
    *,
    summary: Any = None,
    regressor: Any = None,
    loss: str | Loss = "squared",
    risk: Literal["bayes"] = "bayes",
    num_simulations: int | None = None,
    simulations: Simulations | None = None,
    repeats: int | None = None,
    proposal: Mapping[str, Any] | None = None,
    weight: Weight | None = None,
    false_alarm: float = 0.005,
    seed: Seed = 0,
) -> Estimator:
    """Train an amortised Two-Stage estimator.

    Args:
        source: A ``Problem`` to simulate, or recorded ``Simulations`` where there is no model.
        summary: The first stage: an object from ``ts.summaries``, a function of one data set, or a list of
            these. None chooses from the model's structure.
        regressor: The second stage: an object from ``ts.regressors`` or a scikit-learn regressor. None fits a
            linear one, and goes on to a network if held-out simulations show that there is more to learn.
        loss: ``"squared"``, ``"absolute"``, an object from ``ts.losses``, or ``loss(estimate, truth)``.
        risk: ``"bayes"`` minimises the loss on average over the prior.
        num_simulations: How many parameter draws to use, held-out ones included. None follows the cost of a
            draw and the second stage.
        simulations: Draws from ``ts.simulate`` to use in place of new ones.
        repeats: Data sets for each parameter draw.
        proposal: Distributions to draw from instead of the priors, by site.
        weight: A function of the parameter dict that weights each draw's loss.
        false_alarm: The share of the model's own data that may be called ``"atypical"``.
        seed: An int or a JAX key.
    """
    started = time.perf_counter()
    loss, regressor, repeats = resolve(loss), _regressor(regressor), 1 if repeats is None else repeats
    require_count("repeats", repeats)
    if num_simulations is not None:
        require_count("num_simulations", num_simulations, _LEAST)
    if risk != "bayes":
        raise ValueError(f"risk must be 'bayes', not {risk!r}.")
    if not 0 < false_alarm < 1:
        raise ValueError(f"false_alarm must lie strictly between 0 and 1, not {false_alarm!r}.")
    with single_blas():
        pairs = _source(source, simulations, proposal, repeats, entropy(seed))
        check_loss(loss, pairs.shapes)
        context = pairs.context()
        first_stage = FirstStage(
            tuple(default_parts(context, pairs.is_smooth) if summary is None else attach(summary, context))
        )
        collector = Collector(pairs, first_stage, weight, repeats)
        first, full = _counts(collector, num_simulations)
        examples = collector.examples(first if regressor is None or isinstance(regressor, Linear) else full)
        problem = pairs.problem
        domains = {name: problem.domain(name) for name in pairs.shapes} if problem else {}
        support = Support.fit(pairs.shapes, domains, examples.targets)
        tasks = [make_task(examples, support, loss, pairs.seed, repeats)]

        def larger() -> Task:
            tasks.append(make_task(collector.examples(full), support, loss, pairs.seed, repeats))
            return tasks[-1]

        rule = fit_automatically(tasks[0], larger) if regressor is None else regressor.fit(tasks[0])
        collector.warn()
        reader = Reader.for_problem(problem, list(pairs.shapes)) if problem else _recorded_reader(pairs)
        estimator = Estimator.calibrated(
            reader, first_stage, collector.names, rule, tasks[-1], support, false_alarm
        )
    record = {"simulations": collector.count, "dropped": collector.dropped, "risk": risk}
    return replace(estimator, training=record | {"seconds": time.perf_counter() - started})


def _regressor(regressor: Any) -> Regressor | None:
    if regressor is None or isinstance(regressor, Regressor):
        return regressor
    if isinstance(regressor, type) or not (hasattr(regressor, "fit") and hasattr(regressor, "predict")):
        raise TypeError(
            "regressor= takes an object such as ts.regressors.Network(), or a scikit-learn regressor, "
            f"not {regressor!r}."
        )
    return External(regressor)


def _source(source: Any, simulations: Simulations | None, proposal: Any, repeats: int, seed: int) -> Source:
    if isinstance(source, Simulations):
        source, simulations = None, source
    elif not isinstance(source, Problem):
        raise TypeError(
            f"ts.train takes a Problem from model.bind(...) or Simulations, not {type(source).__name__}."
        )
    if simulations is None:
        return ModelSource(source, seed, proposal, repeats)
    if proposal:
        raise ValueError(
            "proposal= cannot change simulations that already exist. Reweight them with weight=."
        )
    if len(simulations) < _LEAST:
        raise DataError(
            f"{len(simulations)} simulations are too few to train and calibrate on. Give at least {_LEAST}."
        )
    return RecordedSource(simulations, seed, source and ModelSource(source, seed), repeats)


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
    ranks = collector.ranks
    cost = sum(
        source.cost(site, len(ranks[site][1]) if site in ranks else None) for site in source.data_shapes
    )
    affordable = max(_VALUE_BUDGET / cost, 4000 if cost < 1e6 else 1000)
    first, full = (max(int(min(count, affordable)) // repeats, _LEAST) * repeats for count in (_FIRST, _FULL))
    return first, full


def make_task(examples: Examples, support: Support, loss: Loss, seed: int, repeats: int = 1) -> Task:
    """Hold out a share of the examples: a fifth of a few, and 8,192 of many."""
    if len(examples) < _LEAST // 2:
        raise ModelError(
            f"Only {len(examples)} simulations are usable. Raise num_simulations, or widen weight=."
        )
    if not len(Scaler.fit(examples.inputs.core).columns):
        raise ModelError(
            "The summary is the same for every simulation, so it teaches nothing. Choose another."
        )
    count = len(examples)
    held = (
        max(int(min(count / 5, max(count / 10, 1000), 8192) if count < _FIRST else 8192) // repeats, 1)
        * repeats
    )
    training, held_out = examples.take(slice(held, None)), examples.take(slice(held))
    return Task(training, held_out, support.shapes, support.low, support.high, loss, seed, repeats)
