"""estimate_many over an array on disk."""

import tracemalloc

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ts_ppl as ts


@ts.simulator
def waits(y):
    numpyro.sample("y", dist.Exponential(numpyro.sample("rate", dist.Gamma(3, 2))), obs=y)


def test_a_memory_mapped_array_is_never_held_whole(tmp_path):
    count, size = 20_000, 2000
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (count, size))
    np.random.default_rng(0).standard_exponential(out=y, dtype=np.float32)
    y += 1e-9
    y[12_345, 7] = np.nan
    y.flush()
    y, problem = np.load(tmp_path / "y.npy", mmap_mode="r"), waits.bind(np.ones(size))
    estimator = ts.train(problem, num_simulations=5000, regressor=ts.regressors.Linear())
    exact = (3 + size) / (2 + y.sum(1, dtype=float))
    for wrap in (lambda y: y, lambda y: {"y": y}, lambda y: problem.batch(y=y)):
        tracemalloc.start()
        with pytest.warns(ts.ReliabilityWarning, match="1 of 20000.*12345"):
            result = estimator.estimate_many(wrap(y))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < y.nbytes / 2
        assert np.nanmean((result.point["rate"] - exact) ** 2) < 0.06 / size
        assert np.flatnonzero(np.isnan(result.point["rate"])).tolist() == [12_345]
