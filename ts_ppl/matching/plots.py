"""The before-and-after picture of a match."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MAX_COLUMNS = 6
_MAX_POINTS = 1500
_STYLES: tuple[dict[str, Any], ...] = (
    {"color": "0.55", "label": "measurements"},
    {"color": "C0", "label": "transformed reference"},
)


def before_and_after(
    x: np.ndarray, before: np.ndarray, after: np.ndarray, names: list[str] | None, status: str
) -> Figure:
    """A row of histograms for each of the first six columns, and a scatter of the first two."""
    columns = x.shape[1]
    names = names or (["x"] if columns == 1 else [f"x[{index}]" for index in range(columns)])
    shown = min(columns, _MAX_COLUMNS)
    rows = shown + (columns > 1)
    figure, grid = plt.subplots(rows, 2, figsize=(9, 0.7 + 2.6 * rows), layout="constrained", squeeze=False)
    for panels, y, title in zip(
        grid.T, (before, after), ("Before: at init", f"After: {status}"), strict=True
    ):
        panels[0].set_title(title)
        for index in range(shown):
            _histograms(panels[index], x[:, index], y[:, index])
            panels[index].set_xlabel(names[index], parse_math=False)
        if columns > 1:
            for points, style in zip((x, y), _STYLES, strict=True):
                few = points[:: -(-len(points) // _MAX_POINTS)]
                panels[-1].scatter(few[:, 0], few[:, 1], s=6, alpha=0.5, linewidths=0, color=style["color"])
            panels[-1].set(xlim=_span(x[:, 0], y[:, 0]), ylim=_span(x[:, 1], y[:, 1]))
            panels[-1].set_xlabel(names[0], parse_math=False)
            panels[-1].set_ylabel(names[1], parse_math=False)
    figure.legend(*grid[0, 1].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _span(*samples: np.ndarray) -> tuple[float, float]:
    """A range that holds the bulk of each sample, so that heavy tails do not flatten the picture."""
    ends = []
    for values in samples:
        low, lower, upper, high = np.quantile(values, [0, 0.1, 0.9, 1])
        reach = 1.5 * (upper - lower) or np.inf
        ends += [max(low, lower - reach), min(high, upper + reach)]
    margin = 0.03 * (max(ends) - min(ends)) or 0.5
    return min(ends) - margin, max(ends) + margin


def _histograms(panel: Axes, x: np.ndarray, y: np.ndarray) -> None:
    edges = np.linspace(*_span(x, y), int(np.clip(np.sqrt(min(len(x), len(y))), 12, 60)) + 1)
    for values, style, fill in zip((x, y), _STYLES, (True, False), strict=True):
        share = np.histogram(values, edges)[0] / len(values)
        panel.stairs(
            share, edges, fill=fill, alpha=0.6 if fill else 1.0, linewidth=0 if fill else 1.8, **style
        )
    panel.set_ylabel("share of samples")
