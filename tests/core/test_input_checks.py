"""The shared input checks, and how errors are shown."""

import pickle
import traceback

import jax.numpy as jnp
import numpy as np
import pytest

import ts_ppl as ts
from ts_ppl._core import limits


@pytest.mark.parametrize(
    ("check", "accepted", "refused"),
    [
        (limits.require_count, [1, np.int8(3)], [0, 1.0, True, "2", None]),
        (lambda name, value: limits.require_count(name, value, 0, 5), [0, 5], [-1, 6]),
        (limits.require_probability, [0.9, jnp.float32(0.5)], [0, 1, 90, np.nan, "0.9", None, [0.1, 0.2]]),
        (limits.require_share, [0, 1, [0.1, 0.9]], [-0.1, 1.1, np.nan, [], None]),
        (lambda name, value: limits.require_share(name, value, below=0.5), [0, 0.4], [0.5]),
        (limits.require_positive, [1e-300, [1, 2]], [0, -1, np.inf, np.nan, [1, 0], [], "1", True]),
        (lambda name, value: limits.require_positive(name, value, or_zero=True), [0, 1], [-1, np.inf]),
        (lambda name, value: limits.require_choice(name, value, ("a", None)), ["a", None], ["b", ["a"], 0]),
        (limits.require_finite_array, [[1, 2], 3.0, []], [[1, None], np.nan, ["a"], [[1], [2, 3]], [1j]]),
    ],
)
def test_a_check_lets_good_values_by_and_names_the_option_otherwise(check, accepted, refused):
    for value in accepted:
        check("option", value)
    for value in refused:
        with pytest.raises(ValueError, match=r"^option "):
            check("option", value)


@pytest.mark.parametrize("name", ["DataError", "ModelError", "FitError", "ReliabilityWarning"])
def test_an_error_shows_its_public_name_and_can_leave_a_worker(name):
    error = getattr(ts, name)("the cause")
    assert traceback.format_exception_only(error) == [f"ts_ppl.{name}: the cause\n"]
    assert type(pickle.loads(pickle.dumps(error))) is type(error)
