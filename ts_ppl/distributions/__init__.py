"""Distributions that simulators need and NumPyro lacks. They work in any NumPyro model."""

from ts_ppl.distributions.black_box import BlackBox
from ts_ppl.distributions.censored import Censored
from ts_ppl.distributions.g_and_k import GAndK
from ts_ppl.distributions.gev import GEV
from ts_ppl.distributions.rounded import Rounded

__all__ = ["GEV", "BlackBox", "Censored", "GAndK", "Rounded"]
