"""Joint posteriors: two-sample scores on sbibm, training and drawing times, and coverage on the gallery.

Each row runs in a new process. ``peers`` adds sbi and BayesFlow to ``small`` and ``large``, for hours.
"""

import contextlib
import io
import tempfile
import time
import warnings

import numpy as np
import sbibm_tasks
from gallery_models import GALLERY
from harness import fresh, has_data, options, print_table, timed
from peer_flows import FLOWS

import ts_ppl as ts

DRAWS, FIRST_ROUND = 5000, 3000


def _fit(method, problem, count, quick):
    """A function from stacked data and a number of draws to the draws; and the seconds of training.

    Ours include the simulations, and the peers' do not.
    """
    if method == "ts_ppl":
        estimator, seconds = timed(ts.train, problem, joint=True, num_simulations=count)
        return lambda data, n: estimator.posterior_many(data, num_draws=n).draws["theta"], seconds

    def flat(values):
        return np.asarray(values, np.float32).reshape(len(values), -1)

    pairs = ts.simulate(problem, count)
    fit, draw = FLOWS[method](flat(pairs.data["y"]), flat(pairs.params["theta"]), quick)
    with (
        tempfile.TemporaryDirectory() as logs,
        contextlib.chdir(logs),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        fitted, seconds = timed(fit)
    return lambda data, n: draw(fitted, flat(data), n), seconds


def _score(draws, references, quick):
    pairs = list(zip(draws, references, strict=True))[: 1 if quick else None]
    return float(np.mean([sbibm_tasks.two_sample_score(*pair) for pair in pairs]))


def amortised(name, method, count, quick):
    problems, references = sbibm_tasks.references(name)
    draw, seconds = _fit(method, problems[0], count, quick)
    with warnings.catch_warnings(action="ignore"):
        draws = draw(np.array([problem.observed["y"] for problem in problems]), DRAWS)
        many = ts.simulate(problems[0], 100 if quick else 2000).data["y"]
        draw(many[:100], 1000)
        drawing = timed(draw, many, 1000)[1]
    row = {"task": name, "method": method, "score": _score(draws, references, quick)}
    return row | {"training s": seconds, "2,000 x 1,000 draws s": drawing}


def in_rounds(name, count, quick):
    problems, references = sbibm_tasks.references(name)
    started = time.perf_counter()
    estimator = ts.train(problems[0], joint=True, num_simulations=FIRST_ROUND)
    trained = time.perf_counter()
    fits = [estimator.posterior(p, num_simulations=count - FIRST_ROUND, num_draws=DRAWS) for p in problems]
    seconds = trained - started + (time.perf_counter() - trained) / len(fits)
    score = _score([fit.draws["theta"] for fit in fits], references, quick)
    return {
        "task": name,
        "method": "ts_ppl",
        "score": score,
        "reliable": sum(f.reliable for f in fits),
        "s": seconds,
    }


def coverage(name, quick):
    problem = GALLERY[name]()
    estimator, seconds = timed(ts.train, problem, joint=True, num_simulations=2000 if quick else None)
    assessment = ts.assess(problem, estimator, repeats=100 if quick else 2000)
    with warnings.catch_warnings(action="ignore"):
        reliable = estimator.posterior_many(ts.simulate(problem, 1000).data, num_draws=2).reliable.mean()
    covered = float(assessment.table["joint_coverage"].iloc[0])
    return {"model": name, "90% regions cover": covered, "reliable": float(reliable), "training s": seconds}


def with_means(rows):
    methods = dict.fromkeys(row["method"] for row in rows)
    means = ((m, float(np.mean([row["score"] for row in rows if row["method"] == m]))) for m in methods)
    return [*rows, *({"task": "mean", "method": method, "score": mean} for method, mean in means)]


if __name__ == "__main__":
    chosen = options(__doc__, ("small", "large", "rounds", "gallery", "peers"))
    quick, methods = chosen.quick, ["ts_ppl", *(FLOWS if "peers" in chosen.sections else ())]
    tasks = sbibm_tasks.TASKS[-1:] if quick else sbibm_tasks.TASKS
    for section, count in (("small", 10_000), ("large", 100_000)):
        if section in chosen.sections and has_data("sbibm"):
            rows = [fresh(amortised, name, method, count, quick) for name in tasks for method in methods]
            print_table(f"sbibm, {count:,} simulations", with_means(rows))
    if "rounds" in chosen.sections and has_data("sbibm"):
        print_table(
            "sbibm, 10,000 in rounds", with_means([fresh(in_rounds, n, 10_000, quick) for n in tasks])
        )
    if "gallery" in chosen.sections:
        print_table("Joint regions on the gallery", [fresh(coverage, name, quick) for name in GALLERY])
