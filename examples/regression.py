"""Logistic regression on Spector and Mazzeo's data: did a new teaching method raise students' grades?"""

import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import spector

import ts_ppl as ts


@ts.simulator
def grades(covariates, improved):
    intercept = numpyro.sample("intercept", dist.Normal(0, 1.5))
    with numpyro.plate("covariate", covariates.shape[1]):
        slopes = numpyro.sample("slopes", dist.Normal(0, 1.5))
    with numpyro.plate("students", len(improved)):
        numpyro.sample("improved", dist.Bernoulli(logits=intercept + covariates @ slopes), obs=improved)


if __name__ == "__main__":
    table = spector.load_pandas().data
    covariates = table[["GPA", "TUCE", "PSI"]]
    problem = grades.bind(((covariates - covariates.mean()) / covariates.std()).to_numpy(), table["GRADE"])
    estimator = ts.train(problem)  # tied to these covariates; it serves any outcomes measured on them
    print(estimator, end="\n\n")
    print(ts.compare(problem, {"Two-Stage": estimator}), end="\n\n")
    print(ts.assess(problem, {"Two-Stage": estimator}))
