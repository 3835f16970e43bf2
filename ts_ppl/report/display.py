"""A comparison as terminal text, as a notebook cell and as a page."""

import functools
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd

from ts_ppl.report.verdict import AGREES, DISAGREES
from ts_ppl.report.wording import duration, listing, number

if TYPE_CHECKING:
    from ts_ppl.report.comparison import Comparison

_TEXT_PARAMETERS, _CELL_PARAMETERS, _PAGE_PARAMETERS, _CARDS = 10, 20, 200, 4
_MARKS = {"good": "[ok]", "note": " -  ", "caution": "[!] ", "bad": "[!!]"}


def _varying(comparison: "Comparison") -> np.ndarray:
    """The parameters to show: all but the entries that the model fixes."""
    table = comparison.table
    varying = table[table["z"].notna()]
    return (table if varying.empty else varying)["parameter"].unique()


def _estimates(comparison: "Comparison", most: int) -> pd.DataFrame:
    """The first parameters' rows, by parameter, with the numbers as text."""
    table, names = comparison.table, _varying(comparison)[:most]
    groups = []
    for name in names:
        own = table[table["parameter"] == name]
        spread = own["sd"].where(own["sd"] > 0).min()
        text = own[["estimate", "sd", "low", "high", "root_crlb"]].map(number, spread=spread)
        level = np.select([own["z"].abs() > DISAGREES, own["z"].abs() > AGREES], ["bad", "caution"], "")
        z = own["z"].map(lambda z: "–" if np.isnan(z) else f"{z:+z.2f}")
        groups.append(
            text.assign(parameter=name, method=own["method"], z=z, level=level, reliable=own["reliable"])
        )
    return pd.concat(groups)


def _methods(comparison: "Comparison") -> pd.DataFrame:
    first = comparison.table.groupby("method", sort=False).first()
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


def text(comparison: "Comparison") -> str:
    estimates = _estimates(comparison, _TEXT_PARAMETERS).set_index(["parameter", "method"])
    hidden = len(_varying(comparison)) - _TEXT_PARAMETERS
    z = f"; z is in posterior sds from the {comparison.reference} mean" if comparison.reference else ""
    parts = [
        f"Comparison for {comparison.problem.name}, with {100 * comparison.prob:g}% intervals{z}.",
        "\n".join(_wrapped(f"{_MARKS[f.level]} ", f"{f.headline} {f.detail}") for f in comparison.findings),
        estimates[["estimate", "z", "sd", "low", "high", "root_crlb"]].to_string(),
        f"({hidden:,} more parameters are in .table)" if hidden > 0 else "",
        _methods(comparison).to_string(index_names=False),
        reasons(comparison.skipped),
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


def _context(comparison: "Comparison", most: int) -> dict[str, Any]:
    estimates = _estimates(comparison, most)
    return {
        "comparison": comparison,
        "percent": f"{100 * comparison.prob:g}%",
        "estimates": {
            name: own.to_dict("records") for name, own in estimates.groupby("parameter", sort=False)
        },
        "cards": estimates[estimates["method"] == comparison.best].head(_CARDS).to_dict("records"),
        "hidden": max(len(_varying(comparison)) - most, 0),
        "methods": _methods(comparison).to_dict("index"),
        "skipped": _by_reason(comparison.skipped),
    }


def fragment(comparison: "Comparison") -> str:
    return _templates().get_template("cell.html").render(_context(comparison, _CELL_PARAMETERS))


def page(comparison: "Comparison", title: str) -> str:
    from ts_ppl.report.comparison_plots import images

    problem = comparison.problem
    return (
        _templates()
        .get_template("report.html")
        .render(
            _context(comparison, _PAGE_PARAMETERS),
            title=title,
            images=images(comparison),
            size=sum(
                int(np.broadcast_to(problem.observations[n].mask, v.shape).sum())
                for n, v in problem.observed.items()
            ),
            count=len(_varying(comparison)),
            checks=[] if comparison.predictive is None else comparison.predictive.to_dict("records"),
        )
    )
