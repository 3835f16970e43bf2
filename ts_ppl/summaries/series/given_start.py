"""Least squares on a series' own past: the first stage where the model takes the first values as given."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ts_ppl._core.arrays import namespace, squash
from ts_ppl.summaries.base import Context, Encoding, TableSummary, log_spread, side_by_side, standardise
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.series.autoregressive import autocorrelations


class _LagFit(NamedTuple):
    """Least squares on a constant and some past values. The last axis runs over those lags."""

    coefficients: Any
    intercept: Any
    means: Any
    squares: Any  # of what the lower lags leave of each
    root: Any  # times its transpose, the coefficients' covariance for unit noise
    residuals: Any


def _fit(series: Any, order: int) -> _LagFit:
    """By Gram-Schmidt, since the lags of a series that wanders or explodes are all but collinear."""
    xp, rows = namespace(series), series.shape[-1] - order
    columns = [series[..., order - k : order - k + rows] for k in (*range(1, order + 1), 0)]
    means = xp.stack([column.mean(-1) for column in columns], -1)
    left = [column - means[..., k, None] for k, column in enumerate(columns)]
    # Each of those as a combination of the columns.
    weights, squares = [unit + 0 * means for unit in np.eye(order + 1)], []
    for k in range(order):
        squares.append(xp.vecdot(left[k], left[k])[..., None])
        squares[k] = squares[k] + 1e-24 * squares[0] + 1e-100
        for later in range(k + 1, order + 1):
            slope = xp.vecdot(left[k], left[later])[..., None] / squares[k]
            left[later], weights[later] = left[later] - slope * left[k], weights[later] - slope * weights[k]
    root = xp.stack([weights[k][..., :-1] / xp.sqrt(squares[k]) for k in range(order)], -1)
    intercept = xp.vecdot(weights[-1], means)[..., None]
    return _LagFit(
        -weights[-1][..., :-1], intercept, means[..., :-1], xp.concat(squares, axis=-1), root, left[-1]
    )


@dataclass(frozen=True, eq=False)
class ConditionalLeastSquares(TableSummary):
    """For each column: the regression on a constant and ``order`` past values, and the moments of those.

    It is sufficient for a Gaussian autoregression, however far from its mean that starts.

    Attributes:
        prior: The mean and the variance of the intercept in simulations, ``(2, columns, 1)``. The fit is
            drawn towards it, as the posterior is: far from zero, a series hardly tells its intercept from
            its lags.
    """

    effort = 0.5
    order: int = 1
    prior: np.ndarray | None = None

    def fitted(self, block: Block, context: Context | None) -> Self:
        if context is None or self.prior is not None:
            return self
        intercepts = _fit(block.domain.to_real(block.read(context.sample())), self.order).intercept
        low, middle, high = np.nanquantile(intercepts, [0.05, 0.5, 0.95], axis=0)
        return replace(self, prior=np.stack([middle, ((high - low) / 3.29) ** 2]))

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, fit = namespace(table), _fit(block.domain.to_real(table), self.order)
        rows = fit.residuals.shape[-1]
        noise = (
            xp.vecdot(fit.residuals, fit.residuals)[..., None] / rows + 1e-32 * fit.squares[..., :1] / rows
        )
        centre, variance = (0.0, 1e100) if self.prior is None else self.prior
        # In the coordinates of ``root``: the intercept's error, and that of the sum of the coefficients.
        lever, total = (fit.means[..., None, :] @ fit.root)[..., 0, :], fit.root.sum(-2)
        reach, slack = xp.vecdot(lever, lever)[..., None], 1 / rows + variance / noise
        pull = (fit.intercept - centre) / (reach + slack)
        coefficients = fit.coefficients + (fit.root @ lever[..., None])[..., 0] * pull
        shared = xp.vecdot(total, lever)[..., None] ** 2 / (reach + slack)
        of_total = xp.vecdot(total, total)[..., None]
        errors = [
            1 / (1 / (reach + 1 / rows) + noise / variance),
            xp.maximum(of_total - shared, 1e-14 * of_total),
        ]
        pairs = np.triu_indices(self.order, 1)
        return side_by_side(
            coefficients,
            fit.intercept - pull * (reach + 1 / rows),
            log_spread(xp.concat([noise, fit.squares / rows, *(noise * error for error in errors)], axis=-1))
            / 2,
            fit.means,
            (fit.root * xp.sqrt(fit.squares)[..., None, :])[..., *pairs],
        )

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        columns, order = summary.reshape(len(summary), block.width, -1), self.order
        coefficients, intercept, log_noise, log_sds, log_errors, means, slopes = np.split(
            columns, np.cumsum([order, 1, 1, order, 2, order]), axis=-1
        )
        unit = np.exp(log_sds)
        level, drifts = np.arcsinh(means[..., :1] / unit[..., :1]), squash(np.diff(means) / unit[..., 1:])
        to_unit_root = np.arcsinh((1 - coefficients.sum(-1, keepdims=True)) * np.exp(-log_errors[..., 1:]))
        parts = [log_noise, log_sds - log_noise, level, drifts, slopes, log_errors, to_unit_root]
        return Encoding(
            side_by_side(coefficients, intercept, *parts),
            side_by_side(np.exp(log_noise), _partial_autocorrelations(coefficients)),
        )

    def names(self, block: Block) -> list[str]:
        lags = range(1, self.order + 1)
        statistics = [*(f"coefficient of lag {k}" for k in lags), "intercept", "innovation variance"]
        statistics += [*(f"variance at lag {k}" for k in lags), "mean", *["drift"] * (self.order - 1)]
        statistics += ["correlation of the lags"] * sum(range(self.order))
        statistics += ["error of the intercept", "error of the persistence", "distance from a unit root"]
        return block.label(statistics, block.width)

    def leaves_only_noise(self, table: np.ndarray, block: Block) -> bool:
        """Are the residuals of simulated series Gaussian, white, and unrelated to curves of the past?"""
        series = block.domain.to_real(table)
        series = series[np.abs(series).max((1, 2)) < 1e8 * np.abs(series[..., :16]).max((1, 2))]
        _, _, shocks = standardise(_fit(series, self.order).residuals)
        rows, size = shocks.shape[-1], standardise(np.abs(shocks))[2]
        pasts = [standardise(series[..., k : k + rows])[2] for k in range(self.order)]
        scores = rows**0.5 * side_by_side(
            (shocks**3).mean(-1) / 6**0.5,
            ((shocks**4).mean(-1) - 3) / 24**0.5,
            autocorrelations(shocks, range(1, min(rows // 4, 12) + 2)),
            autocorrelations(size, [1, 2]),
            *(
                (values * standardise(curve(past))[2]).mean(-1)
                for past in pasts
                for values, curve in [(shocks, np.abs), (shocks, np.sign), (size, np.abs), (size, np.tanh)]
            ),
        )
        return len(scores) > 30 and bool(
            (np.mean(scores**2, axis=0) < 1.1 + 4 * (2 / len(scores)) ** 0.5).all()
        )


def _partial_autocorrelations(coefficients: np.ndarray) -> np.ndarray:
    """Levinson's recursion backwards, which stays finite a little past the stationary region."""
    partial = [coefficients[..., -1:]]
    while coefficients.shape[-1] > 1:
        lower, last = coefficients[..., :-1], coefficients[..., -1:].clip(-0.999, 0.999)
        coefficients = (lower + last * lower[..., ::-1]) / (1 - last**2)
        partial.append(coefficients[..., -1:].clip(-1.1, 1.1))
    return np.concatenate(partial, axis=-1)
