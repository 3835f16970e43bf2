"""A smooth window that covers a posterior's draws, with a wide Gaussian over each mode."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from ts_ppl.two_stage.windows import Window

_MOST_MODES, _LEAST_IN_MODE = 32, 16
_LEAST_GAIN = 0.4  # in the mean log density; halving a normal loses 0.19


@dataclass(frozen=True, eq=False)
class Cover:
    """Every mode has a height of one, so that their masses keep their ratios. ``width`` is in their sds."""

    modes: tuple[Window, ...]
    width: float

    @classmethod
    def of(cls, draws: np.ndarray) -> "Cover":
        """A wide window costs little in few dimensions. In many, a narrow one is dear to undo."""
        size = draws.shape[1]
        width = max(1.6 + 2.4 / size, size**0.25)
        clusters, waiting = list[np.ndarray](), [draws]
        while waiting:
            cluster = waiting.pop(0)
            parts = _split(cluster) if len(clusters) + len(waiting) + 1 < _MOST_MODES else []
            waiting += parts
            clusters += [] if parts else [cluster]
        return cls(tuple(Window.around(c.mean(0), width * (c - c.mean(0))) for c in clusters), width)

    @property
    def size(self) -> int:
        return len(self.modes[0].centre)

    @property
    def floor(self) -> float:
        """The log height below which next to none of the draws lay."""
        return -chdtri(self.size, 0.001) / 2 / self.width**2 - 0.2

    def log_height(self, points: np.ndarray) -> np.ndarray:
        """Of the first coordinates of ``points``."""
        heights = np.logaddexp.reduce([mode.log_height(points[:, : self.size]) for mode in self.modes])
        return np.maximum(np.nan_to_num(heights, nan=-np.inf), -1e3)

    def log_weights(self, points: np.ndarray) -> np.ndarray:
        """They undo the window. Far below the floor were few simulations, so a draw there is a stray."""
        heights = self.log_height(points)
        return np.minimum(heights - self.floor + 0.5, 0) - np.maximum(heights, self.floor)


def _entropy(draws: np.ndarray) -> float:
    return -np.linalg.slogdet(Window.around(draws.mean(0), draws - draws.mean(0)).root)[1]


def _split(draws: np.ndarray) -> list[np.ndarray]:
    """Two parts that two normals fit much better than one fits the whole; or none."""
    count, least = len(draws), _LEAST_IN_MODE + 3 * draws.shape[1]
    if count <= 2 * least:
        return []
    scaled = (draws - draws.mean(0)) / (draws.std(0) + 1e-300)
    axes = np.hstack([scaled, scaled @ np.linalg.eigh(scaled.T @ scaled)[1][:, -2:]])
    ordered, sizes = np.sort(axes / (axes.std(0) + 1e-300), axis=0), np.arange(1, count + 1)[:, None]

    def costs(values: np.ndarray) -> np.ndarray:
        """Of the first so many values under a normal of their own, with their share as its weight."""
        variances = (values**2).cumsum(0) / sizes - (values.cumsum(0) / sizes) ** 2
        return sizes * (np.log(np.maximum(variances, 1e-14)) / 2 - np.log(sizes / count))

    totals = (costs(ordered)[:-1] + costs(ordered[::-1])[-2::-1])[least:-least]
    cut, axis = np.unravel_index(totals.argmin(), totals.shape)
    parts = np.split(draws[axes[:, axis].argsort()], [cut + least + 1])
    after = sum(len(part) / count * (_entropy(part) - np.log(len(part) / count)) for part in parts)
    return parts if _entropy(draws) - after > _LEAST_GAIN else []
