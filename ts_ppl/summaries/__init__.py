"""First stages: a data set in, a few numbers out. Join several with ``+`` or a list."""

from ts_ppl.summaries.base import Summary, TableSummary
from ts_ppl.summaries.identity import Identity
from ts_ppl.summaries.iid.frequencies import Frequencies
from ts_ppl.summaries.iid.moments import Moments
from ts_ppl.summaries.iid.quantiles import Quantiles
from ts_ppl.summaries.learned import Learned
from ts_ppl.summaries.regression.least_squares import LeastSquares
from ts_ppl.summaries.score import Score
from ts_ppl.summaries.series.autoregressive import Autoregressive
from ts_ppl.summaries.series.moving_average import MovingAverage
from ts_ppl.summaries.series.spectrum import Spectrum
from ts_ppl.summaries.series.volatility import Volatility

__all__ = [
    "Autoregressive",
    "Frequencies",
    "Identity",
    "Learned",
    "LeastSquares",
    "Moments",
    "MovingAverage",
    "Quantiles",
    "Score",
    "Spectrum",
    "Summary",
    "TableSummary",
    "Volatility",
]
