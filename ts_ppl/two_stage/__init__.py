"""Two-Stage estimators: a summary, then a regression trained on simulations."""

from ts_ppl.two_stage.estimator import Estimator, load
from ts_ppl.two_stage.training import train

__all__ = ["Estimator", "load", "train"]
