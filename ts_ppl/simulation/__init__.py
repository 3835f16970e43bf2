"""Prior-predictive draws, in chunks of bounded memory."""

from ts_ppl.simulation.draws import chunks, simulate
from ts_ppl.simulation.simulations import Simulations

__all__ = ["Simulations", "chunks", "simulate"]
