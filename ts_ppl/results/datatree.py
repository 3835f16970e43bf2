"""A posterior in ArviZ's layout."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ts_ppl._core.labels import unflatten
from ts_ppl.model.problem import Problem
from ts_ppl.model.sites import Site
from ts_ppl.results.sample import Sample, target_shapes

_MOST_DRAWS = 4000
_MOST_VALUES = 2**28  # in the pointwise log-likelihood: 2 GB


def _plain(name: str) -> str:
    """A DataTree reads a slash as a path, so names get the division slash, which looks the same."""
    return name.replace("/", "\u2215")


def _stacked(parts: dict[int, np.ndarray], labels: pd.Index | None, axis: int) -> np.ndarray:
    """The data sets along ``axis``, with NaN for the invalid ones and beyond the end of the shorter ones."""
    if labels is None:
        return parts[0]
    shapes = {part.shape for part in parts.values()}
    if len(parts) == len(labels) and len(shapes) == 1:
        return np.stack([parts[row] for row in range(len(labels))], axis)
    stack = np.full((len(labels), *map(max, zip(*shapes, strict=True))), np.nan)
    for row, part in parts.items():
        stack[row, ...][tuple(slice(n) for n in part.shape)] = part
    return np.moveaxis(stack, 0, axis)


def to_datatree(
    problem: Problem, labels: pd.Index | None, samples: dict[int, Sample], log_likelihood: bool
) -> xr.DataTree:
    if not samples:
        raise ValueError("Every data set of the batch is invalid, so there are no draws to export.")
    layouts = {(sample.chains, len(sample.weights)) for sample in samples.values()}
    chains, count = min(layouts)
    if len(layouts) > 1 or not chains:
        # Two arbitrary halves, because ArviZ's R-hat and some of its plots need more than one chain.
        chains, count = 2, max(min(_MOST_DRAWS, *(size for _, size in layouts)) // 2, 1) * 2
    picks = {row: sample.resampled(count) for row, sample in samples.items()}
    for row, sample in samples.items():
        if not sample.chains:  # repeats of one draw lie side by side, where they would pass for a stuck chain
            np.random.default_rng(row).shuffle(picks[row])

    batch = [] if labels is None else ["dataset"]
    taken = {"chain", "draw", "sample", *batch}

    def variable(name: str) -> str:
        return _plain(name) + "_" * (name in taken)

    def dims(site: Site, ndim: int) -> list[str]:
        names = [plate or f"{site.name}_dim_{i}" for i, plate in enumerate(site.dims[:ndim])]
        return [_plain(name) + "_dim" * (name in taken or name in problem.sites) for name in names]

    def drawn(parts: dict[int, np.ndarray], site: Site | None = None) -> tuple[list[str], np.ndarray]:
        array = _stacked({row: p.reshape(chains, -1, *p.shape[1:]) for row, p in parts.items()}, labels, 2)
        return ["chain", "draw", *batch, *(dims(site, array.ndim - 2 - len(batch)) if site else [])], array

    values = {row: unflatten(s.values[picks[row]], target_shapes(problem)) for row, s in samples.items()}
    groups: dict[str, dict[str, Any]] = {
        "posterior": {
            variable(name): drawn({row: sites[name] for row, sites in values.items()}, problem.sites[name])
            for name in problem.targets
        }
    }
    data = [problem.sites[name] for name in problem.observed]
    groups["observed_data"] = {
        variable(site.name): (
            batch + dims(site, len(site.shape)),
            _stacked({row: sample.observed(site.name) for row, sample in samples.items()}, labels, 0),
        )
        for site in data
    }
    if all(sample.stats for sample in samples.values()):
        groups["sample_stats"] = {
            name: drawn({row: sample.stats[name][picks[row]] for row, sample in samples.items()})
            for name in next(iter(samples.values())).stats
        }
    if log_likelihood:
        data = problem.program.of_kind("data")
        problems = [sample.likelihood.group.problem for sample in samples.values()]
        size = count * sum(each.sites[site.name].size for each in problems for site in data)
        if size > _MOST_VALUES:
            raise ValueError(
                f"The pointwise log-likelihood would take {size * 8 / 2**30:.1f} GB, and the limit is 2 GB. "
                "Ask for fewer draws (num_draws= or num_samples=), or fit fewer data sets at a time."
            )
        groups["log_likelihood"] = {
            variable(site.name): drawn(
                {row: s.log_likelihood(site.name, picks[row]) for row, s in samples.items()}, site
            )
            for site in data
        }
    return xr.DataTree.from_dict({name: _dataset(group, labels) for name, group in groups.items() if group})


def _dataset(variables: dict[str, Any], labels: pd.Index | None) -> xr.Dataset:
    dataset = xr.Dataset(variables, attrs={"inference_library": "ts_ppl"})
    coords: dict[Any, Any] = {dim: np.arange(size) for dim, size in dataset.sizes.items()}
    if labels is not None:
        nested = isinstance(labels, pd.MultiIndex)
        coords["dataset"] = [", ".join(map(str, label)) for label in labels] if nested else labels.to_numpy()
    return dataset.assign_coords(coords)
