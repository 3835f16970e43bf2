"""What each site of a model is."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ts_ppl._jax.flow import Sources
from ts_ppl.distributions import Censored, Rounded
from ts_ppl.distributions.supports import (
    bijection,
    bounds,
    is_circular,
    is_discrete,
    joint_constraint,
    open_bounds,
)
from ts_ppl.distributions.wrapping import unwrap
from ts_ppl.model.recording import NOISE, Message, Recording

Kind = Literal["latent", "data", "factor", "deterministic", "param"]


@dataclass(frozen=True)
class Site:
    """One named site. It holds no arrays."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    dims: tuple[str | None, ...]  # the plate along each axis
    parents: frozenset[str]  # the sample sites that its distribution, or its deterministic value, reads
    statement: str = ""  # the first site that the same line of the model declares, as in a Python loop
    part_of: Literal["", "reparam", "obs_mask"] = ""  # what made NumPyro add it, in the service of another
    family: type | None = field(default=None, compare=False)  # a model may define its class anew in each run
    observed: bool = False
    discrete: bool = False
    event_dim: int = 0  # of the family itself: to_event does not count
    free_shape: tuple[int, ...] | None = None  # in unconstrained space; None where there is no bijection
    shared: bool = False  # every entry along the first axis has one and the same distribution
    follows_size: bool = False  # it shrinks with the data, where no trace shows how it meets their rows
    scanned: bool = False
    masked: bool = False
    improper: bool = False
    scaled: bool = False
    subsampled: bool = False
    moving_bounds: tuple[bool, bool] = (False, False)  # does the lower, or the upper, bound read other sites?
    moving_mask: bool = False
    derived_observation: bool = False  # obs= holds a function of latent sites
    noisy: bool = False  # its distribution or observation reads random numbers that no site holds
    open_bounds: tuple[bool, bool] = (False, False)
    joint: str = ""
    circular: bool = False  # its distribution is one of angles
    states: range | None = None  # the values of each entry of a discrete site, if they are fixed and finite
    footprint: int = 0  # about how many values one draw takes, such as a score for each category
    components: int = 1  # of a mixture
    has_atoms: bool = False  # some values have a probability of their own
    censored: tuple[bool, bool] = (False, False)  # below, above
    censored_positive: bool = False  # positive before it was censored

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def term_shape(self) -> tuple[int, ...]:
        """Of its log density. A factor's value has one more axis, which is empty."""
        return self.shape[: len(self.shape) - max(self.event_dim, self.kind == "factor")]

    @property
    def sampled(self) -> bool:
        return self.family is not None and self.kind != "factor"

    @property
    def has_improper_prior(self) -> bool:
        return self.kind == "latent" and (self.improper or (self.masked and not self.imputed))

    @property
    def imputed(self) -> bool:
        """Is this the latent half of a site with ``obs_mask``?"""
        return self.part_of == "obs_mask" and self.kind == "latent"


def _states(base: dist.Distribution) -> range | None:
    low, high = bounds(base)
    # A bound that is an array may be an input, which other data sets change.
    fixed = isinstance(low, Integral) and isinstance(high, Integral)
    return range(int(low), int(high) + 1) if fixed and is_discrete(base) and not base.event_dim else None


def describe_family(base: dist.Distribution, shape: tuple[int, ...]) -> dict[str, Any]:
    """What the user's own distribution object tells, for values of ``shape`` at each step of any scan."""
    is_censored = isinstance(base, Censored)
    return {
        "family": type(base),
        "step_shape": shape,
        "states": None if isinstance(base, dist.Unit) else _states(base),
        "components": getattr(base, "mixture_size", 1 + isinstance(base, dist.discrete.ZeroInflatedProbs)),
        "has_atoms": is_discrete(base) or isinstance(base, Censored | Rounded),
        "censored": (is_censored and base.low is not None, is_censored and base.high is not None),
        "censored_positive": is_censored and base.base_dist.support is constraints.positive,
    }


def _free_shape(fn: dist.Distribution, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return tuple(bijection(fn).inverse_shape(shape))
    except NotImplementedError:
        return None


def _plates(message: Message, shape: tuple[int, ...]) -> tuple[str | None, ...]:
    batch_ndim = len(shape) - (message["fn"].event_dim if message["type"] == "sample" else 0)
    plates = {batch_ndim + frame.dim: frame for frame in message.get("cond_indep_stack", ())}
    return tuple(
        plates[i].name if i in plates and plates[i].size == size else None for i, size in enumerate(shape)
    )


def describe_site(message: Message, trace: Mapping[str, Message], notes: dict[str, Any]) -> dict[str, Any]:
    """The fields of a ``Site`` that NumPyro's message and the tracer's ``notes`` give."""
    shape = np.shape(message["value"])
    fields = {
        "name": message["name"],
        "kind": message["type"],
        "shape": shape,
        "dims": _plates(message, shape),
    }
    if message["type"] != "sample":
        return fields | notes
    fn, observed = message["fn"], bool(message["is_observed"])
    base, mask = unwrap(fn)
    if isinstance(base, dist.Unit):
        return fields | {"kind": "factor", "family": notes["family"]}
    # A scan stacks its steps afterwards.
    scanned = len(shape) > len(notes["step_shape"])
    largest = max((np.size(leaf) for leaf in jax.tree.leaves(base)), default=0)
    repeated = len(shape) > len(base.shape()) or (len(shape) > base.event_dim and base.batch_shape[0] == 1)
    per_value = 1 if base.event_dim else max(largest // math.prod(base.batch_shape), 1)
    return {name: value for name, value in (fields | notes).items() if name != "step_shape"} | {
        "kind": "data" if observed else "latent",
        "observed": observed,
        "discrete": is_discrete(fn),
        "event_dim": base.event_dim,
        "free_shape": _free_shape(fn, shape),
        "shared": repeated and not scanned,
        "scanned": scanned,
        "masked": mask is not True,
        "improper": mask is False or issubclass(notes["family"], dist.ImproperUniform),
        "scaled": message["scale"] is not None,
        "subsampled": any("subsampled" in trace.get(f.name, ()) for f in message["cond_indep_stack"]),
        "open_bounds": open_bounds(fn),
        "joint": joint_constraint(fn),
        "circular": is_circular(fn),
        "states": None if observed else notes["states"],
        "footprint": largest + math.prod(shape) * per_value,
    }


def named(sources: Sources, kind: str) -> frozenset[str]:
    """The names of the sources of one kind: ``"site"`` or ``"input"``."""
    return frozenset(name for source, name in sources if source == kind)


def read_sites(recording: Recording, data: Sequence[str]) -> dict[str, Site]:
    """The sites in program order. ``data`` names sites that are data even if they are not observed."""
    sites: dict[str, Site] = {}

    def is_random(sources: Sources) -> bool:
        return NOISE in sources or bool(named(sources, "site"))

    for name, fields in recording.fields.items():
        sources = recording.sources.get(name, {"value": frozenset()})
        reads = sources["base"] | sources["mask"] if "base" in sources else sources["value"]
        flow: dict[str, Any] = {"parents": named(reads, "site"), "noisy": NOISE in reads}
        if "low" in sources:
            flow["moving_bounds"] = is_random(sources["low"]), is_random(sources["high"])
            flow["moving_mask"] = is_random(sources["mask"])
        if fields.get("observed"):
            behind = [recording.fields[other] for other in named(sources["supplied"], "site")]
            noisy = NOISE in sources["supplied"]
            flow["derived_observation"] = noisy or not all(other["observed"] for other in behind)
            flow["noisy"] |= noisy
        if name in data and fields["kind"] != "factor":
            flow["kind"] = "data"
        sites[name] = Site(**fields | flow)
    return sites


def placeholders(sites: Iterable[Site]) -> dict[str, jax.ShapeDtypeStruct]:
    """Abstract values for the sample sites."""
    return {
        site.name: jax.ShapeDtypeStruct(site.shape, np.dtype(int if site.discrete else float))
        for site in sites
        if site.sampled
    }
