"""A function as it was when it was traced.

JAX's own caches go by a function's identity. They compile an equal lambda again, and miss a change to a
variable that a function reads. What is traced here is compared by what it computes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from ts_ppl._jax.identity import digest, is_opaque, is_users_code, structure_digest
from ts_ppl._jax.jaxprs import bodies, equations, interpret, rewrite

# Part of the key of JAX's caches of traces, so that a new number makes it run the user's functions again.
_generation = jax.make_user_context(0)
_generations = [0]


def current_traces() -> Any:
    """The context in which to trace the user's code."""
    return _generation(_generations[0])


def forget_traces(traced: ClosedJaxpr) -> bool:
    """If it has a loop body or a jitted function of the user's: make JAX trace those anew, and say so.

    JAX knows such a function by its identity, and would miss a change to a global that it reads.
    """
    remembered = any(is_users_code(body) for equation in equations(traced) for body in bodies(equation))
    _generations[0] += remembered
    return remembered


def _copied(constant: Any) -> Any:
    return constant if isinstance(constant, jax.Array) or not np.ndim(constant) else np.array(constant)


def lift_constants(traced: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """The jaxpr with the arrays that it encloses as its first inputs; and copies of those arrays."""
    lifted, kept = {}, {}
    for variable, value in zip(traced.jaxpr.constvars, traced.consts, strict=True):
        if isinstance(value, jax.core.Tracer):
            lifted[variable] = value
        elif variable.aval.weak_type or jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key):
            kept[variable] = value  # NumPy has no such types
        else:
            (lifted if variable.aval.ndim else kept)[variable] = np.array(value)
    jaxpr = traced.jaxpr.replace(constvars=list(kept), invars=[*lifted, *traced.jaxpr.invars])
    # A jitted function keeps its own constants.
    return rewrite(ClosedJaxpr(jaxpr, list(kept.values())), constant=_copied), list(lifted.values())


def with_constants(traced: ClosedJaxpr, constants: list[Any]) -> ClosedJaxpr:
    """The inverse of ``lift_constants``."""
    jaxpr, count = traced.jaxpr, len(constants)
    jaxpr = jaxpr.replace(constvars=[*jaxpr.constvars, *jaxpr.invars[:count]], invars=jaxpr.invars[count:])
    return ClosedJaxpr(jaxpr, [*traced.consts, *constants])


@dataclass(frozen=True, eq=False)
class Computation:
    """A jaxpr of constants and arguments. Equal ones compute the same; an opaque one equals only itself."""

    jaxpr: ClosedJaxpr
    results: Any  # their pytree structure
    arguments: Any
    _unique: object = field(default_factory=object)

    @cached_property
    def digest(self) -> str:
        return digest(structure_digest(self.jaxpr), self.arguments, self.results)

    @cached_property
    def _identity(self) -> Any:
        return self._unique if is_opaque(self.jaxpr) else self.digest

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._identity == other._identity


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Traced:
    """A frozen function of fixed shapes. As an argument of ``jax.jit``, other constants compile nothing."""

    computation: Computation
    constants: tuple[Any, ...]

    def __call__(self, *arguments: Any) -> Any:
        jaxpr = self.computation.jaxpr
        avals = jaxpr.in_avals[len(self.constants) :]
        leaves = self.computation.arguments.flatten_up_to(arguments)
        leaves = [jnp.asarray(leaf, aval.dtype) for leaf, aval in zip(leaves, avals, strict=True)]
        if (shapes := [leaf.shape for leaf in leaves]) != (expected := [aval.shape for aval in avals]):
            raise TypeError(f"The function was traced for the shapes {expected}, not {shapes}.")
        return self.computation.results.unflatten(interpret(jaxpr, [*self.constants, *leaves]))

    @cached_property
    def _identity(self) -> tuple[Computation, str]:
        return self.computation, digest(self.constants)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._identity == other._identity

    def tree_flatten(self) -> tuple[tuple[Any, ...], Computation]:
        return self.constants, self.computation

    @classmethod
    def tree_unflatten(cls, computation: Computation, constants: Any) -> "Traced":
        return cls(computation, tuple(constants))


def trace(function: Callable[..., Any], *examples: Any) -> Traced:
    """``function`` as it is now, for pytrees of the shapes and types of ``examples``.

    They may be arrays or ``jax.ShapeDtypeStruct``s. Call this, and the result, under ``jax.enable_x64(True)``
    for double precision. Raises whatever the function raises on abstract values.
    """

    def run() -> tuple[ClosedJaxpr, Any]:
        with current_traces():  # of a new function each time, or JAX would remember its last trace
            return jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)

    traced, results = run()
    if forget_traces(traced):
        traced, results = run()
    jaxpr, constants = lift_constants(traced)
    computation = Computation(jaxpr, jax.tree.structure(results), jax.tree.structure(examples))
    return Traced(computation, tuple(constants))
