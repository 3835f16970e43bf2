"""From an estimator's parameters to the coordinates of its joint density, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl._core.labels import Shapes, flatten, unflatten
from ts_ppl._jax.formula import Formula
from ts_ppl.regressors.base import Examples
from ts_ppl.regressors.density.chart import SiteChart
from ts_ppl.regressors.density.conditional import Region
from ts_ppl.two_stage.support import Support

Values = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Parameters:
    """Values are arrays ``(draws, *site shape)`` by site, and coordinates are ``(draws, D)``.

    Attributes:
        shapes: Of all the sites that are reported.
        charts: Of the sites that the density covers, in its order. Any first few have a marginal density.
        support: Of those sites.
        known: The latent sites among them, which are the inputs of the formulas.
        derived: The other sites.
        within_bounds: Whether a draw keeps to the bounds that sites set one another.
    """

    shapes: dict[str, tuple[int, ...]]
    charts: dict[str, SiteChart]
    support: Support
    known: tuple[str, ...]
    derived: dict[str, Formula]
    within_bounds: Formula | None

    @cached_property
    def region(self) -> Region:
        return Region(
            *map(np.concatenate, zip(*(chart.region for chart in self.charts.values()), strict=True))
        )

    @property
    def domains(self) -> dict[str, Domain]:
        return {name: self.support.domains.get(name, Domain()) for name in self.shapes}

    @property
    def names(self) -> list[str]:
        """The site of each coordinate."""
        return [name for name, chart in self.charts.items() for _ in chart.varying]

    def coordinates(self, values: Mapping[str, np.ndarray], sites: Sequence[str] | None = None) -> np.ndarray:
        return np.hstack([self.charts[name].coordinates(values[name]) for name in sites or self.charts])

    def charted(self, examples: Examples, shapes: Shapes | None = None) -> Examples:
        """With coordinates as their targets, which were the sites in ``shapes`` side by side."""
        coordinates = self.coordinates(unflatten(examples.targets, shapes or self.shapes))
        return replace(examples, targets=coordinates).take(np.isfinite(coordinates).all(1))

    def values(self, coordinates: np.ndarray) -> Values:
        """Of the charted sites. An angle may lie in any turn."""
        cuts = np.cumsum([len(chart.varying) for chart in self.charts.values()])[:-1]
        parts = zip(self.charts.items(), np.hsplit(coordinates, cuts), strict=True)
        return {name: chart.values(part) for (name, chart), part in parts}

    def draws(self, coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """All the sites side by side, (data sets, draws, entries), from coordinates (data sets, draws, D).

        A draw that breaks a constraint between sites gives its place to another of the same data set.
        """
        support, (sets, count, size) = self.support, coordinates.shape
        values = self.values(coordinates.reshape(-1, size))
        for name, domain in support.domains.items():
            values[name] = domain.project(values[name].round() if domain.discrete else values[name])
        if self.within_bounds or len(support.normals):
            flat = flatten(values, support.shapes)
            valid = (flat @ support.normals.T >= support.offsets).all(1)
            if self.within_bounds:
                valid &= self.within_bounds([values[name] for name in self.known])[0]
            for rows, kept in zip(flat.reshape(sets, count, -1), valid.reshape(sets, count), strict=True):
                if kept.any() and not kept.all():
                    rows[~kept] = rows[rng.choice(np.flatnonzero(kept), count - kept.sum())]
            values = support.project(flat, np.ones_like(flat))
        inputs = [
            values[name].astype(int) if support.domains[name].discrete else values[name]
            for name in self.known
        ]
        for name, formula in self.derived.items():
            values[name] = np.broadcast_to(formula(inputs)[0], (sets * count, *self.shapes[name]))
        return flatten(values, self.shapes).reshape(sets, count, -1)
