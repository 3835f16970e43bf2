"""Lifetimes with survivors, in each form in which users write them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, special, stats

import ts_ppl as ts
from ts_ppl.distributions.numpyro_censored import accurate

PRIORS = {
    "log-uniform": (dist.LogUniform(1e-2, 1e7), dist.LogUniform(0.05, 50.0)),
    "uniform": (dist.Uniform(0, 1e6), dist.Uniform(0, 50)),
    "half-normal": (dist.HalfNormal(1e5), dist.HalfCauchy(5)),
    "log-normal": (dist.LogNormal(0, 10), dist.LogNormal(0, 3)),
    "flat": (dist.ImproperUniform(dist.constraints.positive, (), ()),) * 2,
}


def flags(lifetime, hours, failed):
    with numpyro.plate("units", len(hours)):
        numpyro.sample("hours", dist.RightCensoredDistribution(lifetime, ~failed), obs=hours)


def intervals(lifetime, hours, failed):
    ends = jnp.stack([hours, jnp.where(failed, hours, jnp.inf)], -1)
    numpyro.sample("hours", dist.IntervalCensoredDistribution(lifetime, False, ~failed), obs=ends)


def limits(lifetime, hours, failed):
    numpyro.sample(
        "hours", ts.distributions.Censored(lifetime, high=jnp.where(failed, jnp.inf, hours)), obs=hours
    )


def factor(lifetime, hours, failed):
    survival = -((hours / lifetime.scale) ** lifetime.concentration)
    numpyro.factor("hours", jnp.where(failed, lifetime.log_prob(hours), survival).sum())


def masks(lifetime, hours, failed):
    with numpyro.plate("units", len(hours)):
        numpyro.sample("hours", lifetime.mask(failed), obs=hours)
        with numpyro.handlers.mask(mask=~failed):
            numpyro.factor("survivors", -((hours / lifetime.scale) ** lifetime.concentration))


def selections(lifetime, hours, failed):
    numpyro.sample("hours", lifetime, obs=hours[failed])
    numpyro.factor("survivors", -((hours[~failed] / lifetime.scale) ** lifetime.concentration).sum())


FORMS = [flags, intervals, limits, factor, masks, selections]


def weibull(form, priors="log-uniform"):
    @ts.simulator
    def model(hours, failed):
        scale, shape = PRIORS[priors]
        form(dist.Weibull(numpyro.sample("scale", scale), numpyro.sample("shape", shape)), hours, failed)

    return model


def exact_fit(hours, failed):
    """The shape and the scale, from the root of the profile likelihood's slope."""
    logs = np.log(hours)
    shape = optimize.brentq(
        lambda k: 1 / k + logs[failed].mean() - special.softmax(k * logs) @ logs, 0.01, 500
    )
    return shape, np.exp((special.logsumexp(shape * logs) - np.log(failed.sum())) / shape)


def fitted(fit):
    assert np.all(fit.status == "ok")
    return np.stack([fit.point["shape"], fit.point["scale"]], -1)


CASES = [*((form, "log-uniform") for form in FORMS[1:]), *((flags, priors) for priors in PRIORS)]


@pytest.mark.slow
@pytest.mark.parametrize(("form", "priors"), CASES)
def test_published_fits(reference_data, form, priors):
    shocks, fans = (pd.read_csv(reference_data / f"{n}.csv") for n in ("shock_absorbers", "generator_fans"))
    problem = weibull(form, priors).bind(shocks["km"], shocks["failed"] == 1)
    both = problem.batch(
        hours=[shocks["km"], fans["hours"]], failed=[shocks["failed"] == 1, fans["status"] == 1]
    )
    assert len(both.groups) == 1
    np.testing.assert_allclose(fitted(ts.mle(both)), [[3.1605, 27719], [1.0584, 26296.8]], rtol=0.002)


@pytest.mark.parametrize("form", [flags, pytest.param(limits, marks=pytest.mark.slow)])
def test_many_survivors_and_failures_that_tie_with_them(form):
    hours = [np.array([1, 2, 3, 4, 5] + [6] * 100), np.repeat([2, 8, 9, 20, 20], [1, 9, 5, 10, 75])]
    failed = [np.arange(105) < 5, np.arange(100) < 25]
    expected = [[1.2155, 71.83], [1.8094, 40.07]]
    problem = weibull(form).bind(hours[0], failed[0])
    np.testing.assert_allclose(fitted(ts.mle(problem)), expected[0], rtol=2e-4)
    np.testing.assert_allclose(fitted(ts.mle(problem.batch(hours=hours, failed=failed))), expected, rtol=2e-4)


@pytest.mark.slow
def test_130_000_values_in_27_bins():
    life = 50 * np.random.default_rng(0).weibull(2, 130_000)
    hours, failed = np.minimum(np.ceil(life / 4) * 4 - 2, 106), life < 104
    assert len(np.unique(hours)) == 27
    problem, expected = weibull(flags).bind(hours, failed), exact_fit(hours, failed)
    fit, result = ts.mle(problem), ts.posterior(problem, num_draws=256)
    np.testing.assert_allclose(fitted(fit), expected, rtol=1e-5)
    for name in fit.point:
        assert result.mmse[name] == pytest.approx(fit.point[name], abs=0.1 * fit.sd[name])
        assert result.sd[name] == pytest.approx(fit.sd[name], rel=0.1)


@pytest.mark.slow
def test_a_survivor_far_in_the_tail_keeps_its_weight():
    hours = np.append(100 * np.random.default_rng(0).weibull(12, 500), 200)
    failed = hours < 200
    np.testing.assert_allclose(
        fitted(ts.mle(weibull(flags).bind(hours, failed))), exact_fit(hours, failed), 1e-4
    )


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        pytest.param(lambda s: dist.LogNormal(0, s), stats.lognorm(0.1), marks=pytest.mark.slow),
        pytest.param(lambda s: dist.Exponential(1 / s), stats.expon(scale=0.1), marks=pytest.mark.slow),
        pytest.param(lambda s: dist.Gamma(3.0, 1 / s), stats.gamma(3, scale=0.1), marks=pytest.mark.slow),
        (lambda s: dist.Weibull(s, 1.5), stats.weibull_min(1.5, scale=0.1)),
    ],
)
def test_tails_match_scipy_and_have_gradients(family, reference):
    x, yes, no = np.array([0.05, 1.0, 5.0]), np.ones(3, bool), np.zeros(3, bool)

    def terms(scale):
        base = family(scale)
        one_sided = [
            kind(base, yes) for kind in (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
        ]
        between = accurate(dist.IntervalCensoredDistribution(base, no, no)).log_prob(
            np.stack([x, 1.1 * x], -1)
        )
        return jnp.stack([*(accurate(lifetime).log_prob(x) for lifetime in one_sided), between])

    with jax.enable_x64(True):
        values, slope = jax.jit(lambda s: (terms(s), jax.grad(lambda s: terms(s).sum())(s)))(0.1)
    between = np.where(
        x < 1, reference.cdf(1.1 * x) - reference.cdf(x), reference.sf(x) - reference.sf(1.1 * x)
    )
    np.testing.assert_allclose(
        values, [reference.logcdf(x), reference.logsf(x), np.log(between)], 1e-6, 1e-12
    )
    assert np.isfinite(slope)


@pytest.mark.slow
def test_inspection_intervals_may_start_at_zero_or_never_end():
    @ts.simulator
    def inspected(ends, left, right):
        lifetime = dist.Weibull(*(numpyro.sample(n, dist.LogNormal(0, 5)) for n in ("scale", "shape")))
        numpyro.sample("ends", dist.IntervalCensoredDistribution(lifetime, left, right), obs=ends)

    low = np.minimum(np.floor(3 * np.random.default_rng(0).weibull(1.5, 80)), 4)
    ends = np.stack([low, np.where(low == 4, np.inf, low + 1)], -1)
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData(interval=ends), floc=0)
    for left, right in ((low == 0, low == 4), (low < 0, low < 0)):
        np.testing.assert_allclose(
            fitted(ts.mle(inspected.bind(ends, left, right))), [shape, scale], rtol=1e-3
        )
    assert ts.nuts(inspected.bind(ends, low == 0, low == 4), num_chains=2).reliable


@pytest.mark.slow
def test_hundreds_of_groups_match_their_own_fits():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(200), rng.integers(20, 60, 200))
    life, age = (1 + site) * rng.weibull(1 + site % 4), (1 + site) * rng.uniform(0.5, 2, len(site))
    table = pd.DataFrame({"site": site, "hours": np.minimum(life, age), "failed": life < age})
    table.loc[site == 7, "failed"] = False
    groups = table.groupby("site")
    batch = (
        weibull(flags)
        .bind(table["hours"], table["failed"])
        .batch(hours=groups["hours"], failed=groups["failed"])
    )
    with pytest.warns(ts.ReliabilityWarning, match="1 of 200 results are atypical. The first is 7"):
        fit = ts.mle(batch).to_pandas().drop(7)
    expected = [
        exact_fit(rows["hours"].to_numpy(), rows["failed"].to_numpy()) for i, rows in groups if i != 7
    ]
    np.testing.assert_allclose(fit[["shape", "scale"]], expected, rtol=1e-4)


@pytest.mark.slow
def test_a_rare_second_mode_is_found_in_a_large_batch():
    @ts.simulator
    def bent(y, bend):
        m = numpyro.sample("m", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(bend * m**2 + (1 - bend) * m, 0.5), obs=y)

    y, bend = np.full((300, 10), 2.0), np.isin(np.arange(300), [17, 250]) * 1.0
    result = ts.posterior(bent.bind(y[0], 0.0).batch(y=y, bend=bend), num_draws=512)
    np.testing.assert_array_equal(result.diagnostics["modes"], 1 + bend)
    np.testing.assert_allclose(result.mmse["m"], 80 / 40.25 * (1 - bend), atol=0.05)


@pytest.mark.slow
def test_a_unit_may_be_withdrawn_before_the_threshold():
    @ts.simulator
    def guaranteed(hours, failed):
        flags(dist.Pareto(numpyro.sample("start", dist.Uniform(0.1, 10)), 2.0), hours, failed)

    # The likelihood is proportional to start ** 6 below the first failure.
    result = ts.weighted(guaranteed.bind([1.0, 5, 6, 9], np.array([False, True, True, False])))
    start = np.linspace(0.1, 5, 5000)
    assert result.mmse["start"] == pytest.approx(
        np.average(start, weights=start**6 * np.minimum(start, 1) ** 2), 0.01
    )
