"""Finding data and parameters in models written in many styles."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import ts_ppl as ts
from ts_ppl.model.interventions import plain_argument

Y = np.random.default_rng(0).normal(1, 1, 12)


def mean():
    return numpyro.sample("m", dist.Normal(0, 2))


def plated(y):
    m = mean()
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(m, 1), obs=y)


class Holder:
    y = Y

    @ts.simulator
    def model(self):
        plated(self.y)


def sized(size, y=None):
    numpyro.sample("y", dist.Normal(mean(), 1).expand([size]).to_event(1), obs=y)


FORMS = {
    "plate": lambda: ts.simulator(plated).bind(Y),
    "to_event": lambda: ts.simulator(sized).bind(12, y=Y),
    "sample_shape": lambda: ts.simulator(
        lambda y: numpyro.sample("y", dist.Normal(mean(), 1), sample_shape=(12,), obs=y)
    ).bind(Y),
    "broadcast": lambda: ts.simulator(lambda y: numpyro.sample("y", dist.Normal(mean(), 1), obs=y)).bind(Y),
    "condition": lambda: ts.simulator(handlers.condition(sized, {"y": Y})).bind(12),
    "closure": lambda: ts.simulator(lambda: plated(Y)).bind(),
    "self": lambda: Holder().model.bind(),
    "dict": lambda: ts.simulator(lambda data: plated(data["y"])).bind({"y": list(Y), "label": "text"}),
    "table": lambda: ts.simulator(lambda t: plated(t["y"].to_numpy())).bind(pd.DataFrame({"y": Y, "s": "a"})),
    "pandas methods": lambda: ts.simulator(lambda y: plated(y.dropna().values)).bind(pd.Series([*Y, None])),
    "plain NumPy": lambda: ts.simulator(lambda y, f, on: plated(f(y) if on else y)).bind(
        np.exp(Y), np.log, True
    ),
    "slice": lambda: ts.simulator(lambda *y, **_: plated(jnp.asarray(y[0])[2:])).bind(
        np.r_[9, 9, Y], note="a"
    ),
    "JAX methods": lambda: ts.simulator(lambda y: plated(y.at[0].add(1.0))).bind(Y - np.eye(12)[0]),
    "traced index": lambda: ts.simulator(
        lambda y, one: numpyro.sample("y", dist.Normal((m := mean()), one[(m > 0).astype(int)]), obs=y)
    ).bind(Y, jnp.ones(2)),
    "single-precision carry": lambda: ts.simulator(
        lambda y: scan(
            lambda m, seen: (m + 0 * numpyro.sample("y", dist.Normal(m, 1), obs=seen), None),
            mean().astype("float32"),
            y,
        )
    ).bind(Y),
    "text as a deterministic site": lambda: ts.simulator(
        lambda y: (plated(y), numpyro.deterministic("note", "text"))
    ).bind(Y),
    "xarray": lambda: ts.simulator(plated).bind(xr.DataArray(Y)),
    "series": lambda: ts.simulator(plated).bind(pd.Series(Y, index=np.arange(12)[::-1], dtype="Float64")),
}


def log_likelihood(problem, **values):
    with jax.enable_x64(True):
        return float(
            jax.jit(lambda inputs: problem.program.density(inputs, values).log_likelihood)(problem.inputs)
        )


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_the_same_data_and_likelihood(form):
    problem = FORMS[form]()
    assert (problem.targets, problem.data_sites) == (("m",), ("y",))
    np.testing.assert_allclose(problem.observed["y"], Y)
    assert log_likelihood(problem, m=0.3) == pytest.approx(stats.norm(0.3).logpdf(Y).sum())
    assert "ts.train: yes" in str(problem)


@pytest.mark.parametrize("form", ["sample_shape", "broadcast", "condition"])
def test_simulations_are_fresh_and_have_the_shape_of_the_data(form):
    draws = ts.simulate(FORMS[form](), 500)
    noise = draws.data["y"] - draws.params["m"][:, None]
    assert noise.shape == (500, 12)
    assert noise.std(1, ddof=1).mean() == pytest.approx(0.98, abs=0.04)
    assert stats.kstest(draws.params["m"], stats.norm(0, 2).cdf).pvalue > 1e-3


def test_a_simulator_is_still_a_numpyro_model():
    assert Predictive(ts.simulator(sized), num_samples=3)(jax.random.key(0), 4)["y"].shape == (3, 4)


def test_a_draw_depends_on_the_seed_and_its_number_alone():
    problem = FORMS["plate"]()
    few, many = ts.simulate(problem, 5, seed=3), ts.simulate(problem, 5000, seed=3)
    np.testing.assert_allclose(few.data["y"], many.data["y"][:5], rtol=1e-12)
    assert len(np.unique(many.params["m"])) == 5000
    assert not np.isin(ts.simulate(problem, 5, seed=jax.random.key(4)).params["m"], many.params["m"]).any()


def autoregression(y):
    phi = numpyro.sample("phi", dist.Uniform(-1, 1))

    def step(previous, observed):
        return (numpyro.sample("y", dist.Normal(phi * previous, 1), obs=observed),) * 2

    scan(step, 0.0, y)


def test_a_scan_is_simulated_from_its_own_past():
    y = ts.simulate(ts.simulator(autoregression).bind(np.zeros(300)), 50, given={"phi": 0.9}).data["y"]
    assert np.corrcoef(y[:, 1:].ravel(), y[:, :-1].ravel())[0, 1] == pytest.approx(0.9, abs=0.02)


def test_binding_copies_the_data():
    y = Y.copy()
    problem = ts.simulator(plated).bind(y)
    y[0] = 99
    assert problem.observed["y"][0] == Y[0]


def test_compiled_code_is_shared_only_between_equal_programs():
    settings = {"sd": 1.0}
    model = ts.simulator(lambda y: numpyro.sample("y", dist.Normal(mean(), settings["sd"]), obs=y))
    first = model.bind(Y)
    assert first.program == model.bind(Y + 1).program
    settings["sd"] = 50.0
    assert first.program != model.bind(Y).program


def test_reparameterised_and_derived_sites_keep_the_users_names():
    def model(y):
        m = mean()
        numpyro.deterministic("twice", 2 * m)
        numpyro.sample("y", dist.Normal(m, numpyro.param("sd", 1.0)), obs=y)

    problem = ts.simulator(handlers.reparam(model, {"m": LocScaleReparam(0)})).bind(Y)
    assert problem.targets == ("m", "twice")
    assert "held at its value" in str(problem)


def test_a_param_with_a_random_start_is_held_at_one_value():
    def model(y):
        shift = numpyro.deterministic("held", numpyro.param("shift", jax.random.normal))
        numpyro.sample("y", dist.Normal(mean() + shift, 1), obs=y)

    problem = ts.simulator(model, targets=["held"]).bind(Y)
    held = np.unique(ts.simulate(problem, 20).params["held"]).item()
    assert log_likelihood(problem, m=0.3) == pytest.approx(stats.norm(0.3 + held).logpdf(Y).sum())


def test_masked_fillers_do_not_reach_the_likelihood():
    def model(y):
        m = mean()
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(m, 1), obs=y, obs_mask=~jnp.isnan(y))

    problem = ts.simulator(model).bind(np.r_[Y, np.nan])
    assert problem.targets == ("m",)
    assert log_likelihood(problem, m=0.3) == pytest.approx(stats.norm(0.3).logpdf(Y).sum())


def test_a_moving_support_is_checked_even_with_validation_off():
    def model(y):
        top = numpyro.sample("top", dist.Uniform(0, 10))
        numpyro.sample("y", dist.Uniform(0, top, validate_args=False), obs=y)

    assert log_likelihood(ts.simulator(model).bind(np.array([1.0, 7.0])), top=5.0) == -np.inf


@pytest.mark.parametrize(
    ("change", "plain"),
    [
        (lambda y: y, "y"),
        (jnp.asarray, "y"),
        (jnp.abs, None),
        (jnp.log, None),
        (lambda y: y.clip(0, 1e3), None),
    ],
)
def test_only_an_unchanged_argument_counts_as_plain(change, plain):
    assert plain_argument(ts.simulator(lambda y: plated(change(y))).bind(np.abs(Y)), "y") == plain


def weibull(y):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    with numpyro.plate("units", len(y)):
        numpyro.sample("y", dist.Weibull(scale, 2.0), obs=y)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, np.nan, np.inf], "'y': 2 of 3 values are NaN or infinite.*position 1"),
        (pd.Series([1, None], dtype="Int64"), "'y'.*NaN"),
        (np.ma.masked_equal([1.0, 2.0], 2), "'y'.*NaN"),
        ([], "'y'.*empty"),
        (np.ones((3, 1)), r"'y'.*\(3, 1\).*ravel"),
        (np.ones((3, 2)), r"'y'.*\(3, 2\)"),
        ([1, -2], r"'y'.*outside its support, \(0, inf\)"),
        ([1, 0], "'y'.*Rounded"),
        (["1", "2"], "'y'.*numbers"),
    ],
)
def test_bad_data_are_named(y, message):
    with pytest.raises(ts.DataError, match=message):
        ts.simulator(weibull).bind(y)


def test_nan_in_a_covariate_is_named():
    model = ts.simulator(lambda x, y: numpyro.sample("y", dist.Normal(mean() * x, 1), obs=y))
    with pytest.raises(ts.DataError, match=r"x has 1 NaN.*site 'y'"):
        model.bind(np.r_[np.nan, Y[1:]], Y)


def test_faulty_models_are_named():
    with pytest.raises(ts.ModelError, match=r"no data site.*obs="):
        ts.simulator(sized).bind(5)
    with pytest.raises(ts.ModelError, match=r"argument y is None.*size"):
        ts.simulator(plated, data="y").bind(None)
    with pytest.raises(ts.ModelError, match="'nope'"):
        ts.simulator(plated, targets=["nope"]).bind(Y)
    with pytest.raises(ts.ModelError, match="control flow"):
        ts.simulator(lambda y: numpyro.sample("y", dist.Normal(1 if mean() > 0 else 0), obs=y)).bind(Y)


def test_a_request_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ValueError, match="GB"):
        ts.simulate(FORMS["plate"](), 10**12)


def test_a_batch_aligns_labels_and_sets_invalid_members_aside():
    model = ts.simulator(lambda x, y: numpyro.sample("y", dist.Poisson(jnp.exp(mean() * x)), obs=y))
    table = pd.DataFrame({"g": list("baabccc"), "x": np.arange(7.0), "y": [1, 2, 3, 4, 5, -6, 7]})
    covariates = {key: rows["x"] for key, rows in reversed(list(table.groupby("g")))}
    batch = model.bind(np.ones(2), [1, 1]).batch(y=table.groupby("g")["y"], x=covariates)
    assert list(batch.labels) == ["a", "b", "c"]
    assert list(batch.invalid) == [2]
    np.testing.assert_array_equal(batch.groups[0].varying["x"][:, :2], [[1, 2], [0, 3]])
    np.testing.assert_array_equal(batch.groups[0].varying["y"][:, :2], [[2, 3], [1, 4]])
    with pytest.raises(ts.DataError, match="no argument 'z'"):
        batch.problem.batch(z=[1])


def test_a_correlation_matrix_may_have_a_rounded_diagonal():
    model = ts.simulator(lambda y: numpyro.sample("y", dist.LKJ(2, jnp.exp(mean())), obs=y))
    y = np.array([[1.0, 0.3], [0.3, np.nextafter(1, 2)]])
    np.testing.assert_array_equal(model.bind(y).observed["y"], y)
    with pytest.raises(ts.DataError, match="corr matrix"):
        model.bind(1.1 * y)
