"""A comparison as terminal text, as a notebook cell and as a page."""

import functools
import textwrap
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from ts_ppl.report.outcomes import Outcomes, is_exact
from ts_ppl.report.verdict import AGREES, DISAGREES, duration, findings, listing

_TEXT_PARAMETERS, _CELL_PARAMETERS, _PAGE_PARAMETERS, _CARDS = 10, 20, 200, 4
_MARKS = {"good": "[ok]", "note": " -  ", "caution": "[!] ", "bad": "[!!]"}


def number(value: float, spread: float) -> str:
    """``value`` to the second significant digit of its uncertainty, so that 1e9 + 0.25 keeps its quarter."""
    if np.isnan(value):
        return "–"
    if not (np.isfinite(value) and 0 < spread < np.inf):
        return f"{value:.4g}"
    place = int(np.floor(np.log10(spread))) - 1
    size = int(np.floor(np.log10(max(abs(value), spread))))
    if -5 < size < 12 and place < 6:
        return f"{value:z,.{min(max(-place, 0), 15 - size)}f}"
    return f"{value:.{min(size - place, 15)}e}"


def _varying(outcomes: Outcomes) -> np.ndarray:
    """The parameters to show: all but the entries that the model fixes."""
    table = outcomes.table
    varying = table[table["z"].notna()]
    return (table if varying.empty else varying)["parameter"].unique()


def _estimates(outcomes: Outcomes, most: int) -> pd.DataFrame:
    """The first parameters' rows, by parameter, with the numbers as text."""
    table, names = outcomes.table, _varying(outcomes)[:most]
    groups = []
    for name in names:
        rows = table[table["parameter"] == name]
        spread = rows["sd"].where(rows["sd"] > 0).min()
        text = rows[["estimate", "sd", "low", "high", "root_crlb"]].map(number, spread=spread)
        level = np.select([rows["z"].abs() > DISAGREES, rows["z"].abs() > AGREES], ["bad", "caution"], "")
        z = rows["z"].map(lambda z: "–" if np.isnan(z) else f"{z:+z.2f}")
        groups.append(
            text.assign(parameter=name, method=rows["method"], z=z, level=level, reliable=rows["reliable"])
        )
    return pd.concat(groups)


def _methods(outcomes: Outcomes) -> pd.DataFrame:
    first = outcomes.table.groupby("method", sort=False).first()
    return first[["reliable", "diagnostics"]].assign(time=first["seconds"].map(duration))


def _by_reason(skipped: Mapping[str, str]) -> dict[str, str]:
    return {listing([k for k, v in skipped.items() if v == reason], 9): reason for reason in skipped.values()}


def _wrapped(first: str, text: str) -> str:
    """Indented lines are code, and stay as they are."""
    lines = f"{first}{text}".splitlines()
    return "\n".join(
        textwrap.fill(
            line, 100, initial_indent="     " * (i > 0), subsequent_indent="     ", break_on_hyphens=False
        )
        for i, line in enumerate(lines)
    )


def reasons(skipped: Mapping[str, str]) -> str:
    return "\n".join(_wrapped(f"{labels}: ", reason) for labels, reason in _by_reason(skipped).items())


def text(outcomes: Outcomes) -> str:
    estimates = _estimates(outcomes, _TEXT_PARAMETERS).set_index(["parameter", "method"])
    hidden = len(_varying(outcomes)) - _TEXT_PARAMETERS
    z = f"; z is in posterior sds from the {outcomes.reference} mean" if outcomes.reference else ""
    parts = [
        f"Comparison for {outcomes.problem.name}, with {100 * outcomes.prob:g}% intervals{z}.",
        "\n".join(_wrapped(f"{_MARKS[f.level]} ", f"{f.headline} {f.detail}") for f in findings(outcomes)),
        estimates[["estimate", "z", "sd", "low", "high", "root_crlb"]].to_string(),
        f"({hidden:,} more parameters are in .table)" if hidden > 0 else "",
        _methods(outcomes).to_string(index_names=False),
        reasons(outcomes.skipped),
    ]
    return "\n\n".join(filter(None, parts))


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ts_ppl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment


def _context(outcomes: Outcomes, most: int) -> dict[str, Any]:
    estimates = _estimates(outcomes, most)
    return {
        "comparison": outcomes,
        "findings": findings(outcomes),
        "percent": f"{100 * outcomes.prob:g}%",
        "estimates": {
            name: rows.to_dict("records") for name, rows in estimates.groupby("parameter", sort=False)
        },
        "cards": estimates[estimates["method"] == outcomes.best].head(_CARDS).to_dict("records"),
        "hidden": max(len(_varying(outcomes)) - most, 0),
        "methods": _methods(outcomes).to_dict("index"),
        "skipped": _by_reason(outcomes.skipped),
    }


def cell(outcomes: Outcomes) -> str:
    return _templates().get_template("cell.html").render(_context(outcomes, _CELL_PARAMETERS))


def page(outcomes: Outcomes, title: str) -> str:
    from ts_ppl.report.comparison_plots import images

    problem = outcomes.problem
    masks = [np.broadcast_to(problem.observations[n].mask, y.shape) for n, y in problem.observed.items()]
    context: dict[str, Any] = _context(outcomes, _PAGE_PARAMETERS) | {
        "title": title,
        "exact": is_exact(outcomes.results[outcomes.best]),
        "images": images(outcomes),
        "size": sum(int(mask.sum()) for mask in masks),
        "count": len(_varying(outcomes)),
        "checks": [] if outcomes.predictive is None else outcomes.predictive.to_dict("records"),
    }
    return _templates().get_template("report.html").render(context)
