"""Thousands of unequal groups of censored lifetimes: ts.mle against SciPy, and ts.posterior against NUTS."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from harness import fresh, options, print_table, timed
from numpyro.infer import MCMC, NUTS

import ts_ppl as ts

LEAST, MOST = 20, 200


@ts.simulator
def field_data(hours, running):
    scale = numpyro.sample("scale", dist.LogUniform(1.0, 10_000.0))
    shape = numpyro.sample("shape", dist.LogUniform(0.2, 20.0))
    with numpyro.plate("units", len(hours)):
        law = dist.RightCensoredDistribution(dist.Weibull(scale, shape), running)
        numpyro.sample("hours", law, obs=hours)


def fleet(count, seed=0):
    """Each group has its own size and Weibull law, and each unit its own age. About 40% are still running."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(count), rng.integers(LEAST, MOST + 1, count))
    scale, shape = rng.uniform(50, 200, count)[group], rng.uniform(0.8, 4, count)[group]
    life, age = scale * rng.weibull(shape), scale * rng.uniform(0.3, 2, len(group))
    return pd.DataFrame({"group": group, "hours": np.minimum(life, age), "running": life > age})


def first_groups(count, subset):
    table = fleet(count)
    return [
        (own["hours"].to_numpy(), own["running"].to_numpy())
        for _, own in table[table["group"] < subset].groupby("group")
    ]


def ours(method, count):
    """The table of results, and the seconds from the data frame to it: first, and then for other data."""

    def run(table):
        groups, some = table.groupby("group"), table[:LEAST]
        problem = field_data.bind(some["hours"], some["running"])
        return getattr(ts, method)(
            problem.batch(hours=groups["hours"], running=groups["running"])
        ).to_pandas()

    return *timed(run, fleet(count)), timed(run, fleet(count, seed=1))[1]


def scipy_loop(count, subset):
    from scipy import stats

    def fit(hours, running):
        return stats.weibull_min.fit(stats.CensoredData.right_censored(hours, running), floc=0)[::-2]

    data = first_groups(count, subset)
    fit(*data[0])
    fits, seconds = timed(lambda: [fit(*own) for own in data])
    return np.array(fits), seconds * count / subset


def compiled_nuts(count, subset):
    """One chain of 500 + 1,000 steps in NumPyro's default float32, padded and masked, in one jit."""
    from arviz_stats.base import array_stats

    def masked(hours, running, present):
        def hide(site):
            if site["name"] == "hours":
                site["fn"] = site["fn"].mask(present)

        numpyro.handlers.substitute(field_data, substitute_fn=hide)(hours, running)

    @jax.jit
    def run(key, *data):
        # From a random start the clipped survival function can hold a chain in a false mode.
        start = numpyro.infer.init_to_value(values={"scale": data[0].mean(), "shape": 1.0})
        mcmc = MCMC(NUTS(masked, init_strategy=start), num_warmup=500, num_samples=1000, progress_bar=False)
        mcmc.run(key, *data)
        return mcmc.get_samples()

    def chain(i, hours, running):
        data = [np.resize(column, MOST) for column in (hours, running)]
        draws = jax.device_get(run(jax.random.key(i), *data, np.arange(MOST) < len(hours)))
        return [draws["scale"], draws["shape"]]

    data = first_groups(count, subset)
    compiling = timed(chain, 0, *data[0])[1]
    chains, times = map(np.array, zip(*(timed(chain, i, *own) for i, own in enumerate(data)), strict=True))
    # NUTS gets its median time if that is better, so that a few stalled chains do not count against it.
    each, ess = min(times.mean(), np.median(times)), array_stats.ess(chains[:, :, None]).min(1)
    return chains.mean(2), chains.std(2), ess, compiling + each * (count - 1), each * count


def timings(name, cold, warm, peer=None):
    ratios = {"times faster, cold": peer[0] / cold, "times faster, warm": peer[1] / warm} if peer else {}
    return {"method": name, "cold, s": cold, "warm, s": warm} | ratios


def main(quick):
    count, subset = (300, 10) if quick else (5000, 200)
    names = ["scale", "shape"]
    fit, *fit_times = fresh(ours, "mle", count)
    result, *result_times = fresh(ours, "posterior", count)
    fits, loop_time = fresh(scipy_loop, count, subset)
    means, sds, ess, *nuts_times = fresh(compiled_nuts, count, subset)
    print_table(
        f"{count:,} groups of {LEAST} to {MOST} censored lifetimes (target: 10 times faster)",
        [
            timings("SciPy's censored fit, in a loop", loop_time, loop_time),
            timings("ts.mle", *fit_times, (loop_time, loop_time)),
            timings("NUTS, compiled once", *nuts_times),
            timings("ts.posterior", *result_times, nuts_times),
        ],
    )
    print(
        f"\nSciPy and NUTS were timed on the first {subset} groups, and scaled. Cold is a new process "
        "after its imports; ours includes binding, batching, compilation and the table of results."
    )
    good, reliable = (fit["status"] == "ok").sum(), result["reliable"].sum()
    gaps = np.abs(fit[names].to_numpy()[:subset] / fits - 1)
    errors = np.abs(result[names].to_numpy()[:subset] - means) / sds
    ratios = result[[f"{name}_sd" for name in names]].to_numpy()[:subset] / sds
    found = {
        "ts.mle against SciPy, relative difference": (np.median(gaps), gaps.max()),
        "ts.posterior against NUTS, mean, in sds": (np.median(errors), errors.max()),
        "ts.posterior against NUTS, sd, relative difference": (
            np.median(abs(ratios - 1)),
            abs(ratios - 1).max(),
        ),
        "Effective sample size of NUTS": (np.median(ess), ess.min()),
        "Effective sample size of ts.posterior": (result["ess"].median(), result["ess"].min()),
    }
    print_table(
        "Agreement", [{"measure": k, "median": float(a), "worst": float(b)} for k, (a, b) in found.items()]
    )
    print(f"\n{good:,} fits are ok, and {reliable:,} posteriors are reliable.")


if __name__ == "__main__":
    main(options(__doc__).quick)
