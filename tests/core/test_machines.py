"""One core, a container's limits, and JAX's other random generator."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import proclimits
import pytest
from numpyro.contrib.control_flow import scan

import ts_ppl as ts
from ts_ppl._core import limits
from ts_ppl._core.threads import usable_cores
from ts_ppl._jax import callbacks

ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, numpyro, numpyro.distributions as dist, ts_ppl as ts
from ts_ppl._core.threads import usable_cores

def model(y):
    shape, rate = (numpyro.sample(name, dist.Uniform(1, 5)) for name in ("shape", "rate"))
    numpyro.sample("y", dist.Gamma(shape, rate), obs=y)

y = np.random.default_rng(0).gamma(4, 1 / 2, 2000)
point = ts.train(ts.simulator(model).bind(y)).estimate(y).point
assert usable_cores() == 1 and abs(point["shape"] - 4) < 0.4, point
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a way to keep to one core")
def test_a_callback_on_large_arrays_returns_on_one_core():
    subprocess.run([sys.executable, "-c", ON_ONE_CORE], check=True, timeout=240)


def test_the_limits_of_a_container_hold(monkeypatch):
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: 0.5)
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(limit=4e8))
    monkeypatch.setattr(limits, "_usable_memory", limits._usable_memory.__wrapped__)
    assert usable_cores() == 1
    with pytest.raises(ValueError, match=r"limit here is 0\.3 GB"):
        limits.require_memory(5e8, "This", "")


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_callback_keeps_its_precision_and_its_way_of_mapping(monkeypatch, accelerator):
    monkeypatch.setattr(callbacks, "has_accelerator", lambda: accelerator)

    def centred(x):
        return jax.pure_callback(lambda x: x - np.mean(x), jax.typeof(x), x, vmap_method="sequential")

    rows = np.random.default_rng(0).normal(size=(3, 4))
    with jax.enable_x64(True):
        result = jax.jit(jax.vmap(callbacks.with_exact_callbacks(centred)))(rows)
    np.testing.assert_allclose(result, rows - rows.mean(1, keepdims=True), rtol=1e-13)


def series(y):
    phi = numpyro.sample("phi", dist.Uniform(-1, 1))
    scan(lambda last, seen: (numpyro.sample("y", dist.Normal(phi * last, 1), obs=seen), None), 0.0, y)


def mixture(y):
    shift = numpyro.sample("shift", dist.Normal(0, 5))
    with numpyro.plate("rows", len(y)):
        label = numpyro.sample("label", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(jnp.where(label, shift, 0), 1), obs=y)


def shares(y):
    numpyro.sample("y", dist.Dirichlet(numpyro.sample("c", dist.Uniform(1, 5)) * np.ones(3)), obs=y)


def boxed(y):
    box = ts.distributions.BlackBox(
        lambda rng, m: rng.normal(m, size=12), numpyro.sample("m", dist.Normal()), shape=12
    )
    numpyro.sample("y", box, obs=y)


Y = np.random.default_rng(0).normal(size=12)


@pytest.mark.parametrize("model", [series, boxed])
def test_draws_do_not_depend_on_the_default_generator(model):
    expected = ts.simulate(ts.simulator(model).bind(Y), 4).data["y"]
    with jax.default_prng_impl("rbg"):
        np.testing.assert_array_equal(ts.simulate(ts.simulator(model).bind(Y), 4).data["y"], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ts_ppl.ReliabilityWarning")
def test_every_method_runs_under_another_default_generator():
    default = jax.config.jax_default_prng_impl
    jax.config.update("jax_default_prng_impl", "rbg")  # the context manager does not reach other threads
    try:
        assert not ts.compare(ts.simulator(series).bind(Y), seed=jax.random.key(1)).skipped
        assert ts.compare(ts.simulator(mixture).bind(Y), estimators={}).predictive is not None
        assert ts.crlb(ts.simulator(shares).bind(np.full((5, 3), 1 / 3)), at={"c": 2.0}).sd["c"] > 0
    finally:
        jax.config.update("jax_default_prng_impl", default)
