"""``weighted``, ``nuts`` and ``posterior``: the three routes to a Posterior."""

import importlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ts_ppl._core.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl._core.limits import require_memory
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.batching.batch import Batch, Group, as_batch, warn_invalid
from ts_ppl.inference.chains import Settings, run_nuts
from ts_ppl.inference.driver import check_count, check_dimension, describe_doubts, draw_width, solve_each
from ts_ppl.inference.given import read_draws, weigh_draws
from ts_ppl.inference.importance import adapt
from ts_ppl.inference.modes import Modes, find_modes, without_search
from ts_ppl.inference.overlap import in_parts
from ts_ppl.inference.result import Posterior
from ts_ppl.inference.sample import Sample
from ts_ppl.inference.starts import near_estimate, prepare_search
from ts_ppl.inference.target import Target
from ts_ppl.model.obstacles import likelihood_obstacle
from ts_ppl.model.problem import Problem

if TYPE_CHECKING:
    from ts_ppl.two_stage import Estimator

_MOST_CLIMBED = 200  # free parameters
_MOST_DRAWS = 2**24
_KEPT_VALUES = 2**25  # in all the draws that a batch keeps: 256 MB
_LEAST_KEPT = 128


def weighted(
    problem: Problem | Batch,
    *,
    draws: Mapping[str, Any] | None = None,
    num_draws: int | None = None,
    seed: Seed = 0,
) -> Posterior:
    """The posterior from likelihood-weighted draws. It needs no gradient.

    Args:
        problem: One problem, or a batch.
        draws: Arrays of shape ``(number of draws, *site shape)`` that stand in for the prior. Latent sites
            left out are drawn from the model's priors. Without it, draws come from a proposal that starts at
            the posterior's modes and adapts until its weights hold.
        num_draws: The number of weighted draws. By default all of ``draws``, or 2,048 to 16,384 as needed.
        seed: An int or a JAX key.
    """
    rng = generator(seed)
    if num_draws is not None:
        check_count("num_draws", num_draws, 32 if draws is None else 1, _MOST_DRAWS)
    if draws is not None:
        bound, groups, *_ = as_batch(problem)
        given = read_draws(groups[0].problem if groups else bound, draws, num_draws)
        count = len(next(iter(given.values())))
        return _collect(problem, "weighted", lambda g, m: weigh_draws(g, m, given, rng), False, count)

    def solve(group: Group, members: np.ndarray) -> Iterator[Sample | None]:
        check_dimension(group.problem, _MOST_CLIMBED, "ts.weighted")
        target = Target(group)
        if target.uses_gradient and likelihood_obstacle(group.problem, gradient=True):
            target = replace(target, differentiable=False)
        _prepare(target)
        modes = find_modes(target, members, rng)
        return _adapted(problem, target, members, modes, num_draws, rng, 5)

    return _collect(problem, "weighted", solve, False, num_draws or 4096, lazy=True)


def nuts(
    problem: Problem | Batch,
    *,
    seed: Seed = 0,
    num_warmup: int = 500,
    num_samples: int = 1000,
    num_chains: int = 4,
    target_accept_prob: float = 0.8,
    max_tree_depth: int = 10,
    dense_mass: bool = False,
) -> Posterior:
    """The posterior from NumPyro's NUTS, whose options these are. ``num_samples`` is for each chain.

    After divergences it runs again with a target acceptance of 0.95, then 0.99. Chains that only just fail
    to mix are run once more, four times as long, and thinned to the same number of draws.
    """
    check_count("num_warmup", num_warmup, 0, _MOST_DRAWS)
    check_count("num_chains", num_chains, 1, 1024)
    check_count("num_samples", num_samples, 8, _MOST_DRAWS // num_chains)
    check_count("max_tree_depth", max_tree_depth, 1, 20)
    if not 0 < target_accept_prob < 1:
        raise ValueError(f"target_accept_prob must lie strictly between 0 and 1, not {target_accept_prob!r}.")
    settings = Settings(num_warmup, num_samples, num_chains, target_accept_prob, max_tree_depth, dense_mass)
    rng = generator(seed)

    def solve(group: Group, members: np.ndarray) -> list[Sample | None]:
        target = Target(group)
        _prepare(target)
        return [
            run_nuts(target, member, modes, settings, rng) if modes.possible else None
            for member, modes in zip(members, _search(target, members, rng, None), strict=True)
        ]

    return _collect(problem, "NUTS", solve, True, num_samples * num_chains, most=1)


def posterior(
    problem: Problem | Batch,
    estimator: "Estimator | None" = None,
    *,
    num_draws: int | None = None,
    seed: Seed = 0,
) -> Posterior:
    """The posterior by the cheapest route that passes its diagnostics; ``.method`` tells which.

    It climbs to the modes from ``estimator``'s estimate and from spread-out prior draws, weights draws from
    a heavy-tailed proposal around them, and adapts the proposal if need be. Data sets whose weights still
    fail go to NUTS. ``num_draws`` is as in ``weighted``.
    """
    rng = generator(seed)
    if num_draws is not None:
        check_count("num_draws", num_draws, 32, _MOST_DRAWS)
    _require_room(problem, num_draws or 4096)
    estimates = {} if estimator is None else _estimates(problem, estimator)

    def solve(group: Group, members: np.ndarray) -> Iterator[Sample | None]:
        target, guess = Target(group), None
        _prepare(target)
        own = {
            name: value[group.rows[members]]
            for name, value in estimates.items()
            if name in group.problem.sites and value.shape[1:] == group.problem.sites[name].shape
        }
        if own:
            guess = near_estimate(target, members, own, rng)
        modes = _search(target, members, rng, guess)
        patience = 3 if target.dimension <= 20 else 1 if target.dimension <= _MOST_CLIMBED else 0
        samples = _adapted(problem, target, members, modes, num_draws, rng, patience)
        for member, sample, found in zip(members, samples, modes, strict=True):
            failed = found.possible and (sample is None or (sample.reason and found.complete))
            yield _better(sample, run_nuts(target, member, found, Settings(), rng)) if failed else sample

    return _collect(problem, "posterior", solve, True, num_draws or 4096, lazy=True)


def _prepare(target: Target) -> None:
    """Draws and diagnostics need a library that takes as long to load as the search's code to compile."""
    prepare_search(
        replace(target, differentiable=target.differentiable and target.dimension <= _MOST_CLIMBED)
    )
    importlib.import_module("scipy.stats")


def _adapted(
    source: Problem | Batch,
    target: Target,
    members: np.ndarray,
    modes: list[Modes],
    num_draws: int | None,
    rng: np.random.Generator,
    patience: int,
) -> Iterator[Sample | None]:
    """The members' weighted samples, made in runs whose draws can be held at once."""
    share = max(2**21 // ((num_draws or 4096) * draw_width(target.problem)), 1)
    thrifty = _is_large(source, target.group)

    def weigh(part: slice, rng: np.random.Generator) -> list[Sample | None]:
        return adapt(target, members[part], modes[part], num_draws, rng, patience, thrifty)

    return in_parts(weigh, len(members), share, rng)


def _is_large(source: Problem | Batch, group: Group) -> bool:
    """In a small job most of the time goes on setting up, so more draws cost little."""
    count = len(source) if isinstance(source, Batch) else 1
    return count > 1000 or count * sum(site.size for site in group.problem.program.of_kind("data")) > 2**18


def _better(weights: Sample | None, chains: Sample) -> Sample:
    """Chains stuck in separate modes say nothing of the modes' masses; failed weights say a little."""
    if weights is None or not chains.reason or chains.ess >= weights.ess:
        return chains
    reason = f"{weights.reason.removesuffix(' Try ts.nuts.')} NUTS failed too, with an R-hat of "
    found = chains.diagnostics
    return replace(
        weights, reason=f"{reason}{found['r_hat']:.2f} and {found['divergences']:.0f} divergences."
    )


def _search(
    target: Target, members: np.ndarray, rng: np.random.Generator, guess: np.ndarray | None
) -> list[Modes]:
    if target.dimension > _MOST_CLIMBED:
        return without_search(target, members, rng)
    return find_modes(target, members, rng, guess)


def _estimates(source: Problem | Batch, estimator: "Estimator") -> dict[str, np.ndarray]:
    """The amortised estimates, with a leading axis. They are only starts, so their faults spoil nothing."""
    if not hasattr(estimator, "estimate_many"):
        raise TypeError(f"estimator must come from ts.train or be None, not {type(estimator).__name__}.")
    try:
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            if isinstance(source, Batch):
                return estimator.estimate_many(source).point
            return {name: np.asarray(value)[None] for name, value in estimator.estimate(source).point.items()}
    except (DataError, ModelError) as refusal:
        warnings.warn(f"The search starts from the prior, not from the estimator. {refusal}", stacklevel=3)
        return {}


def _require_room(source: Problem | Batch, draws: int) -> None:
    # One data set's draws exist several times over while they are weighted. The others' are thinned.
    bound, count = (source.problem, len(source)) if isinstance(source, Batch) else (as_batch(source)[0], 1)
    width = draw_width(bound)
    require_memory(
        8 * width * (8 * draws + count * min(draws, _LEAST_KEPT)) + 4096 * count,
        f"Keeping draws of {width:,} numbers each, {draws:,} at a time, for {count:,} data sets",
        "Ask for fewer draws, name fewer sites with @ts.simulator(targets=[...]), or split the batch.",
    )


def _collect(
    source: Problem | Batch,
    description: str,
    solve: Callable[[Group, np.ndarray], Iterable[Sample | None]],
    gradient: bool,
    draws: int,
    most: int = 256,
    lazy: bool = False,
) -> Posterior:
    """A ``lazy`` solver bounds the draws that it holds by itself, so it may be given many more members."""
    _require_room(source, draws)

    def kept(sample: Sample | None) -> Sample | None:
        if sample is None or not isinstance(source, Batch):
            return sample
        width = sample.points.shape[1] + sample.values.shape[1] + len(sample.stats) + 1
        return sample.thinned(max(_KEPT_VALUES // (len(source) * width), _LEAST_KEPT, sample.chains))

    problem, labels, samples, invalid = solve_each(
        source,
        description,
        lambda g, m: map(kept, solve(g, m)),
        gradient=gradient,
        **({} if lazy else {"draws": draws, "most": most}),
    )
    if labels is not None:
        warn_invalid(invalid, labels)
    if doubts := {row: sample.reason for row, sample in samples.items() if sample.reason}:
        warnings.warn(describe_doubts(doubts, labels, "not reliable"), ReliabilityWarning, stacklevel=3)
    return Posterior(problem, labels, samples, invalid)
