"""Each method against closed forms, SciPy and known parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from ts_ppl.matching import (
    Adversarial,
    Huber,
    Moments,
    Neural,
    Noise,
    Paired,
    Robust,
    affine,
    match,
    match_many,
    matrix,
    scale,
    shift,
)

START = {"gain": 1.0, "offset": 0.0}
METHODS = ["correlation", "adversarial", "moments", "huber", "robust"]


def draw(seed, family="standard_normal", shape=(400,)):
    return getattr(np.random.default_rng(seed), family)(size=(2, *shape))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(3))
def test_a_shuffled_image_of_the_reference_is_inverted_exactly(method, seed):
    rng = np.random.default_rng(seed)
    z, gain = rng.gamma(3, size=400), 10 ** rng.uniform(-3, 3)
    truth = {"gain": gain, "offset": gain * rng.uniform(-1000, 1000)}
    result = match(rng.permutation(affine(z, truth)), z, affine, START, method=method)
    assert result.params == pytest.approx(truth, rel=1e-4)
    assert result.status == "ok"


def test_moments_equal_their_closed_forms():
    x, z = draw(0, "laplace")
    x = 3 * x

    def estimate(transform, init, method="moments"):
        return match(x, z * (3 if transform is shift else 1), transform, init, method=method).params

    assert estimate(shift, 0.0) == pytest.approx(x.mean() - 3 * z.mean())
    gain = x.std() / z.std()
    assert estimate(affine, START) == pytest.approx({"gain": gain, "offset": x.mean() - gain * z.mean()})
    assert estimate(scale, 1.0, Moments(2)) == pytest.approx(np.sqrt(np.mean(x**2) / np.mean(z**2)))
    root = np.mean(np.abs(x) ** 0.5) / np.mean(np.abs(z) ** 0.5)
    assert estimate(scale, 1.0, Moments(0.5, absolute=True)) == pytest.approx(root**2)
    # The mean of centred data says nothing about a gain, so the default must go on to the second moment.
    assert estimate(scale, 1.0) == pytest.approx(gain, rel=0.02)


@pytest.mark.parametrize("known_scale", [None, 1.0])
def test_huber_is_a_difference_of_huber_locations(known_scale):
    def location(values):
        reach = 1.345 * (known_scale or stats.median_abs_deviation(values, scale="normal"))
        loss = optimize.minimize_scalar(lambda v: special.huber(reach, values - v).sum(), (0, 1), tol=1e-12)
        return loss.x

    x, z = draw(1, "standard_cauchy")
    result = match(x + 500, z, shift, 0.0, method=Huber(scale=known_scale))
    assert result.params == pytest.approx(500 + location(x) - location(z), abs=1e-5)


def test_robust_estimates_are_medians_and_their_ratios():
    x, z = draw(2, "standard_cauchy")
    assert match(x, z, shift, 9.0, method="robust").params == pytest.approx(np.median(x) - np.median(z))
    about_zero = match(3 * x, z, scale, 1.0, method=Robust(center=0)).params
    assert about_zero == pytest.approx(3 * np.median(np.abs(x)) / np.median(np.abs(z)))
    ratio = 3 * stats.median_abs_deviation(x) / stats.median_abs_deviation(z)
    assert match(3 * x, z, scale, 1.0, method="huber").params == pytest.approx(ratio)


def test_adversarial_forms_agree_and_the_log_form_can_be_spelled_out():
    x, z = draw(3, "standard_cauchy")
    spelled = (lambda d: jnp.log(1 - jax.nn.sigmoid(d)), lambda d: jnp.log(jax.nn.sigmoid(d)))
    log, spelled_out, *others = (
        match(3 * x + 500, z, affine, START, method=Adversarial(form)).params
        for form in ("log", spelled, "squared", "exponential")
    )
    assert spelled_out == pytest.approx(log, abs=1e-4)
    assert log == pytest.approx({"gain": 3, "offset": 500}, abs=0.6)
    assert all(other == pytest.approx(log, abs=0.05) for other in others)


@pytest.mark.parametrize(
    ("family", "printed"),
    [("standard_normal", (0.022, 0.014)), ("laplace", (0.025, 0.027)), ("standard_cauchy", (0.045, 0.055))],
)
@pytest.mark.slow
def test_default_error_is_no_worse_than_the_lectures_figures(family, printed):
    x, z = draw(4, family, (500, 100))
    estimates = match_many(x + 2, z + 1, shift, 0.0), match_many(x, z, lambda z, theta: z / theta, 3.0)
    for result, figure in zip(estimates, printed, strict=True):
        errors = (result.params - 1) ** 2
        assert errors.mean() < figure + 3 * errors.std() / np.sqrt(500)
        assert errors.max() < 2  # no sign flips


@pytest.mark.parametrize(
    ("family", "transform", "truth", "init"),
    [
        ("standard_exponential", lambda z, p: p[0] * z + p[1], [-2, 500], [1, 0]),
        ("standard_exponential", lambda z, p: p[0] * z ** (1 / p[1]), [500, 8], [1, 1]),
        ("standard_normal", lambda z, p: jnp.exp(p[0] + p[1] * z), [6, 0.5], [0, 1]),
        ("standard_normal", lambda z, p: (z - p[0]) / p[1], [-500, 1e-6], [0, 1]),
        ("standard_normal", lambda z, p: p[0] * z + p[1], [3, 500], [0, 0]),
        ("standard_normal", lambda z, p: np.exp(p[0]) * z + p[1], [4, 500], [0, 0]),
    ],
)
def test_poor_starts(family, transform, truth, init):
    x, z = draw(5, family, (1000,))
    assert match(transform(x, truth), z, transform, init).params == pytest.approx(truth, rel=0.15)


def test_lattices_and_distant_clusters_are_aligned_sharply():
    rng = np.random.default_rng(6)
    x, z = rng.poisson(4, size=(2, 400))
    assert match(x + 500, z, shift, 0).params == pytest.approx(500, abs=1e-3)
    x, z = rng.normal(size=(2, 400)) + 60 * (rng.random((2, 400)) < 0.25)
    assert match(3 * x, z, affine, START).params["gain"] == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("method", METHODS[:4])
def test_a_matrix_and_an_offset(method):
    x, z = draw(7, "standard_exponential", (1500, 2))
    truth = {"gain": np.array([[2, 0.7], [-0.5, 1.2]]), "offset": np.array([500, -30])}
    result = match(affine(x, truth), z, affine, {"gain": np.eye(2), "offset": np.zeros(2)}, method=method)
    for name, value in truth.items():
        np.testing.assert_allclose(result.params[name], value, atol=0.25)


def test_a_matrix_may_change_the_number_of_columns():
    x, z = draw(8, "standard_exponential", (3000, 2)) ** np.array([1, 0.3])
    result = match(x @ [2.0, 6.0], z, matrix, [[1.0, 1.0]])
    np.testing.assert_allclose(result.params, [[2, 6]], rtol=0.1)


@pytest.mark.parametrize("method", METHODS[:3])
def test_noise_level_is_estimated_beside_the_transform(method):
    (signal, z), (error, w) = draw(9, "standard_exponential", (3000,)), draw(10, shape=(3000,))
    noise = Noise(np.sort(w)[::2], lambda w, params: params["level"] * w)
    x = 2 * signal + 500 + error
    result = match(x, np.sort(z), affine, START | {"level": 0.3}, noise=noise, method=method)
    assert result.params == pytest.approx({"gain": 2, "offset": 500, "level": 1}, abs=0.25)


def test_paired_samples_keep_their_dependence():
    def transform(z, w, params):
        return params[0] * z + params[1] * w

    (fresh, z), (fresh_error, error) = draw(11, "standard_exponential", (5000,)), draw(12, shape=(5000,))
    result = match(
        transform(fresh, fresh + fresh_error, [2, 1]), z, transform, [1, 0.5], noise=Paired(z + error)
    )
    assert result.params == pytest.approx([2, 1], abs=0.2)
    assert result.transform([1.0], [0.0]) == pytest.approx(result.params[0])


def test_a_small_network_follows_a_curve():
    z = np.linspace(1, 9, 60)
    network = Neural(np.sqrt(z), z, width=6)
    result = match(np.sqrt(z), z, network, network.init)
    np.testing.assert_allclose(result.transform(z), np.sqrt(z), atol=0.05)


@pytest.mark.slow
def test_the_network_finds_the_increasing_map_between_two_distributions():
    x, z = draw(13, shape=(1000,))
    x = 500 + stats.gamma(3).ppf(stats.norm.cdf(x))
    network, grid = Neural(x, z), np.linspace(-1.5, 1.5, 13)
    result = match(x, z, network, network.init)
    np.testing.assert_allclose(
        result.transform(grid), 500 + stats.gamma(3).ppf(stats.norm.cdf(grid)), atol=0.4
    )
    assert (np.diff(result.transform(np.linspace(-9, 9, 500))) >= 0).all()


@pytest.mark.slow
def test_the_network_bends_vector_data():
    x, z = draw(14, shape=(500, 2))
    x[:, 1] = x[:, 0] ** 2 + x[:, 1] / 2
    network = Neural(x, z, width=8)
    y = match(x, z, network, network.init).transform(z)
    assert stats.spearmanr(y[:, 0] ** 2, y[:, 1])[0] == pytest.approx(
        stats.spearmanr(x[:, 0] ** 2, x[:, 1])[0], abs=0.1
    )
