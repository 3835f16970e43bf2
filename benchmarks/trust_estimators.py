"""Is "ok" kept as a promise by estimators from default training, on the generated cases?"""

import argparse
import json
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import print_table
from trust_cases import cases

import ts_ppl as ts

REPORTED_SEED = 1  # training was tuned on seed 0
DATA_SETS = 10


def scores(result, reference):
    """For each parameter: the error in exact sds, the ratio of the sds, and the error in its own sds.

    A heavy-tailed posterior is judged by its quartiles, its central 68% and its median.
    """
    for name, exact in reference.items():
        point, sd = exact.near(result.point[name]), result.sd[name]
        if exact.heavy:
            low, high = result.interval(0.5)[name]
            error = np.hypot(exact.quantile_error(0.25, low), exact.quantile_error(0.75, high)) / 2**0.5
            ratio = np.ptp(result.interval(0.6827)[name]) / 2 / exact.spread
            yield error, ratio, abs(point - exact.quantile(0.5)) / sd
        else:
            yield abs(point - exact.mean) / exact.sd, sd / exact.sd, abs(point - exact.mean) / sd


def outcome(case):
    """The estimator is trained with the case's data bound, and judged on new data from the same truth."""
    started, rng = time.process_time(), np.random.default_rng(0)
    estimator = ts.train(case.problem())
    seconds, statuses, measured = time.process_time() - started, [], []
    for _ in range(DATA_SETS):
        result = estimator.quietly(y := case.simulate(rng))
        statuses.append(result.status == "ok")
        measured.append(list(scores(result, replace(case, y=y).reference())))
    ok, (errors, ratios, own_errors) = np.array(statuses), np.array(measured).transpose(2, 0, 1)
    rms, ratio = np.sqrt(np.square(errors).mean(0)).max(), np.median(ratios, axis=0)
    return {
        "met": bool(ok.mean() >= 0.9 and rms <= 0.5 and ((ratio >= 0.75) & (ratio <= 1.4)).all()),
        "ok": float(ok.mean()),
        "rms": float(rms),
        "sd ratio": float(ratio[np.abs(np.log(ratio)).argmax()]),
        "ok yet off": int((ok & (own_errors > 1).any(1)).sum()),
        "local fits": len(estimator.local_fits),
        "CPU s": seconds,
    }


def attempt(case):
    try:
        with warnings.catch_warnings(action="ignore"):
            row = outcome(case)
    except (ts.ModelError, ts.FitError, ts.DataError) as refusal:
        row = {"met": False, "ok": 0.0, "ok yet off": 0, "refusal": str(refusal)[:80]}
    print(case, row, file=sys.stderr, flush=True)
    return {"case": str(case), "data": kind(case), **row}


def kind(case):
    """Data that the model and its prior would all but never give are not ordinary."""
    if case.family == "cauchy" and len(case.y) > 7:
        return "half with a second cluster"
    return "in conflict with the prior" if case.style == "conflict" else "ordinary"


def summary(name, rows):
    return {
        "data": name,
        "cases": len(rows),
        "within the targets": float(np.mean([row["met"] for row in rows])),
        "data sets ok": float(np.mean([row["ok"] for row in rows])),
        "ok, yet over one own sd off": sum(row["ok yet off"] for row in rows) / (DATA_SETS * len(rows)),
    }


def estimators(quick, count=None, seed=REPORTED_SEED, log=None):
    every = cases(seed)
    order = np.random.default_rng(seed).permutation(len(every))[: 1 if quick else count]
    lines = log.read_text().splitlines() if log and log.exists() else []
    rows = [json.loads(line) for line in lines[: len(order)]]
    for i in order[len(rows) :]:
        rows.append(attempt(every[i]))
        if log:
            with log.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    groups = {
        name: [row for row in rows if row["data"] == name] for name in sorted({r["data"] for r in rows})
    }
    table = [summary(*group) for group in (groups | {"all": rows}).items()]
    print_table(f"Estimators on generated cases, seed {seed}", table)
    if faults := [row for row in rows if not row["met"] or row["ok yet off"]]:
        print_table("Cases that miss a target", faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, help="run only so many cases, chosen at random")
    parser.add_argument("--seed", type=int, default=REPORTED_SEED)
    parser.add_argument("--log", type=Path, help="a file of finished cases, from which a later run resumes")
    estimators(False, **vars(parser.parse_args()))
