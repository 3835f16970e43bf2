"""The neural second stage, and the shift from a posterior mean to the minimiser of a loss."""
