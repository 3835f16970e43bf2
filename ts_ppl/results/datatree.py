"""A posterior in ArviZ's layout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ts_ppl._core.labels import Shapes, unflatten
from ts_ppl.model.problem import Problem
from ts_ppl.results.pointwise import Terms, joined, observation_terms
from ts_ppl.results.sample import Sample

_MOST_DRAWS, _DRAWS_PER_ESS = 4000, 10
_OBSERVATION = "_observation"  # ends the name of an axis that lists the entries that are observations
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


@dataclass(frozen=True, eq=False)
class Export:
    """Equally weighted draws of a posterior, at most ``most_draws`` of them, and what belongs to each."""

    problem: Problem  # or None, for an estimator's draws from bare data
    shapes: Shapes
    labels: pd.Index | None
    samples: dict[int, Sample]
    most_draws: float = math.inf

    @cached_property
    def _layout(self) -> tuple[int, int]:
        """The number of chains, and of draws in them all."""
        if not self.samples:
            raise ValueError("Every data set of the batch is invalid, so there are no draws to export.")
        layouts = {(sample.chains, len(sample.weights)) for sample in self.samples.values()}
        chains, count = min(layouts)
        if len(layouts) > 1 or not chains:
            # Two arbitrary halves, because ArviZ's R-hat and some of its plots need more than one chain.
            ess = np.nan_to_num(max(sample.ess for sample in self.samples.values()))
            chains, count = 2, min(_MOST_DRAWS, int(max(_DRAWS_PER_ESS * ess, 8)), *(n for _, n in layouts))
        return chains, max(int(min(count, self.most_draws)) // chains, 1) * chains

    @cached_property
    def picks(self) -> dict[int, np.ndarray]:
        """By data set, the draws that are exported, chain after chain.

        Repeats of one draw lie side by side, so that ArviZ's effective sample size counts them as one.
        """
        picks = {row: sample.resampled(self._layout[1]) for row, sample in self.samples.items()}
        thinned = (row for row, sample in self.samples.items() if sample.stored_quantiles is not None)
        return picks | {row: np.sort(picks[row]) for row in thinned}

    @property
    def _batch(self) -> list[str]:
        return [] if self.labels is None else ["dataset"]

    def _is_taken(self, name: str) -> bool:
        return name in ("chain", "draw", "sample", *self._batch)

    def _variable(self, name: str) -> str:
        return _plain(name) + "_" * self._is_taken(name)

    def _dims(self, site: str, ndim: int) -> list[str]:
        sites = self.problem.sites if self.problem else {}
        plates = sites[site].dims[:ndim] if site in sites else [None] * ndim
        names = [plate or f"{site}_dim_{i}" for i, plate in enumerate(plates)]
        return [_plain(name) + "_dim" * (self._is_taken(name) or name in sites) for name in names]

    def _drawn(self, parts: dict[int, np.ndarray], site: str | None = None) -> tuple[list[str], np.ndarray]:
        chains = self._layout[0]
        array = _stacked({i: p.reshape(chains, -1, *p.shape[1:]) for i, p in parts.items()}, self.labels, 2)
        dims = self._dims(site, array.ndim - 2 - len(self._batch)) if site else []
        return ["chain", "draw", *self._batch, *dims], array

    def tree(
        self, log_likelihood: bool, log_prior: bool | None, replicates: Mapping[str, np.ndarray] | None = None
    ) -> xr.DataTree:
        """``replicates`` holds, by site, a simulated data set for each of one data set's ``picks``."""
        samples, picks = self.samples, self.picks
        values = {row: unflatten(s.values[picks[row]], self.shapes) for row, s in samples.items()}
        groups: dict[str, dict[str, Any]] = {}
        groups["posterior"] = {
            name: self._drawn({row: each[name] for row, each in values.items()}, name) for name in self.shapes
        }
        data = {row: sample.observed() for row, sample in samples.items()}
        groups["observed_data"] = {
            name: (
                self._batch + self._dims(name, first.ndim),
                _stacked({row: each[name] for row, each in data.items()}, self.labels, 0),
            )
            for name, first in next(iter(data.values())).items()
        }
        groups["posterior_predictive"] = {
            name: self._drawn({0: drawn}, name) for name, drawn in (replicates or {}).items()
        }
        if all(sample.stats for sample in samples.values()):
            groups["sample_stats"] = {
                name: self._drawn({row: sample.stats[name][picks[row]] for row, sample in samples.items()})
                for name in next(iter(samples.values())).stats
            }
        if log_likelihood if log_prior is None else log_prior:
            groups["log_prior"] = self._log_prior()
        datasets = {
            group: _dataset({self._variable(name): each for name, each in variables.items()}, self.labels)
            for group, variables in groups.items()
            if variables
        }
        if log_likelihood:
            datasets["log_likelihood"] = terms = self._log_likelihood()
            if replicates:  # ArviZ pairs the three groups' observations
                for group in ("observed_data", "posterior_predictive"):
                    datasets[group] = self._at_observations(datasets[group], terms)
        return xr.DataTree.from_dict(datasets)

    def _at_observations(self, data: xr.Dataset, terms: xr.Dataset) -> xr.Dataset:
        """One data set's ``data``, without the entries that the log-likelihood leaves out."""
        for site in self.problem.program.of_kind("data"):
            name, dim = self._variable(site.name), _plain(site.name) + _OBSERVATION
            if dim in terms.dims and (axes := self._dims(site.name, len(site.term_shape))):
                where = np.unravel_index(terms[dim].to_numpy(), site.term_shape)
                kept = data[name].isel(
                    {a: xr.DataArray(at, dims=dim) for a, at in zip(axes, where, strict=True)}
                )
                data = data.assign({name: kept.drop_vars(axes)}).assign_coords({dim: terms[dim]})
        used = {dim for variable in data.data_vars.values() for dim in variable.dims}
        return data.drop_dims(set(data.dims) - used)

    def _log_prior(self) -> dict[str, Any]:
        priors = {
            row: s.likelihood.log_priors(np.array([s.member]), s.points[None, self.picks[row]])[0]
            for row, s in self.samples.items()
        }
        return {
            name: self._drawn({row: terms[:, i] for row, terms in priors.items()})
            for i, name in enumerate(self.problem.program.free_slices)
        }

    def _log_likelihood(self) -> xr.Dataset:
        """In the sites' shapes if every entry is an observation, and otherwise along one axis."""
        sites = self.problem.program.of_kind("data", "factor")
        problems = [sample.likelihood.group.problem for sample in self.samples.values()]
        size = self._layout[1] * sum(
            math.prod(each.sites[site.name].term_shape) for each in problems for site in sites
        )
        if size > _MOST_VALUES:
            raise ValueError(
                f"The pointwise log-likelihood would take {size * 8 / 2**30:.1f} GB, and the limit is 2 GB. "
                "Ask for fewer draws (num_draws= or num_samples=), or fit fewer data sets at a time."
            )
        by_row = {row: observation_terms(sample, self.picks[row]) for row, sample in self.samples.items()}
        if self.labels is None:
            parts = [self._terms(name, {0: terms}) for name, terms in by_row[0].items()]
        elif self._is_rectangular(by_row):
            parts = [self._terms(n, {row: each[n] for row, each in by_row.items()}) for n in by_row[0]]
        else:  # tree.sel(dataset=...) can follow only one axis of observations
            name = next(iter(next(iter(by_row.values()))))
            parts = [self._listed(name, {row: joined(each.values()) for row, each in by_row.items()})]
        merged = xr.merge(parts, join="exact", compat="equals")
        return merged.assign_attrs(inference_library="ts_ppl")

    def _is_rectangular(self, by_row: dict[int, dict[str, Terms]]) -> bool:
        shapes = {
            tuple((name, terms.values.shape) for name, terms in each.items()) for each in by_row.values()
        }
        whole = all(terms.is_whole for each in by_row.values() for terms in each.values())
        return whole and len(shapes) == 1 and len(by_row) == len(self.labels)  # type: ignore[arg-type]

    def _terms(self, name: str, by_row: dict[int, Terms]) -> xr.Dataset:
        if not all(terms.is_whole for terms in by_row.values()):
            return self._listed(name, by_row)
        drawn = self._drawn({row: terms.values for row, terms in by_row.items()}, name)
        return _dataset({self._variable(name): drawn}, self.labels)

    def _listed(self, name: str, by_row: dict[int, Terms]) -> xr.Dataset:
        """The observations that count, labelled by their flat positions; in a batch, by their data sets."""
        dim = "dataset" if self._batch else _plain(name) + _OBSERVATION
        kept = [t.values[:, t.counted] for t in by_row.values()]
        values = np.concatenate(kept, axis=1)
        values = values.reshape(self._layout[0], -1, values.shape[1])
        dataset = _dataset({self._variable(name): (["chain", "draw", dim], values)}, None)
        if self.labels is None:
            return dataset.assign_coords({dim: np.flatnonzero(by_row[0].counted)})
        rows = np.repeat(list(by_row), [part.shape[1] for part in kept])
        return dataset.assign_coords(dataset=_label_values(self.labels)[rows])


def _label_values(labels: pd.Index) -> np.ndarray:
    nested = isinstance(labels, pd.MultiIndex)
    return np.array([", ".join(map(str, label)) for label in labels]) if nested else labels.to_numpy()


def _dataset(variables: dict[str, Any], labels: pd.Index | None) -> xr.Dataset:
    dataset = xr.Dataset(variables, attrs={"inference_library": "ts_ppl"})
    coords: dict[Any, Any] = {dim: np.arange(size) for dim, size in dataset.sizes.items()}
    if labels is not None:
        coords["dataset"] = _label_values(labels)
    return dataset.assign_coords(coords)
