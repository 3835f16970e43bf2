"""Estimators side by side: on simulations with ``assess``, and on one data set with ``compare``."""
