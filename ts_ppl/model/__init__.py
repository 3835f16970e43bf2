"""Reads a NumPyro model. This is the only package that uses NumPyro's handlers."""
