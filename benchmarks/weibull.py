"""The main job: Weibull data, both priors U(1, 20), N = 10,000, beside sbi, BayesFlow and SciPy."""

import resource

import numpy as np
from gallery_models import weibull, weibull_bound
from harness import best_time, fresh, geometric_mean, options, print_table, timed
from methods import fit
from scipy import stats

import ts_ppl as ts

SIX = [(2, 2), (2, 8), (4, 2), (4, 8), (8, 2), (8, 8)]
ELSEWHERE = [(1.3, 1.3), (1.3, 19), (19, 1.3), (19, 19), *np.random.default_rng(7).uniform(1, 20, (8, 2))]


def ratios(estimate, points, size, repeats):
    """MSE/CRLB of both parameters at each point, on data from NumPy's own generator."""
    rng, found = np.random.default_rng(1), []
    for scale, shape in points:
        pieces = [
            estimate(scale * rng.weibull(shape, (min(repeats, 500), size))) for _ in range(-(-repeats // 500))
        ]
        found.append(
            ((np.concatenate(pieces) - [scale, shape]) ** 2).mean(0) / weibull_bound(scale, shape, size)
        )
    return np.array(found)


def one_method(method, quick):
    ours = method == "ts_ppl"
    estimate, seconds = fit(method, weibull.bind(np.ones(10_000)), None if ours else 20_000, quick)
    repeats = 40 if quick else 4000 if ours else 200
    row = {"method": method, "training s": seconds, "repeats": repeats}
    for label, points in {"six points": SIX, "12 others": ELSEWHERE}.items():
        found = ratios(estimate, points, 10_000, repeats)
        row |= {f"{label}: mean": geometric_mean(found), f"{label}: worst": float(found.max())}
    data = 5 * np.random.default_rng(2).weibull(3, (2000 if ours else 100, 10_000))
    return row | {"ms per data set": 1e3 * best_time(lambda: estimate(data), 3) / len(data)}


def one_size(size, quick):
    problem = weibull.bind(np.ones(size))
    estimator, cold = timed(ts.train, problem)
    warm = timed(ts.train, problem, seed=1)[1]
    data = 5 * np.random.default_rng(2).weibull(3, (max((2 if quick else 20) * 10**6 // size, 2), size))
    many, sort = best_time(lambda: estimator.estimate_many(data), 3), best_time(lambda: np.sort(data), 3)
    return {
        "N": size,
        "training s, cold": cold,
        "warm": warm,
        "estimate ms": 1e3 * best_time(lambda: estimator.estimate(data[0])),
        "estimate_many ms per set": 1e3 * many / len(data),
        "np.sort ms per set": 1e3 * sort / len(data),
        "SciPy fit ms": 1e3
        * best_time(lambda: stats.weibull_min.fit(data[0], floc=0), 1 if size > 10**5 else 3),
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


if __name__ == "__main__":
    chosen = options(__doc__, ("ts_ppl", "sbi", "BayesFlow", "sizes"))
    methods = [name for name in chosen.sections if name != "sizes"]
    print_table("MSE/CRLB and time", [fresh(one_method, method, chosen.quick) for method in methods])
    if "sizes" in chosen.sections:
        print_table("By sample size", [fresh(one_size, size, chosen.quick) for size in (1000, 10**4, 10**6)])
