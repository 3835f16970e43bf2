"""What a comparison shows, in plain words."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ts_ppl.model.requirements import posterior_method
from ts_ppl.report.outcomes import (
    MEDIAN,
    NUTS,
    POSTERIOR,
    Outcomes,
    doubt,
    equal_draws,
    is_exact,
    is_posterior,
)
from ts_ppl.report.predictive import SERIAL

Level = Literal["note", "good", "caution", "bad"]
_LEVELS = ("note", "good", "caution", "bad")
AGREES, DISAGREES = 0.3, 1.0  # in posterior standard deviations
_MOST_CORRELATED = 64


class Finding(NamedTuple):
    level: Level
    headline: str
    detail: str


def findings(outcomes: Outcomes) -> list[Finding]:
    """The gravest first."""
    checks = _agreement, _joint, _modes, _exact_methods, _fit, _precision, _speed, _skipped
    every = [finding for check in checks for finding in check(outcomes)]
    return sorted(every, key=lambda finding: -_LEVELS.index(finding.level))


def _worst(outcomes: Outcomes, label: str, reference: str) -> tuple[str, float]:
    """The parameter on which a method is farthest from ``reference``, and the distance in that one's sds."""
    table = outcomes.table[outcomes.table["z"].notna()].set_index("parameter")
    rows, exact = (table[table["method"] == method] for method in (label, reference))
    distance = ((rows["estimate"] - exact["estimate"]) / exact["sd"]).abs().dropna()
    return (distance.idxmax(), float(distance.max())) if len(distance) else ("", 0.0)


def _fit(outcomes: Outcomes) -> Iterator[Finding]:
    if (table := outcomes.predictive) is None:
        return
    misfits = table[table["misfit"]]
    ordered = [name for name, site in outcomes.problem.sites.items() if site.scanned or site.event_dim]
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


def _agreement(outcomes: Outcomes) -> Iterator[Finding]:
    for label in outcomes.estimators:
        if label not in outcomes.results:
            continue
        if reason := doubt(outcomes.results[label]):
            yield Finding("bad", f"The data are unlike those that {label} was trained on.", reason)
        # If NUTS failed and another posterior passed, that one is the judge.
        if not outcomes.reference or doubt(outcomes.results[outcomes.best]):
            continue
        parameter, distance = _worst(outcomes, label, outcomes.best)
        gap = f"{distance:.2f} posterior standard deviations from the {outcomes.best} mean"
        exact, judge = posterior_method(outcomes.problem) or "ts.posterior", _judge(outcomes)
        if distance <= AGREES:
            yield Finding("good", f"{label} agrees with {judge}.", f"No estimate is more than {gap}.")
        elif distance <= DISAGREES:
            detail = f"Its estimate of {parameter} is {gap}. For a final answer use {exact}."
            yield Finding("caution", f"{label} is near {judge}, but not on it.", detail)
        else:
            detail = f"Its estimate of {parameter} is {gap}. Use {exact}, or train on more simulations."
            yield Finding("bad", f"{label} disagrees with {judge}.", detail)


def _judge(outcomes: Outcomes) -> str:
    return "the exact posterior" if is_exact(outcomes.results[outcomes.best]) else "the refined posterior"


def _joint(outcomes: Outcomes) -> Iterator[Finding]:
    """Compares the widths of the posteriors, and their rank correlations."""
    is_judged = outcomes.reference and not doubt(outcomes.results[outcomes.best])
    for label, posterior in outcomes.joint.items():
        if posterior.reason and not doubt(outcomes.results[label]):
            yield Finding("bad", f"The joint posterior of {label} is not reliable here.", posterior.reason)
        if not is_judged:
            continue
        own, exact = equal_draws(posterior).align(
            equal_draws(outcomes.results[outcomes.best]), "inner", axis=1
        )
        widths = [table.quantile(0.9) - table.quantile(0.1) for table in (own, exact)]
        if not len(varying := own.columns[(widths[0] > 0) & (widths[1] > 0)][:_MOST_CORRELATED]):
            continue
        ratios = (widths[0] / widths[1])[varying]
        gap = (own[varying].rank().corr() - exact[varying].rank().corr()).abs().max(axis=None)
        span = " to ".join(dict.fromkeys(f"{end:.2f}" for end in (ratios.min(), ratios.max())))
        detail = f"Its intervals are {span} times as wide" + f", and its correlations within {gap:.2f}" * (
            len(varying) > 1
        )
        if ratios.between(0.8, 1.25).all() and gap < 0.15:
            yield Finding(
                "good", f"The joint posterior of {label} has the shape of {_judge(outcomes)}.", f"{detail}."
            )
        else:
            remedy = "Train on more simulations, or spend some near these data with num_simulations=."
            yield Finding(
                "caution",
                f"The joint posterior of {label} differs in shape from {_judge(outcomes)}.",
                f"{detail}. {remedy}",
            )


def _exact_methods(outcomes: Outcomes) -> Iterator[Finding]:
    posteriors = {k: v for k, v in outcomes.results.items() if is_exact(v) and k != MEDIAN}
    passed = [label for label, result in posteriors.items() if not doubt(result)]
    if not posteriors:
        detail = "No likelihood method could run. ts.assess measures an estimator on simulations instead."
        yield Finding("caution", "There is no exact answer to check against.", detail)
    for label, result in outcomes.results.items():
        if label not in outcomes.estimators and label != MEDIAN and (reason := doubt(result)):
            is_reference = label == outcomes.reference
            level: Level = "note" if not is_reference else "caution" if passed else "bad"
            advice = f" Rely on {passed[-1]}, which passed; the distances z are not sound." if passed else ""
            yield Finding(level, f"{label} is not reliable here.", reason + advice * is_reference)
    if outcomes.reference not in passed:
        return
    parameter, distance, label = max(
        ((*_worst(outcomes, k, outcomes.best), k) for k in passed), key=lambda worst: worst[1]
    )
    if distance > AGREES:
        detail = (
            f"{label} and {outcomes.reference} both passed their diagnostics, yet their means of "
            f"{parameter} are {distance:.2f} standard deviations apart. The posterior may have heavy tails "
            "or another mode."
        )
        yield Finding("caution", "The exact methods disagree.", detail)
    else:
        others = [label for label in passed if label != outcomes.reference]
        agreement = f", and {listing(others)} came within {distance:.2f} standard deviations of it"
        detail = f"{outcomes.reference} passed its diagnostics{agreement if others else ''}."
        yield Finding("good", "The exact posterior is reliable.", detail)


def _modes(outcomes: Outcomes) -> Iterator[Finding]:
    best = outcomes.results[outcomes.best]
    if is_posterior(best) and (count := best.diagnostics.get("modes", 1)) > 1:
        detail = "A mean may lie between them, where the data give no support. Read the densities instead."
        yield Finding("caution", f"The posterior has {count:.0f} modes.", detail)


def _precision(outcomes: Outcomes) -> Iterator[Finding]:
    rows = outcomes.table[outcomes.table["method"] == outcomes.reference].set_index("parameter")
    ratio = (rows["sd"] / rows["root_crlb"].where((rows["root_crlb"] > 0) & rows["z"].notna())).dropna()
    if ratio.empty or not rows["reliable"].all():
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


def _speed(outcomes: Outcomes) -> Iterator[Finding]:
    seconds = outcomes.seconds
    if (label := next((k for k in outcomes.estimators if k in outcomes.results), None)) and NUTS in seconds:
        trained = outcomes.training_seconds
        detail = f"Training took {duration(trained)}, once. " if trained is not None else ""
        compiled = getattr(outcomes.results.get(POSTERIOR), "method", "") == "NUTS"
        detail += f"NUTS took {duration(seconds[NUTS])}, "
        detail += "after Posterior had compiled it." if compiled else "compilation included."
        yield Finding("note", f"{label} answers in {duration(seconds[label])}.", detail)


def _skipped(outcomes: Outcomes) -> Iterator[Finding]:
    if outcomes.skipped:
        yield Finding("note", f"Could not run: {listing(outcomes.skipped)}.", "The reasons are below.")


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def listing(items: Iterable[str], most: int = 4) -> str:
    """``a, b and c``, or ``a, b, c, d and 3 more``."""
    names = list(items)
    names = names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)
