"""Second stages: summaries in, parameters out. Any scikit-learn regressor serves as well."""

from ts_ppl.regressors.base import Regressor, Step
from ts_ppl.regressors.linear.regressor import Linear
from ts_ppl.regressors.network.regressor import Network

__all__ = ["Linear", "Network", "Regressor", "Step"]
