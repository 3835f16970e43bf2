"""``weighted``: importance sampling, from a proposal that adapts or from draws that the user supplies."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import DataError
from ts_ppl._core.labels import flatten
from ts_ppl._core.limits import require_count
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.batching.batch import Batch, Group, as_batch
from ts_ppl.inference import psis
from ts_ppl.inference.density import LogDensity, site_shapes
from ts_ppl.inference.learned_proposal import LearnedDensity, LearnedProposal
from ts_ppl.inference.proposal import StudentMixture, normalised, standard_draws
from ts_ppl.inference.search.modes import INCOMPLETE, MOST_SEARCHED, Modes, modes_or_starts
from ts_ppl.inference.search.starts import compile_search, drawable_sites, prior_points
from ts_ppl.inference.solver import (
    MOST_DRAWS,
    Solver,
    draw_width,
    map_overlapped,
    require_dimension,
    require_room_for_draws,
    runs_of,
    thinned_for,
)
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import likelihood_refusal
from ts_ppl.results.posterior import Posterior
from ts_ppl.results.sample import Sample, gathered_angles

DEFAULT_DRAWS = 4096
_METHOD = "weighted"
_WORST_K = 0.7
_LEAST_ESS = 100
# Pareto k ignores the scale of the tail, so it can be large where no weight is over a few times the usual.
_EVEN = 5
_FEW, _MANY = 32, 1000  # data sets
_TAIL_ROUNDS = 8
Proposal = StudentMixture | LearnedProposal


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
        require_count("num_draws", num_draws, 32 if draws is None else 1, MOST_DRAWS)
    if draws is not None:
        return Posterior(*_prior_draws_solver(problem, draws, num_draws, rng).run(problem))
    require_room_for_draws(problem, num_draws or DEFAULT_DRAWS)

    def solve(group: Group, members: np.ndarray) -> Iterator[Sample | None]:
        require_dimension(group.problem, MOST_SEARCHED, "ts.weighted")
        density = LogDensity(group)
        if density.uses_gradient and likelihood_refusal(group.problem, gradient=True):
            density = replace(density, differentiable=False)
        prepare_sampling(density)
        modes = modes_or_starts(density, members, rng)
        remedy = cache(lambda: "" if likelihood_refusal(group.problem, gradient=True) else "Try ts.nuts.")
        sampler = AdaptiveSampler(problem, density, num_draws, patience=5, remedy=remedy)
        return (thinned_for(problem, sample) for sample in sampler.run(members, modes, rng))

    return Posterior(*Solver(_METHOD, solve, needs_gradient=False).run(problem))


def prepare_sampling(density: LogDensity) -> None:
    """Start compiling the search, and meanwhile load the library for draws and diagnostics, which is slow."""
    compile_search(density if density.dimension <= MOST_SEARCHED else replace(density, differentiable=False))
    importlib.import_module("scipy.stats")


class _WeightedDraws(NamedTuple):
    members: np.ndarray  # (P,)
    points: np.ndarray  # (P, S, dimension)
    values: np.ndarray  # (P, S, entries)
    log_weights: np.ndarray  # (P, S)


@np.errstate(invalid="ignore")
def _samples(
    density: LogDensity, draws: _WeightedDraws, remedy: Callable[[], str], *, smooth: bool
) -> list[Sample | None]:
    """Each member's sample with its diagnostics; None if no draw is possible. ``remedy`` ends any reason."""
    raw = normalised(draws.log_weights.T).T
    weights, pareto_k = psis.smoothed(raw)
    for i in np.flatnonzero(np.isinf(draws.log_weights.min(1)) & np.isfinite(raw[:, 0])).tolist():
        possible = np.isfinite(draws.log_weights[i])  # the tail is a share of these draws alone
        weights[i] = 0.0
        (weights[i, possible],), (pareto_k[i],) = psis.smoothed(raw[None, i, possible])
    weights = weights if smooth else raw
    # Smoothing can hide the one large weight that shows a missed region, so the raw weights are judged too.
    sizes = 1 / np.maximum(np.vecdot(raw, raw), np.vecdot(weights, weights))
    samples: list[Sample | None] = []
    for i, (ess, k, largest) in enumerate(np.column_stack([sizes, pareto_k, raw.max(1)]).tolist()):
        fault = ""
        if ess < _LEAST_ESS:
            fault = (
                f"The weights have collapsed: {raw.shape[1]:,} draws are worth {ess:.1f} independent ones."
            )
        elif k > _WORST_K and largest * ess > _EVEN:
            fault = f"A few draws carry too much of the weight (Pareto k is {k:.2f}, above {_WORST_K})."
        # Copies free the arrays of the whole run. Points that all the members share stay shared.
        points = draws.points[i].copy() if draws.points.strides[0] else draws.points[i]
        arrays = (
            points,
            gathered_angles(draws.values[i], weights[i], density.angle_centres),
            weights[i].copy(),
        )
        diagnostics, reason = {"pareto_k": k, "largest_weight": largest}, _with_remedy(fault, remedy)
        sample = Sample(density, draws.members[i], _METHOD, *arrays, ess, diagnostics, reason)
        samples.append(sample if ess > 0 else None)
    return samples


def _with_remedy(fault: str, remedy: Callable[[], str]) -> str:
    return f"{fault} {remedy()}".rstrip() if fault else fault


@dataclass(frozen=True, eq=False)
class AdaptiveSampler:
    """Rounds of fresh draws, from a proposal that starts at the modes and is refitted to the weights.

    Attributes:
        source: The whole job, of which ``density`` covers a group.
        num_draws: In each round. By default it grows with the rounds.
        patience: A member stops when its weights are good, or after this many rounds without progress.
        remedy: Gives what to tell the user if the weights fail.
        learned: A joint estimator's posteriors, by position in the job. They join the proposal.
    """

    source: Problem | Batch
    density: LogDensity
    num_draws: int | None
    patience: int
    remedy: Callable[[], str] = str
    learned: Mapping[int, LearnedDensity] = field(default_factory=dict)

    def run(
        self, members: np.ndarray, modes: list[Modes], rng: np.random.Generator
    ) -> Iterator[Sample | None]:
        """A sample for each member; None if every draw is impossible. Few are held at a time."""

        def sample(rows: np.ndarray, rng: np.random.Generator) -> list[Sample | None]:
            return self._adapt(members[rows], [modes[row] for row in rows], rng)

        held = (self.num_draws or DEFAULT_DRAWS) * draw_width(self.density.problem)
        return map_overlapped(sample, np.arange(len(members)), 2**21 // held, rng)

    def _adapt(
        self, members: np.ndarray, modes: list[Modes], rng: np.random.Generator
    ) -> list[Sample | None]:
        proposals = {i: self._first_proposal(members[i], m, rng) for i, m in enumerate(modes) if m.possible}
        best: list[Sample | None] = [None] * len(members)
        sources = dict(proposals)  # of the best samples
        idle, dimension = np.zeros(len(members), int), self.density.dimension
        for number in range(4 * self.patience):
            if not proposals:
                break
            count = self._draws_in_round(number)
            standard = standard_draws(count, dimension, rng)
            for part in runs_of(np.array(list(proposals)), 2**18 // (count * dimension)):
                draws = self._draw(members[part], [proposals[i] for i in part], standard)
                samples = _samples(self.density, draws, self.remedy, smooth=True)
                for row, (i, sample) in enumerate(zip(part.tolist(), samples, strict=True)):
                    proposal, old = proposals.pop(i), best[i]
                    if sample is None:
                        continue
                    good = _is_good(sample, number)
                    if good or old is None or _supersedes(sample, old):
                        best[i], sources[i] = sample, proposal
                    idle[i] = 0 if old is None or sample.ess > 1.2 * old.ess else idle[i] + 1
                    if not good and idle[i] < self.patience and np.abs(proposal.scales).max() < 1e100:
                        proposals[i] = proposal.adapted(draws.points[row], draws.log_weights[row])
        best = [sample and self._judged(sample, each) for sample, each in zip(best, modes, strict=True)]
        return [s if not s or s.reason else self._into_tails(s, sources[i], rng) for i, s in enumerate(best)]

    def _learned_for(self, member: int) -> LearnedDensity | None:
        return self.learned.get(int(self.density.group.rows[member]))

    def _first_proposal(self, member: int, modes: Modes, rng: np.random.Generator) -> Proposal:
        mixture, learned = StudentMixture.around(modes), self._learned_for(member)
        return LearnedProposal(learned, mixture, rng) if learned else mixture

    @np.errstate(all="ignore")
    def _into_tails(self, sample: Sample, proposal: Proposal, rng: np.random.Generator) -> Sample:
        """Moves part of the proposal outwards, round by round, until the sds hold still.

        Weights that pass their checks can yet miss the ends of a curved ridge, or a tail that the sd rests
        on. The signs are a few large weights, or a variance that comes from a few draws.
        """
        dimension, few = self.density.dimension, self._count <= _FEW
        leniency, latest = 1 if few else 4, sample
        uneven = dimension <= 8 and sample.diagnostics["largest_weight"] * sample.ess > leniency * _EVEN
        if not (uneven or _variance_error(sample) > leniency * 0.08):
            return sample
        members, log_weights, calm = np.array([sample.member]), np.log(sample.weights), 0
        for _ in range(_TAIL_ROUNDS):
            mean, sd, tail_share = latest.moments
            emphasis = np.nan_to_num(tail_share) + 0.05
            squares = np.minimum(np.nan_to_num((latest.values - mean) / sd) ** 2, 1e100)
            proposal = proposal.adapted(
                latest.points, log_weights + np.log1p(squares @ emphasis / emphasis.sum())
            )
            standard = standard_draws(self._draws_in_round(4 if few else 2), dimension, rng)
            draws = self._draw(members, [proposal], standard)
            if (fresh := _samples(self.density, draws, self.remedy, smooth=True)[0]) is None:
                break
            latest, log_weights = fresh, draws.log_weights[0]
            if not latest.reason and latest.ess >= min(sample.ess, 8 * _LEAST_ESS):
                sample = replace(latest, diagnostics=sample.diagnostics | latest.diagnostics)
            moved = (np.abs(np.log(latest.moments.sd / sd)) > 0.02).any()
            calm = 0 if moved or latest.reason or _variance_error(latest) > 0.04 else calm + 1
            if calm > few:
                break
        return sample

    @property
    def _count(self) -> int:
        return len(self.source) if isinstance(self.source, Batch) else 1

    def _draws_in_round(self, number: int) -> int:
        # In a small job most of the time goes on setting up, so more draws cost little.
        size = sum(site.size for site in self.density.problem.program.of_kind("data"))
        halved = (self._count > _MANY or self._count * size > 2**18) and self.density.dimension <= 4
        return self.num_draws or (DEFAULT_DRAWS // 2 if halved else DEFAULT_DRAWS) * 2 ** min(number // 2, 2)

    @np.errstate(all="ignore")
    def _draw(
        self, members: np.ndarray, proposals: list[Proposal], standard: tuple[np.ndarray, np.ndarray]
    ) -> _WeightedDraws:
        points, log_proposal = map(np.stack, zip(*(each.draw(*standard) for each in proposals), strict=True))
        log_posterior, values = self.density.with_values(members, points)
        log_weights = np.where(np.isfinite(log_proposal), log_posterior - log_proposal, -np.inf)
        return _WeightedDraws(members, points, values, log_weights)

    def _judged(self, sample: Sample, modes: Modes) -> Sample:
        # Simulations have shown a learned proposal the modes and necks that a search may miss.
        reason, by_search = sample.reason, self._learned_for(sample.member) is None
        if by_search and not modes.complete:
            reason = INCOMPLETE
        elif by_search and not len(modes.maxima) and not self.density.problem.program.has_hierarchy:
            reason = "The density has no mode that the search could find. Check that the posterior is proper."
        elif by_search and not len(modes.maxima):
            reason = (
                "The density has no mode, as in the funnel of a hierarchy, whose neck weighted draws miss. "
                "Use a non-centred form, and check that the posterior is proper."
            )
        elif not reason and not self.num_draws and sample.ess < 4 * _LEAST_ESS:
            fault = f"The proposal fits poorly: its draws are worth only {sample.ess:.0f}."
            reason = _with_remedy(fault, self.remedy)
        return replace(
            sample, reason=reason, diagnostics=sample.diagnostics | {"modes": modes.num_substantial}
        )


def _variance_error(sample: Sample) -> float:
    """The largest relative Monte Carlo error of a variance that owes much to far draws; 0 if none does."""
    mean, sd, tail_share = sample.moments
    if not (heavy := tail_share > 0.1).any():
        return 0.0
    squares = ((sample.values[:, heavy] - mean[heavy]) / sd[heavy]) ** 2
    return np.linalg.norm(np.nan_to_num(sample.weights[:, None] * (squares - 1)), axis=0).max()


def _is_good(sample: Sample, number: int) -> bool:
    """Stricter than reliable, since a round is cheap. Later rounds have more draws and settle for less."""
    count, largest = len(sample.weights), sample.diagnostics["largest_weight"]
    enough = sample.ess > (0.5 if number < 2 else 0.2) * count
    tame = not sample.diagnostics["pareto_k"] > 0.6 or (number >= 3 and largest * sample.ess < _EVEN)
    return enough and tame and largest < max(0.01, 10 / count)


@np.errstate(all="ignore")
def _supersedes(new: Sample, old: Sample) -> bool:
    """Is the new round as good as the old one, or has it found mass that the old one missed?"""
    if (not new.reason, new.ess) >= (not old.reason, old.ess):
        return True
    gap = np.abs(new.moments.mean - old.moments.mean) / old.moments.sd
    return bool((gap > 4 * np.sqrt(1 / new.ess + 1 / old.ess)).any())


def _prior_draws_solver(
    source: Problem | Batch, draws: Mapping[str, Any], num_draws: int | None, rng: np.random.Generator
) -> Solver[Sample]:
    """Weights the user's draws by the likelihood alone. Sites without draws come from their priors."""
    problem, groups, *_ = as_batch(source)
    checked = _checked_draws(groups[0].problem if groups else problem, draws)
    arrays = {name: array[:num_draws] for name, array in checked.items()}
    count = len(next(iter(arrays.values())))
    require_room_for_draws(source, count)

    def solve(group: Group, members: np.ndarray) -> list[Sample | None]:
        likelihood, program = LogDensity(group, with_prior=False, unconstrained=False), group.problem.program
        if arrays.keys() == program.free_slices.keys():
            shared = flatten(arrays, site_shapes(program, program.free_slices))
            points = np.broadcast_to(shared, (len(members), *shared.shape))
        else:
            points = prior_points(likelihood, members, count, rng, arrays)
        log_weights, values = likelihood.with_values(members, points)
        remedy = "Pass more draws, or leave out draws= so that they adapt."
        samples = _samples(
            likelihood, _WeightedDraws(members, points, values, log_weights), lambda: remedy, smooth=False
        )
        return [thinned_for(source, sample) for sample in samples]

    return Solver(_METHOD, solve, needs_gradient=False, most_members=256, draws_held=count)


def _checked_draws(problem: Problem, draws: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The draws of the latent sites in ``draws``, as float arrays."""
    latents = [site.name for site in problem.program.latents]
    if not hasattr(draws, "keys"):
        raise DataError(f"draws= takes a dict of arrays by site, from {latents}, not {type(draws).__name__}.")
    arrays = {}
    for name in list(draws.keys()):
        if name not in problem.sites:
            raise DataError(f"draws= names {name!r}, which is no site. Choose from {latents}.")
        site = problem.sites[name]
        if name not in latents:
            if site.kind == "deterministic" and (absent := sorted(site.parents & set(latents) - set(draws))):
                raise DataError(f"Site {name!r} is derived, so it cannot be held. Pass draws of {absent}.")
            continue
        if site.discrete:
            raise DataError(
                f"Site {name!r} is discrete, so it is summed over its prior. Leave it out of draws=."
            )
        array = as_numbers(draws[name])
        if array is None or not array.ndim or array.shape[1:] != site.shape or not len(array):
            got = "values that are not numbers" if array is None else f"shape {array.shape}"
            wanted = ", ".join(["number of draws", *map(str, site.shape)])
            raise DataError(f"Site {name!r}: draws= needs an array of shape ({wanted}), but got {got}.")
        Domain().require(name, array)
        arrays[name] = array.astype(float)
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) != 1:
        raise DataError(f"draws= needs equally many draws for one or more of {latents}, not {counts}.")
    if missing := [n for n in latents if n not in arrays and n not in drawable_sites(problem.program)]:
        raise DataError(f"Site {missing[0]!r} has no prior to draw from. Add it to draws=.")
    return arrays
