"""The ends of a scalar distribution's support, and constraints built from such ends."""

from typing import Any, NamedTuple

import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to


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


class Range(NamedTuple):
    """The ends of a support; None where there is none."""

    low: Any
    high: Any
    open_low: bool
    discrete: bool

    @classmethod
    def of(cls, distribution: dist.Distribution) -> "Range":
        support = distribution.support or constraints.real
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
