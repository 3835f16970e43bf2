"""What a matching method must provide."""

import abc
from dataclasses import dataclass

import numpy as np

from ts_ppl.matching.problems import Problems
from ts_ppl.matching.samples import check_count


@dataclass(frozen=True, kw_only=True, eq=False)
class Method(abc.ABC):
    """A way to measure, and so to remove, the difference between two samples."""

    max_steps: int = 1000

    def __post_init__(self) -> None:
        check_count(self.max_steps, "max_steps", 1, 1_000_000)

    @abc.abstractmethod
    def fit(self, problems: Problems, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From rough parameters of shape ``(b, p)``: the estimates, and whether each converged."""
