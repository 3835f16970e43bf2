"""Where training examples come from: a model that is simulated on demand, or recorded pairs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.labels import flatten
from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import entropy, generator
from ts_ppl.distributions import BlackBox
from ts_ppl.distributions.supports import bounds
from ts_ppl.model.feedback import reads_data
from ts_ppl.model.generative import data_domains, data_shapes, generative, leads
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import require_simulation
from ts_ppl.model.rows import local_sites
from ts_ppl.simulation import Simulations
from ts_ppl.simulation.cache import Cache, Stream
from ts_ppl.simulation.chunking import Chunk, cut, joined, length
from ts_ppl.simulation.draws import whole_draws
from ts_ppl.simulation.first_values import with_varied_starts
from ts_ppl.simulation.identity import distribution_digest, require_facts, require_model
from ts_ppl.simulation.runner import Runner
from ts_ppl.simulation.sampler import Sampler, order_statistic_cost
from ts_ppl.summaries.base import Context
from ts_ppl.summaries.block import Block, Data, Ranks, Sizes
from ts_ppl.two_stage.layout import data_masks, model_blocks, recorded_blocks
from ts_ppl.two_stage.mean_curves import mean_curves
from ts_ppl.two_stage.score import score_function

_SAMPLE_VALUES, _SHUFFLED = 2**22, 2**16
# Default numbers of calls of a user's simulator: for a linear second stage, and for a network.
SLOW_FIRST, SLOW_FULL = 5000, 10_000


@dataclass(frozen=True, eq=False)
class SimulationPlan:
    """How pairs of parameters and data are to be drawn.

    Attributes:
        proposal: Distributions to draw from instead of the priors, by site.
        repeats: This many consecutive pairs share their parameters.
        sizes: The range of sample sizes, if they vary.
        limit: The most pairs that will be used, if the user has said.
        indicators: Discrete latent sites that all rows share join the default targets.
    """

    seed: int
    proposal: Mapping[str, Any] = field(default_factory=dict)
    repeats: int = 1
    sizes: Sizes | None = None
    limit: int | None = None
    runner: Runner = field(default_factory=Runner)
    indicators: bool = False


def training_targets(problem: Problem, any_size: bool = False, indicators: bool = False) -> tuple[str, ...]:
    """The problem's targets, less per-row latent sites, which are nuisance unless the user names them."""
    derived = [s.name for s in problem.program.of_kind("deterministic") if s.name in problem.targets]
    from_data = {
        name
        for name in derived
        if problem.sites[name].parents & set(problem.data_sites) or reads_data(problem, name)
    }
    if problem.simulator.targets is not None:
        if from_data:
            raise ModelError(
                f"Target {min(from_data)!r} is computed from the supplied data, so simulations cannot "
                "teach it. Remove it from targets=, and compute it from the other estimates."
            )
        return problem.targets
    usable = [name for name in problem.targets if name not in from_data]
    if indicators:
        by_row = {site.name for site in local_sites(problem.program)}
        discrete = (site for site in problem.program.latents if site.discrete and site.size <= 32)
        usable += [site.name for site in discrete if site.name not in by_row and site.name not in usable]
    # With few rows the data are read whole, so their latent values come at no cost.
    few = not any_size and all(problem.sites[name].size <= 32 for name in problem.data_sites)
    local = {site.name for site in local_sites(problem.program) if not few or site.size > 32}
    return tuple(name for name in usable if name not in local) or tuple(usable)


class Source(ABC):
    """Numbered pairs of parameters and data.

    Attributes:
        shapes: Those of the parameters to estimate, by site.
        available: The number of pairs, if they are recorded.
        slow: A pair calls the user's simulator.
        kept: The first pairs of a slow source, once they have been drawn whole.
    """

    plan: SimulationPlan
    problem: Problem | None
    shapes: dict[str, tuple[int, ...]]
    data_shapes: dict[str, tuple[int, ...]]
    data_domains: dict[str, Domain]
    blocks: list[Block]
    available: int | None = None
    slow: bool = False
    kept: Chunk | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker's copy only draws."""
        state = {name: value for name, value in vars(self).items() if name not in ("kept", "sample")}
        return state | {"plan": replace(self.plan, runner=Runner())}

    @abstractmethod
    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        """Pairs ``start`` to ``stop``, with order statistics in place of the sites in ``ranks``."""

    def grain(self, ranks: Ranks) -> int:
        """Ranges that are split at multiples of this give the same bits."""
        return 1

    def stream(self, cache: Cache) -> Stream:
        """Where a cache keeps the summaries of these pairs."""
        raise NotImplementedError

    def prior_draws(self, names: tuple[str, ...], count: int) -> Chunk:
        """Draws of latent sites alone. Recorded pairs have none."""
        raise NotImplementedError

    def near(self, given: Mapping[str, np.ndarray], shapes: dict[str, tuple[int, ...]], stream: int) -> Self:
        """A source of the sites in ``shapes`` whose draws have the ``given`` latent values, one each."""
        raise NotImplementedError

    def shortcuts(self, wanted: Ranks) -> Ranks:
        """Those of the ``wanted`` order statistics that can be had without their samples."""
        return {}

    def supports(self) -> tuple[dict[str, Domain], set[str]]:
        """The known supports of the targets, and the targets for which those are known to be tight."""
        if self.problem is None:
            return {}, set()
        domains = {name: self.problem.domain(name) for name in self.shapes}
        for name in self.plan.proposal.keys() & domains.keys():
            prior, (low, high) = domains[name], bounds(self.plan.proposal[name])
            if np.any(low < prior.low) or np.any(high > prior.high):
                domains[name] = Domain(
                    np.asarray(low, float), np.asarray(high, float), discrete=prior.discrete
                )
        sites = self.problem.sites
        return domains, {
            name for name in domains if sites[name].sampled and not any(sites[name].moving_bounds)
        }

    def is_smooth(self, block: Block) -> bool:
        """Is the block known to hold i.i.d. draws of one continuous distribution?"""
        return False

    def mean_curves(self, block: Block) -> np.ndarray | None:
        """The block's means over the prior, if a model gives them and they are nonlinear."""
        return None

    def cost(self, site: str, statistics: int | None) -> int:
        """About how many random values one draw of a site takes, whole or as so many order statistics."""
        return int(np.prod(self.data_shapes[site]))

    @property
    def data_size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.data_shapes.values())

    def first(self, count: int) -> Chunk:
        """The first pairs, with their data whole."""
        return joined(self.chunks(0, min(count, self.available or count), {}))

    @functools.cached_property
    def sample(self) -> Data:
        return self.first(int(np.clip(_SAMPLE_VALUES // self.data_size, 8, 512)))

    def context(self) -> Context:
        """What a summary may know of these pairs when it is set up."""

        def examples(count: int) -> tuple[np.ndarray, Data]:
            pairs = self.first(count)
            return flatten(pairs, self.shapes), {name: pairs[name] for name in self.data_shapes}

        return Context(
            self.blocks,
            list(self.data_shapes),
            sum(int(np.prod(shape)) for shape in self.shapes.values()),
            lambda: self.sample,
            examples,
            functools.partial(score_function, self.problem, self.plan.seed, proposal=self.plan.proposal),
            self.plan.seed,
            data_masks(self.problem) if self.problem else {},
            self.plan.sizes,
            self.is_smooth,
            leads(self.problem) if self.problem else {},
            self.mean_curves,
        )


class ModelSource(Source):
    """Fresh simulations of a problem. A slow one is never looked at beyond the plan's limit."""

    problem: Problem

    def __init__(self, problem: Problem, plan: SimulationPlan):
        _require_proposal(plan.proposal, problem)
        require_simulation(problem, plan.proposal)
        problem = generative(problem)
        self.problem, self.plan = problem, plan
        targets = training_targets(problem, plan.sizes is not None, plan.indicators)
        self.shapes = {name: problem.sites[name].shape for name in targets}
        self.data_shapes, self.data_domains = data_shapes(problem), data_domains(problem)
        self._costs = {name: order_statistic_cost(problem, name) for name in problem.data_sites}
        latents = [site.name for site in problem.program.of_kind("latent")]
        nuisance = {site.name for site in local_sites(problem.program)} - set(targets)
        needed = set(targets).union(*(problem.sites[name].parents for name in targets))
        self._sampler = Sampler(
            problem,
            tuple(dict.fromkeys([*targets, *latents, *(s.name for s in problem.program.of_kind("data"))])),
            # Its own stream, so that ts.simulate with the same seed gives data that training has not seen.
            entropy(plan.seed, 1),
            proposal=plan.proposal,
            repeats=plan.repeats,
            shared=tuple(n for n in latents if n not in nuisance or n in needed or n in plan.proposal),
        )
        self._sampler = with_varied_starts(self._sampler)
        self.slow = self._sampler.slow

    @functools.cached_property
    def blocks(self) -> list[Block]:  # type: ignore[override]
        return model_blocks(self.problem, list(self.shapes), lambda: self.sample)

    def claim(self, cache: Cache) -> None:
        """Refuse a cache that holds other draws than these."""
        plan = self.plan
        require_model(cache, self.problem, plan.seed)
        proposal = {
            name: distribution_digest(distribution) for name, distribution in sorted(plan.proposal.items())
        }
        design = {"proposal=": proposal or None, "repeats=": plan.repeats, "sizes=": plan.sizes}
        require_facts(cache, "design", design | {"targets=": list(self.shapes)})

    def stream(self, cache: Cache) -> Stream:
        facts = ["summaries", self._sampler.entropy]
        return cache.stream(facts, self._sampler.given, ("model", "seed", "design", "summary"))

    def first(self, count: int) -> Chunk:
        if not self.slow:
            return super().first(count)
        count, done = min(count, self.plan.limit or SLOW_FIRST), length(self.kept) if self.kept else 0
        parts = [self.kept] if self.kept else []
        work = whole_draws(self._sampler, self._sampler.chunk_size(2**30), ("design",))
        with progress("Simulating", count - done, "data sets") as bar:
            for chunk in self.plan.runner.run(work, done, count):
                parts.append(chunk)
                bar.update(length(chunk))
        self.kept = joined(parts)
        return cut(self.kept, slice(count))

    def sampler(self, ranks: Ranks) -> Sampler:
        light = all(site in ranks and self._costs[site] == 1 for site in self.data_shapes)
        return replace(self._sampler, ranks=ranks, light=light)

    def grain(self, ranks: Ranks) -> int:
        return 1 if self.slow else self.sampler(ranks).chunk_size(2**30)

    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        sampler = replace(self.sampler(ranks), on_device=tuple(self.data_shapes.keys() - ranks.keys()))
        return sampler.chunks(start, stop, sampler.chunk_size(2**30))

    def prior_draws(self, names: tuple[str, ...], count: int) -> Chunk:
        return joined(replace(self._sampler, names=names).chunks(0, count))

    def near(self, given: Mapping[str, np.ndarray], shapes: dict[str, tuple[int, ...]], stream: int) -> Self:
        source = copy(self)
        source.shapes, source.plan = shapes, self.plan  # copy() leaves the runner out, as for a worker
        names = tuple(dict.fromkeys([*shapes, *self.data_shapes]))
        source._sampler = replace(self._sampler, names=names, given=given, entropy=stream, proposal={})
        return source

    def cost(self, site: str, statistics: int | None) -> int:
        if statistics is not None:
            return 2 * statistics * (self._costs[site] or 1)
        # Beyond a few values for each one drawn, a footprint is a matrix to factorise or many categories.
        sites = (
            self.problem.sites[name]
            for name in self.problem.program.ancestors([site], self.data_shapes.keys() - {site})
        )
        return (
            super().cost(site, None)
            + sum(max(latent.footprint - 8 * latent.size, 0) for latent in sites) // 8
        )

    def shortcuts(self, wanted: Ranks) -> Ranks:
        return {
            site: (size, ranks)
            for site, (size, ranks) in wanted.items()
            if (cost := self._costs[site]) and cost * len(ranks) <= size
        }

    def is_smooth(self, block: Block) -> bool:
        site = self.problem.sites[block.sites[0]]
        return len(block.sites) == 1 and self._costs[site.name] is not None and not site.has_atoms

    def mean_curves(self, block: Block) -> np.ndarray | None:
        return None if self.slow else mean_curves(self.problem, self.first, block)


class RecordedSource(Source):
    """Given pairs. A model, if there is one, says what the data are like."""

    def __init__(self, pairs: Simulations, plan: SimulationPlan, problem: Problem | None = None):
        self.problem, self.plan, repeats = problem and generative(problem), plan, plan.repeats
        self.available = len(pairs) // repeats * repeats
        self._model = model = (
            None if problem is None else ModelSource(problem, replace(plan, repeats=1, limit=None))
        )
        self._arrays = pairs.params | pairs.data
        if shared := pairs.params.keys() & pairs.data.keys():
            raise DataError(f"{min(shared)!r} names both a parameter and data. Give them different names.")
        # Recorded pairs often come sorted, and the held-out ones must be like the rest.
        self._draws = generator(plan.seed, 2).permutation(len(pairs) // repeats)
        # The later ones only join sums and random batches, and a file is read fastest in order.
        self._draws[_SHUFFLED : plan.limit and plan.limit // repeats].sort()
        if model is None:
            self.shapes = {name: values.shape[1:] for name, values in pairs.params.items()}
            self.data_shapes = {name: values.shape[1:] for name, values in pairs.data.items()}
            self.blocks, self.data_domains = recorded_blocks(self.sample, pairs.data)
            return
        self.shapes, self.data_shapes, self.data_domains = model.shapes, model.data_shapes, model.data_domains
        for name, shape in (self.shapes | self.data_shapes).items():
            if name not in self._arrays or self._arrays[name].shape[1:] != shape:
                raise DataError(
                    f"simulations= must hold site {name!r} with shape {shape} for each draw, but it holds "
                    f"{pairs!r}. Make them with ts.simulate from this problem."
                )
        opaque = all(model.problem.sites[name].family is BlackBox for name in self.data_shapes)
        self.blocks = (
            model_blocks(model.problem, list(self.shapes), lambda: self.sample) if opaque else model.blocks
        )

    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        step = int(np.clip(2**20 // self.data_size, 1, 2**14))
        for first in range(start, stop, step):
            draws, copies = np.divmod(np.arange(first, min(first + step, stop)), self.plan.repeats)
            rows = self._draws[draws] * self.plan.repeats + copies
            yield {name: as_numbers(self._arrays[name][rows]) for name in self.shapes | self.data_shapes}  # type: ignore[misc]

    def is_smooth(self, block: Block) -> bool:
        return self._model is not None and self._model.is_smooth(block)

    def mean_curves(self, block: Block) -> np.ndarray | None:
        return None if self._model is None else self._model.mean_curves(block)


def _require_proposal(proposal: Mapping[str, Any], problem: Problem) -> None:
    latents = [site.name for site in problem.program.latents]
    if not isinstance(proposal, Mapping):
        raise TypeError(f"proposal= maps latent sites, here any of {latents}, to NumPyro distributions.")
    for name, distribution in proposal.items():
        if name not in latents:
            raise ModelError(f"proposal= names {name!r}, which is not a latent site. Choose from {latents}.")
        shape = problem.sites[name].shape
        if not isinstance(distribution, dist.Distribution) or not (
            len(distribution.shape()) <= len(shape)
            and all(a in (1, b) for a, b in zip(distribution.shape()[::-1], shape[::-1], strict=False))
        ):
            raise ModelError(
                f"The proposal for site {name!r} must be a NumPyro distribution of shape {shape}."
            )
