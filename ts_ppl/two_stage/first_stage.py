"""The first stage of an estimator: its summaries, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ts_ppl._core.threads import in_threads
from ts_ppl.regressors.base import Inputs
from ts_ppl.summaries.base import Applied, Context, Part, Summary, side_by_side
from ts_ppl.summaries.block import SIZE, Data
from ts_ppl.summaries.function import Function
from ts_ppl.summaries.iid.quantiles import Quantiles

# By site: the sample size, and the order statistics that stand in for the sample.
Ranks = Mapping[str, tuple[int, np.ndarray]]
Sizes = tuple[int, int]
_CACHE_VALUES = 2**17


def nominal_size(sizes: Sizes) -> int:
    """The size that summaries are set up for. It lies past the range, since at this size alone quantiles need
    no interpolation, which would make such data sets look atypical."""
    return 2 * sizes[1]


def attach(summary: Any, context: Context) -> list[Part]:
    """The parts for a ``summary=`` argument: a Summary, a function, or a list of these."""
    if isinstance(summary, list | tuple) and summary:
        return [part for item in summary for part in attach(item, context)]
    if isinstance(summary, type) or not (isinstance(summary, Summary) or callable(summary)):
        raise TypeError(
            f"summary= takes an object such as ts.summaries.Quantiles(), a function of one data set, or a "
            f"list of these, not {summary!r}."
        )
    return (summary if isinstance(summary, Summary) else Function(summary)).attach(context)


def quantiles_of(part: Part) -> tuple[str, int, Quantiles] | None:
    """The site, the sample size and the summary, if ``part`` is the quantiles of all of one site's values."""
    if isinstance(part, Applied) and isinstance(part.summary, Quantiles):
        block = part.block
        pooled = block.view == "pooled" or (block.view == "columns" and block.columns == 1)
        if pooled and len(block.sites) == 1:
            return block.sites[0], block.rows * block.columns, part.summary
    return None


@dataclass(frozen=True, eq=False)
class FirstStage:
    """With ``sizes``, the sample size follows the parts' summaries, and data hold it under ``SIZE``."""

    parts: tuple[Part, ...]
    sizes: Sizes | None = None

    def at(self, size: int) -> "FirstStage":
        """A first stage of the same kind for one sample size."""
        if self.sizes is None:
            return self
        return FirstStage(
            tuple(
                replace(
                    part, block=replace(part.block, rows=part.block.rows // nominal_size(self.sizes) * size)
                )
                if isinstance(part, Applied)
                else part
                for part in self.parts
            )
        )

    @property
    def description(self) -> str:
        return " + ".join(part.description for part in self.parts)

    def ranks(self) -> Ranks:
        """The order statistics that suffice, for each site of which only quantiles are taken."""
        found: dict[str, tuple[int, np.ndarray]] = {}
        needed_whole: set[str] = set()
        for part in self.parts:
            if not isinstance(part, Applied):
                return {}
            if own := quantiles_of(part):
                site, size, quantiles = own
                found[site] = size, np.union1d(found.get(site, (0, []))[1], quantiles.ranks(size)).astype(int)
            else:
                needed_whole.update(part.block.sites)
        return {site: ranks for site, ranks in found.items() if site not in needed_whole}

    def summarise(self, data: Data, ranks: Ranks | None = None) -> list[np.ndarray]:
        """Each part's summary. Sites in ``ranks`` hold those order statistics, not whole samples."""
        summaries = []
        with np.errstate(all="ignore"):  # overflowing simulations are counted afterwards
            for part in self.parts:
                own = quantiles_of(part)
                if ranks and own and own[0] in ranks:
                    site, size, quantiles = own
                    summaries.append(
                        side_by_side(
                            quantiles.interpolate(np.asarray(data[site])[:, None], ranks[site][1], size)
                        )
                    )
                else:
                    summaries.append(_in_pieces(part, data))
        return [*summaries, data[SIZE][:, None]] if self.sizes else summaries

    def encode(self, summaries: Sequence[np.ndarray]) -> Inputs:
        own = summaries[: len(self.parts)]
        with np.errstate(all="ignore"):
            encodings = [part.encode(summary) for part, summary in zip(self.parts, own, strict=True)]
            core, extra = (np.concatenate(arrays, axis=1) for arrays in zip(*encodings, strict=True))
            known = core[:, :0]
            if self.sizes:
                # The best weights on the summaries, and their bias, change with the size.
                known, small = np.log(summaries[-1]), (self.sizes[0] / summaries[-1]) ** 0.5
                extra = np.concatenate([extra, small, small**2, small * core, small * extra], axis=1)
                core = np.concatenate([core, known], axis=1)
        return Inputs(np.concatenate(own, axis=1), core, extra, known)

    def names(self, summaries: Sequence[np.ndarray]) -> list[str]:
        """A name for each core entry."""
        names = []
        with np.errstate(all="ignore"):
            for part, summary in zip(self.parts, summaries, strict=False):
                names += part.names(part.encode(summary[:1]).core.shape[1])
        return [*names, "sample size"] if self.sizes else names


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
