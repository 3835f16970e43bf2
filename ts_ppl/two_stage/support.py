"""Keeps estimates inside the parameters' support."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np

from ts_ppl._core.domain import Domain, nearest_turn
from ts_ppl._core.labels import Shapes, flatten, unflatten


def flat_bounds(domains: Mapping[str, Domain], shapes: Shapes) -> tuple[np.ndarray, np.ndarray]:
    """The lower and the upper bound of each entry, in the order of ``flatten``."""
    low = {name: np.broadcast_to(domains[name].low, shape) for name, shape in shapes.items()}
    high = {name: np.broadcast_to(domains[name].high, shape) for name, shape in shapes.items()}
    return flatten(low, shapes), flatten(high, shapes)


def angle_columns(domains: Mapping[str, Domain], shapes: Shapes) -> np.ndarray:
    """The positions, in the order of ``flatten``, of the entries that are angles."""
    flags = {
        name: np.full(shape, name in domains and domains[name].circular) for name, shape in shapes.items()
    }
    return np.flatnonzero(flatten(flags, shapes))


def _edge(values: np.ndarray) -> tuple[float, float] | None:
    """The least value and the width of the lowest 1%, if the density is cut off there."""
    step = max(len(values) // 100, 10)
    if len(values) < 4 * step:
        return None
    least, first, second = np.partition(values, [0, step, 2 * step])[[0, step, 2 * step]]
    return (least, first - least) if first - least <= 1.6 * (second - first) else None


@dataclass(frozen=True, eq=False)
class Support:
    """Bounds on each entry, each site's own constraint, and half-spaces ``normals @ x >= offsets``.

    A model can constrain its targets in ways that no site declares, as by sorting them or by a bound that
    depends on another site. Such edges, in one entry or in the sum or difference of two, show in the draws.
    """

    shapes: dict[str, tuple[int, ...]]
    domains: dict[str, Domain]
    low: np.ndarray
    high: np.ndarray
    normals: np.ndarray
    offsets: np.ndarray

    @classmethod
    def fit(
        cls, shapes: Shapes, domains: Mapping[str, Domain], tight: Collection[str], targets: np.ndarray
    ) -> "Support":
        """From the declared ``domains``, and from the draws ``targets`` of sites that are not ``tight``."""
        declared = {name: domains.get(name, Domain()) for name in shapes}
        low, high = flat_bounds(declared, shapes)
        columns = np.ascontiguousarray(targets[:50_000].T)
        loose = flatten({name: np.full(shape, name not in tight) for name, shape in shapes.items()}, shapes)
        angles = angle_columns(declared, shapes)
        low[angles], high[angles], loose[angles] = -np.inf, np.inf, False  # ``project`` wraps them
        for j, values in ((j, columns[j]) for j in np.flatnonzero(loose).tolist()):
            for sign, ends in ((1, low), (-1, high)):
                if np.isinf(ends[j]) and (edge := _edge(sign * values)):
                    ends[j] = sign * (sign * targets[:, j]).min()
                    # An edge within rounding of zero is positivity, which lets the log serve as a link.
                    ends[j] *= not 0 < edge[0] < edge[1] / 5
            if np.isinf(low[j]) and 0 < 2 * targets[:, j].min() < np.median(values):
                low[j] = 0.0
        normals, offsets = [], []
        count = len(columns)
        for i, j in combinations(range(count), 2) if count <= 10 else pairwise(range(count)):
            for a, b in ((1, -1), (-1, 1), (1, 1), (-1, -1)):
                edge = _edge(a * columns[i] + b * columns[j])
                corner = (a * columns[i]).min() + (b * columns[j]).min()
                if (loose[i] or loose[j]) and edge and edge[0] - corner > 5 * edge[1]:
                    normals.append(a * np.eye(count)[i] + b * np.eye(count)[j])
                    offsets.append(edge[0])
        return cls(dict(shapes), declared, low, high, np.reshape(normals, (-1, count)), np.array(offsets))

    def clip(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self.low, self.high)

    def beside(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """``values``, with each angle within half a turn of that in ``reference``."""
        if len(angles := angle_columns(self.domains, self.shapes)):
            values = values.copy()
            values[:, angles] = nearest_turn(values[:, angles], reference[:, angles])
        return values

    def project(self, values: np.ndarray, scale: np.ndarray) -> dict[str, np.ndarray]:
        """The estimates by site, moved inside along the directions in which they are least certain."""
        values = self.clip(values)
        for _ in range(50):
            rows = np.flatnonzero((values @ self.normals.T < self.offsets).any(1))
            if not len(rows):
                break
            outside, variance = values[rows], (scale[rows] / scale[rows].max(1, keepdims=True)) ** 2 + 1e-6
            for normal, offset in zip(self.normals, self.offsets, strict=True):
                # Overshooting a little makes the alternating projections end.
                short = 1.05 * np.maximum(offset - outside @ normal, 0) / (variance @ normal**2)
                outside = self.clip(outside + short[:, None] * variance * normal)
            values[rows] = outside
        return {name: self.domains[name].project(v) for name, v in unflatten(values, self.shapes).items()}
