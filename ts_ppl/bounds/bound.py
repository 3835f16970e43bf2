"""``crlb``: the Cramér-Rao lower bound at a point."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl._core.errors import ReliabilityWarning
from ts_ppl._core.labels import entry_names, unflatten
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.bounds.averaging import Average, average, bounded_targets
from ts_ppl.bounds.point import Values, latent_values
from ts_ppl.bounds.regularity import require_regular
from ts_ppl.model.generative import generative
from ts_ppl.model.problem import Problem
from ts_ppl.results.display import Printable, Printout, parameter_table

_HEADING = "Cramér-Rao lower bound, with the Monte Carlo error of the variance."


@dataclass(frozen=True, eq=False, repr=False)
class Bound(Printable):
    """The least variance that an unbiased estimator can have, for a data set of the problem's size.

    Attributes:
        variance: The bound for each target, in the site's own shape.
        mc_error: The Monte Carlo standard error of ``variance``.
        covariance: The bound on the covariance matrix of the targets' entries.
        fisher: The expected Fisher information. Entries that others determine, such as the last of a
            simplex, are left out.
    """

    variance: dict[str, np.ndarray]
    mc_error: dict[str, np.ndarray]
    covariance: pd.DataFrame
    fisher: pd.DataFrame

    @property
    def sd(self) -> dict[str, np.ndarray]:
        """The square root of ``variance``."""
        return {name: np.sqrt(value) for name, value in self.variance.items()}

    def to_pandas(self) -> pd.DataFrame:
        """A row for each entry of a target."""
        return parameter_table({"variance": self.variance, "sd": self.sd, "mc_error": self.mc_error})

    def _printout(self) -> Printout:
        return Printout(_HEADING, self.to_pandas())


def _labelled_fisher(problem: Problem, information: Average, first: list[str]) -> pd.DataFrame:
    """The information about a set of independent entries, taken from the sites in ``first`` if possible."""
    order = [
        n
        for group in (first, problem.sites)
        for n in problem.sites
        if n in group and n in information.jacobian
    ]
    shapes = {name: problem.sites[name].shape for name in order}
    slopes = np.concatenate([information.jacobian[name] for name in shapes])
    rest = slopes.copy()
    chosen: list[int] = []
    for i, slope in enumerate(slopes):  # Gram-Schmidt
        if len(chosen) < len(information.fisher) and (
            length := np.linalg.norm(rest[i])
        ) > 1e-9 * np.linalg.norm(slope):
            chosen.append(i)
            if (overlap := rest[i + 1 :] @ rest[i]).any():
                rest[i + 1 :] -= np.outer(overlap / length**2, rest[i])
    back = np.linalg.inv(slopes[chosen])
    labels = pd.Index(entry_names(shapes), name="parameter")[chosen]
    return pd.DataFrame(back.T @ information.fisher @ back, labels, labels)


def _on_device(problem: Problem) -> Any:
    """The inputs, copied once for all rounds."""
    with jax.enable_x64(True):
        return jax.device_put(problem.inputs)


def crlb(problem: Problem, at: Mapping[str, Any], *, tolerance: float = 0.002, seed: Seed = 0) -> Bound:
    """The Cramér-Rao lower bound at the point ``at``, from the expected Fisher information.

    It depends on the model, the sample size, the covariates, any mask and the first values of a series, but
    not on the observed values or the priors. Raises ``ModelError``, with the reason, where the bound does not
    exist.

    Args:
        problem: The model with its arguments. The data may be absent.
        at: A value for each parameter, by site. Deterministic sites may stand in for the latent sites that
            they determine.
        tolerance: The relative Monte Carlo standard error to reach for each variance.
    """
    require_regular(problem)
    problem = generative(problem)
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance is a relative error between 0 and 1, such as 0.002, not {tolerance!r}.")
    information = average(
        problem, _on_device(problem), latent_values(problem, at), generator(seed), tolerance
    )
    shapes, variance = bounded_targets(problem), np.diagonal(information.covariance).copy()
    worst = np.max(information.error / np.where(variance > 0, variance, 1.0))
    if worst > max(0.01, tolerance):
        warnings.warn(
            f"The bound's Monte Carlo error is still {worst:.1%} at the limit on its work, "
            "as the scores have heavy tails. See .mc_error.",
            ReliabilityWarning,
            stacklevel=2,
        )
    labels = pd.Index(entry_names(shapes), name="parameter")
    return Bound(
        unflatten(variance, shapes),
        unflatten(information.error, shapes),
        pd.DataFrame((information.covariance + information.covariance.T) / 2, labels, labels),
        _labelled_fisher(problem, information, list(at)),
    )


def rough_variances(problem: Problem, points: Values, rng: np.random.Generator) -> Values:
    """The bound at each of many points, stacked along a leading axis, precise enough to be averaged."""
    require_regular(problem)
    problem = generative(problem)
    inputs = _on_device(problem)
    each = [dict(zip(points, values, strict=True)) for values in zip(*points.values(), strict=True)]
    variances = [np.diagonal(average(problem, inputs, point, rng, None).covariance) for point in each]
    return unflatten(np.array(variances), bounded_targets(problem))
