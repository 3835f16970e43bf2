"""Reduces a source's pairs to training examples, one chunk at a time."""

import functools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ts_ppl._core.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl._core.labels import flatten, unflatten
from ts_ppl._core.limits import require_memory
from ts_ppl._core.progress import progress
from ts_ppl._jax.frozen import FrozenFunction
from ts_ppl.regressors.base import Examples, Inputs
from ts_ppl.regressors.columns import Scaler
from ts_ppl.simulation.cache import Cache, Record
from ts_ppl.simulation.chunking import Chunk, cut, length, padded, regrouped, spans
from ts_ppl.simulation.runner import Work
from ts_ppl.summaries.base import Applied
from ts_ppl.summaries.block import Ranks
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.sources import SLOW_FULL, Source

Weight = Callable[[Mapping[str, Any]], Any]
_WARN_DROPPED, _MOST_DROPPED = 0.005, 0.1
_VALUE_BUDGET = 1.4e8
_PROBES, _PROBE_VALUES = 8, 2**16
_BLOCK, MOST_STREAMED = 4096, 500_000_000


def require_room(count: int, width: int) -> None:
    """For holding ``count`` examples of ``width`` numbers, and fitting them."""
    remedy = f"Lower num_simulations. Linear() under Bayes risk streams up to {MOST_STREAMED:,}."
    require_memory(24 * count * width, f"Training on {count:,} simulations", remedy)


@dataclass(frozen=True, eq=False)
class Reduction:
    """A source's pairs reduced to summaries, wherever they are drawn. Only those travel and are cached.

    Its chunks hold ``"targets"``, and each summary under its position.
    """

    source: Source
    first_stage: FirstStage
    ranks: Ranks

    def run(self, start: int, stop: int) -> Generator[Chunk, None, None]:
        source = self.source
        if source.kept and (kept := min(length(source.kept), stop)) > start:
            yield from self._reduced([cut(source.kept, slice(start, kept))], start)
            start = kept
        work = Work(
            self,
            source.grain(self.ranks),
            min(source.data_size, 128) + sum(int(np.prod(shape)) for shape in source.shapes.values()),
            source.slow,
            source.stream,
        )
        yield from source.plan.runner.run(work, start, stop)

    def __call__(self, start: int, stop: int) -> Iterator[Chunk]:
        return self.of_one_width(self._reduced(self.source.chunks(start, stop, self.ranks), start))

    def _reduced(self, chunks: Iterable[Chunk], start: int) -> Iterator[Chunk]:
        for chunk in chunks:
            offset, start = start, start + length(chunk)
            if not self.source.slow:
                yield self._summaries(chunk)
                continue
            # A slow source's chunks can be of any size, and the last bits of a summary may depend on it.
            size = 16 if self.source.data_size <= 2**16 else 1
            for span in spans(offset, start, size):
                numbers, rows = padded(*span, size)
                yield cut(self._summaries(cut(chunk, numbers - offset)), rows)

    def _summaries(self, chunk: Chunk) -> Chunk:
        summaries = self.first_stage.summarise(chunk, self.ranks)
        return {str(i): summary for i, summary in enumerate(summaries)} | {
            "targets": flatten(chunk, self.source.shapes)
        }

    def of_one_width(self, chunks: Iterable[Chunk], widths: set[int] | None = None) -> Iterator[Chunk]:
        """The same chunks, unless their widths differ from one another or from the ``widths`` seen before."""
        widths = set() if widths is None else widths
        for chunk in chunks:
            widths.add(sum(values.shape[1] for name, values in chunk.items() if name != "targets"))
            if len(widths) > 1:
                raise ModelError(
                    f"The summary {self.first_stage.description} gives {max(widths)} numbers "
                    f"for some data sets and {min(widths)} for others. Make its length fixed."
                )
            yield chunk


class Collector:
    """Summarises as many of a source's pairs as are asked for. ``count`` of them have been used so far."""

    def __init__(self, source: Source, first_stage: FirstStage, weight: Weight | None = None):
        self.source, self.first_stage, self.weight = source, first_stage, weight
        self.ranks, self.repeats = source.shortcuts(first_stage.ranks()), source.plan.repeats
        self.count = self.dropped = 0
        self.names: list[str] = []
        self._arrays: list[np.ndarray] = []
        self._reduction = Reduction(source, first_stage, self.ranks)
        self._widths: set[int] = set()
        self._first_dropped = np.zeros(0)
        self._frozen_weight = None if weight is None else FrozenFunction(weight, "weight")
        self._weight_unit = 1.0

    @property
    def targets(self) -> np.ndarray:
        """The parameters of every pair that is held, usable or not."""
        return self._arrays[-1]

    @property
    def affordable(self) -> int:
        """How many data sets can be simulated in several seconds, judged by size, not by the clock."""
        if self.source.slow:
            return SLOW_FULL
        sizes = {site: len(ranks) for site, (_, ranks) in self.ranks.items()}
        cost = sum(self.source.cost(site, sizes.get(site)) for site in self.source.data_shapes)
        tables = [part for part in self.first_stage.parts if isinstance(part, Applied)]
        cost += int(sum(part.summary.effort * part.block.rows * part.block.columns for part in tables))
        # An estimator for series of all lengths stands in for several, and gets their simulations.
        if self.source.plan.sizes and any(block.kind == "series" for block in self.source.blocks):
            cost //= 3
        return int(max(_VALUE_BUDGET / cost, 4000 if cost < 1e6 else 1000))

    def examples(self, count: int) -> Examples:
        """The usable ones among the first ``count`` pairs, which are held in memory from now on."""
        done, old = len(self.targets) if self._arrays else 0, self._arrays
        for parts in self._blocks(done, count, hold=True):
            if self._arrays is old:
                self._arrays = [np.empty((count, part.shape[1])) for part in parts]
                for array, earlier in zip(self._arrays, old, strict=False):
                    array[:done] = earlier
            for array, part in zip(self._arrays, parts, strict=True):
                array[done : done + len(part)] = part
            done += len(parts[0])
        self.count = self.dropped = 0
        return self._usable([array[:count] for array in self._arrays])

    def rest(self, count: int) -> Iterator[Examples]:
        """The usable ones among the pairs from the last one used up to ``count``. None is held."""
        for parts in self._blocks(self.count, count, hold=False):
            if len(examples := self._usable(parts)):
                yield examples

    def warn(self) -> None:
        if self._failed_over(_WARN_DROPPED):
            warnings.warn(self._dropped_message(), ReliabilityWarning, stacklevel=3)

    def _failed_over(self, share: float) -> bool:
        """Were more than this share dropped, other than by overflow?

        No real data set overflows, so the posterior of real data is the same without such simulations. One
        that fails where real data could arise takes a part of the prior with it.
        """
        return self.dropped > share * self.count and self.dropped * self._failures > share * self.count

    @functools.cached_property
    def _failures(self) -> float:
        """The share of failures among the unusable pairs, judged from the first few hundred."""
        source = self.source
        pairs = {name: np.asarray(values) for name, values in source.sample.items()}
        shapes = {name: pairs[name].shape[1:] for name in source.data_shapes}
        data, targets = np.abs(flatten(pairs, shapes)), np.abs(flatten(pairs, source.shapes))
        # Overflow is the far end of a range of huge values, whereas a solver that gives up jumps to infinity.
        reaches_far = (np.isfinite(data) & (data > 1e30)).any() or (
            np.isfinite(targets) & (targets > 1e15)
        ).any()
        is_tiny = (targets < 1e-15) & ((targets > 0) & (targets < 1e-15)).any(0)
        is_extreme = is_tiny.any(1) | (reaches_far & ((data > 1e30).any(1) | (targets > 1e15).any(1)))
        first_stage = replace(self.first_stage, sizes=None)
        unusable = ~(first_stage.encode(first_stage.summarise(pairs)).finite() & np.isfinite(targets).all(1))
        return float(1 - is_extreme[unusable].mean()) if unusable.any() else float(not is_extreme.any())

    def _dropped_message(self) -> str:
        example = ", ".join(
            f"{n}={np.round(v, 4)}" for n, v in unflatten(self._first_dropped, self.source.shapes).items()
        )
        return (
            f"{self.dropped:,} of {self.count:,} simulations gave NaN or infinite values at site "
            f"{next(iter(self.source.data_shapes))!r} or in its summary, the first at {example}. "
            "Dropping them changes the prior. Narrow the priors, or mend the model or the summary there."
        )

    def _blocks(self, start: int, stop: int, hold: bool) -> Iterator[list[np.ndarray]]:
        """The inputs and the targets, in blocks that do not depend on how the pairs were drawn."""

        def watched(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
            for i, chunk in enumerate(chunks):
                if hold and not i:
                    require_room(stop, sum(part.shape[1] for part in self._encoded(cut(chunk, slice(1)))))
                bar.update(length(chunk))
                yield chunk

        size = max(_BLOCK // self.repeats, 1) * self.repeats
        run = self._reduction.run(start, stop)
        with progress("Simulating", stop - start, "data sets") as bar, closing(run):
            chunks = watched(self._reduction.of_one_width(run, self._widths))
            yield from map(self._encoded, regrouped(chunks, size))

    def _encoded(self, chunk: Chunk) -> list[np.ndarray]:
        summaries = [np.ascontiguousarray(chunk[str(i)]) for i in range(len(chunk) - 1)]
        self.names = self.names or self.first_stage.names(summaries)
        inputs, targets = self.first_stage.encode(summaries), np.ascontiguousarray(chunk["targets"])
        if directions := self.first_stage.directions:
            targets = directions.unwrapped(targets, inputs.core)
        return [*inputs, targets]

    def _usable(self, arrays: list[np.ndarray]) -> Examples:
        """Counts these pairs, and keeps the finite ones. A draw's repeats stay or go together."""
        *inputs, targets = arrays
        finite, is_first = Inputs(*inputs).finite() & np.isfinite(targets).all(1), not self.count
        if not self.dropped:
            self._first_dropped = targets[finite.argmin()]
        self.count, self.dropped = self.count + len(finite), self.dropped + int((~finite).sum())
        if self._failed_over(_MOST_DROPPED):
            raise (DataError if self.source.available else ModelError)(self._dropped_message())
        keep = np.repeat(finite.reshape(-1, self.repeats).all(1), self.repeats)
        weights = np.ones(len(targets))
        if self.weight is not None and keep.any():
            # Every row is weighed, so that one compiled shape serves all the blocks.
            weights = self._weights(np.where(keep[:, None], targets, targets[keep.argmax()]), is_first)
            keep &= weights > 0
            self._weight_unit = weights[keep].mean() if is_first else self._weight_unit
        examples = Examples(Inputs(*inputs), targets, weights / self._weight_unit)
        return examples if keep.all() else examples.take(keep)

    def _weights(self, targets: np.ndarray, is_first: bool) -> np.ndarray:
        assert self._frozen_weight is not None
        params = unflatten(targets, self.source.shapes)
        weights = np.asarray(self._frozen_weight.map(params), float)
        if weights.shape != (len(targets),) or not (
            np.isfinite(weights).all() and weights.min() >= 0 and (weights.any() or not is_first)
        ):
            raise ModelError(
                f"weight= must map a dict of the parameters {list(params)} to one finite, non-negative "
                "number, which is positive for some draws."
            )
        return weights


def hold_out(examples: Examples, repeats: int = 1) -> tuple[Examples, Examples]:
    """The examples to train on, and those held out: a fifth of a few, and 8,192 of many."""
    if len(examples) < 25:
        raise ModelError(f"Only {len(examples)} simulations are usable. Use more, and widen any weight=.")
    if not len(Scaler.fit(examples.inputs.core).columns):
        raise ModelError(
            "The summary is the same for every simulation, so it teaches nothing. Choose another."
        )
    count = len(examples)
    share = min(count / 5, max(count / 10, 1000)) if count < 40_000 else 8192
    held = max(int(share) // repeats, 1) * repeats
    return examples.take(slice(held, None)), examples.take(slice(held))


def require_summary(cache: Cache, source: Source, first_stage: FirstStage) -> None:
    """A cache knows its summary by the values that it gives for a few stored data sets."""
    parts = first_stage.parts

    def values(data: Chunk) -> list[np.ndarray]:
        return [np.asarray(part.summarise(data)) for part in parts]

    def make() -> Record:
        pairs = source.first(int(np.clip(_PROBE_VALUES // source.data_size, 1, _PROBES)))
        data = {site: pairs[site] for site in source.data_shapes}
        arrays = {f"data {site}": array for site, array in data.items()}
        arrays |= {f"summary {i}": array for i, array in enumerate(values(data))}
        return Record({"description": first_stage.description}, arrays)

    def differs(record: Record) -> str | None:
        how = f"it holds {record.facts['description']}, and {first_stage.description} gives other values"
        data = {site: record.arrays.get(f"data {site}") for site in source.data_shapes}
        count = sum(name.startswith("summary ") for name in record.arrays)
        if count != len(parts) or any(array is None for array in data.values()):
            return how
        for i, current in enumerate(values(data)):  # type: ignore[arg-type]
            stored = record.arrays[f"summary {i}"]
            noise = 1e-9 * np.abs(stored[np.isfinite(stored)]).clip(max=1).max(initial=0)
            if current.shape != stored.shape or not np.allclose(current, stored, 1e-6, noise, equal_nan=True):
                return how
        return None

    cache.require("summary", make, differs)
