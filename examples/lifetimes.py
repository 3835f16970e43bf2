"""Censored lifetimes by both routes, beside SciPy's censored fit.

statsmodels ships both data sets: the survival of 69 heart transplant patients (Miller 1976), and the lengths
of 62 strikes in US manufacturing (Kennan 1985).
"""

import numpyro
import numpyro.distributions as dist
from scipy import stats
from statsmodels.datasets import heart, strikes

import ts_ppl as ts


def weibull(shortest, longest):
    scale = numpyro.sample("scale", dist.LogUniform(shortest, longest))
    return dist.Weibull(scale, numpyro.sample("shape", dist.LogUniform(0.2, 5.0)))


def print_scipy_fit(days, running):
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(days, running), floc=0)
    print(f"SciPy, maximum likelihood: scale {scale:.4g}, shape {shape:.4g}", end="\n\n")


# Route 1: a flag. Nobody knows how long those who died would have been followed, so the study cannot be
# simulated, but it has a likelihood.
@ts.simulator
def followed_up(days, alive):
    lifetime = weibull(30.0, 10_000.0)
    with numpyro.plate("patients", len(days)):
        numpyro.sample("days", dist.RightCensoredDistribution(lifetime, alive), obs=days)


patients = heart.load_pandas().data
days, alive = patients["survival"].clip(lower=0.5), patients["censors"] == 0  # day 0 counts as half a day
problem = followed_up.bind(days, alive)
print(ts.mle(problem), ts.posterior(problem), sep="\n\n")
print_scipy_fit(days, alive)

# Route 2: a limit that is known for every unit. That can be simulated, so an estimator can be trained.
# The strikes are cut off here, as if each had been watched for 60 days.
LIMIT = 60.0


@ts.simulator
def watched(days):
    lifetime = weibull(5.0, 500.0)
    with numpyro.plate("strikes", len(days)):
        numpyro.sample("days", ts.distributions.Censored(lifetime, high=LIMIT), obs=days)


days = strikes.load_pandas().data["duration"].clip(upper=LIMIT)
problem = watched.bind(days)
print(ts.train(problem).estimate(days), ts.mle(problem), sep="\n\n")
print_scipy_fit(days, days == LIMIT)
