"""Caches that release 0.3.0 wrote with its default summaries, where today's defaults are others."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ts_ppl as ts

TIMES = np.linspace(0, 6, 40)


@ts.simulator
def wave(y):
    speed = numpyro.sample("speed", dist.Uniform(0.5, 8))
    numpyro.sample("y", dist.Normal(jnp.sin(speed * TIMES), 0.3), obs=y)


@ts.simulator
def process(y):
    length = numpyro.sample("length", dist.LogNormal(0, 0.5))
    covariance = jnp.exp(-jnp.abs(TIMES[:, None] - TIMES) / length)
    numpyro.sample("y", dist.MultivariateNormal(np.zeros(40), covariance), obs=y)


def train(model, cache):
    return ts.train(
        model.bind(np.zeros(40)), regressor=ts.regressors.Linear(), num_simulations=50, cache=cache
    )


@pytest.mark.parametrize("model", [wave, process], ids=["wave", "process"])
def test_an_old_cache_is_used_whole(model, tmp_path):
    folder = shutil.copytree(
        Path(__file__).with_name("cache-defaults-0.3.0") / model.__name__, tmp_path / "old"
    )
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    old, new = train(model, folder), train(model, None)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert old.probes.inputs.raw.shape[1] < new.probes.inputs.raw.shape[1]
