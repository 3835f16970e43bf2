"""A joint estimator's posterior as a proposal for importance sampling."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.labels import flatten, unflatten
from ts_ppl.batching.batch import Batch
from ts_ppl.inference.density import site_shapes
from ts_ppl.inference.proposal import StudentMixture
from ts_ppl.model.prior import from_free, to_free
from ts_ppl.model.problem import Problem
from ts_ppl.regressors.base import Inputs
from ts_ppl.regressors.density.conditional import ConditionalDensity
from ts_ppl.regressors.density.mixture import widened
from ts_ppl.two_stage import Estimator
from ts_ppl.two_stage.data_sets import read_many, read_one
from ts_ppl.two_stage.joint.posterior import require_joint, served
from ts_ppl.two_stage.parameters import Parameters

_WIDENING, _STEP = 0.1, 1e-6
_MOST_COORDINATES = 32  # the Jacobian's cost is cubic


@dataclass(frozen=True, eq=False)
class LearnedDensity:
    """One data set's amortised posterior, over points (S, dimension) of the model's unconstrained space."""

    estimator: Estimator
    problem: Problem
    density: ConditionalDensity
    inputs: Inputs

    @cached_property
    def _parameters(self) -> Parameters:
        return require_joint(self.estimator).parameters

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(self.problem.program.free_slices)

    def _coordinates(self, points: np.ndarray) -> np.ndarray:
        parameters, names = self._parameters, self._names
        values = from_free(self.problem, names, points)[0]
        if directions := self.estimator.first_stage.directions:
            others = {name: np.zeros((len(points), *shape)) for name, shape in parameters.shapes.items()}
            flat = flatten(others | values, parameters.shapes)
            values = unflatten(directions.unwrapped(flat, self.inputs.core), parameters.shapes)
        return parameters.coordinates(values, list(parameters.charts)[: len(names)])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """It is -inf where a value has rounded onto a bound."""
        here = self._coordinates(points)
        slopes = [
            (self._coordinates(points + step) - here) / _STEP for step in _STEP * np.eye(points.shape[1])
        ]
        total = self.density.log_density(self.inputs, here[None])[0]
        total += np.linalg.slogdet(np.nan_to_num(np.stack(slopes, -1)))[1]
        return np.where(np.isfinite(total), total, -np.inf)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """NaN for a draw that has no point of its own, such as one beyond a bound or in another turn."""
        drawn = self.density.draw(self.inputs, count, rng)[0]
        values, domains = self._parameters.values(drawn), self._parameters.domains
        points = to_free(self.problem, self._names, {n: domains[n].wrap(values[n]) for n in self._names})
        again = self._coordinates(np.nan_to_num(points, posinf=0, neginf=0))
        is_same = np.isclose(again, drawn[:, : again.shape[1]], rtol=1e-6, atol=1e-6).all(1)
        return np.where(is_same[:, None], points, np.nan)


@dataclass(frozen=True, eq=False)
class LearnedProposal:
    """A ``share`` of the draws come from the learned density. The others guard its tails, and adapt."""

    learned: LearnedDensity
    guard: StudentMixture
    rng: np.random.Generator
    share: float = 0.75

    @property
    def scales(self) -> np.ndarray:
        return self.guard.scales

    def draw(self, standard: np.ndarray, log_density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As ``StudentMixture.draw``. A draw that is to have no weight has an infinite density."""
        guards = len(standard) - (count := int(self.share * len(standard)))
        guarding = self.guard.draw(standard[:guards], log_density[:guards])[0]
        points = np.vstack([self.learned.draw(count, self.rng), guarding])
        points[(lost := ~np.isfinite(points).all(1))] = guarding[0]
        learned = self.learned.log_density(points)
        lost[:count] |= np.isinf(learned[:count])
        total = np.logaddexp(np.log(count) + learned, np.log(guards) + self.guard.log_density(points))
        return points, np.where(lost, np.inf, total - np.log(len(points)))

    def adapted(self, points: np.ndarray, log_weights: np.ndarray) -> "LearnedProposal":
        return replace(self, guard=self.guard.adapted(points, log_weights), share=max(0.8 * self.share, 0.3))


def learned_densities(source: Problem | Batch, estimator: Estimator | None) -> dict[int, LearnedDensity]:
    """By position, for the data sets that ``estimator`` vouches for, if it covers all the free parameters."""
    problem = source.problem if isinstance(source, Batch) else source
    if estimator is None or getattr(estimator, "joint", None) is None:
        return {}
    program, charts = problem.program, require_joint(estimator).parameters.charts
    first = dict(list(charts.items())[: len(program.free_slices)])
    shapes = {name: chart.shape for name, chart in first.items()}
    size = sum(int((~chart.region.discrete).sum()) for chart in first.values())
    if (
        shapes != site_shapes(program, program.free_slices)
        or size != program.num_free
        or size > _MOST_COORDINATES
    ):
        return {}
    try:
        sets = (read_many if isinstance(source, Batch) else read_one)(estimator.reader, source)
        with np.errstate(all="ignore"):
            parts = list(served(estimator, sets, {}))
    except (DataError, ModelError):  # the search for modes has told the user so
        return {}
    densities: dict[int, LearnedDensity] = {}
    for rows, inputs, density, _, _, is_typical in parts:
        weights = widened(list(density.weights), np.full(len(density.region.low), _WIDENING, np.float32))
        wider = replace(density, weights=tuple(weights))
        densities |= {
            int(rows[i]): LearnedDensity(estimator, problem, wider, inputs.take(slice(i, i + 1)))
            for i in np.flatnonzero(is_typical)
        }
    return densities
