"""Where the true parameters rank among a posterior's draws, one at a time and all together."""

import numpy as np
from scipy.special import ndtri

from ts_ppl._core.domain import nearest_turn
from ts_ppl._core.labels import Shapes, flatten, unflatten
from ts_ppl.results.posterior import Posterior
from ts_ppl.results.sample import angle_centres

NUM_DRAWS = 199


def truth_ranks(
    posterior: Posterior, truth: np.ndarray, shapes: Shapes, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For ``truth`` (data sets, entries): its ranks as shares, and the level of the joint region through it.

    The regions are ellipsoids in the draws' normal scores, so they follow correlations and any skew. Both
    results are uniform if the truth is like another draw, and NaN for an invalid data set.
    """
    ranks, levels = np.full(truth.shape, np.nan), np.full(len(truth), np.nan)
    angles = list(angle_centres(posterior.domains, shapes))
    for row, sample in posterior.samples.items():
        draws = flatten(unflatten(sample.values[sample.resampled(NUM_DRAWS)], posterior.shapes), shapes)
        points = np.vstack([truth[row], draws])
        points[0, angles] = nearest_turn(points[0, angles], draws[:, angles].mean(0))
        # Ties, as of a discrete site, are broken at random.
        order = np.lexsort((rng.random(points.shape), points), axis=0).argsort(0)
        scores = ndtri((order + 0.5) / len(points))
        distances = np.square(np.linalg.svd(scores, full_matrices=False)[0]).sum(1) + 1e-9 * rng.random(
            len(points)
        )
        ranks[row] = (order[0] + rng.random(truth.shape[1])) / len(points)
        levels[row] = ((distances < distances[0]).sum() + rng.random()) / len(points)
    return ranks, levels
