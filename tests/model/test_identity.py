"""A problem is the model as it was at ``bind``, and only equal models share compiled code."""

import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.util import log_density

import ts_ppl as ts

NOISE = np.random.default_rng(0).normal(size=20)
Y = NOISE - NOISE.mean()
state = types.SimpleNamespace(sd=1.0)


@pytest.fixture(autouse=True)
def _reset_state():
    state.sd = 1.0


def mean():
    return numpyro.sample("mu", dist.Normal(0, 100))


class Study:
    y = Y

    @ts.simulator
    def model(self):
        numpyro.sample("y", dist.Normal(mean(), 1), obs=self.y)


def test_each_bind_keeps_the_data_that_its_object_had_and_all_share_one_program():
    study, problems = Study(), []
    for centre in (0, 10, 20):
        study.y = Y + centre
        problems.append(study.model.bind())
        study.y += 1000
    assert len({problem.program for problem in problems}) == 1
    for fit, field in ((ts.mle, "point"), (ts.posterior, "mmse")):
        means = [getattr(fit(problem), field)["mu"] for problem in problems]
        np.testing.assert_allclose(means, [0, 10, 20], atol=0.03)
    estimator = ts.train(problems[0], num_simulations=2000, regressor=ts.regressors.Linear())
    np.testing.assert_allclose([estimator.estimate(p).point["mu"] for p in problems], [0, 10, 20], atol=0.1)


@ts.simulator
def reads_global(y):
    numpyro.sample("y", dist.Normal(mean(), state.sd), obs=y)


def test_a_global_that_changes_reaches_neither_an_old_problem_nor_the_code_it_shares():
    old = reads_global.bind(Y)
    state.sd = 5.0
    sds = [ts.nuts(old).sd["mu"]]
    assert ts.simulate(old, 200).data["y"].std(1).mean() == pytest.approx(1, abs=0.1)
    state.sd = 1.0
    sds.append(ts.nuts(reads_global.bind(Y)).sd["mu"])
    np.testing.assert_allclose(sds, 20**-0.5, rtol=0.1)


class WithAttribute(dist.Distribution):
    arg_constraints = {"loc": dist.constraints.real}  # noqa: RUF012
    support = dist.constraints.real

    def __init__(self, loc):
        self.loc, self.kept = loc, state.sd
        super().__init__(jnp.shape(loc))

    @property
    def sd(self):
        return self.kept

    def sample(self, key, sample_shape=()):
        return self.loc + self.sd * jax.random.normal(key, self.shape(sample_shape))

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value, self.loc, self.sd)


class WithGlobal(WithAttribute):
    sd = property(lambda self: state.sd)


class Stretch(dist.transforms.Transform):
    sign = 1

    def __call__(self, x):
        return x * state.sd

    def _inverse(self, y):
        return y / state.sd

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.full(jnp.shape(x), np.log(state.sd))


def transformed(loc):
    return dist.TransformedDistribution(dist.Normal(), [Stretch(), dist.transforms.AffineTransform(loc, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("family", [WithAttribute, WithGlobal, transformed])
def test_the_users_own_distributions_are_frozen_with_all_that_they_read(family):
    model, problems = ts.simulator(lambda y: numpyro.sample("y", family(mean()), obs=y)), {}
    for state.sd in (1.0, 5.0):
        problems[state.sd] = model.bind(Y)
    assert model.bind(Y + 1).program == problems[5.0].program
    state.sd = 99.0
    for sd, problem in problems.items():
        assert ts.weighted(problem).sd["mu"] == pytest.approx(sd / 20**0.5, rel=0.05)
        assert ts.crlb(problem, {"mu": 0.0}).sd["mu"] == pytest.approx(sd / 20**0.5, rel=0.01)
        assert ts.simulate(problem, 200).data["y"].std(1, ddof=1).mean() == pytest.approx(sd, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [(), (3,)])
def test_a_users_distribution_inside_a_scan(columns):
    def series(family, y):
        phi = numpyro.sample("phi", dist.Uniform(-1, 1))
        step = lambda last, seen: (numpyro.sample("y", family(phi * last), obs=seen).mean(), None)  # noqa: E731
        scan(step, 0.0, y)

    y = np.random.default_rng(0).normal(size=(30, *columns))
    ours, theirs = (ts.simulator(series).bind(family, y) for family in (WithAttribute, dist.Normal))
    np.testing.assert_allclose(ts.simulate(ours, 5).data["y"], ts.simulate(theirs, 5).data["y"])
    assert ts.mle(ours).point["phi"] == pytest.approx(ts.mle(theirs).point["phi"], abs=1e-6)
    bounds = [ts.crlb(problem, {"phi": 0.5}, tolerance=0.01).sd["phi"] for problem in (ours, theirs)]
    assert bounds[0] == pytest.approx(bounds[1], rel=0.03)


@pytest.mark.parametrize("kind", [int, float])
def test_a_callback_shares_no_compiled_code(kind):
    @ts.simulator
    def powered(y, power):
        mu = numpyro.sample("mu", dist.Uniform(0, 20))
        level = jax.pure_callback(lambda m: np.power(m, power), jax.typeof(mu), mu, vmap_method="expand_dims")
        numpyro.sample("y", dist.Normal(level, 1), obs=y)

    for power, root in ((1, 9), (2, 3)):
        problem = powered.bind(Y + 9, kind(power))
        assert ts.weighted(problem).mmse["mu"] == pytest.approx(root, abs=0.02)
        assert ts.simulate(problem, 50, given={"mu": 3.0}).data["y"].mean() == pytest.approx(
            3**power, abs=0.2
        )


def test_an_estimator_tells_callbacks_apart_by_their_values():
    def bound(power):
        def model(y):
            mu = numpyro.sample("mu", dist.Uniform(0, 5))
            level = jax.pure_callback(lambda m: m**power, jax.typeof(mu), mu, vmap_method="expand_dims")
            numpyro.sample("y", dist.Normal(level, 1), obs=y)

        return ts.simulator(model).bind(Y + 3)

    estimator = ts.train(bound(1), num_simulations=1000, regressor=ts.regressors.Linear())
    assert estimator.estimate(bound(1)).point["mu"] == pytest.approx(3, abs=0.1)
    with pytest.raises(ts.DataError, match="loc of site 'y'"):
        estimator.estimate(bound(2))


def test_a_call_that_has_to_read_a_changed_model_says_to_bind_again():
    problem = reads_global.bind(Y)
    state.sd = 5.0
    np.testing.assert_allclose(ts.mle(problem.batch(y=[Y, Y + 1])).sd["mu"], 20**-0.5, rtol=1e-3)
    calls = [
        lambda: ts.mle(problem.batch(y=[Y[:9], Y[:12], Y[:15]])),
        lambda: ts.mle(problem.batch(y=[Y[:9]])),
        lambda: problem.batch(y=[Y]).member(0),
        lambda: ts.train(problem, sizes=(10, 30)),
    ]
    for call in calls:
        with pytest.raises(ts.ModelError, match=r"changed since it was bound.*Bind it again"):
            call()


def test_a_problem_travels_only_while_its_model_does_the_same():
    content = cloudpickle.dumps(Study().model.bind())
    np.testing.assert_array_equal(pickle.loads(content).observed["y"], Y)
    study = Study()
    problem, study.y = study.model.bind(), Y + 1
    with pytest.raises(ts.ModelError, match="Bind it again"):
        pickle.loads(cloudpickle.dumps(problem))


def test_numpys_noise_is_refused_by_every_method():
    rng = np.random.default_rng(0)
    model = ts.simulator(lambda y: numpyro.sample("y", dist.Normal(mean() + rng.normal(size=20)), obs=y))
    for method in (ts.train, ts.mle):
        with pytest.raises(ts.ModelError, match=r"numpy\.random"):
            method(model.bind(Y))


@pytest.mark.slow
def test_threads_bind_and_fit_at_new_sizes():
    data = [np.random.default_rng(size).normal(size, 1, size) for size in range(21, 33)]
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda y: ts.mle(reads_global.bind(y)), data))
    np.testing.assert_allclose([fit.point["mu"] for fit in fits], [y.mean() for y in data], atol=1e-4)


def test_a_bind_is_hidden_from_the_callers_handlers_and_generator():
    with numpyro.handlers.trace() as trace, numpyro.handlers.scale(scale=2.0), jax.default_prng_impl("rbg"):
        problem = reads_global.bind(Y)
    assert not trace
    assert problem.program == reads_global.bind(Y).program


def test_a_site_in_a_conditional_is_drawn_from_its_branch():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        sides = [lambda _, sign=sign: numpyro.sample("z", dist.Normal(sign * 9.0, 1.0)) for sign in (1, -1)]
        numpyro.sample("y", dist.Normal(cond(mu > 0, *sides, None)), obs=y)

    draws = ts.simulate(ts.simulator(model).bind(Y), 100).params
    np.testing.assert_array_equal(np.sign(draws["z"]), np.sign(draws["mu"]))


recipes = st.tuples(
    st.sampled_from([dist.Normal, dist.Laplace, lambda loc, scale: WithAttribute(loc * scale)]),
    st.sampled_from([jnp.sin, jnp.tanh]),
    st.sampled_from([1.0, 2.0]),
    st.sampled_from([slice(None), slice(None, None, -1)]),
)


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(recipes, recipes, st.integers(0, 4), st.integers(0, 1000))
def test_equal_programs_give_equal_densities(first, other, changed, seed):
    def model_of(family, link, scale, order, x):
        def model(y):
            numpyro.sample("y", family(link(mean() * jnp.asarray(x)[order]), scale), obs=y)

        return model

    second = tuple(other[i] if i == changed else part for i, part in enumerate(first))
    x, y = np.random.default_rng(seed).normal(size=(2, 2, 5))
    models = [model_of(*recipe, x[i]) for i, recipe in enumerate((first, second))]
    one, two = (ts.simulator(model).bind(y[i]) for i, model in enumerate(models))
    assert (one.program == two.program) == (first == second)
    with jax.enable_x64(True):
        density = (one if first == second else two).program.density(two.inputs, {"mu": 0.3})
        expected = log_density(models[1], (y[1],), {}, {"mu": 0.3})[0]
        assert density.log_prior + density.log_likelihood == pytest.approx(float(expected), rel=1e-12)


def test_a_derivative_rule_that_encloses_an_argument_is_each_binds_own():
    @ts.simulator
    def line(x, y):
        scaled = jax.custom_jvp(lambda slope: slope * x)
        scaled.defjvp(lambda primals, tangents: (primals[0] * x, tangents[0] * x))
        numpyro.sample("y", dist.Normal(scaled(mean()), 1), obs=y)

    for x in (Y, 3 * Y):
        assert ts.crlb(line.bind(x, Y), {"mu": 0.0}).sd["mu"] == pytest.approx((x @ x) ** -0.5)


def stretch_step(level, _):
    return level * state.sd, None


def test_a_loop_body_or_a_jitted_helper_is_read_at_bind_and_only_then():
    weights = np.ones(20)
    helper = jax.jit(lambda level: level * weights)

    @ts.simulator
    def model(y):
        numpyro.sample("y", dist.Normal(helper(jax.lax.scan(stretch_step, mean(), None, 1)[0])), obs=y)

    first, state.sd = model.bind(Y + 10), 5.0
    second = model.bind(Y + 10)
    weights *= 2
    fits = [ts.mle(problem).point["mu"] for problem in (first, second, model.bind(Y + 10))]
    np.testing.assert_allclose(fits, [10, 2, 1], atol=1e-4)
