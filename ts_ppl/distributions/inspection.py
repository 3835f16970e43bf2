"""What a distribution is made of: its classes, its parameters, and any code of the user's."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ts_ppl._jax.identity import is_opaque
from ts_ppl._jax.tracing import Traced, trace
from ts_ppl.distributions.black_box import BlackBox, boxes_in
from ts_ppl.distributions.numpyro_censored import accurate, visible
from ts_ppl.distributions.quantiles import quantile, quantile_cost
from ts_ppl.distributions.sampling import sample
from ts_ppl.distributions.traced import Shape, Static, TracedDistribution
from ts_ppl.distributions.wrapping import layers, unwrap

_COMPOSITE = dist.Distribution | Transform | constraints.Constraint
_NUMBERS = np.ndarray | np.generic | int | float | jax.Array | jax.ShapeDtypeStruct
_BOOKKEEPING = {"batch_shape", "event_shape", "validate_args", "inv"}


class Parts(NamedTuple):
    """By a path such as ``base_dist.scale``. Saved files hold the paths and the labels.

    Attributes:
        labels: The classes, and the settings that are not numbers.
        links: ``"log"``, ``"logit"`` or ``"identity"``: what makes each array linear in a typical model.
    """

    labels: dict[str, str]
    arrays: dict[str, Any]
    links: dict[str, str]


def _link(constraint: Any, inherited: str) -> str:
    if isinstance(constraint, constraints.greater_than) or constraint is constraints.simplex:
        return "log"
    return "logit" if constraint is constraints.unit_interval else inherited


def parts_of(root: Any) -> Parts:
    """Of a distribution, without its expansions and masks; or of a plain array."""
    parts = Parts({}, {}, {})

    def add(node: Any, path: str, link: str) -> None:
        prefix = f"{path}." if path else ""
        node = unwrap(node)[0] if isinstance(node, dist.Distribution) else node
        children: dict[Any, Any] = {}
        if isinstance(node, TracedDistribution):
            stored = dict(node.static.labels), node.arrays["parameters"], dict(node.static.links)
            for whole, part in zip(parts, stored, strict=True):
                whole.update({prefix + key: value for key, value in part.items()})
            return
        if isinstance(node, _NUMBERS):
            label, parts.arrays[path or "law"], parts.links[path or "law"] = "numbers", node, link
        elif isinstance(node, _COMPOSITE):
            label = type(node).__name__.lstrip("_")
            # A lazy property is None until something happens to read it.
            children = {
                name.lstrip("_"): value
                for name, value in sorted(vars(node).items())
                if name.lstrip("_") not in _BOOKKEEPING and not (value is None and hasattr(type(node), name))
            }
        elif isinstance(node, list | tuple | dict):
            children = node if isinstance(node, dict) else dict(enumerate(node))
            label = f"items {sorted(map(str, children))}"
        elif node is None or isinstance(node, str):
            label = str(node)
        else:
            label = getattr(node, "__name__", type(node).__name__)
            children = {i: leaf for i, leaf in enumerate(jax.tree.leaves(node)) if leaf is not node}
        parts.labels[f"{prefix}kind"] = label
        for name, child in children.items():
            add(child, f"{prefix}{name}", _link(getattr(node, "arg_constraints", {}).get(name), link))

    add(root, "", "identity")
    return parts


def contents(node: Any) -> Any:
    """Everything in a pytree of distributions, as plain containers that ``digest`` takes."""
    if isinstance(node, Traced):
        return node.computation.digest, node.constants
    if isinstance(node, _COMPOSITE):
        return type(node), contents(vars(node))
    if isinstance(node, dict):
        return {key: contents(value) for key, value in node.items()}
    return [contents(value) for value in node] if isinstance(node, list | tuple) else node


def has_valid_arguments(fn: dist.Distribution) -> Any:
    if isinstance(fn, TracedDistribution):
        return jnp.all(fn.arrays["valid"])
    return jnp.array([
        jnp.all(constraint(value))
        for layer in layers(fn)
        for name, constraint in layer.arg_constraints.items()
        if not constraints.is_dependent(constraint) and (value := vars(layer).get(name)) is not None
    ]).all()  # fmt: skip


def is_regular(fn: dist.Distribution) -> Any:
    """Is the Fisher information finite, as far as the family can tell by its attribute ``regular``?"""
    if isinstance(fn, TracedDistribution):
        return jnp.all(fn.arrays["regular"])
    return jnp.array([jnp.all(getattr(layer, "regular", True)) for layer in layers(fn)]).all()


@functools.cache
def _kept_attributes(family: Any) -> frozenset[str]:
    """Those that survive a pytree's round trip, or that the class can supply again."""
    return frozenset([*family.gather_pytree_data_fields(), *family.gather_pytree_aux_fields(), *dir(family)])


def is_built_in(node: Any) -> bool:
    """Is it all NumPyro's code or ours, which a pytree keeps whole and no variable of the user's reaches?"""
    if isinstance(node, BlackBox):
        return True
    if isinstance(node, list | tuple | dict):
        return all(map(is_built_in, node.values() if isinstance(node, dict) else node))
    if not isinstance(node, _COMPOSITE):
        return isinstance(node, int | float | str | weakref.ref | None) or hasattr(node, "__array__")
    if type(node).__module__.partition(".")[0] not in ("numpyro", "ts_ppl"):
        return False
    family: Any = type(node)
    if isinstance(node, dist.Distribution) and not vars(node).keys() <= _kept_attributes(family):
        return False
    return is_built_in(vars(node))


def hides_code(fn: dist.Distribution) -> bool:
    """Does a built-in or traced distribution run code of the user's that no trace shows?"""
    if not isinstance(fn, TracedDistribution):
        return bool(boxes_in(fn))
    traces = (traced for by_shape in fn.methods.values() for traced in by_shape.values())
    return fn.static.support is not None or any(is_opaque(traced.computation.jaxpr) for traced in traces)


def freeze(fn: dist.Distribution, shape: Shape, dtype: Any) -> TracedDistribution:
    """``fn`` as it is now, for a site whose values have this shape and type."""
    parts, methods, failures = parts_of(fn), {}, {}
    shapes = dict.fromkeys([shape, fn.shape()])

    def add(name: str, method: Callable[[Any, Shape, Any], Any], examples: dict[Shape, Any]) -> None:
        try:  # on copies, in which no lazy property keeps a value of another trace
            methods[name] = {
                size: trace(lambda argument, size=size: method(copy.copy(fn), size, argument), example)
                for size, example in examples.items()
            }
        except Exception as failure:  # it matters only to the calls that need this method
            failures[name] = failure

    def draw(base: dist.Distribution, size: Shape, key: Any) -> Any:
        return sample(base.expand(size[: len(size) - base.event_dim]), base, key)

    values = {size: jax.ShapeDtypeStruct(size, dtype) for size in shapes}
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    add("log_prob", lambda base, _, value: accurate(base).log_prob(value), values)
    add("sample", draw, dict.fromkeys(shapes, key))
    if isinstance(fn, dist.IntervalCensoredDistribution):
        add("visible", lambda base, _, value: visible(base, value), values)
    cost = None
    with contextlib.suppress(Exception):  # then whole samples are drawn
        cost = quantile_cost(copy.copy(fn))
    if cost:
        levels = {fn.shape(): jax.ShapeDtypeStruct(fn.shape(), float)}
        add("icdf", lambda base, _, level: quantile(base, level), levels)
    support, known = fn.support, is_built_in(fn.support)
    arrays = {"parameters": parts.arrays, "support": support if known else None}
    arrays |= {"valid": has_valid_arguments(fn), "regular": is_regular(fn)}
    labels, links, cost = tuple(parts.labels.items()), tuple(parts.links.items()), "icdf" in methods and cost
    static = Static(fn.batch_shape, labels, links, cost or None, failures, None if known else support)
    return TracedDistribution(methods, arrays, static, fn.event_shape)
