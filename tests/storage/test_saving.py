"""Round trips of freshly trained estimators, the user's code, and files that go wrong."""

import errno
import json
import os
import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import stored_estimators as stored
from sklearn.tree import DecisionTreeRegressor
from stored_estimators import lifetimes, new_data, own_code, results, weibull_pairs
from write_format import FORMATS

import ts_ppl as ts
from ts_ppl.regressors import Linear
from ts_ppl.two_stage.saving.registry import FORMAT, REGISTRY

KEPT = FORMATS / "1"


@pytest.fixture(scope="module")
def small():
    return ts.train(weibull_pairs(), summary=ts.summaries.Quantiles(3), regressor=Linear())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "estimator.safetensors"


@pytest.mark.parametrize("name", ["sizes", "series", "paper", "own"])
def test_results_keep_every_bit(name, path):
    estimator, data = stored.TRAINERS[name](), new_data(name)
    estimator.save(str(path))
    loaded = ts.load(str(path), **stored.needs(name))
    np.testing.assert_equal(results(loaded, data), results(estimator, data))
    assert (repr(loaded), loaded._repr_html_()) == (repr(estimator), estimator._repr_html_())
    if name == "paper":
        pd.testing.assert_frame_equal(loaded.worst_case, estimator.worst_case, check_exact=True)
        assert loaded.least_favourable["shape"].equals(estimator.least_favourable["shape"])
    if name == "sizes":
        problem = lifetimes.bind(data["__metadata__"][0])
        assert pickle.loads(pickle.dumps(estimator)).estimate(problem).point == loaded.estimate(problem).point


def through_json(value):
    tree, tensors = REGISTRY.encode(value)
    tensors = safetensors.numpy.load(safetensors.numpy.save(tensors))
    return REGISTRY.decode(json.loads(json.dumps(tree, allow_nan=False)), tensors)


def test_plain_values_keep_their_types_and_order():
    value = {
        "z": (1, [2.0, -0.0, (), 2**70], None, True, "\ud800"),
        3: [np.inf, -np.inf, np.nan, 5e-324, 0.1 + 0.2],
        ("tag", "fields"): {"tag": "estimator", "fields": {}},
        "scalars": [np.float32(0.1), np.float64(0.1), np.int64(3), np.True_, np.array(-np.inf), jnp.ones(2)],
    }
    assert repr(through_json(value)) == repr(value)


def test_arrays_keep_their_layout():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = rng.integers(0, 6, rng.integers(1, 4))
        array = (100 * rng.normal(size=shape)).astype(rng.choice(["f8", "f4", "i8", "?"]))
        array = array[tuple(slice(None, None, rng.choice([1, 1, -1, 2, -3])) for _ in shape)]
        array = np.broadcast_to(array, (rng.integers(1, 3), *array.shape))
        array = array.transpose(rng.permutation(array.ndim))
        found = through_json(array)
        np.testing.assert_array_equal(found, array, strict=True)
        assert found.strides == array.strides or not array.size


def test_a_loaded_estimator_refines_and_serves_other_methods():
    estimator = ts.load(KEPT / "sizes.safetensors")
    problem = lifetimes.bind(np.random.default_rng(0).weibull(2, 50) * 5)
    posterior = ts.posterior(problem, estimator)
    assert posterior.reliable
    for estimate in (estimator.estimate(problem), estimator.refine(problem, num_simulations=1000)):
        assert abs(estimate.point["σ"] - posterior.mmse["σ"]) < posterior.sd["σ"]


def test_missing_code_is_named_all_at_once():
    with pytest.raises(ts.ModelError) as refusal:
        ts.load(KEPT / "own.safetensors")
    for text in ("extremes", "Exceedances", "with_squares", "Centred", "summary=...", "features=..."):
        assert text in str(refusal.value)
    with pytest.raises(ts.ModelError, match=r"problem behind Score.*problem=\.\.\."):
        ts.load(KEPT / "design.safetensors")
    with pytest.raises(TypeError, match=r"model\.bind"):
        ts.load(KEPT / "design.safetensors", problem=stored.regression)


@pytest.mark.parametrize(
    ("option", "wrong", "cause"),
    [
        ("summary", lambda y: stored.extremes(y) * 1.001, "other values"),
        ("summary", lambda y: stored.extremes(y)[:1], "other values"),
        ("summary", lambda y: y[1000 + int(y[0])], "IndexError"),
        ("features", lambda summaries: np.hstack([summaries, summaries**3]), "other values"),
        ("loss", "squared", "other values"),
    ],
)
def test_wrong_code_is_refused(option, wrong, cause):
    others = {"summary": own_code()["summary"][1:], "features": [stored.Centred()]}
    code = own_code() | {option: [*others[option], wrong] if option in others else wrong}
    with pytest.raises(ts.ModelError, match=f"needs the {option} .* At the stored probes, .*{cause}"):
        ts.load(KEPT / "own.safetensors", **code)


def test_code_is_known_by_what_it_does_and_the_loss_is_optional(path):
    summary = [stored.FromTypical(), lambda y: np.log(np.sort(y)[[0, -1]]), stored.Exceedances()]
    estimator = ts.load(KEPT / "own.safetensors", summary=summary, features=own_code()["features"])
    assert "lopsided loss" in repr(estimator)
    with pytest.raises(ts.ModelError, match=r"refine .* loss=\.\.\."):
        estimator.loss({}, {})
    estimator.save(path)
    whole = ts.load(path, **own_code())
    assert whole.loss is stored.lopsided
    np.testing.assert_equal(results(whole, new_data("own")), results(estimator, new_data("own")))


def test_what_could_never_be_loaded_is_refused_when_saving(small, path):
    rng = np.random.default_rng(0)
    noisy = ts.train(weibull_pairs(60), summary=lambda y: rng.choice(np.asarray(y), 2), regressor=Linear())
    with pytest.raises(ts.ModelError, match="other values at each call"):
        noisy.save(path)
    trees = ts.train(weibull_pairs(), summary=ts.summaries.Moments(), regressor=DecisionTreeRegressor())
    with pytest.raises(ts.ModelError, match=r"DecisionTreeRegressor.*pickle.*ts\.regressors\.Network"):
        trees.save(path)
    with pytest.raises(ts.ModelError, match="class Generator"):
        replace(small, training={"rng": rng}).save(path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_older_file_and_nothing_else(step, small, path, monkeypatch):
    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"older")
    monkeypatch.setattr(os, step, full_disk)
    with pytest.raises(OSError, match=r"Nothing was saved: No space.*estimator\.safetensors"):
        small.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"older"]


def test_permissions_and_links_are_those_of_a_plain_write(small, path):
    (plain := path.with_name("plain")).touch()
    small.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    plain.chmod(0o600)
    (link := path.with_name("link")).symlink_to(plain)
    small.save(link)
    assert link.is_symlink()
    assert plain.stat().st_mode & 0o777 == 0o600
    assert repr(ts.load(plain)) == repr(small)


def test_paths_that_cannot_serve(small, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        small.save(tmp_path / "absent" / "estimator")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        small.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        ts.load(tmp_path / "absent")


def test_damage_is_found_anywhere(small, path):
    small.save(path)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(content[:8], "little")
    for length in (0, 5, 9, header // 2, header, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ts.DataError, match="damaged"):
            ts.load(path)
    for position in [
        *range(150),
        *rng.integers(header - 8, size=200),
        *rng.integers(header, len(content), 50),
    ]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << rng.integers(8)
        path.write_bytes(flipped)
        with pytest.raises(ts.DataError, match=r"damaged|not a ts_ppl|newer"):
            ts.load(path)


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps({"weights": [1, 2]}),
        b"y\n1.5\n2.5\n3.5\n",
        safetensors.numpy.save({"weights": np.ones(2)}),
    ],
    ids=["pickle", "table", "weights"],
)
def test_foreign_files_are_refused(content, path):
    path.write_bytes(content)
    with pytest.raises(ts.DataError, match="not a ts_ppl estimator"):
        ts.load(path)


def test_a_name_in_a_file_is_never_looked_up_outside_the_registry(path):
    FORMAT.write(path, {"tag": "collections.OrderedDict", "fields": {}}, {})
    with pytest.raises(ts.DataError, match=r"does not know .*OrderedDict"):
        ts.load(path)
