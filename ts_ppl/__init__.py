"""Amortised estimators for NumPyro models."""
