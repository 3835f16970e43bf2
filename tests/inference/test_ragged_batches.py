"""Data sets of unequal sizes: the same answers as one at a time, from few programs."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from inference_models import FLAT, FLAT_POSITIVE, located
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density as numpyro_log_density

import ts_ppl as ts
import ts_ppl.batching.group
from ts_ppl.inference import evaluation
from ts_ppl.inference.density import log_density

SIZES = [9, 23, 12, 37, 10, 9, 30]


def observe(law, y, name="y"):
    return numpyro.sample(name, law, obs=y)


def plated(m, x, y):
    with numpyro.plate("rows", len(y)):
        observe(dist.Normal(m * x), y)


def recursion(m, x, y):
    def step(carry, row):
        level, time = carry  # a repeated row has no time between, and so no density
        return (observe(dist.Normal(m * level, jnp.sqrt(row[0] - time)), row[1]), row[0]), None

    scan(step, (0.0, 0.0), (jnp.cumsum(x**2), y))


def conditioned(m, x, y):
    with numpyro.handlers.condition(data={"y": y[1:]}):
        scan(lambda level, _: (numpyro.sample("y", dist.Normal(m * level)), None), y[0], x[1:])


def with_extra_site(m, x, y):
    observe(dist.Normal(m), y)
    if len(y) < 11:
        numpyro.factor("penalty", -(m**2))


PADDED = {
    "plate": plated,
    "event": lambda m, x, y: observe(dist.Normal(m).expand([len(y)]).to_event(1), y),
    "centred": lambda m, x, y: observe(dist.Normal(m * (x - x.mean()) / x.std()), y - y.mean()),
    "size in the law": lambda m, x, y: observe(dist.Normal(m, jnp.sqrt(len(y))), y),
    "extreme": lambda m, x, y: observe(dist.Normal(m, jnp.abs(x).max()), y),
    "lags": lambda m, x, y: observe(dist.Normal(m * y[:-1], jnp.abs(jnp.diff(x))), y[1:]),
    "trend": lambda m, x, y: observe(dist.Normal(m * np.arange(len(y)) + jnp.cumsum(x)), y),
    "scan": recursion,
    "factor for each row": lambda m, x, y: numpyro.factor("fit", -((y - m * x) ** 2)),
    "summed factor": lambda m, x, y: numpyro.factor("fit", -(y - m) @ (y - m) - jax.nn.softplus(m * x).sum()),
    "mask": lambda m, x, y: observe(dist.Normal(m).mask(x > 0), y),
    "scaled": lambda m, x, y: numpyro.handlers.scale(plated, scale=2.5)(m, x, y),
    "vector rows": lambda m, x, y: observe(dist.MultivariateNormal(m, np.eye(2) + 0.5), jnp.stack([x, y], 1)),
    "categories": lambda m, x, y: observe(
        dist.Categorical(logits=m * x[:, None] * np.arange(3)), (y > 0).astype(int)
    ),
    "mixture": lambda m, x, y: observe(
        dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), dist.Normal(m * np.arange(2))), y
    ),
    "conditioned scan": conditioned,
    "survivors": lambda m, x, y: observe(
        dist.RightCensoredDistribution(dist.LogNormal(m), x > 0), jnp.exp(y)
    ),
    "counts": lambda m, x, y: observe(dist.NegativeBinomial2(jnp.exp(m * x), 3.0), (y**2).astype(int)),
    "indexed": lambda m, x, y: observe(dist.Normal(m * x[(8 * y).astype(int)]), y),
    "moving support": lambda m, x, y: observe(dist.Uniform(-9, 9 + m), y),
    "limits": lambda m, x, y: observe(
        ts.distributions.Censored(dist.StudentT(4, m), high=x), jnp.minimum(x, y)
    ),
}
EXACT = {
    "root of the size": lambda m, x, y: observe(dist.Normal(m, len(y) ** 0.5), y),
    "threshold": lambda m, x, y: observe((dist.Laplace if len(y) < 11 else dist.Normal)(m), y),
    "parity": lambda m, x, y: observe(dist.Normal(m + len(y) % 2), y),
    "another site": with_extra_site,
    "grid": lambda m, x, y: observe(dist.Normal(m * np.linspace(0, 1, len(y))), y),
    "median": lambda m, x, y: observe(dist.Normal(m + jnp.median(x)), y),
    "reversed": lambda m, x, y: observe(dist.Normal(m * x[::-1]), y),
    "last row": lambda m, x, y: observe(dist.Normal(m * x[-1]), y),
    "rolled": lambda m, x, y: observe(dist.Normal(m * jnp.roll(x, 1)), y),
    "correlated": lambda m, x, y: observe(dist.MultivariateNormal(m, jnp.eye(len(y)) + 0.5), y),
    "scale by size": lambda m, x, y: numpyro.handlers.scale(plated, scale=10 / len(y))(m, x, y),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PADDED, *EXACT])
def test_densities_and_gradients_are_those_of_the_true_rows(name):
    def model(x, y):
        (PADDED | EXACT)[name](numpyro.sample("m", dist.Normal()), x, y)

    rng = np.random.default_rng(0)
    x, y = ([rng.normal(size=size) for size in SIZES[: 7 if name in PADDED else 3]] for _ in range(2))
    batch = ts.simulator(model).bind(x[0], y[0]).batch(x=x, y=y)
    assert not batch.invalid
    assert len(batch.groups) == (1 if name in PADDED else 3)
    group = batch.groups[0]
    with jax.enable_x64(True):
        found = jax.jit(jax.value_and_grad(lambda m, own: log_density(group.program, own, m[None])))
        for i, row in enumerate(group.rows[:2]):
            own = jax.value_and_grad(lambda m, *data: numpyro_log_density(model, data, {}, {"m": m})[0])
            np.testing.assert_allclose(found(0.7, group.inputs(i)), jax.jit(own)(0.7, x[row], y[row]), 1e-10)


def test_a_latent_for_each_row_is_not_padded():
    @ts.simulator(targets=["m"])
    def noisy(y):
        m = numpyro.sample("m", dist.Normal())
        observe(dist.Normal(numpyro.sample("z", dist.Normal(m).expand([len(y)]))), y)

    batch = noisy.bind(np.ones(3)).batch(y=[np.ones(3), np.ones(4)])
    assert [group.problem.program.num_free for group in batch.groups] == [4, 5]


def frame(count=40):
    rng = np.random.default_rng(0)
    site = rng.permutation(np.repeat([f"s{i:02}" for i in range(count)], rng.integers(5, 60, count)))
    x = rng.normal(size=len(site))
    return pd.DataFrame({"site": site, "x": x, "one": 1, "y": np.exp(1 + 2 * x + rng.normal(size=len(x)))})


def regression(x, y, size):
    a, b, s = numpyro.sample("a", FLAT), numpyro.sample("b", FLAT), numpyro.sample("s", FLAT_POSITIVE)
    with numpyro.plate("rows", size):
        observe(dist.Normal(numpyro.deterministic("fitted", a + b * x), s), y)


def as_dict(table):
    return {"x": table["x"].to_numpy(), "y": table["y"].to_numpy()}


FORMS = {
    "size argument": (
        lambda x, y, n: regression(x, jnp.log(y), n),
        lambda t: (t["x"], t["y"], np.int64(len(t))),
        lambda g: {"x": g["x"], "y": g["y"], "n": g.size()},
    ),
    "matrix": (
        lambda x, y: regression(x[:, 1], jnp.log(y), len(y)),
        lambda t: (t[["one", "x"]].to_numpy(), t["y"]),
        lambda g: {"x": g[["one", "x"]], "y": g["y"]},
    ),
    "numpy": (
        lambda x, y: regression(x, np.log(y), len(y)),
        lambda t: (t["x"], t["y"]),
        lambda g: {"x": g["x"], "y": g["y"]},
    ),
    "series": (
        lambda x, y: regression(x.values, np.log(y).to_numpy(), len(y)),
        lambda t: (t["x"], t["y"]),
        lambda g: {"x": g["x"], "y": g["y"]},
    ),
    "table": (
        lambda t: regression(t.x.to_numpy(), np.log(t["y"]), t.shape[0]),
        lambda t: (t,),
        lambda g: {"t": g},
    ),
    "table as columns": (
        lambda t: regression(t["x"], jnp.log(t["y"]), len(t["y"])),
        lambda t: (t,),
        lambda g: {"t": dict(iter(g))},
    ),
    "dict": (
        lambda t: regression(t["x"], jnp.log(t["y"]), len(t["y"])),
        lambda t: (as_dict(t),),
        lambda g: {"t": {key: as_dict(table) for key, table in g}},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_groups_makes_one_program(form):
    model, bound, many = FORMS[form]
    table = frame()
    batch = ts.simulator(model).bind(*bound(table[:12])).batch(**many(table.groupby("site")))
    (group,) = batch.groups
    assert list(batch.labels) == sorted(set(table["site"]))
    np.testing.assert_array_equal(group.sizes, table.groupby("site").size())
    np.testing.assert_allclose(group.observation("y", 3).value, np.log(table["y"][table["site"] == "s03"]))
    if form in ("size argument", "table"):
        fit = ts.mle(batch).to_pandas()
        expected = [np.polyfit(own["x"], np.log(own["y"]), 1) for _, own in table.groupby("site")]
        np.testing.assert_allclose(fit[["b", "a"]], expected, atol=1e-3)


def test_pandas_methods_keep_their_own_meaning():
    model = ts.simulator(lambda y: observe(dist.Normal(numpyro.sample("m", FLAT), y.std()), y.to_numpy()))
    series = pd.Series([1.0, 2.0, 6.0, 0.0, 4.0])
    fit = ts.mle(model.bind(series).batch(y=series.groupby([0, 0, 0, 1, 1])))
    np.testing.assert_allclose(fit.sd["m"], [series[:3].sem(), series[3:].sem()], rtol=1e-3)


@pytest.mark.parametrize(("cut", "programs"), [(lambda y: 0.5, 1), (lambda y: y.mean(), 4)])
def test_rows_selected_by_their_values(cut, programs):
    model = ts.simulator(lambda y: observe(dist.Normal(numpyro.sample("m", FLAT)), y[y > cut(y)]))
    data = [np.arange(size) ** 2.0 - 1 for size in (5, 9, 14, 6)]
    batch = model.bind(data[0]).batch(y=data)
    assert len(batch.groups) == programs
    found = {row: g.observation("y", i).value for g in batch.groups for i, row in enumerate(g.rows)}
    for row, y in enumerate(data):
        np.testing.assert_array_equal(found[row], y[y > cut(y)])


@pytest.mark.parametrize(
    "special",
    [
        lambda m, y: observe(dist.Laplace(m), y),
        lambda m, y: observe(dist.Normal(m, 2.0), y),
        lambda m, y: observe(dist.Normal(m), 2 * y),
        lambda m, y: observe(dist.Normal(-m), y),
    ],
)
def test_a_branch_that_one_size_takes_is_found(special):
    @ts.simulator
    def model(y):
        m = numpyro.sample("m", dist.Normal())
        special(m, y) if len(y) == 15 else observe(dist.Normal(m), y)

    data = [np.ones(size) for size in range(9, 29)]
    assert len(model.bind(data[0]).batch(y=data[:6] + data[7:]).groups) == 1
    (own,) = (group for group in model.bind(data[0]).batch(y=data).groups if 6 in group.rows)
    assert own.rows.tolist() == [6]


def test_the_model_is_not_read_again():
    runs = []

    @ts.simulator
    def counted(y):
        runs.append(len(y))
        observe(dist.Normal(numpyro.sample("m", dist.Normal())), y)

    problem, data = counted.bind(np.ones(5)), [np.ones(size) for size in range(2, 100)]
    assert len(problem.batch(y=data).groups) == 1
    runs.clear()
    assert len(problem.batch(y=data).groups) == 1
    assert len(runs) <= 1


def located_exactly(data):
    precision = np.array([len(y) + 0.25 for y in data])
    return np.array([y.sum() for y in data]) / precision, precision**-0.5


@pytest.mark.parametrize("method", [ts.posterior, ts.weighted, ts.nuts])
def test_posteriors_match_the_closed_form_and_hide_the_padding(method):
    rng = np.random.default_rng(1)
    data = {f"g{size}": rng.normal(1, 1, size) for size in (3, 14, 8)}
    result = method(located.bind(np.ones(2)).batch(y=data))
    means, sds = located_exactly(data.values())
    assert list(result.labels) == list(data)
    np.testing.assert_array_less(np.abs(result.mmse["m"] - means) / sds, 0.1)
    np.testing.assert_allclose(result.sd["m"], sds, rtol=0.07)
    tree = result.to_datatree(log_likelihood=True)
    assert np.isfinite(tree["observed_data"]["y"]).sum(axis=1).to_numpy().tolist() == [3, 14, 8]
    values = tree["log_likelihood"]["y"].to_numpy()[0]
    assert values.shape[1] == 3 + 14 + 8
    draw = tree["posterior"]["m"].to_numpy()[0, 0, 0]
    np.testing.assert_allclose(values[0, :3], -((data["g3"] - draw) ** 2 + np.log(2 * np.pi)) / 2)


def test_given_draws_are_completed_from_a_prior_of_the_true_rows():
    @ts.simulator
    def anchored(y):
        numpyro.sample("m", dist.Normal(y.mean(), 0.01))
        observe(dist.Normal(0, numpyro.sample("s", dist.HalfNormal())), y)

    data = [np.array([0.0, 0, 3]), np.array([1.0, -1, 1, -1, 2])]
    result = ts.weighted(anchored.bind(data[0]).batch(y=data), draws={"s": np.linspace(1, 2, 500)})
    np.testing.assert_allclose(result.mmse["m"], [1, 0.4], atol=0.005)


def test_bad_groups_are_invalid_and_the_rest_go_on():
    @ts.simulator
    def slope(x, y):
        observe(dist.Normal(numpyro.sample("b", FLAT) * x), y)

    rng = np.random.default_rng(2)
    x, y = ([rng.normal(size=size) for size in (6, 0, 5, 7, 9, 1, 4, 11, 12)] for _ in range(2))
    y[0][2], x[2][1], x[3] = np.inf, np.nan, x[3][:-2]
    with pytest.warns(ts.ReliabilityWarning, match="4 of 9 data sets are invalid"):
        fit = ts.mle(slope.bind(x[4], y[4]).batch(x=x, y=y))
    assert list(fit.status) == ["invalid"] * 4 + ["ok"] * 5
    for row, cause in enumerate(["1 of 6 values", "empty", "NaN", "shape"]):
        assert cause in fit.reasons[row]
    expected = [a @ b / (a @ a) for a, b in zip(x[4:], y[4:], strict=True)]
    np.testing.assert_allclose(fit.point["b"][4:], expected, atol=1e-3)


def test_two_lengths_and_a_count_for_each_group():
    @ts.simulator
    def trials(wins, others, total):
        p = numpyro.sample("p", dist.Uniform())
        observe(dist.Binomial(total, p), wins, "wins")
        observe(dist.Bernoulli(p), others, "others")

    rng = np.random.default_rng(3)
    totals, sizes = rng.integers(5, 50, 12), rng.integers(2, 20, (2, 12))
    wins = [rng.binomial(total, 0.4, size) for total, size in zip(totals, sizes[0], strict=True)]
    others = [rng.integers(2, size=size) for size in sizes[1]]
    batch = trials.bind(wins[0], others[0], 60).batch(wins=wins, others=others, total=totals)
    (group,) = batch.groups
    np.testing.assert_array_equal([group.site_sizes("wins"), group.site_sizes("others")], sizes)
    successes = np.array([a.sum() + b.sum() for a, b in zip(wins, others, strict=True)])
    np.testing.assert_allclose(
        ts.mle(batch).point["p"], successes / (totals * sizes[0] + sizes[1]), rtol=1e-4
    )


def test_periods_of_time_are_groups():
    days = pd.date_range("2020-01-01", "2020-04-30")
    series = pd.Series(np.arange(len(days)) / 10, days)[days.month != 3].sample(frac=1, random_state=0)
    problem, months = located.bind(np.ones(2)), series.resample("MS")
    with pytest.warns(ts.ReliabilityWarning, match="1 of 4 data sets are invalid"):
        fit = ts.mle(problem.batch(y=months))
    assert fit.labels.equals(months.mean().index)
    np.testing.assert_allclose(fit.point["m"], months.mean(), atol=1e-3)
    table = series.to_frame("y")
    for groups in (table.resample("MS")["y"], table.groupby(pd.Grouper(freq="MS"))["y"]):
        np.testing.assert_allclose(
            ts.mle(problem.batch(y=groups)).point["m"], months.mean().dropna(), atol=1e-3
        )


@pytest.mark.parametrize("sizes", [None, (5, 20)])
def test_an_estimator_serves_the_groups_that_it_can(sizes):
    problem = located.bind(np.ones(8))
    estimator = ts.train(problem, sizes=sizes, regressor=ts.regressors.Linear(), num_simulations=2000)
    data = [np.random.default_rng(size).normal(1, 1, size) for size in (3, 14, 8, 30)]
    result = ts.posterior(problem.batch(y=data), estimator)
    means, sds = located_exactly(data)
    np.testing.assert_array_less(np.abs(result.mmse["m"] - means) / sds, 0.05)


@pytest.mark.parametrize("method", [ts.mle, ts.posterior, ts.weighted, ts.nuts])
def test_a_batch_that_cannot_fit_is_refused_with_its_size(method):
    batch = located.bind(np.ones(1000)).batch(y=np.broadcast_to(np.ones(1000), (10**10, 1000)))
    with pytest.raises(ValueError, match=r"10,000,000,000 data sets would need about [\d,.]+ GB"):
        method(batch)


def test_a_mapped_file_is_not_copied(tmp_path):
    np.save(tmp_path / "y.npy", np.ones((50, 7)))
    stack = np.load(tmp_path / "y.npy", mmap_mode="r")
    (group,) = located.bind(np.ones(7)).batch(y=stack).groups
    assert np.shares_memory(group.varying["y"], stack)
    assert np.shares_memory(group.observations["y"].value, stack)


def test_the_accelerator_path_gives_the_same_answers(monkeypatch):
    for module in (evaluation, ts_ppl.batching.group):
        monkeypatch.setattr(module, "has_accelerator", lambda: True)
    model = ts.simulator(lambda y: observe(dist.Normal(numpyro.sample("m", dist.Normal(0, 2))), y))
    data = [np.arange(3.0), np.arange(6.0)]
    batch = model.bind(data[0]).batch(y=data)
    np.testing.assert_allclose(ts.posterior(batch).mmse["m"], located_exactly(data)[0], atol=0.01)
    assert isinstance(batch.groups[0].on_device[1]["y"], jax.Array)
