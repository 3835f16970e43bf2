"""``simulate``: whole data sets with their parameters."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ts_ppl.errors import ModelError
from ts_ppl.limits import require_count, require_memory
from ts_ppl.model.obstacles import require_simulation
from ts_ppl.model.problem import Problem
from ts_ppl.progress import progress
from ts_ppl.seeds import Seed, entropy
from ts_ppl.simulation.sampler import Sampler
from ts_ppl.simulation.simulations import Simulations


def chunks(
    problem: Problem, num: int, *, seed: Seed = 0, given: Mapping[str, Any] | None = None
) -> Iterator[Simulations]:
    """The draws of ``simulate``, a few megabytes at a time.

    ``given`` fixes latent sites, each at one value or at one per draw along a leading axis.
    """
    require_simulation(problem)
    require_count("num", num)
    fixed = {name: np.asarray(value) for name, value in (given or {}).items()}
    for name, value in fixed.items():
        site = problem.sites.get(name)
        if site is None or site.kind != "latent" or value.shape not in (site.shape, (num, *site.shape)):
            latents = {site.name: site.shape for site in problem.program.latents}
            raise ModelError(f"Cannot fix {name!r} at a value of shape {value.shape}. Choose from {latents}.")
    sampler = Sampler(problem, (*problem.targets, *problem.data_sites), entropy(seed), given=fixed)
    for chunk in sampler.chunks(0, num):
        yield Simulations({n: chunk[n] for n in problem.targets}, {n: chunk[n] for n in problem.data_sites})


def simulate(
    problem: Problem, num: int, *, seed: Seed = 0, given: Mapping[str, Any] | None = None
) -> Simulations:
    """Draw ``num`` sets of parameters from the prior, and a fresh data set for each.

    ``given`` holds latent sites at chosen values. Returns ``Simulations``, whose ``params`` and ``data`` map
    site names to arrays of shape ``(num, *site shape)``.
    """
    require_simulation(problem)
    require_count("num", num)
    size = sum(problem.sites[name].size for name in (*problem.targets, *problem.data_sites))
    require_memory(8 * num * size, f"{num:,} simulations", "Ask for fewer; ts.train never holds them all.")
    arrays: dict[str, np.ndarray] = {}
    with progress("Simulating", num, "draws") as bar:
        done = 0
        for chunk in chunks(problem, num, seed=seed, given=given):
            for name, values in (chunk.params | chunk.data).items():
                if name not in arrays:
                    arrays[name] = np.empty((num, *values.shape[1:]), values.dtype)
                arrays[name][done : done + len(chunk)] = values
            done += len(chunk)
            bar.update(len(chunk))
    return Simulations({n: arrays[n] for n in problem.targets}, {n: arrays[n] for n in problem.data_sites})
