"""Estimators side by side: on simulations with ``assess``, and on one data set with ``compare``."""

from ts_ppl.report.assessment import Assessment, assess
from ts_ppl.report.comparison import Comparison, compare

__all__ = ["Assessment", "Comparison", "assess", "compare"]
