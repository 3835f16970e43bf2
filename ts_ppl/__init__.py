"""Amortised Two-Stage estimators, weighted-sample posteriors and Cramér-Rao bounds for NumPyro models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ts_ppl import distributions, features, losses, matching, regressors, summaries
    from ts_ppl._core.errors import DataError, FitError, ModelError, ReliabilityWarning
    from ts_ppl.batching.batch import Batch
    from ts_ppl.batching.simulator import simulator
    from ts_ppl.bounds import Bound, crlb
    from ts_ppl.inference.automatic import posterior
    from ts_ppl.inference.importance import weighted
    from ts_ppl.inference.mle import mle
    from ts_ppl.inference.nuts import nuts
    from ts_ppl.matching import Match, match
    from ts_ppl.model.problem import Problem
    from ts_ppl.report.assessment import Assessment, assess
    from ts_ppl.report.comparison import Comparison, compare
    from ts_ppl.results.estimate import Estimate
    from ts_ppl.results.posterior import Posterior
    from ts_ppl.simulation import Simulations, simulate
    from ts_ppl.two_stage import Estimator, load, train

# Each name loads its module on first use, so that a program pays only for the libraries that it needs.
_HOMES = {
    "bounds": ("Bound", "crlb"),
    "_core.errors": ("DataError", "FitError", "ModelError", "ReliabilityWarning"),
    "results.estimate": ("Estimate",),
    "results.posterior": ("Posterior",),
    "inference.automatic": ("posterior",),
    "inference.importance": ("weighted",),
    "inference.mle": ("mle",),
    "inference.nuts": ("nuts",),
    "matching": ("Match", "match"),
    "batching.batch": ("Batch",),
    "batching.simulator": ("simulator",),
    "model.problem": ("Problem",),
    "report.assessment": ("Assessment", "assess"),
    "report.comparison": ("Comparison", "compare"),
    "simulation": ("Simulations", "simulate"),
    "two_stage": ("Estimator", "load", "train"),
}

__all__ = [
    "Assessment", "Batch", "Bound", "Comparison", "DataError", "Estimate", "Estimator", "FitError", "Match",
    "ModelError", "Posterior", "Problem", "ReliabilityWarning", "Simulations", "assess", "compare", "crlb",
    "distributions", "features", "load", "losses", "match", "matching", "mle", "nuts", "posterior",
    "regressors", "simulate", "simulator", "summaries", "train", "weighted",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ts_ppl' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), None)
    value = getattr(import_module(f"ts_ppl.{home}"), name) if home else import_module(f"ts_ppl.{name}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
