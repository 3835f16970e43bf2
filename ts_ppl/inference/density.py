"""The log posterior, or log-likelihood, of a group of data sets, as NumPy functions of flat points."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.domain import TURN
from ts_ppl._core.labels import Shapes, unflatten
from ts_ppl.batching.batch import Group
from ts_ppl.inference.evaluation import PointFunction
from ts_ppl.inference.rounding import has_written_density, unless_rounded_away
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Density, Program
from ts_ppl.results.sample import angle_centres, target_domains, target_shapes


class Coordinates(NamedTuple):
    unconstrained: bool
    in_turns: tuple[str, ...]  # the sites whose coordinates are turns from their lower bound


@dataclass(frozen=True, eq=False)
class LogDensity:
    """Each method takes ``members`` (P,), positions in the group, and ``points`` (P, M, dimension).

    Attributes:
        with_prior: Does the density include the prior and the Jacobian, or is it the likelihood alone?
        unconstrained: Are points in unconstrained space, or the latent sites' values side by side?
        differentiable: May ``gradient`` be called?
        periodic: Are the coordinates of angles turns, in which a search or a chain can go round the circle?
            Otherwise the circle is cut open and stretched like any interval, so the density integrates.
    """

    group: Group
    with_prior: bool = True
    unconstrained: bool = True
    differentiable: bool = True
    periodic: bool = False

    @property
    def problem(self) -> Problem:
        return self.group.problem

    @property
    def dimension(self) -> int:
        return self.problem.program.num_free

    @cached_property
    def coordinates(self) -> Coordinates:
        names = self.problem.program.free_slices if self.periodic else ()
        return Coordinates(self.unconstrained, tuple(n for n in names if self.problem.domain(n).circular))

    @cached_property
    def in_turns(self) -> np.ndarray:
        """Marks the periodic coordinates, (dimension,)."""
        marks = np.zeros(self.dimension, bool)
        for name in self.coordinates.in_turns:
            marks[self.problem.program.free_slices[name]] = True
        return marks

    @cached_property
    def angle_centres(self) -> dict[int, float]:
        """For each entry of the targets that is an angle, the middle of its support."""
        return angle_centres(target_domains(self.problem), target_shapes(self.problem))

    @property
    def uses_gradient(self) -> bool:
        """For a few parameters, differences of values are cheaper than a gradient, compilation included."""
        return self.differentiable and self.dimension > 12

    def compile(self) -> None:
        """Start compiling the density, and its gradient if searches use that."""
        PointFunction(_terms, (self.problem.targets, self.coordinates)).compile(self.group, self.dimension)
        if self.uses_gradient:
            PointFunction(_gradient, (self.with_prior, self.coordinates)).compile(self.group, self.dimension)

    def __call__(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log density (P, M), which is -inf wherever it is not finite."""
        return self.with_values(members, points, entries=0)[0]

    def at(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log density (P,) at one point (P, dimension) for each of ``members``."""
        return self(members, points[:, None])[:, 0]

    def with_values(
        self, members: np.ndarray, points: np.ndarray, entries: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log density (P, M), and the targets' first ``entries`` side by side (P, M, entries)."""
        function = PointFunction(_terms, (self.problem.targets, self.coordinates))
        terms = function(self.group, members, points, slice(None if entries is None else 2 + entries))
        with np.errstate(invalid="ignore", over="ignore"):
            total = terms[..., 0] + terms[..., 1] if self.with_prior else terms[..., 0]
        return np.where(np.isfinite(total), total, -np.inf), terms[..., 2:]

    def with_likelihood(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log density and the log-likelihood, (2, P, M)."""
        function = PointFunction(_terms, (self.problem.targets, self.coordinates))
        likelihood, prior = np.moveaxis(function(self.group, members, points, slice(2)), -1, 0)
        with np.errstate(invalid="ignore", over="ignore"):
            both = np.stack([likelihood + prior if self.with_prior else likelihood, likelihood])
        return np.where(np.isfinite(both), both, -np.inf)

    def gradient(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The gradient (P, M, dimension), which is NaN wherever the density is not finite."""
        return PointFunction(_gradient, (self.with_prior, self.coordinates))(self.group, members, points)

    def pointwise(self, name: str, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log-likelihood of each observation at a data site or factor: (P, M, *observations)."""
        site = self.problem.sites[name]
        terms = PointFunction(_pointwise, (name, self.coordinates))(self.group, members, points)
        return terms.reshape(points.shape[:2] + site.term_shape)

    def log_priors(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The log prior of each site of ``free_slices``, without any Jacobian: (P, M, sites)."""
        return PointFunction(_priors, (self.coordinates,))(self.group, members, points)


def site_shapes(program: Program, names: Iterable[str]) -> Shapes:
    return {name: program.sites[name].shape for name in names}


def concatenated(arrays: Iterable[Any]) -> Any:
    return jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])


def log_density(
    program: Program,
    inputs: Any,
    point: Any,
    with_prior: bool = True,
    coordinates: Coordinates = Coordinates(True, ()),  # noqa: B008
) -> Any:
    """The log posterior in unconstrained space, or the log-likelihood, at one point."""
    terms = _density(program, inputs, point, coordinates)
    return terms.log_likelihood + terms.log_prior + terms.log_jacobian if with_prior else terms.log_likelihood


def _density(program: Program, inputs: Any, point: Any, coordinates: Coordinates) -> Density:
    if not coordinates.unconstrained:
        return program.density(inputs, unflatten(point, site_shapes(program, program.free_slices)))
    point, whole_turns, stretch = unwound(program, point, coordinates.in_turns)
    terms = program.density(inputs, point)
    continued = {name: terms.values[name] + TURN * count for name, count in whole_turns.items()}
    return terms._replace(values=terms.values | continued, log_jacobian=terms.log_jacobian - stretch)


def unwound(program: Program, point: Any, in_turns: tuple[str, ...]) -> tuple[Any, dict[str, Any], Any]:
    """The point in NumPyro's unconstrained space, the whole turns that it drops, and the log Jacobian."""
    whole_turns, stretch = {}, 0.0
    for name in in_turns:
        part = program.free_slices[name]
        whole_turns[name] = jnp.floor(point[part]).reshape(program.sites[name].shape)
        share = jnp.clip(point[part] % 1, 1e-15, 1 - 1e-15)
        point = point.at[part].set(jnp.log(share / (1 - share)))
        stretch += jnp.log(share * (1 - share)).sum()
    return point, whole_turns, stretch


def _terms(
    program: Program, inputs: Any, point: Any, targets: tuple[str, ...], coordinates: Coordinates
) -> Any:
    def side_by_side(point: Any) -> Any:
        terms = _density(program, inputs, point, coordinates)
        values = [terms.values[name] for name in targets]
        return concatenated([terms.log_likelihood, terms.log_prior + terms.log_jacobian, *values])

    return unless_rounded_away(side_by_side, point) if has_written_density(program) else side_by_side(point)


def _gradient(program: Program, inputs: Any, point: Any, with_prior: bool, coordinates: Coordinates) -> Any:
    value, gradient = jax.value_and_grad(log_density, 2)(program, inputs, point, with_prior, coordinates)
    return jnp.where(jnp.isfinite(value), gradient, jnp.nan)


def _pointwise(program: Program, inputs: Any, point: Any, name: str, coordinates: Coordinates) -> Any:
    return jnp.ravel(_density(program, inputs, point, coordinates).pointwise[name])


def _priors(program: Program, inputs: Any, point: Any, coordinates: Coordinates) -> Any:
    priors = _density(program, inputs, point, coordinates).priors
    return concatenated(priors.get(name, 0.0) for name in program.free_slices)
