"""The classes that a file may hold, and how older files are brought up to date.

A tag never changes, whatever becomes of its class's name or module. A class's fields are stored by name, so
a change to them, or to what they mean, needs a new format: append a migration.
"""

from typing import Any

from ts_ppl import losses, summaries
from ts_ppl._core.domain import Domain
from ts_ppl._jax.formula import Formula, Operation
from ts_ppl.regressors import base, columns, coordinates, feature_maps, links, pilot
from ts_ppl.regressors.density import conditional
from ts_ppl.regressors.density.chart import SiteChart
from ts_ppl.regressors.density.coverage import Coverage
from ts_ppl.regressors.error_scale import ErrorScale
from ts_ppl.regressors.linear.correction import Correction
from ts_ppl.regressors.minimax.steps import Refit, Shift
from ts_ppl.regressors.network.quantiles import QuantileNetwork
from ts_ppl.regressors.network.steps import Encoder, NetworkStep
from ts_ppl.simulation.boxes import BoxRecord
from ts_ppl.simulation.probe_signature import ProbeSignature
from ts_ppl.simulation.signature import Signature
from ts_ppl.storage.container import FileFormat, Migration
from ts_ppl.storage.tree import Registry
from ts_ppl.summaries.base import Applied
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.iid import censored, harmonics, mixture
from ts_ppl.summaries.regression import bands, excess_zeros, nearest_curves, quadratic_forms
from ts_ppl.summaries.series import dynamics, given_start, variance_profile
from ts_ppl.two_stage.calibration import Calibration
from ts_ppl.two_stage.design import Design
from ts_ppl.two_stage.directions import Directions
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.joint_fit import JointFit
from ts_ppl.two_stage.local_fit import LocalFit, Tally
from ts_ppl.two_stage.parameters import Parameters
from ts_ppl.two_stage.reader import Reader
from ts_ppl.two_stage.saving.records import FeatureRecord, LossRecord, ScoreRecord, SummaryRecord
from ts_ppl.two_stage.stages import Probes, TrainedStages
from ts_ppl.two_stage.support import Support
from ts_ppl.two_stage.typicality import Typicality


def _from_format_1(tree: dict[str, Any], tensors: Any) -> None:
    """Format 1 holds no calls of a black box, constant summaries or local fits. Its signature stays."""
    if design := tree["fields"]["reader"]["fields"]["design"]:
        design["fields"]["boxes"] = {"dict": []}
    tree["fields"]["first_stage"]["fields"]["constants"] = {"dict": []}
    tree["fields"]["first_stage"]["fields"]["directions"] = None
    tree["fields"]["calibration"]["fields"]["log_spread"] = None
    tree["fields"]["typicality"]["fields"]["poor_bands"] = None
    tree["fields"]["local_fits"] = tree["fields"]["tallies"] = {"tuple": []}


def _from_format_2(tree: dict[str, Any], tensors: Any) -> None:
    """Format 2 holds no joint posterior. The fields that format 3 adds have defaults that do as it did."""
    tree["fields"]["joint"] = None


# Entry i turns the tree and the tensors of format i + 1 into those of format i + 2, in place.
MIGRATIONS: list[Migration] = [_from_format_1, _from_format_2]

CLASSES: dict[str, type] = {
    "estimator": TrainedStages,
    "reader": Reader,
    "design": Design,
    "signature": ProbeSignature,
    "signature.draws": Signature,
    "box": BoxRecord,
    "domain": Domain,
    "support": Support,
    "calibration": Calibration,
    "quantile_network": QuantileNetwork,
    "typicality": Typicality,
    "local_fit": LocalFit,
    "tally": Tally,
    "joint": JointFit,
    "joint.parameters": Parameters,
    "joint.site": SiteChart,
    "joint.region": conditional.Region,
    "joint.standardiser": conditional.Standardiser,
    "joint.density": conditional.ConditionalDensity,
    "joint.coverage": Coverage,
    "formula": Formula,
    "formula.operation": Operation,
    "probes": Probes,
    "inputs": base.Inputs,
    "first_stage": FirstStage,
    "directions": Directions,
    "applied": Applied,
    "block": Block,
    "summary.autoregressive": summaries.Autoregressive,
    "summary.bands": bands.Bands,
    "summary.censored_quantiles": censored.CensoredQuantiles,
    "summary.conditional_least_squares": given_start.ConditionalLeastSquares,
    "summary.cross_lags": dynamics.CrossLags,
    "summary.dynamics": dynamics.Dynamics,
    "summary.ends": dynamics.Ends,
    "summary.excess_zeros": excess_zeros.ExcessZeros,
    "summary.frequencies": summaries.Frequencies,
    "summary.harmonics": harmonics.Harmonics,
    "summary.identity": summaries.Identity,
    "summary.lagged_regression": dynamics.LaggedRegression,
    "summary.learned": summaries.Learned,
    "summary.least_squares": summaries.LeastSquares,
    "summary.mixture_quantiles": mixture.MixtureQuantiles,
    "summary.moments": summaries.Moments,
    "summary.moving_average": summaries.MovingAverage,
    "summary.nearest_curves": nearest_curves.NearestCurves,
    "summary.pooled_lags": dynamics.PooledLags,
    "summary.quadratic_forms": quadratic_forms.QuadraticForms,
    "summary.quantiles": summaries.Quantiles,
    "summary.spectrum": summaries.Spectrum,
    "summary.variance_profile": variance_profile.VarianceProfile,
    "summary.volatility": summaries.Volatility,
    "rule": base.Rule,
    "step.pilot": pilot.Pilot,
    "step.correction": Correction,
    "step.network": NetworkStep,
    "step.minimax_refit": Refit,
    "step.minimax_shift": Shift,
    "chart": coordinates.PositionBasis,
    "components": feature_maps.Components,
    "encoder": Encoder,
    "error_scale": ErrorScale,
    "frame": coordinates.Detrender,
    "link": links.Link,
    "scaler": columns.Scaler,
    "features.encoded": feature_maps.Encoded,
    "features.polynomial": feature_maps.Polynomial,
    "features.quantile_monomials": feature_maps.QuantileMonomials,
    "features.quantile_ratios": feature_maps.QuantileRatios,
    "features.radial": feature_maps.Radial,
    "features.squashed": feature_maps.Squashed,
    "loss.absolute": losses.Absolute,
    "loss.huber": losses.Huber,
    "loss.quantile": losses.Quantile,
    "loss.squared": losses.Squared,
    "user.features": FeatureRecord,
    "user.loss": LossRecord,
    "user.score": ScoreRecord,
    "user.summary": SummaryRecord,
}
# Fields that files hold under another name.
_STORED_NAMES: dict[type, dict[str, str]] = {
    Calibration: {"positions": "chart"},
    Correction: {"detrender": "frame"},
    coordinates.Detrender: {"positions": "chart"},
    Encoder: {"positions": "chart"},
    Typicality: {"detrender": "frame"},
}

REGISTRY = Registry(CLASSES, _STORED_NAMES)
FORMAT = FileFormat("estimator", REGISTRY, MIGRATIONS)
