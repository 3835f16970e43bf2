"""Point estimates with their intervals and statuses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ts_ppl._core.limits import require_probability
from ts_ppl.results.display import Printable, Printout, parameter_table

Intervals = dict[str, tuple[np.ndarray, np.ndarray]]


def interval_ends(intervals: Intervals) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The lower ends by site, and the upper ones."""
    low, high = ({name: ends[side] for name, ends in intervals.items()} for side in (0, 1))
    return low, high


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Printable):
    """Estimates for one data set, or for many along a leading axis.

    Attributes:
        point: The estimate of each parameter, in the site's shape.
        sd: Its standard error.
        status: ``"ok"``, ``"atypical"`` or ``"invalid"``; an array of these for many data sets.
        reasons: Why a data set is not ``"ok"``, by its position (0 for a single one).
        labels: The data sets' labels, or None for a single one.
        method: What made the estimate.
    """

    point: dict[str, np.ndarray]
    sd: dict[str, np.ndarray]
    status: str | np.ndarray
    method: str
    limits: Callable[[float], Intervals]
    labels: pd.Index | None = None
    reasons: Mapping[int, str] = field(default_factory=dict)

    def interval(self, prob: float = 0.9) -> Intervals:
        """``(low, high)`` for each parameter, which holds the truth with probability ``prob``."""
        require_probability("prob", prob)
        return self.limits(prob)

    def to_pandas(self, prob: float = 0.9) -> pd.DataFrame:
        """A row per parameter for one data set. For many, a row per data set and a column per parameter."""
        low, high = interval_ends(self.interval(prob))
        statistics = {"estimate": self.point, "sd": self.sd, "low": low, "high": high}
        return parameter_table(statistics, self.labels, status=self.status)

    def _printout(self) -> Printout:
        count = "" if self.labels is None else f" for {len(self.labels):,} data sets"
        reason = f" {self.reasons[0]}" if self.labels is None and self.reasons else ""
        return Printout(f"{self.method} estimate{count}, with 90% intervals.{reason}", self.to_pandas())
