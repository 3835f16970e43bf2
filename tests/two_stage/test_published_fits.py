"""Default training under wide priors comes within one standard error of published fits."""

import importlib
from pathlib import Path

import pytest

import ts_ppl as ts


@pytest.mark.parametrize("name", ["port_pirie", "lh", "dem_gbp"])
@pytest.mark.slow
def test_the_amortised_estimate_is_the_published_one(name, reference_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    case = importlib.import_module("zoo_published").PUBLISHED[name]
    problem = case.problem(reference_data)
    estimator = ts.train(problem)
    if name == "dem_gbp":  # the returns have heavier tails than the Gaussian model
        with pytest.warns(ts.ReliabilityWarning, match="tail weight"):
            estimate = estimator.estimate(problem)
    else:
        estimate = estimator.estimate(problem)
    assert max(map(abs, case.errors(estimate.point).values())) < 1
