"""Caches that release 0.3.0 wrote with its default summaries, where today's defaults are others."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ts_ppl as ts
from ts_ppl.two_stage.sources import ModelSource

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


def assert_used_whole(model, folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    old, new = train(model, folder), train(model, None)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert old.probes.inputs.raw.shape[1] < new.probes.inputs.raw.shape[1]


def test_a_cache_with_fewer_anchors(tmp_path):
    kept = Path(__file__).with_name("cache-defaults-0.3.0") / "process"
    assert_used_whole(process, shutil.copytree(kept, tmp_path / "old"))


def test_a_cache_without_the_nearest_curves(tmp_path, monkeypatch):
    # It is made here, since the basis of a nonlinear curve depends on the build of LAPACK.
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "mean_curves", lambda self, block: None)
        train(wave, tmp_path)
    assert_used_whole(wave, tmp_path)
