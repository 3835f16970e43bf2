"""Training as it runs on an accelerator, with the CPU standing in, against training on the host."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ts_ppl as ts
from ts_ppl._jax import devices
from ts_ppl.summaries.base import Applied


@ts.simulator
def regression(x, y):
    beta = numpyro.sample("beta", dist.Normal(1e9, 1).expand([2]))
    numpyro.sample("y", dist.Normal(x @ beta, 1), obs=y)


@pytest.mark.parametrize("summary", [None, lambda y: y[:8]])
def test_data_stay_on_the_device_and_give_the_same_estimator(monkeypatch, summary):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 2))
    problem = regression.bind(
        x, x.sum(1) * 1e9 + rng.normal(size=50)
    )  # single precision would lose the noise
    options = {"summary": summary, "regressor": ts.regressors.Linear(), "num_simulations": 5000}
    on_host = ts.train(problem, **options).quietly(problem)
    seen, summarise = [], Applied.summarise
    monkeypatch.setattr(
        Applied, "summarise", lambda part, data: seen.append(data["y"]) or summarise(part, data)
    )
    monkeypatch.setattr(devices, "has_accelerator", lambda: True)
    estimator = ts.train(problem, **options)
    assert summary or sum(len(y) for y in seen if isinstance(y, jax.Array) and y.dtype == float) > 4000
    on_device = estimator.quietly(problem)
    np.testing.assert_allclose(on_device.point["beta"], on_host.point["beta"], rtol=0, atol=0.01)
    assert isinstance(ts.simulate(problem, 10).data["y"], np.ndarray)
