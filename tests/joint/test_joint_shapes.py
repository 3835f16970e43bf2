"""Joint posteriors of every kind of parameter, against closed forms and importance sampling."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from joint_models import X, Y, assert_like_line_posterior, line, noisy_line, ring_draws, rings
from scipy import stats

import ts_ppl as ts

pytestmark = pytest.mark.slow


def distance(draws, law):
    """The Kolmogorov distance from a distribution function, or from other draws."""
    return stats.kstest(draws, law).statistic


@pytest.fixture(scope="module")
def ring_estimator():
    return ts.train(rings.bind(1.5), joint=True, num_simulations=10_000)


@pytest.mark.parametrize("num_simulations", [0, 5000])
def test_a_ring_that_the_bounds_cut(ring_estimator, num_simulations):
    draws = ring_estimator.posterior(rings.bind(1.5), num_simulations=num_simulations).draws["point"]
    assert ((draws >= [-2, -0.7]) & (draws <= 2)).all()
    for polar in (np.hypot, np.arctan2):
        assert distance(polar(*draws.T), polar(*ring_draws(1.5).T)) < 0.07


def test_as_a_proposal_it_gives_the_exact_ring(ring_estimator):
    posterior, exact = (
        ts.posterior(rings.bind(1.5), ring_estimator, num_draws=2**15),
        ring_draws(1.5, 200_000),
    )
    assert (posterior.method, posterior.reliable) == ("weighted", True)
    assert posterior.ess > 16_000
    np.testing.assert_allclose(posterior.mmse["point"], exact.mean(0), atol=0.03)
    np.testing.assert_allclose(posterior.sd["point"], exact.std(0), rtol=0.03)


def test_a_model_indicator_gets_its_probabilities():
    @ts.simulator
    def either(y):
        which = numpyro.sample("which", dist.Categorical(np.array([0.5, 0.3, 0.2])))
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(mean, jnp.array([1.0, 2.0, 0.6])[which]).expand([6]), obs=y)

    data = np.array([[0.2, 1.5, -0.3, 0.9, 0.4, 1.1], [2.0, -1.5, 0.3, 1.9, 0.1, -0.8]])
    estimator = ts.train(either.bind(data[0]), joint=True, num_simulations=30_000)
    evidence = np.column_stack(
        [stats.multivariate_normal(cov=1 + s**2 * np.eye(6)).pdf(data) for s in (1, 2, 0.6)]
    )
    exact = evidence * [0.5, 0.3, 0.2]
    found = estimator.posterior_many(data, num_draws=10_000).probabilities("which")
    np.testing.assert_allclose(found, exact / exact.sum(1, keepdims=True), atol=0.05)
    single = estimator.posterior(data[0])
    assert "P(2) = " in repr(single)
    assert single.probabilities("which").sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="not discrete"):
        single.probabilities("mean")


def test_simplex_ordered_circular_and_nested_parameters():
    @ts.simulator
    def kinds(counts, pair, heading, level):
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        numpyro.sample("counts", dist.Multinomial(20, shares), obs=counts)
        ordered = dist.TransformedDistribution(
            dist.Normal(0, 1).expand([2]), dist.transforms.OrderedTransform()
        )
        numpyro.sample("pair", dist.Normal(numpyro.sample("cuts", ordered), 1).to_event(1), obs=pair)
        numpyro.sample(
            "heading", dist.VonMises(numpyro.sample("angle", dist.VonMises(0, 0.01)), 4), obs=heading
        )
        top = numpyro.sample("top", dist.Gamma(3, 1))
        numpyro.sample("level", dist.Normal(numpyro.sample("below", dist.Uniform(0, top**2)), 1), obs=level)

    problem = kinds.bind(np.array([0, 5, 15]), np.array([1.0, 0.5]), 3.1, 2.0)
    posterior = ts.train(problem, joint=True, num_simulations=30_000).posterior(problem)
    draws = posterior.draws
    np.testing.assert_allclose(draws["shares"].sum(1), 1)
    for shares, count in zip(draws["shares"].T, [0, 5, 15], strict=True):
        assert distance(shares, stats.beta(1 + count, 22 - count).cdf) < 0.1
    assert (np.diff(draws["cuts"]) > 0).all()
    assert ((draws["below"] >= 0) & (draws["below"] <= draws["top"] ** 2)).all()
    assert (np.abs(draws["angle"]) <= np.pi).all()
    assert distance(np.angle(np.exp(1j * (draws["angle"] - 3.1))), stats.vonmises(4).cdf) < 0.15
    assert posterior.sd["angle"] == pytest.approx(0.55, rel=0.2)
    np.testing.assert_allclose(posterior.mmse["cuts"], ts.posterior(problem).mmse["cuts"], atol=0.15)


def test_recorded_pairs_keep_the_order_of_their_values():
    """The data are exchangeable, and so are the parameters; only together do they show the pairing."""
    rng = np.random.default_rng(0)
    theta = rng.uniform(0, 1, (6000, 3))
    pairs = ts.Simulations(
        {"theta": theta, "ratio": theta[:, 0] / (1 + theta[:, 1])}, {"y": rng.normal(theta, 0.2)}
    )
    y = np.array([1.1, 0.1, 0.5])
    draws = ts.train(pairs, joint=True).posterior(y).draws
    assert ((draws["theta"] >= 0) & (draws["theta"] <= 1)).all()
    for column, value in zip(draws["theta"].T, y, strict=True):
        assert distance(column, stats.truncnorm(-value / 0.2, (1 - value) / 0.2, value, 0.2).cdf) < 0.08
    assert np.median(np.abs(draws["ratio"] - draws["theta"][:, 0] / (1 + draws["theta"][:, 1]))) < 0.02


@pytest.mark.parametrize(("prior", "sizes"), [((0.001, 0.001), None), ((2.0, 0.5), (10, 200))])
def test_a_vague_prior_and_any_size(prior, sizes):
    @ts.simulator
    def counts(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(*prior))).expand([len(y)]), obs=y)

    y = np.random.default_rng(0).poisson(4, 40)
    estimator, exact = (
        ts.train(counts.bind(y), joint=True, sizes=sizes, num_simulations=sizes and 20_000),
        stats.gamma(prior[0] + y.sum(), scale=1 / (prior[1] + 40)),
    )
    for num_simulations in (0, 4000) if sizes else (0,):
        assert (
            distance(
                estimator.posterior(counts.bind(y), num_simulations=num_simulations).draws["rate"], exact.cdf
            )
            < 0.07
        )


def test_rounds_keep_to_their_budget_and_resume_from_a_cache(tmp_path):
    calls = []

    def counted(rng, b):
        calls.append(b)
        return noisy_line(rng, b)

    @ts.simulator
    def boxed(y):
        b = numpyro.sample("b", dist.Normal(0, 1).expand([2]).to_event(1))
        numpyro.sample("y", ts.distributions.BlackBox(counted, b, shape=len(X), identity="line"), obs=y)

    problem = boxed.bind(Y)
    estimator = ts.train(problem, joint=True, num_simulations=500, cache=tmp_path)
    calls.clear()
    with ThreadPoolExecutor(2) as pool:
        first = estimator.posterior(problem, num_simulations=4000, cache=tmp_path, executor=pool)
    assert 4000 <= len(calls) <= 4020
    assert_like_line_posterior(first.draws["b"], Y, 0.25)
    calls.clear()
    np.testing.assert_equal(
        estimator.posterior(problem, num_simulations=4000, cache=tmp_path).draws, first.draws
    )
    assert len(calls) <= 20
    refined, exact = estimator.refine(problem), ts.posterior(line.bind(X, Y))
    np.testing.assert_array_less(np.abs(refined.point["b"] - exact.mmse["b"]), 0.15 * exact.sd["b"])


def test_a_derived_site_that_is_no_formula_is_learned_and_can_stand_alone():
    @ts.simulator(targets=["doubled"])
    def only_derived(y):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        numpyro.deterministic("doubled", jax.lax.cond(mean > 0, lambda: 2 * mean, lambda: mean + mean))
        numpyro.sample("y", dist.Normal(mean, 1).expand([25]), obs=y)

    problem = only_derived.bind(y := np.random.default_rng(0).normal(3, 1, 25))
    estimator = ts.train(problem, joint=True, num_simulations=8000)
    for num_simulations in (0, 6000):
        draws = estimator.posterior(problem, num_simulations=num_simulations).draws["doubled"]
        assert distance(draws, stats.norm(2 * y.mean(), 0.4).cdf) < 0.07
