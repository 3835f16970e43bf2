"""A distribution with the user's own code in it, frozen as traces of its methods."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.batch_util import promote_batch_shape

from ts_ppl._jax.tracing import Traced

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Static:
    """What a traced distribution holds besides arrays.

    Attributes:
        batch_shape: Of the original, before any scan stacked it.
        labels: The classes and settings in the original, by path.
        links: For each of its arrays, by path, the function that makes it linear in a typical model.
        failures: What each method that could not be traced raised.
        support: The support, if its class is the user's, which may be no pytree.
    """

    batch_shape: Shape
    labels: tuple[tuple[str, str], ...]
    links: tuple[tuple[str, str], ...]
    quantile_cost: int | None
    failures: dict[str, Exception] = field(compare=False)
    support: Any = field(compare=False)


class TracedDistribution(dist.Distribution):
    """Does what the original did when it was traced, whatever becomes of its attributes or of globals.

    Attributes:
        methods: By name, then by the shape of a value: that of the original, and that of its whole site.
        arrays: The original's ``parameters`` by path, its ``support``, and whether it is ``valid`` and
            ``regular``.
        steps: A zero, whose shape shows how a scan has stacked the rest.
    """

    pytree_data_fields = ("methods", "arrays", "steps")
    pytree_aux_fields = ("static",)

    def __init__(
        self, methods: dict[str, dict[Shape, Traced]], arrays: dict[str, Any], static: Static, event: Shape
    ):
        self.methods, self.arrays, self.static, self.steps = methods, arrays, static, 0.0
        super().__init__(static.batch_shape, event, validate_args=False)

    @property
    def support(self) -> Any:
        return self.arrays["support"] or self.static.support

    def _traces(self, method: str) -> dict[Shape, Traced]:
        if method in self.static.failures:
            raise self.static.failures[method].with_traceback(None)
        return self.methods[method]

    def _by_step(self) -> "TracedDistribution":
        """With one leading axis of steps, and without those that NumPyro puts after it."""
        added = jnp.ndim(self.steps)
        stacked = jax.tree.map(lambda leaf: leaf.reshape(len(leaf), *leaf.shape[added:]), self)
        dist.Distribution.__init__(stacked, self.static.batch_shape, self.event_shape)
        return stacked

    def apply(self, method: str, value: Any) -> Any:
        """A method of one array, which broadcasts against the batch shape."""
        traces, value = self._traces(method), jnp.asarray(value)
        if jnp.ndim(self.steps):
            value = jnp.broadcast_to(value, np.broadcast_shapes(value.shape, self.shape()))
            axis = value.ndim - len(self.shape())
            return jax.vmap(lambda step, v: step.apply(method, v), (0, axis), axis)(self._by_step(), value)
        if value.shape in traces:
            return traces[value.shape](value)
        # The axes along which the original is repeated go to the front, where they are mapped over.
        value = jnp.broadcast_to(value, np.broadcast_shapes(value.shape, self.shape()))
        batch = value.shape[: value.ndim - self.event_dim]
        sizes = (1,) * (len(batch) - len(self.batch_shape)) + self.batch_shape
        order = sorted(range(len(batch)), key=lambda axis: sizes[axis] != 1)
        moved = jnp.moveaxis(value, order, range(len(order)))
        results = jax.vmap(traces[self.shape()])(moved.reshape(-1, *self.shape()))
        results = results.reshape(moved.shape[: len(batch)] + results.shape[1 + len(self.batch_shape) :])
        return jnp.moveaxis(results, range(len(order)), order)

    def log_prob(self, value: Any) -> Any:
        return self.apply("log_prob", value)

    def icdf(self, q: Any) -> Any:
        return self.apply("icdf", q)

    def draw(self, key: Any, shape: Shape) -> Any:
        """One draw of the shape of the original or of its site, with any steps of a scan in front."""
        if not jnp.ndim(self.steps):
            return self._traces("sample")[shape](key)
        keys = jax.random.split(key, shape[0])
        each = (
            shape[1:] if shape[1:] in self._traces("sample") else self.static.batch_shape + self.event_shape
        )
        return jax.vmap(lambda step, key: step.draw(key, each))(self._by_step(), keys).reshape(shape)

    def sample(self, key: Any, sample_shape: Shape = ()) -> Any:
        keys = jax.random.split(key, math.prod(sample_shape))
        return jax.vmap(lambda key: self.draw(key, self.shape()))(keys).reshape(self.shape(sample_shape))


@promote_batch_shape.register
def _stacked(fn: TracedDistribution) -> TracedDistribution:
    stacked = copy.copy(fn)
    dist.Distribution.__init__(stacked, jnp.shape(fn.steps) + fn.static.batch_shape, fn.event_shape)
    return stacked
