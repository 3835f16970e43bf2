"""Recognises a model and its design in another process, under other releases of Python and JAX.

A digest of the traced program cannot, as its text changes with them. A signature holds each site's family
and the parameters of its law at fixed probe values. Nothing is drawn, so a simulator is never called.

Saved estimators hold signatures, so the probes and the sketch belong to the file format.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import jaxpr_as_fun
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform
from scipy.special import expit

from ts_ppl.model.dependence import Dependence
from ts_ppl.model.execution import unwrap
from ts_ppl.model.problem import Problem

# For each probe: its reach on the real line, and whether it is measured from the prior's place and scale.
_PROBES = ((0.05, False), (0.7, False), (2.0, False), (0.5, True), (1.5, True), (1.5, True), (3.0, True))
_BOOKKEEPING = {"batch_shape", "event_shape", "validate_args", "inv"}
_NUDGE, _HUGE = 1e-13, 1e140
# A black box's constant may equal its number of rows, so it is also digested with the model at this size.
_COMMON_ROWS, _RESIZED = 97, " at common size"


@dataclass(frozen=True, eq=False)
class Signature:
    """By site, then by the path to a part of its law.

    Attributes:
        labels: The shape, the classes and the settings.
        sketches: For each parameter, ``(2, probes, 4)``: a few sums of its entries, and their tolerances.
    """

    labels: dict[str, dict[str, str]]
    sketches: dict[str, dict[str, np.ndarray]]

    @classmethod
    def of(cls, problem: Problem, derived: Sequence[str] = (), rows: Sequence[str] = ()) -> "Signature":
        """Of the joint distribution and the ``derived`` sites. It leaves out the observations and masks.

        The length of the sites in ``rows`` does not count, provided that their rows all have one law.
        """
        names = [*dict.fromkeys([*(name for name, _ in problem.program.law_labels), *derived])]
        laws_at = _evaluator(problem, names)
        plain = laws_at(_values(problem, 0, rows, {}))
        labels: dict[str, dict[str, str]] = {}
        for name in names:
            shape = problem.sites[name].shape
            labels[name] = {"shape": str(shape[1:] if name in rows else shape)}
            labels[name] |= {path: part for path, part in law_parts(plain[name]) if isinstance(part, str)}
        boxes = box_identities(problem.laws)
        # Resizing runs the model again, so the values that its functions read must be as they were.
        if rows and boxes and boxes == box_identities(problem.program.laws(problem.inputs)):
            from ts_ppl.model.resizing import resized_alone  # which needs this module

            for name, own in box_identities((resized_alone(problem, _COMMON_ROWS) or problem).laws).items():
                labels.get(name, {}).update({path + _RESIZED: label for path, label in own.items()})
        found: dict[str, dict[str, list[np.ndarray]]] = {name: {} for name in names}
        for probe, (_, placed) in enumerate(_PROBES):
            values = _values(problem, probe, rows, plain if placed else {})
            nudged = {n: v * (1 + _NUDGE) if v.dtype.kind == "f" else v for n, v in values.items()}
            here, nearby = laws_at(values), laws_at(nudged)
            for name in names:
                for (path, part), (_, other) in zip(
                    law_parts(here[name]), law_parts(nearby[name]), strict=True
                ):
                    if not isinstance(part, str):
                        found[name].setdefault(path, []).append(_sketch(part, other))
        return cls(labels, {n: {p: np.stack(s, 1) for p, s in own.items()} for n, own in found.items()})

    def difference(self, other: "Signature") -> str | None:
        """The first way in which ``other`` differs, as a clause for a message; None if it does not."""
        if odd := self.labels.keys() ^ other.labels.keys():
            return f"site {min(odd)!r} is {'missing' if min(odd) in self.labels else 'new'}"
        # Equal classes have equal parts, unless a release of NumPyro has added or dropped a private one.
        for site, labels in self.labels.items():
            for path, label in labels.items():
                if _identities({path.removesuffix(_RESIZED): label}):
                    continue
                if (found := other.labels[site].get(path, label)) != label:
                    return f"the {path} of site {site!r} is {found}, not {label}"
            for path, (sums, tolerance) in self.sketches[site].items():
                if path in other.sketches[site]:
                    found_sums, found_tolerance = other.sketches[site][path]
                    if (np.abs(found_sums - sums) > np.minimum(tolerance, found_tolerance)).any():
                        return f"the {path} of site {site!r} has other values"
        return box_difference(self.labels, other.labels)


def _identities(labels: Mapping[str, Any]) -> dict[str, str]:
    return {path: label for path, label in labels.items() if path.split(".")[-2:] == ["identity", "kind"]}


def box_identities(laws: Dependence) -> dict[str, dict[str, str]]:
    """By site, then by path, the identity of each ``BlackBox``."""
    trees = cast(dict[tuple[str, str], Any], laws._trees)
    found = {name: _identities(dict(law_parts(law))) for (name, part), law in trees.items() if part == "law"}
    return {name: own for name, own in found.items() if own}


def box_difference(before: Mapping[str, dict[str, str]], after: Mapping[str, dict[str, str]]) -> str | None:
    """A clause that names the first ``BlackBox`` with another identity, and the remedy; None if none has."""
    for site, labels in before.items():
        for path, label in _identities(labels).items():
            paths, other = (path, path + _RESIZED), after.get(site, {})
            if path in other and not {other[p] for p in paths if p in other} & {*map(labels.get, paths)}:
                return (
                    f"the BlackBox function of site {site!r}, or a value that it reads, has changed "
                    f"(if it draws as before, pass identity={label!r} to BlackBox)"
                )
    return None


def _evaluator(problem: Problem, names: Sequence[str]) -> Callable[[dict[str, np.ndarray]], dict[str, Any]]:
    """From the sample sites' values to the named sites' laws.

    It runs the trace that the problem already holds: variables that the model reads may have changed since.
    """
    flow = problem.laws
    trees = {name: jax.tree.structure(flow._trees[name, "law"]) for name in names}

    @jax.jit
    def leaves(values: list[Any]) -> list[list[Any]]:
        found: dict[Any, list[Any]] = {}
        for label, leaf in zip(flow._outputs, jaxpr_as_fun(flow._traced)(*values), strict=True):
            found.setdefault(label, []).append(leaf)
        return [found.get((name, "law"), []) for name in names]

    def laws_at(values: dict[str, np.ndarray]) -> dict[str, Any]:
        with jax.enable_x64(True):
            found = jax.tree.map(np.asarray, leaves([values[name] for name in flow._inputs]))
        return {name: jax.tree.unflatten(trees[name], own) for name, own in zip(names, found, strict=True)}

    return laws_at


def _uniforms(stream: str, count: int) -> np.ndarray:
    """Scattered numbers in (0, 1). NumPy's generators do not promise the same ones in every release."""
    words = np.arange(count, dtype=np.uint64) + np.uint64(zlib.crc32(ascii(stream).encode()) << 32)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words *= np.uint64(factor)
        words ^= words >> np.uint64(31)
    return ((words >> np.uint64(12)) + 0.5) / 2.0**52


def _values(problem: Problem, probe: int, rows: Sequence[str], priors: dict[str, Any]) -> dict[str, Any]:
    """A value inside the support of every sample site."""
    values = {}
    for name, site in problem.sites.items():
        if not site.sampled:
            continue
        shape, domain = site.shape[1:] if name in rows else site.shape, problem.domain(name)
        uniforms = _uniforms(f"{probe} {name}", int(np.prod(shape))).reshape(shape)
        has_low, has_high = np.isfinite(domain.low), np.isfinite(domain.high)
        low, high = np.where(has_low, domain.low, 0.0), np.where(has_high, domain.high, 0.0)
        if site.discrete:
            span = np.where(has_low & has_high, high - low + 1, 8)
            value = np.minimum(low + np.floor(uniforms * span), domain.high).astype(int)
        else:
            real = _PROBES[probe][0] * (2 * uniforms - 1)
            if site.kind == "latent" and not site.parents:
                real = _placed(real, priors.get(name), bool((has_low | has_high).any()))
            gap = np.exp(np.clip(real, -100, 100))
            value = np.select(
                [has_low & has_high, has_low, has_high],
                [low + (high - low) * expit(real), low + gap, high - gap],
                real,
            )
            value = domain.project(value) if domain.joint else value
        values[name] = np.broadcast_to(value, site.shape)
    return values


def _placed(real: np.ndarray, prior: Any, bounded: bool) -> np.ndarray:
    """``real`` moved to where a common prior has its mass. Elsewhere a link may be flat and hide a change."""
    if type(prior) in (dist.Normal, dist.LogNormal, dist.Cauchy, dist.Laplace, dist.StudentT):
        return np.mean(prior.loc) + np.mean(prior.scale) * real
    if bounded and type(prior) in (dist.HalfNormal, dist.HalfCauchy):
        return np.log(np.mean(prior.scale)) + real
    if bounded and type(prior) in (dist.Exponential, dist.Gamma):
        return np.log(np.mean(getattr(prior, "concentration", 1.0) / prior.rate)) + real
    return real


def law_parts(node: Any, path: str = "") -> Iterator[tuple[str, str | np.ndarray]]:
    """By path, the arrays in a law, and a label for everything else."""
    where, prefix = path or "law", f"{path}." if path else ""
    if isinstance(node, np.ndarray | np.generic | int | float):
        yield f"{prefix}kind", "numbers"
        yield where, np.asarray(node, float)
    elif isinstance(node, dist.Distribution | Transform | Constraint):
        node = unwrap(node)[0] if isinstance(node, dist.Distribution) else node
        yield f"{prefix}kind", type(node).__name__.lstrip("_")
        for name, value in sorted(vars(node).items()):
            # A lazy property is None until something happens to read it.
            if name.lstrip("_") not in _BOOKKEEPING and not (value is None and hasattr(type(node), name)):
                yield from law_parts(value, prefix + name.lstrip("_"))
    elif isinstance(node, list | tuple | dict):
        items = node if isinstance(node, dict) else dict(enumerate(node))
        yield f"{prefix}kind", f"items {sorted(map(str, items))}"
        for key, value in items.items():
            yield from law_parts(value, f"{prefix}{key}")
    elif node is None or isinstance(node, str):
        yield f"{prefix}kind", str(node)
    else:
        yield f"{prefix}kind", getattr(node, "__name__", type(node).__name__)
        for i, leaf in enumerate(jax.tree.leaves(node)):
            if leaf is not node:
                yield from law_parts(leaf, f"{prefix}{i}")


def _sketch(values: np.ndarray, nearby: Any) -> np.ndarray:
    """The mean, two scattered sums about it, and one that locates infinities; and how far each may move."""
    while values.ndim and len(values) and np.allclose(values, values[:1], 1e-11, 0, equal_nan=True):
        values, nearby = values[0], nearby[0]  # repeats count once, so that the sample size does not show
    weights = _uniforms(f"weights {values.shape}", 2 * values.size).reshape(2, -1) - 0.5
    usable = np.abs(values) < _HUGE
    others = np.select([usable, values > 0, values < 0], [0.0, 1.0, 2.0], 3.0).ravel()
    finite = np.where(usable, values, 0.0).ravel()
    moved = np.where(usable & (np.abs(nearby) < _HUGE), nearby, 0.0).ravel()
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
