"""Training examples whose sample sizes spread over a range."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_memory
from ts_ppl._core.seeds import entropy
from ts_ppl.model.generative import data_shapes, generative, leads
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import or_posterior
from ts_ppl.model.resizing import resized, site_that_reads_size, size_groups
from ts_ppl.model.rows import local_sites
from ts_ppl.simulation.cache import Cache, Stream
from ts_ppl.simulation.chunking import Chunk, cut, joined, spans
from ts_ppl.simulation.first_values import with_varied_starts
from ts_ppl.simulation.sampler import Sampler, uniform_order_statistics
from ts_ppl.summaries.block import SIZE, Block, Ranks, Sizes, nominal_size
from ts_ppl.two_stage.reader import has_covariates
from ts_ppl.two_stage.sources import ModelSource, RecordedSource, SimulationPlan, Source

_DISTINCT, _RUN = 64, 64
_CHUNK_VALUES = 2**21
_LARGEST_PROBE = 2**20
_ROOTS = (5, 2, 3, 7, 11, 13, 17, 19)  # their multiples fill the unit cube evenly
_SHORTEST_SERIES, _SHORTEST_RUNG = 24, 256
# Their rows are one event, and its first rows have the same family.
_NESTED = (dist.GaussianRandomWalk, dist.MultivariateNormal)


def checked_sizes(sizes: Any) -> Sizes:
    ends = tuple(sizes) if isinstance(sizes, Sequence | np.ndarray) else ()
    if len(ends) != 2 or not all(isinstance(n, Integral) for n in ends) or not 2 <= ends[0] <= ends[1]:
        raise ValueError(f"sizes must be (low, high), whole numbers with 2 <= low <= high, not {sizes!r}.")
    return int(ends[0]), int(ends[1])


def sizes_of(numbers: np.ndarray, sizes: Sizes, group: int = 0) -> np.ndarray:
    """The sample size of each numbered draw: log-uniform, with extra weight on the ends, most on the low one.

    Runs of draws share a size, so that they can be summarised together. The first runs are short, so that
    even a few draws cover the range. Each ``group`` of sites has its own sequence.
    """
    runs = np.where(numbers < 4096, numbers // 8, 448 + numbers // _RUN)
    turns = runs * _ROOTS[group] ** 0.5 if group else runs * (5**0.5 - 1) / 2
    share = np.clip(turns % 1 * 1.13 - 0.1, 0, 1)
    low, high = sizes
    return np.round(low * (high / low) ** (np.round(share * _DISTINCT) / _DISTINCT)).astype(int)


def _lengths(start: int, stop: int, sizes: Sizes, groups: int) -> np.ndarray:
    return np.column_stack([sizes_of(np.arange(start, stop), sizes, group) for group in range(groups)])


def _runs(start: int, stop: int, sizes: Sizes, groups: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """The first draw, the end and the groups' sizes of each stretch of one shape and of bounded memory."""
    for base, end in spans(start, stop, _RUN):
        each = _lengths(base, end, sizes, groups)
        changes = np.flatnonzero(np.diff(each, axis=0).any(1)) + 1
        for first, last in pairwise([0, *changes.tolist(), len(each)]):
            step = max(_CHUNK_VALUES // int(each[first].sum()), 1)
            for i in range(first, last, step):
                yield base + i, base + min(i + step, last), each[first]


@dataclass(frozen=True, eq=False)
class _NeighbourSampler(Sampler):
    """In place of a sample, the order statistics on either side of each level, at each draw's own size.

    The levels are those of ``ranks`` in a sample of the nominal size.
    """

    sizes: Sizes = (2, 2)

    def positions(self, ranks: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's size, and the fractional ranks of the levels in it."""
        each = sizes_of(numbers, self.sizes)[:, None]
        return each, ranks * (each - 1) / (nominal_size(self.sizes) - 1)

    def _block(
        self, rng: np.random.Generator, size: int, ranks: np.ndarray, numbers: np.ndarray
    ) -> np.ndarray:
        each, positions = self.positions(ranks, numbers)
        wanted = np.hstack([np.floor(positions), np.ceil(positions)])
        order = wanted.argsort(1)
        statistics = uniform_order_statistics(rng, each, np.take_along_axis(wanted, order, 1))
        np.put_along_axis(wanted, order, statistics, 1)
        return wanted


class SizedSource(Source):
    """The pairs of a source, each at sample sizes of its own, which chunks hold under ``SIZE``.

    I.i.d. rows of one length are drawn as several data sets of the bound size. Any other data are the first
    rows of a longer data set, from one of a few rungs: the model at sizes a factor of four apart.
    """

    def __init__(self, source: Source, sizes: Sizes):
        self._source, self.sizes = source, sizes
        self.problem, self.plan, self.slow = source.problem, source.plan, source.slow
        self.available, self.shapes = source.available, source.shapes
        self.data_shapes, self.data_domains = source.data_shapes, source.data_domains
        self._groups = _groups(source, sizes)
        self._rows, self._local = self.data_shapes[self._groups[0][0]][0], _local_sites(source, sizes)
        shortest = min(self.data_shapes[group[0]][0] for group in self._groups)
        if source.available and shortest < sizes[1]:
            raise DataError(
                f"The recorded data sets have {shortest} rows, too few for sizes up to {sizes[1]}. "
                "Lower sizes=, or record larger ones."
            )
        joins = self._groups == [tuple(self.data_shapes)] and all(b.kind == "iid" for b in source.blocks)
        self._rungs = _rungs(source, sizes) if isinstance(source, ModelSource) and not joins else {}
        self.blocks = [self._at_any_size(block) for block in source.blocks]

    def _at_any_size(self, block: Block) -> Block:
        """A series keeps the length of the ``first`` pairs, on which its summaries are chosen."""
        if block.kind == "iid":
            copies = block.rows // self.data_shapes[block.sites[0]][0]
            return replace(block, rows=copies * nominal_size(self.sizes))
        if block.kind == "plain":
            return block
        rows = min(self._rungs, default=block.rows)
        return replace(block, rows=rows, design=None, dispersion=None, precision=None, covariance=None)

    def _rung(self, size: int) -> Sampler:
        assert isinstance(self._source, ModelSource)
        problem, starts = self._rungs[min(rung for rung in self._rungs if rung >= size)]
        names = tuple(dict.fromkeys([*self.shapes, *self.data_shapes]))
        return replace(self._source.sampler({}), problem=problem, names=names, starts=starts)

    def first(self, count: int) -> Chunk:
        if not self._rungs:
            return self._source.first(count)
        return joined(
            self._rung(0).chunks(
                0, min(count, self.plan.limit or count) if self.slow else count, self._batch(0)
            )
        )

    def _batch(self, size: int) -> int:
        return self._rung(size).chunk_size(_RUN)

    def grain(self, ranks: Ranks) -> int:
        if self.slow:
            return 1
        return self._source.grain(ranks) if ranks else _RUN

    def stream(self, cache: Cache) -> Stream:
        return self._source.stream(cache)

    def prior_draws(self, names: tuple[str, ...], count: int) -> Chunk:
        return self._source.prior_draws(names, count)

    def near(self, given: Mapping[str, np.ndarray], shapes: dict[str, tuple[int, ...]], stream: int) -> Self:
        source = copy(self)
        source._source, source.shapes, source.plan = (
            self._source.near(given, shapes, stream),
            shapes,
            self.plan,
        )
        return source

    def is_smooth(self, block: Block) -> bool:
        return self._source.is_smooth(block)

    def cost(self, site: str, statistics: int | None) -> int:
        if not any(site in group for group in self._groups):
            return self._source.cost(site, None)
        if self._rungs:
            return (
                self._source.cost(site, None)
                * int(_lengths(0, 4096, self.sizes, 1).mean())
                // self.data_shapes[site][0]
            )
        if statistics is not None:
            return 2 * self._source.cost(site, statistics)
        copies = np.ceil(sizes_of(np.arange(4096), self.sizes) / self._rows).mean()
        return int(copies * self._source.cost(site, None))

    def shortcuts(self, wanted: Ranks) -> Ranks:
        if not self._rungs and (ranks := self._source.shortcuts(wanted)).keys() == self.data_shapes.keys():
            return ranks
        size = 8 * self.sizes[1] * self.data_size / self._rows
        require_memory(8 * size, f"One data set of {self.sizes[1]:,} rows", "Lower the upper end of sizes=.")
        return {}

    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        if ranks:
            yield from self._quantiles(start, stop, ranks)
            return
        if self._rungs:
            for span in spans(start, stop, _RUN):
                yield from self._from_rung(*span)
            return
        for first, last, lengths in _runs(start, stop, self.sizes, len(self._groups)):
            if isinstance(self._source, RecordedSource):
                yield self._cut(joined(self._source.chunks(first, last, {})), lengths)
            else:
                yield self._joined(first, last, int(lengths[0])) | {SIZE: np.full(last - first, lengths[0])}

    def _from_rung(self, start: int, stop: int) -> Iterator[Chunk]:
        """The rung follows from the whole run, so that a draw does not depend on the range asked for."""
        base, groups = start - start % _RUN, len(self._groups)
        longest = int(_lengths(base, base + _RUN, self.sizes, groups).max())
        pairs = joined(self._rung(longest).chunks(start, stop, self._batch(longest)))
        for first, last, lengths in _runs(start, stop, self.sizes, groups):
            yield self._cut(cut(pairs, slice(first - start, last - start)), lengths)

    def _quantiles(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        """Interpolated quantiles, which stand in for the order statistics of a sample of the nominal size."""
        assert isinstance(self._source, ModelSource)
        sampler = _NeighbourSampler(**vars(self._source.sampler(ranks)), sizes=self.sizes)
        for chunk in sampler.chunks(start, stop, sampler.chunk_size(2**30)):
            numbers = np.arange(start, start := start + len(chunk[next(iter(ranks))]))
            for site, (_, nominal_ranks) in ranks.items():
                below, above = np.split(chunk[site], 2, axis=1)
                chunk[site] = below + sampler.positions(nominal_ranks, numbers)[1] % 1 * (above - below)
            yield chunk | {SIZE: sizes_of(numbers, self.sizes)}

    def _cut(self, pairs: Chunk, lengths: np.ndarray) -> Chunk:
        groups = zip(self._groups, lengths.tolist(), strict=True)
        data = {site: pairs[site][:, :length] for group, length in groups for site in group}
        return pairs | data | {SIZE: np.tile(lengths, (len(data[self._groups[0][0]]), 1))}

    def _joined(self, first: int, last: int, size: int) -> Chunk:
        """Data sets of the bound size, drawn with the same parameters, joined end to end and cut."""
        assert isinstance(self._source, ModelSource)
        sampler, copies = self._source.sampler({}), -(-size // self._rows)
        latents = self._source.problem.program.of_kind("latent")
        shared = [site.name for site in latents if site.name not in self._local]
        parameters = replace(sampler, names=tuple(dict.fromkeys([*self.shapes, *shared])))
        chunk = joined(parameters.chunks(first, last, 64))
        rows = Sampler(
            self._source.problem,
            tuple(self.data_shapes),
            # Each number of copies has a stream, in which each draw owns a range of key numbers.
            entropy(self.plan.seed, 9, copies) + first * copies,
            given={name: np.repeat(chunk[name], copies, axis=0) for name in shared},
            starts=sampler.starts,
        )
        drawn = joined(rows.chunks(0, (last - first) * copies, rows.chunk_size(2**13 // self._rows)))
        return chunk | {s: v.reshape(last - first, -1, *v.shape[2:])[:, :size] for s, v in drawn.items()}


def _instead(source: Source) -> str:
    return f"Leave sizes= out{or_posterior(source.problem)}."


def _why_fixed(source: Source, block: Block) -> str | None:
    """Why a block cannot have another number of rows, as a clause about them."""
    problem = source.problem
    if block.keep is not None:
        return "are partly masked"
    if block.stacked or block.kind == "plain":
        return "are not known to be either"
    if block.kind == "iid":
        return None
    if block.kind == "design" or (problem and has_covariates(problem)):
        return "differ in their covariates or limits"
    if problem is None or problem.program.recording.opaque:
        return "depend on one another in code that is not traced, so a shorter series may be unlike its start"
    for site in [*map(problem.sites.__getitem__, block.sites), *local_sites(problem.program)]:
        if site.noisy or (site.sampled and site.event_dim == len(site.shape) and site.family not in _NESTED):
            return (
                f"depend on one another through site {site.name!r}, whose first rows may depend on its length"
            )
    if any(end.shape[-1:] > (1,) for end in (block.domain.low, block.domain.high)):
        return "differ in their limits"
    return None


def _groups(source: Source, sizes: Sizes) -> list[tuple[str, ...]]:
    """The data sites whose rows vary in number, by those that share it."""
    groups, site = size_groups(source.data_shapes), next(iter(source.data_shapes))
    if not groups:
        raise ModelError(f"sizes= needs to see the rows of site {site!r}. Bind the model to several of them.")
    if len(groups) > len(_ROOTS):
        raise ModelError(
            f"sizes= varies up to {len(_ROOTS)} lengths, and the data have {len(groups)}. {_instead(source)}"
        )
    for block in source.blocks:
        if block.kind == "plain" and source.data_shapes[block.sites[0]][:1] <= (1,):
            continue
        if cause := _why_fixed(source, block):
            raise ModelError(
                f"sizes= needs i.i.d. data or a series, but the rows of site {block.sites[0]!r} {cause}. "
                f"{_instead(source)}"
            )
        if block.kind == "series" and sizes[0] < _SHORTEST_SERIES:
            raise ModelError(
                f"The summaries of a series such as site {block.sites[0]!r} need {_SHORTEST_SERIES} rows. "
                "Raise the lower end of sizes=, and train for each shorter length by itself."
            )
    return groups


def _resized(problem: Problem, size: int, group: Sequence[str] = ()) -> Problem | None:
    """With ``size`` rows of data, first values included, at a group's sites, or at all that have rows."""
    rows = {name: shape[0] for name, shape in data_shapes(problem).items() if shape[:1] > (1,)}
    rows |= dict.fromkeys(group or rows, size)
    return resized(problem, {name: count - leads(problem).get(name, 0) for name, count in rows.items()})


def _rungs(source: ModelSource, sizes: Sizes) -> dict[int, tuple[Problem, Mapping[str, np.ndarray]]]:
    """By size, the problem and its pool of first values."""
    lengths = [sizes[1]]
    while lengths[-1] // 4 >= max(sizes[0], _SHORTEST_RUNG):
        lengths.append(lengths[-1] // 4)
    groups = size_groups(source.data_shapes)
    alone = [_resized(source.problem, sizes[1] + 1, group) for group in groups] if groups[1:] else []
    problems = [_resized(source.problem, length) for length in lengths]
    if None in alone or None in problems:
        raise ModelError(
            f"sizes= finds no argument that sets the length of each of the data {source.data_shapes} by "
            f"itself. Pass each as an array of its own, or leave sizes= out."
        )
    rungs = {
        length: generative(problem) for length, problem in zip(lengths, problems, strict=True) if problem
    }
    names = tuple(dict.fromkeys([*source.shapes, *source.data_shapes]))
    shortest = replace(source.sampler({}), problem=rungs[lengths[-1]], names=names)
    starts = with_varied_starts(shortest, shortest.chunk_size(_RUN)).starts
    return {length: (problem, starts) for length, problem in rungs.items()}


def _local_sites(source: Source, sizes: Sizes) -> set[str]:
    """The sites with one entry per row. Nothing else may depend on the number of rows."""
    problem = source.problem
    if problem is None:
        return set()
    local = {site.name for site in local_sites(problem.program)}
    for name in source.shapes:
        if local & {name, *problem.sites[name].parents}:
            raise ModelError(
                f"Target {name!r} has, or reads, one value per row, so it changes with the sample size. "
                "Name the others with @ts.simulator(targets=[...]), or leave sizes= out."
            )
    by_row = {*local, *problem.data_sites}
    model = (
        source if isinstance(source, ModelSource) else ModelSource(problem, SimulationPlan(source.plan.seed))
    )
    probes = {*(min(size, _LARGEST_PROBE) for size in sizes), 2 * min(sizes[0], _LARGEST_PROBE) + 1}
    others = filter(None, (_resized(problem, size) for size in sorted(probes)))
    if site := site_that_reads_size(problem, others, lambda: model.first(4), by_row, source.shapes):
        remedy = (
            _instead(source)
            if problem.sites[site].sampled
            else "Leave it out of targets=, and compute it afterwards."
        )
        raise ModelError(f"Site {site!r} depends on the number of rows, so sizes= cannot vary it. {remedy}")
    return local
