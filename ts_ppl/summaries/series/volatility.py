"""A GARCH(1,1) fit: the first stage for series in which large shocks come together."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ts_ppl._core.arrays import namespace, squash
from ts_ppl._core.errors import DataError
from ts_ppl._core.least_squares import solve_normal_equations
from ts_ppl._core.limits import require_count
from ts_ppl.summaries.base import Context, Encoding, TableSummary, log_spread, side_by_side, standardise
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.series.autoregressive import autocorrelations, burg

_STEPS, _STRIDE, _MOST_LAGS = 6, 16, 3
_NORMAL_SIZE = (2 / np.pi) ** 0.5  # the mean absolute value of a standard normal
_FITTED = ["least variance", "typical variance", "response to shocks", "memory of the variance"]
_CHECKS = [
    "clustering left at lag 1",
    "clustering left at lag 2",
    "slow clustering left",
    "leverage",
    "pull of the variance on the mean",
    "correlation left at lag 1",
    "skewness of the shocks",
    "tail weight of the shocks",
]


def discounted(values: Any, decay: Any, start: Any) -> Any:
    """``s[0] = start`` and ``s[t + 1] = decay * s[t] + values[t]``, for one decay in each row.

    Matrix products run the recursion within strides of a few steps, and it recurs over the strides.
    """
    xp, (count, size) = namespace(values), values.shape
    powers = decay ** xp.arange(_STRIDE + 1)
    lags = np.arange(_STRIDE + 1) - np.arange(1, _STRIDE + 1)[:, None]
    kernel = powers[:, lags.clip(0)] * (lags >= 0)
    padding = xp.zeros((count, -size % _STRIDE), dtype=values.dtype)
    strides = xp.concat([values, padding], axis=1).reshape(count, -1, _STRIDE)
    if size > _STRIDE:
        start = discounted((strides @ kernel[..., -1:])[..., 0], powers[:, -1:], start)
    kernel = xp.concat([kernel[..., :-1], powers[:, None, :-1]], axis=1)
    return (xp.concat([strides, start[..., None]], axis=-1) @ kernel).reshape(count, -1)[:, :size]


def _average(squares: Any, memory: Any) -> Any:
    """The exponentially weighted mean of the earlier squares. The first few stand in for those before."""
    weights = 0.8 ** np.arange(min(16, squares.shape[1]))
    start = squares[:, : len(weights)] @ (weights / weights.sum())[:, None]
    return discounted((1 - memory) * squares, memory, start)


def _gram(columns: list[Any], others: list[Any]) -> Any:
    xp = namespace(columns[0])
    return xp.stack([xp.stack([xp.vecdot(a, b) for b in others], axis=-1) for a in columns], axis=-2)


def _regress(present: Any, pasts: list[Any], variance: Any) -> tuple[Any, Any]:
    """The coefficients of a constant and of ``pasts``, by weighted least squares, and the residuals."""
    xp, precision = namespace(present), 1 / variance
    weighted = [precision, *(precision * past for past in pasts)]
    gram = _gram(weighted, [xp.ones_like(present), *pasts, present])
    coefficients = solve_normal_equations(gram[..., :-1], gram[..., -1:], relative=1e-10)[..., 0]
    residuals = present - coefficients[:, :1]
    for k, past in enumerate(pasts, 1):
        residuals = residuals - coefficients[:, k : k + 1] * past
    return coefficients, residuals


class _Garch(NamedTuple):
    """The variance is ``floor + response * average``, which makes the three far less correlated than
    GARCH's omega = floor * (1 - memory), alpha = response * (1 - memory) and beta = memory."""

    floor: Any
    response: Any
    memory: Any


def _start(series: Any) -> tuple[_Garch, Any]:
    """A first fit and first variances, from the changes, which need no mean."""
    xp = namespace(series)
    changes = xp.square(series - xp.concat([series[:, 1:2], series[:, :-1]], axis=1)) / 2
    memory = xp.full_like(series[:, :1], 0.8)
    variance = _average(changes, memory) + changes / 4 + 1e-6
    logs = xp.log(variance)
    floor = xp.exp(xp.minimum(logs[:, :32].mean(1), logs.mean(1)))[:, None] / 3
    return _Garch(floor, 0.8 * memory, memory), variance + floor


def _scoring_step(fit: _Garch, squares: Any) -> tuple[_Garch, Any]:
    """One step on the Gaussian likelihood, and the variances before it.

    A faint penalty settles the fit where the data do not, as for the memory when there is no response.
    """
    xp, (floor, response, memory) = namespace(squares), fit
    average = _average(squares, memory)
    variance = floor + response * average
    precision = 1 / variance
    rate = discounted(average - squares, memory, xp.zeros_like(memory))
    slopes = [floor * precision, response * average * precision, response * memory * (1 - memory) * rate]
    slopes[2] = slopes[2] * precision
    gram = _gram(slopes, [*slopes, squares * precision - 1]) / 2
    odds = memory / (1 - memory)
    away = xp.concat([xp.zeros_like(floor), xp.log(2 * response), xp.log(odds / 3)], axis=1)
    step = solve_normal_equations(gram[..., :3], gram[..., 3:] - 0.25 * away[..., None], 0.25)[..., 0]
    step = step / xp.maximum(xp.max(xp.abs(step[:, 1:]), axis=1, keepdims=True), 1.0)
    # The variance is linear in the first two, so their steps are too, as far as positivity allows.
    growth = xp.clip(1 + step[:, :2], 0.3, 5.0)
    odds = odds * xp.exp(step[:, 2:])
    return _Garch(floor * growth[:, :1], response * growth[:, 1:], odds / (1 + odds)), variance


def _mean_step(fit: _Garch, residuals: Any, variance: Any) -> Any:
    """A scoring step for the intercept, which also moves the variances. That matters if shocks are skewed."""
    xp, precision = namespace(residuals), 1 / variance
    slope = discounted(residuals, fit.memory, xp.zeros_like(fit.memory)) * precision
    slope = slope * (fit.response * (fit.memory - 1))
    weighted = residuals * precision
    score = xp.sum(weighted, axis=1) + xp.vecdot(slope, residuals * weighted - 1)
    return (score / (xp.sum(precision, axis=1) + 2 * xp.vecdot(slope, slope)))[:, None]


def _z_score(terms: Any) -> Any:
    """It is standard normal if the terms have mean zero and cannot be foreseen, whatever their tails."""
    xp = namespace(terms)
    return xp.sum(terms, axis=1) / xp.sqrt(xp.vecdot(terms, terms) + 1e-300)


def _checks(shocks: Any, log_variance: Any) -> Any:
    """What a Gaussian GARCH(1,1) leaves unexplained, as z-scores in the order of ``_CHECKS``."""
    xp, rows = namespace(shocks), shocks.shape[1]
    shocks = shocks / xp.sqrt(xp.vecdot(shocks, shocks)[:, None] / rows + 1e-300)
    size = xp.abs(shocks)
    mean_size = xp.mean(size, axis=1, keepdims=True)
    excess, zero = size - mean_size, xp.zeros_like(mean_size)
    scores = [
        *(_z_score(excess[:, k:] * excess[:, :-k]) for k in (1, 2)),
        _z_score(excess * discounted(excess, zero + 0.98, zero)),
        _z_score(excess * discounted(shocks, zero + 0.8, zero)),
        _z_score(shocks * (log_variance - xp.mean(log_variance, axis=1, keepdims=True))),
        _z_score(shocks[:, 1:] * shocks[:, :-1]),
        _z_score(shocks * (size - 2 * _NORMAL_SIZE)),
        (_NORMAL_SIZE - mean_size[:, 0]) * (rows / (1 - 3 / np.pi)) ** 0.5,
    ]
    return xp.stack(scores, axis=1)


@dataclass(frozen=True, eq=False)
class Volatility(TableSummary):
    """For each column, the Gaussian quasi-likelihood fit of an autoregression with GARCH(1,1) errors.

    It gives the intercept and the lags' coefficients; the logs of omega / (1 - beta) and of the variances'
    geometric mean; alpha / (1 - beta) and beta; and z-scores for what the fit leaves unexplained.

    Args:
        order: The number of lags in the mean. By default, as many as simulations call for, up to three.
    """

    effort = 4
    order: int | None = None
    # Set if the z-scores are mere noise in simulations. Past these limits they mark data as atypical, and
    # do no more: real returns have heavier tails than a Gaussian model, and would be extrapolated to.
    limits: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.order is not None:
            require_count("order", self.order, 0)

    def fitted(self, block: Block, context: Context | None) -> Self:
        if block.rows < _STRIDE + (self.order or 0):
            raise DataError(f"{block.name!r} has {block.rows} values, too few for a GARCH fit. Use more.")
        if context is None or self.limits is not None:
            return replace(self, order=self.order or 0)
        table, order = block.read(context.sample())[:256], self.order

        def by_column(order: int) -> np.ndarray:
            return replace(self, order=order).reduce(table, block).reshape(len(table), block.width, -1)

        if order is None:
            lags = by_column(_MOST_LAGS)[..., 1 : 1 + _MOST_LAGS]
            order = int(np.flatnonzero([True, *_are_large(0.9 * lags * block.rows**0.5)])[-1])
        checks = by_column(order)[..., -len(_CHECKS) :]
        limits = np.maximum(2 * np.nanmax(np.abs(checks), axis=0), 7.0)
        return replace(self, order=order, limits=None if _are_large(checks).any() else limits)

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, order, rows = namespace(table), self.order or 0, table.shape[-1]
        series = block.domain.to_real(table).reshape(-1, rows)
        # The first values give the origin and the unit, since an explosive series loses both later on.
        origin = series[:, :16].mean(1, keepdims=True)
        spread = xp.abs(series[:, :16] - origin).mean(1, keepdims=True)
        spread = xp.where(spread > 1e-12 * xp.abs(origin), spread, series.std(1, keepdims=True))
        log_unit = log_spread(spread, origin)
        series = ((series - origin) * xp.exp(-log_unit)).clip(-1e140, 1e140)
        present, pasts = series[:, order:], [series[:, order - k : -k] for k in range(1, order + 1)]
        fit, variance = _start(present)
        for _ in range(_STEPS):
            coefficients, residuals = _regress(present, pasts, variance)
            fit, variance = _scoring_step(fit, residuals * residuals)
        lags, log_variance = coefficients[:, 1:], xp.log(variance)
        level = xp.exp(log_unit) * (coefficients[:, :1] + _mean_step(fit, residuals, variance))
        parts = [level + origin * (1 - lags.sum(1, keepdims=True)), lags]
        parts += [size + 2 * log_unit for size in (xp.log(fit.floor), log_variance.mean(1, keepdims=True))]
        parts += [fit.response, fit.memory, _checks(residuals / xp.sqrt(variance), log_variance)]
        return xp.concat(parts, axis=1).reshape(table.shape[0], -1)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        columns, cut = summary.reshape(len(summary), block.width, -1), (self.order or 0) + 3
        response, memory, checks = columns[..., cut], columns[..., cut + 1], columns[..., cut + 2 :]
        omega, alpha = np.exp(columns[..., cut - 2].clip(max=200)) * (1 - memory), response * (1 - memory)
        checks = squash(checks) if self.limits is None else np.abs(checks) > self.limits
        core = side_by_side(columns[..., :cut], np.log(response), np.log(memory / (1 - memory)), checks)
        return Encoding(core, side_by_side(omega, alpha, memory, np.log(omega), np.log(alpha)))

    def names(self, block: Block) -> list[str]:
        lags = [f"coefficient of lag {k + 1}" for k in range(self.order or 0)]
        return block.label(["intercept", *lags, *_FITTED, *_CHECKS], block.width)


def _are_large(scores: np.ndarray) -> np.ndarray:
    """For each statistic in ``(data sets, columns, statistics)``: is it more than standard normal noise?"""
    # The median, which is 0.45 for noise, since a prior may allow explosive series that fit badly.
    return (np.nanmedian(scores**2, axis=0) > 0.55 + 4.5 / len(scores) ** 0.5).any(0)


def innovations(table: np.ndarray, block: Block) -> np.ndarray:
    """What a short autoregression leaves of each simulated series."""
    real = block.domain.to_real(table[np.isfinite(table).all((1, 2))])
    return burg(standardise(real)[2], _MOST_LAGS)[1]


def are_clustered(shocks: np.ndarray) -> bool:
    """In a fair share of the series, does the size of one innovation foretell that of the next few?"""
    scores = (
        autocorrelations(standardise(np.abs(shocks))[2], [1, 2, 3]).sum(-1) * (shocks.shape[-1] / 3) ** 0.5
    )
    return bool((np.mean(scores > 2, axis=0) > 0.2).any())


def are_white(shocks: np.ndarray) -> bool:
    """Are the innovations uncorrelated at the lags that ``Volatility`` does not see, such as a season's?"""
    flat = shocks[:256].reshape(-1, shocks.shape[-1])
    lags = range(_MOST_LAGS + 1, min(53, flat.shape[1] // 2))
    return not _are_large(np.stack([_z_score(flat[:, k:] * flat[:, :-k]) for k in lags], -1)[:, None]).any()
