"""Expected Fisher information and the Cramér-Rao lower bound."""

from ts_ppl.bounds.bound import Bound, crlb

__all__ = ["Bound", "crlb"]
