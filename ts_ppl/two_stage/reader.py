"""What an estimator's data must be like, and one data set checked against that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_no_times
from ts_ppl.batching.batch import Batch
from ts_ppl.model.generative import bound_data, data_argument, data_domains, data_shapes, without_data
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import or_posterior
from ts_ppl.model.resizing import size_groups
from ts_ppl.two_stage.design import Design
from ts_ppl.two_stage.layout import data_masks


class SizeError(DataError):
    """A data set does not have the shape that the estimator was trained for."""


def has_covariates(problem: Problem) -> bool:
    """Does the sampling distribution read an array with about an entry for each row, or more?"""
    problem, sites = without_data(problem), problem.data_sites
    rows = min((problem.sites[name].shape or (1,))[0] for name in sites)
    arrays = {path: problem.inputs[path] for path in problem.program.inputs_read(sites, "base", "value")}
    for series in problem.program.recursion.series.values() if problem.program.recursion else ():
        if series.path in arrays:
            arrays[series.path] = arrays[series.path].ravel()[series.positions.size :]  # as many as are left
    return any(
        array.size > max(rows / 2, 1) and (path in problem.traced or (array != array.flat[0]).any())
        for path, array in arrays.items()
    )


@dataclass(frozen=True, eq=False)
class Reader:
    """What an estimator's data must be like.

    Attributes:
        arguments: For each site, the argument that it observes unchanged; "" if none can be mistaken for it;
            None if it observes something computed, so that bare values would be misread.
        design: The model that it was trained for; None if it was trained on recorded pairs.
        sizes: The least and the greatest number of rows, if that may differ from the one in ``shapes``.
    """

    shapes: dict[str, tuple[int, ...]]
    domains: dict[str, Domain]
    arguments: dict[str, str | None]
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    design: Design | None = None
    has_design: bool = False
    sizes: tuple[int, int] | None = None

    @classmethod
    def for_problem(cls, problem: Problem, targets: Sequence[str]) -> "Reader":
        sites = problem.data_sites
        return cls(
            data_shapes(problem),
            data_domains(problem),
            {name: data_argument(problem, name) if len(sites) <= 4 else None for name in sites},
            data_masks(problem),
            Design.of(problem, targets),
            has_covariates(problem),
        )

    @classmethod
    def for_pairs(cls, shapes: dict[str, tuple[int, ...]]) -> "Reader":
        # The supports were only guessed from the pairs, so new data outside them are atypical, not invalid.
        return cls(shapes, dict.fromkeys(shapes, Domain()), dict.fromkeys(shapes, ""))

    def for_sizes(self, sizes: tuple[int, int] | None) -> "Reader":
        if sizes is None:
            return self

        def one_row(bound: np.ndarray, site: str) -> np.ndarray:
            return bound[:1] if bound.ndim == len(self.shapes[site]) > 0 else bound

        domains = {
            s: replace(d, low=one_row(d.low, s), high=one_row(d.high, s)) for s, d in self.domains.items()
        }
        return replace(self, domains=domains, design=self.design and self.design.at_any_size(), sizes=sizes)

    def one(self, data: Any) -> dict[str, np.ndarray]:
        """One data set by site, with its shapes checked, but not yet its values."""
        if isinstance(data, Batch):
            raise DataError("estimate takes one data set. Use estimate_many for a batch.")
        if isinstance(data, Problem):
            self.require_design(data)
            data = {name: values for name, values in bound_data(data).items() if name in self.shapes}
        elif isinstance(data, pd.DataFrame) and self.shapes.keys() <= set(data.columns):
            data = self._table_columns(data)
        elif not isinstance(data, Mapping):
            data = {self.bare_site(): data}
        data = self.by_site(data)
        if data.keys() != self.shapes.keys():
            raise DataError(
                f"The data name {list(data)}, but the data sites are {list(self.shapes)}. Use those names."
            )
        arrays = {name: self._shaped(name, data[name]) for name in self.shapes}
        self.require_paired({name: array.shape for name, array in arrays.items()})
        return arrays

    def require_paired(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for group in self.groups:
            if len({shapes[site][0] for site in group}) > 1:
                raise SizeError(
                    f"The rows of sites {list(group)} belong together, but their shapes are {shapes}. "
                    "Make them match. If they are separate samples, bind them to different lengths for "
                    "training."
                )

    @cached_property
    def groups(self) -> list[tuple[str, ...]]:
        """The sites whose number of rows may vary, by those that share it."""
        return size_groups(self.shapes) if self.sizes else []

    def lengths(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        """The number of rows of each group, ``(data sets, groups)``, for stacked data."""
        shapes = [data[group[0]].shape for group in self.groups]
        return np.tile([shape[1] for shape in shapes], (shapes[0][0], 1))

    def _range(self, site: str) -> tuple[int, int] | None:
        return self.sizes if self.shapes[site][:1] > (1,) else None

    def _table_columns(self, table: pd.DataFrame) -> dict[str, Any]:
        """The sites' columns, unless the model could read the table in another way."""
        if None in self.arguments.values() or (self.has_design and table.shape[1] > len(self.shapes)):
            raise DataError(
                f"A table could be misread for sites {list(self.shapes)}: the model transforms its data "
                "or has covariates. Pass model.bind(...), so that both are applied and checked."
            )
        return {name: table[name] for name in self.shapes}

    def by_site(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        """A site with ``obs_mask`` goes by the user's name for it too."""
        return {f"{key}_observed" if f"{key}_observed" in self.shapes else key: v for key, v in data.items()}

    def bare_site(self) -> str:
        """The site that values without a name are for."""
        (site, *others) = self.shapes
        if others:
            raise DataError(
                f"The model has data sites {list(self.shapes)}. Pass a dict of them, or model.bind(...)."
            )
        if self.arguments[site] is None:
            raise DataError(
                f"Site {site!r} does not observe an argument unchanged, so bare values could be misread. "
                f"Pass model.bind(...), or {{{site!r}: values}} with the values as the site observes them."
            )
        return site

    def _shaped(self, site: str, values: Any) -> np.ndarray:
        array, shape = as_numbers(values), self.shapes[site]
        if array is None:
            require_no_times(f"Site {site!r}", values)
            raise DataError(
                f"Site {site!r}: the data are not a regular array of numbers. Convert them first."
            )
        if not array.size:
            raise DataError(f"Site {site!r}: the data are empty. Pass values of shape {shape}.")
        if array.size == 1 == math.prod(shape):
            return array.reshape(shape)
        if isinstance(values, pd.DataFrame) and len(shape) == 1 == array.shape[1]:
            array = array[:, 0]
        self.require_shape(site, array.shape)
        return array

    def fits(self, site: str, given: tuple[int, ...]) -> bool:
        shape, sizes = self.shapes[site], self._range(site)
        if sizes is None or not given:
            return given == shape
        return given[1:] == shape[1:] and sizes[0] <= given[0] <= sizes[1]

    def require_shape(self, site: str, given: tuple[int, ...]) -> None:
        if self.fits(site, given):
            return
        shape = self.shapes[site]
        remedy = "Reshape them; ravel() flattens a column."
        if len(given) == len(shape) and given[1:] == shape[1:]:
            remedy = (
                "For i.i.d. data or a series, train with a range sizes=(low, high) that holds this size. "
                f"Otherwise train for this size{self._or_posterior}."
            )
        elif self.fits(site, given[1:]):
            remedy = "Use estimate_many for a stack of data sets."
        raise SizeError(
            f"Site {site!r}: the data have shape {given}, but the estimator takes {self.takes(site)}. "
            f"{remedy}"
        )

    @cached_property
    def _or_posterior(self) -> str:
        return or_posterior(self.design and self.design.source)

    def takes(self, site: str) -> str:
        """The shapes that a site's data may have, as text."""
        shape, sizes = self.shapes[site], self._range(site)
        if sizes is None:
            return str(shape)
        return f"{sizes[0]} to {sizes[1]} {f'rows of shape {shape[1:]}' if shape[1:] else 'values'}"

    def require_design(self, problem: Problem) -> None:
        data = bound_data(problem)
        for site in self.shapes:
            if site not in data:
                raise DataError(
                    f"The problem has no observed data at site {site!r}. Bind the model to data first."
                )
            self.require_shape(site, data[site].shape)
        if self.design is None:
            return
        if difference := self.design.difference(problem):
            raise DataError(
                f"The estimator for site {next(iter(self.shapes))!r} was trained for another design: "
                f"{difference}. Train on this problem{or_posterior(problem)}."
            )
        for site in self.shapes:
            self.require_mask(
                site, np.broadcast_to(problem.observations[site].mask, problem.sites[site].shape)
            )

    def has_model_of(self, problem: Problem) -> bool:
        """Was the estimator trained on this problem's model and design, or else on recorded pairs?"""
        return self.design is None or self.design.difference(problem) is None

    def require_mask(self, site: str, mask: np.ndarray) -> None:
        if (mask != self.masks.get(site, True)).any():
            raise DataError(
                f"Site {site!r} hides other entries than in training. Train on this problem's mask."
            )

    def faults(self, data: Mapping[str, np.ndarray]) -> dict[int, str]:
        """Why each data set of a stack holds impossible values, by position."""
        reasons: dict[int, str] = {}
        for site, values in data.items():
            domain, mask = self.domains[site], self.masks.get(site, True)
            flat = values.reshape(len(values), -1)
            if mask is True and not (domain.discrete or domain.joint or domain.low.ndim or domain.high.ndim):
                suspect = ~domain.contains(np.stack([flat.min(1), flat.max(1)])).all(0)
            else:
                suspect = (~domain.contains(values) & mask).reshape(flat.shape).any(1)
            for i in np.flatnonzero(suspect):
                try:
                    domain.require(site, values[i], mask)
                except DataError as error:
                    reasons.setdefault(int(i), str(error))
        return reasons
