"""First stages: a data set in, a few numbers out. Join several with ``+`` or a list."""

from ts_ppl.summaries.autoregressive import Autoregressive
from ts_ppl.summaries.base import Summary, TableSummary
from ts_ppl.summaries.frequencies import Frequencies
from ts_ppl.summaries.identity import Identity
from ts_ppl.summaries.learned import Learned
from ts_ppl.summaries.least_squares import LeastSquares
from ts_ppl.summaries.moments import Moments
from ts_ppl.summaries.moving_average import MovingAverage
from ts_ppl.summaries.quantiles import Quantiles
from ts_ppl.summaries.score import Score
from ts_ppl.summaries.spectrum import Spectrum
from ts_ppl.summaries.volatility import Volatility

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
