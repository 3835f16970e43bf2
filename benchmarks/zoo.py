"""``ts.compare`` on models in the styles of NumPyro's documentation, and three published fits, amortised.

``python benchmarks/zoo.py NAME`` runs one model. All of them take about ten minutes on one core.
"""

import warnings

from harness import DATA, has_data, options, print_table, timed
from zoo_models import ZOO
from zoo_published import PUBLISHED

import ts_ppl as ts

_METHODS = ("Two-Stage", "Weighted MMSE", "Posterior", "MLE")


def compared(name):
    comparison = ts.compare(ZOO[name]())
    table = comparison.table.assign(z=comparison.table["z"].abs()).groupby("method")
    largest, first = table["z"].max(), table.first()
    row = {"model": name}
    for method in _METHODS:
        ran = method in first.index
        row[method] = (
            f"{largest[method]:.2f}{'' if first['reliable'][method] else ' (flagged)'}" if ran else "-"
        )
    row["NUTS reliable"] = bool(first["reliable"].get("NUTS", False))
    seconds = {"training": comparison.training_seconds} | dict(first["seconds"])
    return row | {f"{key} s": f"{seconds[key]:.1f}" for key in ("training", "Posterior", "NUTS")}


def published(name, seeds):
    case = PUBLISHED[name]
    problem = case.problem(DATA)
    for seed in seeds:
        estimator, seconds = timed(ts.train, problem, seed=seed)
        with warnings.catch_warnings(action="ignore", category=ts.ReliabilityWarning):
            estimate = estimator.estimate(problem)
        errors = ", ".join(f"{site} {error:+.2f}" for site, error in case.errors(estimate.point).items())
        yield {"data": name, "seed": seed, "errors": errors, "status": estimate.status, "training s": seconds}


if __name__ == "__main__":
    chosen = options(__doc__, [*ZOO, *PUBLISHED])
    names = chosen.sections
    if unknown := set(names) - {*ZOO, *PUBLISHED}:
        raise SystemExit(f"No model is called {min(unknown)!r}. Choose from {[*ZOO, *PUBLISHED]}.")
    if chosen.quick and len(names) > 2:
        names = ["reparameterised", "port_pirie"]
    if rows := [compared(name) for name in names if name in ZOO]:
        print_table("Largest |z| against NUTS, on one data set", rows)
    seeds = range(1 if chosen.quick else 3)
    if (cases := [name for name in names if name in PUBLISHED]) and has_data("the published fits"):
        rows = [row for name in cases for row in published(name, seeds)]
        print_table("Amortised estimates less the published fits, in published standard errors", rows)
