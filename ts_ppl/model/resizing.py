"""The same model on another number of rows."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl._core.enclosed import replace_enclosed
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.generative import data_shapes, generative
from ts_ppl.model.problem import Declaration, Problem
from ts_ppl.model.structure import parameters_at


def size_groups(shapes: Mapping[str, tuple[int, ...]]) -> list[tuple[str, ...]]:
    """The sites that have several rows, by their number."""
    groups: dict[int, tuple[str, ...]] = {}
    for name, shape in shapes.items():
        if shape[:1] > (1,):
            groups[shape[0]] = (*groups.get(shape[0], ()), name)
    return list(groups.values())


def sample_sizes(problem: Problem) -> dict[str, int]:
    """The number of rows that each data site observes, if it is more than one."""
    shapes = {name: problem.sites[name].shape for name in problem.data_sites}
    return {name: shape[0] for name, shape in shapes.items() if shape[:1] > (1,)}


def _attempts(problem: Problem, sites: Sequence[str], size: int) -> Iterator[tuple[Declaration, Arguments]]:
    """The model and its arguments with ever more of them resized, to give ``sites[0]`` so many rows.

    The trace shows which arguments are observed. Others may set the shapes without a mark in it.
    """
    rows, program, arguments = problem.sites[sites[0]].shape[0], problem.program, problem.arguments
    observed = program.inputs_read(sites, "supplied") & problem.traced
    design = {id(problem.inputs[path]) for path in program.design_inputs - observed}
    # A series may be longer than its site, by its first values.
    series = {path: problem.inputs[path] for path in observed if problem.inputs[path].shape[:1] >= (rows,)}
    longer = {path: y.take(np.arange(len(y) + size - rows) % len(y), axis=0) for path, y in series.items()}

    def cut(value: Any) -> Any:
        if isinstance(value, np.ndarray | jax.Array | pd.Series | pd.DataFrame) and value.shape[:1] == (
            rows,
        ):
            return value if id(value) in design else value.take(np.arange(size) % rows, axis=0)
        return value

    def count(value: Any) -> Any:
        return size if isinstance(value, int | np.integer) and value == rows else value

    if longer:
        yield problem.simulator, arguments.with_values(longer)
    arguments = arguments.map(lambda path, value: longer[path] if path in longer else cut(value))
    yield problem.simulator, arguments
    counts = [path for path, value in arguments.find(int, np.integer).items() if value == rows]
    for chosen in [*([path] for path in counts), counts] if len(counts) > 1 else [counts]:
        yield problem.simulator, arguments.with_values(dict.fromkeys(chosen, size))
    root = problem.simulator.model, problem.arguments.named
    for change in (lambda _, value: cut(value), lambda _, value: count(cut(value))):
        model, named = replace_enclosed(root, change)
        yield problem.simulator.with_model(model), problem.arguments.with_named(named)


def _with_rows(problem: Problem, sites: Sequence[str], size: int) -> Problem | None:
    """The others of ``sites`` gain or lose as many rows as the first."""
    change = size - problem.sites[sites[0]].shape[0]
    wanted = sample_sizes(problem) | {name: problem.sites[name].shape[0] + change for name in sites}
    for simulator, arguments in _attempts(problem, sites, size):
        with contextlib.suppress(DataError, ModelError), warnings.catch_warnings(action="ignore"):
            other = Problem.read(simulator, arguments)
            if sample_sizes(other) == wanted:
                return other
    return None


def resized(problem: Problem, sizes: Mapping[str, int]) -> Problem | None:
    """``problem`` with the data at each site cut or repeated to so many rows; None if nothing sets that."""
    if (now := sample_sizes(problem)) == sizes:
        return problem
    if now.keys() != sizes.keys():
        return None
    problem.require_unchanged()
    other: Problem | None = problem
    for change in dict.fromkeys(sizes[name] - now[name] for name in sizes):
        sites = [name for name in sizes if sizes[name] - now[name] == change]
        for rows in dict.fromkeys(now[name] for name in sites) if change else ():
            # Sites of one length go together, and so do those that observe one argument.
            paths = (
                problem.program.inputs_read([n for n in sites if now[n] == rows], "supplied") & problem.traced
            )
            group = [
                n for n in sites if now[n] == rows or paths & problem.program.inputs_read([n], "supplied")
            ]
            if other and sample_sizes(other)[group[0]] != sizes[group[0]]:
                other = _with_rows(other, group, sizes[group[0]])
    return other


def site_that_reads_size(
    problem: Problem,
    others: Iterable[Problem],
    draw: Callable[[], Mapping[str, np.ndarray]],
    by_row: Collection[str],
    targets: Collection[str],
) -> str | None:
    """A site whose distribution, or a derived target whose value, is another in one of the resized problems.

    ``draw`` gives a few prior draws of every site, and ``by_row`` names those with one entry per row. Only
    the rows that both problems have are compared.
    """
    derived = tuple(problem.derived(targets))
    for other in map(generative, others):
        if other.design_digest(derived) == problem.design_digest(derived):
            continue
        draws, moved = draw(), {}
        shapes = {name: site.shape for name, site in other.sites.items()} | data_shapes(other)
        for name, values in draws.items():
            follows = name in by_row and values.ndim > 1 and shapes.get(name)
            moved[name] = values[:, np.arange(shapes[name][0]) % values.shape[1]] if follows else values
        for site in other.sites.values():
            if site.sampled and (site.name not in moved or moved[site.name].shape[1:] != shapes[site.name]):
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
