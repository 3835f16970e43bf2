"""Feature maps for ``ts.regressors.Linear``. A function of the summary matrix works too."""

from ts_ppl.regressors.feature_maps import FeatureMap, Polynomial, QuantileMonomials, QuantileRatios, Radial

__all__ = ["FeatureMap", "Polynomial", "QuantileMonomials", "QuantileRatios", "Radial"]
