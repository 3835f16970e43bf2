"""The default second stage: linear where that is enough, and a network where it is not."""

from collections.abc import Callable

import numpy as np

from ts_ppl.regressors.base import Rule, Task
from ts_ppl.regressors.correction import corrected
from ts_ppl.regressors.decision import with_decision
from ts_ppl.regressors.network import Network
from ts_ppl.regressors.pilot import fit_pilot

_NEGLIGIBLE_GAIN = 0.02


def _looks_gaussian(rule: Rule, task: Task) -> bool:
    """Gaussian errors of the predicted size leave nothing for a richer model to explain."""
    held = task.held_out
    errors = held.errors(rule.predict(held.inputs))[:, np.ptp(held.targets, axis=0) > 0]
    variance = held.mean(errors**2) + 1e-300
    slack = 4 / len(held) ** 0.5
    skewness, kurtosis = held.mean(errors**3) / variance**1.5, held.mean(errors**4) / variance**2
    return bool(
        (np.abs(kurtosis - 3) < 0.3 + 5 * slack).all() and (np.abs(skewness) < 0.1 + 2.5 * slack).all()
    )


def _log_error(rule: Rule, task: Task) -> float:
    held = task.held_out
    centre = np.clip(rule.predict(held.inputs).centre, task.low, task.high)
    return float(
        held.mean(np.log(np.abs(held.targets - centre) + 1e-4 * held.targets.std(0) + 1e-300)).mean()
    )


def _is_precise(rule: Rule, task: Task) -> bool:
    """Do the data shrink every parameter's spread tenfold? Then smooth corrections can do well."""
    held = task.held_out
    low, high = np.percentile(held.targets, [16, 84], axis=0)
    return bool((np.median(rule.predict(held.inputs).scale, axis=0) <= (high - low) / 20).all())


def fit_automatically(task: Task, larger: Callable[[], Task]) -> Rule:
    """Climb only while held-out risk still falls. ``larger`` gives the task with more simulations."""
    linear = Rule((fit_pilot(task),))
    precise = _is_precise(linear, task)
    if precise or _looks_gaussian(linear, task):
        linear, gain = corrected(linear, task, rounds=5 if precise else 1)
        if gain < _NEGLIGIBLE_GAIN and _looks_gaussian(linear, task):
            return with_decision(linear, task)
    task = larger()
    network = Network().fit(task)
    return (
        with_decision(linear, task)
        if _log_error(linear, task) < _log_error(network, task) - 0.005
        else network
    )
