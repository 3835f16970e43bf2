"""The plots of an Assessment, each from its table of trials."""

from collections.abc import Sequence

import arviz_plots
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.stats import binom

from ts_ppl.report.figures import GREY, INK, chosen_entries, colours, grid, legend, plain

_MAX_PANELS, _MAX_DOTS = 6, 2000


def _chosen(trials: pd.DataFrame, wanted: Sequence[str] | None) -> list[str]:
    return chosen_entries(list(trials["parameter"].unique()), wanted, _MAX_PANELS)


def _scale(values: pd.Series) -> str:
    return "log" if 0 < 50 * values.min() < values.max() else "linear"


def recovery(trials: pd.DataFrame, parameters: Sequence[str] | None) -> Figure:
    names, palette = _chosen(trials, parameters), colours(trials["method"].unique())
    figure, axes = grid(len(palette), len(names))
    for row, (method, colour) in zip(axes, palette.items(), strict=True):
        for panel, name in zip(row, names, strict=True):
            rows = trials[(trials["method"] == method) & (trials["parameter"] == name)]
            rows = rows.dropna(subset="estimate")
            panel.set(title=plain(name), xlabel="true value", ylabel=plain(f"{method} estimate"))
            panel.set_visible(not rows.empty)
            if not rows.empty:
                rows = rows.iloc[:: -(-len(rows) // _MAX_DOTS)]
                values = pd.concat([rows["truth"], rows["estimate"]])
                panel.plot(*[[values.min(), values.max()]] * 2, color=GREY, linewidth=1, zorder=0)
                panel.scatter(rows["truth"], rows["estimate"], s=7, alpha=0.4, color=colour, linewidths=0)
                panel.set(xscale=_scale(values), yscale=_scale(values))
    return figure


def risk(trials: pd.DataFrame, parameters: Sequence[str] | None) -> Figure:
    names, palette = _chosen(trials, parameters), colours(trials["method"].unique())
    over_prior = (trials["point"] == "prior").all()
    figure, axes = grid(1, len(names), height=3.4)
    handles = {}
    for panel, name in zip(axes[0], names, strict=True):
        by_method = trials[trials["parameter"] == name].groupby("method", sort=False)
        for i, (method, rows) in enumerate(by_method):
            bins = np.ceil(rows["truth"].rank(pct=True) * np.clip(len(rows) // 50, 1, 10))
            groups = rows.assign(loss=(rows["estimate"] - rows["truth"]) ** 2).groupby(
                bins if over_prior else "point"
            )
            mse, bound = groups["loss"].mean(), groups["crlb"].mean()
            x = groups["truth"].median() if over_prior else mse.index.to_series().astype(float)
            offset = 0 if over_prior else 0.5 * ((i + 0.5) / len(palette) - 0.5)
            handles[str(method)] = panel.errorbar(
                x + offset,
                mse,
                groups["loss"].sem(),
                fmt="o-" if over_prior else "o",
                ms=4,
                color=palette[str(method)],
            )
        if bound.notna().any():
            style = {"linestyle": "--"} if over_prior else {"linestyle": "", "marker": "_", "ms": 26}
            (handles["Cramér-Rao bound"],) = panel.plot(x, bound, color=INK, **style)
        panel.set(
            title=plain(name), ylabel="mean squared error", yscale="log" if (mse > 0).any() else "linear"
        )
        if over_prior:
            panel.set(xlabel="true value", xscale=_scale(x))
        else:
            ticks = [f"{i}\n{value:.3g}" for i, value in groups["truth"].mean().items()]
            panel.set(xlabel="point, and true value", xticks=x, xticklabels=ticks, xlim=(-0.5, len(x) - 0.5))
    legend(figure, handles)
    return figure


def calibration(trials: pd.DataFrame, parameters: Sequence[str] | None) -> Figure:
    names = _chosen(trials, parameters)
    shown = trials[trials["parameter"].isin(names)].dropna(subset="estimate")
    groups = shown.groupby(["method", "parameter"], sort=False)
    count = min(groups.size().min(), _MAX_DOTS)
    levels = {
        f"{name}, {method}": (("chain", "draw"), rows["level"].sample(count, random_state=0).to_numpy()[None])
        for (method, name), rows in groups
    }
    # Numbered, because ArviZ keeps variables in a tree, where a slash in a name would be a path.
    tree = xr.DataTree.from_dict(
        {"prior_sbc": xr.Dataset({f"v{i}": v for i, v in enumerate(levels.values())})}
    )
    size = (3.6 * len(names), 3.0 * -(-len(levels) // len(names)))
    plots = arviz_plots.plot_ecdf_pit(
        tree,
        backend="matplotlib",
        visuals={"remove_axis": False},
        col_wrap=len(names),
        figure_kwargs={"figsize": size, "layout": "constrained"},
    )
    for i, title in enumerate(levels):
        panel = plots.get_viz("plot", f"v{i}")
        panel.set(title=plain(title), xlabel="stated coverage", ylabel="actual minus stated")
        panel.axhline(0, color=GREY, linewidth=1, zorder=0)
    return plots.get_viz("figure")


def ranks(trials: pd.DataFrame, parameters: Sequence[str] | None) -> Figure:
    trials = trials.dropna(subset="rank")
    if trials.empty:
        raise ValueError("Ranks need draws. Assess an estimator from ts.train(joint=True), or ts.posterior.")
    names, palette = _chosen(trials, parameters), colours(trials["method"].unique())
    columns = min(len(names) + 1, 4)
    lines = -(-(len(names) + 1) // columns)
    figure, axes = grid(lines * len(palette), columns, height=2.4)
    for panels, (method, colour) in zip(axes.reshape(len(palette), -1), palette.items(), strict=True):
        rows = trials[trials["method"] == method]
        series = [(name, "rank of the truth", rows["rank"][rows["parameter"] == name]) for name in names]
        levels = rows.drop_duplicates(["point", "repeat"])["joint_level"]
        series.append(("all together", "level of the joint region through the truth", levels))
        for panel in panels:
            panel.set_visible(False)
        for panel, (title, label, values) in zip(panels, series, strict=False):
            bins = int(np.clip(len(values) // 40, 4, 20))
            panel.hist(values, bins, range=(0, 1), color=colour, alpha=0.75, rwidth=0.94)
            panel.axhspan(
                *binom.ppf([0.005, 0.995], len(values), 1 / bins), color=GREY, alpha=0.3, linewidth=0
            )
            panel.set(title=plain(f"{title}, {method}"), xlabel=label, xlim=(0, 1), visible=len(values) > 0)
        panels[0].set_ylabel("data sets")
    legend(figure, {"99% range if calibrated": Patch(color=GREY, alpha=0.3, linewidth=0)})
    return figure
