import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scale_models import LINEAR, SIZE, calls, problem_of
from scipy import stats

import ts_ppl as ts
from ts_ppl.distributions import BlackBox

pytestmark = pytest.mark.filterwarnings("ignore:.*atypical:ts_ppl.ReliabilityWarning")


def test_each_draw_is_one_fresh_call_in_double_precision():
    calls.clear()
    problem = problem_of()
    assert "BlackBox" in repr(problem)
    assert not calls
    draws = ts.simulate(problem, 101)
    np.testing.assert_array_equal(calls, draws.params["rate"])
    assert (draws.data["y"] != draws.data["y"].astype(np.float32)).all()
    scaled = (draws.data["y"] * draws.params["rate"][:, None]).ravel()
    assert len(np.unique(scaled.round(12))) == scaled.size
    assert stats.kstest(scaled, "expon").pvalue > 0.01
    assert not np.isin(ts.simulate(problem, 5, seed=1).data["y"], draws.data["y"]).any()


def grouped(y=None):
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([2]))
    with numpyro.plate("groups", 3):
        mean = numpyro.sample("mean", dist.Normal(0, 100))
        box = BlackBox(lambda rng, m, w: m + np.append(w, rng.normal(size=2)), mean, weights, shape=4)
        numpyro.sample("y", box, obs=y)


@pytest.mark.parametrize("route", ["simulate", "Predictive", "parallel"])
def test_a_plate_deals_out_its_own_parameters_and_shares_the_others(route):
    if route == "simulate":
        pairs = ts.simulate(ts.simulator(grouped, data=["y"]).bind(), 200)
        draws = pairs.params | pairs.data
    else:
        draws = Predictive(grouped, num_samples=200, parallel=route == "parallel")(jax.random.key(0))
    rest = np.asarray(draws["y"] - draws["mean"][..., None])
    np.testing.assert_allclose(
        rest[..., :2], np.broadcast_to(draws["weights"][:, None], (200, 3, 2)), atol=1e-4
    )
    np.testing.assert_allclose(np.cov(rest[..., 2:].reshape(200, 6).T), np.eye(6), atol=0.3)


def test_boxes_feed_one_another_and_ordinary_sites():
    @ts.simulator(targets=["rate", "count"], data=["y", "z"])
    def chain():
        rate = numpyro.sample("rate", dist.Uniform(1, 5))
        counts = dist.constraints.nonnegative_integer
        count = numpyro.sample("count", BlackBox(lambda rng, r: 2**60 + rng.poisson(r), rate, support=counts))
        y = numpyro.sample("y", dist.Normal(count - 2**60, 1e-9))
        numpyro.sample(
            "z", BlackBox(lambda rng, p: [p["y"], len(p["mode"])], {"y": y, "mode": "abc"}, shape=2)
        )

    draws = ts.simulate(chain.bind(), 300)
    assert np.mean(draws.params["count"] - 2**60 - draws.params["rate"]) == pytest.approx(0, abs=0.3)
    np.testing.assert_allclose(draws.data["y"], draws.params["count"] - 2**60, atol=1e-7)
    np.testing.assert_array_equal(draws.data["z"], np.column_stack([draws.data["y"], np.full(300, 3)]))


def test_a_box_inside_a_scan():
    def advance(rng, previous, phi):
        calls.append(phi)
        if phi > 1:
            raise OverflowError("unstable")
        return phi * previous + rng.normal()

    @ts.simulator
    def series(y):
        phi = numpyro.sample("phi", dist.Uniform(0.7, 0.9))
        scan(lambda last, obs: (numpyro.sample("y", BlackBox(advance, last, phi), obs=obs),) * 2, 0.0, y)

    calls.clear()
    y = ts.simulate(series.bind(np.zeros(30)), 21).data["y"]
    assert len(calls) == 21 * 30
    assert np.vdot(y[:, 1:], y[:, :-1]) / np.vdot(y[:, :-1], y[:, :-1]) == pytest.approx(0.8, abs=0.08)
    with pytest.raises(OverflowError, match="unstable"):
        ts.simulate(series.bind(np.zeros(30)), 21, given={"phi": 2.0})


@pytest.mark.parametrize(
    ("result", "message"),
    [(np.ones(3), r"shape \(3,\), but shape=\(20,\)"), (None, "real numbers"), (["a"] * 20, "real numbers")],
)
def test_a_wrong_result_is_named(result, message):
    with pytest.raises(ts.ModelError, match=f"{message}.*site 'y' at rate="):
        ts.simulate(problem_of(lambda rng, rate, size: result), 3)


@pytest.mark.parametrize("method", [ts.mle, ts.nuts, ts.weighted])
def test_likelihood_methods_say_what_is_missing(method):
    with pytest.raises(ts.ModelError, match=r"'y'.*no likelihood.*ts\.train"):
        method(problem_of())


def test_enclosed_arguments_work_and_enclosed_sites_are_refused():
    def model(x, y, enclose_site=False):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        other = slope if enclose_site else 0
        numpyro.sample("y", BlackBox(lambda rng, b: b * x + other + np.zeros(len(y)), slope, shape=3), obs=y)

    x = np.array([1.0, 2.0, 4.0])
    draws = ts.simulate(ts.simulator(model).bind(x, x / 3), 4)
    np.testing.assert_array_equal(draws.data["y"], draws.params["slope"][:, None] * x)
    with pytest.raises(ts.ModelError, match="Pass it as a parameter"):
        ts.simulator(model).bind(x, x / 3, True)


def test_default_training_and_refinement_reach_the_posterior_mean():
    calls.clear()
    problem = problem_of()
    estimator = ts.train(problem, regressor=LINEAR)
    assert len(calls) == len(set(calls)) == estimator.training["simulations"] == 5000
    assert estimator.first_stage.description == "Quantiles(y)"
    rng = np.random.default_rng(0)
    y = rng.exponential(size=(200, SIZE)) / rng.gamma(3, 0.5, (200, 1))
    exact = stats.gamma(3 + SIZE, scale=1 / (2 + y.sum(1)))
    assert np.mean(((estimator.estimate_many(y).point["rate"] - exact.mean()) / exact.std()) ** 2) < 0.06
    refined = estimator.refine(problem.simulator.bind(y[0]), num_simulations=1000).point["rate"]
    assert refined == pytest.approx(exact.mean()[0], abs=0.5 * exact.std()[0])
    with pytest.raises(ts.DataError, match="another design"):
        estimator.estimate(problem_of(lambda rng, rate, size: rng.exponential(rate, size)))


def test_recorded_draws_are_not_simulated_again():
    problem = problem_of()
    draws = ts.simulate(problem, 200)
    calls.clear()
    assert ts.train(problem, simulations=draws, regressor=LINEAR).training["simulations"] == 200
    assert not calls


def test_serial_dependence_is_found_from_draws():
    def walk(rng, phi):
        values = rng.normal(size=100)
        for t in range(1, 100):
            values[t] += phi * values[t - 1]
        return values

    @ts.simulator(data=["y"])
    def series():
        numpyro.sample("y", BlackBox(walk, numpyro.sample("phi", dist.Uniform(-0.8, 0.8)), shape=100))

    estimator = ts.train(series.bind(), num_simulations=1500, regressor=LINEAR)
    assert estimator.validation.loc["phi", "rmse"] < 0.11  # the bound is about 0.09, and the prior's sd 0.46


@pytest.mark.parametrize("count", [200, 500])
def test_a_few_hundred_simulations_give_sound_estimates_and_widths(count):
    problem = problem_of()
    rng = np.random.default_rng(0)
    y = rng.exponential(size=(200, SIZE)) / rng.gamma(3, 0.5, (200, 1))
    exact = stats.gamma(3 + SIZE, scale=1 / (2 + y.sum(1)))
    estimator = ts.train(problem, num_simulations=count, regressor=LINEAR)
    result = estimator.estimate_many(y)
    assert np.mean(((result.point["rate"] - exact.mean()) / exact.std()) ** 2) < 0.4
    assert np.abs(np.log(result.sd["rate"] / exact.std())).mean() < 0.4
    refined = estimator.refine(problem.simulator.bind(y[0]), num_simulations=count)
    assert refined.point["rate"] == pytest.approx(exact.mean()[0], abs=exact.std()[0])
    assert refined.sd["rate"] == pytest.approx(exact.std()[0], rel=0.5)
    with pytest.raises(ValueError, match="would need about"):
        estimator.refine(problem, num_simulations=10**10)
