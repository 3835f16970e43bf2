"""One row of a batch of distributions, cut from the leaves of its pytree."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.seeds import as_key
from ts_ppl._jax.axes import Dimensions
from ts_ppl._jax.jaxprs import pruned, used_inputs
from ts_ppl.distributions.sampling import sample

LeafAxes = tuple[int | None, ...]  # for each axis of the values, the leaf's axis along it


def draw(base: dist.Distribution, shape: tuple[int, ...], key: Any) -> Any:
    """Independent values of this shape, to which that of ``base`` broadcasts."""
    return sample(base.expand(shape[: len(shape) - base.event_dim]), base, as_key(key))


def leaf_axes(base: dist.Distribution, values: jax.ShapeDtypeStruct) -> list[LeafAxes | None]:
    """How each leaf of an abstract distribution lies along its values; None for one that is not used."""
    leaves, tree = jax.tree.flatten(base)

    def tied(value: Any, key: Any, *leaves: Any) -> list[Any]:
        fn, results = tree.unflatten(leaves), []
        with contextlib.suppress(Exception):  # a distribution may have no density, or no sampler
            results.append(fn.log_prob(value))
        with contextlib.suppress(Exception):
            results.append(value + draw(fn, value.shape, key))
        return results

    traced = pruned(jax.make_jaxpr(tied)(values, np.zeros(2, np.uint32), *leaves))
    dimensions = Dimensions(traced)
    own, _, *others = ([dimensions.root(axis) for axis in axes] for axes in dimensions.inputs)

    def along(axes: list[int], shape: tuple[int, ...]) -> LeafAxes:
        return tuple(
            axes.index(axis) if axes.count(axis) == 1 == own.count(axis) and shape[axes.index(axis)] == size
            else None
            for axis, size in zip(own, values.shape, strict=True)
        )  # fmt: skip

    each = zip(others, leaves, used_inputs(traced)[2:], strict=True)
    return [along(axes, leaf.shape) if used else None for axes, leaf, used in each]


def with_one_row(node: Any, rows: int) -> Any:
    """A distribution whose leaves were cut from so many ``rows`` to one, with its batch shapes to match."""
    if isinstance(node, list | tuple):
        return type(node)(with_one_row(part, rows) for part in node)
    if not isinstance(node, dist.Distribution):
        return node
    shape = tuple(1 if size == rows else size for size in node.batch_shape)
    if type(node) is dist.ExpandedDistribution:
        return with_one_row(node.base_dist, rows).expand(shape)
    node = copy.copy(node)
    for name, part in vars(node).items():
        if isinstance(part, dist.Distribution | list):
            vars(node)[name] = with_one_row(part, rows)
    dist.Distribution.__init__(node, shape, node.event_shape, validate_args=False)
    return node


def can_draw_a_row(
    base: dist.Distribution, shape: tuple[int, ...], axis: int, axes: Sequence[int | None]
) -> bool:
    """Can one row along ``axis`` be drawn from the leaves of ``base``, each cut along its entry of ``axes``?

    Not if another axis is as long, or if the distribution was traced for one shape, as the user's own are.
    """
    leaves, tree = jax.tree.flatten(base)

    def cut(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
        return shape if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])

    def one_row(key: Any, *leaves: Any) -> Any:
        return draw(with_one_row(tree.unflatten(leaves), shape[axis]), cut(shape, axis), key)

    rows = [jax.ShapeDtypeStruct(cut(x.shape, a), x.dtype) for x, a in zip(leaves, axes, strict=True)]
    with contextlib.suppress(Exception):
        traced = jax.make_jaxpr(one_row)(np.zeros(2, np.uint32), *rows)
        left = [
            cut(shape, axis),
            *(x.shape for x, used in zip(rows, used_inputs(traced)[1:], strict=True) if used),
        ]
        return traced.out_avals[0].shape == left[0] and not any(shape[axis] in sizes for sizes in left)
    return False
