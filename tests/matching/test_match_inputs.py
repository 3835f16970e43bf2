"""Input types, extreme units, bad input, verdicts and compilation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from ts_ppl._core.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl.matching import (
    Adversarial,
    Correlation,
    Huber,
    Moments,
    Noise,
    Paired,
    affine,
    match,
    match_many,
    scale,
    shift,
)

START = {"gain": 1.0, "offset": 0.0}
X, Z = np.random.default_rng(0).normal(size=(2, 400)) * [[3], [1]]


@pytest.mark.parametrize(
    "convert", [list, np.float32, pd.Series, pd.DataFrame, jnp.asarray, lambda v: pd.Series(v, dtype="Int64")]
)
def test_containers_and_dtypes_give_one_result(convert):
    x, z = (np.round(1000 * values).astype(int) for values in (X, Z))
    assert match(convert(x), convert(z), affine, START).params == pytest.approx(
        match(x, z, affine, START).params
    )


@pytest.mark.parametrize("method", ["correlation", "adversarial", "moments", "huber"])
@pytest.mark.parametrize(
    ("unit", "origin", "z_origin"), [(1, 1e9, 0), (1e-9, 0, 0), (1e9, 0, 0), (1, -2e9, 1e9)]
)
def test_units_and_origins_change_nothing(method, unit, origin, z_origin):
    plain = match(X, Z, affine, START, method=method)
    moved = match(unit * X + origin, Z + z_origin, affine, START, method=method)
    np.testing.assert_allclose((moved.transform(Z + z_origin) - origin) / unit, plain.transform(Z), atol=1e-3)
    assert not jax.config.jax_enable_x64


def test_a_numpy_transform_agrees_with_a_compiled_one_and_may_write_in_place():
    def in_place(z, params):
        z = np.asarray(z)
        z *= params["gain"]
        return z + params["offset"]

    assert match(X + 1e9, Z, in_place, START).params == pytest.approx(
        match(X + 1e9, Z, affine, START).params, rel=1e-4
    )


def test_params_keep_the_structure_of_init():
    class Sensor(NamedTuple):
        gain: np.ndarray
        rest: dict

    init = Sensor(np.ones((1, 1), dtype=int), {"offset": (0,), "link": jnp.asarray, "unit": "mV"})
    result = match(X, Z, lambda z, p: p.rest["link"](p.gain[0] * z + p.rest["offset"][0]), init)
    assert jax.tree.structure(result.params) == jax.tree.structure(init)
    assert result.params.gain.shape == (1, 1)
    assert result.params.gain[0, 0] == pytest.approx(match(X, Z, affine, START).params["gain"])


@pytest.fixture(scope="module")
def compilations():
    events = []

    def listen(event, *_, **__):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_calls_of_one_shape_compile_once_even_with_a_new_lambda(compilations):
    counts = []
    for offset in range(3):
        compilations.clear()
        match(X + offset, Z[offset : offset + 377], lambda z, p: p[0] * z - p[1], [1.0, offset], seed=offset)
        counts.append(len(compilations))
    assert counts == [1, 0, 0]


def test_references_of_similar_lengths_share_a_compilation(compilations):
    references = [Z[:size] for size in range(300, 310)]
    compilations.clear()
    result = match_many([X] * 10, references, lambda z, gain: 2 * gain * z, 1.0)
    assert len(compilations) == 1
    assert 2 * result.params[3] == pytest.approx(match(X, references[3], scale, 2.0).params, rel=1e-4)


def test_a_changed_closure_is_not_served_from_the_cache():
    known = np.array([0.0])

    def transform(z, offset):
        return 3 * z + known + offset

    first = match(X, Z, transform, 0.0).params
    known = np.array([5.0])
    assert match(X, Z, transform, 0.0).params == pytest.approx(first - 5, abs=1e-4)


GAIN = 1.0


def through_jax(z, offset):
    return GAIN * z + offset


def through_numpy(z, offset):
    return GAIN * np.asarray(z) + np.asarray(offset)


def through_a_callback(z, offset):
    """Has no derivative, since the callback takes the parameter."""
    return jax.pure_callback(through_numpy, z, z, offset)


def beside_a_callback(z, offset):
    """Is compiled, callback and all."""
    return jax.pure_callback(lambda z: GAIN * np.asarray(z), z, z, vmap_method="sequential") + offset


@pytest.mark.parametrize("transform", [through_jax, through_numpy, through_a_callback, beside_a_callback])
def test_a_changed_global_gives_the_new_answer_and_the_old_match_says_so(transform, monkeypatch):
    old = match(X, X + 10, transform, 0.0, method="moments")
    assert old.transform(X + 10) == pytest.approx(X, abs=1e-4)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "GAIN", 1.01)
        assert match(X, X + 10, transform, 0.0, method="moments").params == pytest.approx(-10.1, abs=0.01)
        for use in (lambda: old.transform(Z), old.interval, old.plot):
            with pytest.raises(ModelError, match="has changed"):
                use()
    assert old.bootstrap(2) == pytest.approx(-10, abs=1)


def test_callbacks_that_enclose_different_values_share_no_compiled_code():
    def enclosing(known):
        def transform(z, offset):
            return jax.pure_callback(lambda z: np.asarray(z) + known, z, z, vmap_method="sequential") + offset

        return transform

    offsets = [match(X, X, enclosing(known), 0.0, method="moments").params for known in (1, 2)]
    assert offsets == pytest.approx([-1, -2], abs=1e-4)


def test_a_change_beyond_the_fitted_samples_is_noticed():
    ceiling = 100.0
    result = match(X, X, lambda z, offset: jnp.minimum(z + offset, ceiling), 0.0)
    ceiling = 200.0
    with pytest.raises(ModelError, match="has changed"):
        result.transform([150.0])


def test_other_enclosed_arrays_compile_nothing(compilations):
    def enclosing(known):
        return lambda z, offset: 3 * z + known + offset

    first = match(X, Z, enclosing(np.array([0.0])), 0.0).params
    compilations.clear()
    assert match(X, Z, enclosing(np.array([5.0])), 0.0).params == pytest.approx(first - 5, abs=1e-4)
    assert not compilations


@pytest.mark.parametrize(
    ("x", "z", "noise", "message"),
    [
        ([], Z, None, "x is empty"),
        (X, np.empty((0, 2)), None, "z is empty"),
        (X, Z, [], "noise is empty"),
        (3.0, Z, None, "one sample"),
        ([1, np.nan, 2], Z, None, "non-finite.*row 1"),
        (X, [1, np.inf], None, "z has 1"),
        ([1, None, 2], Z, None, "missing"),
        (np.ma.masked_equal([1, 2, 3], 3), Z, None, "missing"),
        (["a", "b"], Z, None, "real numbers"),
        ([[1, 2], [3]], Z, None, "equal length"),
        (X + 1j, Z, None, "real numbers"),
        ([4, 4, 4], Z, None, "are equal"),
        (X.reshape(-1, 2, 2), Z, None, "match_many"),
        (X.reshape(2, -1), Z, None, "one sample per row"),
        (X.reshape(-1, 2), Z, None, "as many columns"),
        (X, Z.reshape(-1, 2), None, "as many columns"),
        (X, Z, Z.reshape(-1, 2), "noise gives shape"),
        (X, Z, Paired(Z[:9]), "one w for each z"),
        (pd.DataFrame({"a": X, "b": X}), pd.DataFrame({"b": Z, "a": Z}), None, "order"),
    ],
)
def test_bad_samples(x, z, noise, message):
    with pytest.raises(DataError, match=message):
        match(x, z, shift, 0.0, noise=noise)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: match(X.reshape(-1, 2), Z[:300].reshape(-1, 3), shift, np.zeros(2)), DataError, "shape"),
        (lambda: match(X, Z, affine, {"gain": 1.0}), ModelError, "offset"),
        (lambda: match(X, Z, "shift", 0.0), ModelError, "function"),
        (lambda: match(X, Z, shift, np.nan), ModelError, "finite starting"),
        (lambda: match(X, Z, shift, {}), ModelError, "finite starting"),
        (lambda: match(X, Z, shift, np.zeros(5000)), ModelError, "1,000"),
        (lambda: match(X, Z, lambda z, p: z / p, 0.0), ModelError, "non-finite values at init"),
        (lambda: match(X, Z, affine, START, method=Moments(1)), ModelError, "more powers"),
        (lambda: match(X, Z, shift, 0.0, method="mmd"), ValueError, "correlation"),
        (lambda: match(X, Z, shift, 0.0, method=Correlation(bandwidth=[1, 2])), ValueError, "each column"),
        (
            lambda: match(X, np.tile(Z, 100), shift, 0, noise=Noise(np.tile(Z, 100), draws=40_000)),
            DataError,
            "limit",
        ),
        (lambda: Correlation(bandwidth=0), ValueError, "positive"),
        (lambda: Correlation("cauchy"), ValueError, "laplace"),
        (lambda: Adversarial((lambda d: np.log(1 - d), np.log)), ModelError, "sigmoid"),
        (lambda: Moments(0.5), ValueError, "absolute"),
        (lambda: Huber(max_steps=0), ValueError, "max_steps"),
    ],
)
def test_bad_models_and_options(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("method", ["correlation", "adversarial", "moments", "huber"])
def test_a_transform_that_cannot_fit_is_reported(method):
    with pytest.warns(ReliabilityWarning, match="alike"):
        result = match(X, Z, shift, 0.0, method=method)
    assert (result.status, result.alike, result.converged) == ("mismatch", False, True)


def test_gross_outliers_are_reported_but_do_not_move_the_estimate():
    with pytest.warns(ReliabilityWarning, match="outliers"):
        result = match(np.r_[X, np.full(60, 1e6)], Z, affine, START)
    assert result.params == pytest.approx(match(X, Z, affine, START).params, abs=0.15)


def test_running_out_of_steps_is_reported():
    with pytest.warns(ReliabilityWarning, match="max_steps"):
        result = match(X, Z, affine, START, method=Adversarial(max_steps=1))
    assert (result.status, result.converged) == ("not converged", False)


def test_redundant_parameters_are_reported():
    with pytest.warns(ReliabilityWarning, match="redundant"):
        result = match(X, Z, lambda z, p: p[0] * p[1] * z, [1.0, 1.0])
    assert result.status == "unidentified"
    assert np.prod(result.params) == pytest.approx(match(X, Z, scale, 1.0).params, rel=1e-3)


@pytest.mark.parametrize("method", ["correlation", "adversarial", "moments", "huber"])
def test_columns_in_very_different_units(method):
    x, z = np.column_stack([1e-9 * X, 1e9 + np.roll(X, 1)]), np.column_stack([Z, np.roll(Z, 1)])
    result = match(x, z, affine, {"gain": np.ones(2), "offset": np.zeros(2)}, method=method)
    np.testing.assert_allclose(result.params["gain"], [3e-9, 3], rtol=0.2)


@pytest.mark.parametrize("second", [lambda v: v, np.zeros_like])
def test_a_repeated_or_constant_column_is_no_mismatch(second):
    x, z = (np.column_stack([values, second(values)]) for values in (X, 3 * Z))
    result = match(x + np.array([500, 7]), z, shift, np.zeros(2))
    np.testing.assert_allclose(result.params, [500, 7], atol=0.6)
