"""The scale on which each parameter is regressed."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ts_ppl._core.domain import Domain


@dataclass(frozen=True, eq=False)
class Link:
    """For each parameter: the identity, the log of the distance to one finite bound, or the logit of two."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def identity(cls, count: int) -> "Link":
        return cls(np.full(count, -np.inf), np.full(count, np.inf))

    @property
    def is_identity(self) -> bool:
        return not (np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return Domain(self.low, self.high).to_real(values)

    def inverse(self, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the size of their derivative with respect to ``real``."""
        values, slope = real.copy(), np.ones_like(real)
        for j, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            if np.isfinite(low) and np.isfinite(high):
                share, rest = expit(np.clip(real[:, j], -600, 600)), expit(np.clip(-real[:, j], -600, 600))
                values[:, j], slope[:, j] = low + (high - low) * share, (high - low) * share * rest
            elif np.isfinite(low) or np.isfinite(high):
                sign, bound = (1, low) if np.isfinite(low) else (-1, high)
                slope[:, j] = np.exp(np.clip(sign * real[:, j], -600, 600))
                values[:, j] = bound + sign * slope[:, j]
        return values, slope


def candidate_links(low: np.ndarray, high: np.ndarray) -> list[Link]:
    """The identity, the log for positive parameters, and the support's own bijection; without repeats."""
    identity = Link.identity(len(low))
    links = [identity, Link(np.where(low >= 0, 0.0, -np.inf), identity.high), Link(low, high)]
    return list({(link.low.tobytes(), link.high.tobytes()): link for link in links}.values())
