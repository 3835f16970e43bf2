"""Joint posteriors against the reference, a pair of parameters at a time."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ts_ppl.report.figures import INK, chosen_entries, colours, legend, plain
from ts_ppl.report.outcomes import Outcomes, equal_draws

_MOST_PARAMETERS, _DOTS, _BINS = 5, 1000, 30


def pairs(outcomes: Outcomes, parameters: Sequence[str] | None = None) -> Figure:
    posteriors, palette = dict(outcomes.joint), colours(outcomes.table["method"].unique())
    if outcomes.reference:
        posteriors, palette = (
            {outcomes.best: outcomes.results[outcomes.best]} | posteriors,
            palette | {outcomes.best: INK},
        )
    if not posteriors:
        raise ValueError("No method gave a posterior. Compare an estimator from ts.train(joint=True).")
    draws = {label: equal_draws(posterior) for label, posterior in posteriors.items()}
    together = pd.concat(draws.values(), join="inner")
    names = chosen_entries(list(together.columns[together.nunique() > 1]), parameters, _MOST_PARAMETERS)
    low, high = together[names].quantile([0.002, 0.998]).to_numpy()
    limits = np.column_stack([low - 0.08 * (high - low), high + 0.08 * (high - low)])
    side = min(2.6 * len(names) + 1, 10)
    figure, axes = plt.subplots(
        len(names), len(names), figsize=(side, side), squeeze=False, layout="constrained", sharex="col"
    )
    for (i, j), panel in np.ndenumerate(axes):
        panel.set_visible(j <= i)
        panel.spines[["top", "right", *["left"] * (i == j)]].set_visible(False)
        for label, table in draws.items() if j <= i else ():
            if i == j:
                style = {"histtype": "step", "linewidth": 1.4, "density": True}
                panel.hist(table[names[i]], _BINS, range=limits[i], color=palette[label], **style)
            else:
                dots = table[[names[j], names[i]]].head(_DOTS).to_numpy().T
                panel.scatter(*dots, s=6, alpha=0.35, color=palette[label], linewidths=0)
        panel.set(xlim=limits[j], xlabel=plain(names[j]) * (i == len(names) - 1))
        panel.set(**({"yticks": []} if i == j else {"ylim": limits[i], "ylabel": plain(names[i]) * (j == 0)}))
        panel.tick_params(labelsize=9, labelleft=j == 0)
        panel.locator_params(axis="x", nbins=4)
    legend(figure, {label: Line2D([], [], color=palette[label], marker="o", markersize=4) for label in draws})
    return figure
