"""The first stage that ``ts.train`` picks for each kind of data."""

from dataclasses import replace

import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl.summaries import (
    Autoregressive,
    Frequencies,
    Identity,
    LeastSquares,
    Moments,
    MovingAverage,
    Quantiles,
    Spectrum,
    Volatility,
)
from ts_ppl.summaries.base import Context, Part, TableSummary, standardise
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.iid.censored import CensoredQuantiles
from ts_ppl.summaries.iid.frequencies import atoms
from ts_ppl.summaries.iid.harmonics import Harmonics
from ts_ppl.summaries.iid.mixture import MixtureQuantiles
from ts_ppl.summaries.regression.bands import Bands
from ts_ppl.summaries.regression.nearest_curves import NearestCurves
from ts_ppl.summaries.regression.quadratic_forms import QuadraticForms
from ts_ppl.summaries.series.autoregressive import memory
from ts_ppl.summaries.series.dynamics import (
    CrossLags,
    Dynamics,
    Ends,
    LaggedRegression,
    PooledLags,
    is_linear_gaussian,
)
from ts_ppl.summaries.series.given_start import ConditionalLeastSquares
from ts_ppl.summaries.series.variance_profile import VarianceProfile
from ts_ppl.summaries.series.volatility import are_clustered, are_white, innovations

_FEW_VALUES = 32
_FEW_COLUMNS, _MOST_LAGS = 8, 13
_LEAST_CURVE, _OLD_ANCHORS = 12, 20
_LONG_SERIES, _LONG_VECTOR = 100, 400
Choice = list[tuple[TableSummary, Block]]


def default_parts(context: Context) -> list[Part]:
    """The summaries for each block, by its kind and by what trial simulations show."""
    chosen: Choice = []
    for block in context.blocks:
        if block.kind == "iid":
            chosen += _for_exchangeable(block, context)
        elif block.rows * block.columns <= (256 if block.whole or block.kind == "plain" else _FEW_VALUES):
            chosen += [(Identity(), block)]
            if block.kind != "plain" and block.rows >= (16 if block.kind == "series" else 8):
                chosen += _for_structured(block, context)
        else:
            chosen += _for_structured(block, context)
    return [summary.on(replace(block, covariance=None), context) for summary, block in chosen]


def as_in_old_caches(context: Context) -> Context:
    """The context in which the defaults are those of release 0.3.0: no mean curves, and fewer anchors."""
    blocks = [
        block if block.covariance is None else replace(block, covariance=block.covariance[:_OLD_ANCHORS])
        for block in context.blocks
    ]
    return replace(context, blocks=blocks, mean_curves=lambda block: None)


def _for_exchangeable(block: Block, context: Context) -> Choice:
    if block.domain.circular:
        return [(Harmonics(), block)]
    quantiles = (
        MixtureQuantiles(56, block.clusters)
        if 1 < block.clusters <= 6 and block.columns == 1 and block.rows >= 20
        else Quantiles()
    )
    if context.is_smooth(block):
        return [(quantiles, replace(block, view="pooled") if block.columns > 1 else block)]
    if block.width > _FEW_COLUMNS:
        return [(Moments(2, real=not block.domain.discrete), block), *_across_columns(block)]
    table = block.read(context.sample())
    tied = atoms(table)
    if 0 < len(tied) <= 3 and block.width == 1 and not block.domain.discrete:
        others = table[~np.isin(table, tied) & np.isfinite(table)]
        if len(np.unique(others)) > len(others) / 2:
            return [(CensoredQuantiles(tied, float(np.median(others))), block)]
    chosen: Choice = [(Frequencies(), block)] if len(tied) else []
    if block.domain.discrete:
        few_values = (block.domain.high - block.domain.low <= 16).all()
        chosen += [(Moments(2 if few_values else 4), block)]
        return chosen if few_values else [*chosen, (Moments(2, real=True), block), (Quantiles(9), block)]
    chosen += [(quantiles, block)]
    if block.width > 1 or len(tied):
        chosen += [(Moments(2 if not len(tied) else 4, real=True), block), (Moments(2), block)]
    return chosen + (_across_columns(block) if block.width > 2 else [])


def _across_columns(block: Block) -> Choice:
    """For wide rows, as of groups with random effects: how the rows differ, and what they share."""
    domain = replace(block.domain, low=block.domain.low.min(), high=block.domain.high.max())
    free = Domain(np.array(-0.01 if domain.discrete else 0.0))
    return [
        (Quantiles(12), replace(block, view="pooled", domain=domain)),
        (Quantiles(12), replace(block, view="row means", domain=domain)),
        (Quantiles(9), replace(block, view="row spreads", domain=free)),
    ]


def _for_structured(block: Block, context: Context) -> Choice:
    if block.kind == "plain":
        return [(Quantiles(), block), (Moments(), block)]
    if block.width > _FEW_COLUMNS * 4:
        lags: Choice = [(PooledLags(), block)] if block.kind == "series" else []
        return [(Moments(2), block), *_across_columns(block), *lags]
    if block.kind == "design" or block.rows < 8:
        return _for_regression(block, context)
    if block.covariance is not None:
        # A long vector affords few anchors, so it is also read as a series.
        forms = QuadraticForms.of(block.covariance, block.design)
        return [(forms, block), *(_for_series(block, context) if block.rows > _LONG_VECTOR else [])]
    plain = block.normal and block.width == 1 and block.design is None and block.precision is None
    regression = _on_first_values(block, context)
    if plain and regression and regression.leaves_only_noise(block.read(context.sample()), block):
        return [(regression, block)]
    fits = block.width <= _FEW_COLUMNS and not block.domain.discrete and block.rows >= _LONG_SERIES
    if not (fits and are_clustered(shocks := innovations(block.read(context.sample()), block))):
        return _for_series(block, context)
    fit = Volatility().fitted(block, context)
    # Where the fit leaves nothing unexplained, further statistics would only carry noise into the estimate,
    # and bias too if the real data have heavier tails than the model, as returns do.
    alone = block.width == 1 and block.design is None and fit.limits is not None and are_white(shocks)
    if alone and not fit.order and block.sites[0] in context.leads:
        return [(fit, block), (VarianceProfile(context.leads[block.sites[0]]), block)]
    return [(fit, block), *([] if alone else _for_series(block, context))]


def _on_first_values(block: Block, context: Context) -> ConditionalLeastSquares | None:
    lead = min(max(context.leads.get(site, 0) for site in block.sites), _MOST_LAGS, block.rows // 4)
    return ConditionalLeastSquares(lead) if lead and block.width <= _FEW_COLUMNS else None


def _for_regression(block: Block, context: Context) -> Choice:
    chosen: Choice = [(LeastSquares(), block)]
    if block.design is None or block.width > _FEW_COLUMNS:
        return chosen
    # More curves than parameters mean a nonlinear model.
    if block.design.shape[1] > max(context.num_targets, block.rows / 2):
        chosen += [(Bands.of_curves(block.design), block)]
    means = context.mean_curves(block) if block.rows >= _LEAST_CURVE else None
    if means is not None and (nearest := NearestCurves.of(means, block)):
        chosen += [(nearest, block)]
    return chosen


def _for_series(block: Block, context: Context) -> Choice:
    table = block.domain.to_real(block.read(context.sample()))
    ar_order, ma_order = memory(table)
    mean, sd, _ = standardise(table)
    chosen: Choice
    if ma_order and ma_order <= 4 and (ar_order is None or ma_order < ar_order):
        # With zero mean, n * mean^2 / variance averages at most the sum of the 2q + 1 autocorrelations.
        centre = np.nanmean(block.rows * (mean / sd) ** 2) > 2 * ma_order + 1
        chosen = [(Autoregressive(ma_order), block), (MovingAverage(ma_order, bool(centre)), block)]
    elif ar_order is not None:
        chosen = [(Autoregressive(ar_order + 2, "burg"), block), (Ends(), block)]
        if np.nanmedian(np.abs(mean) / sd) < 0.5:
            chosen += [(Autoregressive(max(ar_order, 1), "burg", centre=False), block)]
    else:
        chosen = [(Autoregressive(method="burg"), block), (Ends(), block)]
        chosen += [(Spectrum(), block)] if block.width == 1 else []
    if regression := _on_first_values(block, context):
        chosen += [(regression, block)]
    if block.design is not None or block.precision is not None:
        chosen += [(LeastSquares(), block)]
    if block.design is not None and block.rows > 4 * block.design.shape[1] + 16:
        chosen += [(LaggedRegression(), block)]
    if 1 < block.width <= _FEW_COLUMNS:
        chosen += [(CrossLags(), block)]
    if not is_linear_gaussian(block.read(context.sample()), block) and block.width <= _FEW_COLUMNS:
        marginal = block.domain.low.shape[-1:] != (block.rows,) and block.domain.high.shape[-1:] != (
            block.rows,
        )
        chosen += [(Dynamics(), block), *([(Quantiles(13), block)] if marginal else [])]
    return chosen
