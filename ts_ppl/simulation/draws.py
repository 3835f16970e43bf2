"""``simulate``: whole data sets with their parameters."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.limits import require_count, require_memory
from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import Seed, entropy
from ts_ppl._core.threads import single_blas
from ts_ppl.model.generative import generative
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import require_simulation
from ts_ppl.simulation.chunking import Chunk, length
from ts_ppl.simulation.identity import require_model
from ts_ppl.simulation.runner import Runner, Work
from ts_ppl.simulation.sampler import Sampler
from ts_ppl.simulation.simulations import Simulations


def _sampler(problem: Problem, num: int, seed: Seed, given: Mapping[str, Any] | None) -> Sampler:
    require_simulation(problem, given or ())
    require_count("num", num)
    fixed = {name: np.asarray(value) for name, value in (given or {}).items()}
    for name, value in fixed.items():
        site = problem.sites.get(name)
        if site is None or site.kind != "latent" or value.shape not in (site.shape, (num, *site.shape)):
            latents = {site.name: site.shape for site in problem.program.latents}
            raise ModelError(f"Cannot fix {name!r} at a value of shape {value.shape}. Choose from {latents}.")
    return Sampler(generative(problem), (*problem.targets, *problem.data_sites), entropy(seed), given=fixed)


def _pairs(problem: Problem, chunk: Chunk) -> Simulations:
    return Simulations({n: chunk[n] for n in problem.targets}, {n: chunk[n] for n in problem.data_sites})


def whole_draws(sampler: Sampler, batch: int, topics: tuple[str, ...] = ()) -> Work:
    """The work of drawing ``batch`` at a time. ``topics`` names further records that the draws depend on."""
    return Work(
        partial(sampler.chunks, size=batch),
        1 if sampler.slow else batch,
        sum(sampler.problem.sites[name].size for name in sampler.names),
        sampler.slow,
        lambda cache: cache.stream(
            ["draws", sampler.entropy, sorted(sampler.names)], sampler.given, ("model", "seed", *topics)
        ),
    )


def chunks(
    problem: Problem, num: int, *, seed: Seed = 0, given: Mapping[str, Any] | None = None
) -> Iterator[Simulations]:
    """The draws of ``simulate``, a few megabytes at a time.

    ``given`` fixes latent sites, each at one value or at one per draw along a leading axis.
    """
    for chunk in _sampler(problem, num, seed, given).chunks(0, num):
        yield _pairs(problem, chunk)


def simulate(
    problem: Problem,
    num: int,
    *,
    seed: Seed = 0,
    given: Mapping[str, Any] | None = None,
    executor: Any = None,
    cache: str | os.PathLike[str] | None = None,
    chunk_size: int | None = None,
) -> Simulations:
    """Draw ``num`` sets of parameters from the prior, and a fresh data set for each.

    Args:
        seed: An int or a JAX key. It alone decides each draw, whatever ``num`` and the last three are.
        given: Holds latent sites at chosen values.
        executor: A ``concurrent.futures.Executor`` or a Dask ``Client`` to simulate on.
        cache: A folder that keeps finished chunks, from which a later call resumes.
        chunk_size: Draws in each task and each file. None follows ``num``.

    Returns ``Simulations``, whose ``params`` and ``data`` map site names to arrays ``(num, *site shape)``.
    A series whose distribution reads the argument, as in ``Normal(phi * y[:-1])``, comes whole: it begins
    with the bound first values.
    """
    sampler, runner = _sampler(problem, num, seed, given), Runner.of(executor, cache, chunk_size)
    # One batch size for any number of draws, so that they agree to the last bit; small, so few are wasted.
    work = whole_draws(sampler, sampler.chunk_size(2048 if sampler.values_per_draw <= 32 else 256))
    require_memory(
        8 * num * work.values, f"{num:,} simulations", "Ask for fewer; ts.train never holds them all."
    )
    if runner.cache:
        require_model(runner.cache, sampler.problem, entropy(seed))
    arrays: Chunk = {}
    with progress("Simulating", num, "draws") as bar, single_blas(), closing(runner.run(work, 0, num)) as run:
        done = 0
        for chunk in run:
            for name, values in chunk.items():
                if name not in arrays:
                    arrays[name] = np.empty((num, *values.shape[1:]), values.dtype)
                arrays[name][done : done + len(values)] = values
            done += length(chunk)
            bar.update(length(chunk))
    return _pairs(problem, arrays)
