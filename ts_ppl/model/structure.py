"""How the rows of the data differ, read from the parameters of their distributions at prior draws."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl.distributions.inspection import parts_of
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.recording import subject
from ts_ppl.model.rows import rows_of


class Parameter(NamedTuple):
    """One array of a distribution.

    Attributes:
        values: With a leading axis of draws.
        link: ``"log"``, ``"logit"`` or ``"identity"``: what makes it linear in a typical model.
        row_axis: The axis of ``values`` that runs along the site's rows, if any does.
    """

    values: np.ndarray
    link: str
    row_axis: int | None


Parameters = dict[str, Parameter]  # by path


def parameter_arrays(program: Program, names: tuple[str, ...], inputs: Any, values: Any) -> Any:
    """By site and path, the arrays that define each site at one draw of the sample sites."""
    trace = program.trace(inputs, values)
    return {name: parts_of(subject(trace[name])).arrays for name in names}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _parameters(program: Program, names: tuple[str, ...], inputs: Any, values: Any) -> Any:
    return with_exact_callbacks(jax.vmap(functools.partial(parameter_arrays, program, names, inputs)))(values)


def parameters_at(
    problem: Problem, values: Mapping[str, np.ndarray], derived: tuple[str, ...] = ()
) -> dict[str, Parameters]:
    """The parameters of each site, and the ``derived`` sites' values, at draws of the sample sites."""
    program, rows = problem.program, rows_of(problem.program)
    names = (*(site.name for site in program.of_kind("latent", "data")), *derived)
    sampled = {name: values[name] for name, site in problem.sites.items() if site.sampled}
    with jax.enable_x64(True):
        arrays = jax.tree.map(np.asarray, _parameters(program, names, problem.inputs, sampled))

    def described(name: str) -> Parameters:
        links = parts_of(subject(program.recording.abstract[name])).links
        axes = {
            path: rows.parameter_axis(program.sites[name], path, arrays[name][path].shape[1:])
            for path in links
        }
        return {
            path: Parameter(arrays[name][path], links[path], None if axis is None else axis + 1)
            for path, axis in axes.items()
        }

    return {name: described(name) for name in names}


def are_exchangeable(problem: Problem, values: Mapping[str, np.ndarray], sites: Sequence[str]) -> bool:
    """Does shuffling the rows of ``sites`` merely shuffle their distributions, and leave the others alone?"""
    if any(
        site.scanned or len(site.shape) == site.event_dim for site in map(problem.sites.__getitem__, sites)
    ):
        return False
    rows = problem.sites[sites[0]].shape[0]
    order = np.roll(np.arange(rows), 1)
    order = order[np.random.default_rng(0).permutation(rows)] if rows > 3 else order
    before = parameters_at(problem, values)
    after = parameters_at(problem, {**values, **{name: values[name][:, order] for name in sites}})

    def follows(site: str, old: Parameter, new: Parameter) -> bool:
        moves = site in sites and old.row_axis is not None and old.values.shape[old.row_axis] == rows
        expected = old.values.take(order, old.row_axis) if moves else old.values
        return np.allclose(expected, new.values, rtol=1e-9, atol=0, equal_nan=True)

    return all(follows(site, old, after[site][path]) for site in before for path, old in before[site].items())


def curves(parameters: Parameters, rows: int) -> dict[str, np.ndarray]:
    """Each parameter that varies over the rows, on its link scale, as a matrix ``(rows, curves)``."""
    matrices = {}
    for path, (values, link, axis) in parameters.items():
        if axis is not None and values.shape[axis] == rows:
            matrix = np.moveaxis(values, axis, 0).reshape(rows, -1).astype(float)
            with np.errstate(all="ignore"):
                if link == "log":
                    matrix = np.log(matrix)
                elif link == "logit":
                    matrix = np.log(matrix) - np.log1p(-matrix)
                    matrix[matrix > 15] = np.nan  # near 1 a probability has lost its digits
                usable = np.isfinite(matrix).all(0) & (np.ptp(matrix, axis=0) > 1e-12 * np.abs(matrix).max(0))
            if usable.any():
                matrices[path] = matrix[:, usable]
    return matrices


def covariances(parameters: Parameters, rows: int) -> np.ndarray | None:
    """Some draws of a covariance that differ by more than a factor; None if it has no such matrix."""
    roots = parameters["scale_tril"].values if "scale_tril" in parameters else None
    if roots is None or roots.shape[1:] != (rows, rows):
        return None
    roots = roots[np.isfinite(roots).all((1, 2))]
    roots = roots / np.linalg.norm(roots, axis=(1, 2), keepdims=True)
    # Far from those already taken, by chance: under a vague prior most draws are one of a few extremes.
    kept: list[np.ndarray] = []
    gaps, rng = np.ones(len(roots)), np.random.default_rng(0)
    most = max(np.clip(2**21 // rows**2, 4, 20), min(2**17 // rows**2, 64))  # short vectors afford more
    while gaps.any() and len(kept) < most:
        root = roots[rng.choice(len(roots), p=gaps / gaps.sum())]
        kept.append(root @ root.T)
        distances = np.linalg.norm(roots - root, axis=(1, 2))
        gaps = np.minimum(gaps, np.where(distances > 1e-8, distances, 0.0))
    return np.array(kept) if kept else None
