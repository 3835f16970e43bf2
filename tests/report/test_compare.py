import re

import arviz_stats
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from only_draws import OnlyDraws
from scipy import stats

import ts_ppl as ts
from ts_ppl.report.rendering import number

Y = 1 + np.random.default_rng(1).permutation(stats.norm.ppf((np.arange(40) + 0.5) / 40))
MEAN, SD = Y.sum() / 41, 41**-0.5


class Broken:
    def estimate(self, problem):
        raise ZeroDivisionError("<i>oops")


@pytest.fixture(scope="module")
def comparison(gaussian):
    return ts.compare(gaussian.bind(Y))


def test_every_method_finds_the_conjugate_answer(comparison):
    table = comparison.table.set_index("method")
    assert list(table.index) == ["Two-Stage", "Weighted MMSE", "Weighted MMAE", "Posterior", "MLE", "NUTS"]
    assert not comparison.skipped
    np.testing.assert_allclose(table["estimate"].drop("MLE"), MEAN, atol=0.15 * SD)
    assert table.loc["MLE", "estimate"] == pytest.approx(1)
    np.testing.assert_allclose(
        table["z"], (table["estimate"] - table["estimate"]["NUTS"]) / table["sd"]["NUTS"]
    )
    np.testing.assert_allclose(table["sd"], SD, rtol=0.1)
    np.testing.assert_allclose(table["high"] - table["low"], 2 * 1.645 * SD, rtol=0.1)
    np.testing.assert_allclose(table["root_crlb"], 40**-0.5)
    assert table["reliable"].all()
    assert (table["seconds"] > 0).all()
    assert comparison.verdict.startswith("Two-Stage agrees with the exact posterior.")


def test_predictive_statistics_follow_their_known_distributions(comparison):
    table = comparison.predictive.set_index("statistic")
    assert not table["misfit"].any()
    mean = stats.norm.interval(0.95, MEAN, np.sqrt(1 / 40 + SD**2))
    np.testing.assert_allclose(table.loc["mean", ["low", "high"]].astype(float), mean, atol=0.05)
    tail = stats.chi2.sf(40 * Y.var(), 39)
    assert table.loc["standard deviation", "p_value"] == pytest.approx(2 * min(tail, 1 - tail), abs=0.08)


def test_the_page_is_self_contained_and_shows_names_as_text(comparison, tmp_path):
    page = comparison.save_html(tmp_path / "new" / "report.html", title="<script>").read_text(
        encoding="utf-8"
    )
    assert page.count('<img src="data:image/png;base64,') == 3
    assert not re.search(r'https?:|<script|<link|<b>μ|src="(?!data:)', page)
    assert page.index("agrees with the exact posterior") < page.index("&lt;b&gt;μ/$x^$")
    assert "&lt;b&gt;μ" in comparison._repr_html_()
    assert "<b>μ/$x^$" in repr(comparison)


def test_the_datatree_serves_arviz(comparison):
    tree = comparison.to_datatree(log_likelihood=True)
    assert float(arviz_stats.summary(tree)["mean"].iloc[0]) == pytest.approx(MEAN, abs=0.03)
    assert arviz_stats.loo(tree).p == pytest.approx(1, abs=0.3)
    assert tree["posterior_predictive"]["y"].dims == ("chain", "draw", "rows")
    assert tree["comparison"]["estimate"].sel(estimator="MLE").item() == pytest.approx(1)


def test_a_wrong_estimator_is_named_and_a_broken_one_stops_nothing(gaussian, shrunken):
    compared = ts.compare(
        gaussian.bind(Y), {"broken": Broken(), "near": shrunken(1, 0.6 * SD), "far": shrunken(1, 1)}
    )
    assert [(f.level, f.headline.split()[0]) for f in compared.findings[:2]] == [
        ("bad", "far"),
        ("caution", "near"),
    ]
    assert "broken: It failed with ZeroDivisionError: <i>oops" in repr(compared)
    assert "&lt;i&gt;oops" in compared._repr_html_()
    assert compared.training_seconds is None


def test_misfit_leads_the_verdict(gaussian):
    verdict = ts.compare(gaussian.bind(3 * Y - 2), {}).verdict
    assert verdict.startswith("The model does not describe these data well.")
    assert "the standard deviation of y" in verdict


def test_serial_dependence_is_pointed_out_but_a_sorted_table_is_not(gaussian):
    drifting = np.roll(np.sort(Y), 10)
    assert ts.compare(gaussian.bind(drifting), {}).verdict.startswith("Neighbouring values of y are related.")
    assert ts.compare(gaussian.bind(np.sort(Y)), {}).findings[0].level == "good"


@pytest.mark.slow
def test_an_improper_prior_stops_training_alone_and_masked_values_stay_out(tmp_path):
    @ts.simulator(targets=["rate"])
    def counts(y, seen):
        log_rate = numpyro.sample("log_rate", dist.ImproperUniform(dist.constraints.real, (), ()))
        rate = numpyro.deterministic("rate", 2.0**log_rate)
        numpyro.sample("y", dist.Poisson(rate).expand([len(y)]).mask(seen), obs=y)

    y = np.array([2, 0, 3, 1, 999, 4, 2, 1, 3, 2])
    compared = ts.compare(counts.bind(y, y < 999))
    assert list(compared.skipped) == ["Two-Stage"]
    assert "improper prior" in compared.save_html(tmp_path / "report.html").read_text(encoding="utf-8")
    exact = compared.table.set_index("method").loc["NUTS"]
    assert exact["estimate"] == pytest.approx(2, abs=0.05)
    assert exact["root_crlb"] == pytest.approx(np.sqrt(2 / 9), rel=0.05)
    assert compared.predictive.set_index("statistic").loc["maximum", "observed"] == 4


def test_without_a_likelihood_the_estimator_stands_alone(gaussian, shrunken, tmp_path):
    (name,) = gaussian.bind(Y).targets
    problem = ts.simulator(
        lambda y: numpyro.sample("y", OnlyDraws(numpyro.sample(name, dist.Normal())), obs=y)
    ).bind(Y)
    compared = ts.compare(problem, {"formula": shrunken(1)})
    assert compared.verdict.startswith("There is no exact answer")
    assert compared.table["z"].isna().all()
    assert "no log_prob" in compared.skipped["NUTS"]
    assert "<img" in compared.save_html(tmp_path / "report.html").read_text(encoding="utf-8")
    assert compared.to_datatree()["comparison"]["estimate"].item() == pytest.approx(MEAN)
    with pytest.raises(ts.ModelError, match="No method could run"):
        ts.compare(problem, {})


def test_bad_requests_are_explained(gaussian, shrunken):
    unobserved = ts.simulator(
        lambda: numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal()))), data=["y"]
    )
    with pytest.raises(ts.ModelError, match="no observed data"):
        ts.compare(unobserved.bind())
    with pytest.raises(ValueError, match="'NUTS' is taken"):
        ts.compare(gaussian.bind(Y), {"NUTS": shrunken(1)})
    with pytest.raises(TypeError, match="one Problem"):
        ts.compare(gaussian)


@pytest.mark.parametrize(
    ("value", "spread", "text"),
    [
        (81.876, 8.6, "81.9"),
        (1e9 + 0.254, 0.1, "1,000,000,000.25"),
        (1.2342e-9, 1e-11, "1.234e-09"),
        (-1e-4, 1, "0.0"),
        (27719.3, 3000, "27,719"),
        (2.5, 0, "2.5"),
    ],
)
def test_numbers_keep_the_digits_that_their_uncertainty_warrants(value, spread, text):
    assert number(value, spread) == text


@pytest.mark.slow
def test_two_modes_are_announced_and_the_bound_is_taken_at_one_of_them():
    @ts.simulator
    def squared(y):
        m = numpyro.sample("m", dist.Normal(0, 2))
        numpyro.deterministic("with fixed entry", m * np.array([0.0, 1.0]))
        numpyro.sample("y", dist.Normal(m**2), obs=y)

    compared = ts.compare(squared.bind(Y + 3), {})
    assert compared.verdict.startswith("The posterior has 2 modes.")
    assert compared.bound.sd["m"] == pytest.approx(1 / (4 * np.sqrt(40)), rel=0.1)
    assert "entry[1]" in repr(compared)
    assert "entry[0]" not in repr(compared)
