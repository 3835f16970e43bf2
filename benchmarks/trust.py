"""Interval coverage, the atypicality test, refinement, and the promises of "ok" and "reliable"."""

import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from gallery_models import GALLERY, weibull, weibull_bound
from harness import print_table, run_sections, timed
from scipy import stats
from trust_estimators import estimators
from trust_likelihood import likelihood

import ts_ppl as ts
from ts_ppl._core.labels import entry_names, flatten

POINTS = [(2, 2), (2, 8), (8, 2), (8, 8), (17, 3), (3, 17), (16, 16)]


def ends(result, shapes):
    intervals = result.interval(0.9)
    return (flatten({name: pair[i] for name, pair in intervals.items()}, shapes) for i in (0, 1))


def fixed_points(quick):
    estimator, rng = ts.train(weibull.bind(np.ones(1000))), np.random.default_rng(0)
    count, rows = 200 if quick else 4000, []
    for point in POINTS:
        result = estimator.estimate_many(point[0] * rng.weibull(point[1], (count, 1000)))
        low, high = ends(result, estimator.support.shapes)
        coverage = ((low <= point) & (point <= high)).mean(0)
        width = (high - low).mean(0) / (2 * stats.norm.ppf(0.95) * weibull_bound(*point, 1000) ** 0.5)
        # The lognormal has the same mean and variance of log y as this Weibull.
        alien = point[0] * rng.lognormal(
            -np.euler_gamma / point[1], np.pi / 6**0.5 / point[1], (count // 4, 1000)
        )
        rows.append({
            "scale, shape": point, "coverage": coverage.round(3), "width / CRLB's": width.round(3),
            "atypical, own": float((result.status == "atypical").mean()),
            "atypical, lognormal": float((estimator.estimate_many(alien).status == "atypical").mean()),
        })  # fmt: skip
    print_table("90% intervals at fixed parameters: Weibull, N = 1,000", rows)


def gallery(quick):
    rows = []
    for name, make in GALLERY.items():
        estimator = ts.train(problem := make(), num_simulations=2000 if quick else None)
        draws, shapes = ts.simulate(problem, 4000, seed=1), estimator.support.shapes
        result, truth = estimator.estimate_many(draws.data), flatten(draws.params, shapes)
        low, high = ends(result, shapes)
        coverage = ((low <= truth) & (truth <= high)).mean(0)
        row = {
            "model": name,
            "parameters": len(entry_names(shapes)),
            "least coverage": coverage.min(),
            "most": coverage.max(),
        }
        rows.append(row | {"atypical": float((result.status == "atypical").mean())})
    print_table("90% intervals over 4,000 prior data sets", rows)


@ts.simulator
def g_and_k(y):
    parameters = [numpyro.sample(name, dist.Uniform(0, 10)) for name in "abgk"]
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", ts.distributions.GAndK(*parameters), obs=y)


def refinement(quick):
    truth, problem = dict(zip("abgk", (3.0, 1.0, 2.0, 0.5), strict=True)), g_and_k.bind(np.zeros(10_000))
    estimator, shapes = ts.train(problem, num_simulations=5000 if quick else None), dict.fromkeys(truth, ())
    data = ts.simulate(problem, 4 if quick else 100, seed=2, given=truth).data["y"]
    covariance, point = ts.crlb(problem, truth).covariance.to_numpy(), flatten(truth, shapes)
    bound = np.diag(covariance)
    # The score at the truth gives an error whose mean square is exactly the bound. As a control variate it
    # takes most of the sampling noise out of the ratio.
    with jax.enable_x64(True):
        score = jax.jit(jax.grad(lambda p, y: ts.distributions.GAndK(*p).log_prob(y).sum()))
        efficient = np.array([score(point, y) for y in data]) @ covariance
    refined, seconds = zip(
        *(timed(estimator.refine, g_and_k.bind(y), seed=i) for i, y in enumerate(data)), strict=True
    )
    rows = []
    for name, results in {"amortised": [estimator.estimate(y) for y in data], "refined": refined}.items():
        squares = np.array([(flatten(result.point, shapes) - point) ** 2 / bound for result in results])
        squares += 1 - efficient**2 / bound
        low, high = np.array([list(ends(result, shapes)) for result in results]).transpose(1, 0, 2)
        rows.append({
            "estimate": name, "MSE/CRLB of a, b, g, k": squares.mean(0).round(2),
            "standard error": (squares.std(0) / len(data) ** 0.5).round(2),
            "coverage": ((low <= point) & (point <= high)).mean(0).round(2),
        })  # fmt: skip
    ideal = (np.abs(efficient) < 1.645 * bound**0.5).mean(0).round(2)
    rows.append({"estimate": "efficient, with the bound's width", "coverage": ideal})
    print_table(
        f"g-and-k, {len(data)} data sets; refine takes {seconds[0]:.1f} s cold, "
        f"{np.median(seconds):.2f} s warm",
        rows,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ts.ReliabilityWarning)
    run_sections(
        __doc__,
        {
            "fixed": fixed_points,
            "gallery": gallery,
            "refine": refinement,
            "likelihood": likelihood,
            "estimators": estimators,
        },
    )
