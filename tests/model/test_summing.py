"""Discrete latent sites are summed out exactly, or refused."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import ts_ppl as ts
from ts_ppl.model.requirements import likelihood_refusal

Y = np.random.default_rng(0).normal(1, 1.5, (30, 2))
normal = stats.norm.logpdf


def bound(body, y, **options):
    return ts.simulator(lambda y: body(sample("m", dist.Normal(0, 2)), y), **options).bind(y)


def density(problem, **values):
    with jax.enable_x64(True):
        return jax.jit(lambda inputs: problem.program.density(inputs, values))(problem.inputs)


def vector_rows(m, y):
    with plate("rows", len(y)):
        z = sample("z", dist.Bernoulli(0.3))
        sample("y", dist.Normal(jnp.stack([jnp.zeros(2), m * jnp.ones(2)])[z], 1).to_event(1), obs=y)


def nested_plates(m, y):
    with plate("rows", y.shape[1]):
        z = sample("z", dist.Bernoulli(0.3))
        with plate("repeats", len(y)):
            sample("y", dist.Normal(m * z, 1), obs=y)


def switch_and_labels(m, y):
    on = sample("on", dist.Bernoulli(0.6))
    with plate("rows", len(y)):
        z, wide = sample("z", dist.Bernoulli(0.3 + 0.4 * on)), sample("wide", dist.Bernoulli(0.1))
        sample("y", dist.Normal(m * z, 1 + wide), obs=y)


def change_point(m, y):
    sample("y", dist.Normal(m * (np.arange(30) >= sample("at", dist.DiscreteUniform(5, 25))), 1), obs=y)


def group_labels(m, y):
    sample("y", dist.Normal(m * sample("z", dist.Bernoulli(0.5).expand([3]))[np.arange(30) % 3], 1), obs=y)


def pairs(y):
    return np.logaddexp(np.log(0.7) + normal(y).sum(1), np.log(0.3) + normal(y, 1.5).sum(1)).sum()


def switched(y):
    def rows(p):
        states = itertools.product([(0, 1 - p), (1.5, p)], [(1, 0.9), (2, 0.1)])
        return np.log(sum(a * b * stats.norm.pdf(y, mean, sd) for (mean, a), (sd, b) in states)).sum()

    return special.logsumexp([rows(0.3), rows(0.7)], b=[0.4, 0.6])


def uniform_over(means):
    return lambda y: special.logsumexp(normal(y, 1.5 * np.array(means)).sum(1)) - np.log(len(means))


EXACT = {
    "vector rows": (vector_rows, Y, pairs),
    "nested plates": (nested_plates, Y.T, lambda y: pairs(y.T)),
    "a switch and two labels": (switch_and_labels, Y[:, 0], switched),
    "change point": (change_point, Y[:, 0], uniform_over([np.arange(30) >= k for k in range(5, 26)])),
    "group labels": (
        group_labels,
        Y[:, 0],
        uniform_over([np.tile(z, 10) for z in itertools.product([0, 1], repeat=3)]),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_sum_is_the_marginal_likelihood(name):
    body, y, exact = EXACT[name]
    problem = bound(body, y)
    assert likelihood_refusal(problem) is None
    found = density(problem, m=1.5)
    assert found.log_likelihood == pytest.approx(exact(y), rel=1e-12)
    assert found.log_prior == pytest.approx(normal(1.5, 0, 2))


def test_pointwise_terms_leave_one_observation_out():
    y, means = Y[:, 0], np.array([np.arange(30) >= k for k in range(5, 26)])
    expected = [
        uniform_over(means)(y) - uniform_over(np.delete(means, i, 1))(np.delete(y, i)) for i in range(30)
    ]
    np.testing.assert_allclose(density(bound(change_point, y), m=1.5).pointwise["y"], expected)


def test_a_prior_that_reads_a_discrete_site_becomes_a_mixture():
    def model(y):
        slab = sample("slab", dist.Bernoulli(0.2))
        sample("y", dist.Normal(sample("m", dist.Normal(0, 0.1 + 3 * slab)), 1), obs=y)
        sample("forecast", dist.Poisson(2.0))  # nothing reads it, so its infinite support does not matter

    problem = ts.simulator(model).bind(Y[:, 0])
    found = density(problem, m=0.2)
    assert likelihood_refusal(problem) is None
    assert found.log_prior == pytest.approx(np.log(stats.norm.pdf(0.2, 0, [0.1, 3.1]) @ [0.8, 0.2]))
    assert found.log_likelihood == pytest.approx(normal(Y[:, 0], 0.2).sum())


def test_the_documentations_mixture_gets_the_grids_posterior_and_maximum():
    def labels(m, y):
        with plate("rows", len(y)):
            z = sample("z", dist.Categorical(np.array([0.2, 0.3, 0.5])), infer={"enumerate": "parallel"})
            sample("y", dist.Normal((m * jnp.arange(3.0))[z], 1), obs=y)

    problem, grid = bound(labels, Y[:, 0]), np.linspace(-3, 4, 7001)
    terms = stats.norm.pdf(Y[:, :1], grid[:, None, None] * np.arange(3)) @ [0.2, 0.3, 0.5]
    weights = special.softmax(np.log(terms).sum(1) + normal(grid, 0, 2))
    result = ts.weighted(problem)
    assert result.mmse["m"] == pytest.approx(weights @ grid, abs=0.06 * result.sd["m"])
    assert ts.mle(problem).point["m"] == pytest.approx(grid[np.log(terms).sum(1).argmax()], abs=1e-3)


def coupled(mix):
    return lambda m, y: sample(
        "y", dist.Normal(m * mix(sample("z", dist.Bernoulli(0.5).expand([30])))), obs=y
    )


def long_memory(m, y):
    def step(level, observed):
        level = 0.5 * level + sample("z", dist.Bernoulli(0.1))
        sample("y", dist.Normal(m * level, 1), obs=observed)
        return level, None

    scan(step, 0.0, y)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (coupled(lambda z: z.at[27].add(z[3])), "'z' is discrete.*row of site 'y' depends on.*other rows"),
        (coupled(lambda z: z * (z.sum() > 20)), "'z' is discrete.*other rows"),
        (long_memory, "'z' is discrete.*other rows.*ts.train"),
        (lambda m, y: sample("y", dist.Normal(m * sample("z", dist.Poisson(2))), obs=y), "'z'.*finite"),
        (
            lambda m, y: sample("y", dist.Normal(m + sample("z", dist.DiscreteUniform(0, 10**6))), obs=y),
            "'z' takes 1,000,001 states",
        ),
        (
            lambda m, y: sample(
                "y", dist.Normal(numpyro.deterministic("d", m * sample("z", dist.Bernoulli(0.5)))), obs=y
            ),
            "'d' needs the discrete site 'z'.*targets=",
        ),
    ],
)
def test_sums_that_would_be_wrong_are_refused(body, message):
    with pytest.raises(ts.ModelError, match=message):
        ts.weighted(bound(body, Y[:, 0]))
