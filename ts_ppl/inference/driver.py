"""Runs a method over a problem or a batch, a bounded number of data sets at a time."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_memory
from ts_ppl._core.progress import progress
from ts_ppl._core.threads import single_blas
from ts_ppl.batching.batch import Batch, Group, as_batch
from ts_ppl.inference.target import target_shapes
from ts_ppl.model.obstacles import require_likelihood
from ts_ppl.model.problem import Problem

Result = TypeVar("Result")


def check_count(name: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def check_dimension(problem: Problem, most: int, method: str) -> None:
    if (dimension := problem.program.num_free) > most:
        site = max(problem.program.latents, key=lambda site: site.size)
        raise ModelError(
            f"The model has {dimension:,} free parameters, most of them at site {site.name!r}, and {method} "
            f"takes at most {most:,}. Use ts.posterior or ts.nuts."
        )


def draw_width(problem: Problem) -> int:
    """The numbers in one draw: its point, and the reported sites' entries."""
    return problem.program.num_free + sum(problem.sites[name].size for name in problem.targets)


def solve_each(
    source: Problem | Batch,
    description: str,
    solve: Callable[[Group, np.ndarray], Iterable[Result | None]],
    *,
    gradient: bool,
    draws: int = 256,
    most: int = 2048,
) -> tuple[Problem, pd.Index | None, dict[int, Result], dict[int, str]]:
    """A problem that stands for all, the labels, the results by position, and why the others have none.

    ``solve(group, members)`` gives None for a member whose data are impossible. It gets at most ``most``
    members, and fewer if their ``draws`` would fill much memory or take long.
    """
    if isinstance(source, Batch):
        size = len(source) * (2000 + 8 * source.problem.program.num_free * draw_width(source.problem))
        require_memory(size, f"The results for {len(source):,} data sets", "Fit fewer of them at a time.")
    problem, groups, labels, invalid = as_batch(source)
    problem, invalid, results = groups[0].problem if groups else problem, dict(invalid), {}
    shapes = target_shapes(problem)
    for group in groups:
        require_likelihood(group.problem, gradient=gradient)
        if changed := set(target_shapes(group.problem).items()) ^ set(shapes.items()):
            raise ModelError(
                f"Site {min(changed)[0]!r} does not have one shape in all the data sets, so its results "
                "cannot be stacked. Name the other sites with @ts.simulator(targets=[...]), or fit singly."
            )
    with progress(description, sum(len(group.rows) for group in groups), "data sets") as bar, single_blas():
        for group in groups:
            program, width = group.problem.program, draw_width(group.problem)
            terms = 1 + sum(site.size for site in program.of_kind("data"))
            share = int(
                np.clip(min(2**22 // (draws * width + 8 * program.num_free**2), 2**19 // terms), 1, most)
            )
            for members in np.split(np.arange(len(group.rows)), range(share, len(group.rows), share)):
                for row, result in zip(group.rows[members].tolist(), solve(group, members), strict=True):
                    if result is None:
                        invalid[row] = _impossible(problem)
                    else:
                        results[row] = result
                    bar.update()
    if labels is None and invalid:
        raise DataError(invalid[0])
    return problem, labels, results, invalid


def _impossible(problem: Problem) -> str:
    sites = ", ".join(repr(site.name) for site in problem.program.of_kind("data", "factor")[:5])
    return (
        f"Site {sites}: the data have zero likelihood at every parameter value that was tried. Check that "
        "they lie in a range that the parameters can reach, and that no argument makes the density NaN."
    )


def describe_doubts(reasons: dict[int, str], labels: pd.Index | None, what: str) -> str:
    """One message for all the results that are in doubt."""
    first = min(reasons)
    if labels is None:
        return f"The result is {what}. {reasons[first]}"
    label = labels[first : first + 1].tolist()[0]
    return f"{len(reasons)} of {len(labels)} results are {what}. The first is {label!r}. {reasons[first]}"
