"""Models whose simulations would not follow their density are refused; their look-alikes are not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import ts_ppl as ts
from ts_ppl.model.requirements import likelihood_refusal, require_simulation, simulation_refusals

Y = np.random.default_rng(0).gamma(3, 1, 20)


def m():
    return numpyro.sample("m", dist.Normal(0, 1))


def observe(mean, y):
    return numpyro.sample("y", dist.Normal(mean, 1), obs=y)


def with_a_gap(y):
    mean = m() * y[:-1]
    with handlers.mask(mask=np.arange(19) != 4):
        observe(mean, y[1:])


def subsampled(y):
    mean = m()
    with numpyro.plate("rows", len(y), subsample_size=5):
        observe(mean, numpyro.subsample(jnp.asarray(y), 0))


class Stub(dist.Normal):
    def sample(self, key, sample_shape=()):
        return jnp.zeros(sample_shape + self.batch_shape)


REFUSED = {
    "circular": (lambda y: observe(m() * jnp.roll(y, 1), y), "Row 0 of site 'y' reads.*circular"),
    "lags in NumPy": (lambda y: observe(m() * np.log(y[:-1]), y[1:]), "where JAX cannot follow.*jax.numpy"),
    "lags of a transform": (lambda y: observe(m() * y[:-1], jnp.diff(y)), "'y' does not observe its entries"),
    "lags with a gap": (with_a_gap, "'y' has masked values.*scan"),
    "lagged closure": (lambda y: observe(m() * Y[:-1], Y[1:]), "site 'y' reads the supplied data"),
    "prior from a count": (
        lambda y: observe(numpyro.sample("m", dist.Normal((jnp.asarray(y) > 3).sum(), 1)), y),
        "prior.*'m'",
    ),
    "prior from data": (
        lambda y: observe(numpyro.sample("m", dist.Normal(np.median(y), 1)), y),
        "prior.*'m'",
    ),
    "factor": (lambda y: numpyro.factor("f", -observe(m(), y).sum()), "'f' is a numpyro.factor"),
    "residual": (lambda y: observe(0, y - m()), "'y' observes a function of latent"),
    "scale": (lambda y: handlers.scale(observe, 2.0)(m(), y), "'y' is under handlers.scale"),
    "subsample": (subsampled, "'y' is in a subsampled plate"),
    "flat": (
        lambda y: observe(numpyro.sample("m", dist.ImproperUniform(dist.constraints.real, (), ())), y),
        r"'m'.*improper.*proposal=\{'m': dist.Uniform\(-10, 10\)\}",
    ),
    "masked prior": (lambda y: observe(numpyro.sample("m", dist.Normal().mask(False)), y), "'m'.*improper"),
    "censored": (
        lambda y: numpyro.sample(
            "y", dist.RightCensoredDistribution(dist.Normal(m(), 1), np.arange(20) > 9), obs=y
        ),
        "'y'.*ts.distributions.Censored",
    ),
    "stub": (lambda y: numpyro.sample("y", Stub(m(), 1.0), obs=y), "'y'.*does not draw random"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_training_is_refused_and_the_likelihood_is_not(name):
    model, message = REFUSED[name]
    problem = ts.simulator(model).bind(Y)
    with pytest.raises(ts.ModelError, match="(?s)" + message):
        ts.train(problem)
    assert likelihood_refusal(problem, gradient=True) is None


def started_scan(y):
    phi = m()
    scan(lambda previous, observed: (observe(phi * previous, observed),) * 2, y[0], y[1:])


def conditioned_scan(y):
    phi = m()
    with handlers.condition(data={"y": y[1:]}):
        scan(lambda previous, _: (observe(phi * previous, None),) * 2, y[0], jnp.arange(len(y) - 1))


ACCEPTED = {
    "conditioned scan": (conditioned_scan, [jnp.asarray(Y)]),
    "columns taken by JAX": (lambda a: observe(m() * a.at[:, 0].get(), a[:, 1]), [np.c_[Y[::-1] * 2, Y]]),
    "all successes": (lambda n, k: numpyro.sample("k", dist.Binomial(n, logits=m()), obs=k), [7, 7]),
    "initial condition": (started_scan, [Y]),
    "columns of a matrix": (lambda a: observe(m() * a[:, 0], a[:, 1]), [np.c_[Y[::-1] * 2, Y]]),
    "columns of a table": (
        lambda t: observe(m() * t["x"], t["y"]),
        [pd.DataFrame({"x": Y[::-1] * 2, "y": Y})],
    ),
    "offset on both sides": (lambda x, y: observe(m() * x, y - x), [Y[::-1] * 2, Y]),
    "derived from data": (
        lambda y: numpyro.deterministic("gap", observe(a := m(), y).mean() - y.max() - a),
        [Y],
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_sound_models_are_not_refused(name):
    model, arguments = ACCEPTED[name]
    assert require_simulation(ts.simulator(model).bind(*arguments)) is None


def test_what_the_likelihood_lacks_is_named():
    class Sampled(dist.Distribution):
        support = dist.constraints.real

    noise = ts.simulator(
        lambda: numpyro.deterministic("y", m() + numpyro.sample("e", dist.Normal())), data=["y"]
    )
    assert "'y' is deterministic" in likelihood_refusal(noise.bind())
    assert "no observed data" in likelihood_refusal(
        ts.simulator(lambda: observe(m(), None), data=["y"]).bind()
    )
    opaque = ts.simulator(lambda y: (m(), numpyro.sample("y", Sampled(), obs=y)))
    assert "'y' has no log_prob" in likelihood_refusal(opaque.bind(Y))


def forecast(y):
    phi = m()
    with handlers.condition(data={"y": jnp.asarray(y)}):
        scan(lambda previous, _: (observe(phi * previous, None),) * 2, 0.0, None, length=len(y) + 3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda y: observe(m() + jax.random.normal(numpyro.prng_key(), (20,)), y), "'y'.*prng_key.*sample"),
        (lambda y: observe(numpyro.sample("d", dist.Delta(2 * m())), y), "'d' is a Delta.*deterministic"),
        (forecast, "'y'.*past its data"),
    ],
)
def test_a_likelihood_that_would_freeze_noise_or_has_no_density_is_refused(model, message):
    with pytest.raises(ts.ModelError, match=message):
        ts.weighted(ts.simulator(model).bind(Y))


def test_obstacles_tell_priors_from_data():
    kinds = {
        name: [found.kind for found in simulation_refusals(ts.simulator(REFUSED[name][0]).bind(Y))]
        for name in ("flat", "prior from data", "circular", "scale")
    }
    assert kinds == {
        "flat": ["prior"],
        "prior from data": ["prior"],
        "circular": ["data"],
        "scale": ["data"],
    }


def _boxed(y, improper=False):
    prior = dist.ImproperUniform(dist.constraints.real, (), ()) if improper else dist.Normal()
    box = ts.distributions.BlackBox(
        lambda rng, m: rng.normal(m, size=12), numpyro.sample("m", prior), shape=12
    )
    numpyro.sample("y", box, obs=y)


def test_a_message_recommends_only_what_the_model_can_use():
    y = np.arange(12.0)
    for improper, recommended in [(False, True), (True, False)]:
        with pytest.raises(ts.ModelError, match="no log_prob") as refusal:
            ts.weighted(ts.simulator(_boxed).bind(y, improper))
        assert ("ts.train" in str(refusal.value)) == recommended
    with pytest.raises(ts.ModelError, match=r"give it a proper prior\.$"):
        ts.train(ts.simulator(_boxed).bind(y, True))
    estimator = ts.train(ts.simulator(_boxed).bind(y), num_simulations=200)
    with pytest.raises(ts.DataError, match=r"train for this size\.$"):
        estimator.estimate(y[:5])


def test_a_prior_from_an_observed_count_is_refused():
    model = ts.simulator(
        lambda k: numpyro.sample("k", dist.Poisson(numpyro.sample("r", dist.Gamma(k, 1))), obs=k)
    )
    with pytest.raises(ts.ModelError, match=r"prior of site 'r'.*argument k"):
        ts.train(model.bind(7))
