"""Draws that the user supplies in place of the prior, weighted by the likelihood alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import DataError
from ts_ppl._core.labels import flatten
from ts_ppl.batching.batch import Group
from ts_ppl.inference.importance import weigh
from ts_ppl.inference.sample import Sample
from ts_ppl.inference.starts import drawable, prior_points
from ts_ppl.inference.target import Target, shapes_of
from ts_ppl.model.problem import Problem


def read_draws(problem: Problem, draws: Mapping[str, Any], most: int | None) -> dict[str, np.ndarray]:
    """The first ``most`` draws of each latent site in ``draws``, checked."""
    latents = [site.name for site in problem.program.latents]
    if not hasattr(draws, "keys"):
        raise DataError(f"draws= takes a dict of arrays by site, from {latents}, not {type(draws).__name__}.")
    found = {}
    for name in list(draws.keys()):
        if name not in problem.sites:
            raise DataError(f"draws= names {name!r}, which is no site. Choose from {latents}.")
        site = problem.sites[name]
        if name not in latents:
            if site.kind == "deterministic" and (absent := sorted(site.parents & set(latents) - set(draws))):
                raise DataError(f"Site {name!r} is derived, so it cannot be held. Pass draws of {absent}.")
            continue
        if site.discrete:
            raise DataError(
                f"Site {name!r} is discrete, so it is summed over its prior. Leave it out of draws=."
            )
        array = as_numbers(draws[name])
        if array is None or not array.ndim or array.shape[1:] != site.shape or not len(array):
            got = "values that are not numbers" if array is None else f"shape {array.shape}"
            wanted = ", ".join(["number of draws", *map(str, site.shape)])
            raise DataError(f"Site {name!r}: draws= needs an array of shape ({wanted}), but got {got}.")
        Domain().require(name, array)
        found[name] = array.astype(float)
    if len({len(array) for array in found.values()}) != 1:
        counts = {name: len(array) for name, array in found.items()}
        raise DataError(f"draws= needs equally many draws for one or more of {latents}, not {counts}.")
    if missing := [name for name in latents if name not in found and name not in drawable(problem.program)]:
        raise DataError(f"Site {missing[0]!r} has no prior to draw from. Add it to draws=.")
    return {name: array[:most] for name, array in found.items()}


def weigh_draws(
    group: Group, members: np.ndarray, draws: dict[str, np.ndarray], rng: np.random.Generator
) -> list[Sample | None]:
    """A sample for each member; None if no draw is possible. Sites without draws come from their priors."""
    target, program = Target(group, prior=False, free=False), group.problem.program
    if draws.keys() == program.free_slices.keys():
        shared = flatten(draws, shapes_of(program, program.free_slices))
        points = np.broadcast_to(shared, (len(members), *shared.shape))
    else:
        points = prior_points(target, members, len(next(iter(draws.values()))), rng, draws)
    log_weights, values = target.with_values(members, points)
    return weigh(target, members, points, values, log_weights, given=True)
