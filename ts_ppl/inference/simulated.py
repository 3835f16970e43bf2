"""``posterior`` for a model with no likelihood: train a joint estimator, then simulate near the data."""

from typing import Any

import numpy as np

from ts_ppl._core.limits import require_count
from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import Seed
from ts_ppl.batching.batch import Batch
from ts_ppl.model.problem import Problem
from ts_ppl.results.posterior import Posterior
from ts_ppl.two_stage import Estimator, train
from ts_ppl.two_stage.data_sets import read_many
from ts_ppl.two_stage.reader import Reader

_SHARE_OF_PRIOR = 0.3


def simulated_posterior(
    source: Problem | Batch,
    estimator: Estimator | None,
    num_draws: int | None,
    num_simulations: int | None,
    seed: Seed,
    **running: Any,
) -> Posterior:
    """``num_simulations`` counts all of them, and ``running`` holds ``executor`` and ``cache``."""
    if num_simulations is not None:
        require_count("num_simulations", num_simulations, 500)
    if isinstance(source, Batch):
        if estimator is None:
            sizes = _sizes(source)
            read_many(
                Reader.for_problem(source.problem, ()).for_sizes(sizes), source
            )  # refuse before training
            options: dict[str, Any] = {"num_simulations": num_simulations, "sizes": sizes, "seed": seed}
            estimator = train(source.problem, joint=True, **options, **running)
        return estimator.posterior_many(source, num_draws=num_draws, seed=seed)
    with progress("Posterior by simulation", 2, "stages") as bar:
        if estimator is None:
            first = num_simulations and int(_SHARE_OF_PRIOR * num_simulations)
            estimator = train(source, joint=True, num_simulations=first, seed=seed, **running)
            num_simulations = num_simulations and num_simulations - estimator.training["simulations"]
        bar.update()
        count = num_simulations or estimator.usual_simulations(source)
        return estimator.posterior(
            source, num_draws=num_draws or 4000, num_simulations=count, seed=seed, **running
        )


def _sizes(batch: Batch) -> tuple[int, int] | None:
    """The range of the sample sizes, if they differ."""
    site, sizes = batch.problem.data_sites[0], set[int]()
    for group in batch.groups:
        counts = group.site_sizes(site)
        sizes.update(group.problem.sites[site].shape[:1] if counts is None else np.unique(counts).tolist())
    return (min(sizes), max(sizes)) if len(sizes) > 1 else None
