"""The same model on another number of i.i.d. rows."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.model.data_arguments import design_arguments
from ts_ppl.model.problem import Problem
from ts_ppl.model.roles import local_sites
from ts_ppl.model.structure import parameters_at


def sample_size(problem: Problem) -> int:
    return problem.sites[problem.data_sites[0]].shape[0]


def row_sites(problem: Problem) -> list[str]:
    """The latent and derived sites with one entry per row.

    Beside rows that share one law there is none: a site of their length has it by chance.
    """
    shared = all(problem.sites[name].shared for name in problem.data_sites)
    return [] if shared else [site.name for site in local_sites(problem.program)]


def resized(problem: Problem, size: int, *, counts: bool = True) -> Problem | None:
    """``problem`` with its data cut or repeated to ``size`` rows; None if no argument sets their number."""
    rows = sample_size(problem)
    if size == rows:
        return problem
    design, order = design_arguments(problem), np.arange(size) % rows

    def visit(path: str, value: Any) -> Any:
        if counts and isinstance(value, int | np.integer) and value == rows:
            return size
        if isinstance(value, np.ndarray | pd.Series | pd.DataFrame) and value.shape[:1] == (rows,):
            return value if path in design else value.take(order, axis=0)
        return value

    try:
        with warnings.catch_warnings(action="ignore"):
            other = Problem.read(problem.simulator, problem.program.arguments.map(visit), check=False)
    except (DataError, ModelError):
        return None
    return other if all(other.sites[n].shape[:1] == (size,) for n in other.data_sites) else None


def resized_alone(problem: Problem, size: int) -> Problem | None:
    """As ``resized``, but a whole number that equals the sample size stays, unless the shapes need it."""
    with contextlib.suppress(TypeError, ValueError):
        if other := resized(problem, size, counts=False):
            return other
    return resized(problem, size)


def site_that_reads_size(
    problem: Problem,
    sizes: Collection[int],
    draw: Callable[[], Mapping[str, np.ndarray]],
    by_row: Collection[str],
    targets: Collection[str],
) -> str | None:
    """A site whose law, or a derived target whose value, is another at one of ``sizes`` rows.

    ``draw`` gives a few prior draws of every site, and ``by_row`` names those with one entry per row.
    """
    rows, derived = sample_size(problem), tuple(name for name in targets if not problem.sites[name].sampled)
    labels = [*problem.program.law_labels, *((name, "law") for name in derived)]
    for size in sizes:
        other = resized(problem, size)
        if other is None or other.laws.digest(*labels) == problem.laws.digest(*labels):
            continue
        draws = draw()
        own = {name: v[:, np.arange(size) % rows] if name in by_row else v for name, v in draws.items()}
        for site in other.sites.values():
            if site.sampled and (site.name not in own or own[site.name].shape[1:] != site.shape):
                return site.name
        before, after = parameters_at(problem, draws, derived), parameters_at(other, own, derived)
        for name, law in before.items():
            if law.keys() != after[name].keys() or other.sites[name].family is not problem.sites[name].family:
                return name
            for leaf, moved in ((law[key], after[name][key]) for key in law):
                common = tuple(map(slice, np.minimum(leaf.shape, moved.shape)))
                if not np.allclose(moved[common], leaf[common], rtol=1e-9, atol=0, equal_nan=True):
                    return name
    return None
