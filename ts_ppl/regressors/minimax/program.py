"""The convex program behind minimax rules, for one parameter: least worst risk, then least average risk.

Written as squares of raw features the program defeats the solver. Here the features are whitened, risks are
divided by their size at the start, and each constraint bounds a norm. A draw's data sets are compressed to
one triangular factor, and only draws whose constraint is violated are handed to the solver.
"""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ts_ppl._core.errors import FitError
from ts_ppl._core.least_squares import triangular_factor
from ts_ppl.losses import Huber, Quantile, Separable, Squared

_TOLERANCE, _MOST_ROUNDS, _MOST_BOUNDS = 1e-4, 200, 15
_REMEDY = "Use fewer features or a larger ridge, raise repeats, or narrow the range with proposal=."


@dataclass(frozen=True, eq=False)
class Risks:
    """The risk of a group is the weighted sum of ``loss(errors + design @ coefficients)`` over its rows."""

    design: np.ndarray
    errors: np.ndarray
    weights: np.ndarray
    groups: np.ndarray  # numbered from 0, without gaps
    loss: Separable

    def __call__(self, coefficients: np.ndarray) -> np.ndarray:
        losses = self.loss.of_error(self.errors + self.design @ coefficients)
        return np.bincount(self.groups, self.weights * losses)

    @cached_property
    def members(self) -> list[np.ndarray]:
        return np.split(np.argsort(self.groups, kind="stable"), np.bincount(self.groups).cumsum()[:-1])

    def factor(self, group: int, at: np.ndarray) -> np.ndarray:
        """``F`` such that ``|F @ [*coefficients, 1]|**2`` bounds the risk from above, tightly at ``at``."""
        rows = self.members[group]
        design, errors, weights = self.design[rows], self.errors[rows], self.weights[rows]
        curvature, offset, floor = _quadratic_bound(self.loss, errors + design @ at)
        matrix = np.column_stack([design, errors + offset]) * np.sqrt(weights * curvature)[:, None]
        if (constant := (weights * floor).sum()) > 0:
            matrix = np.vstack([matrix, np.append(0 * at, np.sqrt(constant))])
        return triangular_factor(matrix)


def _quadratic_bound(loss: Separable, errors: np.ndarray) -> tuple[np.ndarray | float, ...]:
    """``a, b, c`` with ``loss(e) <= a * (e + b)**2 + c``, and equality at ``errors`` unless they are tiny."""
    if isinstance(loss, Huber):
        size = np.maximum(np.abs(errors), loss.threshold)
        return loss.threshold / size, 0.0, loss.threshold * (size - loss.threshold)
    if isinstance(loss, Quantile):
        # Errors at the kink would get a boundless curvature, and then hold the solution where it is.
        size = np.maximum(np.abs(errors), 0.1 * np.median(np.abs(errors)) + 1e-150)
        tilt = 1 - 2 * loss.level
        return 1 / (2 * size), tilt * size, (1 - tilt**2) * size / 2
    return 1.0, 0.0, 0.0


class Solution(NamedTuple):
    coefficients: np.ndarray
    probabilities: np.ndarray  # of each group under the least favourable prior
    risks: np.ndarray  # of each group
    constraints: int  # how many groups the solver saw


class _ConeProgram:
    """The program in whitened coordinates, with the groups that have been found to matter."""

    def __init__(self, worst: Risks, average: Risks, ridge: np.ndarray, name: str):
        zero = np.zeros(worst.design.shape[1])
        largest, mean = worst(zero).max() + 1e-300, average(zero)[0] + 1e-300
        spanned = np.vstack([average.factor(0, zero), ridge])[:, :-1] / np.sqrt(mean)
        if not (np.isfinite(largest) and np.isfinite(spanned).all() and np.isfinite(worst.design).all()):
            raise FitError(f"The minimax risk of {name!r} overflows. Narrow the range with proposal=.")
        _, sizes, vectors = np.linalg.svd(spanned, full_matrices=False)
        kept = sizes > 1e-9 * sizes[0]
        self.basis, self.name = vectors[kept].T / sizes[kept], name
        self.worst = replace(worst, design=worst.design @ self.basis, weights=worst.weights / largest)
        self.average = replace(average, design=average.design @ self.basis, weights=average.weights / mean)
        ridge = np.column_stack([ridge[:, :-1] @ self.basis, ridge[:, -1]])
        self.ridges = ridge / np.sqrt(largest), ridge / np.sqrt(mean)
        self.point = np.zeros(kept.sum())
        # It takes about as many residuals as coefficients to pin a solution down.
        self.batch = max(12, 2 * len(zero) * len(worst.members) // len(worst.errors))
        self.active = np.argsort(-self.worst(self.point))[: 2 * self.batch]

    def minimise(self, price: float, ridge: np.ndarray, limit: float | None = None) -> np.ndarray:
        """Minimise worst risk + ``price`` * average risk + ridge, or hold the worst risk under ``limit``.

        Moves ``point`` and returns the multiplier of each group. Losses other than the squared one are
        bounded by quadratics, again and again until the objective settles.
        """
        last = np.inf
        for _ in range(1 if self.worst.loss == Squared() else _MOST_BOUNDS):
            cost = np.vstack([np.sqrt(price) * self.average.factor(0, self.point), ridge])
            value, multipliers = self._generate(triangular_factor(cost), limit)
            if last - value < 3 * _TOLERANCE * value:
                break
            last = value
        return multipliers

    def _generate(self, cost: np.ndarray, limit: float | None) -> tuple[float, np.ndarray]:
        at = self.point
        factors: list[np.ndarray] = []
        for _ in range(_MOST_ROUNDS):
            factors += [self.worst.factor(group, at) for group in self.active[len(factors) :]]
            # A bound is slightly above the risk, and must not make the start infeasible.
            start = max(np.square(factor @ np.append(at, 1)).sum() for factor in factors)
            self.point, value, duals = self._solve(factors, cost, limit and max(limit, start))
            risks = self.worst(self.point)
            violated = np.flatnonzero(risks > max(risks[self.active].max(), limit or 0) * (1 + _TOLERANCE))
            if not len(violated):
                return value, np.bincount(self.active, duals, len(risks))
            self.active = np.append(self.active, violated[np.argsort(-risks[violated])[: self.batch]])
        raise FitError(f"The minimax program for {self.name!r} keeps violating constraints. {_REMEDY}")

    def _solve(
        self, factors: list[np.ndarray], cost: np.ndarray, limit: float | None
    ) -> tuple[np.ndarray, float, np.ndarray]:
        import cvxpy as cp

        num_rows = max(map(len, factors))
        stack = np.vstack([np.pad(factor, ((0, num_rows - len(factor)), (0, 0))) for factor in factors])
        point = cp.Variable(len(self.point))
        residuals = stack[:, :-1] @ point + stack[:, -1]
        if num_rows == 1:
            norms = cp.abs(residuals)
        else:
            norms = cp.norm(cp.reshape(residuals, (len(factors), num_rows), order="C"), 2, axis=1)
        gram, slope = cost[:, :-1].T @ cost[:, :-1], 2 * cost[:, -1] @ cost[:, :-1]
        objective = cp.quad_form(point, cp.psd_wrap(gram)) + slope @ point + cost[:, -1] @ cost[:, -1]
        if limit is None:
            root = cp.Variable()
            objective, bound = objective + cp.square(root), norms <= root
        else:
            bound = norms <= np.sqrt(limit)
        program = cp.Problem(cp.Minimize(objective), [bound])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Solution may be inaccurate")  # the status is read below
                program.solve(solver=cp.CLARABEL, tol_gap_abs=1e-7, tol_gap_rel=1e-6, tol_feas=1e-7)
        except cp.SolverError as failure:
            raise FitError(f"The minimax solver failed for {self.name!r} ({failure}). {_REMEDY}") from failure
        # Clarabel's "inaccurate" still means a gap under 5e-5, far below the noise of the simulated risks.
        if program.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
            raise FitError(
                f"The minimax solver ended with status {program.status!r} for {self.name!r}. {_REMEDY}"
            )
        return np.asarray(point.value), program.value, np.maximum(np.ravel(bound.dual_value), 0)


def solve(
    worst: Risks, average: Risks, ridge: np.ndarray, name: str, slack: float = 0.0, price: float = 0.0
) -> Solution:
    """The coefficients of least average risk among those whose worst risk is within ``slack`` of the least.

    Args:
        worst: The risk at each draw.
        average: The average risk, as one group.
        ridge: ``|ridge @ [*coefficients, 1]|**2`` is added to whichever risk is being minimised.
        name: The parameter, for error messages.
        price: The share of the starting worst risk that it is worth to avoid doubling the average risk.
    """
    if not worst.errors.any():  # a target that never varies: every prior is least favourable
        zero = np.zeros(worst.design.shape[1])
        return Solution(zero, np.eye(1, len(worst.members))[0], worst(zero), 0)
    program = _ConeProgram(worst, average, ridge, name)
    # Some price is always paid, so that directions which no constraint sees yet stay bounded.
    multipliers = program.minimise(max(price, 1e-6), program.ridges[0])
    if slack:
        program.minimise(1.0, program.ridges[1], program.worst(program.point).max() * (1 + slack) + 1e-12)
    coefficients = program.basis @ program.point
    multipliers = np.where(multipliers >= 1e-4 * multipliers.max(), multipliers + 1e-300, 0)
    return Solution(coefficients, multipliers / multipliers.sum(), worst(coefficients), len(program.active))
