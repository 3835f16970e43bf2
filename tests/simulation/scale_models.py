"""Models for the tests of black boxes, executors and caches. Workers and scripts import them."""

import os
import signal
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist

import ts_ppl as ts
from ts_ppl.distributions import BlackBox

SIZE = 20
LINEAR = ts.regressors.Linear()
calls = []


def waiting_times(rng, rate, size):
    calls.append(rate)
    return rng.exponential(1 / rate, size)


def problem_of(fn=waiting_times, concentration=3.0, **options):
    """Conjugate: the posterior of the rate is Gamma(concentration + SIZE, 2 + sum(y))."""

    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(concentration, 2))
        numpyro.sample("y", BlackBox(fn, rate, len(y), shape=len(y), iid=True, **options), obs=y)

    return ts.simulator(model).bind(np.ones(SIZE))


@ts.simulator
def line(x, y, noise=1.0):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(slope * x, noise), obs=y)


@ts.simulator
def waits(y):
    numpyro.sample("y", dist.Exponential(numpyro.sample("rate", dist.Uniform(1, 3))), obs=y)


def doomed(rng, rate, size, marker, at):
    """Kills its own process, once, at the draw whose rate is ``at``."""
    if rate == at and not os.path.exists(marker):
        open(marker, "x").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return waiting_times(rng, rate, size)


def assert_same(a, b):
    for name, values in (a.params | a.data).items():
        np.testing.assert_array_equal(values, (b.params | b.data)[name], strict=True)


def assert_same_estimator(a, b, data):
    one, other = (estimator.estimate_many(data) for estimator in (a, b))
    for name in one.point:
        np.testing.assert_array_equal(one.point[name], other.point[name])
        np.testing.assert_array_equal(one.interval(0.9)[name], other.interval(0.9)[name])


if __name__ == "__main__":
    import functools

    folder, marker, at = sys.argv[1:]
    problem = problem_of(functools.partial(doomed, marker=marker, at=float(at)))
    ts.simulate(problem, 100, cache=folder, chunk_size=8)
