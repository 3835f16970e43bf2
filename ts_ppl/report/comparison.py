"""``compare``: every method that applies, on one data set."""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ts_ppl._core.errors import DataError, FitError, ModelError, ReliabilityWarning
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
from ts_ppl.model.requirements import is_only_simulated
from ts_ppl.report import predictive, rendering
from ts_ppl.report.outcomes import (
    MEDIAN,
    MLE,
    NUTS,
    POSTERIOR,
    WEIGHTED,
    Outcomes,
    best_posterior,
    is_exact,
    is_posterior,
)
from ts_ppl.report.trials import DEFAULT_LABEL, labelled
from ts_ppl.report.verdict import Finding, findings
from ts_ppl.results.posterior import Posterior
from ts_ppl.two_stage import train

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

_BOUND, _CHECK = "CRLB", "Predictive check"
_BUILT_IN = (WEIGHTED, MEDIAN, POSTERIOR, MLE, NUTS, _BOUND, _CHECK)


class Comparison(Outcomes):
    """The methods side by side on one data set; see ``table`` and ``verdict``.

    Attributes:
        results: Each method's ``Estimate`` or ``Posterior``.
        seconds: The time that each took.
        skipped: For each method that could not run, the reason.
        estimators: The amortised estimators, for reuse.
        bound: The Cramér-Rao bound at the posterior mean, if there is one.
        training_seconds: The time that the default estimator took to train, if one was trained.
        joint: The posterior of each joint estimator.
        prob: The probability of the intervals from ``low`` to ``high``.
    """

    @cached_property
    def findings(self) -> list[Finding]:
        """What the comparison shows, gravest first, each with a ``level``, ``headline`` and ``detail``."""
        return findings(self)

    @property
    def verdict(self) -> str:
        """The findings as one paragraph."""
        return " ".join(f"{finding.headline} {finding.detail}" for finding in self.findings)

    def to_datatree(self, *, log_likelihood: bool = False, log_prior: bool | None = None) -> "xr.DataTree":
        """The best posterior for ArviZ, with a replicate from each draw, and the table as ``comparison``."""
        import xarray as xr

        from ts_ppl.results.datatree import Export

        best, tree = self.results[self.best], xr.DataTree()
        if is_posterior(best) and self.check is None:
            tree = best.to_datatree(log_likelihood=log_likelihood, log_prior=log_prior)
        elif is_posterior(best):
            if not is_exact(best):
                best.to_datatree(log_likelihood=log_likelihood, log_prior=log_prior)  # which refuses those
            export = Export(
                best.problem, best.shapes, None, best.samples, predictive.most_replicates(self.problem)
            )
            tree = export.tree(log_likelihood, log_prior, predictive.replicates(best, export.picks[0]))
        # Plain arrays of floats and strings, so that the tree can be written to netCDF.
        axes = {axis: self.table[axis].unique().tolist() for axis in ("method", "parameter")}
        numbers = self.table.set_index(list(axes)).drop(columns="diagnostics").astype(float)
        wide = {
            column: (tuple(axes), values.unstack().loc[axes["method"], axes["parameter"]].to_numpy())
            for column, values in numbers.items()
        }
        dataset = xr.Dataset(wide, axes, {"verdict": self.verdict, "prob": self.prob})
        tree["comparison"] = dataset.rename(method="estimator")  # xarray's sel() takes method= itself
        return tree

    def plot_pairs(self, parameters: Sequence[str] | None = None) -> "Figure":
        """Draws of each joint estimator over those of the best posterior; by default of five parameters."""
        from ts_ppl.report.pair_plot import pairs

        return pairs(self, parameters)

    def save_html(self, path: str | os.PathLike[str], *, title: str | None = None) -> Path:
        """Write the report as one self-contained file, making its folder if need be. Returns the path."""
        page, path = rendering.page(self, title or self.problem.name), Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
        return path

    def __repr__(self) -> str:
        return rendering.text(self)

    def _repr_html_(self) -> str:
        return rendering.cell(self)


def compare(
    problem: Problem, estimators: Mapping[str, Any] | None = None, *, prob: float = 0.9, seed: Seed = 0
) -> Comparison:
    """Set amortised estimates beside weighted draws, ``ts.posterior``, the MLE, NUTS and the CRLB.

    A method that cannot run is left out of the table, with its reason in ``.skipped``. Failed diagnostics
    and a poor fit of the model go into the verdict, not into warnings.

    Args:
        problem: The model with its observed data.
        estimators: Results of ``ts.train``, by label. By default one is trained; ``{}`` trains none. For a
            model with no likelihood it is a joint one, whose posterior is refined to serve as the reference.
        prob: The probability of the intervals.
    """
    _require_data(problem)
    amortised, rng = {} if estimators is None else _checked(estimators), generator(seed)
    require_probability("prob", prob)
    with progress("Comparing", (2 if estimators is None else len(amortised)) + 6, "steps") as bar:
        run, simulated = _Attempts(bar), is_only_simulated(problem)
        if (
            estimators is None
            and (trained := run(DEFAULT_LABEL, train, problem, joint=simulated, seed=seed)) is not None
        ):
            amortised = {DEFAULT_LABEL: trained}
        training_seconds = run.seconds.get(DEFAULT_LABEL)
        results = {label: run(label, _estimate, problem, estimator) for label, estimator in amortised.items()}
        usable = [amortised[label] for label, result in results.items() if result is not None]
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            joint = {
                k: e.posterior(problem, seed=seed)
                for k, e in amortised.items()
                if e in usable and _is_joint(e)
            }
        start = max(usable, key=_is_joint, default=None)
        results[WEIGHTED] = results[MEDIAN] = run(WEIGHTED, weighted, problem, seed=rng.integers(2**62))
        results[POSTERIOR] = run(POSTERIOR, _posterior, problem, start, seed=rng.integers(2**62))
        results[MLE] = run(MLE, mle, problem)
        results[NUTS] = run(NUTS, nuts, problem, seed=seed)
        results = {label: result for label, result in results.items() if result is not None}
        if not results:
            raise ModelError(f"No method could run.\n{rendering.reasons(run.skipped)}")
        bound = check = None
        if best := best_posterior(results):
            draws = predictive.latent_draws(results[best])
            bound = run(_BOUND, _bound, results[best], draws, seed)
            check = run(_CHECK, predictive.check, problem, draws, rng)
        else:
            run.skipped |= dict.fromkeys((_BOUND, _CHECK), "It needs a posterior.")
    return Comparison(
        problem, results, run.seconds, run.skipped, amortised, bound, check, training_seconds, prob, joint
    )


def _require_data(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected one Problem from model.bind(...), not {type(problem).__name__}.")
    for site in problem.program.of_kind("data"):
        if site.sampled and not site.observed:
            raise ModelError(
                f"Site {site.name!r} has no observed data. Bind the model to data first, or use ts.assess, "
                "which compares estimators on simulations."
            )


def _checked(estimators: Any) -> dict[str, Any]:
    estimators = labelled(estimators)
    for label, estimator in estimators.items():
        if label in _BUILT_IN:
            raise ValueError(f"The label {label!r} is taken by a built-in method. Choose another.")
        if not hasattr(estimator, "estimate"):
            raise TypeError(
                f"Estimator {label!r} is a {type(estimator).__name__}. Pass a result of ts.train."
            )
    return estimators


@dataclass
class _Attempts:
    """Calls methods by label, and keeps their times. A failure becomes a reason, and the others go on."""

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


def _is_joint(estimator: Any) -> bool:
    return getattr(estimator, "joint", None) is not None


def _posterior(problem: Problem, estimator: Any, seed: Seed) -> Posterior:
    if is_only_simulated(problem) and not _is_joint(estimator):
        raise ModelError(
            "With no likelihood, it refines a joint estimator. Give one from ts.train(joint=True)."
        )
    return posterior(problem, estimator, seed=seed)


def _estimate(problem: Problem, estimator: Any) -> Any:
    estimate = estimator.estimate(problem)
    if not estimate.point.keys() & set(problem.targets):
        raise ModelError(f"It estimates {list(estimate.point)}, none of the targets {list(problem.targets)}.")
    return estimate


def _bound(fit: Posterior, draws: predictive.Values, seed: Seed) -> Bound:
    require_regular(fit.problem)
    # The mean of several modes lies between them, where the data say nothing; a draw does not.
    several = fit.diagnostics.get("modes", 1) > 1
    at = {
        name: values[0] if several else fit.problem.domain(name).project(values.mean(0))
        for name, values in draws.items()
    }
    return crlb(fit.problem, at, seed=seed)
