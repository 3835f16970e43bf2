"""What each method gave on one data set, and the table that sets them side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.labels import entry_names
from ts_ppl.bounds import Bound
from ts_ppl.model.problem import Problem
from ts_ppl.report.predictive import PredictiveCheck
from ts_ppl.results.display import parameter_table
from ts_ppl.results.estimate import interval_ends
from ts_ppl.results.posterior import Posterior

WEIGHTED, MEDIAN, POSTERIOR, MLE, NUTS = "Weighted MMSE", "Weighted MMAE", "Posterior", "MLE", "NUTS"
_COLUMNS = [
    "method", "parameter", "estimate", "z", "sd", "low", "high", "root_crlb",
    "reliable", "diagnostics", "seconds",
]  # fmt: skip
_DIAGNOSTICS = {
    "pareto_k": "Pareto k {:.2f}",
    "r_hat": "R-hat {:.3f}",
    "divergences": "{:.0f} divergences",
    "bfmi": "BFMI {:.2f}",
    "coverage": "held-out 90% regions cover {:.0%}",
}


@dataclass(frozen=True, eq=False, repr=False)
class Outcomes:
    """The data of a ``Comparison``, which describes them. Its verdict and its pages are made from these."""

    problem: Problem
    results: dict[str, Any]
    seconds: dict[str, float]
    skipped: dict[str, str]
    estimators: dict[str, Any]
    bound: Bound | None
    check: PredictiveCheck | None
    training_seconds: float | None
    prob: float
    joint: dict[str, Posterior]

    @property
    def best(self) -> str:
        """The method to quote: a reliable posterior if there is one."""
        return best_posterior(self.results) or next(iter(self.results))

    @property
    def reference(self) -> str | None:
        """The method behind ``z``: NUTS, or another posterior if NUTS could not run; else None."""
        return NUTS if NUTS in self.results else best_posterior(self.results)

    @property
    def predictive(self) -> pd.DataFrame | None:
        """The posterior predictive check, a row per site and statistic; None if it could not run."""
        return None if self.check is None else self.check.table

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each method and parameter. ``z`` is the distance from the reference, in its sds."""
        table = pd.concat(map(self._rows, self.results), ignore_index=True)
        exact = table[table["method"] == self.reference].set_index("parameter").reindex(table["parameter"])
        # An entry that the model fixes, such as a correlation matrix's diagonal, varies by rounding alone.
        spread = exact["sd"].where(exact["sd"] > 1e-14 * exact["estimate"].abs()).to_numpy()
        return table.assign(
            z=(table["estimate"] - exact["estimate"].to_numpy()) / spread,
            root_crlb=np.nan if self.bound is None else table["parameter"].map(self.bound.to_pandas()["sd"]),
            seconds=table["method"].replace(MEDIAN, WEIGHTED).map(self.seconds),
        )[_COLUMNS]

    def _rows(self, label: str) -> pd.DataFrame:
        """A row for each entry of the problem's targets that the method covers."""
        result = self.results[label]
        point = result.mmae if label == MEDIAN else point_estimate(result)
        low, high = interval_ends(result.interval(self.prob))
        estimate = {name: point[name] for name in self.problem.targets if name in point}
        statistics = {"estimate": estimate, "sd": result.sd, "low": low, "high": high}
        table = parameter_table(statistics, method=label, reliable=not doubt(result))
        return table.assign(diagnostics=_diagnostics(result)).reset_index()


def is_posterior(result: Any) -> bool:
    return hasattr(result, "mmse")


def is_exact(result: Any) -> bool:
    return is_posterior(result) and result.method != "amortised"


def equal_draws(posterior: Posterior) -> pd.DataFrame:
    """4,000 of them in random order, with a column for each entry."""
    sample = posterior.samples[0]
    rows = np.random.default_rng(0).permutation(sample.resampled(4000))
    return pd.DataFrame(sample.values[rows], columns=entry_names(posterior.shapes))


def point_estimate(result: Any) -> dict[str, np.ndarray]:
    return result.mmse if is_posterior(result) else result.point


def doubt(result: Any) -> str:
    """Why an Estimate or a Posterior should not be trusted; empty if it can be."""
    if is_posterior(result):
        return str(result.reason)
    return "" if result.status == "ok" else result.reasons.get(0, f"The data are {result.status}.")


def best_posterior(results: Mapping[str, Any]) -> str | None:
    """The label of the most trusted posterior, if any ran."""
    ran = [label for label in (NUTS, POSTERIOR, WEIGHTED) if label in results]
    return min(ran, key=lambda label: bool(doubt(results[label])), default=None)


def _diagnostics(result: Any) -> str:
    if not is_posterior(result):
        return str(result.status)
    values = {name: value for name, value in result.diagnostics.items() if np.isfinite(value)}
    parts = [text.format(values[name]) for name, text in _DIAGNOSTICS.items() if name in values]
    modes = [f"{values['modes']:.0f} modes"] if values.get("modes", 1) > 1 else []
    return ", ".join([f"ESS {result.ess:,.0f}", *parts, *modes])
