"""The parts of a joint density, without any training."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from ts_ppl._core.domain import Domain
from ts_ppl.regressors.density.chart import SiteChart
from ts_ppl.regressors.density.mixture import Mixture
from ts_ppl.two_stage.joint.cover import Cover


def random_mixture(seed, count):
    parts = np.random.default_rng(seed).normal(size=(3, 4, 1, 1, 1)) * np.reshape(
        [1, 0.5, 1], (3, 1, 1, 1, 1)
    )
    return Mixture(*np.repeat(parts.astype(np.float32), count, axis=3))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ends", [(-40.0, 40.0), (-0.3, 1.0)])
def test_a_mixture_integrates_to_one_and_draws_from_its_own_law(seed, ends):
    grid, mixture = np.linspace(*ends, 20_001)[None, :, None], random_mixture(seed, 20_001)
    density = np.exp(mixture.log_density(grid, ends)).ravel()
    assert np.trapezoid(density, grid.ravel()) == pytest.approx(1, abs=2e-3)
    np.testing.assert_allclose(mixture.cdf(grid, ends).ravel(), density.cumsum() / density.sum(), atol=2e-3)
    draws = mixture.draw(np.random.default_rng(seed), np.array(ends)[:, None])
    assert stats.kstest(mixture.cdf(draws, ends).ravel(), "uniform").pvalue > 1e-3


def test_the_steps_of_a_discrete_coordinate_sum_to_one():
    values = np.arange(5.0)[None, :, None] - 2
    shares = np.exp(random_mixture(0, 5).log_density(values, (-2.5, 2.5), np.array(0.5)))
    assert shares.sum() == pytest.approx(1, abs=1e-3)


ORDERED = dist.transforms.OrderedTransform()
JOINT = {
    "simplex": (dist.Dirichlet(np.full((2, 4), 0.5)), 6),
    "ordered_vector": (dist.TransformedDistribution(dist.Normal(np.zeros(3), 1).to_event(1), ORDERED), 3),
    "corr_cholesky": (dist.LKJCholesky(3), 3),
    "corr_matrix": (dist.LKJ(4), 6),
    "positive_definite": (dist.Wishart(5.0, np.eye(3)), 6),
    "lower_cholesky": (dist.WishartCholesky(5.0, np.eye(2)), 3),
}


@pytest.mark.parametrize("joint", JOINT)
def test_a_chart_is_a_bijection_onto_the_support(joint):
    prior, size = JOINT[joint]
    with jax.enable_x64(True):
        draws = np.asarray(jax.jit(lambda key: prior.sample(key, (200,)))(jax.random.key(0)))
        chart = SiteChart.fit(draws, Domain(joint=joint), declared=True)
        assert chart.coordinates(draws).shape == (200, size)
        np.testing.assert_allclose(chart.values(chart.coordinates(draws)), draws, atol=1e-8)
        assert np.all(prior.support(chart.values(np.random.default_rng(0).normal(size=(50, size)))))


def test_recorded_values_show_their_levels_and_constraints():
    rng = np.random.default_rng(0)
    draws = np.column_stack([rng.choice([0.1, 5.0, 7.5], 500), np.full(500, 3.0), rng.normal(size=500)])
    chart = SiteChart.fit(draws, Domain(), declared=False)
    assert chart.region.discrete.tolist() == [True, False]
    np.testing.assert_array_equal(chart.values(chart.coordinates(draws)), draws)
    assert SiteChart.fit(rng.dirichlet([1, 2, 3], 500), Domain(), declared=False).joint == "simplex"
    assert SiteChart.fit(rng.normal([0, 50], size=(500, 2)), Domain(), declared=False).joint == ""


@pytest.mark.parametrize("size", [1, 3, 10])
def test_a_cover_has_one_window_for_each_mode_whatever_its_mass(size):
    draws = np.random.default_rng(size).normal(size=(2000, size))
    assert len(Cover.of(draws).modes) == 1
    draws[:200, -1] += 60
    cover = Cover.of(draws)
    assert len(cover.modes) == 2
    assert cover.log_height(np.array([draws[:200].mean(0), draws[200:].mean(0)])) == pytest.approx(
        0, abs=0.01
    )
