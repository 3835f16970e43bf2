"""From tables to batches of data sets, and from those to a few padded programs."""
