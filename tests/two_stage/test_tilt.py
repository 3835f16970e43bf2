"""Taking a tilt of the prior out of training examples, against a conjugate posterior."""

import numpy as np
import pytest
from scipy import special

import ts_ppl as ts
from ts_ppl.regressors.base import Examples, Inputs
from ts_ppl.regressors.links import Link
from ts_ppl.two_stage.tilt import untilted


def errors_after_untilting(size, tilt):
    """In posterior sds of the log of an exponential rate, whose prior Gamma(size, size) gains rate**tilt."""
    rng = np.random.default_rng(0)
    rate = rng.gamma(size + tilt, 1 / size, (30_000, 1))
    posterior_rate = size + rng.gamma(size, 1 / rate)
    core = np.log(posterior_rate)
    examples = Examples(Inputs(core, core, core[:, :0], core[:, :0]), rate, np.ones(len(rate)))
    link = Link(np.zeros(1), np.full(1, np.inf))
    moved = untilted(examples, tilt * np.log(rate[:, 0]), link, seed=0).targets
    return (np.log(moved * posterior_rate) - special.digamma(2 * size)) / special.polygamma(
        1, 2 * size
    ) ** 0.5


def test_a_tilt_of_two_posterior_sds_is_undone():
    errors = errors_after_untilting(50, 22)
    assert errors.mean() == pytest.approx(0, abs=0.1)
    assert errors.std() == pytest.approx(1, abs=0.05)


def test_a_strong_tilt_of_a_skewed_posterior_is_refused():
    with pytest.raises(ts.FitError, match="conflict with the prior"):
        errors_after_untilting(2, 12)
