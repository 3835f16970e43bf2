"""Table I and the six figures of the Two-Stage paper, by its own recipe and by the defaults.

Lakshminarayanan and Rojas, "A Statistical Decision-Theoretical Perspective on the Two-Stage Approach to
Parameter Estimation", estimate a Weibull scale and shape, each in [1, 20], from 10,000 values.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import ts_ppl as ts

SIZE = 10_000
POINTS = [{"scale": scale, "shape": shape} for scale in (2.0, 4.0, 8.0) for shape in (2.0, 8.0)]
COLUMNS = {
    "uniform": (dist.Uniform, "bayes"),
    "log-uniform": (dist.LogUniform, "bayes"),
    "minimax": (dist.Uniform, "minimax"),
}
# The mean squared errors of Table I: for each parameter, the six points in order.
PUBLISHED = {
    "uniform": {
        "scale": [2.58e-4, 1.11e-5, 6.74e-4, 3.84e-5, 2.26e-3, 1.58e-4],
        "shape": [5.77e-2, 5.61e-2, 1.05e-1, 6.40e-2, 1.89e-1, 7.901e-2],
    },
    "log-uniform": {
        "scale": [1.42e-4, 1.27e-5, 6.07e-4, 4.33e-5, 2.27e-3, 1.76e-4],
        "shape": [2.06e-2, 4.44e-2, 2.43e-2, 3.96e-2, 2.35e-2, 4.51e-2],
    },
    "minimax": {
        "scale": [2.17e-4, 4.28e-4, 8.38e-4, 1.72e-3, 3.307e-3, 6.77e-3],
        "shape": [0.16, 0.1329, 0.1467, 8.59e-2, 0.18605, 8.39e-2],
    },
}


def weibull_problem(prior):
    @ts.simulator
    def lifetimes(y):
        scale = numpyro.sample("scale", prior(1.0, 20.0))
        shape = numpyro.sample("shape", prior(1.0, 20.0))
        with numpyro.plate("units", len(y)):
            numpyro.sample("y", dist.Weibull(scale, shape), obs=y)

    return lifetimes.bind(np.ones(SIZE))


def train_as_published(problem, risk, seed):
    features = {"scale": ts.features.QuantileRatios(), "shape": ts.features.QuantileMonomials()}
    return ts.train(
        problem,
        summary=ts.summaries.Quantiles(np.arange(1, 11) / 10),
        regressor=ts.regressors.Linear(features, ridge=1e-8, transform=None, weighted=False),
        risk=risk,
        num_simulations=1250,  # a fifth is held out for the intervals, which leaves the paper's 1,000
        repeats=1,
        slack=0.0,
        seed=seed,
    )


def table_column(problem, estimators, published, repeats):
    """Mean squared errors by parameter and point. The recipe's are medians over its training seeds."""
    table = ts.assess(problem, estimators, at=POINTS, repeats=repeats).table
    errors = table.pivot(index=["parameter", "point"], columns="method", values="mse")
    bound = table.groupby(["parameter", "point"])["crlb"].first()
    recipe, paper = errors.drop(columns="default"), np.concatenate([published["scale"], published["shape"]])
    column = pd.DataFrame(
        {"CRLB": bound, "paper": paper, "recipe": recipe.median(axis=1), "default": errors["default"]}
    )
    means = np.exp(np.log(errors.assign(paper=paper).div(bound, axis=0)).mean())
    seeds = means[recipe.columns]
    summary = {"paper": means["paper"], "recipe": seeds.median(), "least": seeds.min(), "most": seeds.max()}
    labels = {i: "({scale:g}, {shape:g})".format(**point) for i, point in enumerate(POINTS)}
    return column.rename(index=labels, level="point"), summary | {"default": means["default"]}


def save_figure(path, title, name, truth, estimates):
    """The paper's plot of estimates against true values, and the errors, too small to see there."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    for label, values in estimates.items():
        left.plot(truth, values, ".", markersize=3, label=label)
        right.plot(truth, values - truth, ".", markersize=3)
    left.plot([1, 20], [1, 20], "r--", linewidth=1, label="oracle")
    right.axhline(0, color="r", linestyle="--", linewidth=1)
    left.set(xlabel=f"true {name}", ylabel=f"estimated {name}")
    right.set(xlabel=f"true {name}", ylabel="error")
    left.legend(frameon=False, markerscale=3)
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="training seeds of the paper's recipe")
    parser.add_argument("--repeats", type=int, default=1000, help="data sets at each point")
    options = parser.parse_args()
    Path("out").mkdir(exist_ok=True)
    summaries = {}
    for i, (column, (prior, risk)) in enumerate(COLUMNS.items()):
        problem = weibull_problem(prior)
        estimators = {f"seed {s}": train_as_published(problem, risk, s) for s in range(options.seeds)}
        estimators["default"] = ts.train(problem, risk=risk)
        table, summaries[column] = table_column(problem, estimators, PUBLISHED[column], options.repeats)
        print(f"Table I, {column}: MSE at (scale, shape)\n{table.to_string(float_format='{:.2e}'.format)}\n")
        shown = {"the paper's recipe": estimators["seed 0"], "default": estimators["default"]}
        fresh = ts.simulate(problem, options.repeats, seed=1)
        points = {label: e.estimate_many(fresh.data["y"]).point for label, e in shown.items()}
        for number, name in enumerate(["scale", "shape"], start=2 * i + 1):
            title, estimates = f"Figure {number}: {name}, {column}", {k: p[name] for k, p in points.items()}
            save_figure(f"out/paper_figure_{number}.png", title, name, fresh.params[name], estimates)
    print("Geometric means of MSE/CRLB; for the recipe, the median and the range over training seeds")
    print(pd.DataFrame(summaries).T.to_string(float_format="{:.3g}".format))
    print("\nThe figures are out/paper_figure_1.png to out/paper_figure_6.png.")


if __name__ == "__main__":
    main()
