"""Runs each method on one data set. A failure becomes a reason, and the other methods go on."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import DataError, FitError, ModelError, ReliabilityWarning
from ts_ppl._core.labels import entry_names, flatten
from ts_ppl.model.problem import Problem

MEDIAN = "Weighted MMAE"
_DIAGNOSTICS = {
    "pareto_k": "Pareto k {:.2f}",
    "r_hat": "R-hat {:.3f}",
    "divergences": "{:.0f} divergences",
    "bfmi": "BFMI {:.2f}",
}


@dataclass
class Runner:
    """Calls methods by label, and keeps their times and the reasons of those that fail."""

    bar: Any
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __call__(self, label: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The result, or None. Reliability warnings are held back, because the results carry their causes."""
        self.bar.set_postfix_str(label, refresh=False)
        self.bar.update()
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
                result = function(*args, **kwargs)
        except (ModelError, DataError, FitError) as refusal:
            self.skipped[label] = str(refusal)
        except Exception as failure:
            self.skipped[label] = f"It failed with {type(failure).__name__}: {failure}"
        else:
            self.seconds[label] = time.perf_counter() - start
            return result
        return None


def is_posterior(result: Any) -> bool:
    return hasattr(result, "mmse")


def doubt(result: Any) -> str:
    """Why an Estimate or a Posterior should not be trusted; empty if it can be."""
    if is_posterior(result):
        return str(result.reason)
    return "" if result.status == "ok" else result.reasons.get(0, f"The data are {result.status}.")


def _diagnostics(result: Any) -> str:
    if not is_posterior(result):
        return str(result.status)
    found = result.diagnostics
    parts = [
        text.format(found[name])
        for name, text in _DIAGNOSTICS.items()
        if np.isfinite(found.get(name, np.nan))
    ]
    modes = [f"{found['modes']:.0f} modes"] if found.get("modes", 1) > 1 else []
    return ", ".join([f"ESS {result.ess:,.0f}", *parts, *modes])


def rows(problem: Problem, label: str, result: Any, prob: float) -> pd.DataFrame:
    """A row for each entry of the problem's targets that the result covers."""
    point = (result.mmae if label == MEDIAN else result.mmse) if is_posterior(result) else result.point
    shapes = {name: problem.sites[name].shape for name in problem.targets if name in point}
    interval = result.interval(prob)
    low, high = ({name: interval[name][end] for name in shapes} for end in (0, 1))
    numbers = {"estimate": point, "sd": result.sd, "low": low, "high": high}
    return pd.DataFrame(
        {"method": label, "parameter": entry_names(shapes)}
        | {column: flatten(values, shapes) for column, values in numbers.items()}
        | {"reliable": not doubt(result), "diagnostics": _diagnostics(result)}
    )
