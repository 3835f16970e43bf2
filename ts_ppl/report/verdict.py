"""What a comparison shows, in plain words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from ts_ppl.report.outcomes import MEDIAN, doubt, is_posterior
from ts_ppl.report.predictive import SERIAL
from ts_ppl.report.wording import duration, listing

if TYPE_CHECKING:
    from ts_ppl.report.comparison import Comparison

Level = Literal["note", "good", "caution", "bad"]
_LEVELS = ("note", "good", "caution", "bad")
AGREES, DISAGREES = 0.3, 1.0  # in posterior standard deviations


class Finding(NamedTuple):
    level: Level
    headline: str
    detail: str


def _worst(comparison: "Comparison", label: str, reference: str) -> tuple[str, float]:
    """The parameter on which a method is farthest from ``reference``, and the distance in that one's sds."""
    table = comparison.table[comparison.table["z"].notna()].set_index("parameter")
    own, exact = (table[table["method"] == method] for method in (label, reference))
    distance = ((own["estimate"] - exact["estimate"]) / exact["sd"]).abs().dropna()
    return (distance.idxmax(), float(distance.max())) if len(distance) else ("", 0.0)


def _fit(comparison: "Comparison") -> Iterator[Finding]:
    if (table := comparison.predictive) is None:
        return
    misfits = table[table["misfit"]]
    ordered = [name for name, site in comparison.problem.sites.items() if site.scanned or site.event_dim]
    by_order = (misfits["statistic"] == SERIAL) & ~misfits["site"].isin(ordered)
    if not by_order.all():
        off = listing(f"the {row.statistic} of {row.site}" for row in misfits[~by_order].itertuples())
        detail = (
            f"Data simulated from the fitted model almost never match {off}. Every estimate below rests on "
            "this model, so revise it before you rely on them."
        )
        yield Finding("bad", "The model does not describe these data well.", detail)
    if by_order.any():
        detail = (
            "If the rows are in order of time or place, the model misses that dependence and its intervals "
            "are unsound. If the table was only sorted, no harm is done."
        )
        yield Finding(
            "caution", f"Neighbouring values of {listing(misfits['site'][by_order])} are related.", detail
        )
    if misfits.empty:
        detail = "No statistic of the data is extreme among data sets simulated from the fitted model."
        yield Finding("good", "The model check found no misfit.", detail)


def _agreement(comparison: "Comparison") -> Iterator[Finding]:
    for label in comparison.estimators:
        if label not in comparison.results:
            continue
        if reason := doubt(comparison.results[label]):
            yield Finding("bad", f"The data are unlike those that {label} was trained on.", reason)
        # If NUTS failed and another posterior passed, that one is the judge.
        if not comparison.reference or doubt(comparison.results[comparison.best]):
            continue
        parameter, distance = _worst(comparison, label, comparison.best)
        gap = f"{distance:.2f} posterior standard deviations from the {comparison.best} mean"
        if distance <= AGREES:
            yield Finding(
                "good", f"{label} agrees with the exact posterior.", f"No estimate is more than {gap}."
            )
        elif distance <= DISAGREES:
            detail = f"Its estimate of {parameter} is {gap}. For a final answer use ts.posterior."
            yield Finding("caution", f"{label} is near the exact posterior, but not on it.", detail)
        else:
            detail = f"Its estimate of {parameter} is {gap}. Use ts.posterior, or train on more simulations."
            yield Finding("bad", f"{label} disagrees with the exact posterior.", detail)


def _exact_methods(comparison: "Comparison") -> Iterator[Finding]:
    posteriors = {k: v for k, v in comparison.results.items() if is_posterior(v) and k != MEDIAN}
    passed = [label for label, result in posteriors.items() if not doubt(result)]
    if not posteriors:
        detail = "No likelihood method could run. ts.assess measures an estimator on simulations instead."
        yield Finding("caution", "There is no exact answer to check against.", detail)
    for label, result in comparison.results.items():
        if label not in comparison.estimators and label != MEDIAN and (reason := doubt(result)):
            is_reference = label == comparison.reference
            level: Level = "note" if not is_reference else "caution" if passed else "bad"
            advice = f" Rely on {passed[-1]}, which passed; the distances z are not sound." if passed else ""
            yield Finding(level, f"{label} is not reliable here.", reason + advice * is_reference)
    if comparison.reference not in passed:
        return
    parameter, distance, label = max(
        ((*_worst(comparison, k, comparison.best), k) for k in passed), key=lambda found: found[1]
    )
    if distance > AGREES:
        detail = (
            f"{label} and {comparison.reference} both passed their diagnostics, yet their means of "
            f"{parameter} are {distance:.2f} standard deviations apart. The posterior may have heavy tails "
            "or another mode."
        )
        yield Finding("caution", "The exact methods disagree.", detail)
    else:
        others = [label for label in passed if label != comparison.reference]
        detail = f"{comparison.reference} passed its diagnostics"
        detail += (
            f", and {listing(others)} came within {distance:.2f} standard deviations of it."
            if others
            else "."
        )
        yield Finding("good", "The exact posterior is reliable.", detail)


def _modes(comparison: "Comparison") -> Iterator[Finding]:
    best = comparison.results[comparison.best]
    if is_posterior(best) and (count := best.diagnostics.get("modes", 1)) > 1:
        detail = "A mean may lie between them, where the data give no support. Read the densities instead."
        yield Finding("caution", f"The posterior has {count:.0f} modes.", detail)


def _precision(comparison: "Comparison") -> Iterator[Finding]:
    own = comparison.table[comparison.table["method"] == comparison.reference].set_index("parameter")
    ratio = (own["sd"] / own["root_crlb"].where((own["root_crlb"] > 0) & own["z"].notna())).dropna()
    if ratio.empty or not own["reliable"].all():
        return
    ends = dict.fromkeys(f"{end:.2f}" for end in (ratio.min(), ratio.max()))
    detail = (
        f"Posterior standard deviations are {' to '.join(ends)} times the root of the Cramér-Rao bound, "
        "the least error that an unbiased estimator can have."
    )
    if (ratio < 0.7).any():
        yield Finding(
            "note", f"The prior narrows the answer for {listing(ratio.index[ratio < 0.7])}.", detail
        )
    elif (ratio > 1.4).any():
        yield Finding(
            "note", f"The bound understates the uncertainty of {listing(ratio.index[ratio > 1.4])}.", detail
        )
    else:
        yield Finding("note", "The precision is about what the data allow.", detail)


def _speed(comparison: "Comparison") -> Iterator[Finding]:
    seconds = comparison.table.groupby("method", sort=False)["seconds"].first()
    if (label := next((k for k in comparison.estimators if k in seconds), None)) and "NUTS" in seconds:
        trained = comparison.training_seconds
        detail = f"Training took {duration(trained)}, once. " if trained is not None else ""
        compiled = getattr(comparison.results.get("Posterior"), "method", "") == "NUTS"
        detail += f"NUTS took {duration(seconds['NUTS'])}, "
        detail += "after Posterior had compiled it." if compiled else "compilation included."
        yield Finding("note", f"{label} answers in {duration(seconds[label])}.", detail)


def findings(comparison: "Comparison") -> list[Finding]:
    """The gravest first."""
    found = [
        f for part in (_agreement, _modes, _exact_methods, _fit, _precision, _speed) for f in part(comparison)
    ]
    if comparison.skipped:
        found.append(
            Finding("note", f"Could not run: {listing(comparison.skipped)}.", "The reasons are below.")
        )
    return sorted(found, key=lambda finding: -_LEVELS.index(finding.level))
