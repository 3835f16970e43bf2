"""Takes an exponential tilt of the prior back out of training examples.

Where the data lie on a steep flank of the prior, only draws from a tilted prior come near them. Importance
weights would undo the tilt, but leave few examples that count. So each target is moved instead, by the
cumulant expansion of its posterior in the tilt: for a normal posterior, by its covariance with the log tilt.
"""

from dataclasses import replace

import numpy as np

from ts_ppl._core.errors import FitError
from ts_ppl.losses import Squared
from ts_ppl.regressors.automatic import fit_automatically
from ts_ppl.regressors.base import Examples, Task
from ts_ppl.regressors.links import Link
from ts_ppl.two_stage.examples import hold_out

# The expansion is trusted while its first and second terms are within these, in posterior sds.
MOST_SHIFT, _MOST_BEND = 4.5, 0.45


def untilted(examples: Examples, log_tilt: np.ndarray, link: Link, seed: int) -> Examples:
    """Examples as under the prior, from those under the prior times ``exp(log_tilt)``, one for each.

    Raises ``FitError`` where the tilt is too strong for that.
    """
    if not log_tilt.any():
        return examples
    joint = replace(examples, targets=np.column_stack([link(examples.targets), log_tilt]))
    unbounded = np.full(joint.targets.shape[1], np.inf)
    task = Task(*hold_out(joint), {"real": unbounded.shape}, -unbounded, unbounded, Squared(), seed)
    guess = fit_automatically(task, lambda: task, local=True).predict(joint.inputs)
    errors = joint.errors(guess)
    errors -= errors.mean(0)
    tilt, strength = errors[:, -1:], guess.scale[:, -1:]
    bend = (errors * tilt**2).mean(0) * strength**2 / 2
    if not (np.median(strength) < MOST_SHIFT and np.median(np.abs(bend), axis=0).max() < _MOST_BEND):
        raise FitError("The data conflict with the prior too sharply for simulations to reach them.")
    shift = bend - (errors * tilt).mean(0) * strength
    stretch = np.exp(-(errors**2 * tilt).mean(0) * strength / 2)
    real = joint.targets + guess.scale * (shift + (stretch - 1) * errors)
    return replace(examples, targets=link.inverse(real[:, :-1])[0])
