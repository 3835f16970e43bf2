"""The main job on real data: how long do strikes last?

The data are the lengths of 62 strikes in US manufacturing (Kennan 1985), which statsmodels ships.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import strikes

import ts_ppl as ts


@ts.simulator
def strike_durations(days):
    scale = numpyro.sample("scale", dist.LogUniform(5.0, 500.0))
    shape = numpyro.sample("shape", dist.LogUniform(0.3, 5.0))
    numpyro.deterministic("median days", scale * np.log(2) ** (1 / shape))
    with numpyro.plate("strikes", len(days)):
        numpyro.sample("days", dist.Weibull(scale, shape), obs=days)


problem = strike_durations.bind(strikes.load_pandas().data["duration"].sort_values())
print(problem, end="\n\n")

# Trains an estimator, and sets it beside weighted draws, the MLE, NUTS and the Cramér-Rao bound.
comparison = ts.compare(problem)
print(comparison, end="\n\n")

# The trained estimator serves any number of further data sets of this size.
estimator = comparison.estimators["Two-Stage"]
others = ts.simulate(problem, 10_000, seed=1).data["days"]
print(estimator.estimate_many(others).to_pandas().iloc[:, :3], end="\n\n")

report = comparison.save_html("out/report.html", title="How long do strikes last?")
print(f"Open {report.resolve()} for the report.")
