"""Reduces a source's pairs to training examples, one chunk at a time."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ts_ppl.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl.labels import Shapes, flatten, unflatten
from ts_ppl.limits import require_memory
from ts_ppl.losses import Loss
from ts_ppl.progress import progress
from ts_ppl.regressors.algebra import Scaler
from ts_ppl.regressors.base import Examples, Inputs, Task
from ts_ppl.summaries.base import Applied
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.sources import Source

Weight = Callable[[Mapping[str, Any]], Any]
_WARN_DROPPED, _MOST_DROPPED = 0.005, 0.1
_VALUE_BUDGET = 1.4e8


class Collector:
    """Summarises as many of a source's pairs as are asked for, and remembers them."""

    def __init__(
        self, source: Source, first_stage: FirstStage, weight: Weight | None = None, repeats: int = 1
    ):
        self.source, self.first_stage, self.weight, self.repeats = source, first_stage, weight, repeats
        self.ranks = source.shortcuts(first_stage)
        self.count = self.dropped = 0
        self.names: list[str] = []
        self._arrays: list[np.ndarray] = []

    @property
    def affordable(self) -> int:
        """How many data sets can be simulated in several seconds, judged by size, not by the clock."""
        sizes = {site: len(ranks) for site, (_, ranks) in self.ranks.items()}
        cost = sum(self.source.cost(site, sizes.get(site)) for site in self.source.data_shapes)
        tables = [part for part in self.first_stage.parts if isinstance(part, Applied)]
        cost += int(sum(part.summary.effort * part.block.rows * part.block.columns for part in tables))
        return int(max(_VALUE_BUDGET / cost, 4000 if cost < 1e6 else 1000))

    def examples(self, count: int) -> Examples:
        """The usable ones among the first ``count`` pairs. A draw's repeats stay or go together."""
        if count > self.count:
            self._extend(count)
        *inputs, targets = (array[:count] for array in self._arrays)
        finite = Inputs(*inputs).finite() & np.isfinite(targets).all(1)
        self.dropped = int(count - finite.sum())
        if self.dropped > _MOST_DROPPED * count:
            raise (DataError if self.source.available else ModelError)(
                self._dropped_message(targets[~finite])
            )
        examples = Examples(Inputs(*inputs), targets, np.ones(count))
        if self.dropped:
            examples = examples.take(np.repeat(finite.reshape(-1, self.repeats).all(1), self.repeats))
        return examples if self.weight is None else self._weighted(examples, self.weight)

    def warn(self) -> None:
        if self.dropped > _WARN_DROPPED * self.count:
            finite = Inputs(*self._arrays[:-1]).finite() & np.isfinite(self._arrays[-1]).all(1)
            warnings.warn(self._dropped_message(self._arrays[-1][~finite]), ReliabilityWarning, stacklevel=3)

    def _dropped_message(self, targets: np.ndarray) -> str:
        example = ", ".join(
            f"{n}={np.round(v, 4)}" for n, v in unflatten(targets[0], self.source.shapes).items()
        )
        return (
            f"{self.dropped:,} of {self.count:,} simulations gave NaN or infinite values at site "
            f"{next(iter(self.source.data_shapes))!r} or in its summary, the first at {example}. "
            "Dropping them "
            "changes the prior. Narrow the priors, or guard the model and the summary against overflow."
        )

    def _extend(self, count: int) -> None:
        source, done, old = self.source, self.count, self._arrays
        with progress("Simulating", count - done, "data sets") as bar:
            for chunk in source.chunks(done, count, self.ranks):
                summaries = self.first_stage.summarise(chunk, self.ranks)
                parts = [*self.first_stage.encode(summaries), flatten(chunk, source.shapes)]
                if done == self.count:
                    self.names = self.first_stage.names(summaries)
                    size = 8 * count * sum(part.shape[1] for part in parts)
                    require_memory(3 * size, f"Training on {count:,} simulations", "Lower num_simulations.")
                    self._arrays = [np.empty((count, part.shape[1])) for part in parts]
                    for array, earlier in zip(self._arrays, old, strict=False):
                        array[:done] = earlier
                for array, part in zip(self._arrays, parts, strict=True):
                    if part.shape[1] != array.shape[1]:
                        raise ModelError(
                            f"The summary {self.first_stage.description} gives {part.shape[1]} numbers "
                            f"for some data sets and {array.shape[1]} for others. Make its length fixed."
                        )
                    array[done : done + len(part)] = part
                done += len(parts[0])
                bar.update(len(parts[0]))
        self.count = count

    def _weighted(self, examples: Examples, weight: Weight) -> Examples:
        params = unflatten(examples.targets, self.source.shapes)
        with jax.enable_x64(True):
            try:
                weights = np.asarray(jax.jit(jax.vmap(weight))(params), float)
            except TypeError:  # it is written in plain NumPy
                weights = np.array(
                    [weight({n: v[i] for n, v in params.items()}) for i in range(len(examples))], float
                )
        if weights.shape != (len(examples),) or not (
            np.isfinite(weights).all() and weights.min() >= 0 < weights.max()
        ):
            raise ModelError(
                f"weight= must map a dict of the parameters {list(params)} to one finite, non-negative "
                "number, which is positive for some draws."
            )
        kept = Examples(examples.inputs, examples.targets, weights / weights[weights > 0].mean())
        return kept.take(weights > 0)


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
