"""A design is recognised without its digest, as it must be under another release of JAX."""

import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import ts_ppl as ts
from ts_ppl.two_stage.design import Design

X = np.linspace(990.0, 1010.0, 500)


def saved(problem, any_size=False):
    design = Design.of(problem, problem.targets)
    return (design.at_any_size() if any_size else design).detached()


def build(x=X, centre=1000.0, family=dist.Normal, limit=None, level=2.0, name="noise", link=jnp.tanh, y=0.0):
    @ts.simulator
    def model(x, y):
        middle = numpyro.sample("middle", dist.Normal(centre, 5.0))
        noise = numpyro.sample(name, dist.HalfNormal(1.0))
        numpyro.deterministic("band", level * noise)
        numpyro.sample("y", ts.distributions.Censored(family(link(x - middle), noise), limit, 9.0), obs=y)

    return model.bind(x, np.full(len(x), y))


@pytest.fixture(scope="module")
def design():
    return saved(build())


@pytest.mark.parametrize(
    "same", [{"y": 1.0}, {"x": X * (1 + 2e-16)}, {"link": lambda t: 2 / (1 + jnp.exp(-2 * t)) - 1}], ids=list
)
def test_other_data_rounding_and_wording_do_not_count(design, same):
    assert design.difference(build(**same)) is None


@pytest.mark.parametrize(
    ("change", "clause"),
    [
        ({"centre": 1000.001}, "loc of site 'middle'"),
        ({"x": X + 0.01 * (np.arange(500) == 250)}, "loc of site 'y'"),
        ({"x": X[::-1]}, "loc of site 'y'"),
        ({"x": X[:400]}, "shape of site 'y' is (400,), not (500,)"),
        ({"family": dist.Laplace}, "Laplace, not Normal"),
        ({"limit": -9.0}, "site 'y' is numbers, not None"),
        ({"level": 3.0}, "site 'band'"),
        ({"name": "sd"}, "site 'noise' is missing"),
    ],
)
def test_any_other_change_is_named(design, change, clause):
    assert clause in design.difference(build(**change))


@ts.simulator(targets=["gap"])
def mixture(y, weights=(0.2, 0.3, 0.5), last=2.0, trend=0.0):
    gap = numpyro.sample("gap", dist.Uniform(0.0, 5.0))
    with numpyro.plate("rows", len(y)):
        label = numpyro.sample("label", dist.Categorical(np.array(weights)))
        effect = numpyro.sample("effect", dist.Normal(gap * jnp.array([0.0, 1.0, last])[label], 1.0))
        numpyro.sample("y", dist.Normal(effect + trend * np.arange(len(y)), 1.0), obs=y)


def test_the_size_does_not_count_even_with_latent_rows():
    design = saved(mixture.bind(np.zeros(40)), any_size=True)
    for size in (3, 41):
        assert design.difference(mixture.bind(np.zeros(size))) is None
    for change in ({"weights": (0.3, 0.2, 0.5)}, {"last": 2.1}, {"trend": 0.01}):
        assert design.difference(mixture.bind(np.zeros(41), **change))


def test_chaos_does_not_magnify_rounding_into_a_refusal():
    @ts.simulator
    def logistic_map(y, start):
        rate = numpyro.sample("rate", dist.Uniform(3.0, 4.0))

        def step(state, observed):
            numpyro.sample("y", dist.Normal(state, 0.1), obs=observed)
            return rate * state * (1 - state), None

        scan(step, start, y)

    design = saved(logistic_map.bind(np.zeros(200), 0.3))
    assert design.difference(logistic_map.bind(np.zeros(200), np.nextafter(0.3, 1))) is None
    assert design.difference(logistic_map.bind(np.zeros(200), 0.31))


def test_the_design_is_that_of_training_even_if_a_variable_has_changed_since():
    @ts.simulator
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, spread))), obs=y)

    spread = 1.0
    design = Design.of(model.bind(np.zeros(5)), ["mean"])
    spread = 2.0
    design = design.detached()
    assert design.difference(model.bind(np.zeros(5)))
    spread = 1.0
    assert design.difference(model.bind(np.zeros(5))) is None


def test_a_threshold_that_moves_a_hundredth_of_the_prior_is_noticed():
    @ts.simulator
    def model(y, limit):
        level = numpyro.sample("level", dist.Uniform(0, 100))
        numpyro.sample("y", dist.Normal(level + 5 * (level > limit)), obs=y)

    for limit in (95.0, 3.0, 41.5, 77.0):
        design = saved(model.bind(np.zeros(3), limit))
        assert design.difference(model.bind(np.ones(3), limit)) is None
        for moved in (limit - 20, limit - 1, limit + 1):
            assert "loc of site 'y'" in design.difference(model.bind(np.zeros(3), moved))


def test_what_a_users_own_distribution_draws_counts():
    class Noisy(dist.Normal):
        def sample(self, key, sample_shape=()):
            return super().sample(key, sample_shape) * settings["stretch"]

    model = ts.simulator(lambda y: numpyro.sample("y", Noisy(numpyro.sample("m", dist.Normal())), obs=y))
    settings = {"stretch": 1.0}
    design = saved(model.bind(np.zeros(5)))
    assert design.difference(model.bind(np.ones(5))) is None
    settings["stretch"] = 1.01
    assert "of site 'y' has other values" in design.difference(model.bind(np.zeros(5)))


def test_a_black_box_is_known_by_a_few_calls_or_by_its_identity():
    calls = []

    def bound(spread, size, identity=None):
        @ts.simulator
        def model(y):
            def noisy(rng, mean):
                calls.append(mean)
                return rng.normal(mean, spread, len(y))

            mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
            box = ts.distributions.BlackBox(noisy, mean, shape=len(y), iid=True, identity=identity)
            numpyro.sample("y", box, obs=y)

        return model.bind(np.zeros(size))

    design, same = saved(bound(1.0, 20), any_size=True), bound(1.0, 30)
    calls.clear()
    assert design.difference(same) is design.difference(same) is None
    assert len(calls) == 4
    identity = re.search(r"identity='(\w+)'", design.difference(bound(2.0, 20)))[1]
    calls.clear()
    assert design.difference(bound(2.0, 25, identity)) is None
    named = saved(bound(1.0, 20, "first"))
    assert named.difference(bound(1.0, 20, "first")) is None
    assert "identity='first'" in named.difference(bound(1.0, 20, "second"))
    assert not calls


@pytest.mark.parametrize("boxed", [False, True])
def test_a_threshold_on_a_long_latent_site_or_on_a_boxs_draw_is_noticed(boxed):
    @ts.simulator(targets=["level"])
    def model(y, limit):
        level = numpyro.sample("level", dist.Uniform(0, 100))
        box = ts.distributions.BlackBox(lambda rng, level: rng.normal(level), level)
        z = numpyro.sample("z", box if boxed else dist.Normal(level).expand([len(y)]))
        numpyro.sample("y", dist.Normal(jnp.maximum(z, limit)), obs=y)

    design = saved(model.bind(np.zeros(1000), 2.0))
    assert design.difference(model.bind(np.ones(1000), 2.0)) is None
    assert "loc of site 'y'" in design.difference(model.bind(np.zeros(1000), 3.0))


def test_an_identity_does_not_hide_a_whole_number_among_the_parameters(tmp_path):
    @ts.simulator
    def model(y, factor):
        mean = numpyro.sample("mean", dist.Normal())
        box = ts.distributions.BlackBox(lambda rng, m, k: rng.normal(k * m), mean, factor, identity="first")
        numpyro.sample("y", box, obs=y)

    ts.simulate(problem := model.bind(0.0, 1), 5, cache=tmp_path)
    assert "setting" in saved(problem).difference(model.bind(0.0, 10))
    with pytest.raises(ts.DataError, match="setting"):
        ts.simulate(model.bind(0.0, 10), 5, cache=tmp_path)
