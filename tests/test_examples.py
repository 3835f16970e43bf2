"""Every script in examples/ runs as a program, and its answers agree with a reference."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, optimize, stats

import ts_ppl as ts

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in an empty folder, and gives its variables and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return variables, capsys.readouterr().out

    return run_script


def printed_numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output, re.M)]


def test_every_script_has_a_test():
    assert not [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()]


@pytest.mark.slow
def test_demo(run):
    variables, output = run("demo")
    days = variables["strikes"].load_pandas().data["duration"].sort_values()
    shape, _, scale = stats.weibull_min.fit(days, floc=0)
    point = variables["estimator"].estimate(days).point
    assert (point["scale"], point["shape"]) == pytest.approx((scale, shape), rel=0.1)
    assert not variables["comparison"].skipped
    assert "report.html" in output
    assert "<img" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_epidemic(run):
    variables, output = run("epidemic")
    posterior = variables["report"].results["Posterior"]
    assert posterior.reliable
    # The deterministic SIR model, fitted to the same counts by least squares on their logs.
    days, counts = np.arange(1, 15), variables["IN_BED"]

    def misfit(rates):
        def slope(_, state):
            caught = rates[0] * state[0] * state[1] / 763
            return -caught, caught - rates[1] * state[1]

        return np.log(integrate.solve_ivp(slope, (0, 14), (762, 1), t_eval=days, rtol=1e-8).y[1] / counts)

    rates = optimize.least_squares(misfit, [1.7, 0.5]).x
    low, high = posterior.interval(0.99)["R0"]
    assert low < rates[0] / rates[1] < high < 2.5 * low
    assert "Herd immunity" in output


@pytest.mark.slow
def test_lifetimes(run):
    _, output = run("lifetimes")
    for name in ("scale", "shape"):
        patients, strikes = printed_numbers(rf"^SciPy.* {name} ([\d.]+)", output)
        mle, posterior, trained, censored_mle = printed_numbers(rf"^{name} +([\d.]+)", output)
        assert (mle, censored_mle) == pytest.approx((patients, strikes), rel=2e-3)
        assert (posterior, trained) == pytest.approx((patients, strikes), rel=0.2)


@pytest.mark.slow
def test_matching(run):
    variables, output = run("matching")
    gains = printed_numbers(r"\bgain +([\d.]+)", output)
    assert gains == pytest.approx([2.5, 2.5, 1, 2, 3, 4], rel=0.1)
    np.testing.assert_allclose(variables["result"].params["gain"], [[1, 0.4], [-0.3, 0.8]], atol=0.05)
    assert len(list(Path("out").glob("matching_*.png"))) == 3


@pytest.mark.slow
def test_maxima(run):
    variables, _ = run("maxima")
    estimate = variables["comparison"].estimators["Two-Stage"].estimate(variables["maxima"])
    low, high = estimate.interval(0.9)["100-year level"]
    assert low < stats.genextreme.isf(1 / 100, *variables["fit"]) < high < low + 4
    assert Path("out/maxima.html").stat().st_size


@pytest.mark.slow
def test_paper(run):
    _, output = run("paper", "--seeds", "1", "--repeats", "200")
    rows = re.findall(r"^(uniform|log-uniform|minimax) +(\S+) .* (\S+)$", output, re.M)
    assert len(rows) == 3
    for column, published, default in rows:
        assert 0.8 < float(default) < float(published), column  # multiples of the Cramér-Rao bound
    assert len(list(Path("out").glob("paper_figure_*.png"))) == 6


@pytest.mark.slow
def test_regression(run):
    variables, _ = run("regression")
    exact = ts.posterior(variables["problem"])
    point = variables["estimator"].estimate(variables["table"]["GRADE"]).point
    for name in ("intercept", "slopes"):
        assert (np.abs(point[name] - exact.mmse[name]) < 0.5 * exact.sd[name]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ts_ppl.ReliabilityWarning")  # the script says why it may warn
def test_time_series(run):
    _, output = run("time_series")
    exact = printed_numbers(r"'ar\.L\d': (-?[\d.]+)", output)
    trained = printed_numbers(r"^lags\[\d\] +(-?[\d.]+)", output)[-2:]
    assert len(exact) == 2
    assert trained == pytest.approx(exact, abs=0.05)


@pytest.mark.slow
def test_wind(run):
    variables, _ = run("wind")
    table = variables["table"]
    assert len(table) == 12
    np.testing.assert_allclose(table["scale"], variables["scales"], rtol=0.03)
    np.testing.assert_allclose(table["shape"], variables["shapes"], rtol=0.1)
