"""How the rows of the data differ, read from the parameters of their distributions at prior draws."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl.distributions import Censored, Rounded
from ts_ppl.model.execution import unwrap
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program

# By site, then by the name of a parameter of its distribution: arrays with a leading axis of draws.
Parameters = dict[str, dict[str, np.ndarray]]


def _named_leaves(fn: Any, prefix: str = "") -> dict[str, Any]:
    """A distribution's arrays, named after their fields, and marked with the link that makes them linear."""
    if not isinstance(fn, dist.Distribution):
        return {f"{prefix}{i}": leaf for i, leaf in enumerate(jax.tree.leaves(fn))}
    leaves: dict[str, Any] = {}
    for field, value in zip(fn.gather_pytree_data_fields(), fn.tree_flatten()[0], strict=True):
        constraint = fn.arg_constraints.get(field)
        link = "logit" if constraint is constraints.unit_interval else "identity"
        link = (
            "log"
            if isinstance(constraint, constraints.greater_than) or constraint is constraints.simplex
            else link
        )
        leaves |= _named_leaves(value, f"{prefix}{field}:{link}:")
    return leaves


@functools.partial(jax.jit, static_argnums=(0, 1))
def _parameters(program: Program, derived: tuple[str, ...], inputs: Any, values: Any) -> Any:
    def one(values: dict[str, Any]) -> dict[str, Any]:
        trace = program.trace(inputs, values)
        return {
            s.name: _named_leaves(unwrap(trace[s.name]["fn"])[0] if s.sampled else trace[s.name]["value"])
            for s in (*program.of_kind("latent", "data"), *(program.sites[name] for name in derived))
        }

    return with_exact_callbacks(jax.vmap(one))(values)


def parameters_at(
    problem: Problem, values: Mapping[str, np.ndarray], derived: tuple[str, ...] = ()
) -> Parameters:
    """The parameters of each site's law, and the ``derived`` sites' values, at draws of the sample sites."""
    sampled = {name: values[name] for name, site in problem.sites.items() if site.sampled}
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, _parameters(problem.program, derived, problem.inputs, sampled))


def _row_axes(leaf: np.ndarray, rows: int) -> list[int]:
    return [axis for axis in range(1, leaf.ndim) if leaf.shape[axis] == rows]


def are_exchangeable(problem: Problem, values: Mapping[str, np.ndarray], sites: Sequence[str]) -> bool:
    """Does shuffling the rows of ``sites`` merely shuffle their laws, and leave the other sites' alone?"""
    found = [problem.sites[name] for name in sites]
    if any(site.scanned or len(site.shape) == site.event_dim for site in found):
        return False
    rows = found[0].shape[0]
    order = (
        np.roll(np.arange(rows), 1)[np.random.default_rng(0).permutation(rows)]
        if rows > 3
        else np.roll(range(rows), 1)
    )
    before = parameters_at(problem, values)
    after = parameters_at(problem, {**values, **{name: values[name][:, order] for name in sites}})

    def follows(site: str, old: np.ndarray, new: np.ndarray) -> bool:
        axes = _row_axes(old, rows) if site in sites else []
        return any(
            np.allclose(option, new, rtol=1e-9, atol=0, equal_nan=True)
            for option in ([old.take(order, axis) for axis in axes[:1]] or [old])
        )

    return all(
        follows(site, leaf, after[site][name]) for site in before for name, leaf in before[site].items()
    )


def curves(parameters: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """Each parameter that varies over the rows, on its link scale, as a matrix ``(rows, curves)``."""
    found = {}
    for name, leaf in parameters.items():
        if axes := _row_axes(leaf, rows):
            matrix = np.moveaxis(leaf, axes[0], 0).reshape(rows, -1).astype(float)
            with np.errstate(all="ignore"):
                if ":log:" in name:
                    matrix = np.log(matrix)
                elif ":logit:" in name:
                    matrix = np.log(matrix) - np.log1p(-matrix)
                    matrix[matrix > 15] = np.nan  # near 1 a probability has lost its digits
                usable = np.isfinite(matrix).all(0) & (np.ptp(matrix, axis=0) > 1e-12 * np.abs(matrix).max(0))
            if usable.any():
                found[name] = matrix[:, usable]
    return found


def covariances(parameters: Mapping[str, np.ndarray], rows: int) -> np.ndarray | None:
    """Some draws of a law's covariance that differ by more than a factor; None if it has no such matrix."""
    roots = next((leaf for name, leaf in parameters.items() if name.startswith("scale_tril:")), None)
    if roots is None or roots.shape[1:] != (rows, rows):
        return None
    roots = roots[np.isfinite(roots).all((1, 2))]
    roots = roots / np.linalg.norm(roots, axis=(1, 2), keepdims=True)
    # Far from those already taken, by chance: under a vague prior most draws are one of a few extremes.
    kept: list[np.ndarray] = []
    gaps, rng = np.ones(len(roots)), np.random.default_rng(0)
    while gaps.any() and len(kept) < np.clip(2**21 // rows**2, 4, 20):
        root = roots[rng.choice(len(roots), p=gaps / gaps.sum())]
        kept.append(root @ root.T)
        distances = np.linalg.norm(roots - root, axis=(1, 2))
        gaps = np.minimum(gaps, np.where(distances > 1e-8, distances, 0.0))
    return np.array(kept) if kept else None


class LawFacts(NamedTuple):
    clusters: int  # mixture components
    has_atoms: bool
    censored: tuple[bool, bool]  # below, above
    positive: bool  # before any censoring


def law_facts(problem: Problem, name: str) -> LawFacts:
    """What a data site's distribution tells about the shape of its draws."""
    site, found = problem.sites[name], []
    if site.sampled:
        with jax.enable_x64(True):
            jax.make_jaxpr(
                lambda: found.append(unwrap(problem.program.trace(problem.inputs, {})[name]["fn"])[0])
            )()
    law = found[0] if found else None
    labels = [problem.domain(p) for p in site.parents if problem.sites[p].discrete and problem.sites[p].shape]
    counts = [int(np.max(d.high - d.low)) + 1 for d in labels if np.isfinite(d.high - d.low).all()]
    censored = (law.low is not None, law.high is not None) if isinstance(law, Censored) else (False, False)
    positive = isinstance(law, Censored) and law.base_dist.support is constraints.positive
    return LawFacts(
        max([getattr(law, "mixture_size", 1 + isinstance(law, dist.discrete.ZeroInflatedProbs)), *counts]),
        site.discrete or isinstance(law, Censored | Rounded),
        censored,
        positive,
    )
