"""The one analysis of a model's rows: which axes of its sites, inputs and parameters run along the data.

It reads plates, and the data flow through the model and its densities. Lengths that are equal by chance tell
it nothing: 40 coefficients of a regression on 40 rows are summed over, so they are not one for each row.
"""

import contextlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ts_ppl._core.seeds import as_key
from ts_ppl._jax.axes import Dimensions
from ts_ppl.distributions.inspection import parts_of
from ts_ppl.distributions.sampling import sample
from ts_ppl.model.program import Program, site_log_prob
from ts_ppl.model.recording import Message
from ts_ppl.model.sites import Site, placeholders

Axes = tuple[int, ...]  # the dimension of each axis, as a number


@dataclass(frozen=True)
class Rows:
    """The dimensions of a program's arrays.

    Attributes:
        sites: Of each site's value.
        inputs: Of each input, by path.
        parameters: Of each array in each site's distribution, by its path there.
        data: The dimensions along which the data sites have their rows.
        local: The latent and deterministic sites with an entry for each row, or for each step of a scan.
    """

    sites: dict[str, Axes]
    inputs: dict[str, Axes]
    parameters: dict[str, dict[str, Axes]]
    data: frozenset[int]
    local: frozenset[str]

    def parameter_axis(self, site: Site, path: str, shape: tuple[int, ...]) -> int | None:
        """The axis of a site's parameter of this shape that runs along the site's rows; None if none can."""
        if not site.shape or site.name not in self.parameters:
            return None
        axes, rows = self.parameters[site.name][path], self.sites[site.name][0]
        if rows in axes:
            return axes.index(rows)
        # Where no operation ties the two, as in a callback, rows that may differ must not pass for i.i.d.
        return shape.index(site.shape[0]) if site.shape[0] in shape else None


def _tied(message: Message) -> Any:
    """Functions of both a site's value and its parameters, which show how their axes correspond."""
    with contextlib.suppress(Exception):  # a distribution may have no density, or no sampler
        return site_log_prob(message)
    base, value = message["base"], message["value"]
    arrays = parts_of(base).arrays.values()
    tied = [value + array for array in arrays if np.shape(array) == base.batch_shape and not base.event_shape]
    with contextlib.suppress(Exception):
        tied.append(value + sample(message["fn"], base, as_key(np.zeros(2, np.uint32))))
    return tied


@lru_cache(maxsize=64)
def rows_of(program: Program) -> Rows:
    sites = [site for site in program.sites.values() if site.kind != "param"]

    def arrays(inputs: Any, values: Any) -> Any:
        trace = program.trace(inputs, values)
        sampled = [site for site in sites if site.sampled]
        return (
            {site.name: trace[site.name]["value"] for site in sites if not site.sampled},
            {site.name: parts_of(trace[site.name]["base"]).arrays for site in sampled},
            [_tied(trace[site.name]) for site in sampled if site.size > 1],
        )

    arguments = program.input_types, placeholders(sites)
    with jax.enable_x64(True):
        traced, results = jax.make_jaxpr(arrays, return_shape=True)(*arguments)
    dimensions = Dimensions(traced)
    inputs, sampled = jax.tree.structure(arguments).unflatten(dimensions.inputs)
    derived, parameters, _ = jax.tree.structure(results).unflatten(dimensions.outputs)
    values = sampled | derived
    plates: dict[str, int] = {}
    for site in sites:
        for dimension, plate in zip(values[site.name], site.dims, strict=True):
            if plate is not None:
                dimensions.join(plates.setdefault(plate, dimension), dimension)
    values, inputs, parameters = jax.tree.map(dimensions.root, (values, inputs, parameters))
    data = frozenset(values[site.name][0] for site in program.of_kind("data") if site.shape[:1] > (1,))
    local = frozenset(
        site.name
        for site in program.of_kind("latent", "deterministic")
        if site.scanned
        or site.imputed
        or site.follows_size
        or (site.shape[:1] > (1,) and values[site.name][0] in data)
    )
    return Rows(values, inputs, parameters, data, local)


def local_sites(program: Program) -> list[Site]:
    """The latent and deterministic sites with an entry for each row of the data, or each step of a scan."""
    candidates = [site for site in program.of_kind("latent", "deterministic") if site.shape or site.imputed]
    return [site for site in candidates if site.name in rows_of(program).local]
