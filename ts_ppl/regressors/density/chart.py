"""The coordinates in which a site's density is learned, and the way back into its support."""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl.regressors.density.conditional import Region
from ts_ppl.regressors.density.constraints import BIJECTIONS
from ts_ppl.regressors.links import Link

_MOST_LEVELS = 32


@dataclass(frozen=True, eq=False)
class SiteChart:
    """Maps values ``(draws, *shape)`` to coordinates ``(draws, k)``.

    Attributes:
        joint: The constraint that joins the entries, whose bijection gives the columns. Otherwise the entries
            are the columns.
        link: Takes a bounded column to the real line, unless its density is flat up to both bounds.
        levels: The values of each column that has only a few. Its coordinate is their number.
        varying: The columns that are coordinates. The others have one level.
    """

    shape: tuple[int, ...]
    joint: str
    link: Link
    levels: dict[int, np.ndarray]
    varying: np.ndarray
    region: Region

    @classmethod
    def fit(cls, draws: np.ndarray, domain: Domain, declared: bool) -> "SiteChart":
        """From prior ``draws``. Unless the ``domain`` was ``declared``, they may show more of it."""
        shape, joint = draws.shape[1:], domain.joint if declared else _evident_constraint(draws)
        joint = joint if joint in BIJECTIONS else ""
        columns = _columns(draws, joint)
        low, high = (np.broadcast_to(end, shape).ravel().astype(float) for end in (domain.low, domain.high))
        if joint:
            low, high = np.full((2, columns.shape[1]), np.inf) * [[-1], [1]]
        may_be_discrete = not (declared or joint)
        discrete = domain.discrete | (may_be_discrete & (columns == columns.round()).all(0))
        discrete &= np.abs(columns).max(0) < 2**50
        low, high = (
            np.where(discrete, np.ceil(low) - 0.5, low),
            np.where(discrete, np.floor(high) + 0.5, high),
        )
        levels = {}
        for j, values in enumerate(map(np.unique, columns.T) if not domain.discrete else ()):
            if len(values) <= (min(_MOST_LEVELS, len(draws) // 8) if may_be_discrete else 1):
                levels[j], discrete[j], low[j], high[j] = values, True, -0.5, len(values) - 0.5
        # A count that ranges widely is all but continuous, and its log is the simpler to learn.
        spread = np.diff(np.quantile(columns, [0.05, 0.95], axis=0), axis=0)[0]
        discrete &= (spread < 2000) | np.isin(np.arange(len(low)), list(levels))
        direct = discrete | _is_flat_at_bounds(columns, low, high)
        link = Link(np.where(direct, -np.inf, low), np.where(direct, np.inf, high))
        varying = np.array([j for j in range(len(low)) if len(levels.get(j, (0, 0))) > 1], int)
        ends = np.where(direct, low, -np.inf), np.where(direct, high, np.inf)
        return cls(shape, joint, link, levels, varying, Region(*(a[varying] for a in (*ends, discrete))))

    def coordinates(self, values: np.ndarray) -> np.ndarray:
        columns = self.link(_columns(values, self.joint)).copy()
        for j, levels in self.levels.items():
            columns[:, j] = ((levels[1:] + levels[:-1]) / 2).searchsorted(columns[:, j])
        columns = columns[:, self.varying]
        return (
            np.where(self.region.discrete, columns.round(), columns)
            if self.region.discrete.any()
            else columns
        )

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        columns = coordinates
        if self.levels:
            columns = np.zeros((len(coordinates), len(self.link.low)))
            columns[:, self.varying] = coordinates
            for j, levels in self.levels.items():
                columns[:, j] = levels[columns[:, j].astype(int)]
        if not self.link.is_identity:
            columns = self.link.inverse(columns)[0]
        if self.joint:
            bijection = BIJECTIONS[self.joint]
            batch = self.shape[: len(self.shape) - bijection.event_dim]
            columns = bijection.inverse(columns.reshape(len(columns), *batch, -1))
        return columns.reshape(len(columns), *self.shape)


def _columns(values: np.ndarray, joint: str) -> np.ndarray:
    values = np.asarray(values, float)
    return (BIJECTIONS[joint].forward(values) if joint else values).reshape(len(values), -1)


def _evident_constraint(draws: np.ndarray) -> str:
    if draws.ndim < 2 or draws.shape[-1] < 2 or (draws == draws.round()).all():
        return ""
    if draws.min() >= 0 and np.abs(draws.sum(-1) - 1).max() < 1e-5:
        return "simplex"
    # Entries that never come near each other are in order by accident.
    gaps = np.diff(draws)
    if gaps.min() >= 0 and (gaps.min(0) < 0.05 * np.median(gaps, axis=0)).all():
        return "positive_ordered_vector" if draws.min() > 0 else "ordered_vector"
    return ""


def _is_flat_at_bounds(columns: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Posteriors that such a prior cuts off are truncated normals, which a logit would skew."""
    margin = np.nan_to_num(high - low, posinf=0.0) / 20
    shares = np.stack([(columns < low + margin).mean(0), (columns > high - margin).mean(0)]).max(0)
    return (margin > 0) & (shares > 0.015) & (shares < 0.12)
