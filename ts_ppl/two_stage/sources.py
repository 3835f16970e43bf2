"""Where training examples come from: a model that is simulated on demand, or recorded pairs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from ts_ppl.domain import Domain
from ts_ppl.errors import DataError, ModelError
from ts_ppl.labels import flatten
from ts_ppl.model.data_arguments import reads_data
from ts_ppl.model.obstacles import require_simulation
from ts_ppl.model.problem import Problem
from ts_ppl.model.roles import local_sites
from ts_ppl.model.sites import bounds
from ts_ppl.model.structure import law_facts
from ts_ppl.seeds import entropy, generator
from ts_ppl.simulation import Simulations
from ts_ppl.simulation.sampler import Chunk, Sampler, order_statistic_cost
from ts_ppl.summaries.base import Context
from ts_ppl.summaries.block import Block, Data
from ts_ppl.two_stage.first_stage import FirstStage, Ranks
from ts_ppl.two_stage.layout import data_masks, model_blocks, recorded_blocks
from ts_ppl.two_stage.score import score_function

_SAMPLE_VALUES = 2**22


def training_targets(problem: Problem, any_size: bool = False) -> tuple[str, ...]:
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
    # With few rows the data are read whole, so their latent values come at no cost.
    few = not any_size and all(problem.sites[name].size <= 32 for name in problem.data_sites)
    local = {site.name for site in local_sites(problem.program) if not few or site.size > 32}
    return tuple(name for name in usable if name not in local) or tuple(usable)


def joined(chunks: Iterator[Chunk]) -> Chunk:
    parts = list(chunks)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Source(ABC):
    """Numbered pairs of parameters and data."""

    problem: Problem | None
    shapes: dict[str, tuple[int, ...]]
    data_shapes: dict[str, tuple[int, ...]]
    data_domains: dict[str, Domain]
    blocks: list[Block]
    proposal: Mapping[str, Any] = MappingProxyType({})
    available: int | None = None
    seed: int

    @abstractmethod
    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        """Pairs ``start`` to ``stop``, with order statistics in place of the sites in ``ranks``."""

    def shortcuts(self, first_stage: FirstStage) -> Ranks:
        """The sites whose order statistics can be had without their samples."""
        return {}

    def supports(self) -> tuple[dict[str, Domain], set[str]]:
        """The known supports of the targets, and the targets for which those are known to be tight."""
        if self.problem is None:
            return {}, set()
        domains = {name: self.problem.domain(name) for name in self.shapes}
        for name in self.proposal.keys() & domains.keys():
            own, (low, high) = domains[name], bounds(self.proposal[name])
            if np.any(low < own.low) or np.any(high > own.high):
                domains[name] = Domain(np.asarray(low, float), np.asarray(high, float), discrete=own.discrete)
        sites = self.problem.sites
        return domains, {
            name for name in domains if sites[name].sampled and not any(sites[name].moving_bounds)
        }

    def is_smooth(self, block: Block) -> bool:
        """Is the block known to hold i.i.d. draws of one continuous distribution?"""
        return False

    def cost(self, site: str, statistics: int | None) -> int:
        """About how many random values one draw of a site takes, whole or as so many order statistics."""
        return int(np.prod(self.data_shapes[site]))

    @property
    def data_size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.data_shapes.values())

    def first(self, count: int) -> Chunk:
        return joined(self.chunks(0, min(count, self.available or count), {}))

    @functools.cached_property
    def sample(self) -> Data:
        return self.first(int(np.clip(_SAMPLE_VALUES // self.data_size, 8, 512)))

    def context(self) -> Context:
        def examples(count: int) -> tuple[np.ndarray, Data]:
            pairs = self.first(count)
            return flatten(pairs, self.shapes), {name: pairs[name] for name in self.data_shapes}

        return Context(
            self.blocks,
            list(self.data_shapes),
            sum(int(np.prod(shape)) for shape in self.shapes.values()),
            lambda: self.sample,
            examples,
            functools.partial(score_function, self.problem, self.seed),
            self.seed,
            data_masks(self.problem) if self.problem else {},
        )


class ModelSource(Source):
    """Fresh simulations of a problem."""

    problem: Problem

    def __init__(
        self,
        problem: Problem,
        seed: int,
        proposal: Mapping[str, Any] | None = None,
        repeats: int = 1,
        any_size: bool = False,
    ):
        require_simulation(problem)
        self.problem, self.seed, self.proposal = problem, seed, _checked(proposal or {}, problem)
        targets = training_targets(problem, any_size)
        self.shapes = {name: problem.sites[name].shape for name in targets}
        self.data_shapes = {name: problem.sites[name].shape for name in problem.data_sites}
        self.data_domains = {name: problem.domain(name) for name in problem.data_sites}
        self._costs = {name: order_statistic_cost(problem, name) for name in problem.data_sites}
        latents = [site.name for site in problem.program.of_kind("latent")]
        nuisance = {site.name for site in local_sites(problem.program)} - set(targets)
        needed = set(targets).union(*(problem.sites[name].parents for name in targets))
        self._sampler = Sampler(
            problem,
            tuple(dict.fromkeys([*targets, *latents, *(s.name for s in problem.program.of_kind("data"))])),
            # Its own stream, so that ts.simulate with the same seed gives data that training has not seen.
            entropy(seed, 1),
            proposal=self.proposal,
            repeats=repeats,
            shared=tuple(n for n in latents if n not in nuisance or n in needed or n in (proposal or {})),
        )
        self.blocks = model_blocks(problem, targets, lambda: self.sample)

    def sampler(self, ranks: Ranks) -> Sampler:
        light = all(site in ranks and self._costs[site] == 1 for site in self.data_shapes)
        return replace(self._sampler, ranks=ranks, light=light)

    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        sampler = self.sampler(ranks)
        return sampler.chunks(start, stop, sampler.chunk_size(2**30))

    def prior_draws(self, names: tuple[str, ...], count: int) -> Chunk:
        return joined(replace(self._sampler, names=names).chunks(0, count))

    def near(self, given: Mapping[str, np.ndarray], shapes: dict[str, tuple[int, ...]], stream: int) -> Self:
        """A source of the sites in ``shapes`` whose draws have the ``given`` latent values, one each."""
        source = copy(self)
        source.shapes = shapes
        names = tuple(dict.fromkeys([*shapes, *self.data_shapes]))
        source._sampler = replace(self._sampler, names=names, given=given, entropy=stream, proposal={})
        return source

    def cost(self, site: str, statistics: int | None) -> int:
        return super().cost(site, None) if statistics is None else 2 * statistics * (self._costs[site] or 1)

    def shortcuts(self, first_stage: FirstStage) -> Ranks:
        return {
            site: (size, ranks)
            for site, (size, ranks) in first_stage.ranks().items()
            if (cost := self._costs[site]) and cost * len(ranks) <= size
        }

    def is_smooth(self, block: Block) -> bool:
        site = self.problem.sites[block.sites[0]]
        return (
            len(block.sites) == 1
            and self._costs[site.name] is not None
            and not law_facts(self.problem, site.name).has_atoms
        )


def _checked(proposal: Mapping[str, Any], problem: Problem) -> Mapping[str, Any]:
    latents = [site.name for site in problem.program.latents]
    if not isinstance(proposal, Mapping):
        raise TypeError(f"proposal= maps latent sites, here any of {latents}, to NumPyro distributions.")
    for name, law in proposal.items():
        if name not in latents:
            raise ModelError(f"proposal= names {name!r}, which is not a latent site. Choose from {latents}.")
        shape = problem.sites[name].shape
        if not isinstance(law, dist.Distribution) or not (
            len(law.shape()) <= len(shape)
            and all(a in (1, b) for a, b in zip(law.shape()[::-1], shape[::-1], strict=False))
        ):
            raise ModelError(
                f"The proposal for site {name!r} must be a NumPyro distribution of shape {shape}."
            )
    return proposal


class RecordedSource(Source):
    """Given pairs. A model, if there is one, says what the data are like."""

    def __init__(self, pairs: Simulations, seed: int, model: ModelSource | None = None, repeats: int = 1):
        self.seed, self.available = seed, len(pairs) // repeats * repeats
        self._model = model
        self._arrays = pairs.params | pairs.data
        if shared := pairs.params.keys() & pairs.data.keys():
            raise DataError(f"{min(shared)!r} names both a parameter and data. Give them different names.")
        # Recorded pairs often come sorted, and the held-out ones must be like the rest.
        draws = generator(seed, 2).permutation(len(pairs) // repeats)
        self._order = (draws[:, None] * repeats + np.arange(repeats)).ravel()
        if model is None:
            self.problem = None
            self.shapes = {name: values.shape[1:] for name, values in pairs.params.items()}
            self.data_shapes = {name: values.shape[1:] for name, values in pairs.data.items()}
            self.blocks, self.data_domains = recorded_blocks(
                {name: self.sample[name] for name in pairs.data}, pairs.data
            )
            return
        self.problem, self.shapes, self.blocks = model.problem, model.shapes, model.blocks
        self.data_shapes, self.data_domains = model.data_shapes, model.data_domains
        for name, shape in (self.shapes | self.data_shapes).items():
            if name not in self._arrays or self._arrays[name].shape[1:] != shape:
                raise DataError(
                    f"simulations= must hold site {name!r} with shape {shape} for each draw, but it holds "
                    f"{pairs!r}. Make them with ts.simulate from this problem."
                )

    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        step = max(2**20 // self.data_size, 1)
        for first in range(start, stop, step):
            rows = self._order[first : min(first + step, stop)]
            yield {name: self._arrays[name][rows] for name in self.shapes | self.data_shapes}

    def is_smooth(self, block: Block) -> bool:
        return self._model is not None and self._model.is_smooth(block)
