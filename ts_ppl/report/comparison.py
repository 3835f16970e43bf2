"""``compare``: every method that applies, on one data set."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import ModelError
from ts_ppl._core.limits import require_probability
from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.bounds import Bound, crlb
from ts_ppl.bounds.regularity import require_regular
from ts_ppl.inference.automatic import posterior
from ts_ppl.inference.importance import weighted
from ts_ppl.inference.mle import mle
from ts_ppl.inference.nuts import nuts
from ts_ppl.model.problem import Problem
from ts_ppl.report import display, predictive
from ts_ppl.report.outcomes import MEDIAN, Runner, doubt, rows
from ts_ppl.report.trials import DEFAULT_LABEL, labelled
from ts_ppl.report.verdict import Finding, findings
from ts_ppl.results.posterior import Posterior
from ts_ppl.two_stage import train

if TYPE_CHECKING:
    import xarray as xr

_WEIGHTED, _POSTERIOR, _MLE, _NUTS = "Weighted MMSE", "Posterior", "MLE", "NUTS"
_BOUND, _CHECK = "CRLB", "Predictive check"
_OWN_LABELS = (_WEIGHTED, MEDIAN, _POSTERIOR, _MLE, _NUTS, _BOUND, _CHECK)
_COLUMNS = [
    "method", "parameter", "estimate", "z", "sd", "low", "high", "root_crlb",
    "reliable", "diagnostics", "seconds",
]  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The methods side by side on one data set.

    Attributes:
        table: A row for each method and parameter. ``z`` is the distance from the reference's mean, in its
            standard deviations.
        results: Each method's own ``Estimate`` or ``Posterior``.
        skipped: For each method that could not run, the reason.
        estimators: The amortised estimators, for reuse.
        reference: The method behind ``z``: NUTS, or another posterior if NUTS could not run; else None.
        bound: The Cramér-Rao bound at the posterior mean, if there is one.
        training_seconds: The time that the default estimator took to train, if one was trained.
        prob: The probability of the intervals from ``low`` to ``high``.
    """

    problem: Problem
    table: pd.DataFrame
    results: dict[str, Any]
    skipped: dict[str, str]
    estimators: dict[str, Any]
    reference: str | None
    bound: Bound | None
    check: predictive.PredictiveCheck | None
    training_seconds: float | None
    prob: float

    @property
    def predictive(self) -> pd.DataFrame | None:
        """The posterior predictive check, a row per site and statistic; None if it could not run."""
        return None if self.check is None else self.check.table

    @property
    def best(self) -> str:
        """The method to quote: a reliable posterior if there is one."""
        return _best(self.results) or next(iter(self.results))

    @cached_property
    def findings(self) -> list[Finding]:
        """What the comparison shows, gravest first, each with a ``level``, ``headline`` and ``detail``."""
        return findings(self)

    @property
    def verdict(self) -> str:
        """The findings as one paragraph."""
        return " ".join(f"{finding.headline} {finding.detail}" for finding in self.findings)

    def to_datatree(self, *, log_likelihood: bool = False) -> "xr.DataTree":
        """The best posterior for ArviZ, with ``posterior_predictive``, and the table as ``comparison``."""
        from ts_ppl.report.tree import to_datatree

        return to_datatree(self, log_likelihood)

    def save_html(self, path: str | os.PathLike[str], *, title: str | None = None) -> Path:
        """Write the report as one self-contained file, making its folder if need be. Returns the path."""
        page, path = display.page(self, title or self.problem.name), Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
        return path

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_html_(self) -> str:
        return display.fragment(self)


def _best(results: Mapping[str, Any]) -> str | None:
    ran = [label for label in (_NUTS, _POSTERIOR, _WEIGHTED) if label in results]
    return min(ran, key=lambda label: bool(doubt(results[label])), default=None)


def _bound(problem: Problem, fit: Posterior, draws: predictive.Values, seed: Seed) -> Bound:
    require_regular(problem)
    # The mean of several modes lies between them, where the data say nothing; a draw does not.
    several = fit.diagnostics.get("modes", 1) > 1
    at = {
        name: values[0] if several else problem.domain(name).project(values.mean(0))
        for name, values in draws.items()
    }
    return crlb(problem, at, seed=seed)


def _estimate(problem: Problem, estimator: Any) -> Any:
    estimate = estimator.estimate(problem)
    if not estimate.point.keys() & set(problem.targets):
        raise ModelError(f"It estimates {list(estimate.point)}, none of the targets {list(problem.targets)}.")
    return estimate


def _table(
    problem: Problem,
    results: dict[str, Any],
    run: Runner,
    reference: str | None,
    bound: Bound | None,
    prob: float,
) -> pd.DataFrame:
    table = pd.concat(
        [rows(problem, label, result, prob) for label, result in results.items()], ignore_index=True
    )
    exact = table[table["method"] == reference].set_index("parameter").reindex(table["parameter"])
    # An entry that the model fixes, such as the diagonal of a correlation matrix, varies by rounding alone.
    spread = exact["sd"].where(exact["sd"] > 1e-14 * exact["estimate"].abs()).to_numpy()
    return table.assign(
        z=(table["estimate"] - exact["estimate"].to_numpy()) / spread,
        root_crlb=np.nan if bound is None else table["parameter"].map(bound.to_pandas()["sd"]),
        seconds=table["method"].replace(MEDIAN, _WEIGHTED).map(run.seconds),
    )[_COLUMNS]


def _checked(problem: Problem, estimators: Any) -> dict[str, Any]:
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected one Problem from model.bind(...), not {type(problem).__name__}.")
    for site in problem.program.of_kind("data"):
        if site.sampled and not site.observed:
            raise ModelError(
                f"Site {site.name!r} has no observed data. Bind the model to data first, or use ts.assess, "
                "which compares estimators on simulations."
            )
    given = {} if estimators is None else labelled(estimators)
    for label, estimator in given.items():
        if label in _OWN_LABELS:
            raise ValueError(f"The label {label!r} is taken by a built-in method. Choose another.")
        if not hasattr(estimator, "estimate"):
            raise TypeError(
                f"Estimator {label!r} is a {type(estimator).__name__}. Pass a result of ts.train."
            )
    return given


def compare(
    problem: Problem, estimators: Mapping[str, Any] | None = None, *, prob: float = 0.9, seed: Seed = 0
) -> Comparison:
    """Set amortised estimates beside weighted draws, ``ts.posterior``, the MLE, NUTS and the CRLB.

    A method that cannot run is left out of the table, with its reason in ``.skipped``. Failed diagnostics
    and a poor fit of the model go into the verdict, not into warnings.

    Args:
        problem: The model with its observed data.
        estimators: Results of ``ts.train``, by label. By default one is trained; ``{}`` trains none.
        prob: The probability of the intervals.
    """
    given, rng = _checked(problem, estimators), generator(seed)
    require_probability("prob", prob)
    with progress("Comparing", (2 if estimators is None else len(given)) + 6, "steps") as bar:
        run = Runner(bar)
        if estimators is None and (trained := run(DEFAULT_LABEL, train, problem, seed=seed)) is not None:
            given = {DEFAULT_LABEL: trained}
        training_seconds = run.seconds.get(DEFAULT_LABEL)
        results = {label: run(label, _estimate, problem, estimator) for label, estimator in given.items()}
        start = next((given[label] for label, found in results.items() if found is not None), None)
        results[_WEIGHTED] = results[MEDIAN] = run(_WEIGHTED, weighted, problem, seed=rng.integers(2**62))
        results[_POSTERIOR] = run(_POSTERIOR, posterior, problem, start, seed=rng.integers(2**62))
        results[_MLE] = run(_MLE, mle, problem)
        results[_NUTS] = run(_NUTS, nuts, problem, seed=seed)
        results = {label: found for label, found in results.items() if found is not None}
        if not results:
            raise ModelError(f"No method could run.\n{display.reasons(run.skipped)}")
        bound = check = None
        if best := _best(results):
            draws = predictive.latent_draws(results[best])
            bound = run(_BOUND, _bound, problem, results[best], draws, seed)
            check = run(_CHECK, predictive.check, problem, draws, rng)
        else:
            run.skipped |= dict.fromkeys((_BOUND, _CHECK), "It needs a posterior.")
    reference = _NUTS if _NUTS in results else best
    table = _table(problem, results, run, reference, bound, prob)
    return Comparison(
        problem, table, results, run.skipped, given, reference, bound, check, training_seconds, prob
    )
