"""Default training on Weibull lifetimes, of which half outlast the test, against the Cramér-Rao bound."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import options, print_table, timed

import ts_ppl as ts

PRIORS = {
    "both U(1, 20)": (dist.Uniform(1, 20), dist.Uniform(1, 20), 5.0, (2, 8, 15)),
    "LogUniform(10, 1000), LogUniform(0.5, 10)": (
        dist.LogUniform(10, 1000),
        dist.LogUniform(0.5, 10),
        80.0,
        (0.8, 2, 6),
    ),
    "U(2, 10), U(1, 5)": (dist.Uniform(2, 10), dist.Uniform(1, 5), 4.0, (1.5, 3)),
}


@ts.simulator
def life_test(y, scale_prior, shape_prior, end):
    law = dist.Weibull(numpyro.sample("scale", scale_prior), numpyro.sample("shape", shape_prior))
    numpyro.sample("y", ts.distributions.Censored(law, high=end), obs=y)


def main(quick):
    rows, rng = [], np.random.default_rng(0)
    for name, (scale_prior, shape_prior, end, shapes) in list(PRIORS.items())[: 1 if quick else None]:
        problem = life_test.bind(np.ones(1000), scale_prior, shape_prior, end)
        estimator, seconds = timed(ts.train, problem)
        for shape in shapes:
            truth = {"scale": end / np.log(2) ** (1 / shape), "shape": shape}
            result = estimator.estimate_many(
                (truth["scale"] * rng.weibull(shape, (8000, 1000))).clip(max=end)
            )
            bound = ts.crlb(problem, truth).variance
            rows.append(
                {"priors": name, "training, s": seconds, "shape": shape}
                | {f"MSE/CRLB, {k}": np.mean((result.point[k] - v) ** 2) / bound[k] for k, v in truth.items()}
                | {"atypical": np.mean(result.status == "atypical")}
            )
    print_table("Weibull with 50% type-I censoring, N = 1,000", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ts.ReliabilityWarning)
    main(options(__doc__).quick)
