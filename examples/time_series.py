"""An AR(2) model of the yearly sunspot numbers, written with scan, beside statsmodels' exact fit."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from statsmodels.datasets import sunspots
from statsmodels.tsa.arima.model import ARIMA

import ts_ppl as ts


@ts.simulator(targets=["level", "lags", "noise"])
def cycle(y):
    level = numpyro.sample("level", dist.Normal(6, 3))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    # Any partial autocorrelations inside (-1, 1) give a stationary series.
    first, second = numpyro.sample("partial", dist.Uniform(-0.95, 0.95).expand([2]).to_event(1))
    lags = numpyro.deterministic("lags", np.array([1, 0]) * first * (1 - second) + np.array([0, 1]) * second)

    def step(past, observed):
        # The recursion carries the value that the site returns, so simulations follow their own past.
        value = numpyro.sample(
            "y", dist.Normal(level + lags[0] * past[0] + lags[1] * past[1], noise), obs=observed
        )
        return (value - level, past[0]), None

    scan(step, (0.0, 0.0), y)


if __name__ == "__main__":
    roots = np.sqrt(sunspots.load_pandas().data["SUNACTIVITY"])
    estimator = ts.train(cycle.bind(roots))
    print(estimator, end="\n\n")
    # Sunspot cycles rise faster than they fall, which no linear Gaussian model does; the status may say so.
    print(estimator.estimate(roots), end="\n\n")
    print("statsmodels, maximum likelihood:", ARIMA(roots, order=(2, 0, 0)).fit().params.round(3).to_dict())
