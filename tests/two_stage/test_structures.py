"""Default training on each kind of data, against the exact posterior of a scalar parameter on a grid."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import ts_ppl as ts

RNG = np.random.default_rng(0)
X, ERRORS = RNG.normal(size=60), np.exp(RNG.normal(size=60))
TIMES, SEEN = np.linspace(0, 4, 60), RNG.random(60) < 0.7
GRID = np.linspace(-0.9, 0.9, 361)[1::2, None, None]  # theta, data set, row


def observe(distribution, **options):
    return numpyro.sample("y", distribution, **options)


def lag(y):
    return np.pad(y, ((0, 0), (1, 0)))[:, :-1]


def recursion(distribution):
    return lambda t: scan(lambda past, x: (observe(distribution(t, past, x)),) * 2, 0.0, X)


def loop(t):
    for i, x in enumerate(X[:40]):
        numpyro.sample(f"y{i}", dist.Normal(t * x, 1.0))


def two_sites(t):
    x = numpyro.sample("x", dist.Normal(0, 1).expand([60]))
    observe(dist.Normal(t * x, 1.0))


def local_latents(t):
    with numpyro.plate("rows", 60):
        observe(dist.Normal(numpyro.sample("z", dist.Normal(t, 0.6)), 0.8))


def noise_only(t):
    numpyro.deterministic("y", t + numpyro.sample("noise", dist.Laplace().expand([60])))


def correlated(t):
    return dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1, t], [t, 1]]))


def correlated_density(t, y):
    return (
        -(y[..., 0] ** 2 - 2 * t * y[..., 0] * y[..., 1] + y[..., 1] ** 2) / (2 * (1 - t**2))
        - np.log1p(-(t**2)) / 2
    )


normal = stats.norm.logpdf
CASES = {
    "known errors": (
        lambda t: observe(dist.Normal(t * X, 3 * ERRORS)),
        lambda t, y: normal(y, t * X, 3 * ERRORS),
        "LeastSquares",
    ),
    "heavy tails": (
        lambda t: observe(dist.Cauchy(t * X, 1.0)),
        lambda t, y: stats.cauchy.logpdf(y, t * X),
        "LeastSquares",
    ),
    "dispersion": (
        lambda t: observe(dist.Normal(0, jnp.exp(t * X))),
        lambda t, y: normal(y, 0, np.exp(t * X)),
        "LeastSquares",
    ),
    "offsets": (
        lambda t: observe(dist.Poisson(ERRORS * jnp.exp(t * X))),
        lambda t, y: stats.poisson.logpmf(y, ERRORS * np.exp(t * X)),
        "LeastSquares",
    ),
    "binary": (
        lambda t: observe(dist.Bernoulli(logits=3 * t * X)),
        lambda t, y: y * 3 * t * X - np.logaddexp(0, 3 * t * X),
        "LeastSquares",
    ),
    "curve": (
        lambda t: observe(dist.Normal(jnp.exp(t * TIMES / 2), 1.0)),
        lambda t, y: normal(y, np.exp(t * TIMES / 2)),
        "LeastSquares",
    ),
    "table": (
        lambda t: observe(dist.Normal(t * X.reshape(6, 10), 1.0)),
        lambda t, y: normal(y.reshape(-1, 60), t * X),
        "LeastSquares",
    ),
    "mask": (
        lambda t: observe(dist.Normal(t, 1.0).expand([60]).mask(SEEN)),
        lambda t, y: normal(y, t) * SEEN,
        "Quantiles",
    ),
    "counts": (
        lambda t: observe(dist.Poisson(jnp.exp(t)).expand([60])),
        lambda t, y: stats.poisson.logpmf(y, np.exp(t)),
        "Frequencies",
    ),
    "scan": (
        recursion(lambda t, past, x: dist.Normal(t * past, 1.0)),
        lambda t, y: normal(y, t * lag(y)),
        "Autoregressive",
    ),
    "vector rows": (lambda t: observe(correlated(t).expand([60])), correlated_density, "Moments"),
    "loop": (loop, lambda t, y: normal(y, t * X[:40]), "LeastSquares"),
    "two sites": (two_sites, lambda t, y: normal(y[..., 1], t * y[..., 0]), "Moments"),
    "local latents": (local_latents, lambda t, y: normal(y, t), "Quantiles"),
    "no likelihood": (noise_only, lambda t, y: -np.abs(y - t), "Quantiles"),
}
QUICK = {"known errors", "binary", "mask", "counts", "scan"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_the_default_summary_keeps_the_information(name):
    body, log_density, summary = CASES[name]
    sites = {"loop": [f"y{i}" for i in range(40)], "two sites": ["x", "y"]}.get(name, ["y"])
    problem = ts.simulator(lambda: body(numpyro.sample("t", dist.Uniform(-0.9, 0.9))), data=sites).bind()
    estimator = ts.train(problem, num_simulations=12_000, regressor=ts.regressors.Linear())
    data = ts.simulate(problem, 150, given={}, seed=1).data
    y = np.stack(list(data.values()), -1) if len(sites) > 1 else data["y"]
    weights = special.softmax(log_density(GRID, y).sum(-1), axis=0)
    mean = GRID.ravel() @ weights
    sd = np.sqrt(GRID.ravel() ** 2 @ weights - mean**2)
    result = estimator.estimate_many(data)
    assert list(result.point) == ["t"]
    assert summary in estimator.first_stage.description
    assert np.mean(((result.point["t"] - mean) / sd) ** 2) < 0.2


def quick(problem, count=4000):
    return ts.train(problem, num_simulations=count, regressor=ts.regressors.Linear())


def test_sites_from_a_python_loop_are_the_rows_of_one_table():
    def model():
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        for i, x in enumerate(X[:4]):
            numpyro.sample(f"y{i}", dist.Normal(slope * x, 1.0))

    estimator = quick(ts.simulator(model, data=[f"y{i}" for i in range(4)]).bind(), 2000)
    assert estimator.first_stage.description == "Identity(y0..y3)"
    assert estimator.validation.loc["slope", "rmse"] == pytest.approx((1 + X[:4] @ X[:4]) ** -0.5, rel=0.15)


def test_estimates_keep_an_order_that_only_the_draws_show():
    rng = np.random.default_rng(0)
    ends = np.sort(rng.uniform(-1, 1, (4000, 2)))
    pairs = ts.Simulations({"ends": ends}, {"y": rng.normal(ends, [0.05, 0.3])})
    assert (np.diff(quick(pairs).estimate_many(pairs.data).point["ends"]) >= 0).all()


@ts.simulator
def regression(x, y=None, take_logs=False):
    slope = numpyro.sample("slope", dist.Normal(0, 1).expand([1]))
    numpyro.sample("y", dist.Normal(slope * x, 1.0), obs=jnp.log(y) if take_logs else y)


def test_an_estimator_is_tied_to_its_design_and_serves_data_bound_later():
    estimator = quick(ts.simulator(regression.model, data=["y"]).bind(X))
    y = 0.5 * X + RNG.normal(size=60)
    point = estimator.estimate(regression.bind(X, y)).point["slope"]
    assert point.shape == (1,)
    assert point[0] == pytest.approx(X @ y / (X @ X + 1), abs=0.02)
    with pytest.raises(ts.DataError, match="another design"):
        estimator.estimate(regression.bind(X[::-1], y))
    with pytest.raises(ts.DataError, match="x is part of the design"):
        estimator.estimate_many(regression.bind(X, y).batch(x=[X, -X], y=[y, y]))


def test_bare_values_are_refused_where_the_site_transforms_them():
    y = np.exp(0.5 * X + RNG.normal(size=60))
    problem = regression.bind(X, y, take_logs=True)
    estimator = quick(problem)
    for bare in (lambda: estimator.estimate(y), lambda: estimator.estimate_many([y, y])):
        with pytest.raises(ts.DataError, match="misread"):
            bare()
    expected = estimator.estimate({"y": np.log(y)}).point["slope"]
    np.testing.assert_allclose(
        estimator.estimate_many(problem.batch(y=[y, y])).point["slope"], [expected] * 2, rtol=1e-6
    )


def test_fillers_never_reach_the_summary():
    def model(y):
        m = numpyro.sample("m", dist.Normal(0, 1))
        with numpyro.plate("rows", len(y)):
            observe(dist.Normal(m, 1), obs=y, obs_mask=SEEN)

    estimator = quick(ts.simulator(model).bind(np.where(SEEN, X, np.nan)))
    for filler in (np.nan, -999):
        point = estimator.estimate({"y": np.where(SEEN, X, filler)}).point["m"]
        assert point == pytest.approx(X[SEEN].sum() / (SEEN.sum() + 1), abs=0.04)


@pytest.mark.parametrize(
    ("location", "scale", "truth"),
    [
        pytest.param(dist.Cauchy(0, 10), dist.LogNormal(0, 10), (3.0, 2.0), marks=pytest.mark.slow),
        (dist.Normal(0, 1e9), dist.LogNormal(0, 1), (1e9, 1.0)),
        (dist.Normal(0, 1e-8), dist.LogNormal(-20, 1), (1e-9, 1e-9)),
    ],
)
def test_wide_priors_and_extreme_scales_keep_full_accuracy(location, scale, truth):
    def model(y):
        observe(dist.Normal(numpyro.sample("m", location), numpyro.sample("s", scale)), obs=y)

    y = np.random.default_rng(1).normal(*truth, (40, 400))
    point = ts.train(ts.simulator(model).bind(y[0]), num_simulations=20_000).estimate_many(y).point
    assert np.sqrt(np.mean((point["m"] - y.mean(1)) ** 2)) < 0.35 * truth[1] / 400**0.5
    assert np.sqrt(np.mean((point["s"] - y.std(1, ddof=1)) ** 2)) < 0.35 * truth[1] / 800**0.5


@pytest.mark.slow
def test_a_wide_poisson_prior_does_not_spoil_ordinary_counts():
    model = ts.simulator(
        lambda y: observe(dist.Poisson(jnp.exp(numpyro.sample("a", dist.Normal(0, 5)))), obs=y)
    )
    y = np.random.default_rng(1).poisson(4, (40, 50))
    point = ts.train(model.bind(y[0]), num_simulations=20_000).estimate_many(y).point["a"]
    assert np.sqrt(np.mean((point - np.log(y.mean(1))) ** 2)) < 0.3 / 200**0.5


@pytest.mark.slow
def test_constrained_parameters_keep_their_shapes_and_supports():
    def model():
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        factor = numpyro.sample("factor", dist.LKJCholesky(2, 1.0))
        ends = numpyro.deterministic("ends", jnp.sort(numpyro.sample("raw", dist.Uniform(-1, 1).expand([2]))))
        with numpyro.plate("rows", 40):
            numpyro.sample("k", dist.Categorical(shares))
            observe(dist.MultivariateNormal(ends, scale_tril=factor))

    problem = ts.simulator(model, data=["k", "y"], targets=["shares", "factor", "ends"]).bind()
    draws = ts.simulate(problem, 500, seed=1)
    point = quick(problem, 8000).estimate_many(draws.data).point
    np.testing.assert_allclose(point["shares"].sum(1), 1)
    with jax.enable_x64(True):
        assert dist.constraints.corr_cholesky(point["factor"]).all()
    assert (np.diff(point["ends"]) >= 0).all()
    assert all(np.abs(point[name] - draws.params[name]).mean() < 0.15 for name in point)


def test_an_unidentified_parameter_keeps_its_prior_interval():
    def model(y):
        numpyro.sample("idle", dist.Uniform(0, 10))
        observe(dist.Normal(numpyro.sample("m", dist.Normal()), 1), obs=y)

    low, high = quick(ts.simulator(model).bind(X), 20_000).estimate(X).interval(0.9)["idle"]
    assert (low, high) == pytest.approx((0.5, 9.5), abs=0.5)


@pytest.mark.slow
def test_refinement_reaches_the_exact_posterior_from_a_crude_estimator():
    def model(y):
        shape, rate = (numpyro.sample(name, dist.Uniform(0.2, 10)) for name in ("shape", "rate"))
        observe(dist.Gompertz(shape, rate), obs=y)

    y = stats.gompertz(0.8, scale=0.5).rvs(5000, random_state=0)
    problem = ts.simulator(model).bind(y)
    refined = quick(problem, 500).refine(problem)
    shape, rate = np.meshgrid(np.linspace(0.5, 1.2, 200), np.linspace(1.5, 2.5, 200))
    sums = np.expm1(rate[:, :1] * y).sum(1, keepdims=True)
    weights = special.softmax(5000 * np.log(shape * rate) + rate * y.sum() - shape * sums)
    for name, grid in {"shape": shape, "rate": rate}.items():
        mean = (weights * grid).sum()
        sd = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert refined.point[name] == pytest.approx(mean, abs=0.35 * sd)
        assert np.ptp(refined.interval(0.9)[name]) == pytest.approx(3.29 * sd, rel=0.15)


@pytest.mark.slow
def test_censored_data_give_about_scipys_fit_in_either_precision():
    def model(y):
        scale, shape = (numpyro.sample(name, dist.Uniform(1, 20)) for name in ("scale", "shape"))
        observe(ts.distributions.Censored(dist.Weibull(scale, shape), high=4.3), obs=y)

    y = np.minimum(5 * np.random.default_rng(0).weibull(2, (30, 400)), 4.3)
    estimator = ts.train(ts.simulator(model).bind(y[0]), num_simulations=40_000)
    point = estimator.estimate_many(y).point
    fits = [
        stats.weibull_min.fit(stats.CensoredData.right_censored(v, v == 4.3), 2, floc=0, scale=5) for v in y
    ]
    for name, exact in {"shape": np.array(fits)[:, 0], "scale": np.array(fits)[:, 2]}.items():
        assert np.sqrt(np.mean((point[name] - exact) ** 2)) < 0.7 * exact.std()
    np.testing.assert_allclose(
        estimator.estimate_many(y.astype("f4")).point["scale"], point["scale"], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "summary"),
    [
        pytest.param("scan", ts.summaries.Learned(steps=300), marks=pytest.mark.slow),
        pytest.param("two sites", ts.summaries.Learned(steps=300), marks=pytest.mark.slow),
        pytest.param("scan", ts.summaries.Score(3), marks=pytest.mark.slow),
        ("two sites", [ts.summaries.Moments(2), lambda data: data["x"] @ data["y"]]),
    ],
)
def test_other_summaries_serve_series_and_paired_sites(name, summary):
    body, sites = CASES[name][0], ["x", "y"] if name == "two sites" else ["y"]
    problem = ts.simulator(lambda: body(numpyro.sample("t", dist.Uniform(-0.9, 0.9))), data=sites).bind()
    estimator = ts.train(problem, summary=summary, num_simulations=6000, regressor=ts.regressors.Linear())
    # The bound is 60^-0.5 = 0.13 at t = 0, and no larger elsewhere.
    assert estimator.validation.loc["t", "rmse"] < 0.15
