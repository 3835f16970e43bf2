import arviz_stats
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from inference_models import assert_matches, ceiling, flat_normal, squared

import ts_ppl as ts
from ts_ppl.inference.importance import AdaptiveSampler


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1e9, 1), (1e-9, 1e-10)])
def test_the_closed_form_at_any_scale(centre, spread):
    y = centre + spread * np.random.default_rng(0).normal(size=50)
    result = ts.nuts(flat_normal.bind(y))
    assert_matches(result, {"mu": y.mean()}, {"mu": y.std() / 46**0.5})
    assert (result.method, result.diagnostics["divergences"]) == ("NUTS", 0)


def test_the_diagnostics_are_those_of_arviz():
    result = ts.nuts(flat_normal.bind(np.random.default_rng(0).normal(size=50)))
    tree = result.to_datatree()
    assert tree.posterior["mu"].shape == tree.sample_stats["diverging"].shape == (4, 1000)
    assert result.ess == pytest.approx(float(arviz_stats.ess(tree).dataset.to_dataarray().min()))
    assert result.diagnostics["bfmi"] == pytest.approx(float(arviz_stats.bfmi(tree)["energy"].min()))


@pytest.mark.slow
def test_chains_in_separate_modes_are_not_reliable():
    with pytest.warns(ts.ReliabilityWarning, match="R-hat.*several modes"):
        assert not ts.nuts(squared.bind(np.full(20, 4.0))).reliable


def test_weights_are_not_trusted_in_a_funnel():
    @ts.simulator
    def centred(y):
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(0, tau).expand([3])), 10), obs=y)

    with pytest.warns(ts.ReliabilityWarning, match="no mode"):
        assert not ts.weighted(centred.bind(np.zeros(3)), num_draws=512).reliable


def test_divergences_are_retried_and_then_reported():
    with pytest.warns(ts.ReliabilityWarning, match="diverged at a target acceptance of 0.99"):
        result = ts.nuts(ceiling.bind(np.linspace(0.1, 5, 40)), num_chains=1, num_samples=200)
    assert result.diagnostics["divergences"] == result.to_datatree().sample_stats["diverging"].sum() > 0


def test_only_the_data_sets_whose_weights_fail_go_to_nuts(monkeypatch):
    run = AdaptiveSampler.run
    monkeypatch.setattr(AdaptiveSampler, "run", lambda *args: [None, *list(run(*args))[1:]])
    y = np.random.default_rng(0).normal(size=(3, 50))
    result = ts.posterior(flat_normal.bind(y[0]).batch(y=y))
    assert result.method.tolist() == ["NUTS", "weighted", "weighted"]
    assert result.reliable.all()
    assert np.isnan(result.diagnostics["pareto_k"]).tolist() == [True, False, False]
    np.testing.assert_allclose(result.mmse["mu"], y.mean(1), atol=0.015)
    np.testing.assert_allclose(
        result.to_datatree().posterior["mu"].mean(["chain", "draw"]), y.mean(1), atol=0.015
    )


@pytest.mark.slow
def test_hundreds_of_local_latents_go_straight_to_nuts():
    @ts.simulator
    def noisy(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mu + numpyro.sample("z", dist.Normal()), 1), obs=y)

    y = np.random.default_rng(0).normal(3, 2**0.5, 250)
    result = ts.posterior(noisy.bind(y))
    assert result.method == "NUTS"
    assert_matches(result, {"mu": y.mean(), "z": (y - y.mean()) / 2}, {"mu": 125**-0.5, "z": 0.502**0.5})
    with pytest.raises(ts.ModelError, match=r"251 free parameters.*'z'"):
        ts.weighted(noisy.bind(y))
