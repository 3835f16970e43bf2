"""Training examples whose sample sizes spread over a range."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, Self

import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_memory
from ts_ppl._core.seeds import entropy
from ts_ppl.model.requirements import or_posterior
from ts_ppl.model.resizing import site_that_reads_size
from ts_ppl.model.rows import local_sites
from ts_ppl.simulation.cache import Cache, Stream
from ts_ppl.simulation.chunking import Chunk, joined, spans
from ts_ppl.simulation.sampler import Sampler, uniform_order_statistics
from ts_ppl.summaries.block import SIZE, Block, Ranks, Sizes, nominal_size
from ts_ppl.two_stage.sources import ModelSource, RecordedSource, SimulationPlan, Source

_DISTINCT, _RUN = 64, 64
_CHUNK_VALUES = 2**21
_LARGEST_PROBE = 2**20


def checked_sizes(sizes: Any) -> Sizes:
    ends = tuple(sizes) if isinstance(sizes, Sequence | np.ndarray) else ()
    if len(ends) != 2 or not all(isinstance(n, Integral) for n in ends) or not 2 <= ends[0] <= ends[1]:
        raise ValueError(f"sizes must be (low, high), whole numbers with 2 <= low <= high, not {sizes!r}.")
    return int(ends[0]), int(ends[1])


def sizes_of(numbers: np.ndarray, sizes: Sizes) -> np.ndarray:
    """The sample size of each numbered draw: log-uniform, with extra weight on the ends, most on the low one.

    Runs of draws share a size, so that they can be summarised together. The first runs are short, so that
    even a few draws cover the range.
    """
    runs = np.where(numbers < 4096, numbers // 8, 448 + numbers // _RUN)
    share = np.clip(runs * (5**0.5 - 1) / 2 % 1 * 1.13 - 0.1, 0, 1)
    low, high = sizes
    return np.round(low * (high / low) ** (np.round(share * _DISTINCT) / _DISTINCT)).astype(int)


def _runs(start: int, stop: int, sizes: Sizes) -> Iterator[tuple[int, int, int]]:
    """The first draw, the end and the sample size of each stretch of one size and of bounded memory."""
    for base, end in spans(start, stop, _RUN):
        each = sizes_of(np.arange(base, end), sizes)
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(each)) + 1).tolist(), len(each)]):
            step = max(_CHUNK_VALUES // int(each[first]), 1)
            for i in range(first, last, step):
                yield base + i, base + min(i + step, last), int(each[first])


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
    """The pairs of an i.i.d. source, each at a sample size of its own, which chunks hold under ``SIZE``."""

    def __init__(self, source: Source, sizes: Sizes):
        self._source, self.sizes = source, sizes
        self.problem, self.plan, self.slow = source.problem, source.plan, source.slow
        self.available, self.shapes = source.available, source.shapes
        self.data_shapes, self.data_domains = source.data_shapes, source.data_domains
        self._rows, self._local = _common_rows(source), _local_sites(source, sizes)
        self.blocks = [replace(b, rows=b.rows // self._rows * nominal_size(sizes)) for b in source.blocks]
        if source.available and self._rows < sizes[1]:
            raise DataError(
                f"The recorded data sets have {self._rows} rows, too few for sizes up to {sizes[1]}. "
                "Lower sizes=, or record larger ones."
            )

    def first(self, count: int) -> Chunk:
        return self._source.first(count)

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
        if statistics is not None:
            return 2 * self._source.cost(site, statistics)
        copies = np.ceil(sizes_of(np.arange(4096), self.sizes) / self._rows).mean()
        return int(copies * self._source.cost(site, None))

    def shortcuts(self, wanted: Ranks) -> Ranks:
        if (ranks := self._source.shortcuts(wanted)).keys() == self.data_shapes.keys():
            return ranks
        size = 8 * self.sizes[1] * self.data_size / self._rows
        require_memory(8 * size, f"One data set of {self.sizes[1]:,} rows", "Lower the upper end of sizes=.")
        return {}

    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        if ranks:
            yield from self._quantiles(start, stop, ranks)
            return
        draw = self._cut if isinstance(self._source, RecordedSource) else self._joined
        for first, last, size in _runs(start, stop, self.sizes):
            yield draw(first, last, size) | {SIZE: np.full(last - first, size)}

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

    def _cut(self, first: int, last: int, size: int) -> Chunk:
        pairs = joined(self._source.chunks(first, last, {}))
        return {
            name: values[:, :size] if name in self.data_shapes else values for name, values in pairs.items()
        }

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
        )
        drawn = joined(rows.chunks(0, (last - first) * copies, rows.chunk_size(2**13 // self._rows)))
        return chunk | {s: v.reshape(last - first, -1, *v.shape[2:])[:, :size] for s, v in drawn.items()}


def _instead(source: Source) -> str:
    return f"Leave sizes= out{or_posterior(source.problem)}."


def _common_rows(source: Source) -> int:
    """The number of rows that all the data sites share."""
    lengths = {shape[0] if shape else 1 for shape in source.data_shapes.values()}
    site = next(iter(source.data_shapes))
    if lengths == {1}:
        raise ModelError(f"sizes= needs to see the rows of site {site!r}. Bind the model to several of them.")
    if len(lengths) > 1:
        raise ModelError(
            f"sizes= needs one number of rows, but the data are {source.data_shapes}. {_instead(source)}"
        )
    for block in source.blocks:
        causes = {"design": "differ in their covariates or limits", "series": "depend on one another"}
        cause = "are partly masked" if block.keep is not None else causes.get(block.kind)
        if cause or block.kind != "iid" or block.stacked:
            raise ModelError(
                f"sizes= needs i.i.d. data, but the rows of site {block.sites[0]!r} "
                f"{cause or 'are not known to be so'}. {_instead(source)}"
            )
    return lengths.pop()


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
    if site := site_that_reads_size(problem, sorted(probes), lambda: model.first(4), by_row, source.shapes):
        remedy = (
            _instead(source)
            if problem.sites[site].sampled
            else "Leave it out of targets=, and compute it afterwards."
        )
        raise ModelError(f"Site {site!r} depends on the number of rows, so sizes= cannot vary it. {remedy}")
    return local
