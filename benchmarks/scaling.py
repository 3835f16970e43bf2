"""Dask workers on a 20 ms simulator, the overhead of a chunk, and the memory of linear training.

About five minutes on two idle cores.
"""

import resource
import tempfile
import time

import numpy as np
import numpyro
import numpyro.distributions as dist
from distributed import Client, LocalCluster
from harness import fresh, print_table, run_sections, timed

import ts_ppl as ts

CALLS = ("simulate", "train")


def lifetimes(rng, scale, shape, seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return scale * rng.weibull(shape, 100)


@ts.simulator
def weibull(y, seconds=None):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    shape = numpyro.sample("shape", dist.Uniform(1, 20))
    if seconds is None:
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)
    else:
        box = ts.distributions.BlackBox(lifetimes, scale, shape, seconds, shape=100, iid=True)
        numpyro.sample("y", box, obs=y)


def cluster_of(workers):
    return LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def workers(quick):
    count, problem = 60 if quick else 600, weibull.bind(np.ones(100), 0.02)
    options = {"num_simulations": count, "regressor": ts.regressors.Linear()}
    rows = []
    for size in (1, 2):
        with cluster_of(size) as cluster, Client(cluster) as client:
            start = timed(ts.train, problem, executor=client, **options | {"num_simulations": 50})[1]
            simulating = timed(ts.simulate, problem, count // 2, executor=client)[1]
            training = timed(ts.train, problem, executor=client, **options)[1]
        rows.append(
            {"workers": size, "first call, s": start, "simulate, s": simulating, "train, s": training}
        )
        rows[-1] |= {f"{call} speed-up": rows[0][f"{call}, s"] / rows[-1][f"{call}, s"] for call in CALLS}
    print_table(f"A 20 ms simulator on Dask: {count // 2} draws, and training on {count}", rows)


def overhead(quick):
    """The driver's process holds the scheduler too, and is the one part that more workers do not share."""
    count, problem, rows = 100 if quick else 1000, weibull.bind(np.ones(100), 0.0), []
    with cluster_of(1) as cluster, Client(cluster) as client, tempfile.TemporaryDirectory() as folder:
        ts.simulate(problem, 8, executor=client, cache=folder, seed=1, given={"scale": 1.0})
        for label, cache in (("no", None), ("yes", folder)):
            before = time.process_time()
            wall = timed(ts.simulate, problem, count, executor=client, cache=cache, seed=1, chunk_size=1)[1]
            serial = (time.process_time() - before) / count
            rows.append(
                {
                    "cache": label,
                    "wall, ms": 1000 * wall / count,
                    "driver and scheduler CPU, ms": 1000 * serial,
                    "least chunk for 1,000 busy workers, s": 1000 * serial,
                    "as 20 ms draws": int(np.ceil(1000 * serial / 0.02)),
                }
            )
    print_table("Overhead of one chunk on Dask; the last two columns are projected", rows)


def _train_linear(count):
    problem = weibull.bind(np.ones(10_000))
    estimator, seconds = timed(ts.train, problem, num_simulations=count, regressor=ts.regressors.Linear())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    errors = {f"held-out RMSE of {name}": rmse for name, rmse in estimator.validation["rmse"].items()}
    return {"simulations": f"{count:,}", "seconds": seconds, "peak memory, MB": peak} | errors


def memory(quick):
    counts = (70_000, 140_000) if quick else (100_000, 1_000_000, 4_000_000)
    print_table("Linear training on the Weibull task, N = 10,000", [fresh(_train_linear, n) for n in counts])


if __name__ == "__main__":
    run_sections(__doc__, {"workers": workers, "overhead": overhead, "memory": memory})
