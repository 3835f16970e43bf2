import tracemalloc

import numpy as np
import pytest
from scale_models import SIZE, waits
from sklearn.linear_model import Ridge

import ts_ppl as ts
from ts_ppl.regressors import Linear
from ts_ppl.summaries import Identity

pytestmark = pytest.mark.filterwarnings("ignore:.*atypical:ts_ppl.ReliabilityWarning")


def pairs(count, columns=3):
    """The posterior mean is ``sum(y) / (columns + 1)``."""
    rng = np.random.default_rng(0)
    theta = rng.normal(size=count)
    return theta, theta[:, None] + rng.normal(size=(count, columns))


@pytest.mark.parametrize(("count", "ridge"), [(400, None), (90_001, None), (90_001, 5000.0)])
def test_unweighted_regression_is_the_textbook_one_on_all_the_rows(count, ridge):
    theta, y = pairs(count)
    y[-3, 0] = np.nan
    regressor = Linear(lambda summaries: summaries, ridge, transform=None, weighted=False)
    estimator = ts.train(ts.Simulations({"a": theta}, {"y": y}), summary=Identity(), regressor=regressor)
    exact = Ridge(ridge or 0, solver="svd").fit(np.delete(y, -3, 0), np.delete(theta, -3))
    np.testing.assert_allclose(estimator.estimate_many(y[:9]).point["a"], exact.predict(y[:9]), atol=1e-10)
    assert (estimator.training["simulations"], estimator.training["dropped"]) == (count, 1)


def test_weights_hold_across_blocks():
    theta, y = pairs(70_000)
    regressor = Linear(lambda summaries: summaries, transform=None, weighted=False)
    options = {"summary": Identity(), "regressor": regressor, "weight": lambda p: p["a"] ** 2 * (p["a"] > -1)}
    estimator = ts.train(ts.Simulations({"a": theta}, {"y": y}), **options)
    exact = Ridge(0, solver="svd").fit(y, theta, theta**2 * (theta > -1))
    np.testing.assert_allclose(estimator.estimate_many(y[:9]).point["a"], exact.predict(y[:9]), atol=1e-10)


def test_all_simulations_count_and_memory_does_not_grow(tmp_path):
    theta, y = pairs(600_000, 12)
    np.save(tmp_path / "y.npy", y.astype(np.float32))
    mapped = np.load(tmp_path / "y.npy", mmap_mode="r")
    peaks, excess = [], []
    for count in (60_000, 600_000):
        tracemalloc.start()
        recorded = ts.Simulations({"a": theta[:count]}, {"y": mapped[:count]})
        estimator = ts.train(recorded, summary=Identity(), regressor=Linear())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        excess.append(np.mean((estimator.estimate_many(y[:5000]).point["a"] - y[:5000].sum(1) / 13) ** 2))
    assert peaks[1] - peaks[0] < 8e6  # a copy of the data would take 52e6
    assert excess[1] < excess[0] / 3


@pytest.mark.parametrize(("count", "regressor"), [(10**12, None), (4 * 10**8, ts.regressors.Network())])
def test_what_cannot_fit_is_refused_with_its_size(count, regressor):
    with pytest.raises(ValueError, match=r"would need about [\d,.]+ GB"):
        ts.train(waits.bind(np.ones(SIZE)), num_simulations=count, regressor=regressor)
