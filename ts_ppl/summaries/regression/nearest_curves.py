"""The first stage for a mean curve whose shape changes widely with the parameters."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl.summaries.base import Encoding, TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block

_LEAST_AXES, _MOST_AXES = 8, 128  # of all the shapes; with fewer, least squares on them does as well
_MOST_CLUSTERS, _NEIGHBOURS, _MOST_TANGENTS = 1024, 48, 8
_MOST_DIRECTIONS = 72  # in all the clusters that one data set is compared with
_READINGS = 16


@dataclass(frozen=True, eq=False)
class NearestCurves(TableSummary):
    """The data smoothed by the model's own mean curves, and the spread of each column about the result.

    Steps at an unknown place, or oscillations of unknown period, span most of the rows, so least squares on
    them smooths nothing. Each small cluster of them spans only a few directions. The clusters form a mixture
    of probabilistic principal components, in which the level and the amplitude of a curve are free.

    Attributes:
        units: ``(columns, 1)``: the usual spread of each column.
        axes: ``(columns * rows, axes)``: orthonormal directions that span the shapes.
        bases: ``(clusters, 1 + tangents, axes)``: each cluster's shape, then its principal directions.
        variances: ``(clusters, tangents)``: along those directions, for a curve of unit norm.
        log_shares: Of the prior, for each cluster.
    """

    effort = 4
    units: np.ndarray
    axes: np.ndarray
    bases: np.ndarray
    variances: np.ndarray
    log_shares: np.ndarray

    @classmethod
    def of(cls, means: np.ndarray, block: Block) -> Self | None:
        """From the ``means`` ``(draws, columns, rows)`` of prior draws; None if few directions span them."""
        curves = _levelled(means, block)
        curves = curves[(np.abs(curves) < 1e100).all((1, 2))]
        curves = curves[curves.std(-1).max(1) > 1e-9 * np.abs(curves).max((1, 2))]
        if len(curves) < len(means) / 4:
            return None
        units = np.median(curves.std(-1), axis=0)[:, None]
        units[units < 1e-9 * units.max()] = units.max() or 1.0
        shapes = ((curves - curves.mean(-1, keepdims=True)) / units).reshape(len(curves), -1)
        shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
        _, strengths, axes = np.linalg.svd(shapes[: 8 * _MOST_AXES], full_matrices=False)
        beyond = np.cumsum(strengths[::-1] ** 2)[::-1] / np.square(strengths).sum()
        if (beyond > 0.01).sum() < _LEAST_AXES:
            return None
        axes = axes[beyond > 1e-5][:_MOST_AXES].T
        return cls(units, axes, *_clusters(shapes @ axes, min(_MOST_TANGENTS, len(axes) // 4)))

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, real = namespace(table), _levelled(table, block)
        norm, shape = self._shape(real)
        count = min(_MOST_DIRECTIONS // self.bases.shape[1], len(self.bases))
        nearest = xp.argpartition(-xp.abs(shape @ self.bases[:, 0].T), count - 1, axis=1)[:, :count]
        bases = xp.asarray(self.bases)[nearest].reshape(len(table), -1, shape.shape[1])
        coordinates = (bases @ shape[..., None]).reshape(len(table), count, -1)
        gains = self._gains(coordinates, nearest, table.shape[1] * (block.rows - 1)).reshape(
            len(table), 1, -1
        )

        def smoothed(values: np.ndarray, norm: np.ndarray, shape: np.ndarray) -> np.ndarray:
            fit = (gains * (bases @ shape[..., None]).mT @ bases)[:, 0] @ self.axes.T
            return values.mean(-1, keepdims=True) + (norm * fit).reshape(values.shape) * self.units

        fit = smoothed(real, norm, shape)
        spread = xp.sqrt(xp.square(real - fit) @ _noise_weights(block))
        if block.domain.discrete:  # the mean of counts is more precise than that of their logs
            fit = _levelled(_within(smoothed(table, *self._shape(table)), block), block, 0.25)
        return side_by_side(fit[..., _read_rows(block)], spread)

    def _shape(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The norm of the centred values, and what is left of them along the axes."""
        xp = namespace(values)
        flat = ((values - values.mean(-1, keepdims=True)) / self.units).reshape(len(values), -1)
        norm = xp.sqrt(xp.vecdot(flat, flat))[:, None] + 1e-150
        return norm, (flat / norm @ self.axes).astype(np.float32)

    def _gains(self, coordinates: np.ndarray, nearest: np.ndarray, size: int) -> np.ndarray:
        """The share of each coordinate that is signal, times the posterior probability of its cluster."""
        xp, squares = namespace(coordinates), coordinates.mT**2
        freedom = size - self.bases.shape[1]
        noise = xp.maximum(1 - squares.sum(1), 1e-5) / freedom
        signal = squares[:, :1] * xp.asarray(self.variances)[nearest].mT
        total = signal + noise[:, None]
        deviance = freedom * xp.log(noise) + (xp.log(total) + squares[:, 1:] / total).sum(1)
        log_weights = xp.asarray(self.log_shares)[nearest] - deviance / 2
        weights = xp.exp(xp.maximum(log_weights - log_weights.max(1, keepdims=True), -30))
        weights = (weights / weights.sum(1, keepdims=True))[:, None]
        return xp.concatenate([weights, weights * signal / total], axis=1).mT

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        fit, spread = np.split(
            summary.reshape(len(summary), block.width, -1), [len(_read_rows(block))], axis=-1
        )
        return Encoding(side_by_side(fit, log_spread(spread, fit[..., :1])), summary[:, :0])

    def names(self, block: Block) -> list[str]:
        readings = [f"smoothed row {row}" for row in _read_rows(block)]
        spreads = [f"spread {k} about the nearest curves" for k in range(_noise_weights(block).shape[1])]
        return block.label(readings + spreads, block.width)


def _read_rows(block: Block) -> np.ndarray:
    return np.unique(np.linspace(0, block.rows - 1, _READINGS).round().astype(int))


def _noise_weights(block: Block) -> np.ndarray:
    """Weights ``(rows, k)`` for averages: over all rows, and over either end of each pattern in the noise."""
    patterns = np.zeros((block.rows, 0)) if block.dispersion is None else block.dispersion[:, :4]
    weights = np.column_stack([np.ones(block.rows), patterns - patterns.min(0), patterns.max(0) - patterns])
    return weights / weights.sum(0)


def _within(counts: np.ndarray, block: Block) -> np.ndarray:
    return counts.clip(block.domain.low + 0.5, block.domain.high - 0.5)


def _levelled(values: np.ndarray, block: Block, offset: float = 2.0) -> np.ndarray:
    """On the real line. The ``offset`` under the log of a count keeps the noise of small ones even."""
    domain, wider = block.domain, (offset - 0.5) * block.domain.discrete
    return replace(domain, low=domain.low - wider, high=domain.high + wider).to_real(values)


def _clusters(shapes: np.ndarray, tangents: int) -> list[np.ndarray]:
    """The bases, the variances and the log shares of clusters of ``shapes``, whose signs do not count."""
    shapes = shapes / (np.linalg.norm(shapes, axis=1, keepdims=True) + 1e-150)
    rng, gaps = np.random.default_rng(0), np.ones(len(shapes))
    owners = np.zeros(len(shapes), int)
    neighbourhoods: list[np.ndarray] = []
    while gaps.max() > 1e-8 and len(neighbourhoods) < _MOST_CLUSTERS:
        distances = (1 - (shapes @ shapes[rng.choice(len(shapes), p=gaps / gaps.sum())]) ** 2).clip(min=0)
        owners[distances < gaps], gaps = len(neighbourhoods), np.minimum(gaps, distances)
        # Neighbourhoods overlap, since noise carries a data set past the edge of its own cluster. A shape
        # that recurs exactly, as a step does, needs none.
        near = np.argpartition(distances, _NEIGHBOURS)[:_NEIGHBOURS]
        same = near[distances[near] < 1e-8]
        neighbourhoods.append(np.resize(same, _NEIGHBOURS) if len(same) > 2 else near)
    _, strengths, bases = np.linalg.svd(shapes[np.array(neighbourhoods)], full_matrices=False)
    variances = np.square(strengths[:, 1 : 1 + tangents] / strengths[:, :1])
    kept = int((variances.mean(0) > 1e-5).sum())
    shares = (np.bincount(owners, minlength=len(bases)) + 1) / len(shapes)
    return [part.astype(np.float32) for part in (bases[:, : 1 + kept], variances[:, :kept], np.log(shares))]
