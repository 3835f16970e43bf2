"""Losses for ``ts.train`` and ``Posterior.minimize``.

A loss is ``"squared"``, ``"absolute"``, an object from this module, or any JAX function
``loss(estimate, truth) -> scalar`` of two dicts of parameters, which may couple them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ts_ppl._core.limits import require_positive, require_probability

__all__ = ["Absolute", "Huber", "Quantile", "Squared"]

Loss = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]


class Separable(ABC):
    """A sum over the parameters' entries of one function of the error, estimate minus truth."""

    @abstractmethod
    def of_error(self, error: Any) -> Any:
        """The loss of each entry, for NumPy or JAX arrays."""

    def __call__(self, estimate: Mapping[str, Any], truth: Mapping[str, Any]) -> Any:
        return sum(self.of_error(estimate[name] - truth[name]).sum() for name in estimate)


@dataclass(frozen=True)
class Squared(Separable):
    """The squared error. Its minimiser is the posterior mean."""

    def of_error(self, error: Any) -> Any:
        return error**2


@dataclass(frozen=True)
class Quantile(Separable):
    """The pinball loss. Its minimiser is the posterior quantile at ``level``."""

    level: float

    def __post_init__(self) -> None:
        require_probability("A quantile level", self.level)

    def of_error(self, error: Any) -> Any:
        return abs(error) + (1 - 2 * self.level) * error


@dataclass(frozen=True)
class Absolute(Quantile):
    """The absolute error. Its minimiser is the posterior median."""

    level: float = 0.5


@dataclass(frozen=True)
class Huber(Separable):
    """Squared for errors up to ``threshold``, in the parameter's own units, and linear beyond."""

    threshold: float = 1.0

    def __post_init__(self) -> None:
        require_positive("The Huber threshold", self.threshold)

    def of_error(self, error: Any) -> Any:
        inner = error.clip(-self.threshold, self.threshold)
        return inner * (2 * error - inner)


def resolve(loss: str | Loss) -> Loss:
    """The loss that a public ``loss=`` argument stands for."""
    if callable(loss):
        return loss
    named: dict[str, Loss] = {"squared": Squared(), "absolute": Absolute()}
    if loss not in named:
        raise ValueError(
            f"Unknown loss {loss!r}. Use 'squared', 'absolute', ts.losses.Huber(threshold), "
            "ts.losses.Quantile(level), or a function loss(estimate, truth)."
        )
    return named[loss]
