"""Regression on the design: the first stage for data with covariates."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ts_ppl._core.arrays import as_numbers, namespace, squash
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.least_squares import solve_weighted, times
from ts_ppl.summaries.base import (
    Context,
    Encoding,
    TableSummary,
    correlations,
    fisher_z,
    log_spread,
    side_by_side,
    standardise,
)
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.iid.frequencies import equal
from ts_ppl.summaries.regression import logistic

_LEVELS = np.array([0.0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1.0])


def span(curves: np.ndarray, most: int | None = None) -> np.ndarray:
    """A constant, then the leading directions of ``curves`` ``(rows, k)``; all of mean square one."""
    centred = curves - curves.mean(0)
    size = np.linalg.norm(centred, axis=0)
    varying = size > 1e-13 * np.linalg.norm(curves, axis=0)
    vectors, strengths, _ = np.linalg.svd(centred[:, varying] / size[varying], full_matrices=False)
    kept = vectors[:, strengths > 1e-7 * strengths.max(initial=0)][:, :most]
    return np.column_stack([np.ones(len(curves)), kept * len(curves) ** 0.5])


@dataclass(frozen=True, eq=False)
class LeastSquares(TableSummary):
    """Least-squares coefficients of each column on the design, and the size of the residuals.

    Training reads the design off the model, and adds what the noise calls for: known weights, a fit on the
    link scale for counts, a robust fit for heavy tails, and a regression of the dispersion.

    Args:
        design: A matrix with one row per observation, in place of the model's. Outside training the result
            is its coefficients, then the residual standard deviation.
    """

    design: Any = None
    basis: np.ndarray | None = None
    inverse: np.ndarray | None = None  # of the basis, with its rows weighted
    prior: np.ndarray | None = None  # of the logistic coefficients: their precision, then a row of means

    def fitted(self, block: Block, context: Context | None) -> Self:
        design = block.design
        if self.design is not None:
            design = as_numbers(self.design)
            if design is None or design.shape[:1] != (block.rows,) or not np.isfinite(design).all():
                raise DataError(f"The design for {block.name!r} must be finite numbers in {block.rows} rows.")
            design = design.reshape(block.rows, -1).astype(float)
            if context is None:
                return replace(self, design=design)
        elif design is None and (context is None or block.kind == "plain"):
            raise ModelError(f"No model gives a design for {block.name!r}. Pass one: LeastSquares(design).")
        basis = np.ones((block.rows, 1)) if design is None else span(design)
        inverse = np.linalg.pinv(basis * _root(block)[:, None]).T
        fit = replace(self, design=None, basis=basis, inverse=inverse)
        if context and _is_binary(block) and _feels_the_prior(block, basis):
            moments, start = np.hsplit(fit.reduce(block.read(context.sample()), block), 2)
            return replace(fit, prior=logistic.empirical_prior(moments, start, basis))
        return fit

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        if self.prior is None:
            return super().encode(summary, block)
        moments, start = np.hsplit(summary, 2)
        means = logistic.posterior(moments, start, np.asarray(self.basis), self.prior)[0]
        return Encoding(np.hstack([moments, means]), summary[:, :0])

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        if self.basis is None:
            coefficients = table @ np.linalg.pinv(self.design).T
            residuals = table - coefficients @ self.design.T
            return side_by_side(coefficients, xp.sqrt((residuals**2).mean(-1)))
        return xp.concatenate([side_by_side(*part) for part in self._parts(table, block) if part], axis=1)

    def _parts(self, table: np.ndarray, block: Block) -> tuple[list[np.ndarray], list[np.ndarray]]:
        xp = namespace(table)
        basis, rows = np.asarray(self.basis), block.rows
        if _is_binary(block):
            fit = [logistic.ridge_fit(table - block.domain.low - 0.5, basis)] if basis.shape[1] <= 16 else []
            return [times(table, basis / rows), *fit], [correlations(standardise(table)[2])[:, None]]
        real = block.domain.to_real(table)
        root, inverse = _root(block), np.asarray(self.inverse)
        coefficients = times(real if block.precision is None else real * root, inverse)
        parts = [coefficients]
        if block.domain.discrete and (top := (block.domain.high - block.domain.low).max()) <= 16:
            # The values may be labels of categories, whose order and spacing mean nothing.
            parts += [times(table - block.domain.low == k + 0.5, basis / rows) for k in range(int(top))]
        if block.domain.discrete:
            # Counts have a variance that follows the mean; their sufficient statistics are not in logs.
            weights = 1 / (1 / (table - block.domain.low) + 1 / (block.domain.high - table))
            parts += [_weighted_fit(real, weights, basis)] if basis.shape[1] <= 24 else []
        residuals = (real - times(coefficients, basis.T)) * root
        _, sd, standard = standardise(residuals)
        parts.append(log_spread(sd, coefficients[..., :1]))
        if real is not table:
            above = table - block.domain.low if np.isfinite(block.domain.low).all() else table
            moments = times(above, basis / rows)
            total = xp.abs(moments[..., :1])
            parts += [log_spread(total), moments[..., 1:] / total]
        if block.dispersion is not None:
            dispersion = np.column_stack([np.ones(rows), block.dispersion])
            parts += _heteroscedastic(real, residuals / root, basis, dispersion)
        if not block.normal:
            steps = 0 if block.domain.discrete else 6
            parts += _robust(real * root, coefficients, basis * root[:, None], inverse, steps)
        for limit in block.limits:
            parts += [times(equal(table, limit).astype(float), basis / rows)]
        return parts, [fisher_z(correlations(standard))[:, None]]

    def names(self, block: Block) -> list[str]:
        count = 0 if self.basis is None or block.width > 1 else self.basis.shape[1]
        return block.label(["level", *(f"regression coefficient {k}" for k in range(1, count))][:count], 1)


def _is_binary(block: Block) -> bool:
    return block.domain.discrete and bool((block.domain.high - block.domain.low <= 2).all())


def _feels_the_prior(block: Block, basis: np.ndarray) -> bool:
    """Is it one column of zeros and ones, with a logistic fit that rests on few rows?"""
    is_plain = block.width == 1 and (block.domain.low == -0.5).all()
    return bool(is_plain and 1 < basis.shape[1] <= 16 and block.rows <= 40 * basis.shape[1])


def _root(block: Block) -> np.ndarray:
    return np.ones(block.rows) if block.precision is None else np.sqrt(block.precision)


def _weighted_fit(values: np.ndarray, weights: np.ndarray, basis: np.ndarray) -> np.ndarray:
    weights = weights / weights.sum(-1, keepdims=True)
    return solve_weighted(basis, weights, times(weights * values, basis), 1e-12)


def _heteroscedastic(
    real: np.ndarray, residuals: np.ndarray, basis: np.ndarray, dispersion: np.ndarray
) -> list[np.ndarray]:
    """Coefficients of the log variance, by scoring, and of the mean, weighted by that variance."""
    xp = namespace(real)
    inverse = dispersion / len(dispersion)
    squares = residuals**2
    log_variance = times(log_spread(squares + 1e-4 * xp.median(squares, axis=-1, keepdims=True)), inverse)
    log_variance += 1.27 * np.eye(inverse.shape[1])[0]  # minus the mean of the log of a squared normal
    fit = []
    for _ in range(4):
        precision = xp.exp(-times(log_variance, dispersion.T))
        if basis.shape[1] <= 24:
            fit = [_weighted_fit(real, precision, basis)]
            squares = xp.square(real - times(fit[0], basis.T))
        log_variance += times(xp.minimum(squares * precision, 12) - 1, inverse)
    return [log_variance, *fit]


def _robust(
    values: np.ndarray, coefficients: np.ndarray, basis: np.ndarray, inverse: np.ndarray, steps: int
) -> list[np.ndarray]:
    """A fit that resists outliers, and the spread and the quantiles of its residuals."""
    xp = namespace(values)
    ranks = np.round(_LEVELS * (values.shape[-1] - 1)).astype(int)

    def examine(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        residuals = values - times(coefficients, basis.T)
        quantiles = xp.sort(residuals, axis=-1)[..., ranks]
        size = xp.abs(quantiles[..., 3:4]) + xp.abs(quantiles[..., 5:6])
        spread = xp.exp(log_spread(size + 1e-9 * xp.ptp(quantiles, axis=-1, keepdims=True)))
        return residuals, quantiles, spread

    if steps:
        # Wild values ruin least squares as a start; a strong signal ruins the clipped values as one.
        ends = xp.sort(values, axis=-1)[..., ranks[[2, -3]]]
        clipped = times(values.clip(ends[..., :1], ends[..., 1:]), inverse)
        coefficients = xp.where(examine(clipped)[2] < examine(coefficients)[2], clipped, coefficients)
    residuals, quantiles, spread = examine(coefficients)
    for step in range(steps):
        coefficients = coefficients + 1.7 * times(residuals / (1 + xp.square(residuals / spread)), inverse)
        if step % 2:
            residuals, quantiles, spread = examine(coefficients)
        else:
            residuals = values - times(coefficients, basis.T)
    return [*([coefficients] if steps else []), xp.log(spread), squash(quantiles / spread)]
