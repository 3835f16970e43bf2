"""What each site is comes from plates, reparameterisations and data flow, not from lengths or names."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, sample
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

import ts_ppl as ts
from ts_ppl.model.generative import generative
from ts_ppl.model.requirements import require_simulation
from ts_ppl.model.rows import local_sites

N = 40
rng = np.random.default_rng(0)
X, Y, COUNTS = rng.normal(size=(N, N)), rng.normal(size=N), rng.poisson(4, N)


def unrolled(z, m):
    levels = [z[0]]
    for t in range(1, N):
        levels.append(m * levels[-1] + z[t])
    return jnp.stack(levels)


def kernel(m):
    return jnp.exp(-((m * (Y[:, None] - Y)) ** 2)) + 1e-6 * jnp.eye(N)


PER_ROW = {
    "added": lambda z, m: m + z[:N],
    "lags": lambda z, m: z[2:] + m * z[:-2],
    "convolved": lambda z, m: jnp.convolve(z, jnp.array([1, m, m]), "valid"),
    "random walk": lambda z, m: jnp.cumsum(z[:N]),
    "scanned over": lambda z, m: jax.lax.scan(lambda level, e: (m * level + e,) * 2, 0.0, z[:N])[1],
    "indexed in a scan": lambda z, m: jax.lax.scan(lambda c, t: (m * c + z[t],) * 2, 0.0, jnp.arange(N))[1],
    "written in a loop": lambda z, m: jax.lax.fori_loop(0, N, lambda t, y: y.at[t].set(z[t]), jnp.zeros(N)),
    "while loop": lambda z, m: jax.lax.while_loop(
        lambda state: state[0] < N, lambda s: (s[0] + 1, s[1].at[s[0]].set(z[s[0]])), (0, jnp.zeros(N))
    )[1],
    "filtered": lambda z, m: jnp.fft.irfft(m * jnp.fft.rfft(z[:N])),
    "unrolled": unrolled,
    "Gaussian process": lambda z, m: jnp.linalg.cholesky(kernel(m)) @ z[:N],
}
SHARED = {
    "regression": lambda z, m: X @ z[:N],
    "with an intercept": lambda z, m: z[0] + X @ z[1:-1],
    "summed": lambda z, m: (X * z[:N]).sum(1),
    "network": lambda z, m: jnp.tanh(m * X) @ z[:N],
    "column by column": lambda z, m: sum(z[j] * X[:, j] for j in range(N)),
    "seasons": lambda z, m: jnp.tile(z[:20], 2) + jnp.concatenate([z[20:40]] * 2),
    "group effects": lambda z, m: z[np.arange(N) // 2],
}


@pytest.mark.parametrize("name", [*PER_ROW, *SHARED])
def test_a_site_is_per_row_if_its_entries_run_along_the_rows(name):
    def model(y):
        z, m = sample("z", dist.Normal().expand([N + 2])), sample("m", dist.Normal())
        sample("y", dist.Normal((PER_ROW | SHARED)[name](z, m)), obs=y)

    assert [site.name for site in local_sites(ts.simulator(model).bind(Y).program)] == ["z"] * (
        name in PER_ROW
    )


def test_as_many_coefficients_as_rows_are_estimated():
    @ts.simulator
    def regression(x, y):
        beta = sample("beta", dist.Normal().expand([N]))
        numpyro.deterministic("doubled", 2 * beta)
        sample(
            "y", dist.Normal(numpyro.deterministic("fitted", sample("a", dist.Normal()) + x @ beta)), obs=y
        )

    problem = regression.bind(X, Y)
    assert problem.targets == ("beta", "doubled", "a")
    point = ts.train(problem, regressor=ts.regressors.Linear(), num_simulations=8000).quietly(problem).point
    design = np.c_[X, np.ones(N)]
    covariance = np.linalg.inv(design.T @ design + np.eye(N + 1))
    errors = (np.r_[point["beta"], point["a"]] - covariance @ design.T @ Y) / np.diag(covariance) ** 0.5
    assert np.sqrt(np.mean(errors**2)) < 0.3


def test_a_name_does_not_make_a_site_a_reparameterisers():
    def model(y):
        rate = numpyro.deterministic("rate", 2 * sample("rate_base", dist.Gamma(2, 1)))
        sample("y_observed", dist.Normal(rate), obs=y)
        sample("y_unobserved", dist.Normal(rate))

    assert ts.simulator(model).bind(Y).targets == ("rate_base", "rate", "y_unobserved")


def test_any_reparameterisers_sites_go_by_the_users_name():
    class Doubled(numpyro.infer.reparam.Reparam):
        def __call__(self, name, fn, obs):
            return None, 2 * sample(f"half of {name}", dist.Normal(fn.loc / 2, fn.scale / 2))

    def model(y):
        m, s = sample("m", dist.Normal()), sample("s", dist.LogNormal())
        with numpyro.plate("rows", N):
            sample("y", dist.Normal(sample("z", dist.Normal(m, s))), obs=y)

    config = {"m": Doubled(), "s": TransformReparam(), "s_base": LocScaleReparam(0), "z": LocScaleReparam(0)}
    reparameterised = handlers.reparam(handlers.reparam(model, config), {"s_base": LocScaleReparam(0)})
    assert ts.simulator(reparameterised).bind(Y).targets == ("m", "s", "z")


def test_a_loops_sites_are_rows_whatever_their_names():
    @ts.simulator
    def towns(y):
        m = sample("m", dist.Normal())
        for i, value in enumerate(y):
            sample("".join(chr(97 + int(digit)) for digit in str(i)), dist.Normal(m), obs=value)

    estimator = ts.train(towns.bind(Y[:12]), regressor=ts.regressors.Linear(), num_simulations=500)
    assert {part.block.rows for part in estimator.first_stage.parts} == {12}


def counts(y, lagged=lambda y: y[:-1]):
    sample("y", dist.Poisson(1 + sample("a", dist.Uniform()) * lagged(y)), obs=y[1:])


class Holder:
    def __init__(self, y):
        self.y = y

    def model(self):
        counts(self.y, lambda y: np.sqrt(y[:-1]))


class Tables:
    y = COUNTS


def copies():
    past, present = COUNTS[:-1].copy(), COUNTS[1:].copy()
    return lambda: sample("y", dist.Poisson(1 + sample("a", dist.Uniform()) * past), obs=present)


ENCLOSED = {
    "global": lambda: counts(COUNTS),
    "transformed": lambda: counts(COUNTS, lambda y: np.log1p(y[:-1])),
    "threshold": lambda: counts(COUNTS, lambda y: y[:-1] > 4),
    "JAX array": (lambda y: lambda: counts(y, lambda y: y[:-1] > 1000))(jnp.asarray(COUNTS)),
    "list": (lambda y: lambda: counts(np.array(y), lambda y: y[:-1] / 2))(COUNTS.tolist()),
    "table": (lambda t: lambda: counts(t["y"].to_numpy() * 2))(pd.DataFrame({"x": Y, "y": COUNTS})),
    "namespace": (lambda data: lambda: counts(data.y, lambda y: y[:-1] ** 2))(
        types.SimpleNamespace(y=COUNTS)
    ),
    "attribute": Holder(COUNTS).model,
    "partial": functools.partial(Holder.model, Holder(COUNTS)),
    "class": lambda: counts(Tables.y, lambda y: np.log1p(y[:-1])),
    "loader": lambda: counts(np.random.default_rng(1).poisson(4, N), lambda y: np.log1p(y[:-1])),
    "copies": copies(),
}


@pytest.mark.parametrize("name", ENCLOSED)
def test_enclosed_data_that_feed_back_are_refused_as_an_argument_is(name):
    before, problem = COUNTS.copy(), ts.simulator(ENCLOSED[name]).bind()
    with pytest.raises(ts.ModelError, match=r"(?s)site 'y' reads the supplied data.*scan"):
        ts.train(problem)
    np.testing.assert_array_equal(COUNTS, before)


def test_a_threshold_that_the_bound_data_never_pass_still_reads_them():
    problem = ts.simulator(lambda y: counts(y, lambda y: y[:-1] > 1000)).bind(COUNTS)
    assert "y" in generative(problem).sites["y"].parents


STEPS, PAIRS = np.arange(float(N)), np.c_[X[0], Y]
SOUND = {
    "covariate": lambda m: sample("y", dist.Normal(m * X[0]), obs=Y),
    "stand-in data": (lambda y: lambda m: sample("y", dist.Normal(m * STEPS), obs=y))(STEPS + 1),
    "columns": lambda m: sample("y", dist.Normal(m * PAIRS[:, 0]), obs=PAIRS[:, 1]),
    "columns taken by JAX": lambda m: sample(
        "y", dist.Normal(m * jnp.asarray(PAIRS)[:, 0]), obs=jnp.asarray(PAIRS)[:, 1]
    ),
    "start": lambda m: sample("y", dist.Normal(m * Y[0]), obs=Y[1:]),
    "offset": (lambda x: lambda m: sample("y", dist.Normal(m * x), obs=Y - x))(X[0].copy()),
}


@pytest.mark.parametrize("name", SOUND)
def test_enclosed_covariates_are_not_mistaken_for_the_data(name):
    body = SOUND[name]
    assert require_simulation(ts.simulator(lambda: body(sample("m", dist.Normal()))).bind()) is None


@pytest.mark.slow
def test_sizes_serve_enclosed_data_and_leave_a_number_that_equals_the_size_by_chance():
    def bound(y, trials=N):
        return ts.simulator(lambda n: sample("y", dist.Binomial(n, sample("p", dist.Uniform())), obs=y)).bind(
            trials
        )

    estimator = ts.train(
        bound(COUNTS), sizes=(10, 60), regressor=ts.regressors.Linear(), num_simulations=3000
    )
    assert estimator.quietly(bound(COUNTS[:25])).point["p"] == pytest.approx(COUNTS[:25].mean() / N, abs=0.01)
    with pytest.raises(ts.DataError, match="total_count"):
        estimator.estimate(bound(COUNTS[:25], 25))


def test_a_black_boxs_sites_are_per_row_if_they_shrink_with_the_data():
    def model(x, scales, y):
        beta, z = sample("beta", dist.Normal(0, scales)), sample("z", dist.Normal().expand([len(y)]))
        fitted = numpyro.deterministic("fitted", sample("a", dist.Normal()) * x)
        box = ts.distributions.BlackBox(lambda rng, *parts: sum(parts), beta, z, fitted, shape=len(y))
        sample("y", box, obs=y)

    program = ts.simulator(model).bind(X[0], np.ones(N), Y).program
    assert [site.name for site in local_sites(program)] == ["z", "fitted"]


def test_the_data_flow_is_that_of_the_bound_model():
    switch = types.SimpleNamespace(lagged=True)
    problem = ts.simulator(lambda: counts(COUNTS, lambda y: y[:-1] * 1.5 if switch.lagged else 2.0)).bind()
    switch.lagged = False
    with pytest.raises(ts.ModelError, match="Bind it again"):
        ts.simulate(problem, 5)
