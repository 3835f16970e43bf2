"""What every first stage has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from ts_ppl._core.arrays import as_numbers, namespace
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.summaries.block import Block, Data, Sizes

NUM_PROBES, _PROBE_VALUES = 8, 2**16


class Encoding(NamedTuple):
    """A summary in coordinates that suit regression. Each array is ``(data sets, k)``."""

    core: np.ndarray  # determines the summary; each entry moves on about one scale
    extra: np.ndarray  # products of core entries that make a linear second stage exact for common models


@dataclass(frozen=True, eq=False)
class Context:
    """What training knows about the data when it sets a summary up.

    Attributes:
        sample: A few hundred simulated data sets, made on first use.
        examples: ``examples(count)`` gives a matrix of parameters and their data sets.
        score: ``score(anchors)`` gives a function from data sets to their log-likelihoods and scores.
        sizes: The range of sample sizes, if they vary.
        is_smooth: Is a block known to hold i.i.d. draws of one continuous distribution?
        leads: For each series that reads its own argument, the number of first values that are given.
        mean_curves: A block's means ``(draws, columns, rows)`` over the prior, where they are nonlinear.
    """

    blocks: Sequence[Block]
    sites: Sequence[str]
    num_targets: int
    sample: Callable[[], Data]
    examples: Callable[[int], tuple[np.ndarray, Data]]
    score: Callable[[Any], Callable[[Data], np.ndarray]]
    seed: int
    masks: Mapping[str, np.ndarray]
    sizes: Sizes | None = None
    is_smooth: Callable[[Block], bool] = lambda block: False
    leads: Mapping[str, int] = field(default_factory=dict)
    mean_curves: Callable[[Block], np.ndarray | None] = lambda block: None

    def probes(self) -> Data:
        """A few data sets, on which the user's code can be recognised by its values."""
        size = sum(block.rows * block.columns for block in self.blocks)
        data = self.examples(int(np.clip(_PROBE_VALUES // size, 2, NUM_PROBES)))[1]
        if self.sizes:  # the model may be bound to a size that the code cannot take
            rows = {site: values.shape[1] for site, values in data.items() if values.shape[1:2] > (1,)}
            data = {
                **data,
                **{s: data[s][:, np.arange(np.clip(n, *self.sizes)) % n] for s, n in rows.items()},
            }
        return {site: np.array(values) for site, values in data.items()}


class Part(ABC):
    """A summary that is set up for one problem."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def summarise(self, data: Data) -> np.ndarray:
        """``(data sets, k)`` from sites with a leading axis."""

    def encode(self, summary: np.ndarray) -> Encoding:
        return Encoding(summary, summary[:, :0])

    def names(self, count: int) -> list[str]:
        """A name for each of the ``count`` core entries."""
        return [f"entry {i} of {self.description}" for i in range(count)]


class Summary(ABC):
    """A recipe for a first stage."""

    @abstractmethod
    def attach(self, context: Context) -> list[Part]:
        """The parts that compute this summary for one problem."""

    def __add__(self, other: Any) -> list[Any]:
        return [self, *other] if isinstance(other, list) else [self, other]

    def __radd__(self, other: Any) -> list[Any]:
        return [*other, self] if isinstance(other, list) else [other, self]


@dataclass(frozen=True, eq=False)
class TableSummary(Summary):
    """A summary of one table of rows. ``site`` restricts it to the table that holds that site."""

    needs_float: ClassVar[bool] = True
    effort: ClassVar[float] = 0  # the work for each value, in random draws, where that is not small
    runs_on_jax: ClassVar[bool] = True  # ``reduce`` uses the table's own namespace, and can be compiled
    site: str | None = field(default=None, kw_only=True)

    def fitted(self, block: Block, context: Context | None) -> Self:
        """This summary with its open choices settled for ``block``."""
        return self

    @abstractmethod
    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        """``(data sets, k)`` from ``(data sets, columns, rows)``."""

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        return Encoding(summary, summary[:, :0])

    def names(self, block: Block) -> list[str]:
        """Names of the core entries, or of as many as have one."""
        return []

    def on(self, block: Block, context: Context | None) -> "Applied":
        return Applied(self.fitted(block, context), block)

    def attach(self, context: Context) -> list[Part]:
        blocks = [block for block in context.blocks if self.site is None or self.site in block.sites]
        if not blocks:
            raise ModelError(
                f"{type(self).__name__} names {self.site!r}, but the data are {list(context.sites)}."
            )
        return [self.on(block, context) for block in blocks]

    def __call__(self, values: Any) -> np.ndarray:
        """The summary of one data set: a vector, or a matrix with one row per observation."""
        array = as_numbers(values)
        if array is None or not array.ndim or not array.size or not np.isfinite(array).all():
            raise DataError(f"{type(self).__name__} takes one data set: a non-empty array of finite numbers.")
        block = Block(("data",), len(array), array.size // len(array))
        return self.on(block, None).summarise({"data": array[None]})[0]


@dataclass(frozen=True, eq=False)
class Applied(Part):
    summary: TableSummary
    block: Block

    @property
    def description(self) -> str:
        return f"{type(self.summary).__name__}({self.block.name})"

    def _reduce(self, data: Data) -> np.ndarray:
        table = self.block.read(data, float if self.summary.needs_float else None)
        return self.summary.reduce(table, self.block)

    def summarise(self, data: Data) -> np.ndarray:
        needed = {site: data[site] for site in self.block.sites}
        if self.summary.runs_on_jax and any(isinstance(values, jax.Array) for values in needed.values()):
            with jax.enable_x64(True):
                return np.asarray(_reduce_compiled(self, needed))
        return self._reduce({site: np.asarray(values) for site, values in needed.items()})

    def encode(self, summary: np.ndarray) -> Encoding:
        return self.summary.encode(summary, self.block)

    def names(self, count: int) -> list[str]:
        named = self.summary.names(self.block)
        return named + super().names(count)[len(named) :]


_reduce_compiled = jax.jit(Applied._reduce, static_argnums=0)


def side_by_side(*parts: np.ndarray) -> np.ndarray:
    """Arrays ``(data sets, columns, ...)`` as one matrix, column after column."""
    joined = namespace(parts[0]).concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=-1)
    return joined.reshape(len(joined), -1)


def log_spread(spread: np.ndarray, location: Any = 0.0) -> np.ndarray:
    """The log of a spread, floored at rounding error so that constant data stay finite."""
    return namespace(spread).log(spread + abs(location) * 1e-16 + 1e-150)


def fisher_z(correlation: np.ndarray) -> np.ndarray:
    return namespace(correlation).arctanh(correlation.clip(-1 + 1e-12, 1 - 1e-12))


def standardise(table: np.ndarray, centre: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the standard deviation and the standardised values along the last axis; or about zero."""
    xp = namespace(table)
    mean = table.mean(-1, keepdims=True) * centre
    centred = table - mean
    sd = xp.sqrt(xp.vecdot(centred, centred)[..., None] / table.shape[-1])
    centred /= xp.where(sd > 0, sd, 1.0)
    return mean, sd, centred


def correlations(standard: np.ndarray) -> np.ndarray:
    """Correlations between standardised columns: all pairs of up to 32, and near neighbours of more."""
    xp = namespace(standard)
    columns, rows = standard.shape[1:]
    if columns <= 32:
        return (standard @ standard.mT / rows)[:, *np.triu_indices(columns, 1)]
    return xp.concatenate([xp.vecdot(standard[:, k:], standard[:, :-k]) / rows for k in (1, 2)], axis=1)
