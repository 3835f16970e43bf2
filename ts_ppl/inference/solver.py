"""Runs a method over a problem or a batch, a bounded number of data sets at a time."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
import pandas as pd
from numpyro.distributions import Beta, BetaProportion

from ts_ppl._core.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl._core.limits import require_memory
from ts_ppl._core.progress import progress
from ts_ppl._core.threads import single_blas
from ts_ppl.batching.batch import Batch, Group, as_batch, warn_invalid
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import likelihood_refusal, require_likelihood
from ts_ppl.results.sample import Sample, target_shapes

MOST_DRAWS = 2**24
_KEPT_VALUES = 2**25  # in all the draws that a batch keeps: 256 MB
_LEAST_KEPT = 128
_THREADS = 2


class Diagnosed(Protocol):
    @property
    def reason(self) -> str:
        """Why the result is in doubt; empty if it is not."""


Result = TypeVar("Result", bound=Diagnosed)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Solver(Generic[Result]):
    """A method that serves some members of a group at once.

    Attributes:
        name: For the progress bar.
        solve: From a group and positions in it to a result for each; None where the data are impossible.
        most_members: How many ``solve`` may get. It gets fewer if they would fill much memory or take long.
        draws_held: The number of draws that ``solve`` holds for each of them.
        doubtful: What the warning calls a result that has a ``reason``.
    """

    name: str
    solve: Callable[[Group, np.ndarray], Iterable[Result | None]]
    needs_gradient: bool = True
    most_members: int = 2048
    draws_held: int = 256
    doubtful: str = "not reliable"

    def run(
        self, source: Problem | Batch
    ) -> tuple[Problem, pd.Index | None, dict[int, Result], dict[int, str]]:
        """A problem that stands for all, the labels, the results by position, and why the others have none.

        Warns the user of the public call about invalid data sets and doubtful results.
        """
        if isinstance(source, Batch):
            size = len(source) * (2000 + 8 * source.problem.program.num_free * draw_width(source.problem))
            require_memory(size, f"The results for {len(source):,} data sets", "Fit fewer of them at a time.")
        problem, groups, labels, invalid = as_batch(source)
        problem, invalid, results = groups[0].problem if groups else problem, dict(invalid), {}
        for group in groups:
            require_likelihood(group.problem, gradient=self.needs_gradient)
            _require_equal_shapes(group.problem, problem)
        with progress(self.name, sum(len(group.rows) for group in groups), "data sets") as bar, single_blas():
            for group in groups:
                for members in runs_of(np.arange(len(group.rows)), self._members_at_once(group.problem)):
                    rows = group.rows[members].tolist()
                    for row, result in zip(rows, self.solve(group, members), strict=True):
                        if result is None:
                            invalid[row] = _impossible(problem)
                        else:
                            results[row] = result
                        bar.update()
        if labels is not None:
            warn_invalid(invalid, labels)
        elif invalid:
            raise DataError(invalid[0])
        if reasons := {row: result.reason for row, result in results.items() if result.reason}:
            warnings.warn(self._warning(reasons, labels), ReliabilityWarning, stacklevel=3)
        return problem, labels, results, invalid

    def _members_at_once(self, problem: Problem) -> int:
        held = self.draws_held * draw_width(problem) + 8 * problem.program.num_free**2
        terms = 1 + sum(site.size for site in problem.program.of_kind("data"))
        return min(2**22 // held, 2**19 // terms, self.most_members)

    def _warning(self, reasons: dict[int, str], labels: pd.Index | None) -> str:
        first = min(reasons)
        if labels is None:
            return f"The result is {self.doubtful}. {reasons[first]}"
        label = labels[first : first + 1].tolist()[0]
        count = f"{len(reasons)} of {len(labels)}"
        return f"{count} results are {self.doubtful}. The first is {label!r}. {reasons[first]}"


def _require_equal_shapes(problem: Problem, first: Problem) -> None:
    if changed := set(target_shapes(problem).items()) ^ set(target_shapes(first).items()):
        raise ModelError(
            f"Site {min(changed)[0]!r} does not have one shape in all the data sets, so its results "
            "cannot be stacked. Name the other sites with @ts.simulator(targets=[...]), or fit singly."
        )


def _impossible(problem: Problem) -> str:
    sites = ", ".join(repr(site.name) for site in problem.program.of_kind("data", "factor")[:5])
    shares = [site.name for site in problem.program.of_kind("data") if site.family in (Beta, BetaProportion)]
    return (
        f"Site {sites}: the data have zero likelihood at every parameter value that was tried. Check that "
        "they lie in a range that the parameters can reach, and that no argument makes the density NaN."
    ) + "".join(
        f" A value of exactly 0 or 1 at {name!r} has no Beta density: use ts.distributions.Rounded if it "
        "was rounded, or model the counts that it came from."
        for name in shares[:1]
    )


def require_dimension(problem: Problem, most: int, method: str) -> None:
    if (dimension := problem.program.num_free) > most:
        site = max(problem.program.latents, key=lambda site: site.size)
        remedy = "Use fewer" if likelihood_refusal(problem, gradient=True) else "Use ts.posterior or ts.nuts"
        raise ModelError(
            f"The model has {dimension:,} free parameters, most of them at site {site.name!r}, and {method} "
            f"takes at most {most:,}. {remedy}."
        )


def draw_width(problem: Problem) -> int:
    """The numbers in one draw: its point, and the targets' entries."""
    return problem.program.num_free + sum(problem.sites[name].size for name in problem.targets)


def require_room_for_draws(source: Problem | Batch, draws: int) -> None:
    # One data set's draws exist several times over while they are weighted. The others' are thinned.
    problem, count = (source.problem, len(source)) if isinstance(source, Batch) else (as_batch(source)[0], 1)
    width = draw_width(problem)
    require_memory(
        8 * width * (8 * draws + count * min(draws, _LEAST_KEPT)) + 4096 * count,
        f"Keeping draws of {width:,} numbers each, {draws:,} at a time, for {count:,} data sets",
        "Ask for fewer draws, name fewer sites with @ts.simulator(targets=[...]), or split the batch.",
    )


def thinned_for(source: Problem | Batch, sample: Sample | None) -> Sample | None:
    """The sample with no more draws than its share of what a batch keeps."""
    if sample is None or not isinstance(source, Batch):
        return sample
    width = sample.points.shape[1] + sample.values.shape[1] + len(sample.stats) + 1
    return sample.thinned(max(_KEPT_VALUES // (len(source) * width), _LEAST_KEPT, sample.chains))


def runs_of(indices: np.ndarray, length: int) -> list[np.ndarray]:
    """``indices`` in consecutive runs of at most ``length``, but at least one."""
    length = max(length, 1)
    return [indices[start : start + length] for start in range(0, len(indices), length)]


def map_overlapped(
    function: Callable[[np.ndarray, np.random.Generator], list[Item]],
    indices: np.ndarray,
    length: int,
    rng: np.random.Generator,
) -> Iterator[Item]:
    """The results of ``function`` on even runs of at most ``length`` of ``indices``, in order.

    Threads keep the compiled code busy with one run while NumPy works on another.
    """
    count = -(-len(indices) // max(length, 1))
    if count == 1:
        yield from function(indices, rng)
        return
    running: deque[Future[list[Item]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for run in runs_of(indices, -(-len(indices) // count)):
            running.append(pool.submit(function, run, rng.spawn(1)[0]))
            if len(running) > _THREADS:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
