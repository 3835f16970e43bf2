import functools
import multiprocessing
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import numpyro.distributions as dist
import pytest
from distributed import Client, LocalCluster
from scale_models import LINEAR, SIZE, assert_same, assert_same_estimator, calls, doomed, problem_of, waits

import ts_ppl as ts

pytestmark = pytest.mark.filterwarnings("ignore:.*atypical:ts_ppl.ReliabilityWarning")
BOX, PLAIN = problem_of(), waits.bind(np.ones(SIZE))
DATA = np.random.default_rng(0).exponential(0.5, (8, SIZE))


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module", params=["threads", "spawn", "fork", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
    elif request.param == "threads":
        with ThreadPoolExecutor(3) as pool:
            yield pool
    else:
        with ProcessPoolExecutor(1, multiprocessing.get_context(request.param)) as pool:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("sys.unraisablehook", lambda _: None)  # JAX warns of every fork
                pool.submit(int).result()
            yield pool


@pytest.mark.slow
def test_draws_and_estimators_do_not_depend_on_workers_or_chunks(executor):
    assert_same(ts.simulate(BOX, 70)[:45], ts.simulate(BOX, 45, executor=executor, chunk_size=7))
    options = {"num_simulations": 600, "regressor": LINEAR}
    spread = ts.train(BOX, executor=executor, chunk_size=27, **options)
    assert_same_estimator(spread, ts.train(BOX, **options), DATA)


def test_an_exception_keeps_its_type_and_names_its_parameters(executor):
    class SolverError(Exception):
        def __init__(self, step, cause):
            super().__init__(f"step {step}: {cause}")
            self.lock = threading.Lock()

    rates = ts.simulate(BOX, 40).params["rate"]
    worst = rates.max().item()

    def failing(rng, rate, size):
        if rate == worst:
            raise SolverError(3, "too stiff")
        return np.ones(size)

    for own in (None, executor, executor):
        with pytest.raises(SolverError, match=rf"step 3: too stiff.*site 'y' at rate={worst!r}") as raised:
            ts.simulate(problem_of(failing), 40, executor=own, chunk_size=10)
        assert raised.value.parameters == {"rate": worst}


def test_a_killed_worker_changes_nothing(client, tmp_path):
    expected = ts.simulate(BOX, 60)
    fn = functools.partial(doomed, marker=str(tmp_path / "killed"), at=expected.params["rate"][33])
    assert_same(ts.simulate(problem_of(fn), 60, executor=client, chunk_size=4), expected)
    assert (tmp_path / "killed").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (PLAIN, {"num_simulations": 4200, "summary": [ts.summaries.Score(2), lambda y: np.log(y.sum())]}),
        (PLAIN, {"num_simulations": 300, "sizes": (10, 50), "summary": ts.summaries.Moments(1)}),
        (PLAIN, {"num_simulations": 2100, "repeats": 3, "proposal": {"rate": dist.Uniform(1, 4)}}),
        (BOX, {"num_simulations": 200, "sizes": (10, 50)}),
        (BOX, {"num_simulations": 50, "repeats": 12, "risk": "minimax"}),
    ],
)
def test_training_options_on_a_cluster_and_from_a_cache(client, tmp_path, problem, options):
    expected = ts.train(problem, regressor=LINEAR, **options)
    spread = ts.train(problem, regressor=LINEAR, executor=client, cache=tmp_path, chunk_size=50, **options)
    assert_same_estimator(spread, expected, DATA)
    calls.clear()
    idle = Holding()
    cached = ts.train(problem, regressor=LINEAR, executor=idle, cache=tmp_path, **options)
    assert_same_estimator(cached, expected, DATA)
    assert len(calls) <= 12  # a few stored draws are made again
    assert not idle.futures


def test_threads_trace_a_new_model_safely():
    problem = waits.bind(np.ones(SIZE + 1))
    with ThreadPoolExecutor(8) as pool:
        spread = ts.simulate(problem, 20_000, executor=pool, chunk_size=1)
    assert_same(spread, ts.simulate(problem, 20_000))
    assert_same(spread[:3], ts.simulate(problem, 3))


class Holding(Executor):
    """Runs nothing, and fails its first task once submissions have stopped."""

    def __init__(self):
        self.futures = []

    def submit(self, fn, /, *args):
        self.futures.append(Future())
        if len(self.futures) == 1:
            threading.Thread(target=self._fail).start()
        return self.futures[-1]

    def _fail(self):
        seen = 0
        while seen != (seen := len(self.futures)) or seen < 2:
            time.sleep(0.3)
        self.futures[0].set_exception(ConnectionError("lost"))


def test_enough_chunks_are_in_flight_for_a_large_cluster_and_a_failure_cancels_them():
    holding = Holding()
    with pytest.raises(ConnectionError, match="lost"):
        ts.simulate(BOX, 10**6, executor=holding)
    assert 1000 <= len(holding.futures) <= 2048
    assert all(future.cancelled() for future in holding.futures[1:])


def test_bad_options_are_refused(client):
    with pytest.raises(TypeError, match="Executor or a Dask Client"):
        ts.simulate(BOX, 5, executor=ThreadPoolExecutor)
    with pytest.raises(ValueError, match="chunk_size"):
        ts.train(BOX, chunk_size=0)
    with pytest.raises(ValueError, match="exist already"):
        ts.train(ts.simulate(BOX, 50), executor=client)
    lock = threading.Lock()
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(ts.ModelError, match="cannot be sent"),
    ):
        ts.simulate(problem_of(lambda rng, rate, size: np.ones(size) * lock.locked()), 5, executor=pool)
