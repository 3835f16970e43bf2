"""How the likelihood methods and the bound scale with parameters, rows and data sets, on a logistic regression."""

import resource
import time
import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import fresh, options, print_table, timed

import ts_ppl as ts

METHODS = ("mle", "posterior", "weighted", "nuts", "crlb")
# Parameters, rows and data sets.
SIZES = [(2, 1000, 1), (10, 1000, 1), (50, 1000, 1), (10, 10_000, 1), (10, 1000, 10), (10, 1000, 100)]


@ts.simulator
def logistic(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 1.5).expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def measure(method, parameters, rows, count):
    def run(seed):
        rng = np.random.default_rng(seed)
        x, beta = rng.normal(size=(rows, parameters)), rng.normal(size=parameters) / parameters**0.5
        y = rng.logistic(size=(count, rows)) < x @ beta
        problem = logistic.bind(x, y[0])
        if method == "crlb":
            return ts.crlb(problem, {"beta": beta})
        return getattr(ts, method)(problem.batch(y=y) if count > 1 else problem)

    with warnings.catch_warnings(record=True) as caught:
        cold, start = timed(run, 0)[1], time.process_time()
        warm = timed(run, 1)[1]
    return {
        "cold, s": cold,
        "warm, s": warm,
        "warm, CPU s": time.process_time() - start,
        "peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "warnings": sum(issubclass(warning.category, ts.ReliabilityWarning) for warning in caught),
    }


if __name__ == "__main__":
    chosen = options(__doc__, METHODS)
    for method in chosen.sections:
        most = {"crlb": 1, "nuts": 10}.get(method, 100)
        sizes = [size for size in SIZES[: 1 if chosen.quick else None] if size[2] <= most]
        heads = [dict(zip(("parameters", "rows", "data sets"), size, strict=True)) for size in sizes]
        print_table(f"ts.{method}", [head | fresh(measure, method, *head.values()) for head in heads])
