import numpy as np
import pytest
from scipy import linalg, optimize, signal, stats
from statsmodels.regression.linear_model import burg, yule_walker

import ts_ppl as ts
from ts_ppl._core.domain import Domain
from ts_ppl.summaries.series.autoregressive import memory

SEEDS = range(5)


@pytest.mark.parametrize("seed", SEEDS)
def test_quantiles_are_numpys(seed):
    rng = np.random.default_rng(seed)
    y, levels = rng.standard_cauchy(rng.integers(1, 200)), np.r_[rng.random(6), 0, 1]
    np.testing.assert_allclose(ts.summaries.Quantiles(levels)(y), np.quantile(y, levels))


@pytest.mark.parametrize("size", [1, 2, 34, 35, 40, 1000])
def test_default_quantiles_are_distinct_order_statistics_with_both_extremes(size):
    found = ts.summaries.Quantiles()(np.arange(size)[::-1])
    assert len(np.unique(found.round())) == min(size, 34)
    assert (found[0], found[-1]) == (0, size - 1)


def test_moments_are_scipys_even_far_from_zero():
    y = np.random.default_rng(0).gamma(2, 1, (500, 2)) @ [[1, 0.5], [0, 1]]
    own = np.c_[y.mean(0) + 1e9, y.std(0), stats.skew(y), stats.kurtosis(y, fisher=False)]
    np.testing.assert_allclose(
        ts.summaries.Moments()(y + 1e9), np.r_[own.ravel(), np.corrcoef(y.T)[0, 1]], rtol=1e-5
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_autoregressive_fits_are_statsmodels(seed):
    y = 5 + signal.lfilter([1], [1, -0.6, 0.3], np.random.default_rng(seed).normal(size=150))
    coefficients, sd = yule_walker(y, 4, method="mle", result_object=False)[:2]
    np.testing.assert_allclose(ts.summaries.Autoregressive(4)(y), np.r_[coefficients, y.mean(), sd**2])
    np.testing.assert_allclose(ts.summaries.Autoregressive(4, "burg")(y)[:4], burg(y, 4)[0])


def test_sunspots_give_the_published_yule_walker_fit(reference_data):
    y = np.loadtxt(reference_data / "sunspot_year.csv", delimiter=",", skiprows=1)[:, -1]
    published = [1.1305, -0.3524, -0.1745, 0.1403, -0.1358, 0.0963, -0.0556, 0.0076, 0.1941]
    np.testing.assert_allclose(ts.summaries.Autoregressive(9)(y)[:9], published, atol=6e-5)


@pytest.mark.slow
def test_the_moving_average_fit_is_near_the_exact_maximum_likelihood():
    y = signal.lfilter([1, 0.6, 0.5], [1], np.random.default_rng(1).normal(size=302))[2:]

    def deviance(gamma):
        return -stats.multivariate_normal(cov=linalg.toeplitz(np.r_[gamma, np.zeros(297)])).logpdf(y)

    exact = optimize.minimize(deviance, [1.6, 0.9, 0.5], method="Nelder-Mead", options={"xatol": 1e-3}).x
    fit = ts.summaries.MovingAverage(2, centre=False)(y)
    np.testing.assert_allclose(fit[:3] * np.exp(fit[3]), exact, atol=0.02)


def test_the_memory_of_simulated_series_is_found():
    noise = np.random.default_rng(0).normal(size=(400, 1, 300))
    assert memory(signal.lfilter([1], [1, -1.2, 0.5], noise)) == (2, None)
    assert memory(signal.lfilter([1, 1.2, 0.8], [1], noise)) == (None, 2)


def test_least_squares_is_numpys():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    coefficients, squares = np.linalg.lstsq(x, y)[:2]
    np.testing.assert_allclose(ts.summaries.LeastSquares(x)(y), np.r_[coefficients, np.sqrt(squares / 30)])


def test_frequencies_and_identity():
    np.testing.assert_allclose(ts.summaries.Frequencies([0, 2])([0, 0, 1, 2]), [0.5, 0.25])
    np.testing.assert_array_equal(ts.summaries.Identity()([3, 1, 2]), [3, 1, 2])


def test_bad_settings_and_data_are_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        ts.summaries.Quantiles([5, 50])
    with pytest.raises(ts.DataError, match="too few"):
        ts.summaries.Autoregressive(9)([1, 2, 3])
    with pytest.raises(ts.DataError, match="finite"):
        ts.summaries.Moments()([1, np.nan])


@pytest.mark.parametrize(
    ("joint", "bounds", "shape", "holds"),
    [
        ("simplex", (0, 1), (4,), lambda v: np.allclose(v.sum(-1), 1) and (v >= 0).all()),
        ("ordered_vector", (-np.inf, np.inf), (4,), lambda v: (np.diff(v) > 0).all()),
        (
            "corr_cholesky",
            (-1, 1),
            (3, 3),
            lambda v: np.allclose((np.tril(v) ** 2).sum(-1), 1) and (np.linalg.det(v) > 0).all(),
        ),
        ("positive_definite", (-np.inf, np.inf), (3, 3), lambda v: (np.linalg.eigvalsh(v) > 0).all()),
        ("corr_matrix", (-1, 1), (3, 3), lambda v: np.allclose(np.diagonal(v, axis1=1, axis2=2), 1)),
    ],
)
def test_projection_lands_in_the_support_and_stays(joint, bounds, shape, holds):
    domain = Domain(*map(np.array, bounds), joint=joint)
    inside = domain.project(np.random.default_rng(0).normal(size=(50, *shape)))
    assert holds(inside)
    np.testing.assert_allclose(domain.project(inside), inside, atol=1e-9)
