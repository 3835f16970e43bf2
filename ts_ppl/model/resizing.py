"""The same model on another number of i.i.d. rows."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl.errors import DataError, ModelError
from ts_ppl.model.data_arguments import design_arguments
from ts_ppl.model.problem import Problem
from ts_ppl.model.structure import parameters_at


def sample_size(problem: Problem) -> int:
    return problem.sites[problem.data_sites[0]].shape[0]


def resized(problem: Problem, size: int) -> Problem | None:
    """``problem`` with its data cut or repeated to ``size`` rows; None if no argument sets their number."""
    rows = sample_size(problem)
    if size == rows:
        return problem
    design, order = design_arguments(problem), np.arange(size) % rows

    def visit(path: str, value: Any) -> Any:
        if isinstance(value, int | np.integer) and value == rows:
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


def site_that_reads_size(
    problem: Problem, draw: Callable[[], Mapping[str, np.ndarray]], by_row: Collection[str]
) -> str | None:
    """A site whose law changes with the number of rows, as by ``sigma / len(y)``.

    ``draw`` gives a few prior draws of every site, and ``by_row`` names those with one entry per row.
    """
    rows = sample_size(problem)
    other = resized(problem, 2 * rows)
    if other is None or other.fingerprint == problem.fingerprint:
        return None
    draws = draw()
    doubled = {name: np.concatenate([v, v], axis=1) if name in by_row else v for name, v in draws.items()}
    if any(doubled[site.name].shape[1:] != site.shape for site in other.sites.values() if site.sampled):
        return next(name for name, site in other.sites.items() if site.shape != problem.sites[name].shape)
    before, after = parameters_at(problem, draws), parameters_at(other, doubled)
    for site, law in before.items():
        for name, leaf in law.items():
            if not np.allclose(
                after[site][name][*map(slice, leaf.shape)], leaf, rtol=1e-9, atol=0, equal_nan=True
            ):
                return site
    return None
