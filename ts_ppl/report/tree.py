"""A comparison in ArviZ's layout."""

from typing import TYPE_CHECKING

import xarray as xr

from ts_ppl.report.outcomes import is_posterior

if TYPE_CHECKING:
    from ts_ppl.report.comparison import Comparison


def to_datatree(comparison: "Comparison", log_likelihood: bool) -> xr.DataTree:
    best, table = comparison.results[comparison.best], comparison.table
    tree = best.to_datatree(log_likelihood=log_likelihood) if is_posterior(best) else xr.DataTree()
    if comparison.check is not None:
        pairs = zip(
            tree["observed_data"].data_vars.items(), comparison.check.replicates.values(), strict=True
        )
        replicates = {name: (("chain", "draw", *seen.dims), values[None]) for (name, seen), values in pairs}
        dataset = xr.Dataset(replicates)
        tree["posterior_predictive"] = dataset.assign_coords({d: range(n) for d, n in dataset.sizes.items()})
    # Plain arrays of floats and strings, so that the tree can be written to netCDF.
    axes = {axis: table[axis].unique().tolist() for axis in ("method", "parameter")}
    numbers = table.set_index(list(axes)).drop(columns="diagnostics").astype(float)
    wide = {
        column: (tuple(axes), values.unstack().loc[axes["method"], axes["parameter"]].to_numpy())
        for column, values in numbers.items()
    }
    dataset = xr.Dataset(wide, axes, {"verdict": comparison.verdict, "prob": comparison.prob})
    tree["comparison"] = dataset.rename(method="estimator")  # xarray's sel() has its own method=
    return tree
