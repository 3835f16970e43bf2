"""One estimator for a range of sample sizes, against estimators trained for one size each."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from harness import DATA, has_data, options, print_table, timed

import ts_ppl as ts

SIZES = (20, 5000)


def weibull(y):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    shape = numpyro.sample("shape", dist.Uniform(1, 20))
    numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


def gev(y):
    loc = numpyro.sample("loc", dist.Normal(0, 10))
    scale = numpyro.sample("scale", dist.LogNormal(0, 1))
    concentration = numpyro.sample("concentration", dist.Uniform(-0.4, 0.4))
    numpyro.sample("y", ts.distributions.GEV(loc, scale, concentration), obs=y)


def counts(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 0.5))), obs=y)


def against_fixed(model, sizes, count):
    bind = lambda size: ts.simulator(model).bind(np.ones(size))  # noqa: E731
    ranged, seconds = timed(ts.train, bind(100), sizes=SIZES)
    rows = []
    for size in sizes:
        pairs = ts.simulate(bind(size), count, seed=1)
        own, fixed = (e.estimate_many(pairs.data["y"]) for e in (ranged, ts.train(bind(size))))
        ratios, scaled, covered = [], [], []
        for name, truth in pairs.params.items():
            squares = np.array([(result.point[name] - truth) ** 2 for result in (own, fixed)])
            ratios.append(np.divide(*squares.mean(1)))
            scaled.append(np.divide(*(squares / fixed.sd[name] ** 2).mean(1)))
            low, high = own.interval(0.9)[name]
            covered.append(np.mean((low <= truth) & (truth <= high)))
        rows.append(
            {
                "N": size,
                "MSE ratio, worst parameter": max(ratios),
                "the same, in standard errors": max(scaled),
                "90% coverage": f"{min(covered):.3f} to {max(covered):.3f}",
                "atypical": np.mean(own.status == "atypical"),
            }
        )
    print_table(f"{model.__name__}: sizes={SIZES}, trained in {seconds:.1f} s", rows)


def wind():
    table = pd.read_csv(DATA / "irish_wind.csv")
    stations = table.columns[3:]
    long = table.melt("month", stations, "station", "speed")
    exact = pd.read_csv(DATA / "irish_wind_mle.csv").query("month != 'all'").astype({"month": int})
    exact = exact.set_index(["station", "month"]).rename(columns={"scale_knots": "scale"})

    @ts.simulator
    def speeds(y, step=None):
        scale = numpyro.sample("scale", dist.LogUniform(1, 50))
        law = dist.Weibull(scale, numpyro.sample("shape", dist.LogUniform(0.5, 10)))
        numpyro.sample("y", ts.distributions.Rounded(law, step) if step else law, obs=y)

    rows, positive = [], long[long.speed > 0]
    plain, rounded = (
        timed(ts.train, speeds.bind(np.ones(540), step), sizes=(400, 700)) for step in (None, 0.04)
    )
    cases = {
        "Weibull, zeros dropped": (plain, positive),
        "Weibull": (plain, long),
        "Rounded": (rounded, long),
    }
    for name, ((estimator, training), data) in cases.items():
        result, seconds = timed(estimator.estimate_many, data.groupby(["station", "month"])["speed"])
        found, reference = result.to_pandas(), exact
        if name == "Rounded":  # the zeros are data, so the likelihood has to hold them too
            batch = speeds.bind(np.ones(540), 0.04).batch(y=data.groupby(["station", "month"])["speed"])
            reference = ts.mle(batch).to_pandas()
        errors = (found[["scale", "shape"]] / reference[["scale", "shape"]] - 1).abs().max()
        rows.append(
            {"model": name, "training, s": training, "estimates, ms": 1000 * seconds}
            | {f"largest {key} error, %": 100 * value for key, value in errors.items()}
            | {status: int((found.status == status).sum()) for status in ("invalid", "atypical")}
        )
    print_table(f"Irish wind, 144 groups, of which {(exact.n_zero_dropped > 0).sum()} hold zeros", rows)


if __name__ == "__main__":
    chosen = options(__doc__, ["weibull", "gev", "counts", "wind"])
    warnings.simplefilter("ignore", ts.ReliabilityWarning)
    for model in (weibull, gev, counts):
        if model.__name__ in chosen.sections:
            against_fixed(model, [20, 700] if chosen.quick else [20, 33, 100, 700, 5000], 10_000)
    if "wind" in chosen.sections and has_data("the wind speeds"):
        wind()
