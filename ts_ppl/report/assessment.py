"""``assess``: the errors of estimators on fresh simulations, beside the Cramér-Rao bound."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import ModelError, ReliabilityWarning
from ts_ppl._core.labels import entry_names, flatten
from ts_ppl._core.limits import require_count, require_memory, require_probability
from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.bounds.bound import crlb, rough_variances
from ts_ppl.bounds.point import Values, latent_values
from ts_ppl.model.problem import Problem, require_problem
from ts_ppl.model.requirements import require_simulation
from ts_ppl.model.roles import continuous_parameters
from ts_ppl.report.trials import Experiment, as_method, labelled
from ts_ppl.results.display import Printable, Printout
from ts_ppl.two_stage import Estimator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STREAM = 0xA55E55  # apart, so that the default seed never replays an estimator's training draws
_KEYS = ["method", "point", "parameter"]
_SHOWN = ["truth", "bias", "mse", "mse_se", "mse_over_crlb", "coverage", "joint_coverage", "width"]


@dataclass(frozen=True, eq=False, repr=False)
class Assessment(Printable):
    """How estimators did on simulated data.

    Attributes:
        table: A row for each method, point and parameter.
        trials: A row for each method, point, parameter and simulated data set.
        notes: Why a bound is missing, which data sets had no estimate, which estimators are foreign, and
            which joint posteriors are not calibrated.
        prob: The probability of the intervals behind ``coverage`` and ``width``, and of the regions in all
            the parameters behind ``joint_coverage``, which only a posterior has.
    """

    table: pd.DataFrame
    trials: pd.DataFrame
    notes: list[str]
    prob: float

    def plot_recovery(self, parameters: Sequence[str] | None = None) -> "Figure":
        """Estimates against true values: a row per method and a column per parameter (the first six)."""
        from ts_ppl.report import assessment_plots

        return assessment_plots.recovery(self.trials, parameters)

    def plot_risk(self, parameters: Sequence[str] | None = None) -> "Figure":
        """Mean squared error beside the bound: at each point, or along the true value over the prior."""
        from ts_ppl.report import assessment_plots

        return assessment_plots.risk(self.trials, parameters)

    def plot_calibration(self, parameters: Sequence[str] | None = None) -> "Figure":
        """ArviZ's plot of actual minus stated coverage, for intervals of every probability."""
        from ts_ppl.report import assessment_plots

        return assessment_plots.calibration(self.trials, parameters)

    def plot_ranks(self, parameters: Sequence[str] | None = None) -> "Figure":
        """Histograms of the truth's rank among the draws of each posterior. Over the prior they are flat."""
        from ts_ppl.report import assessment_plots

        return assessment_plots.ranks(self.trials, parameters)

    def _printout(self) -> Printout:
        repeats = f"{self.trials['repeat'].max() + 1:,} simulated data sets"
        where = "from the prior" if (self.table["point"] == "prior").all() else "at each point"
        heading = f"Assessment on {repeats} {where}, with {100 * self.prob:g}% intervals."
        table = self.table.set_index(_KEYS)[_SHOWN].dropna(axis=1, how="all")
        return Printout(" ".join([heading, *self.notes]), table, digits=3, max_rows=60)


def _points(problem: Problem, at: Any) -> dict[Any, tuple[Any, Values]]:
    """By label: the point as it was given, and the latent sites that it fixes."""
    if at is None:
        return {"prior": (None, {})}
    if isinstance(at, pd.DataFrame):
        at = at.to_dict("records")
    points = [at] if isinstance(at, Mapping) else list(at)
    if not points:
        raise ValueError("at= is empty. Give a list of points, or leave it out to draw from the prior.")
    return {i: (point, latent_values(problem, point)) for i, point in enumerate(points)}


def _bounds(problem: Problem, point: Any, truth: Values, rng: np.random.Generator) -> Values:
    """The bound for each simulated data set."""
    names = [site.name for site in continuous_parameters(problem.program)]
    if point is None or any(name not in latent_values(problem, point) for name in names):
        return rough_variances(problem, {name: truth[name] for name in names}, rng)
    count = len(truth[names[0]])
    return {name: np.broadcast_to(v, (count, *v.shape)) for name, v in crlb(problem, point).variance.items()}


def _by_trial(bounds: Values, trials: pd.DataFrame) -> np.ndarray:
    """The bound for each row of one method's trials; NaN for an entry that has none."""
    if not bounds:
        return np.full(len(trials), np.nan)
    shapes = {name: values.shape[1:] for name, values in bounds.items()}
    table = pd.DataFrame(flatten(bounds, shapes), columns=entry_names(shapes))
    return table.reindex(columns=trials["parameter"].unique()).to_numpy().T.ravel()


def _summarise(trials: pd.DataFrame, prob: float) -> pd.DataFrame:
    error = trials["estimate"] - trials["truth"]
    groups = trials.assign(
        error=error,
        squared=error**2,
        covered=trials["truth"].between(trials["low"], trials["high"]).astype(float).where(error.notna()),
        joint=(trials["joint_level"] < prob).astype(float).where(trials["joint_level"].notna()),
        width=trials["high"] - trials["low"],
        failed=error.isna(),
    ).groupby(_KEYS, sort=False)
    means = groups[["error", "squared", "crlb", "covered", "joint", "width", "flagged", "failed"]].mean()
    truth = groups["truth"]
    columns = {
        "truth": truth.first().where(truth.min() == truth.max()),
        "bias": means["error"],
        "bias_se": groups["error"].sem(),
        "mse": means["squared"],
        "mse_se": groups["squared"].sem(),
        "crlb": means["crlb"],
        "mse_over_crlb": means["squared"] / means["crlb"].where(means["crlb"] > 0),
        "coverage": means["covered"],
        "joint_coverage": means["joint"],
    }
    return pd.DataFrame(columns).join(means[["width", "flagged", "failed"]]).reset_index()


def _joint_faults(trials: pd.DataFrame) -> Iterator[str]:
    """Regions of one probability can cover rightly by accident, so those of every probability are checked."""
    for label, rows in trials.drop_duplicates(["method", "repeat"]).groupby("method", sort=False):
        levels = np.sort(rows["joint_level"].dropna())
        gaps = np.abs((np.arange(len(levels)) + 0.5) / max(len(levels), 1) - levels)
        # Kolmogorov's 0.1% limit, and a gap that matters.
        if len(levels) and gaps.max() > max(1.95 / len(levels) ** 0.5, 0.05):
            worst = gaps.argmax()
            yield (
                f"The joint posterior of {label!r} is off: its {levels[worst]:.0%} regions hold "
                f"{(worst + 1) / len(levels):.0%} of the truths."
            )


def assess(
    problem: Problem,
    estimators: Mapping[str, Any],
    *,
    at: Sequence[Mapping[str, Any]] | None = None,
    repeats: int = 1000,
    prob: float = 0.9,
    seed: Seed = 0,
) -> Assessment:
    """Measure the bias, mean squared error and interval coverage of estimators on fresh simulations.

    Args:
        problem: The model that the data sets are drawn from. Its own observations play no part.
        estimators: By label, results of ``ts.train``, or functions of a Batch such as ``ts.mle``.
            All of them see the same data sets.
        at: The points to simulate at, each a dict by site; sites left out are drawn from the prior.
            By default every data set has its own parameters, drawn from the prior.
        repeats: The number of data sets for each point.
        prob: The probability of the intervals.
    """
    require_problem(problem)
    require_simulation(problem, () if at is None else problem.sites)  # each point is checked when it is run
    require_count("repeats", repeats, 2)
    require_probability("prob", prob)
    methods = {label: as_method(problem, label, e) for label, e in labelled(estimators).items()}
    if not methods:
        raise ValueError("estimators is empty. Give at least one, as in {'default': ts.train(problem)}.")
    joint = {label: e for label, e in labelled(estimators).items() if getattr(e, "joint", None)}
    points = _points(problem, at)
    rows = repeats * len(points) * len(methods) * sum(problem.sites[name].size for name in problem.targets)
    require_memory(400 * rows, f"{rows:,} estimates", "Lower repeats, or name fewer points or targets.")
    tables: dict[tuple[str, Any], pd.DataFrame] = {}
    notes = [
        f"{label!r} was trained for another model, prior or design."
        for label, estimator in labelled(estimators).items()
        if isinstance(estimator, Estimator) and not estimator.reader.has_model_of(problem)
    ]
    with progress("Assessing", repeats * len(points), "data sets") as bar:
        for i, (name, (point, held)) in enumerate(points.items()):
            rng = generator(seed, _STREAM, i)
            truth, results = Experiment(problem, methods, repeats, prob, joint).run(held, rng, bar)
            try:
                bounds = _bounds(problem, point, truth, rng)
            except ModelError as error:
                bounds = {}
                notes.append(f"No bound: {error}")
            for label, table in results.items():
                tables[label, name] = table.assign(crlb=_by_trial(bounds, table))
    ordered = {(label, name): tables[label, name] for label in methods for name in points}
    trials = pd.concat(ordered, names=["method", "point", None]).reset_index([0, 1]).reset_index(drop=True)
    for label, share in trials["estimate"].isna().groupby(trials["method"], sort=False).mean().items():
        if share:
            notes.append(
                f"{label!r} gave no estimate for {share:.1%} of the data sets; its figures omit them."
            )
            warnings.warn(notes[-1], ReliabilityWarning, stacklevel=2)
    notes += _joint_faults(trials[trials["point"] == "prior"])
    return Assessment(_summarise(trials, prob), trials, list(dict.fromkeys(notes)), prob)
