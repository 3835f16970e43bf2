"""Reduces a source's pairs to training examples, one chunk at a time."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ts_ppl._core.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl._core.labels import Shapes, unflatten
from ts_ppl._core.limits import require_memory
from ts_ppl._core.progress import progress
from ts_ppl.losses import Loss
from ts_ppl.regressors.algebra import Scaler
from ts_ppl.regressors.base import Examples, Inputs, Task
from ts_ppl.simulation.chunking import Chunk, cut, length, regrouped
from ts_ppl.summaries.base import Applied
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.reduction import Reduction
from ts_ppl.two_stage.sources import SLOW_FULL, Source

Weight = Callable[[Mapping[str, Any]], Any]
_WARN_DROPPED, _MOST_DROPPED = 0.005, 0.1
_VALUE_BUDGET = 1.4e8
_BLOCK, MOST_STREAMED = 4096, 500_000_000


def require_room(count: int, width: int) -> None:
    """For holding ``count`` examples of ``width`` numbers, and fitting them."""
    remedy = f"Lower num_simulations. Linear() under Bayes risk streams up to {MOST_STREAMED:,}."
    require_memory(24 * count * width, f"Training on {count:,} simulations", remedy)


class Collector:
    """Summarises as many of a source's pairs as are asked for. ``count`` of them have been used so far."""

    def __init__(
        self, source: Source, first_stage: FirstStage, weight: Weight | None = None, repeats: int = 1
    ):
        self.source, self.first_stage, self.weight, self.repeats = source, first_stage, weight, repeats
        self.ranks = source.shortcuts(first_stage)
        self.count = self.dropped = 0
        self.names: list[str] = []
        self._arrays: list[np.ndarray] = []
        self._reduction = Reduction(source, first_stage, self.ranks)
        self._widths: set[int] = set()
        self._first_dropped = np.zeros(0)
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
        if self.dropped > _WARN_DROPPED * self.count:
            warnings.warn(self._dropped_message(), ReliabilityWarning, stacklevel=3)

    def _dropped_message(self) -> str:
        example = ", ".join(
            f"{n}={np.round(v, 4)}" for n, v in unflatten(self._first_dropped, self.source.shapes).items()
        )
        return (
            f"{self.dropped:,} of {self.count:,} simulations gave NaN or infinite values at site "
            f"{next(iter(self.source.data_shapes))!r} or in its summary, the first at {example}. "
            "Dropping them "
            "changes the prior. Narrow the priors, or guard the model and the summary against overflow."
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
            yield from map(
                self._encoded, regrouped(watched(self._reduction.of_one_width(run, self._widths)), size)
            )

    def _encoded(self, chunk: Chunk) -> list[np.ndarray]:
        summaries = [np.ascontiguousarray(chunk[str(i)]) for i in range(len(chunk) - 1)]
        self.names = self.names or self.first_stage.names(summaries)
        return [*self.first_stage.encode(summaries), np.ascontiguousarray(chunk["targets"])]

    def _usable(self, arrays: list[np.ndarray]) -> Examples:
        """Counts these pairs, and keeps the finite ones. A draw's repeats stay or go together."""
        *inputs, targets = arrays
        finite, is_first = Inputs(*inputs).finite() & np.isfinite(targets).all(1), not self.count
        if not self.dropped:
            self._first_dropped = targets[finite.argmin()]
        self.count, self.dropped = self.count + len(finite), self.dropped + int((~finite).sum())
        if self.dropped > _MOST_DROPPED * self.count:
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

    @cached_property
    def _compiled_weight(self) -> Weight:
        return jax.jit(jax.vmap(self.weight))

    def _weights(self, targets: np.ndarray, is_first: bool) -> np.ndarray:
        assert self.weight is not None
        params = unflatten(targets, self.source.shapes)
        with jax.enable_x64(True):
            try:
                weights = np.asarray(self._compiled_weight(params), float)
            except TypeError:  # it is written in plain NumPy
                weights = np.array(
                    [self.weight({n: v[i] for n, v in params.items()}) for i in range(len(targets))], float
                )
        if weights.shape != (len(targets),) or not (
            np.isfinite(weights).all() and weights.min() >= 0 and (weights.any() or not is_first)
        ):
            raise ModelError(
                f"weight= must map a dict of the parameters {list(params)} to one finite, non-negative "
                "number, which is positive for some draws."
            )
        return weights


def make_task(
    examples: Examples,
    shapes: Shapes,
    low: np.ndarray,
    high: np.ndarray,
    loss: Loss,
    seed: int,
    repeats: int = 1,
) -> Task:
    """Hold out a share of the examples: a fifth of a few, and 8,192 of many."""
    if len(examples) < 25:
        raise ModelError(
            f"Only {len(examples)} simulations are usable. Raise num_simulations, or widen weight=."
        )
    if not len(Scaler.fit(examples.inputs.core).columns):
        raise ModelError(
            "The summary is the same for every simulation, so it teaches nothing. Choose another."
        )
    count = len(examples)
    held = (
        max(int(min(count / 5, max(count / 10, 1000), 8192) if count < 40_000 else 8192) // repeats, 1)
        * repeats
    )
    training, held_out = examples.take(slice(held, None)), examples.take(slice(held))
    return Task(training, held_out, shapes, low, high, loss, seed, repeats)
