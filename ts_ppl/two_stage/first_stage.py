"""The first stage of an estimator: its summaries, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.threads import in_threads
from ts_ppl.regressors.base import Inputs
from ts_ppl.summaries import Identity, LeastSquares
from ts_ppl.summaries.base import Applied, Context, Part, Summary, side_by_side
from ts_ppl.summaries.block import SIZE, Data, Ranks, Sizes, nominal_size
from ts_ppl.summaries.defaults import default_parts
from ts_ppl.summaries.function import FunctionPart, FunctionSummary
from ts_ppl.summaries.iid.quantiles import Quantiles
from ts_ppl.summaries.score import ScorePart
from ts_ppl.two_stage.directions import Directions

_CACHE_VALUES = 2**17


def attach(summary: Any, context: Context) -> list[Part]:
    """The parts for a ``summary=`` argument: a Summary, a function, or a list of these."""
    if isinstance(summary, list | tuple) and summary:
        return [part for item in summary for part in attach(item, context)]
    if isinstance(summary, type) or not (isinstance(summary, Summary) or callable(summary)):
        raise TypeError(
            f"summary= takes an object such as ts.summaries.Quantiles(), a function of one data set, or a "
            f"list of these, not {summary!r}."
        )
    return (summary if isinstance(summary, Summary) else FunctionSummary(summary)).attach(context)


def _sample_quantiles(part: Part) -> tuple[str, int, Quantiles] | None:
    """The site, the sample size and the summary, if ``part`` is the quantiles of all of one site's values."""
    if isinstance(part, Applied) and isinstance(part.summary, Quantiles):
        block = part.block
        pooled = block.view == "pooled" or (block.view == "columns" and block.columns == 1)
        if pooled and len(block.sites) == 1:
            return block.sites[0], block.rows * block.columns, part.summary
    return None


@dataclass(frozen=True, eq=False)
class FirstStage:
    """With ``sizes``, the sample size follows the parts' summaries, and data hold it under ``SIZE``.

    Attributes:
        constants: By part, the value of each summary that only rounding moves, and NaN for the others.
        directions: Rough estimates of any angles among the parameters, which follow the core summaries.
    """

    parts: tuple[Part, ...]
    sizes: Sizes | None = None
    constants: dict[int, np.ndarray] = field(default_factory=dict)
    directions: Directions | None = None

    @classmethod
    def of(cls, summary: Any, context: Context) -> "FirstStage":
        """For a ``summary=`` argument. None chooses from the structure of the data."""
        parts = default_parts(context) if summary is None else attach(summary, context)
        for part in parts if context.sizes else ():
            if isinstance(part, Applied) and part.block.kind == "plain":  # a single row stays one
                continue
            if isinstance(getattr(part, "summary", part), ScorePart | Identity | LeastSquares):
                raise ModelError(
                    f"The summary {part.description} is tied to one sample size. Choose another, such as "
                    "Quantiles or Moments, or leave sizes= out."
                )
        constants = {i: _constants(part, context) for i, part in enumerate(parts)}
        return cls(tuple(parts), context.sizes, {i: v for i, v in constants.items() if np.isfinite(v).any()})

    def for_angles(self, columns: np.ndarray, targets: np.ndarray, data: Data) -> "FirstStage":
        """The same first stage where these ``columns`` of the ``targets`` are angles."""
        plain = replace(self, sizes=None)
        inputs = plain.encode(plain.summarise(data))
        usable = inputs.finite() & np.isfinite(targets).all(1)
        return replace(self, directions=Directions.fit(inputs.core[usable], targets[usable], columns))

    def at(self, sizes: Mapping[str, int]) -> "FirstStage":
        """A first stage of the same kind for one sample size at each site."""
        if self.sizes is None:
            return self
        parts = list(self.parts)
        for i, part in enumerate(parts):
            if isinstance(part, Applied) and part.block.kind == "iid":
                rows = part.block.rows // nominal_size(self.sizes) * sizes[part.block.sites[0]]
                parts[i] = replace(part, block=replace(part.block, rows=rows))
        return replace(self, parts=tuple(parts), sizes=None)

    @property
    def description(self) -> str:
        return " + ".join(part.description for part in self.parts)

    @property
    def num_plain(self) -> int | None:
        """The number of leading core summaries that are the data themselves, if those are few and are all."""
        applied = [part for part in self.parts if isinstance(part, Applied)]
        if len(applied) < len(self.parts) or len({part.block.sites for part in applied}) > 1:
            return None
        count = applied[0].block.rows * applied[0].block.columns
        return (
            count
            if isinstance(applied[0].summary, Identity) and count <= 16 and not self.directions
            else None
        )

    def ranks(self) -> Ranks:
        """The order statistics that suffice, for each site of which only quantiles are taken."""
        by_site: dict[str, tuple[int, np.ndarray]] = {}
        needed_whole: set[str] = set()
        for part in self.parts:
            if not isinstance(part, Applied):
                return {}
            if (sample := _sample_quantiles(part)) is None:
                needed_whole.update(part.block.sites)
                continue
            site, size, quantiles = sample
            if self.sizes and not (size == nominal_size(self.sizes) and quantiles.are_order_statistics(size)):
                return {}
            earlier = by_site[site][1] if site in by_site else np.zeros(0)
            by_site[site] = size, np.union1d(earlier, quantiles.ranks(size)).astype(int)
        return {site: ranks for site, ranks in by_site.items() if site not in needed_whole}

    def summarise(self, data: Data, ranks: Ranks | None = None) -> list[np.ndarray]:
        """Each part's summary. Sites in ``ranks`` hold those order statistics, not whole samples."""
        summaries = []
        with np.errstate(all="ignore"):  # overflowing simulations are counted afterwards
            for part in self.parts:
                if ranks and (sample := _sample_quantiles(part)) and sample[0] in ranks:
                    site, size, quantiles = sample
                    statistics = np.asarray(data[site])[:, None]
                    summaries.append(side_by_side(quantiles.interpolate(statistics, ranks[site][1], size)))
                else:
                    summaries.append(_in_pieces(part, data))
        return [*summaries, data[SIZE].reshape(len(data[SIZE]), -1)] if self.sizes else summaries

    def encode(self, summaries: Sequence[np.ndarray]) -> Inputs:
        """What the second stage sees of the output of ``summarise``."""
        by_part = list(summaries[: len(self.parts)])
        for i, constants in self.constants.items():
            by_part[i] = np.where(np.isnan(constants), by_part[i], constants)
        with np.errstate(all="ignore"):
            encodings = [part.encode(summary) for part, summary in zip(self.parts, by_part, strict=True)]
            core, extra = (np.concatenate(arrays, axis=1) for arrays in zip(*encodings, strict=True))
            if self.directions:
                core = np.concatenate([core, self.directions(core)], axis=1)
            known = core[:, :0]
            if self.sizes:
                # The best weights on the summaries, and their bias, change with the size.
                known, small = np.log(summaries[-1]), (self.sizes[0] / summaries[-1]) ** 0.5
                by_size = [each[:, None] * part for each in small.T for part in (core, extra)]
                if known.shape[1] > 1:  # separate samples are pooled by their shares of the rows
                    total = summaries[-1].sum(1, keepdims=True)
                    by_size += [share[:, None] * core for share in (summaries[-1] / total).T[1:]]
                extra = np.concatenate([extra, small, small**2, *by_size], axis=1)
                core = np.concatenate([core, known], axis=1)
        return Inputs(np.concatenate(by_part, axis=1), core, extra, known)

    def names(self, summaries: Sequence[np.ndarray]) -> list[str]:
        """A name for each core entry."""
        names = []
        with np.errstate(all="ignore"):
            for part, summary in zip(self.parts, summaries, strict=False):
                names += part.names(part.encode(summary[:1]).core.shape[1])
        names += ["estimated direction"] * (len(self.directions.columns) if self.directions else 0)
        return [*names, *["sample size"] * summaries[-1].shape[1]] if self.sizes else names


def _constants(part: Part, context: Context) -> np.ndarray:
    """The value of each summary that a change in the data's last bits moves as much as anything does.

    A row sum of shares is one. Scaled up as a feature, its rounding error would steer the estimate.
    """
    if isinstance(part, Applied) and part.block.columns > 1 and not context.is_smooth(part.block):
        data = {site: np.asarray(context.sample()[site][:64]) for site in part.block.sites}
    elif isinstance(part, FunctionPart):
        data = dict(context.probes())
    else:
        return np.zeros(0)
    rng, nudged = np.random.default_rng(0), dict(data)
    for site, values in data.items():
        if values.dtype.kind == "f":
            _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
            # Whole numbers and values that recur are exact, and a summary may count them.
            inexact = (counts[which].reshape(values.shape) == 1) & (values != values.round())
            bits = 1e-7 if np.array_equal(values, values.astype(np.float32)) else 4e-16
            nudged[site] = values * (1 + bits * inexact * rng.choice([-1, 1], values.shape))
    before, again, after = (part.summarise(version) for version in (data, data, nudged))
    if before.shape != after.shape or not np.array_equal(before, again, equal_nan=True):
        return np.zeros(0)
    change, extent = np.abs(after - before).max(0), np.ptp(before, axis=0)
    is_constant = (change > 0.1 * extent) & (extent > 0) | (change > 0) & (
        change < 1e-6 * np.abs(before).min(0)
    ) & (extent == 0)
    return np.where(is_constant, np.median(before, axis=0), np.nan)


def _in_pieces(part: Part, data: Data) -> np.ndarray:
    """NumPy makes many passes over its input, so built-in summaries get pieces that fit the cache."""
    if not isinstance(part, Applied) or isinstance(data[part.block.sites[0]], jax.Array):
        return part.summarise(data)
    step = max(_CACHE_VALUES // sum(data[site][0].size for site in part.block.sites), 1)
    pieces = [
        {s: data[s][i : i + step] for s in part.block.sites}
        for i in range(0, len(data[part.block.sites[0]]), step)
    ]
    return np.concatenate(in_threads(part.summarise, pieces))
