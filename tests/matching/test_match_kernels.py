"""Kernel sums and the correlation ratio, against direct double sums."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.matching import Correlation, Gaussian, Laplace, Noise, kernel_sums, match, scale, shift
from ts_ppl.matching.correlation import correlation_loss
from ts_ppl.matching.kernels import as_kernel
from ts_ppl.matching.problems import slice_directions


def direct(x, y, profile, bandwidth=1.0):
    x, y = (np.reshape(values, (len(values), -1)) for values in (x, y))
    return [profile(cdist(points, y) / bandwidth).sum() for points in (x, y)]


def laplace(distance):
    return np.exp(-distance)


@pytest.mark.parametrize("seed", range(12))
def test_sorted_laplace_sums_equal_direct_sums(seed):
    rng = np.random.default_rng(seed)
    x, y = (rng.standard_cauchy(rng.integers(2, 200)) for _ in range(2))
    if seed % 3 == 0:
        x, y = x.round(), y.round()
    x, y, bandwidth = x + 1e9 * (seed % 2), y + 1e9 * (seed % 2), 10 ** rng.uniform(-2, 2)
    expected = direct(x, y, laplace, bandwidth)
    np.testing.assert_allclose(kernel_sums(x, y, bandwidth=bandwidth), expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        ("gaussian", lambda r: np.exp(-(r**2) / 2)),
        (Laplace(sliced=False), laplace),
        (lambda a, b: 1 / (1 + jnp.sum((a - b) ** 2)), lambda r: 1 / (1 + r**2)),
    ],
)
def test_vector_sums_equal_direct_sums(kernel, profile):
    x, y = np.split(np.random.default_rng(0).normal(size=(700, 3)), [333])
    np.testing.assert_allclose(kernel_sums(x, y, kernel, 1.7), direct(x, y, profile, 1.7), rtol=1e-12)


def test_sliced_laplace_is_the_mean_over_projections():
    x, y = np.random.default_rng(0).normal(size=(2, 40, 3))
    expected = np.mean([direct(x @ u, y @ u, laplace) for u in slice_directions(3).T], axis=0)
    np.testing.assert_allclose(kernel_sums(x, y), expected, rtol=1e-12)


@pytest.mark.parametrize(("kernel", "leave_out"), [("laplace", 0), ("laplace", 3), (Gaussian(), 1)])
def test_slopes_equal_differences(kernel, leave_out):
    x, y, push = np.random.default_rng(1).normal(size=(3, 2, 12, 2))
    low, middle, high = (
        correlation_loss(as_kernel(kernel), x, y + h * push, leave_out) for h in (-1e-7, 0, 1e-7)
    )
    np.testing.assert_allclose((middle[1] * push).sum(axis=(1, 2)), (high[0] - low[0]) / 2e-7, rtol=1e-5)


def lecture_ratio(x, y, references, profile):
    """The lecture's objective; ``references`` tells which reference sample made each y."""
    within = profile(np.abs(y[:, None] - y))[references[:, None] != references].sum()
    return profile(np.abs(x[:, None] - y)).sum() ** 2 / within


def test_estimate_maximises_the_lectures_ratio():
    x, z = np.random.default_rng(2).normal(size=(2, 80)) * [[2], [1]]
    grid = np.linspace(1, 3, 1001)
    ratios = [lecture_ratio(x, gain * z, np.arange(80), lambda r: laplace(r / 2.5)) for gain in grid]
    result = match(x, z, scale, 1.0, method=Correlation("laplace", bandwidth=2.5))
    assert result.params == pytest.approx(grid[np.argmax(ratios)], abs=0.01)


@pytest.mark.slow
def test_all_noise_draws_give_the_lectures_noisy_ratio():
    rng = np.random.default_rng(3)
    x, z, w = 2 * rng.normal(size=40) + rng.normal(size=40), rng.normal(size=20), rng.normal(size=7)
    grid, references = np.linspace(0.5, 4, 701), np.repeat(np.arange(20), 7)
    ratios = [
        lecture_ratio(x, (gain * z[:, None] + w).ravel(), references, lambda r: np.exp(-(r**2) / 18))
        for gain in grid
    ]
    result = match(x, z, scale, 1.0, noise=Noise(w, draws=7), method=Correlation("gaussian", bandwidth=3))
    assert result.params == pytest.approx(grid[np.argmax(ratios)], abs=0.005)


def test_a_users_kernel_with_a_cusp_agrees_with_the_sorted_one():
    x, z = np.random.default_rng(4).laplace(size=(2, 150)) + np.array([[500], [0]])
    users, built_in = (
        match(x, z, shift, 0.0, method=Correlation(kernel, bandwidth=lambda x: x.std())).params
        for kernel in (lambda a, b: jnp.exp(-jnp.abs(a - b)), "laplace")
    )
    assert users == pytest.approx(built_in, abs=1e-3)


@pytest.mark.slow
def test_noisy_vector_matching_holds_no_array_of_pairs():
    rng = np.random.default_rng(5)
    x, z, w, error = rng.normal(size=(4, 8000, 2))
    tracemalloc.start()
    result = match(x + error + [3, 4], z, shift, np.zeros(2), noise=w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.params, [3, 4], atol=0.1)
    assert peak < 8000 * 8000  # an eighth of one n x m array


def test_unusable_kernels_are_refused():
    x = np.random.default_rng(6).normal(size=100_000)
    with pytest.raises(ModelError, match=r"jax\.numpy"):
        kernel_sums(x[:5], x[:5], lambda a, b: np.exp(-abs(a - b)))
    with pytest.raises(ModelError, match="positive-definite"):
        match(x[:9], x[9:18], shift, 0.0, method=Correlation(lambda a, b: -jnp.abs(a - b)))
    with pytest.raises(DataError, match="limit"):
        kernel_sums(x, x, "gaussian")
