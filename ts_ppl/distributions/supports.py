"""What a distribution's support is, as bounds and flags; and constraints built from bounds."""

from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from ts_ppl._core.domain import JOINT_CONSTRAINTS


class LeftOpenInterval(constraints.greater_than):
    """``(lower_bound, upper_bound]``: positive lifetimes that are censored from the right, for example."""

    def __init__(self, lower_bound: Any, upper_bound: Any):
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def __call__(self, x: Any) -> Any:
        return (x > self.lower_bound) & (x <= self.upper_bound)

    def feasible_like(self, prototype: Any) -> Any:
        return constraints.interval(self.lower_bound, self.upper_bound).feasible_like(prototype)

    def tree_flatten(self) -> Any:
        return (self.lower_bound, self.upper_bound), (("lower_bound", "upper_bound"), {})


biject_to.register(LeftOpenInterval, lambda c: biject_to(constraints.interval(c.lower_bound, c.upper_bound)))


def support_of(fn: dist.Distribution) -> constraints.Constraint:
    """The real line if it declares none. NumPyro's Levy loses its support whenever JAX takes it apart."""
    return constraints.greater_than(fn.loc) if type(fn) is dist.Levy else fn.support or constraints.real


class Range(NamedTuple):
    """The ends of a support; None where there is none."""

    low: Any
    high: Any
    open_low: bool
    discrete: bool

    @classmethod
    def of(cls, distribution: dist.Distribution) -> "Range":
        support = support_of(distribution)
        is_open = isinstance(support, constraints.greater_than | constraints.open_interval)
        is_open &= not isinstance(support, constraints.greater_than_eq)
        low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
        return cls(low, high, is_open, bool(support.is_discrete))

    def constraint(self) -> constraints.Constraint:
        low, high, open_low, discrete = self
        if low is None:
            return constraints.real if high is None else constraints.less_than_eq(high)
        if high is None:
            continuous = constraints.greater_than if open_low else constraints.greater_than_eq
            return (constraints.integer_greater_than if discrete else continuous)(low)
        bounded = LeftOpenInterval if open_low else constraints.interval
        return (constraints.integer_interval if discrete else bounded)(low, high)


def is_discrete(fn: dist.Distribution) -> bool:
    return fn.support is not None and bool(fn.support.is_discrete)


def bijection(fn: dist.Distribution) -> Any:
    """The map from unconstrained space onto the support. Raises ``NotImplementedError`` if there is none."""
    return biject_to(support_of(fn))


def _elementwise(fn: dist.Distribution) -> Any:
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def joint_constraint(fn: dist.Distribution) -> str:
    """The name of the constraint that joins the entries of a draw, such as ``"simplex"``; "" if none does."""
    support = _elementwise(fn)
    return next((n for n in JOINT_CONSTRAINTS if isinstance(support, type(getattr(constraints, n)))), "")


def is_circular(fn: dist.Distribution) -> bool:
    return isinstance(_elementwise(fn), type(constraints.circular))


def bounds(fn: dist.Distribution) -> tuple[Any, Any]:
    """The lower and upper bound of each entry of a draw."""
    support = _elementwise(fn)
    if support is constraints.boolean:
        return 0, 1
    if isinstance(support, constraints.multinomial):
        return 0, np.inf
    implied = {"simplex": (0, 1), "positive_ordered_vector": (0, np.inf)}
    implied |= dict.fromkeys(("corr_cholesky", "corr_matrix", "sphere"), (-1, 1))
    low, high = implied.get(joint_constraint(fn), (-np.inf, np.inf))
    return getattr(support, "lower_bound", low), getattr(support, "upper_bound", high)


def open_bounds(fn: dist.Distribution) -> tuple[bool, bool]:
    """Is the lower bound excluded, and is the upper?"""
    support = _elementwise(fn)
    both = isinstance(support, constraints.open_interval)
    low = isinstance(support, constraints.greater_than) and not isinstance(
        support, constraints.greater_than_eq
    )
    high = isinstance(support, constraints.less_than) and not isinstance(support, constraints.less_than_eq)
    return both or low or joint_constraint(fn) == "positive_ordered_vector", both or high
