"""Data sites whose rows belong together, seen as one table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl._core.domain import Domain

Data = Mapping[str, np.ndarray]
SIZE = "\0size"  # the key of each data set's sample size, which no site's name can be mistaken for
View = Literal["columns", "pooled", "row means", "row spreads"]
Sizes = tuple[int, int]  # the least and the greatest number of rows
# By site: the sample size, and the order statistics that stand in for the sample.
Ranks = Mapping[str, tuple[int, np.ndarray]]


def nominal_size(sizes: Sizes) -> int:
    """The size that summaries are set up for. It lies past the range, since at this size alone quantiles need
    no interpolation, which would make such data sets look atypical."""
    return 2 * sizes[1]


@dataclass(frozen=True, eq=False)
class Block:
    """How to read sites as an array ``(data sets, columns, rows)``, and what is known about its rows.

    Attributes:
        kind: ``"iid"`` rows are exchangeable, ``"design"`` rows differ in known ways, ``"series"`` rows
            depend on one another in order, and ``"plain"`` rows have no known structure.
        stacked: Each site is one row, as when a Python loop observes them. Otherwise sites are columns.
        keep: The rows that a mask leaves, or None for all.
        domain: The support of each column, widened by half a step where data can lie on a bound.
        design: Curves ``(rows, k)`` that span how the location varies over the rows.
        dispersion: The same for the log of the noise scale.
        precision: Known relative weights of the rows.
        covariance: A few from the prior, ``(draws, rows, rows)``, if the rows are one Gaussian vector.
        normal: The noise is known to be Gaussian.
        limits: Values ``(columns, rows or 1)`` at which the data are censored.
        whole: The values should be kept whole, if they are not too many.
        clusters: The number of components, if the rows come from a mixture.
        view: Read the columns as they are, as one pool, or reduced along each row.
    """

    sites: tuple[str, ...]
    rows: int
    columns: int = 1
    kind: Literal["iid", "design", "series", "plain"] = "iid"
    stacked: bool = False
    keep: np.ndarray | None = None
    domain: Domain = field(default_factory=Domain)
    design: np.ndarray | None = None
    dispersion: np.ndarray | None = None
    precision: np.ndarray | None = None
    covariance: np.ndarray | None = None
    normal: bool = False
    clusters: int = 1
    whole: bool = False
    limits: tuple[np.ndarray, ...] = ()
    view: View = "columns"

    @property
    def name(self) -> str:
        sites = f"{self.sites[0]}..{self.sites[-1]}" if len(self.sites) > 3 else ", ".join(self.sites)
        return sites if self.view == "columns" else f"{self.view} of {sites}"

    @property
    def width(self) -> int:
        """The number of columns that ``read`` gives."""
        return self.columns if self.view == "columns" else 1

    def read(self, data: Data, dtype: type | None = float) -> np.ndarray:
        xp = namespace(data[self.sites[0]])
        count = len(data[self.sites[0]])
        if self.stacked:
            table = xp.stack([data[site].reshape(count, -1) for site in self.sites], axis=-1)
        else:
            # The rows are counted, since i.i.d. data may come in any number.
            rows = sum(math.prod(data[site].shape[1:]) for site in self.sites) // self.columns
            parts = [data[site].reshape(count, rows, -1).mT for site in self.sites]
            table = parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=1)
        table = xp.asarray(table if self.keep is None else table[..., self.keep], dtype=dtype)
        if self.view == "pooled":
            return table.reshape(count, 1, -1)
        if self.view == "row means":
            return table.mean(1, dtype=float, keepdims=True)
        return table.std(1, dtype=float, keepdims=True) if self.view == "row spreads" else table

    def label(self, statistics: list[str], columns: int) -> list[str]:
        """Names for statistics that are computed for each column in turn."""
        names = [self.name] if columns == 1 else [f"{self.name} column {j}" for j in range(columns)]
        return [f"{statistic} of {name}" for name in names for statistic in statistics]
