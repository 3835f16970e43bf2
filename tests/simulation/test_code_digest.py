import argparse
import datetime
import sys
import threading
import types

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scale_models import LINEAR, SIZE, problem_of
from scipy import interpolate, stats

import ts_ppl as ts
from ts_ppl.distributions import BlackBox
from ts_ppl.distributions.code_digest import code_digest

pytestmark = pytest.mark.filterwarnings("ignore::ts_ppl.ReliabilityWarning")


def keys(k):
    c = {"sd": k, "log": []}

    def draw(rng, a):
        c["a"] = a
        c.update(b=2 * a)
        c["log"].append(a)
        return rng.normal(**{"loc": c["a"], "scale": c.get("sd")})

    return draw


def entries(k):
    theta, listed = np.array([k, 0.0]), [1.0, 0.0]

    def draw(rng, a):
        theta[1] = a
        listed[1] += 1
        return rng.normal(theta[1], theta[0] * listed[0])

    return draw


def methods(k):
    class Machine:
        def __init__(self):
            self.state, self.log, self.lock = {"sd": k, "calls": 0}, [], threading.Lock()

        def run(self, rng, a):
            with self.lock:
                self.state["calls"] += 1
            self.log.append(a)
            return rng.normal(a, self.state["sd"])

    return Machine().run


def class_dict(k):
    return type("Machine", (), {"P": {"sd": k}, "__call__": lambda self, rng, a: a * self.P["sd"]})()


def setter(k):
    class Machine:
        def set(self, sd):
            self.sd = sd

        def reset(self):
            self.x = self.sd

        def __call__(self, rng, a):
            self.reset()
            return rng.normal(a, self.x)

    machine = Machine()
    machine.set(k)
    return machine


def scratch(k):
    noise, mean, result, counts = np.zeros(3), np.zeros(3), np.zeros(3), {}

    def draw(rng, a):
        rng.standard_normal(out=noise)
        mean.fill(a)
        result[:] = mean + k * noise
        counts[a] = 1
        return result

    return draw


def helpers(k):
    state, world = {"n": 0, "sd": k}, types.SimpleNamespace(t=0)

    def tick(s, w):
        s["n"] += 1
        w.t += 1

    def scale(s):
        s = dict(s)
        s["sd"] *= 2
        return s["sd"]

    def draw(rng, a):
        tick(state, w=world)
        return rng.normal(a, scale(state))

    return draw


def enclosing(make, read):
    return lambda k: (lambda value: lambda rng, a: read(value, rng))(make(k))


@pytest.mark.parametrize(
    "make",
    [
        *(keys, entries, methods, class_dict, setter, scratch, helpers),
        enclosing(lambda k: argparse.Namespace(sd=k), lambda c, rng: c.sd),
        enclosing(datetime.timedelta, lambda span, rng: span.days),
        enclosing(lambda k: interpolate.CubicSpline([0, 1, 2], [0, k, 3]), lambda spline, rng: spline(0.5)),
        enclosing(lambda k: stats.norm(0, k), lambda law, rng: law.rvs(random_state=rng)),
    ],
)
def test_constants_count_and_calls_do_not(make):
    function = make(1)
    before = code_digest(function)
    function(np.random.default_rng(0), 3.0)
    assert code_digest(function) == before == code_digest(make(1)) != code_digest(make(2))


def test_a_list_that_is_read_counts_though_it_grows():
    def make(history):
        return lambda rng, a: history.append(a) or history[0]

    assert code_digest(make([1])) != code_digest(make([2]))


def test_a_module_that_is_imported_in_the_body_counts(tmp_path, monkeypatch):
    def draw(rng):
        import digest_settings

        return digest_settings.SD

    (tmp_path / "digest_settings.py").write_text("SD = 1\nOTHER = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before = code_digest(draw)
    sys.modules["digest_settings"].OTHER = 2
    assert code_digest(draw) == before
    sys.modules["digest_settings"].SD = 2
    assert code_digest(draw) != before


def test_state_that_is_not_understood_is_refused_with_the_remedy():
    path = np.ones(SIZE)

    def walk(rng, rate, size):
        for t in range(1, size):
            path[t] = path[t - 1] + rng.exponential(rate)
        return path

    problem = problem_of(walk)
    ts.simulate(problem, 2)
    with pytest.raises(ts.ModelError, match=r"BlackBox function of site 'y'.*identity="):
        ts.simulate(problem, 2)
    problem = problem_of(walk, identity="walk")
    np.testing.assert_array_equal(*(ts.simulate(problem, 2).data["y"] for _ in range(2)))


@pytest.mark.parametrize(("rows", "enclosed"), [(20, False), (30, True)])
def test_a_constant_is_not_taken_for_the_sample_size(tmp_path, rows, enclosed):
    def counts(k, size):
        def model(y):
            p, n = numpyro.sample("p", dist.Uniform(0.1, 0.9)), len(y)
            call = (
                [lambda r, p: r.binomial(k, p, n), p]
                if enclosed
                else [lambda r, p, n: r.binomial(k, p, n), p, n]
            )
            numpyro.sample("y", BlackBox(*call, shape=n, iid=True), obs=y)

        return ts.simulator(model).bind(np.random.default_rng(0).binomial(k, 0.3, size))

    ts.train(counts(20, rows), num_simulations=600, sizes=(10, 60), regressor=LINEAR).save(tmp_path / "e")
    loaded = ts.load(tmp_path / "e")
    for size in (20, 21, 30):
        assert loaded.estimate(counts(20, size)).point["p"] == pytest.approx(0.3, abs=0.08)
    with pytest.raises(ts.DataError, match=r"BlackBox function of site 'y'.*identity="):
        loaded.estimate(counts(25, 25))


def test_only_a_lone_number_stands_for_the_rows():
    def digest(k, size):
        return BlackBox(lambda rng: rng.binomial(k, 0.5, size), shape=size, iid=True).identity

    def from_array(k):
        return BlackBox(lambda rng, p: rng.binomial(k, p), np.full(k, 0.5), shape=k, iid=True).identity

    assert digest(7, 20) == digest(7, 30)
    assert digest(20, 20) != digest(25, 25)
    assert from_array(20) != from_array(25)


def test_one_nan_stands_for_a_whole_draw():
    drawn = BlackBox(lambda rng: np.nan, shape=5).draw([0], [])
    np.testing.assert_array_equal(drawn, np.full(5, np.nan), strict=True)


def test_a_stop_iteration_names_the_site_and_the_parameters():
    with pytest.raises(RuntimeError, match=r"StopIteration.*site 'y' at rate="):
        ts.simulate(problem_of(lambda rng, rate, size: next(iter([]))), 2)
