"""Hidden Markov states are summed out exactly, however the chain is written."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import ts_ppl as ts
from ts_ppl._jax.jaxprs import equations, largest_array
from ts_ppl.model.markov import Chain

Y = np.random.default_rng(0).normal(1, 1.5, (15, 2))
MOVES = np.array([[0.7, 0.2, 0.1], [0.3, 0.7, 0.0], [0.1, 0.3, 0.6]])
START, LEVELS, M = np.array([0.2, 0.5, 0.3]), np.array([-1.0, 0.0, 1.0]), 1.5
normal = stats.norm.pdf


def bound(body, y):
    return ts.simulator(lambda y: body(sample("m", dist.Normal(0, 2)), y)).bind(y)


def density(problem):
    with jax.enable_x64(True):
        return jax.jit(lambda inputs: problem.program.density(inputs, {"m": M}))(problem.inputs)


def forward(emissions, start=MOVES[0], moves=MOVES):
    """The log-likelihood, from the density ``(steps, states)`` of each observation."""
    belief = start * emissions[0]
    for each in emissions[1:]:
        belief = belief @ moves * each
    return np.log(belief.sum())


def emitted(y, m=M):
    return normal(y[:, None], m * LEVELS)


def step_of(m, name=""):
    def step(state, observed):
        state = sample(f"z{name}", dist.Categorical(jnp.asarray(MOVES)[state]))
        sample(f"y{name}", dist.Normal(m * jnp.asarray(LEVELS)[state]), obs=observed)
        return state, None

    return step


def scanned(m, y):
    scan(step_of(m), 0, y)


def looped(m, y):
    state = sample("first", dist.Categorical(START))
    for t in range(len(y)):
        state, _ = step_of(m, t)(state, y[t])


def several_series(m, y):
    def step(state, observed):
        with plate("series", 2):
            return step_of(m)(state, observed)

    with plate("series", 2):
        first = sample("first", dist.Categorical(START))
    scan(step, first, y)


def with_gaps(m, y):
    def step(state, row):
        state = sample("z", dist.Categorical(jnp.asarray(MOVES)[state]))
        with handlers.mask(mask=row[1]):
            sample("y", dist.Normal(m * (state - 1)), obs=row[0])
        return state, None

    scan(step, 0, (y, jnp.arange(len(y)) % 4 > 0))


def states_of(length, reverse=False):
    move = lambda state, _: (sample("z", dist.Categorical(jnp.asarray(MOVES)[state])),) * 2  # noqa: E731
    return scan(move, 0, None, length=length, reverse=reverse)[1]


def switching_autoregression(m, y):
    sample("y", dist.Normal(0.3 * y[:-1] + m * (states_of(len(y) - 1) - 1)), obs=y[1:])


def backwards(m, y):
    sample("y", dist.Normal(m * (states_of(len(y), reverse=True) - 1)), obs=y)


def outliers_and_a_switch(m, y):
    on, wide = sample("on", dist.Bernoulli(0.4)), sample("wide", dist.Bernoulli(0.1).expand([len(y)]))
    sample("y", dist.Normal(on * m * (states_of(len(y)) - 1), 1 + 2 * wide), obs=y)


def of_outliers(y):
    each = [forward(0.9 * emitted(y, m) + 0.1 * normal(y[:, None], m * LEVELS, 3)) for m in (0, M)]
    return special.logsumexp(each, b=[0.6, 0.4])


def second_order(m, y):
    def step(past, observed):
        state = sample("z", dist.Bernoulli(0.1 + 0.5 * past[0] + 0.3 * past[1]))
        sample("y", dist.Normal(m * state), obs=observed)
        return (state, past[0]), None

    scan(step, (0, 0), y)


def of_second_order(y):
    z = np.pad(np.array(list(itertools.product([0, 1], repeat=len(y)))), ((0, 0), (2, 0)))
    chances = stats.bernoulli.pmf(z[:, 2:], 0.1 + 0.5 * z[:, 1:-1] + 0.3 * z[:, :-2])
    return np.log((chances * normal(y, M * z[:, 2:])).prod(1).sum())


slow = pytest.mark.slow
CHAINS = [
    (scanned, Y[:, 0], lambda y: forward(emitted(y))),
    pytest.param(
        several_series, Y, lambda y: sum(forward(emitted(x), START @ MOVES) for x in y.T), marks=slow
    ),
    pytest.param(looped, Y[:8, 0], lambda y: forward(emitted(y), START @ MOVES), marks=slow),
    pytest.param(
        with_gaps, Y[:, 0], lambda y: forward(emitted(y) ** (np.arange(15)[:, None] % 4 > 0)), marks=slow
    ),
    pytest.param(
        switching_autoregression, Y[:, 0], lambda y: forward(emitted(y[1:] - 0.3 * y[:-1])), marks=slow
    ),
    pytest.param(backwards, Y[:, 0], lambda y: forward(emitted(y[::-1])), marks=slow),
    pytest.param(outliers_and_a_switch, Y[:, 0], of_outliers, marks=slow),
    pytest.param(second_order, Y[:13, 0], of_second_order, marks=slow),
]


@pytest.mark.parametrize(("body", "y", "exact"), CHAINS)
def test_the_sum_is_the_marginal_likelihood(body, y, exact):
    problem = bound(body, y)
    assert isinstance(problem.program.enumeration, Chain)
    assert density(problem).log_likelihood == pytest.approx(exact(y), rel=1e-12)


def test_terms_leave_one_observation_out_and_states_are_drawn_given_the_data():
    problem, emissions = bound(scanned, Y[:, 0]), emitted(Y[:, 0])
    total, program = forward(emissions), problem.program

    def with_row(t, row):
        return forward(np.where(np.arange(15)[:, None] == t, row, emissions))

    np.testing.assert_allclose(density(problem).pointwise["y"], [total - with_row(t, 1) for t in range(15)])
    with jax.enable_x64(True):
        draw = lambda key: program.enumeration.at(*program.state_table(problem.inputs, {"m": M}).draw(key))  # noqa: E731
        z = np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 4000))["z"])
    smoothed = np.exp([[with_row(t, emissions[t] * one) - total for one in np.eye(3)] for t in range(15)])
    np.testing.assert_allclose(np.eye(3)[z].mean(0), smoothed, atol=0.03)
    assert not ((z[:, :-1] == 1) & (z[:, 1:] == 2)).any()


@slow
def test_the_work_is_linear_in_the_steps():
    def traced(steps):
        problem = bound(scanned, np.zeros(steps))
        with jax.enable_x64(True):
            return jax.make_jaxpr(lambda m: problem.program.density(problem.inputs, m))(np.ones(1))

    short, long = traced(100), traced(1000)
    assert len(list(equations(long))) == len(list(equations(short)))
    assert largest_array(long) <= 10 * largest_array(short)


@slow
def test_the_posterior_and_the_maximum_are_the_grids():
    y = ts.simulate(bound(scanned, np.zeros(120)), 1, given={"m": 2.0}).data["y"][0]
    problem, grid = bound(scanned, y), np.linspace(-3, 3, 1201)
    heights = np.array([forward(emitted(y, m)) for m in grid])
    result = ts.posterior(problem)
    assert result.mmse["m"] == pytest.approx(
        special.softmax(heights - grid**2 / 8) @ grid, abs=0.1 * result.sd["m"]
    )
    assert ts.mle(problem).point["m"] == pytest.approx(grid[heights.argmax()], abs=0.005)


@slow
def test_increments_are_the_densities_of_steps_given_the_earlier_ones():
    problem = bound(outliers_and_a_switch, Y[:, 0])
    with jax.enable_x64(True):
        increments = jax.jit(lambda: problem.program.state_table(problem.inputs, {"m": M}).increments())()
    np.testing.assert_allclose(
        np.cumsum(np.asarray(increments))[-15:], [of_outliers(Y[:t, 0]) for t in range(1, 16)]
    )


@slow
def test_the_bound_of_a_mixture_is_that_of_its_marginal_density():
    @ts.simulator
    def mixture(y):
        shift, share = sample("shift", dist.Normal(0, 5)), sample("share", dist.Uniform())
        with plate("rows", len(y)):
            sample("y", dist.Normal(shift * sample("label", dist.Bernoulli(share))), obs=y)

    y = np.linspace(-8, 11, 4001)
    slopes = np.stack([0.3 * (y - 2) * normal(y, 2), normal(y, 2) - normal(y)])
    fisher = 50 * (slopes / (0.7 * normal(y) + 0.3 * normal(y, 2))) @ slopes.T * (y[1] - y[0])
    result = ts.crlb(mixture.bind(np.zeros(50)), {"shift": 2.0, "share": 0.3}, tolerance=0.005)
    np.testing.assert_allclose(result.covariance, np.linalg.inv(fisher), rtol=0.02)


@slow
def test_the_bound_of_a_chain_is_that_of_the_sum_over_all_outcomes():
    def model(y):
        stay = sample("stay", dist.Uniform())

        def step(state, observed):
            state = sample("z", dist.Bernoulli(jnp.where(state, stay, 1 - stay)))
            sample("y", dist.Bernoulli(jnp.where(state, 0.9, 0.1)), obs=observed)
            return state, None

        scan(step, 0, y)

    def chances(stay):
        moves, outcomes = (
            np.array([[stay, 1 - stay], [1 - stay, stay]]),
            np.array(list(np.ndindex((2,) * 13))),
        )
        belief = np.array([1.0, 0.0])
        for y in outcomes.T:
            belief = belief @ moves * np.where(y[:, None] == [0, 1], 0.9, 0.1)
        return belief.sum(1)

    fisher = (((chances(0.8 + 1e-5) - chances(0.8 - 1e-5)) / 2e-5) ** 2 / chances(0.8)).sum()
    result = ts.crlb(ts.simulator(model).bind(np.zeros(13, int)), {"stay": 0.8}, tolerance=0.005)
    assert result.variance["stay"] == pytest.approx(1 / fisher, rel=0.02)
