"""An evolution strategy, which maximises by ranks alone. It copes with kinks and edges of the support."""

import numpy as np

from ts_ppl.inference.density import LogDensity
from ts_ppl.inference.search.newton import Searches

MOST_EVOLVED = 20  # parameters; beyond that a population needs thousands of generations to learn its shape


@np.errstate(all="ignore")
def evolve(density: LogDensity, starts: Searches, rng: np.random.Generator, *, tolerance: float) -> Searches:
    """The highest point of each search's last generation.

    The scales follow the elite, the better quarter of each generation. A search has converged when the
    elite's log densities lie within ``tolerance`` and have stopped rising.
    """
    d = density.dimension
    count = 16 * (d + 2)
    searches = starts.copy()
    centres, calm = searches.points.copy(), np.zeros(len(starts), int)
    active = np.flatnonzero(np.isfinite(starts.log_densities))
    for _ in range(300 if d <= MOST_EVOLVED else 0):
        if not active.size:
            break
        now, rows = searches[active], np.arange(len(active))[:, None]
        noise = rng.normal(size=(count, d))
        population = centres[active, None] + noise @ now.scales.mT
        log_densities = density(now.members, population)
        order = np.argsort(-log_densities, axis=1)[:, : count // 4]
        fitness, elite = log_densities[rows, order], population[rows, order]
        possible = np.isfinite(fitness)
        weights = possible * np.log((count // 4 + 0.5) / np.arange(1, count // 4 + 1))
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-300)
        change = np.maximum(fitness[:, 0] - fitness[:, -1], np.abs(fitness[:, 0] - now.log_densities))
        calm[active] = np.where(change < tolerance, calm[active] + 1, 0)
        moved = possible[:, 0]
        now.points[moved], now.log_densities[moved] = elite[moved, 0], fitness[moved, 0]
        centres[active] = now.points + (weights[..., None] * (elite - now.points[:, None])).sum(1)
        # Scatter about the old centre, so that the population stretches along a slope, not stopping short.
        scatter = (weights[..., None] * noise[order]).mT @ noise[order]
        now.scales = now.scales @ np.linalg.cholesky(0.7 * scatter + 0.3 * np.eye(d))
        searches[active] = now
        active = active[(calm[active] < 4) & now.resolved]
    searches.converged = calm >= 4
    return searches
