"""The convex program against SciPy's solvers, which get all the constraints in their textbook form."""

import cvxpy
import numpy as np
import pytest
from scipy.optimize import linprog, minimize

import ts_ppl as ts
from ts_ppl.losses import Absolute, Huber, Quantile, Squared
from ts_ppl.regressors.minimax.program import Risks, solve

SQUARED = Squared()


def risks(draws, repeats, loss=SQUARED, seed=0, mixing=None):
    """The worst and the average risk of a quadratic in a noisy observation of each draw."""
    rng = np.random.default_rng(seed)
    truth = np.repeat(rng.uniform(-1, 1, draws), repeats)
    design = np.vander(truth + (0.6 + 0.3 * truth) * rng.normal(size=len(truth)), 3)
    design = design if mixing is None else design @ mixing
    groups, ones = np.repeat(np.arange(draws), repeats), np.ones(len(truth))
    return (
        Risks(design, -truth, ones / repeats, groups, loss),
        Risks(design, -truth, ones / len(truth), 0 * groups, loss),
        np.zeros((0, design.shape[1] + 1)),
    )


def least_worst(worst):
    constraint = {"type": "ineq", "fun": lambda v: v[-1] - worst(v[:-1])}
    return minimize(lambda v: v[-1], [0, 0.3, 0, 2], constraints=constraint, method="SLSQP", tol=1e-10).fun


def test_one_data_set_per_draw_is_a_chebyshev_fit_and_needs_few_constraints():
    worst, average, ridge = risks(3000, 1)
    rows = np.vstack([worst.design, -worst.design])
    exact = linprog(
        [0, 0, 0, 1],
        np.column_stack([rows, -np.ones(len(rows))]),
        np.append(-worst.errors, worst.errors),
        bounds=(None, None),
    )
    found = solve(worst, average, ridge, "m")
    assert found.risks.max() == pytest.approx(exact.fun**2, rel=1e-3)
    assert found.constraints < 150


@pytest.mark.parametrize("loss", [SQUARED, Huber(0.3), Absolute(), Quantile(0.8)], ids=repr)
def test_mean_risk_form(loss):
    worst, average, ridge = risks(60, 80, loss)
    assert solve(worst, average, ridge, "m").risks.max() == pytest.approx(least_worst(worst), rel=5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_rule_is_bayes_for_its_least_favourable_prior(seed):
    worst, average, ridge = risks(200, 20, seed=seed)
    found = solve(worst, average, ridge, "m")
    root = np.sqrt(found.probabilities[worst.groups])
    bayes = np.linalg.lstsq(worst.design * root[:, None], -worst.errors * root)[0]
    assert found.probabilities.sum() == pytest.approx(1)
    assert found.probabilities @ worst(bayes) == pytest.approx(found.risks.max(), rel=1e-3)


def test_slack_buys_the_least_average_risk():
    worst, average, ridge = risks(60, 80)
    limit = 1.1 * least_worst(worst)
    constraint = {"type": "ineq", "fun": lambda v: limit - worst(v)}
    exact = minimize(lambda v: average(v)[0], [0, 0.3, 0], constraints=constraint, method="SLSQP", tol=1e-10)
    found = solve(worst, average, ridge, "m", slack=0.1)
    assert found.risks.max() <= 1.001 * limit
    assert average(found.coefficients)[0] == pytest.approx(exact.fun, rel=1e-3)


def test_collinear_and_repeated_features_change_nothing():
    mixing = np.array([[1, 1, 1, 2], [0, 1e-6, 0, 0], [0, 0, 1e-4, 0]]) * 1e7
    plain, mixed = (solve(*risks(60, 20, mixing=m), "m").risks.max() for m in (None, mixing))
    assert mixed == pytest.approx(plain, rel=1e-3)


def test_an_unfinished_solve_is_an_error(monkeypatch):
    real = cvxpy.Problem.solve
    monkeypatch.setattr(cvxpy.Problem, "solve", lambda self, **options: real(self, max_iter=1, **options))
    with pytest.raises(ts.FitError, match=r"status 'user_limit' for 'σ'.*ridge"):
        solve(*risks(30, 5), "σ")


def test_a_solver_failure_is_an_error(monkeypatch):
    def fail(self, **options):
        raise cvxpy.SolverError("no progress")

    monkeypatch.setattr(cvxpy.Problem, "solve", fail)
    with pytest.raises(ts.FitError, match=r"failed for 'm' \(no progress\)"):
        solve(*risks(30, 5), "m")
