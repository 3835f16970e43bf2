"""Trains any of the compared methods, and gives them one interface."""

import warnings

from harness import timed

import ts_ppl as ts
from ts_ppl._core.labels import flatten


def fit(method, problem, count, quick):
    """A function from stacked ``y`` to flat estimates, and the training time.

    ts_ppl's time includes simulation and compilation. The peers' leaves simulation out.
    """
    warnings.simplefilter("ignore")
    if method != "ts_ppl":
        from peers import train_peer

        estimate, seconds = train_peer(method, problem, 1000 if quick else count, quick)
        return lambda y: estimate({"y": y}), seconds
    estimator, seconds = timed(ts.train, problem, num_simulations=1000 if quick else count)
    return lambda y: flatten(estimator.estimate_many(y).point, estimator.support.shapes), seconds
