"""Runs estimators on simulated data sets, and keeps a few numbers from each."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import ModelError, ReliabilityWarning
from ts_ppl._core.labels import entry_names, flatten
from ts_ppl.bounds.point import Values
from ts_ppl.model.generative import data_argument
from ts_ppl.model.problem import Problem
from ts_ppl.model.roles import continuous_parameters
from ts_ppl.report.outcomes import is_posterior, point_estimate
from ts_ppl.report.ranks import NUM_DRAWS, truth_ranks
from ts_ppl.results.estimate import interval_ends
from ts_ppl.results.posterior import Posterior
from ts_ppl.simulation import chunks
from ts_ppl.simulation.chunking import joined

BatchMethod = Callable[[Mapping[str, np.ndarray]], Any]
DEFAULT_LABEL = "Two-Stage"
# The intervals that place each truth for the calibration plot.
_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])


def labelled(estimators: Any) -> dict[str, Any]:
    """The public ``estimators`` argument as a dict. One estimator alone needs no label."""
    if isinstance(estimators, Mapping):
        return {str(label): estimator for label, estimator in estimators.items()}
    if hasattr(estimators, "estimate"):
        return {DEFAULT_LABEL: estimators}
    raise TypeError(
        f"estimators must be a dict such as {{'linear': estimator}}, not {type(estimators).__name__}."
    )


def as_method(problem: Problem, label: str, estimator: Any) -> BatchMethod:
    """A function of stacked data, from an estimator or from a function of a Batch such as ``ts.mle``."""
    if hasattr(estimator, "estimate_many"):
        return estimator.estimate_many
    if not callable(estimator):
        raise TypeError(
            f"Estimator {label!r} is a {type(estimator).__name__}. Pass a result of ts.train, "
            "or a function of a Batch such as ts.mle or ts.posterior."
        )
    arguments = {site: data_argument(problem, site) or "" for site in problem.data_sites}
    for site, argument in arguments.items():
        if argument not in problem.arguments.named:
            raise ModelError(
                f"Estimator {label!r} needs simulated data as a model argument, but site {site!r} observes "
                "none unchanged. Give each data site its own argument, and pass that straight to obs=."
            )
    return lambda data: estimator(problem.batch(**{arguments[site]: data[site] for site in arguments}))


@dataclass(frozen=True)
class Experiment:
    """Methods by label, which all see the same ``repeats`` data sets and give ``prob`` intervals.

    ``joint`` holds those estimators that also have a posterior.
    """

    problem: Problem
    methods: dict[str, BatchMethod]
    repeats: int
    prob: float
    joint: dict[str, Any]

    def run(self, held: Values, rng: np.random.Generator, bar: Any) -> tuple[Values, dict[str, pd.DataFrame]]:
        """The true targets and parameters, and each method's trials: a row per entry and data set.

        Sites that are not ``held`` are drawn from the prior. The data are never all in memory.
        """
        names = (*self.problem.targets, *(site.name for site in continuous_parameters(self.problem.program)))
        wider = replace(self.problem, targets=tuple(dict.fromkeys(names)))
        truths: list[Values] = []
        parts: dict[str, list[Values]] = {label: [] for label in self.methods}
        for chunk in chunks(wider, self.repeats, seed=rng.integers(2**62), given=held):
            truths.append(chunk.params)
            targets = {name: chunk.params[name] for name in self.problem.targets}
            for label in self.methods:
                parts[label].append(self._trials(label, chunk.data, targets, rng))
            bar.update(len(chunk))
        trials = {}
        for label, columns in parts.items():
            trials[label] = pd.DataFrame({name: array.T.ravel() for name, array in joined(columns).items()})
            trials[label].insert(1, "repeat", trials[label].index % self.repeats)
        return joined(truths), trials

    def _trials(self, label: str, data: Any, truth: Values, rng: np.random.Generator) -> Values:
        """The columns of the trials, each (data sets, entries), for the sites that the method estimates."""
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):  # they are counted
            posterior = result = self.methods[label](data)
            if label in self.joint:
                posterior = self.joint[label].posterior_many(
                    data, num_draws=NUM_DRAWS, seed=rng.spawn(1)[0].integers(2**62)
                )
        point = point_estimate(result)
        shapes = {name: values.shape[1:] for name, values in truth.items() if name in point}
        if not shapes or any(np.shape(point[name]) != truth[name].shape for name in shapes):
            got = {name: np.shape(values)[1:] for name, values in point.items()}
            wanted = {name: values.shape[1:] for name, values in truth.items()}
            raise ModelError(f"Estimator {label!r} estimates {got}, not {wanted}. Train it on this problem.")
        true = flatten(truth, shapes)

        def ends(prob: float) -> list[np.ndarray]:
            return [flatten(end, shapes) for end in interval_ends(result.interval(prob))]

        # The level of the narrowest interval that holds the truth is uniform if the intervals are calibrated.
        misses = sum(((true < low) | (true > high)).astype(int) for low, high in map(ends, _LEVELS))
        edges = np.concatenate([[0], _LEVELS, [1]])
        doubtful = ~np.asarray(result.reliable) if is_posterior(result) else np.asarray(result.status) != "ok"
        low, high = ends(self.prob)
        ranks, levels = np.full(true.shape, np.nan), np.full(len(true), np.nan)
        if isinstance(posterior, Posterior):
            ranks, levels = truth_ranks(posterior, true, shapes, rng.spawn(1)[0])
        return {
            "parameter": np.broadcast_to(np.array(entry_names(shapes), dtype=object), true.shape),
            "truth": true,
            "estimate": flatten(point, shapes),
            "low": low,
            "high": high,
            "level": rng.uniform(edges[misses], edges[misses + 1]),
            "rank": ranks,
            "joint_level": np.broadcast_to(levels[:, None], true.shape),
            "flagged": np.broadcast_to(doubtful[:, None], true.shape),
        }
