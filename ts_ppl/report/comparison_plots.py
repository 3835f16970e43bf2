"""The plots of the HTML report.

Variables go to ArviZ under numbers and get their names back as titles: it keeps them in a tree, where a slash
would be a path.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import arviz_plots
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ts_ppl._core.labels import entry_names
from ts_ppl.report.figures import GREY, INK, as_data_url, colours, grid, legend, plain
from ts_ppl.report.outcomes import NUTS, Outcomes, is_posterior
from ts_ppl.report.pair_plot import pairs

_MOST_PANELS, _MOST_TRACES, _MOST_SITES = 12, 6, 4
_WIDTH = 10.0  # inches, for three panels across the page
_BLUE = "#0072b2"
_STYLE = {
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _numbered(arrays: Sequence[np.ndarray], *dims: str) -> xr.Dataset:
    dataset = xr.Dataset({f"v{i}": ([d.format(i) for d in dims], array) for i, array in enumerate(arrays)})
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})


def _layout(panels: int, height: float, width: float = _WIDTH) -> dict[str, Any]:
    columns = 2 if panels == 4 else min(panels, 3)
    size = (width, height * -(-panels // columns) + 0.4)
    return {
        "backend": "matplotlib",
        "col_wrap": columns,
        "figure_kwargs": {"figsize": size, "layout": "constrained"},
    }


def _panels(plots: Any, titles: Sequence[str]) -> list[Any]:
    panels = [plots.get_viz("plot", f"v{i}") for i in range(len(titles))]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(plain(title), fontsize=11, fontweight="bold", loc="left")
        panel.set(title="", xlabel="", ylabel="")
        panel.tick_params(labelsize=9)
        panel.locator_params(nbins=5)
    return panels


def _draws(posterior: Any, most: int) -> dict[str, np.ndarray]:
    """``(chain, draw)`` for the first entries that vary."""
    sample = posterior.samples[0]
    flat = sample.values[sample.resampled(len(sample.weights) if sample.chains else 4000)]
    usable = np.flatnonzero(np.isfinite(flat).all(0) & (flat.min(0) < flat.max(0)))[:most]
    names = entry_names(posterior.shapes)
    return {names[i]: flat[:, i].reshape(max(sample.chains, 1), -1) for i in usable}


def _intervals(panel: Any, rows: pd.DataFrame, palette: dict[str, str], top: float) -> None:
    """Each method's estimate and interval, one below the other under the axis of a density."""
    positions = -0.11 * top * (1.2 + np.arange(len(rows)))
    shades = [palette[method] for method in rows["method"]]
    panel.hlines(positions, rows["low"], rows["high"], colors=shades, linewidth=2)
    panel.scatter(rows["estimate"], positions, c=shades, s=30, zorder=3, edgecolors="white", linewidths=0.8)
    panel.set(ylim=(positions[-1] - 0.11 * top, panel.dataLim.y1 * 1.05 if panel.lines else 0), yticks=[])
    panel.spines["left"].set_visible(False)


def estimates(outcomes: Outcomes) -> Figure:
    table, best = outcomes.table, outcomes.results[outcomes.best]
    palette = colours(table["method"].unique())
    draws = _draws(best, _MOST_PANELS) if is_posterior(best) else {}
    names = list(draws) or list(table["parameter"].unique()[:_MOST_PANELS])
    if draws:
        # The far tails of a skewed posterior would squeeze its body into one bin of the density.
        bodies = [
            np.sort(values, axis=None)[values.size // 500 : -1 - values.size // 500][None]
            for values in draws.values()
        ]
        hidden: Any = dict.fromkeys(("credible_interval", "point_estimate", "point_estimate_text"), False)
        plots = arviz_plots.plot_dist(
            xr.DataTree.from_dict({"posterior": _numbered(bodies, "chain", "draw")}),
            kind="kde",
            visuals=hidden | {"dist": {"color": GREY}, "face": {"color": GREY, "alpha": 0.2}},
            **_layout(len(names), 2.7),
        )
        figure, panels = plots.get_viz("figure"), _panels(plots, names)
    else:
        figure, axes = grid(-(-len(names) // 3), 3, height=1.6)
        panels = list(axes.flat[: len(names)])
        for panel, name in zip(panels, names, strict=True):
            panel.set_title(plain(name))
        for unused in axes.flat[len(names) :]:
            unused.set_visible(False)
    for panel, name in zip(panels, names, strict=True):
        _intervals(panel, table[table["parameter"] == name], palette, panel.dataLim.y1 if draws else 1.0)
    legend(
        figure,
        {method: Line2D([], [], color=shade, marker="o", markersize=5) for method, shade in palette.items()},
    )
    return figure


def predictive(curves: dict[str, np.ndarray]) -> Figure:
    curves = {name: values[np.isfinite(values).all(1)] for name, values in curves.items()}
    # Heavy tails would leave the observed values in a sliver of the axis.
    spans = [(v[0, 0], v[0, -1], np.ptp(v[0]) or np.ptp(v) or 1.0) for v in curves.values()]
    shown = [
        v.clip(low - span, high + span) for v, (low, high, span) in zip(curves.values(), spans, strict=True)
    ]
    count = min(map(len, shown)) - 1
    groups = {
        "observed_data": _numbered([values[0] for values in shown], "row{}"),
        "posterior_predictive": _numbered(
            [values[None, 1 : count + 1] for values in shown], "chain", "draw", "row{}"
        ),
    }
    plots = arviz_plots.plot_ppc_dist(
        xr.DataTree.from_dict(groups),
        kind="ecdf",
        num_samples=count,
        visuals={
            "predictive_dist": {"color": _BLUE, "alpha": 0.2},
            "observed_dist": {"color": INK},
            "remove_axis": False,
        },
        **_layout(len(shown), 2.7, 4.0 if len(shown) == 1 else _WIDTH),
    )
    for panel in _panels(plots, list(curves)):
        panel.set_ylabel("share of values below", fontsize=9)
    figure = plots.get_viz("figure")
    legend(
        figure, {"observed": Line2D([], [], color=INK), "simulated": Line2D([], [], color=_BLUE, alpha=0.5)}
    )
    return figure


def traces(draws: dict[str, np.ndarray]) -> Figure:
    tree = xr.DataTree.from_dict({"posterior": _numbered(list(draws.values()), "chain", "draw")})
    visuals: Any = {"trace": {"width": 0.5, "alpha": 0.7}, "divergence": False}
    plots = arviz_plots.plot_trace(tree, visuals=visuals, **_layout(len(draws), 1.6))
    _panels(plots, list(draws))
    return plots.get_viz("figure")


def images(outcomes: Outcomes) -> dict[str, str]:
    """The plots that apply, as data URLs."""
    curves = {} if outcomes.check is None else outcomes.check.curves
    curves = dict([(name, values) for name, values in curves.items() if values.shape[1] > 1][:_MOST_SITES])
    chains = _draws(outcomes.results[NUTS], _MOST_TRACES) if NUTS in outcomes.results else {}
    with plt.style.context(["default", _STYLE]), plt.ioff(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz_plots")  # its use of xarray
        urls = {"estimates": as_data_url(estimates(outcomes))}
        if curves:
            # ArviZ suggests other plots for discrete data, but a distribution function suits any.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                urls["predictive"] = as_data_url(predictive(curves))
        if outcomes.joint:
            urls["pairs"] = as_data_url(pairs(outcomes))
        if chains:
            urls["traces"] = as_data_url(traces(chains))
    return urls
