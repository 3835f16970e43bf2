"""The default second stage: linear where that is enough, and a network where it is not."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ts_ppl._core.errors import FitError
from ts_ppl.regressors.base import Rule, Task
from ts_ppl.regressors.linear.correction import completed, corrected
from ts_ppl.regressors.network.regressor import Network
from ts_ppl.regressors.network.steps import with_decision
from ts_ppl.regressors.pilot import fit_pilot

_NO_GAIN, _NEGLIGIBLE_GAIN = 0.003, 0.02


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


def _is_clearly_better(rule: Rule, other: Rule, task: Task) -> bool:
    """Are the held-out errors of ``rule`` smaller than those of ``other``, beyond chance?"""
    held = task.held_out
    guesses = rule.predict(held.inputs), other.predict(held.inputs)
    unit = np.minimum(guesses[0].scale, guesses[1].scale)
    sizes = [np.log(np.hypot(unit, held.targets - g.centre.clip(task.low, task.high))) for g in guesses]
    gains = (sizes[1] - sizes[0]).mean(1)
    return bool(held.mean(gains) > 2 * gains.std() / len(held) ** 0.5)


def _is_precise(rule: Rule, task: Task) -> bool:
    """Do the data shrink every parameter's spread tenfold? Then smooth corrections can do well."""
    held = task.held_out
    # Where sample sizes vary, the smallest decide.
    sizes = held.inputs.known
    held = held.take(np.flatnonzero((sizes <= np.quantile(sizes, 0.1, axis=0)).all(1)))
    low, high = np.percentile(held.targets, [16, 84], axis=0)
    return bool((np.median(rule.predict(held.inputs).scale, axis=0) <= (high - low) / 20).all())


def fit_automatically(task: Task, larger: Callable[[], Task], local: bool = False) -> Rule:
    """Go on to richer rules while held-out risk falls. ``larger`` gives the task with more simulations.

    ``local`` says that the draws cover only a small region, where a linear rule is likely to do.
    """
    linear = pilot = Rule((fit_pilot(task),))
    if local or _is_precise(pilot, task):
        # A trial on a few of the examples is enough to show that there is nothing to correct.
        if _looks_gaussian(pilot, task) and corrected(pilot, task.limited(8192), rounds=1)[1] < _NO_GAIN:
            return with_decision(completed(pilot, task), task, [32])
        linear, gain = corrected(pilot, task, rounds=5)
        if gain < _NEGLIGIBLE_GAIN and _looks_gaussian(linear, task):
            return with_decision(completed(linear, task), task, [32])
    full = larger()
    with suppress(FitError):  # a network that diverges leaves the linear rule
        network = Network().after(pilot, full)
        if not _is_clearly_better(linear, network, full):
            return network
    rest = full.training.take(slice(len(task.training), None))
    return with_decision(completed(linear, replace(task, rest=rest.blocks)), full, [32])
