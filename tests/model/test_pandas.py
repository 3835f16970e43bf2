"""Data as people hold them: pandas' own meaning, flags, durations and shares."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan

import ts_ppl as ts

RNG = np.random.default_rng(0)
X, Y = (pd.Series(RNG.normal(3, 1, 8), name=name) for name in "xy")
SHUFFLED = X.sample(frac=1, random_state=0)
SITE = pd.Series([0, 1, 2, 2, 1, 0, 1, 1])
EXPOSURE = pd.Series([5.0, 1.0, 2.0], index=[2, 0, 1], name="exposure")
TABLE = pd.DataFrame({"x": X, "y": Y, "site": SITE, "text": "a"})


def line(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(0, 10)) * x, 1), obs=y)


def through(columns):
    return ts.simulator(lambda *arguments: line(*columns(*arguments)))


COLUMNS = {
    "by label": (lambda e, s, y: (e[s], y), (EXPOSURE, SITE, Y)),
    "by text": (lambda e, s, y: (e[s], y), (EXPOSURE.rename(str), SITE.astype(str), Y)),
    "an array of labels": (lambda e, s, y: (jnp.asarray(e[s]), y), (EXPOSURE, SITE.to_numpy(), Y)),
    "aligned": (lambda x, y: (1.0, y - x), (SHUFFLED, Y)),
    "ddof": (lambda x, y: (x / x.std(), y), (X, Y)),
    "ddof in a table": (lambda t: (t["x"] / t["x"].std(), t["y"]), (TABLE,)),
    "ddof in a dict": (lambda t: (t["x"] / t["x"].var(), t["y"]), ({"x": X, "y": Y},)),
    "skipping NaN": (lambda x, y: (x.mean(), y), (X.where(X > 3), Y)),
    "nullable": (lambda t: (t["x"].values, t["y"].values), (TABLE.convert_dtypes(),)),
    "nullable Series": (lambda x, y: (x.values, y.array), (SITE.astype("Int8"), Y.astype("Float64"))),
}


@pytest.mark.parametrize("form", COLUMNS)
def test_a_model_computes_what_the_plain_function_does(form):
    columns, arguments = COLUMNS[form]
    x, y = (np.asarray(part, float) for part in columns(*arguments))
    problem = through(columns).bind(*arguments)
    np.testing.assert_allclose(problem.observed["y"], y)
    np.testing.assert_allclose(mean_at(problem, b=2.0), 2 * x, rtol=1e-6)


def mean_at(problem, **values):
    with jax.enable_x64(True):
        return np.asarray(problem.program.trace(problem.inputs, values)["y"]["base"].mean)


@pytest.mark.parametrize(
    "use",
    [
        lambda b, s: jnp.log(s + 1) * b,
        lambda b, s: (b * jnp.arange(3))[s],
        lambda b, s: s * b - jnp.where(s > 0, s, b),
        lambda b, s: (s[:, None] * b)[:, 0],
        lambda b, s: scan(lambda total, each: (total + each, total), b, s)[1],
    ],
)
def test_one_series_meets_jax_while_another_keeps_its_meaning(use):
    @ts.simulator
    def model(x, s, y):
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(use(b, s) + x.std()), obs=y)

    expected = use(2.0, SITE.to_numpy(np.int32)) + X.std()
    np.testing.assert_allclose(mean_at(model.bind(X, SITE, Y), b=2.0), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        line,
        lambda x, y: line(jnp.log(x), y),
        lambda x, y: line(jnp.asarray(x) - x.mean(), y),
        lambda x, y: numpyro.sample("y", dist.Normal(x * numpyro.sample("b", dist.Normal()), x), obs=y),
    ],
)
def test_ordinary_uses_stay_traced(model):
    problem = ts.simulator(model).bind(SHUFFLED, Y)
    assert problem.traced == {"x", "y"}
    assert problem.program == ts.simulator(model).bind(X.to_numpy(), Y.to_numpy()).program


def test_labels_that_a_series_lacks_are_not_taken_for_positions():
    with pytest.raises(ts.DataError, match=r"labels that the Series 'exposure' does not have"):
        through(COLUMNS["by label"][0]).bind(EXPOSURE.set_axis([1, 2, 3]), SITE, Y)


@pytest.mark.parametrize("bound", [np.ones(4), pd.Series(np.ones(4))])
@pytest.mark.parametrize(
    "observed",
    [lambda x, y: y - x, lambda x, y: y * y.std(), lambda x, y: (y - x).to_numpy()],
    ids=["aligned", "ddof", "to_numpy"],
)
def test_each_data_set_of_a_batch_keeps_its_labels(bound, observed, request):
    bound = pd.Series(bound) if "to_numpy" in request.node.name else bound
    problem = ts.simulator(lambda x, y: line(1.0, observed(x, y))).bind(bound, bound)
    batch = problem.batch(x=SHUFFLED.groupby(SITE), y=Y.groupby(SITE))
    seen = {
        row: group.observation("y", i).value for group in batch.groups for i, row in enumerate(group.rows)
    }
    for site in range(3):
        expected = observed(SHUFFLED[site == SITE], Y[site == SITE])
        np.testing.assert_allclose(seen[site], expected)
        np.testing.assert_allclose(batch.member(site).observed["y"], expected)


def test_a_bound_series_aligns_with_each_data_set():
    problem = ts.simulator(lambda x, y: line(1.0, y - x)).bind(X, Y)
    batch = problem.batch(y=[Y, Y[::-1]])
    for group in batch.groups:
        np.testing.assert_allclose(group.observation("y", 0).value, Y - X)


def lifetimes(hours, censored):
    base = dist.Exponential(numpyro.sample("rate", dist.Gamma(1, 1)))
    numpyro.sample("y", dist.RightCensoredDistribution(base, censored), obs=hours)


READERS = {
    "Series": lambda f: (lambda t: lifetimes(t["y"], f(t["flag"])), dict),
    "table": lambda f: (lambda t: lifetimes(t["y"], f(t["flag"])), pd.DataFrame),
    "to_numpy": lambda f: (lambda t: lifetimes(t["y"].to_numpy(), f(t["flag"].to_numpy())), pd.DataFrame),
}
FLAGS = SITE == 1
HOLED = FLAGS.astype("boolean").mask(SITE.index == 3)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("use", "flags", "message"),
    [
        (lambda f: f, HOLED, r"1 missing flags.*\[3\]"),
        (lambda f: ~f, HOLED, r"1 missing flags.*\[3\]"),
        (lambda f: f == 1, HOLED.astype("Int64") + 1, r"1 missing flags.*\[3\]"),
        (lambda f: ~f, FLAGS.astype(int), "astype.bool"),
        (lambda f: ~f, FLAGS.astype(float), "astype.bool"),
    ],
)
def test_flags_that_would_be_misread_are_refused(reader, use, flags, message):
    model, kind = READERS[reader](use)
    with pytest.raises(ts.DataError, match=rf"t\['flag'\].*{message}"):
        ts.simulator(model).bind(kind({"y": Y, "flag": flags}))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("use", "flags"),
    [
        (lambda f: ~(f == 1), FLAGS.astype(int)),
        (lambda f: ~f, FLAGS.astype(object)),
        (lambda f: jnp.nan_to_num(jnp.asarray(f)), HOLED),
        (lambda f: np.nan_to_num(f), HOLED),
    ],
)
def test_flags_that_the_model_handles_are_taken(reader, use, flags):
    model, kind = READERS[reader](use)
    ts.simulator(model).bind(kind({"y": Y, "flag": flags, "unused": HOLED}))


def test_a_missing_flag_spoils_only_its_own_data_set():
    batch = ts.simulator(lifetimes).bind(Y, FLAGS).batch(hours=Y.groupby(SITE), censored=HOLED.groupby(SITE))
    assert list(batch.invalid) == [2]
    assert "censored has 1 missing flags" in batch.invalid[2]


def test_durations_need_a_unit():
    model, hours = ts.simulator(lambda y: line(1.0, y)), pd.to_timedelta(Y, unit="h")
    for many in (hours.groupby(SITE), [hours, hours], np.stack([hours, hours]), [list(hours)]):
        with pytest.raises(ts.DataError, match=r"pd\.Timedelta"):
            model.bind(Y).batch(y=many)
    with pytest.raises(ts.DataError, match=r"pd\.Timedelta"):
        model.bind(hours)


def test_large_unsigned_integers_keep_their_values():
    model, y = ts.simulator(lambda y: line(1.0, y)), np.array([2**63 + 2**12, 1], np.uint64)
    assert model.bind(y).observed["y"][0] == 2**63 + 2**12
    for many in (np.stack([y, y]), [y, y]):
        assert model.bind([1, 2]).batch(y=many).groups[0].observation("y", 0).value[0] == 2**63 + 2**12


@pytest.mark.parametrize(
    ("row", "message"),
    [([0.5, 0, 0.5], "row 1 has a zero share in column 1"), ([0.3, 0.3, 0.3], r"row 1 sums to 0\.9,")],
)
def test_shares_are_refused_by_row_and_cause(row, message):
    @ts.simulator
    def model(y):
        numpyro.sample("y", dist.Dirichlet(numpyro.sample("c", dist.Gamma(2, 1)) * np.ones(3)), obs=y)

    with pytest.raises(ts.DataError, match=message):
        model.bind([[0.2, 0.3, 0.5], row])


def test_numpy_on_a_sampled_value_points_to_a_black_box():
    with pytest.raises(ts.ModelError, match="BlackBox"):
        ts.simulator(lambda y: line(np.exp(numpyro.sample("a", dist.Normal())), y)).bind(Y)


def test_labelled_groups_do_not_say_that_they_share_the_covariates():
    problem = ts.simulator(line).bind(X, Y)
    estimator = ts.train(problem, num_simulations=2000, regressor=ts.regressors.Linear())
    groups = pd.concat([Y, 2 * Y], keys=["a", "b"]).groupby(level=0)
    for many in (groups, {"y": groups}, dict(iter(groups))):
        with pytest.raises(ts.DataError, match=r"problem\.batch\(y=groups\)"):
            estimator.estimate_many(many)
    expected = np.array([1, 2]) * (X @ Y) / (X @ X)
    np.testing.assert_allclose(
        estimator.estimate_many(problem.batch(y=groups)).point["b"], expected, atol=0.05
    )
