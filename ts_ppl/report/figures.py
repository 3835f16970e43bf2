"""What the plots share: colours, plain labels, and the conversion to an image for a page."""

import base64
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

INK, GREY = "#1c2733", "#8a96a3"
# Distinct under the common kinds of colour blindness.
_PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7a6a00"]


def colours(labels: Iterable[str]) -> dict[str, str]:
    return {label: _PALETTE[i % len(_PALETTE)] for i, label in enumerate(labels)}


def plain(text: Any) -> str:
    """The user's text, kept from being read as a formula."""
    return str(text).replace("$", r"\$")


def chosen_entries(known: list[str], wanted: Sequence[str] | None, most: int) -> list[str]:
    """Entries by their name or by their site's; by default the first few."""
    if wanted is None:
        return known[:most]
    matches = {
        w: [n for n in known if n == w or n.startswith(f"{w}[")] for w in np.atleast_1d(wanted).tolist()
    }
    if not matches or not all(matches.values()):
        raise ValueError(f"Cannot plot the parameters {list(matches)}. Choose from {known}.")
    return [name for names in matches.values() for name in names]


def grid(rows: int, columns: int, height: float = 3.0) -> tuple[Figure, np.ndarray]:
    figure, axes = plt.subplots(
        rows, columns, figsize=(3.6 * columns, height * rows), squeeze=False, layout="constrained"
    )
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    labels = [plain(label) for label in handles]
    columns = max(int(figure.get_figwidth() // 1.6), 1)
    figure.legend(list(handles.values()), labels, loc="outside upper center", ncols=columns, frameon=False)


def as_data_url(figure: Figure) -> str:
    """The figure as a PNG for an ``img`` element. Closes the figure."""
    buffer = io.BytesIO()
    # The font may lack a glyph of some name, but the tables beside the figure show it in full.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(buffer, format="png", dpi=130, facecolor="white", metadata={"Software": None})
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
