"""``posterior``: importance sampling first, and NUTS for the data sets whose weights fail."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ts_ppl._core.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl._core.limits import require_count
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.batching.batch import Batch, Group, as_batch
from ts_ppl.inference.density import LogDensity
from ts_ppl.inference.importance import DEFAULT_DRAWS, AdaptiveSampler, prepare_sampling
from ts_ppl.inference.learned_proposal import learned_densities
from ts_ppl.inference.nuts import NutsSampler
from ts_ppl.inference.search.modes import MOST_SEARCHED, modes_or_starts
from ts_ppl.inference.search.starts import near_estimate
from ts_ppl.inference.simulated import simulated_posterior
from ts_ppl.inference.solver import MOST_DRAWS, Solver, require_room_for_draws, thinned_for
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import is_only_simulated
from ts_ppl.results.posterior import Posterior
from ts_ppl.results.sample import Sample
from ts_ppl.two_stage import Estimator

# Up to so many parameters, so many rounds of weights without progress come before NUTS.
_PATIENCE = ((4, 5), (20, 3), (MOST_SEARCHED, 1))
_FEW = 32  # data sets


def posterior(
    problem: Problem | Batch,
    estimator: Estimator | None = None,
    *,
    num_draws: int | None = None,
    seed: Seed = 0,
    num_simulations: int | None = None,
    executor: Any = None,
    cache: str | os.PathLike[str] | None = None,
) -> Posterior:
    """The posterior by the cheapest method that passes its diagnostics; ``.method`` tells which.

    It searches for the modes from ``estimator``'s estimate and from spread-out prior draws, weights draws
    from a heavy-tailed proposal around them, and adapts the proposal if need be. Data sets whose weights
    still fail go to NUTS. ``num_draws`` is as in ``weighted``. A joint ``estimator``'s own posterior joins
    the proposal.

    A model with no likelihood gets a joint estimator, unless one is given; for one data set, rounds of
    simulation near it follow. ``num_simulations`` counts all the simulations, and ``executor`` and ``cache``
    serve them as in ``ts.train``.
    """
    rng = generator(seed)
    if num_draws is not None:
        require_count("num_draws", num_draws, 32, MOST_DRAWS)
    if not (estimator is None or hasattr(estimator, "estimate_many")):
        raise TypeError(f"estimator must come from ts.train or be None, not {type(estimator).__name__}.")
    if is_only_simulated(problem.problem if isinstance(problem, Batch) else as_batch(problem)[0]):
        return simulated_posterior(
            problem, estimator, num_draws, num_simulations, seed, executor=executor, cache=cache
        )
    if (num_simulations, executor, cache) != (None, None, None):
        raise ValueError(
            "num_simulations=, executor= and cache= serve a model with no likelihood. Leave them out, or "
            "use ts.train(problem, joint=True) and its posterior."
        )
    require_room_for_draws(problem, num_draws or DEFAULT_DRAWS)
    estimates = {} if estimator is None else _estimates(problem, estimator)
    learned = learned_densities(problem, estimator)
    # A learned proposal costs several times as much as a plain one, so a large batch keeps it for failures.
    at_once = learned if len(learned) <= _FEW else {}

    def solve(group: Group, members: np.ndarray) -> Iterator[Sample | None]:
        density = LogDensity(group)
        prepare_sampling(density)
        usable = {
            name: value[group.rows[members]]
            for name, value in estimates.items()
            if name in group.problem.sites and value.shape[1:] == group.problem.sites[name].shape
        }
        guess = near_estimate(density, members, usable, rng) if usable else None
        all_modes = modes_or_starts(density, members, rng, guess)
        patience = next((rounds for most, rounds in _PATIENCE if density.dimension <= most), 0)
        sampler = AdaptiveSampler(problem, density, num_draws, patience, learned=at_once)
        for member, modes, sample in zip(
            members, all_modes, sampler.run(members, all_modes, rng), strict=True
        ):
            if sample and sample.reason and not at_once and group.rows[member] in learned:
                (again,) = replace(sampler, learned=learned).run(np.array([member]), [modes], rng)
                sample = again or sample
            if modes.possible and (sample is None or (sample.reason and modes.complete)):
                sample = _better(sample, NutsSampler().run(density, member, modes, rng))
            yield thinned_for(problem, sample)

    return Posterior(*Solver("posterior", solve).run(problem))


def _estimates(source: Problem | Batch, estimator: Estimator) -> dict[str, np.ndarray]:
    """The amortised estimates, with a leading axis. They are only starts, so their faults spoil nothing."""
    try:
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            if isinstance(source, Batch):
                return estimator.estimate_many(source).point
            return {name: np.asarray(value)[None] for name, value in estimator.estimate(source).point.items()}
    except (DataError, ModelError) as refusal:
        warnings.warn(f"The search starts from the prior, not from the estimator. {refusal}", stacklevel=3)
        return {}


def _better(weighted: Sample | None, chains: Sample) -> Sample:
    """Chains stuck in separate modes say nothing of the modes' masses; failed weights say a little."""
    if weighted is None or not chains.reason or chains.ess >= weighted.ess:
        return chains
    r_hat, divergences = chains.diagnostics["r_hat"], chains.diagnostics["divergences"]
    failure = f"NUTS failed too, with an R-hat of {r_hat:.2f} and {divergences:.0f} divergences."
    return replace(weighted, reason=f"{weighted.reason} {failure}")
