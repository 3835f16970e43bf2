"""What one abstract trace tells about each site of a model."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from ts_ppl._core.domain import JOINT_CONSTRAINTS
from ts_ppl._core.errors import ModelError
from ts_ppl.model.dependence import Dependence
from ts_ppl.model.execution import Message, Trace, is_discrete, is_factor, run, unwrap

Kind = Literal["latent", "data", "factor", "deterministic", "param"]
_KEY = ""  # the label of the random key among a trace's inputs


@dataclass(frozen=True)
class Site:
    """One named site. It holds no arrays, so equal sites mean that compiled code can be shared."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    dims: tuple[str | None, ...]  # the plate along each axis
    parents: frozenset[str]  # the sample sites that its distribution, or its deterministic value, reads
    family: type | None = None
    observed: bool = False
    discrete: bool = False
    event_dim: int = 0  # of the family itself: to_event does not count
    free_shape: tuple[int, ...] | None = None  # in unconstrained space; None where there is no bijection
    shared: bool = False  # every entry along the first axis has one and the same distribution
    scanned: bool = False
    masked: bool = False
    improper: bool = False
    scaled: bool = False
    subsampled: bool = False
    moving_bounds: tuple[bool, bool] = (False, False)  # does the lower, or the upper, bound read other sites?
    moving_mask: bool = False
    derived_observation: bool = False  # obs= holds a function of latent sites
    noisy: bool = False  # its law or observation reads random numbers that no site holds
    open_bounds: tuple[bool, bool] = (False, False)
    joint: str = ""
    states: range | None = None  # the values of each entry of a discrete site, if they are fixed and finite
    footprint: int = 0  # about how many values one draw takes, such as a score for each category

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def sampled(self) -> bool:
        return self.family is not None and self.kind != "factor"


def _elementwise(fn: dist.Distribution) -> Any:
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _joint(fn: dist.Distribution) -> str:
    support = _elementwise(fn)
    return next((n for n in JOINT_CONSTRAINTS if isinstance(support, type(getattr(constraints, n)))), "")


def bounds(fn: dist.Distribution) -> tuple[Any, Any]:
    """The lower and upper bound of each entry of a draw."""
    support = _elementwise(fn)
    if support is constraints.boolean:
        return 0, 1
    if isinstance(support, constraints.multinomial):
        return 0, np.inf
    implied = {"simplex": (0, 1), "positive_ordered_vector": (0, np.inf)}
    implied |= dict.fromkeys(("corr_cholesky", "corr_matrix", "sphere"), (-1, 1))
    low, high = implied.get(_joint(fn), (-np.inf, np.inf))
    return getattr(support, "lower_bound", low), getattr(support, "upper_bound", high)


def _open_bounds(fn: dist.Distribution) -> tuple[bool, bool]:
    support = _elementwise(fn)
    both = isinstance(support, constraints.open_interval)
    low = isinstance(support, constraints.greater_than) and not isinstance(
        support, constraints.greater_than_eq
    )
    high = isinstance(support, constraints.less_than) and not isinstance(support, constraints.less_than_eq)
    return both or low or _joint(fn) == "positive_ordered_vector", both or high


def _free_shape(fn: dist.Distribution, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return tuple(biject_to(fn.support or constraints.real).inverse_shape(shape))
    except NotImplementedError:
        return None


def _states(fn: dist.Distribution) -> range | None:
    low, high = bounds(fn)
    # A bound that is an array may be an input, which other data sets change.
    fixed = isinstance(low, Integral) and isinstance(high, Integral)
    return (
        range(int(low), int(high) + 1) if fixed and is_discrete(fn) and not unwrap(fn)[0].event_dim else None
    )


def _dims(message: Message, ndim: int) -> tuple[str | None, ...]:
    event_dim = message["fn"].event_dim if message["type"] == "sample" else 0
    plates = {ndim - event_dim + frame.dim: frame for frame in message.get("cond_indep_stack", ())}
    shape = np.shape(message["value"])
    return tuple(plates[i].name if i in plates and plates[i].size == shape[i] else None for i in range(ndim))


def _describe(message: Message, trace: Trace, data: Sequence[str]) -> dict[str, Any]:
    """The fields of a Site that need no data-flow analysis."""
    name, shape = message["name"], np.shape(message["value"])
    fields = {"name": name, "kind": message["type"], "shape": shape, "dims": _dims(message, len(shape))}
    if message["type"] != "sample":
        return fields | ({"kind": "data"} if name in data else {})
    fn = message["fn"]
    base, mask = unwrap(fn)
    if is_factor(message):
        return fields | {"kind": "factor", "family": type(base)}
    scanned = len(shape) > message["infer"]["step_ndim"]
    largest = max((np.size(leaf) for leaf in jax.tree.leaves(base)), default=0)
    own_axes = len(base.shape())
    repeated = len(shape) > own_axes or (len(shape) > base.event_dim and base.batch_shape[0] == 1)
    return fields | {
        "kind": "data" if message["is_observed"] or name in data else "latent",
        "family": type(base),
        "observed": bool(message["is_observed"]),
        "discrete": is_discrete(fn),
        "event_dim": base.event_dim,
        "free_shape": _free_shape(fn, shape),
        "shared": repeated and not scanned,
        "scanned": scanned,
        "masked": mask is not True,
        "improper": mask is False or isinstance(base, dist.ImproperUniform),
        "scaled": message["scale"] is not None,
        "subsampled": any("subsampled" in trace.get(f.name, ()) for f in message["cond_indep_stack"]),
        "open_bounds": _open_bounds(fn),
        "joint": _joint(fn),
        "states": None if message["is_observed"] else _states(fn),
        "footprint": largest
        + math.prod(shape) * (1 if base.event_dim else max(largest // math.prod(base.batch_shape), 1)),
    }


def conditionals(trace: Trace) -> dict[tuple[str, str], Any]:
    """All that the sites' laws are made of, given the values at the sample sites."""
    parts: dict[tuple[str, str], Any] = {}
    for name, message in trace.items():
        if message["type"] == "deterministic" and hasattr(message["value"], "shape"):
            parts[name, "law"] = message["value"]
        elif message["type"] == "sample":
            parts[name, "law"], parts[name, "mask"] = unwrap(message["fn"])
            parts[name, "scale"] = message["scale"]
            if not is_factor(message):
                parts[name, "low"], parts[name, "high"] = bounds(message["fn"])
    return parts


def placeholders(sites: Iterable[Site]) -> dict[str, jax.ShapeDtypeStruct]:
    """Abstract values for the sample sites."""
    return {
        s.name: jax.ShapeDtypeStruct(s.shape, np.dtype(int if s.discrete else float))
        for s in sites
        if s.sampled
    }


def read_sites(call: Callable[[], Any], data: Sequence[str]) -> dict[str, Site]:
    """The sites of ``call()`` in program order. ``data`` names sites that are data even if unobserved."""
    fields: dict[str, dict[str, Any]] = {}

    def look() -> None:
        trace = run(call, {})
        for name, message in trace.items():
            if message["type"] in ("sample", "param") or (
                message["type"] == "deterministic" and hasattr(message["value"], "shape")
            ):
                fields[name] = _describe(message, trace, data)
            elif message["type"] == "mutable":
                raise ModelError(
                    f"Site {name!r} is mutable state. Pass it to the model as an argument instead."
                )

    jax.make_jaxpr(look)()
    draft = [Site(**site, parents=frozenset()) for site in fields.values()]

    def flow_to(outputs: Callable[[Trace], Any], sources: Iterable[Site]) -> Dependence:
        def function(arrays: dict[Any, Any]) -> Any:
            values = dict(arrays)
            return outputs(run(call, values, key=values.pop(_KEY)))

        return Dependence(function, placeholders(sources) | {_KEY: np.zeros(2, np.uint32)})

    flow = flow_to(conditionals, draft)
    observations = flow_to(
        lambda trace: {
            name: message["value"] for name, message in trace.items() if message.get("is_observed")
        },
        [site for site in draft if not site.observed],
    )
    sites = {}
    for site in draft:
        name, parents = site.name, flow.inputs((site.name, "law"), (site.name, "mask"))
        behind = observations.inputs(name) if site.sampled and site.observed else frozenset()
        if site.sampled:
            fields[name] |= {
                "moving_bounds": (bool(flow.inputs((name, "low"))), bool(flow.inputs((name, "high")))),
                "moving_mask": site.masked and bool(flow.inputs((name, "mask"))),
                "derived_observation": bool(behind),
            }
        sites[name] = Site(**fields[name], parents=parents - {_KEY}, noisy=_KEY in parents | behind)
    return sites
