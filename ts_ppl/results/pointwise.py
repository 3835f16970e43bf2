"""The log-likelihood of each observation, however the model spreads it over data sites and factors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ts_ppl.model.sites import Site
from ts_ppl.results.sample import Sample

_NOTHING = 1e-12  # summing out a discrete site leaves rounding error at a masked entry


class Terms(NamedTuple):
    values: np.ndarray  # (draws, *entries)
    in_shape: bool = True  # the entries are those of one site

    @property
    def counted(self) -> np.ndarray:
        """Marks the entries that are observations. A masked one adds nothing at any draw."""
        return ~(np.abs(self.values) < _NOTHING).all(0)

    @property
    def is_whole(self) -> bool:
        return self.in_shape and bool(self.counted.all())


def joined(parts: Iterable[Terms]) -> Terms:
    return Terms(np.concatenate([part.values.reshape(len(part.values), -1) for part in parts], 1), False)


def _in_other_plates(first: Site, second: Site) -> bool:
    return any(a and b and a != b for a, b in zip(first.dims, second.dims, strict=False))


def observation_terms(sample: Sample, picks: np.ndarray) -> dict[str, Terms]:
    """By data site, the terms at the draws ``picks``.

    A factor with a site's rows adds to them. Other factors are further observations of the only site, or
    keep their own names if there are several.
    """
    program = sample.likelihood.group.problem.program
    terms = {site.name: Terms(sample.log_likelihood(site.name, picks)) for site in program.of_kind("data")}
    for factor in program.of_kind("factor"):
        values = sample.log_likelihood(factor.name, picks)
        for name, others in terms.items():
            if others.values.shape == values.shape and not _in_other_plates(program.sites[name], factor):
                terms[name] = Terms(others.values + values)
                break
        else:
            terms[factor.name] = Terms(values)
    if len(terms) > 1 >= len(program.of_kind("data")):
        return {next(iter(terms)): joined(terms.values())}
    return {name: each for name, each in terms.items() if each.counted.any()}
