"""Autoregressive fits: the first stage for series."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_choice, require_count
from ts_ppl.summaries.base import (
    Context,
    Encoding,
    TableSummary,
    fisher_z,
    log_spread,
    side_by_side,
    standardise,
)
from ts_ppl.summaries.block import Block

_LOW_ORDERS = 4


def autocorrelations(standard: np.ndarray, lags: list[int] | range) -> np.ndarray:
    xp = namespace(standard)
    size = standard.shape[-1]
    return xp.stack([xp.vecdot(standard[..., k:], standard[..., : size - k]) for k in lags], axis=-1) / size


def _raise_order(coefficients: np.ndarray, reflection: np.ndarray) -> np.ndarray:
    """One step of Levinson's recursion."""
    return namespace(reflection).concatenate(
        [coefficients - reflection * coefficients[..., ::-1], reflection], axis=-1
    )


def _yule_walker(standard: np.ndarray, order: int) -> np.ndarray:
    xp = namespace(standard)
    correlations = autocorrelations(standard, range(1, order + 1))
    coefficients, variance = correlations[..., :0], xp.ones(standard.shape[:-1])
    for k in range(order):
        known = xp.vecdot(coefficients, correlations[..., :k][..., ::-1])
        reflection = (correlations[..., k] - known) / variance
        coefficients, variance = (
            _raise_order(coefficients, reflection[..., None]),
            variance * (1 - reflection**2),
        )
    return coefficients


def burg(standard: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Burg's coefficients and the forward residuals. Unlike Yule-Walker it stays sharp near a unit root."""
    xp = namespace(standard)
    forward = backward = standard
    coefficients = standard[..., :0]
    for _ in range(order):
        forward, backward = forward[..., 1:], backward[..., :-1]
        energy = xp.vecdot(forward, forward) + xp.vecdot(backward, backward)
        reflection = (2 * xp.vecdot(forward, backward) / (energy + 1e-300))[..., None]
        forward, backward = forward - reflection * backward, backward - reflection * forward
        coefficients = _raise_order(coefficients, reflection)
    return coefficients, forward


def _reflections(coefficients: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Levinson's recursion backwards: the partial autocorrelations, and the fits of each order."""
    xp = namespace(coefficients)
    fits = [coefficients]
    while fits[0].shape[-1] > 1:
        lower, last = fits[0][..., :-1], fits[0][..., -1:]
        fits.insert(0, (lower + last * lower[..., ::-1]) / xp.maximum(1 - last**2, 1e-12))
    return xp.clip(xp.concatenate([fit[..., -1:] for fit in fits], axis=-1), -1 + 1e-12, 1 - 1e-12), fits


def memory(table: np.ndarray) -> tuple[int | None, int | None]:
    """The least AR order and the least MA order that fit all the simulated series; None for over six."""
    standard = standardise(table[np.isfinite(table).all((1, 2))])[2]
    size = standard.shape[-1]
    if size < 36:
        return None, None
    full = autocorrelations(standard, range(1, 13))
    partial = _reflections(burg(standard, 12)[0])[0]
    # Each is a squared z-score if the order is below its lag; Bartlett's formula gives the MA variances.
    scores = (
        partial**2 * (size - np.arange(12)),
        full**2 * size / (1 + 2 * (np.cumsum(full**2, -1) - full**2)),
    )
    limit = 1.15 + 4 * (2 / len(standard)) ** 0.5
    orders = [int(np.flatnonzero(np.r_[True, s.mean(0).max(0) > limit])[-1]) for s in scores]
    return orders[0] if orders[0] <= 6 else None, orders[1] if orders[1] <= 6 else None


@dataclass(frozen=True, eq=False)
class Autoregressive(TableSummary):
    """For each column: the coefficients of an AR model, then the mean and the innovation variance.

    Args:
        order: The number of lags. By default about the square root of the length, and at most 20.
        method: ``"yule-walker"`` or ``"burg"``.
        centre: Subtract the mean. Near a unit root that costs much information if it is known to be zero.
    """

    effort = 2
    order: int | None = None
    method: Literal["yule-walker", "burg"] = "yule-walker"
    centre: bool = True

    def __post_init__(self) -> None:
        if self.order is not None:
            require_count("order", self.order)
        require_choice("method", self.method, ("yule-walker", "burg"))

    def fitted(self, block: Block, context: Context | None) -> Self:
        order = self.order or int(np.clip(block.rows**0.5 / block.width**0.5, 1, 20))
        if order >= block.rows:
            raise DataError(
                f"{block.name!r} has {block.rows} values, too few for {order} lags. Lower the order."
            )
        return replace(self, order=order)

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        mean, sd, standard = standardise(block.domain.to_real(table), self.centre)
        order = self.order or 1
        coefficients = burg(standard, order)[0] if self.method == "burg" else _yule_walker(standard, order)
        unexplained = (1 - _reflections(coefficients)[0] ** 2).prod(-1, keepdims=True)
        return side_by_side(coefficients, mean, sd**2 * unexplained)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        columns = summary.reshape(len(summary), block.width, -1)
        mean, variance = columns[..., -2:-1], columns[..., -1:]
        partial, fits = _reflections(columns[..., :-2])
        # The innovation variance of each lower order, from 0 upwards.
        kept = np.log1p(-(partial**2))
        log_variances = log_spread(variance, mean**2 * 1e-16) - np.cumsum(kept[..., ::-1], -1)[..., ::-1]
        low = fits[:_LOW_ORDERS]
        core = side_by_side(
            mean, log_spread(variance, mean**2 * 1e-16), log_variances[..., :1], fisher_z(partial)
        )
        intercepts = [mean * (1 - fit.sum(-1, keepdims=True)) for fit in low]
        lower = log_variances[..., 1 : _LOW_ORDERS + 1]
        return Encoding(core, side_by_side(*low, *intercepts, lower, np.exp(lower / 2), fits[-1]))

    def names(self, block: Block) -> list[str]:
        lags = [f"partial autocorrelation at lag {k + 1}" for k in range(self.order or 0)]
        return block.label(["mean", "innovation variance", "variance", *lags], block.width)
