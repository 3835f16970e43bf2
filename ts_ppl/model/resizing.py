"""The same model on another number of i.i.d. rows."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl._core.enclosed import replace_enclosed
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.problem import Declaration, Problem
from ts_ppl.model.structure import parameters_at


def sample_size(problem: Problem) -> int:
    return problem.sites[problem.data_sites[0]].shape[0]


def _attempts(problem: Problem, size: int) -> Iterator[tuple[Declaration, Arguments]]:
    """The model and its arguments with ever more of them resized.

    The trace shows which arguments are observed. Others may set the shapes without a mark in it.
    """
    rows, program, arguments = sample_size(problem), problem.program, problem.arguments
    design = {id(problem.inputs[path]) for path in program.design_inputs}

    def cut(value: Any) -> Any:
        if isinstance(value, np.ndarray | jax.Array | pd.Series | pd.DataFrame) and value.shape[:1] == (
            rows,
        ):
            return value if id(value) in design else value.take(np.arange(size) % rows, axis=0)
        return value

    def count(value: Any) -> Any:
        return size if isinstance(value, int | np.integer) and value == rows else value

    observed = program.inputs_read(problem.data_sites, "supplied") & problem.traced
    if observed:
        yield problem.simulator, arguments.map(lambda path, value: cut(value) if path in observed else value)
    arguments = arguments.map(lambda _, value: cut(value))
    yield problem.simulator, arguments
    counts = [path for path, value in arguments.find(int, np.integer).items() if value == rows]
    for chosen in [*([path] for path in counts), counts] if len(counts) > 1 else [counts]:
        yield problem.simulator, arguments.with_values(dict.fromkeys(chosen, size))
    root = problem.simulator.model, problem.arguments.named
    for change in (lambda _, value: cut(value), lambda _, value: count(cut(value))):
        model, named = replace_enclosed(root, change)
        yield problem.simulator.with_model(model), problem.arguments.with_named(named)


def resized(problem: Problem, size: int) -> Problem | None:
    """``problem`` with its data cut or repeated to ``size`` rows; None if nothing sets their number."""
    if size == sample_size(problem):
        return problem
    problem.require_unchanged()
    for simulator, arguments in _attempts(problem, size):
        with contextlib.suppress(DataError, ModelError), warnings.catch_warnings(action="ignore"):
            other = Problem.read(simulator, arguments)
            if all(other.sites[name].shape[:1] == (size,) for name in other.data_sites):
                return other
    return None


def site_that_reads_size(
    problem: Problem,
    sizes: Collection[int],
    draw: Callable[[], Mapping[str, np.ndarray]],
    by_row: Collection[str],
    targets: Collection[str],
) -> str | None:
    """A site whose distribution, or a derived target whose value, is another at one of ``sizes`` rows.

    ``draw`` gives a few prior draws of every site, and ``by_row`` names those with one entry per row.
    """
    rows, derived = sample_size(problem), tuple(problem.derived(targets))
    for size in sizes:
        other = resized(problem, size)
        if other is None or other.design_digest(derived) == problem.design_digest(derived):
            continue
        draws = draw()
        moved = {name: v[:, np.arange(size) % rows] if name in by_row else v for name, v in draws.items()}
        for site in other.sites.values():
            if site.sampled and (site.name not in moved or moved[site.name].shape[1:] != site.shape):
                return site.name
        before, after = parameters_at(problem, draws, derived), parameters_at(other, moved, derived)
        for name, parameters in before.items():
            families = {getattr(each.sites[name].family, "__name__", None) for each in (problem, other)}
            if parameters.keys() != after[name].keys() or len(families) > 1:
                return name
            for old, new in ((parameters[path].values, after[name][path].values) for path in parameters):
                common = tuple(map(slice, np.minimum(old.shape, new.shape)))
                if not np.allclose(new[common], old[common], rtol=1e-9, atol=0, equal_nan=True):
                    return name
    return None
