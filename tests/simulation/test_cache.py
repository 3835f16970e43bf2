import functools
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
import scale_models
from scale_models import LINEAR, SIZE, assert_same, assert_same_estimator, calls, doomed, line, problem_of

import ts_ppl as ts
from ts_ppl.simulation import cache

pytestmark = pytest.mark.filterwarnings("ignore:.*atypical:ts_ppl.ReliabilityWarning")
BOX = problem_of()
REPLAYED = 2  # of each small stream of draws
TRAINING = {"num_simulations": 530, "regressor": LINEAR, "summary": ts.summaries.Quantiles(3)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def counted(function, *args, **kwargs):
    calls.clear()
    return function(*args, **kwargs), len(calls)


@pytest.mark.slow
def test_a_killed_driver_resumes_with_nothing_lost_or_repeated(tmp_path):
    expected, folder, marker = ts.simulate(BOX, 120), tmp_path / "cache", str(tmp_path / "killed")
    at = expected.params["rate"][43].item()
    killed = subprocess.run([sys.executable, scale_models.__file__, folder, marker, repr(at)], check=False)
    assert killed.returncode == -signal.SIGKILL
    problem = problem_of(functools.partial(doomed, marker=marker, at=at))
    resumed, count = counted(ts.simulate, problem, 120, cache=folder, chunk_size=7)
    assert_same(resumed, expected)
    assert count == 120 - 40 + REPLAYED
    fewer, count = counted(ts.simulate, problem, 13, cache=folder)
    assert_same(fewer, expected[:13])
    assert count == REPLAYED


def test_training_goes_on_from_a_smaller_run(tmp_path):
    ts.train(BOX, cache=tmp_path, chunk_size=100, **TRAINING)
    more = TRAINING | {"num_simulations": 600}
    resumed, count = counted(ts.train, BOX, cache=tmp_path, chunk_size=33, **more)
    assert count == 70 + 2 * REPLAYED
    assert_same_estimator(resumed, ts.train(BOX, **more), np.linspace(0.1, 2, 3 * SIZE).reshape(3, SIZE))


def test_damaged_files_are_redone_and_foreign_ones_left(tmp_path):
    foreign = {"notes.txt": b"mine", "ts_ppl-0-1-2.safetensors": b"", "weights.safetensors": b"\0" * 9}
    for name, content in foreign.items():
        (tmp_path / name).write_bytes(content)
    expected = ts.simulate(BOX, 50, cache=tmp_path, chunk_size=10)
    whole = contents(tmp_path)
    first, second, third, fourth, _ = sorted(tmp_path.glob("*0.safetensors"))
    first.write_bytes(whole[first.name][:-5])
    second.write_bytes(whole[second.name][:-5] + b"wrong")
    shutil.copy(fourth, third)
    (tmp_path / "ts_ppl-model.safetensors").write_bytes(b"")
    redone, count = counted(ts.simulate, BOX, 50, cache=tmp_path, chunk_size=10)
    assert_same(redone, expected)
    assert count == 30 + REPLAYED
    assert contents(tmp_path).items() >= foreign.items()


def test_chunks_do_not_outlive_the_record_of_their_model(tmp_path):
    ts.simulate(BOX, 5, cache=tmp_path)
    (tmp_path / "ts_ppl-model.safetensors").unlink()
    other = problem_of(concentration=4.0)
    assert_same(ts.simulate(other, 5, cache=tmp_path), ts.simulate(other, 5))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    ts.train(BOX, cache=folder, chunk_size=512, **TRAINING)
    return folder


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (problem_of(concentration=3.01), {}, "model: the concentration of site 'rate'"),
        (
            problem_of(lambda rng, rate, size: rng.gamma(2, rate, size)),
            {},
            "model: the code that draws site 'y'",
        ),
        (BOX.simulator.bind(np.ones(SIZE + 1)), {}, "model: the shape of site 'y'"),
        (BOX, {"seed": 1}, "another seed"),
        (BOX, {"repeats": 2}, "design: repeats="),
        (BOX, {"sizes": (5, 30)}, "design: sizes="),
        (BOX, {"proposal": {"rate": dist.Gamma(3, 1)}}, "design: proposal="),
        (BOX, {"summary": ts.summaries.Quantiles([0, 0.4, 1])}, "another summary"),
        (BOX, {"summary": np.mean}, "another summary"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(trained, problem, options, message):
    before = contents(trained)
    with pytest.raises(ts.DataError, match=message):
        ts.train(problem, cache=trained, **TRAINING | options)
    assert contents(trained) == before


def test_covariates_count_and_observations_do_not(tmp_path):
    x = np.linspace(0, 1, 9)
    ts.simulate(line.bind(x, x), 3000, cache=tmp_path)
    assert_same(ts.simulate(line.bind(x, -x), 7000, cache=tmp_path), ts.simulate(line.bind(x, x), 7000))
    with pytest.raises(ts.DataError, match="loc of site 'y'"):
        ts.simulate(line.bind(x[::-1], x), 300, cache=tmp_path)


def test_a_reworded_simulator_keeps_its_cache_and_a_changed_one_needs_an_identity(tmp_path):
    def reworded(rng, rate, size):
        return scale_models.waiting_times(rng, rate, size)

    def changed(rng, rate, size):
        return reworded(rng, rate, size)[::-1]

    ts.simulate(BOX, 10, cache=tmp_path)
    assert counted(ts.simulate, problem_of(reworded), 12, cache=tmp_path)[1] == 2 + REPLAYED
    with pytest.raises(ts.DataError) as raised:
        ts.simulate(problem_of(changed), 14, cache=tmp_path)
    identity = re.search(r"identity='(\w+)'", str(raised.value))[1]
    assert counted(ts.simulate, problem_of(changed, identity=identity), 14, cache=tmp_path)[1] == 2


def test_an_identity_skips_the_replay_and_has_to_stay(tmp_path):
    ts.simulate(problem_of(identity="first"), 10, cache=tmp_path)
    assert counted(ts.simulate, problem_of(identity="first"), 10, cache=tmp_path)[1] == 0
    with pytest.raises(ts.DataError, match="identity='first'"):
        ts.simulate(problem_of(identity="second"), 10, cache=tmp_path)


def test_an_object_that_fills_in_a_default_is_told_from_one_with_another_value(tmp_path):
    class Machine:
        def __init__(self, sd=None):
            self.sd = sd

        def __call__(self, rng, rate, size):
            if self.sd is None:
                self.sd = 1.0
            return rng.normal(rate, self.sd, size)

    first = ts.simulate(problem_of(Machine()), 20, cache=tmp_path)
    assert_same(ts.simulate(problem_of(Machine(1.0)), 20, cache=tmp_path), first)
    with pytest.raises(ts.DataError, match="the code that draws site 'y'"):
        ts.simulate(problem_of(Machine(10.0)), 20, cache=tmp_path)


@pytest.mark.parametrize(
    "call", [ts.simulate, lambda p, n, **o: ts.train(p, **TRAINING | o | {"num_simulations": n})]
)
def test_an_edited_file_is_refused_even_for_the_same_problem(tmp_path, call):
    (settings := tmp_path / "sd.txt").write_text("1")
    problem = problem_of(lambda rng, rate, size: rng.normal(rate, float(settings.read_text()), size))
    call(problem, 100, cache=tmp_path / "cache")
    before = contents(tmp_path / "cache")
    settings.write_text("10")
    with pytest.raises(ts.DataError, match="a file that it reads"):
        call(problem, 200, cache=tmp_path / "cache")
    assert contents(tmp_path / "cache") == before


def test_a_large_run_replays_under_a_hundredth(tmp_path):
    ts.simulate(BOX, 2000, cache=tmp_path)
    assert 2 <= counted(ts.simulate, BOX, 2000, cache=tmp_path)[1] < 20


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT", cache.FORMAT + 1)
        ts.simulate(BOX, 2, cache=tmp_path)
    with pytest.raises(ts.DataError, match="Upgrade"):
        ts.simulate(BOX, 2, cache=tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_kept_cache_opens_for_good(tmp_path, version):
    """Each folder was written by these two calls. Never write it again."""
    folder = shutil.copytree(Path(__file__).with_name(f"cache-format-{version}"), tmp_path / "cache")
    draws, simulated = counted(ts.simulate, BOX, 8, cache=folder, chunk_size=4)
    estimator, trained = counted(ts.train, BOX, cache=folder, chunk_size=512, **TRAINING)
    assert (simulated, trained) == (REPLAYED, 2 * REPLAYED)
    assert draws.params["rate"][0] == pytest.approx(1.3363224583214728, rel=1e-12)
    assert estimator.estimate(np.linspace(0.02, 1.5, SIZE)).point["rate"] == pytest.approx(1.34, rel=0.3)
    with pytest.raises(ts.DataError, match="the code that draws site 'y'"):
        ts.simulate(problem_of(lambda rng, rate, size: rng.gamma(2, rate, size)), 8, cache=folder)
