"""Files of every released format open for good, and no stored class changes unnoticed."""

import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys

import numpy as np
import pytest
from box_models import waits
from stored_estimators import lifetimes, needs, regression, results
from write_format import FORMATS, stored_fields

import ts_ppl as ts
from ts_ppl.losses import Separable
from ts_ppl.regressors.base import Step
from ts_ppl.regressors.external import ExternalStep
from ts_ppl.regressors.feature_maps import FeatureFunction, FeatureMap
from ts_ppl.summaries.base import Part, TableSummary
from ts_ppl.summaries.function import FunctionPart
from ts_ppl.summaries.score import ScorePart
from ts_ppl.two_stage.saving.registry import CLASSES, FORMAT, MIGRATIONS, REGISTRY

FILES = sorted(FORMATS.glob("*/*.safetensors"))
CURRENT = FORMATS / str(FORMAT.version)
NEW_FORMAT = (
    "Saved estimators must open in every later release. Start a new format version: append a migration "
    "to MIGRATIONS in ts_ppl/two_stage/saving/registry.py, then run tests/storage/write_format.py."
)


def kept(path):
    with np.load(path.with_suffix(".npz")) as arrays:
        data = {name.removeprefix("data "): arrays[name] for name in arrays if name.startswith("data ")}
        return data, {name: arrays[name] for name in arrays if not name.startswith("data ")}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_kept_file_gives_its_results_and_saves_again(path, tmp_path):
    (data, expected), code = kept(path), needs(path.stem)
    estimator = ts.load(path, **code)
    found = results(estimator, data)
    assert list(found) == list(expected)
    assert found["status"].tolist() == expected.pop("status").tolist()
    for name, values in expected.items():
        # Single-precision products differ between BLAS builds. The outlying data set magnifies that.
        usual = np.s_[:, :4] if name.startswith("many") else np.s_[:]
        np.testing.assert_array_less(np.abs(found[name] - values)[usual] / values[1:2][usual], 2e-3, name)
    estimator.save(tmp_path / "again")
    again = ts.load(tmp_path / "again", **code)
    np.testing.assert_equal(results(again, data), found)
    assert repr(again) == repr(estimator)


@pytest.mark.parametrize("folder", sorted({path.parent for path in FILES}), ids=lambda path: path.name)
def test_a_kept_file_knows_its_model(folder):
    y = np.random.default_rng(0).weibull(2, 45) * 5
    estimator = ts.load(folder / "sizes.safetensors")
    assert estimator.estimate(lifetimes.bind(y)).point == estimator.estimate(y).point
    with pytest.raises(ts.DataError, match="site 'σ' has other values"):
        estimator.estimate(lifetimes.bind(y, most=20.001))
    with pytest.raises(ts.ModelError, match="the rate of site 'y' has other values"):
        ts.load(folder / "design.safetensors", problem=regression.bind(np.ones(24), x=y[:24]))


@pytest.mark.slow
def test_a_new_process_gives_the_same_bits_and_loads_no_heavy_library():
    path = CURRENT / "network.safetensors"
    script = (
        "import sys, numpy as np, ts_ppl as ts\n"
        "found = ts.load(sys.argv[1]).quietly(np.load(sys.argv[2])['data y'][0])\n"
        "print(np.array([found.point['scale'], *found.interval(0.9)['scale']]).tobytes().hex(), *sys.modules)"
    )
    command = [sys.executable, "-c", script, path, path.with_suffix(".npz")]
    bits, *modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert bits == results(ts.load(path), kept(path)[0])["single scale"][[0, 2, 3]].tobytes().hex()
    assert not {"arviz_base", "cvxpy", "matplotlib", "optax", "scipy.stats", "sklearn", "xarray"} & {*modules}


def test_no_stored_class_has_changed_its_fields():
    assert stored_fields() == json.loads((CURRENT / "fields.json").read_text()), NEW_FORMAT


def test_the_kept_files_hold_every_tag():
    trees = json.dumps([FORMAT.read(path)[0] for path in FILES])
    missing = CLASSES.keys() - set(re.findall(r'"tag": "([^"]+)"', trees))
    assert not missing, "Use these in tests/storage/stored_estimators.py, and write the files again."


def test_every_class_that_an_estimator_can_hold_is_registered():
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(ts.__path__, "ts_ppl.")]
    kinds = {kind for module in modules for kind in vars(module).values() if inspect.isclass(kind)}
    held = {
        kind
        for kind in kinds
        if kind.__module__.startswith("ts_ppl.")
        and issubclass(kind, Part | Step | TableSummary | FeatureMap | Separable)
        and not inspect.isabstract(kind)
    }
    hold_code = {FeatureFunction, ExternalStep, FunctionPart, ScorePart}
    assert held - REGISTRY.tags.keys() == hold_code, f"Give each new class a tag in CLASSES. {NEW_FORMAT}"


def test_an_older_file_passes_through_the_migrations(monkeypatch, tmp_path):
    def rename(tree, tensors):
        tree["fields"]["training"]["dict"].append(["migrated", True])

    monkeypatch.setitem(vars(FORMAT), "migrations", [*MIGRATIONS, rename])
    estimator = ts.load(CURRENT / "paper.safetensors")
    assert estimator.training.pop("migrated")
    estimator.save(tmp_path / "new")
    assert "migrated" not in ts.load(tmp_path / "new").training
    monkeypatch.undo()
    with pytest.raises(ts.DataError, match=r"newer .* Upgrade ts_ppl"):
        ts.load(tmp_path / "new")


@pytest.mark.parametrize("folder", sorted({path.parent for path in FILES}), ids=lambda path: path.name)
def test_a_kept_file_knows_its_black_box(folder):
    y = np.random.default_rng(0).exponential(0.7, 45)
    for name, data, identity in [
        ("box", y[:30], None),
        ("box_sizes", y, None),
        ("box_named", y[:30], "first version"),
    ]:
        estimator = ts.load(folder / f"{name}.safetensors")
        assert estimator.estimate(waits.bind(data, identity=identity)).point == estimator.estimate(data).point
        with pytest.raises(ts.DataError, match="concentration of site 'rate'"):
            estimator.estimate(waits.bind(data, 3.5, identity=identity))
    with pytest.raises(ts.DataError, match="identity='first version'"):
        estimator.estimate(waits.bind(data, identity="second version"))
