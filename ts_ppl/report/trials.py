"""Runs estimators on simulated data sets, and keeps a few numbers from each."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ts_ppl._core.errors import ModelError, ReliabilityWarning
from ts_ppl._core.labels import Shapes, flatten
from ts_ppl.model.data_arguments import plain_argument
from ts_ppl.model.problem import Problem
from ts_ppl.report.outcomes import is_posterior

Method = Callable[[Mapping[str, np.ndarray]], Any]
DEFAULT_LABEL = "Two-Stage"
# The intervals that place each truth for the calibration plot.
_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])


class Trials(NamedTuple):
    """One method on many data sets. Each array is ``(data sets, entries)``, but ``flagged`` has one axis."""

    truth: np.ndarray
    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    level: np.ndarray  # of the narrowest interval that holds the truth; uniform if they are calibrated
    flagged: np.ndarray


def labelled(estimators: Any) -> dict[str, Any]:
    """The public ``estimators`` argument as a dict. One estimator alone needs no label."""
    if isinstance(estimators, Mapping):
        return {str(label): estimator for label, estimator in estimators.items()}
    if hasattr(estimators, "estimate"):
        return {DEFAULT_LABEL: estimators}
    raise TypeError(
        f"estimators must be a dict such as {{'linear': estimator}}, not {type(estimators).__name__}."
    )


def as_method(problem: Problem, label: str, estimator: Any) -> Method:
    """A function of stacked data, from an estimator or from a function of a Batch such as ``ts.mle``."""
    if hasattr(estimator, "estimate_many"):
        return estimator.estimate_many
    if not callable(estimator):
        raise TypeError(
            f"Estimator {label!r} is a {type(estimator).__name__}. Pass a result of ts.train, "
            "or a function of a Batch such as ts.mle or ts.posterior."
        )
    arguments = {site: plain_argument(problem, site) or "" for site in problem.data_sites}
    for site, argument in arguments.items():
        if argument not in problem.program.arguments.named:
            raise ModelError(
                f"Estimator {label!r} needs simulated data as a model argument, but site {site!r} observes "
                "none unchanged. Give each data site its own argument, and pass that straight to obs=."
            )
    return lambda data: estimator(problem.batch(**{arguments[site]: data[site] for site in arguments}))


def run(
    label: str,
    method: Method,
    data: Any,
    truth: Mapping[str, np.ndarray],
    prob: float,
    rng: np.random.Generator,
) -> tuple[Shapes, Trials]:
    """The sites that the method estimates, among those in ``truth``, and how it did."""
    with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):  # they are counted instead
        result = method(data)
    point = result.mmse if is_posterior(result) else result.point
    shapes = {name: values.shape[1:] for name, values in truth.items() if name in point}
    if not shapes or any(np.shape(point[name]) != truth[name].shape for name in shapes):
        own = {name: np.shape(values)[1:] for name, values in point.items()}
        wanted = {name: values.shape[1:] for name, values in truth.items()}
        raise ModelError(f"Estimator {label!r} estimates {own}, not {wanted}. Train it on this problem.")
    true = flatten(truth, shapes)

    def ends(level: float) -> list[np.ndarray]:
        interval = result.interval(level)
        return [flatten({name: interval[name][end] for name in shapes}, shapes) for end in (0, 1)]

    misses = sum(((true < low) | (true > high)).astype(int) for low, high in map(ends, _LEVELS))
    edges = np.concatenate([[0], _LEVELS, [1]])
    level = rng.uniform(edges[misses], edges[misses + 1])
    flagged = ~np.asarray(result.reliable) if is_posterior(result) else np.asarray(result.status) != "ok"
    low, high = ends(prob)
    return shapes, Trials(true, flatten(point, shapes), low, high, level, flagged)
