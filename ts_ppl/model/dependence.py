"""Which inputs of a traced function reach which outputs. Nothing is compiled or run."""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr_consts


class Dependence:
    """The data flow of ``function``, which maps a dict of arrays to a dict of pytrees."""

    def __init__(self, function: Callable[[dict[Any, Any]], Mapping[Any, Any]], inputs: Mapping[Any, Any]):
        self._inputs = list(inputs)
        self._outputs: list[Hashable] = []
        self._trees: dict[Hashable, Any] = {}

        def flat(*arrays: Any) -> list[Any]:
            trees = function(dict(zip(self._inputs, arrays, strict=True)))
            pairs = [(label, leaf) for label, tree in trees.items() for leaf in jax.tree.leaves(tree)]
            self._trees = dict(trees)
            self._outputs = [label for label, _ in pairs]
            return [leaf for _, leaf in pairs]

        with jax.enable_x64(True):
            self._traced = jax.make_jaxpr(flat)(*inputs.values())

    def _live(self, labels: tuple[Hashable, ...]) -> tuple[Any, list[bool], list[bool]]:
        wanted = set(labels)
        with jax.enable_x64(True):
            return dce_jaxpr_consts(self._traced.jaxpr, [label in wanted for label in self._outputs])

    def inputs(self, *labels: Hashable) -> frozenset[str]:
        """The inputs that the labelled outputs are computed from."""
        return frozenset(name for name, used in zip(self._inputs, self._live(labels)[2], strict=True) if used)

    def constants(self, *labels: Hashable) -> list[np.ndarray]:
        """The arrays from outside the function that the labelled outputs are computed from."""
        jaxpr, used, _ = self._live(labels)
        live = [value for value, is_live in zip(self._traced.consts, used, strict=True) if is_live]
        return [_host(value) for value in (*live, *_embedded(jaxpr))]

    def digest(self, *labels: Hashable) -> str:
        """A hash of how the labelled outputs (by default, all) are computed, constants included."""
        labels = labels or tuple(self._trees)
        structure = _static_parts(jax.tree.structure([(label, self._trees.get(label)) for label in labels]))
        text = re.sub(r"0x[0-9a-f]+", "", str(self._live(labels)[0])) + structure
        digest = hashlib.sha256(text.encode())
        for constant in self.constants(*labels):
            digest.update(np.ascontiguousarray(constant).data)
        return digest.hexdigest()


def _host(value: Any) -> np.ndarray:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def _embedded(jaxpr: Jaxpr) -> Iterator[Any]:
    """Constants that are written into a jaxpr, or into one that it calls."""
    operands = [*(operand for equation in jaxpr.eqns for operand in equation.invars), *jaxpr.outvars]
    yield from (operand.val for operand in operands if isinstance(operand, Literal))
    for equation in jaxpr.eqns:
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if isinstance(parameter, ClosedJaxpr):
                yield from parameter.consts
        for inner in jaxprs_in_params(equation.params):
            yield from _embedded(inner)


def _static_parts(tree: Any) -> str:
    """The classes and settings in a pytree's structure, such as distributions and their transforms."""
    kind, settings = tree.node_data() or (None, None)
    plain = [s for s in jax.tree.leaves(settings) if isinstance(s, str | int | float)]
    return f"{getattr(kind, '__qualname__', '')}{plain}({','.join(map(_static_parts, tree.children()))})"
