"""The density of the parameters given the summaries."""
