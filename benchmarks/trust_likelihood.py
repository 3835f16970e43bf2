"""Are "reliable" and "ok" kept as promises by ts.posterior and ts.mle, on the generated cases?"""

import warnings

import numpy as np
from harness import print_table, run_sections
from trust_cases import LEVELS, cases

import ts_ppl as ts

REPORTED_SEED = 1  # the methods were tuned on seed 0


def posterior_error(result, reference):
    """The worst error in sds: of five quantiles, and unless the tails are heavy, of the mean and the sd."""
    errors = []
    for name, exact in reference.items():
        errors += [exact.quantile_error(level, result.quantile(level)[name]) for level in LEVELS]
        if not exact.heavy:
            errors.append(abs(exact.near(result.mmse[name]) - exact.mean) / exact.sd)
            errors.append(abs(result.sd[name] / exact.sd - 1))
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def outcome(case):
    problem = case.problem()
    with warnings.catch_warnings(action="ignore", category=ts.ReliabilityWarning):
        posterior, maximum = ts.posterior(problem), ts.mle(problem)
    at_estimate = case.log_likelihood(*(maximum.point[name] for name in case.priors))
    return {
        "reliable": bool(posterior.reliable),
        "error": posterior_error(posterior, case.reference()),
        "ok": maximum.status == "ok",
        "shortfall": float(case.highest_log_likelihood() - at_estimate),
    }


def likelihood(quick, seed=REPORTED_SEED):
    chosen = cases(seed)[:: 60 if quick else 1]
    outcomes = [outcome(case) for case in chosen]
    columns = {name: np.array([each[name] for each in outcomes]) for name in outcomes[0]}
    off, beaten = (
        columns["reliable"] & (columns["error"] > 0.25),
        columns["ok"] & (columns["shortfall"] > 1e-3),
    )
    summary = {
        "cases": len(chosen),
        "ts.posterior reliable": float(columns["reliable"].mean()),
        "of those, over 0.25 sd off": int(off.sum()),
        "their largest error": float(columns["error"][columns["reliable"]].max()),
        "ts.mle ok": float(columns["ok"].mean()),
        "of those, with a higher maximum": int(beaten.sum()),
    }
    print_table(f"Likelihood methods on generated cases, seed {seed}", [summary])
    if (faults := np.flatnonzero(off | beaten | ~columns["reliable"])).size:
        print_table(
            "Cases that are wrong or not reliable", [{"case": chosen[i], **outcomes[i]} for i in faults]
        )


if __name__ == "__main__":
    run_sections(__doc__, {"likelihood": likelihood})
