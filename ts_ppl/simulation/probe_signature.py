"""The signature in format-1 estimators and caches: each distribution's parameters at seven fixed probes.

Those files do not hold the probes, so everything here has to go on computing the same.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.special import expit

from ts_ppl.model.problem import Problem
from ts_ppl.model.structure import parameter_arrays
from ts_ppl.simulation.boxes import changed_box
from ts_ppl.simulation.signature import (
    HUGE,
    NUDGE,
    Labels,
    is_box_identity,
    label_difference,
    labels_of,
    scattered_uniforms,
    signed_sites,
)

# For each probe: its reach on the real line, and whether it is measured from the prior's place and scale.
_PROBES = ((0.05, False), (0.7, False), (2.0, False), (0.5, True), (1.5, True), (1.5, True), (3.0, True))
_Arrays = dict[str, dict[str, np.ndarray]]  # by site and path


@dataclass(frozen=True, eq=False)
class ProbeSignature:
    """By site, then by the path to a part of its distribution.

    Attributes:
        labels: The shape, the classes and the settings.
        sketches: For each parameter, ``(2, probes, 4)``: a few sums of its entries, and their tolerances.
    """

    labels: Labels
    sketches: _Arrays

    def difference(self, problem: Problem, targets: Sequence[str], rows: Sequence[str] = ()) -> str | None:
        """As ``Signature.difference``. The length of the sites in ``rows`` does not count."""
        names = signed_sites(problem, targets)
        labels = labels_of(problem, names)
        for name in labels.keys() & set(rows):
            labels[name]["shape"] = str(problem.sites[name].shape[1:])
        if clause := label_difference(self.labels, labels):
            return clause
        priors = _parameters(problem, names, _values(problem, 0, rows, {}))
        for probe, (_, placed) in enumerate(_PROBES):
            values = _values(problem, probe, rows, priors if placed else {})
            nudged = {n: v * (1 + NUDGE) if v.dtype.kind == "f" else v for n, v in values.items()}
            here, nearby = _parameters(problem, names, values), _parameters(problem, names, nudged)
            for site, sketches in self.sketches.items():
                for path in (path for path in sketches if path in here[site]):
                    stored, given = sketches[path][:, probe], _sketch(here[site][path], nearby[site][path])
                    if (np.abs(given[0] - stored[0]) > np.minimum(given[1], stored[1])).any():
                        return f"the {path} of site {site!r} has other values"
        return self._box_difference(labels)

    def _box_difference(self, labels: Labels) -> str | None:
        """A box was known by the user's identity, or by a digest of its code, which can no longer be made."""
        for site, stored in self.labels.items():
            for path in filter(is_box_identity, stored):
                given = labels[site].get(path, stored[path])
                is_digest = given == "None" and re.fullmatch("[0-9a-f]{16}", stored[path])
                if not is_digest and given not in (stored[path], stored.get(f"{path} at common size")):
                    return changed_box(site, stored[path])
        return None


_compiled_parameters = jax.jit(parameter_arrays, static_argnums=(0, 1))


def _parameters(problem: Problem, names: tuple[str, ...], values: dict[str, np.ndarray]) -> _Arrays:
    with jax.enable_x64(True):
        arrays = _compiled_parameters(problem.program, names, problem.inputs, values)
    return jax.tree.map(lambda array: np.asarray(array, float), arrays)


def _values(problem: Problem, probe: int, rows: Sequence[str], priors: _Arrays) -> dict[str, Any]:
    """A value inside the support of every sample site."""
    values = {}
    for name, site in problem.sites.items():
        if not site.sampled:
            continue
        shape, domain = site.shape[1:] if name in rows else site.shape, problem.domain(name)
        uniforms = scattered_uniforms(f"{probe} {name}", int(np.prod(shape))).reshape(shape)
        has_low, has_high = np.isfinite(domain.low), np.isfinite(domain.high)
        low, high = np.where(has_low, domain.low, 0.0), np.where(has_high, domain.high, 0.0)
        if site.discrete:
            span = np.where(has_low & has_high, high - low + 1, 8)
            value = np.minimum(low + np.floor(uniforms * span), domain.high).astype(int)
        else:
            real = _PROBES[probe][0] * (2 * uniforms - 1)
            if site.kind == "latent" and not site.parents and name in priors:
                real = _placed(real, site.family, priors[name], bool((has_low | has_high).any()))
            gap = np.exp(np.clip(real, -100, 100))
            value = np.select(
                [has_low & has_high, has_low, has_high],
                [low + (high - low) * expit(real), low + gap, high - gap],
                real,
            )
            value = domain.project(value) if domain.joint else value
        values[name] = np.broadcast_to(value, site.shape)
    return values


def _placed(real: np.ndarray, family: Any, prior: dict[str, np.ndarray], bounded: bool) -> np.ndarray:
    """``real`` moved to where a common prior has its mass. Elsewhere a link may be flat and hide a change."""
    if family in (dist.Normal, dist.LogNormal, dist.Cauchy, dist.Laplace, dist.StudentT):
        return np.mean(prior["loc"]) + np.mean(prior["scale"]) * real
    if bounded and family in (dist.HalfNormal, dist.HalfCauchy):
        return np.log(np.mean(prior["scale"])) + real
    if bounded and family in (dist.Exponential, dist.Gamma):
        return np.log(np.mean(prior.get("concentration", 1.0) / prior["rate"])) + real
    return real


def _sketch(values: np.ndarray, nearby: Any) -> np.ndarray:
    """The mean, two scattered sums about it, and one that locates infinities; and how far each may move."""
    while values.ndim and len(values) and np.allclose(values, values[:1], 1e-11, 0, equal_nan=True):
        values, nearby = values[0], nearby[0]  # repeats count once, so that the sample size does not show
    weights = scattered_uniforms(f"weights {values.shape}", 2 * values.size).reshape(2, -1) - 0.5
    usable = np.abs(values) < HUGE
    others = np.select([usable, values > 0, values < 0], [0.0, 1.0, 2.0], 3.0).ravel()
    finite = np.where(usable, values, 0.0).ravel()
    moved = np.where(usable & (np.abs(nearby) < HUGE), nearby, 0.0).ravel()
    count = max(len(finite), 1)
    mean = finite.sum() / count
    # Covariates may have been computed in single precision. A chaotic recursion or a nearly singular matrix
    # magnifies rounding errors, and shows by how much in its response to a nudge.
    size, spread, response = (np.linalg.norm(a) for a in (finite, finite - mean, finite - moved))
    tolerance = 1e-9 * size + 1e-6 * spread + 10 * response + 1e-290
    return np.array(
        [
            [mean, *weights @ (finite - mean), (weights[0] + 1) @ others / count],
            [tolerance / count**0.5, tolerance, tolerance, 1e-9],
        ]
    )
