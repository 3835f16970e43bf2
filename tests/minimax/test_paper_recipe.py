"""The recipe of Lakshminarayanan and Rojas: its features, its ridge regression and its Table I."""

import runpy
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
from sklearn.linear_model import Ridge

import ts_ppl as ts
from ts_ppl.losses import Squared
from ts_ppl.regressors.base import Examples, Inputs, Task

PAPER = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "paper.py"))
QUANTILES = np.sort(np.random.default_rng(0).uniform(1, 5, (200, 10)), axis=1)
INPUTS = Inputs(QUANTILES, QUANTILES, QUANTILES[:, :0], QUANTILES[:, :0])


def test_feature_maps_follow_the_equations():
    q = QUANTILES[0]
    np.testing.assert_allclose(ts.features.QuantileRatios()(INPUTS)[0], [*q, *q[1:] / q[0]])
    products = [a * b for a, b in combinations_with_replacement([1, *q, *q[:-1] / q[-1]], 2)]
    assert len(products) == 210
    np.testing.assert_allclose(np.sort(ts.features.QuantileMonomials()(INPUTS)[0]), np.sort(products))


@pytest.mark.parametrize("features", [ts.features.QuantileRatios(), ts.features.QuantileMonomials()])
def test_feature_maps_refuse_data_that_are_not_positive(features):
    with pytest.raises(ts.ModelError, match="zero or negative"):
        features.fitted(INPUTS._replace(raw=QUANTILES - 4.8), np.random.default_rng(0))


@pytest.mark.parametrize("ridge", [1e-8, 30.0])
def test_unweighted_ridge_is_the_textbook_one(ridge):
    targets = np.log(QUANTILES[:, :1] * QUANTILES[:, 5:6])
    examples, features = Examples(INPUTS, targets, np.ones(200)), ts.features.QuantileRatios()
    task = Task(examples, examples, {"a": ()}, np.array([-np.inf]), np.array([np.inf]), Squared(), 0)
    rule = ts.regressors.Linear(features, ridge, transform=None, weighted=False).fit(task)
    exact = Ridge(ridge, solver="svd").fit(features(INPUTS), targets[:, 0]).predict(features(INPUTS))
    np.testing.assert_allclose(rule.predict(INPUTS).point[:, 0], exact, atol=1e-8)


@pytest.mark.filterwarnings("ignore:.*atypical:ts_ppl.ReliabilityWarning")
@pytest.mark.slow
def test_table_one():
    problem, size = PAPER["weibull_problem"](dist.Uniform), PAPER["SIZE"]
    estimators = {risk: PAPER["train_as_published"](problem, risk, 0) for risk in ("bayes", "minimax")}
    estimators["default"] = ts.train(problem, risk="minimax")
    noise = np.sort(np.random.default_rng(1).standard_exponential((100, size)), axis=1)

    def ratios(label, scale, shape):
        point = estimators[label].estimate_many(scale * noise ** (1 / shape)).point
        errors = np.mean((point["scale"] - scale) ** 2), np.mean((point["shape"] - shape) ** 2)
        return size * np.divide(errors, [1.108665 * (scale / shape) ** 2, 0.607927 * shape**2])

    means = {k: np.exp(np.log([ratios(k, **at) for at in PAPER["POINTS"]]).mean()) for k in estimators}
    assert 11.5 / 2.5 < means["bayes"] < 11.5 * 2.5
    assert 38 / 4 < means["minimax"] < 38 * 4  # one seed; the median over seeds is closer
    assert means["default"] < 1.4
    # Along the edge where the risk peaks, also between the draws that the rule was held to.
    assert max(ratios("default", scale, 1.0)[0] for scale in np.arange(16, 20.1, 0.5)) < 1.4
