"""Minimax estimators, and the Two-Stage paper's recipe beside its Table I."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
from gallery_models import weibull_bound
from harness import geometric_mean, print_table, run_sections, timed
from scipy.stats import norm

import ts_ppl as ts

PAPER = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "paper.py"))
SIZE, NAMES = PAPER["SIZE"], ["scale", "shape"]
POINTS = np.array([[point[name] for name in NAMES] for point in PAPER["POINTS"]])
BOUNDS = np.array([weibull_bound(*point, SIZE) for point in POINTS])
# Where the risks of scale and shape peak: the bound is largest at the edge, where clipping halves the risk.
CORNER = np.array([[20, 1], [19, 1], [18, 1.05], [10, 20], [10, 19.5], [10, 19], [10, 18]], float)


def weibull_errors(estimators, points, repeats):
    """Mean squared errors ``(estimators, points, 2)``, on data that NumPy draws."""
    rng, errors = np.random.default_rng(1), []
    for scale, shape in points:
        # Both first stages sort, which is quick on sorted data.
        data = scale * np.sort(rng.standard_exponential((repeats, SIZE)), axis=1) ** (1 / shape)
        found = [estimator.estimate_many(data).point for estimator in estimators]
        errors.append(
            [[np.mean((p["scale"] - scale) ** 2), np.mean((p["shape"] - shape) ** 2)] for p in found]
        )
    return np.swapaxes(errors, 0, 1)


def weibull(quick):
    problem = PAPER["weibull_problem"](dist.Uniform)
    trained = {risk: timed(ts.train, problem, risk=risk) for risk in ("minimax", "relative minimax", "bayes")}
    errors = weibull_errors(
        [e for e, _ in trained.values()], np.vstack([POINTS, CORNER]), 200 if quick else 1000
    )
    rows = []
    for (risk, (_, seconds)), own in zip(trained.items(), errors, strict=True):
        ratios, corner = own[: len(POINTS)] / BOUNDS, own[len(POINTS) :]
        largest = [ratios[BOUNDS[:, j] == BOUNDS[:, j].max(), j].mean() for j in range(2)]
        rows.append(
            {
                "risk": risk,
                "geometric-mean MSE/CRLB (target 2)": geometric_mean(ratios),
                "where the bound is largest: scale (1.25)": largest[0],
                "shape (1.25)": largest[1],
                "worst MSE near the edges / largest CRLB: scale": corner[:, 0].max()
                / weibull_bound(20, 1, SIZE)[0],
                "shape": corner[:, 1].max() / weibull_bound(1, 20, SIZE)[1],
                "training, s": seconds,
            }
        )
    print_table("Default settings on the Weibull task; the first row's time includes compilation", rows)


@ts.simulator
def bounded_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Uniform(-1, 1)), 1), obs=y)


def normal(quick):
    problem, rows = bounded_mean.bind(0.0), []
    values, means = np.linspace(-7, 7, 1401), np.linspace(-1, 1, 201)[:, None]
    density = norm.pdf(values, means) * (values[1] - values[0])
    settings = {
        "default minimax (target 0.475; exact 0.4496)": {"risk": "minimax"},
        "minimax, Network": {"risk": "minimax", "regressor": ts.regressors.Network()},
        "minimax, repeats=1": {"risk": "minimax", "repeats": 1},
        "bayes": {},
    }
    for i, (label, setting) in enumerate(settings.items()):
        worst, seconds = [], []
        for seed in range(1 if quick or i else 5):
            estimator, elapsed = timed(ts.train, problem, seed=seed, **setting)
            worst.append((density * (estimator.estimate_many(values).point["m"] - means) ** 2).sum(1).max())
            seconds.append(elapsed)
        figures = {"worst-case risk, median": np.median(worst), "highest": max(worst)}
        rows.append({"estimator": label, "seeds": len(worst)} | figures | {"training, s": np.median(seconds)})
    print_table("One Normal(m, 1) observation, m in [-1, 1]; risks by quadrature", rows)


def recipe(quick):
    seeds, estimators = range(3 if quick else 7), []
    problems = {prior: PAPER["weibull_problem"](prior) for prior in (dist.Uniform, dist.LogUniform)}
    for prior, risk in PAPER["COLUMNS"].values():
        estimators += [PAPER["train_as_published"](problems[prior], risk, seed) for seed in seeds]
    errors = weibull_errors(estimators, POINTS, 100 if quick else 400).reshape(3, len(seeds), *BOUNDS.shape)
    rows = []
    for (column, published), own in zip(PAPER["PUBLISHED"].items(), errors, strict=True):
        paper = geometric_mean(np.transpose([published[name] for name in NAMES]) / BOUNDS)
        means = [geometric_mean(seed / BOUNDS) for seed in own]
        ours = {"median": np.median(means), "least": min(means), "most": max(means)}
        rows.append(
            {"column": column, "paper": paper} | ours | {"ratio (0.4 to 2.5)": ours["median"] / paper}
        )
    print_table(f"The paper's recipe: geometric-mean MSE/CRLB over {len(seeds)} training seeds", rows)


if __name__ == "__main__":
    # Edge points and the far tails of the quadrature are atypical by design.
    warnings.simplefilter("ignore", ts.ReliabilityWarning)
    run_sections(__doc__, {"weibull": weibull, "normal": normal, "recipe": recipe})
