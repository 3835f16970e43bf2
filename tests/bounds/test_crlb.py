import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, special, stats

import ts_ppl as ts
from ts_ppl.bounds.information import one_round
from ts_ppl.distributions import GEV, Censored, Rounded

WIDE = dist.Uniform(-50, 50)


def iid(family, *names, size=100):
    """A problem without data, whose parameters are the family's arguments."""

    @ts.simulator(data=["y"])
    def model():
        values = [numpyro.sample(name, WIDE) for name in names]
        with numpyro.plate("rows", size):
            numpyro.sample("y", family(*values))

    return model.bind()


@ts.simulator
def weibull(y):
    scale = numpyro.sample("scale", dist.Uniform(1, 20))
    shape = numpyro.sample("shape", dist.Uniform(1, 20))
    numpyro.deterministic("b10", scale * (-np.log(0.9)) ** (1 / shape))
    numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


def weibull_fisher(scale, shape):
    cross = -(1 - np.euler_gamma) / scale
    return np.array(
        [[(shape / scale) ** 2, cross], [cross, ((1 - np.euler_gamma) ** 2 + np.pi**2 / 6) / shape**2]]
    )


@pytest.fixture(scope="module")
def lifetimes():
    return weibull.bind(np.ones(10_000))


def test_weibull_inside_on_and_beyond_the_priors_edge_with_one_compilation(lifetimes):
    ts.crlb(lifetimes, {"scale": 2, "shape": 2})
    compiled = one_round._cache_size()
    for scale, shape in [(1, 20), (1e9, 0.3), (1e-9, 50), *np.random.default_rng(0).uniform(1, 20, (5, 2))]:
        bound = ts.crlb(lifetimes, {"scale": scale, "shape": shape})
        np.testing.assert_allclose(bound.fisher, 1e4 * weibull_fisher(scale, shape), rtol=1e-6)
        assert bound.variance["scale"] == pytest.approx(1.108665 * (scale / shape) ** 2 / 1e4, rel=1e-5)
        assert bound.variance["shape"] == pytest.approx(0.607927 * shape**2 / 1e4, rel=1e-5)
    assert one_round._cache_size() == compiled
    assert list(bound.fisher) == ["scale", "shape"]
    assert list(bound.covariance.index) == ["scale", "shape", "b10"]
    assert "b10" in repr(bound)


def test_a_derived_site_gets_the_delta_method_and_can_name_the_point(lifetimes):
    level = -np.log(0.9)
    slope = np.array([level ** (1 / 3), -4 * level ** (1 / 3) * np.log(level) / 9])
    expected = slope @ np.linalg.inv(1e4 * weibull_fisher(4, 3)) @ slope
    bound = ts.crlb(lifetimes, {"b10": 4 * level ** (1 / 3), "shape": 3})
    assert bound.variance["b10"] == pytest.approx(expected, rel=1e-5)
    assert list(bound.fisher) == ["shape", "b10"]
    np.testing.assert_allclose(np.linalg.inv(bound.fisher), bound.covariance.iloc[1:, 1:], rtol=1e-8)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"scale": 2}, r"no value for the latent sites \['shape'\]"),
        ({"scale": 2, "shape": 2, "y": 1}, "no latent or deterministic site"),
        ({"scale": -2, "shape": 2}, "impossible for site 'y'"),
        ({"scale": np.nan, "shape": 2}, "finite numbers"),
        ({"scale": [1, 2], "shape": 2}, "shape"),
        ({"b10": 2.0}, "do not determine"),
        ({"b10": -2.0, "shape": 3}, "No values"),
        ({"b10": 9.0, "scale": 2, "shape": 3}, "No values"),
    ],
)
def test_bad_points_are_explained(lifetimes, at, message):
    with pytest.raises(ts.ModelError, match=message):
        ts.crlb(lifetimes, at)


def gev_fisher(xi):  # Prescott and Walden's formulas, at unit scale
    p = (1 + xi) ** 2 * special.gamma(1 + 2 * xi)
    g = special.gamma(2 + xi)
    q = g * (special.digamma(1 + xi) + (1 + xi) / xi)
    e = 1 - np.euler_gamma
    cross = [-(p - g) / xi, -(q - p / xi) / xi, -(e + (1 - g) / xi - q + p / xi) / xi**2]
    last = (np.pi**2 / 6 + (e + 1 / xi) ** 2 - 2 * q / xi + p / xi**2) / xi**2
    return [
        [p, cross[0], cross[1]],
        [cross[0], (1 - 2 * g + p) / xi**2, cross[2]],
        [cross[1], cross[2], last],
    ]


def rounded_normal_fisher(loc):
    edges = np.arange(-7.5, 8) - loc
    return (np.diff(stats.norm.pdf(edges)) ** 2 / np.maximum(np.diff(stats.norm.cdf(edges)), 1e-20)).sum()


def negative_binomial_fisher(mean, size):
    y = np.arange(150_000)
    score = (
        special.digamma(y + size) - special.digamma(size) - np.log1p(mean / size) + (mean - y) / (mean + size)
    )
    return np.diag([size / mean / (mean + size), stats.nbinom.pmf(y, size, size / (size + mean)) @ score**2])


CLOSED_FORMS = {
    "Cauchy": (dist.Cauchy, [(1, 2)], lambda m, s: np.eye(2) / (2 * s**2)),
    "Laplace": (dist.Laplace, [(1, 2)], lambda m, s: np.eye(2) / s**2),
    "Gamma": (
        dist.Gamma,
        [(0.1, 2), (30, 1)],
        lambda a, b: [[special.polygamma(1, a), -1 / b], [-1 / b, a / b**2]],
    ),
    "Poisson": (dist.Poisson, [(1e-3,), (3,), (1e6,)], lambda rate: 1 / rate),
    "NegativeBinomial": (dist.NegativeBinomial2, [(5, 2), (100, 0.02)], negative_binomial_fisher),
    "Binomial": (lambda p: dist.Binomial(20, p), [(0.01,), (0.5,)], lambda p: 20 / p / (1 - p)),
    "GEV": (
        lambda xi, m, s: GEV(m, s, xi),
        [(-0.35, 0, 1), (0.3, 0, 1)],
        lambda xi, m, s: np.roll(gev_fisher(xi), 1, (0, 1)),
    ),
    "Censored": (
        lambda r: Censored(dist.Exponential(r), high=1),
        [(0.01,), (0.7,)],
        lambda r: -np.expm1(-r) / r**2,
    ),
    "Rounded": (lambda m: Rounded(dist.Normal(m), 1), [(0.3,)], rounded_normal_fisher),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms_with_an_honest_monte_carlo_error(name):
    family, points, fisher = CLOSED_FORMS[name]
    names = "abc"[: len(points[0])]
    problem = iid(family, *names)
    for point in points:
        table = ts.crlb(problem, dict(zip(names, point, strict=True))).to_pandas()
        expected = np.diag(np.linalg.inv(100 * np.atleast_2d(fisher(*point))))
        np.testing.assert_allclose(table["variance"], expected, rtol=0.007)
        assert (abs(table["variance"] - expected) <= 5 * table["mc_error"] + 5e-4 * expected).all()
    if name == "GEV":
        with pytest.raises(ts.ModelError, match="infinite information"):
            ts.crlb(problem, {"a": -0.6, "b": 0, "c": 1})


def test_covariates_masks_and_several_sites_add_their_information():
    rng = np.random.default_rng(0)
    x, seen, beta = rng.normal(size=(60, 3)), rng.random(60) < 0.7, np.array([0.5, -1, 0.2])

    @ts.simulator
    def model(x, seen, flags, heights, waits, repeats):
        beta = numpyro.sample("β", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        numpyro.sample("flags", dist.Bernoulli(logits=x @ beta), obs=flags)
        numpyro.sample("heights", dist.Normal(x @ beta, 2.0).mask(seen), obs=heights)
        numpyro.sample("waits", dist.Exponential(jnp.exp(x @ beta)), obs=waits)
        with numpyro.plate("rows", 60), numpyro.handlers.mask(mask=seen):
            numpyro.sample("repeats", dist.Normal(beta, 1.0).to_event(1), obs=repeats)

    problem = model.bind(x, seen, np.zeros(60, int), np.where(seen, 0, np.nan), np.ones(60), np.ones((60, 3)))
    p = special.expit(x @ beta)
    expected = x.T * (p * (1 - p) + seen / 4 + 1) @ x + seen.sum() * np.eye(3)
    bound = ts.crlb(problem, {"β": beta})
    np.testing.assert_allclose(bound.fisher, expected, rtol=1e-4)
    assert list(bound.fisher) == ["β[0]", "β[1]", "β[2]"]


@pytest.mark.slow
def test_a_recursion_is_averaged_over_its_own_draws():
    @ts.simulator
    def series(y):
        phi, sigma = numpyro.sample("phi", dist.Uniform(-1, 1)), numpyro.sample("sigma", dist.HalfNormal(1))

        def step(previous, observed):
            return numpyro.sample("y", dist.Normal(phi * previous, sigma), obs=observed), None

        scan(step, 0.0, y)

    bound = ts.crlb(series.bind(np.zeros(50)), {"phi": 0.8, "sigma": 2})
    assert bound.variance["phi"] == pytest.approx(0.36 / (1 - 0.64 ** np.arange(50)).sum(), rel=0.007)
    assert bound.variance["sigma"] == pytest.approx(4 / 100)


def test_a_simplex_is_taken_in_free_coordinates():
    @ts.simulator
    def counts(y, totals):
        p = numpyro.sample("p", dist.Dirichlet(np.ones(3)))
        numpyro.sample("y", dist.Categorical(p), obs=y)
        numpyro.sample("totals", dist.Multinomial(10, p), obs=totals)

    problem, p = counts.bind(np.zeros(40, int), [3, 3, 4]), np.array([0.2, 0.3, 0.5])
    bound = ts.crlb(problem, {"p": p})
    np.testing.assert_allclose(bound.covariance, (np.diag(p) - np.outer(p, p)) / 50, rtol=0.01)
    np.testing.assert_allclose(bound.fisher, 50 * (np.diag(1 / p[:2]) + 1 / p[2]), rtol=0.01)
    with pytest.raises(ts.ModelError, match="impossible for site 'p'"):
        ts.crlb(problem, {"p": [0.2, 0.3, 0.6]})


def test_gaussian_vectors_a_cholesky_factor_and_a_reparameterised_site():
    @ts.simulator
    @numpyro.handlers.reparam(config={"mean": LocScaleReparam(0)})
    def pairs(y):
        mean = numpyro.sample("mean", dist.Normal(3.0, 10.0))
        sds = numpyro.sample("sds", dist.HalfNormal(1).expand([2]))
        root = numpyro.sample("root", dist.LKJCholesky(2))
        numpyro.sample("y", dist.MultivariateNormal(mean * np.ones(2), scale_tril=sds[:, None] * root), obs=y)
        numpyro.sample("forecast", dist.Normal(mean, sds[0]))

    bound = ts.crlb(pairs.bind(np.zeros((50, 2))), {"mean": 7, "sds": 2, "root": [[1, 0], [0.6, 0.8]]})
    assert bound.variance["mean"] == pytest.approx(4 * 1.6 / 2 / 50)
    np.testing.assert_allclose(bound.variance["sds"], 4 / 100)
    assert bound.variance["root"][1, 0] == pytest.approx(0.64**2 / 50)
    assert list(bound.fisher) == ["mean", "sds[0]", "sds[1]", "root[1, 0]"]
    assert "forecast" not in bound.variance


def test_a_singular_matrix_is_named_unless_the_targets_are_identified():
    def model(y):
        total = numpyro.deterministic("total", numpyro.sample("a", WIDE) + numpyro.sample("b", WIDE))
        numpyro.sample("y", dist.Normal(total, numpyro.sample("sd", dist.HalfNormal(1))), obs=y)

    at = {"a": 1, "b": 2, "sd": 3}
    with pytest.raises(ts.ModelError, match=r"singular.*identify 'a', 'b'\."):
        ts.crlb(ts.simulator(model).bind(np.zeros(9)), at)
    identified = ts.simulator(model, targets=["total"]).bind(np.zeros(9))
    assert ts.crlb(identified, at).variance["total"] == pytest.approx(1)


class HiddenEdge(dist.Exponential):
    """A shifted exponential that does not declare its support."""

    support = dist.constraints.real

    def sample(self, key, sample_shape=()):
        return self.rate + jax.random.exponential(key, sample_shape)

    def log_prob(self, value):
        return jnp.where(value > self.rate, self.rate - value, -jnp.inf)


def centred(theta, y):
    effects = numpyro.sample("effects", dist.Normal(theta).expand([2]))
    numpyro.sample("y", dist.Normal(effects[np.arange(8) % 2]), obs=y)


def per_row(theta, y):
    noise = numpyro.sample("noise", dist.Normal().expand([8]))
    numpyro.sample("y", dist.Normal(noise, theta), obs=y)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda t, y: numpyro.sample("y", dist.Uniform(0, t), obs=y), "'y' has a support that depends"),
        (lambda t, y: numpyro.sample("y", HiddenEdge(t), obs=y), "'y' does not have mean zero"),
        (lambda t, y: numpyro.factor("fit", -((y - t) ** 2).sum()), "'fit' is a numpyro.factor"),
        (lambda t, y: numpyro.sample("y", dist.Normal(t * y.mean()), obs=y), "circular"),
        (
            lambda t, y: numpyro.sample(
                "y", dist.RightCensoredDistribution(dist.Exponential(t), y > 1), obs=y
            ),
            "flags",
        ),
        (centred, "'effects' is a random effect"),
        (per_row, "'noise' is a random effect"),
    ],
)
def test_models_without_a_bound_are_refused(body, message):
    problem = ts.simulator(lambda y: body(numpyro.sample("theta", dist.Uniform(2, 3)), y)).bind(
        np.linspace(0.1, 1.5, 8)
    )
    with pytest.raises(ts.ModelError, match=message):
        ts.crlb(problem, {site.name: 2.5 for site in problem.program.latents})


def test_a_python_loop_gives_the_same_bound_as_a_scan():
    @ts.simulator
    def series(y):
        phi, previous = numpyro.sample("phi", dist.Uniform(-1, 1)), 0.0
        for i, observed in enumerate(y):
            previous = numpyro.sample(f"y{i}", dist.Normal(phi * previous), obs=observed)

    variances = (1 - 0.25 ** np.arange(5)) / 0.75
    bound = ts.crlb(series.bind(np.zeros(5)), {"phi": 0.5})
    assert bound.variance["phi"] == pytest.approx(1 / variances.sum(), rel=0.007)


def test_non_centred_effects_never_give_a_conditional_bound():
    @ts.simulator(targets=["sd"])
    def groups(y):
        effects = numpyro.sample("tau", dist.HalfNormal()) * numpyro.sample("z", dist.Normal().expand([2]))
        numpyro.sample(
            "y", dist.Normal(effects[np.arange(40) % 2], numpyro.sample("sd", dist.HalfNormal())), obs=y
        )

    for at in ({"tau": 1, "sd": 1}, {"tau": 1, "sd": 1, "z": [1, 2]}):
        with pytest.raises(ts.ModelError, match="random effects"):
            ts.crlb(groups.bind(np.zeros(40)), at)


def test_a_mean_curve_from_odeint():
    from jax.experimental.ode import odeint

    times = np.linspace(0, 2, 6)

    @ts.simulator
    def decay(y):
        rate = numpyro.sample("rate", dist.LogNormal())
        numpyro.sample("y", dist.Normal(odeint(lambda z, _, r: -r * z, 1.0, times, rate), 0.1), obs=y)

    bound = ts.crlb(decay.bind(np.ones(6)), {"rate": 0.7})
    assert bound.variance["rate"] == pytest.approx(
        0.01 / ((times * np.exp(-0.7 * times)) ** 2).sum(), rel=1e-4
    )


def dirichlet_fisher(*concentrations):
    return np.diag(special.polygamma(1, concentrations)) - special.polygamma(1, sum(concentrations))


def censored_levy_fisher(scale, limit=5.0):
    def square(x):
        return stats.levy.pdf(x, 0, scale) * (1 / scale - 1 / x) ** 2 / 4

    slope = limit / scale * stats.levy.pdf(limit, 0, scale)  # of the probability of being censored
    return [[integrate.quad(square, 0, limit)[0] + slope**2 / stats.levy.sf(limit, 0, scale)]]


def gamma_fisher(shape, rate):
    return [[special.polygamma(1, shape), -1 / rate], [-1 / rate, shape / rate**2]]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "point", "fisher"),
    [
        slow(dist.Beta, (2, 0.1), dirichlet_fisher),
        (dist.Gamma, (0.01, 1), gamma_fisher),
        (lambda m, s, xi: GEV(m, s, xi), (0, 1, -0.49), lambda m, s, xi: gev_fisher(xi)),
        slow(lambda s: Censored(dist.Levy(0.0, s), high=5), (2,), censored_levy_fisher),
        slow(dist.Beta, (0.005, 0.02), dirichlet_fisher),
        slow(dist.Gamma, (0.001, 30), gamma_fisher),
        slow(dist.InverseGamma, (0.01, 2), gamma_fisher),
        slow(lambda b: dist.Kumaraswamy(2.0, b), (0.05,), lambda b: [[b**-2]]),
        slow(lambda a: dist.Pareto(1.0, a), (0.005,), lambda a: [[a**-2]]),
        slow(lambda m, s, xi: GEV(m, s, xi), (100, 1, -0.499), lambda m, s, xi: gev_fisher(xi)),
        slow(lambda *c: dist.Dirichlet(jnp.stack(c)), (0.01, 0.002, 3), dirichlet_fisher),
    ],
)
def test_information_within_rounding_of_an_end(family, point, fisher):
    names = "abc"[: len(point)]
    bound = ts.crlb(iid(family, *names), dict(zip(names, point, strict=True)))
    exact = np.diagonal(np.linalg.inv(100 * np.array(fisher(*point))))
    for name, variance in zip(names, exact, strict=True):
        assert abs(bound.variance[name] - variance) < 4 * bound.mc_error[name] + 1e-12 * variance
