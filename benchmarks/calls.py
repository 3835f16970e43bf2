"""Every public call, cold and warm, at its usual size and at ten times that; the start; the limits."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
from gallery_models import weibull
from harness import fresh, measured, print_table, run_sections, timed

import ts_ppl as ts

# The values in a data set, the data sets, and the coefficients of a regression (None for the Weibull model).
JOBS = {
    "usual": (1000, 100, None),
    "10 x N": (10_000, 100, None),
    "10 x data sets": (1000, 1000, None),
    "2 parameters": (1000, 100, 2),
    "10 parameters": (1000, 100, 10),
    "50 parameters": (1000, 100, 50),
}


@ts.simulator
def regression(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ beta, 1.0), obs=y)


def one_job(size, sets, coefficients, quick):
    """By call: the seconds of its first and second use in this process, and the memory that either took."""
    warnings.simplefilter("ignore")
    rng, found = np.random.default_rng(0), {}
    if coefficients:
        x, truth = rng.normal(size=(size, coefficients)), {"beta": rng.normal(size=coefficients)}
        y = x @ truth["beta"] + rng.normal(size=(sets, size))
        model, arguments = regression, (x, y[0])
    else:
        y, truth = 5 * rng.weibull(3, (sets, size)), {"scale": 5.0, "shape": 3.0}
        model, arguments = weibull, (y[0],)

    def time(name, call):
        (result, cold, first), (_, warm, second) = measured(call), measured(call)
        found[name] = cold, warm, max(first, second)
        return result

    problem = time("bind", lambda: model.bind(*arguments))
    time("simulate, 10 for each data set", lambda: ts.simulate(problem, 10 * sets))
    estimator = time("train", lambda: ts.train(problem, num_simulations=2000 if quick else None))
    time("estimate", lambda: estimator.estimate(y[0]).interval(0.9))
    time("estimate_many", lambda: estimator.estimate_many(y).to_pandas())
    time("refine", lambda: estimator.refine(problem, num_simulations=2000 if quick else None))
    with tempfile.TemporaryDirectory() as folder:
        time("save", lambda: estimator.save(Path(folder, "estimator")))
        time("load", lambda: ts.load(Path(folder, "estimator")))
        for method in (ts.mle, ts.weighted, ts.posterior):
            time(f"{method.__name__}, on the batch", lambda f=method: f(problem.batch(y=y)).to_pandas())
        time("nuts, on 1 data set in 100", lambda: ts.nuts(problem.batch(y=y[::100])).to_pandas())
        time("crlb", lambda: ts.crlb(problem, truth))
        time(
            "assess, 10 for each data set",
            lambda: ts.assess(problem, estimator, at=[truth], repeats=10 * sets),
        )
        comparison = time("compare", lambda: ts.compare(problem, estimator))
        time("save_html", lambda: comparison.save_html(Path(folder, "report.html")))
    if not coefficients:
        start, z = {"shift": 0.0, "gain": 1.0}, rng.weibull(3, size)
        time("match", lambda: ts.match(y[0], z, lambda z, p: p["shift"] + p["gain"] * z, start))
    return found


def calls(quick, names=JOBS):
    jobs = {name: fresh(one_job, *JOBS[name], quick) for name in (["usual"] if quick else names)}
    cells = {
        "Seconds, cold / warm": lambda cold, warm, _: f"{cold:.2g} / {warm:.2g}",
        "Added memory, GB": lambda *found: f"{found[2]:.2f}",
    }
    for title, cell in cells.items():
        rows = [
            {"call": call} | {name: cell(*found[call]) for name, found in jobs.items() if call in found}
            for call in next(iter(jobs.values()))
        ]
        print_table(title, rows)


MODEL = """
import time
started = time.perf_counter()
{imports}
import numpy as np, numpyro, numpyro.distributions as dist

def weibull(y=None):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    shape = numpyro.sample("shape", dist.Uniform(1, 20))
    with numpyro.plate("units", 10_000):
        numpyro.sample("y", dist.Weibull(scale, shape), obs=y)

y = 5 * np.random.default_rng(0).weibull(3, 10_000)
{work}
print(time.perf_counter() - started)
"""
STARTS = {
    "import numpyro, one Predictive draw": (
        "import jax",
        "np.asarray(numpyro.infer.Predictive(weibull, num_samples=1)(jax.random.key(0))['y'])",
    ),
    "import ts_ppl, train, estimate": (
        "import ts_ppl as ts",
        "ts.train(ts.simulator(weibull).bind(y)).estimate(y)",
    ),
}


def start(quick):
    scripts = [MODEL.format(imports=imports, work=work) for imports, work in STARTS.values()]
    runs = [
        [float(subprocess.check_output([sys.executable, "-c", script])) for script in scripts]
        for _ in range(1 if quick else 7)
    ]
    seconds = np.median(runs, axis=0)
    rows = [
        {"program": n, "seconds": s, "ratio": s / seconds[0]} for n, s in zip(STARTS, seconds, strict=True)
    ]
    print_table(f"From a new process to a first result, median of {len(runs)}", rows)


def from_disk(count):
    warnings.simplefilter("ignore")
    estimator, rng = ts.train(weibull.bind(np.ones(100))), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        y = np.lib.format.open_memmap(Path(folder, "y.npy"), "w+", float, (count, 100))
        for i in range(0, count, 10_000):
            y[i : i + 10_000] = 5 * rng.weibull(3, (10_000, 100))
        y.flush()
        _, seconds, memory = measured(lambda: estimator.estimate_many(y).to_pandas())
    return {
        "data sets": f"{count:,}",
        "input GB": y.nbytes / 1e9,
        "seconds": seconds,
        "µs each": 1e6 * seconds / count,
        "added GB": memory,
    }


def many(quick):
    counts = [10**4, 10**5] if quick else [10**4, 10**5, 10**6, 4 * 10**6]
    print_table("estimate_many and to_pandas, memory-mapped, N = 100", [fresh(from_disk, n) for n in counts])


def refusals(quick):
    problem = weibull.bind(np.ones(1000))
    estimator = ts.train(problem, num_simulations=2000)
    endless = np.broadcast_to(np.ones(1000), (10**10, 1000))
    requests = {
        "simulate, 1e9 draws": lambda: ts.simulate(problem, 10**9),
        "train a network, 1e10 draws": lambda: ts.train(
            problem, regressor=ts.regressors.Network(), num_simulations=10**10
        ),
        "estimate_many, 1e10 data sets": lambda: estimator.estimate_many(endless),
        "refine, 1e10 draws": lambda: estimator.refine(problem, num_simulations=10**10),
        "weighted, 1e11 draws": lambda: ts.weighted(problem, num_draws=10**11),
        "nuts, 1e11 draws": lambda: ts.nuts(problem, num_samples=10**11),
        "posterior, 1e10 data sets": lambda: ts.posterior(problem.batch(y=endless)),
        "mle, 1e10 data sets": lambda: ts.mle(problem.batch(y=endless)),
        "assess, 1e10 repeats": lambda: ts.assess(problem, estimator, repeats=10**10),
    }

    def message(request):
        try:
            request()
        except ValueError as error:
            return str(error)
        return "NOT REFUSED"

    rows = []
    for name, request in requests.items():
        text, seconds = timed(message, request)
        rows.append({"request": name, "seconds": seconds, "message": text})
    print_table("Requests that cannot fit", rows)


if __name__ == "__main__":
    run_sections(__doc__, {"start": start, "calls": calls, "many": many, "refusals": refusals})
