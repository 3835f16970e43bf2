"""The black boxes that kept files were saved with. They must go on drawing the same."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import ts_ppl as ts


def waiting_times(rng, rate, size):
    return rng.exponential(1 / rate, size)


@ts.simulator
def waits(y, concentration=3.0, function=waiting_times, identity=None):
    rate = numpyro.sample("rate", dist.Gamma(concentration, 2.0))
    box = ts.distributions.BlackBox(function, rate, len(y), shape=len(y), iid=True, identity=identity)
    numpyro.sample("y", box, obs=y)


def train(identity=None, **options):
    problem, summary = waits.bind(np.ones(30), identity=identity), ts.summaries.Quantiles(3)
    return ts.train(
        problem, summary=summary, regressor=ts.regressors.Linear(), num_simulations=400, **options
    )


TRAINERS = {
    "box": train,
    "box_sizes": lambda: train(sizes=(20, 60)),
    "box_named": lambda: train("first version"),
}
