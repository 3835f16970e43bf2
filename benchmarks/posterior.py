"""The likelihood methods: accuracy against exact posteriors, and speed against NUTS compiled once."""

import time
import warnings

import exact
import jax
import numpy as np
import pandas as pd
from gallery_models import GALLERY, small_weibull, weibull
from harness import DATA, has_data, print_table, run_sections, timed
from numpyro.infer import MCMC, NUTS
from posterior_models import POSTERIORDB, posteriordb

import ts_ppl as ts


def grid(quick):
    if not has_data("the ball bearings"):
        return
    bearings = pd.read_csv(DATA / "ball_bearings.csv")["mrev"].to_numpy()
    large = 4 * np.random.default_rng(0).weibull(2, 1000 if quick else 10_000)
    cases = {
        f"Weibull, N = {len(large):,}": (
            weibull.bind(large),
            exact.weibull_grid(large, (1, 20), (1, 20), False),
        ),
        "Ball bearings": (
            small_weibull.bind(bearings),
            exact.weibull_grid(bearings, (10, 1000), (0.5, 10), True),
        ),
    }
    methods = {
        "ts.weighted": (0.1, lambda problem: ts.weighted(problem).mmse),
        "ts.nuts": (0.1, lambda problem: ts.nuts(problem).mmse),
        "ts.posterior": (0.1, lambda problem: ts.posterior(problem).mmse),
        "ts.train": (0.3, lambda problem: ts.train(problem).estimate(problem).point),
    }
    rows = []
    for case, (problem, (means, sds)) in cases.items():
        for method, (target, estimate) in methods.items():
            found, seconds = timed(estimate, problem)
            errors = {f"{name}, in sds": float(abs(found[name] - means[name]) / sds[name]) for name in means}
            rows.append({"data": case, "method": method, **errors, "target": target, "seconds": seconds})
    print_table("Distance from the posterior mean on a grid", rows)


def compiled_nuts():
    """The baseline: one chain of 500 + 1,000 steps in NumPyro's default float32, compiled once."""

    @jax.jit
    def run(key, y):
        mcmc = MCMC(NUTS(weibull), num_warmup=500, num_samples=1000, progress_bar=False)
        mcmc.run(key, y)
        return mcmc.get_samples()

    return lambda data: [
        timed(lambda i=i, y=y: jax.device_get(run(jax.random.key(i), y))) for i, y in enumerate(data)
    ]


def speed(quick):
    from arviz_stats.base import array_stats

    rng = np.random.default_rng(1)
    for size, count in ((200, 20), (10_000, 2)) if quick else ((200, 200), (10_000, 10)):
        jax.clear_caches()
        scale, shape = rng.uniform(1, 20, (2, 2, count, 1))
        batches = scale * rng.weibull(shape, (2, count, size))
        problem = weibull.bind(batches[0, 0])
        estimator, baseline = ts.train(problem), compiled_nuts()

        def amortised(data, estimator=None, problem=problem):
            result = ts.posterior(problem.batch(y=data), estimator)
            return result.to_pandas()["ess"].where(result.reliable, 0).sum()

        rows = []
        for state, data in zip(("cold", "warm"), batches, strict=True):
            chains, times = zip(*baseline(data), strict=True)
            sizes = np.array([min(array_stats.ess(v[None]) for v in chain.values()) for chain in chains])
            # A few data sets can stall NUTS in float32, so give it its median rate if that is better.
            rate = max(sizes.sum() / sum(times), np.median(sizes / times) if state == "warm" else 0)
            rows.append(
                {"state": state, "method": "NUTS", "seconds": sum(times), "ESS per second": round(rate)}
            )
            for method, start in (("ts.posterior", None), ("ts.posterior with an estimator", estimator)):
                ess, seconds = timed(amortised, data, start)
                own = {"method": method, "seconds": seconds, "ESS per second": round(ess / seconds)}
                rows.append({"state": state} | own | {"times NUTS": float(ess / seconds / rate)})
        print_table(f"{count} Weibull data sets of {size:,} values (target, warm: 10 times NUTS)", rows)
    print(
        "\nCold includes compilation; with an estimator, only what is left to compile. Training is left out. "
        "Warm NUTS has its overall rate or its median data set's, whichever is higher."
    )


def reference_posteriors(quick):
    if not has_data("posteriordb"):
        return
    rows = []
    for name in POSTERIORDB:
        problem, errors = posteriordb(DATA / "posteriordb", name)
        runs = [timed(ts.posterior, problem, seed=seed) for seed in range(2 if quick else 10)]
        mean, sd = np.max([errors(result) for result, _ in runs], 0)
        rows.append(
            {
                "case": name,
                "routes": ", ".join(sorted({result.method for result, _ in runs})),
                "reliable": f"{sum(result.reliable for result, _ in runs)} of {len(runs)}",
                "worst mean, in sds": float(mean),
                "worst sd": f"{sd:.1%}",
                "least ESS": round(min(result.ess for result, _ in runs)),
                "cold, s": runs[0][1],
                "warm, s": float(np.median([seconds for _, seconds in runs[1:]])),
            }
        )
    print_table("posteriordb, worst over parameters and seeds (targets: 0.15 sd and 15%)", rows)


def gallery(quick):
    rows = []
    for name, build in GALLERY.items():
        data, means, sds = jax.tree.map(lambda array: array[: 8 if quick else None], exact.reference(name))
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ts.ReliabilityWarning):
            result = ts.posterior(build().batch(y=data))
        seconds = time.perf_counter() - start
        errors = [np.abs(result.mmse[site] - means[site]) / sds[site] for site in means]
        worst = np.column_stack(errors).max(1)[result.reliable]
        rows.append(
            {
                "model": name,
                "reliable": f"{result.reliable.mean():.0%}",
                "of those, beyond 0.25 sd": f"{(worst > 0.25).mean():.0%}",
                "median error, in sds": float(np.median(worst)),
                "worst": float(worst.max()),
                "sent to NUTS": int((result.method == "NUTS").sum()),
                "seconds, cold": seconds,
            }
        )
    print_table(
        f"The gallery, {len(data)} data sets each (targets: 95% reliable, under 1% beyond 0.25 sd)", rows
    )


if __name__ == "__main__":
    run_sections(
        __doc__, {"grid": grid, "speed": speed, "posteriordb": reference_posteriors, "gallery": gallery}
    )
