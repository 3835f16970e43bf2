"""Forms of a bound model in which JAX traces more of its arguments, so that a batch needs fewer programs."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.batching.stand_ins import SELECTIONS, Kinds, Recipe, call_with_stand_ins, follow, with_stand_ins
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.execution import run
from ts_ppl.model.problem import Problem, Simulator


def _under(path: str, roots: Iterable[str]) -> bool:
    return any(path == root or path.startswith(f"{root}[") for root in roots)


def _if_traced(problem: Problem, simulator: Simulator, arguments: Arguments, paths: set[str]) -> Problem:
    """The problem read anew, if that traces all the arrays under ``paths`` and changes nothing else."""
    with contextlib.suppress(DataError, ModelError):
        new = Problem.read(simulator, arguments, check=False)
        arrays = [path for path in arguments.find(np.ndarray) if _under(path, paths)]
        if (
            new.inputs.keys() >= {*arrays, *problem.inputs}
            and {n: (s.kind, s.shape) for n, s in new.sites.items()}
            == {n: (s.kind, s.shape) for n, s in problem.sites.items()}
            and new.observed.keys() == problem.observed.keys()
            and all(np.allclose(new.observed[n], v, 1e-12, 0, True) for n, v in problem.observed.items())
        ):
            return new
    return problem


def _stood_in(problem: Problem, arguments: Arguments, kinds: Kinds) -> Problem:
    """The problem with these stand-ins, if the model takes them."""
    simulator, arrays = problem.simulator, arguments.find(np.ndarray)
    selections: dict[Recipe, np.ndarray] = {}

    def rehearse(inputs: dict[str, Any]) -> None:
        def select(recipe: Recipe) -> np.ndarray:
            return selections.setdefault(recipe, follow(recipe, arrays))

        run(lambda: call_with_stand_ins(simulator.model, arguments.with_values(inputs), kinds, select), {})

    # Traced, so that a value computed from the data in another way cannot pass for a recipe's fixed number.
    try:
        with jax.enable_x64(True):
            jax.eval_shape(
                rehearse, {p: a for p, a in arrays.items() if p in problem.inputs or _under(p, dict(kinds))}
            )
    except Exception:
        return problem
    model = with_stand_ins(simulator.model, kinds, tuple(selections))
    arguments = replace(arguments, named=arguments.named | {SELECTIONS: dict(enumerate(selections.values()))})
    return _if_traced(
        problem, Simulator(model, simulator.targets, simulator.data), arguments, {*dict(kinds), SELECTIONS}
    )


def traceable(problem: Problem, names: frozenset[str]) -> Problem:
    """The problem with stand-ins for the tables and untraced arrays in these arguments, if it takes them."""
    kinds: dict[str, str] = {}
    dropped = set()

    def visit(path: str, value: Any) -> Any:
        if not _under(path, names):
            return value
        if isinstance(value, pd.DataFrame):
            kinds[path] = "table"
            return {key: as_numbers(column) for key, column in value.items()}
        if isinstance(value, pd.Series) and as_numbers(value) is None:
            dropped.add(path)  # a column of text, which the model may never read
            return None
        if (
            isinstance(value, pd.Series | np.ndarray)
            and value.ndim
            and (array := as_numbers(value)) is not None
        ):
            kinds[path] = "series" if isinstance(value, pd.Series) else "array"
            return array
        return value

    arguments = problem.program.arguments.map(visit)
    needed = tuple(pair for pair in kinds.items() if pair[0] not in problem.inputs)
    if not needed:
        return _if_traced(problem, problem.simulator, arguments, set()) if dropped else problem
    found = _stood_in(problem, arguments, needed)
    # Flags can select only from other stand-ins.
    return (
        _stood_in(problem, arguments, tuple(kinds.items()))
        if found is problem and len(kinds) > len(needed)
        else found
    )


def with_traced_number(problem: Problem, path: str) -> Problem:
    """The problem with the whole number at ``path`` as an array, unless the model needs it as a number."""
    arguments = problem.program.arguments.map(lambda own, value: np.array(value) if own == path else value)
    return _if_traced(problem, problem.simulator, arguments, {path})
