"""Evaluates a few entries of a jaxpr's outputs at a time, while its inputs are being filled in.

What does not read those inputs is computed once. Any other entry is computed from just the entries that it
reads, and a scan keeps its place between calls. So a pass along all the outputs costs one evaluation.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ts_ppl._jax.entries import Labelled, constant, move, moved_operands, separate_axes, with_labels
from ts_ppl._jax.jaxprs import CALLS, ELEMENTWISE, Scan, bodies, execute, interpret

_MOST_LOOKUPS, _DEEPEST = 2000, 100


def step_labels(traced: ClosedJaxpr, arguments: Sequence[Labelled]) -> tuple[list[Any], list[Any]]:
    """The outputs' labels if a scan has to finish each step before it begins the next; and for each scan,
    in the order in which it takes its steps, the largest label that they have read so far."""
    reached = []

    def rule(equation: JaxprEqn, operands: list[Labelled]) -> list[Labelled]:
        if equation.primitive.name in CALLS:
            return interpret(bodies(equation)[0], operands, rule, constant)
        if equation.primitive.name != "scan":
            return with_labels(equation, operands)
        scan = Scan.of(equation)
        fixed, start, scanned = scan.split(operands)

        def step(state: Any, rows: list[Labelled]) -> Any:
            carry, before = state
            results = interpret(scan.body, [*fixed, *carry, *rows], with_labels, constant)
            after = functools.reduce(jnp.maximum, [r.labels.max(initial=0.0) for r in results], before)
            outputs = [Labelled(value, jnp.maximum(labels, before)) for value, labels in results]
            return (results[: scan.num_carried], after), (outputs[scan.num_carried :], after)

        (last, end), (stacked, each) = jax.lax.scan(step, (start, 0.0), scanned, scan.length, scan.reverse)
        reached.append(each[::-1] if scan.reverse else each)
        return [*(Labelled(value, jnp.maximum(labels, end)) for value, labels in last), *stacked]

    return [output.labels for output in interpret(traced, arguments, rule, constant)], reached


@dataclass(frozen=True, eq=False)
class _Operation:
    """An equation that reads an open input.

    Attributes:
        origins: If it only moves entries: for each result, the position of each among those of the open
            operands, counted from one; and the result without them.
    """

    equation: JaxprEqn
    operands: list[Any]
    origins: list[tuple[Any, Any]]


@dataclass(frozen=True, eq=False)
class _Open:
    """An array that is not known in advance: a result of an operation, or an input if there is none."""

    shape: tuple[int, ...]
    number: int
    operation: _Operation | None = None
    depth: int = 0


def _is_open(value: Any) -> bool:
    return isinstance(value, _Open)


def _origins(equation: JaxprEqn, operands: list[Any]) -> list[tuple[Any, Any]]:
    moved = moved_operands(equation)
    if not moved or any(_is_open(operand) and i not in moved for i, operand in enumerate(operands)):
        return []
    positions, known, start = list(operands), list(operands), 1
    for i in moved:
        aval = equation.invars[i].aval
        positions[i] = jnp.zeros(aval.shape, int)
        if _is_open(operands[i]):
            positions[i] = jnp.arange(start, start := start + aval.size).reshape(aval.shape)
            known[i] = jnp.zeros(aval.shape, aval.dtype)
    return list(zip(move(equation, positions), execute(equation, known), strict=True))


def _is_aligned(equation: JaxprEqn) -> bool:
    shape = equation.outvars[0].aval.shape
    return equation.primitive.name in ELEMENTWISE and all(
        a.aval.shape in (shape, ()) for a in equation.invars
    )


class Progress(NamedTuple):
    """How far a scan has come: the number of steps that are final, and its results so far."""

    done: Any
    results: list[Any]


class Incremental:
    """A jaxpr of which the ``arguments`` that are None are open. Their values come later, and may change."""

    def __init__(self, traced: ClosedJaxpr, arguments: Sequence[Any]):
        self._operations: list[_Operation] = []
        self._scans: list[_Operation | None] = []  # as ``step_labels`` counts them
        avals = traced.in_avals
        inputs = [_Open(avals[i].shape, i) if value is None else value for i, value in enumerate(arguments)]
        self.outputs = interpret(traced, inputs, self._rule)

    def _rule(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if equation.primitive.name in CALLS:
            return interpret(bodies(equation)[0], operands, self._rule)
        depths = [operand.depth for operand in operands if _is_open(operand)]
        operation = _Operation(equation, operands, _origins(equation, operands)) if depths else None
        if equation.primitive.name == "scan":
            self._scans.append(operation)
        if operation is None:
            return execute(equation, operands)
        self._operations.append(operation)
        return [_Open(v.aval.shape, i, operation, max(depths) + 1) for i, v in enumerate(equation.outvars)]

    @property
    def is_compact(self) -> bool:
        """False for a long Python loop, whose entries would be looked up along too many paths."""
        paths: dict[Any, set[int]] = defaultdict(set)
        for output in filter(_is_open, self.outputs):
            paths[output.operation].add(id(output))
        for operation in reversed(self._operations):
            own = paths[operation]
            if len(own) > _MOST_LOOKUPS:
                return False
            for i, operand in enumerate(operation.operands):
                if _is_open(operand):
                    same = _is_aligned(operation.equation)
                    paths[operand.operation] |= own if same else {hash((p, operation, i)) for p in own}
        deep = any(output.depth > _DEEPEST for output in filter(_is_open, self.outputs))
        return not deep and sum(map(len, paths.values())) <= _MOST_LOOKUPS

    def start(self) -> list[Progress | None]:
        def zeros(scan: _Operation) -> list[Any]:
            return [jnp.zeros(variable.aval.shape, variable.aval.dtype) for variable in scan.equation.outvars]

        return [Progress(0, zeros(scan)) if scan else None for scan in self._scans]

    def advance(
        self, inputs: Sequence[Any], progress: Sequence[Progress | None], done: Sequence[Any]
    ) -> "Snapshot":
        """The arrays at these ``inputs``, which make the first ``done`` steps of each scan final."""
        snapshot = Snapshot(inputs, dict.fromkeys(range(len(self._scans))))
        for number, (scan, before, count) in enumerate(zip(self._scans, progress, done, strict=True)):
            if scan and before:
                snapshot.progress[number] = after = _advanced(scan, snapshot, before, count)
                snapshot.known[scan] = after.results
        return snapshot


def _advanced(operation: _Operation, snapshot: "Snapshot", before: Progress, done: Any) -> Progress:
    """The step after the final ones is taken too, as its outputs may read less than its carry does."""
    scan = Scan.of(operation.equation)
    fixed, start, scanned = scan.split(operation.operands)
    fixed, start = list(map(snapshot.whole, fixed)), list(map(snapshot.whole, start))

    def step(count: Any, results: list[Any]) -> list[Any]:
        inner, row = snapshot.copy(), scan.length - 1 - count if scan.reverse else count
        carry = [jnp.where(count == 0, first, now) for first, now in zip(start, results, strict=False)]
        new = interpret(scan.body, [*fixed, *carry, *(inner.row(array, 0, row)[0] for array in scanned)])
        stacks = zip(results[len(carry) :], new[len(carry) :], strict=True)
        return [
            *(jnp.where(count < done, after, now) for now, after in zip(carry, new, strict=False)),
            *(jax.lax.dynamic_update_index_in_dim(stack, output, row, 0) for stack, output in stacks),
        ]

    return Progress(
        done, jax.lax.fori_loop(before.done, jnp.minimum(done + 1, scan.length), step, before.results)
    )


def row_positions(shape: tuple[int, ...], axis: int, row: Any) -> Any:
    """The flat positions of one row along an axis, which stays, with a length of one."""
    stride = math.prod(shape[axis + 1 :])
    first = np.arange(math.prod(shape[:axis]))[:, None] * shape[axis] * stride + np.arange(stride)
    return first.reshape(*shape[:axis], 1, *shape[axis + 1 :]) + row * stride


@dataclass
class Snapshot:
    """Reads the arrays of an ``Incremental`` at one state of its inputs."""

    inputs: Sequence[Any]
    progress: dict[int, Progress | None]
    known: dict[_Operation, list[Any]] = field(default_factory=dict)
    _looked_up: dict[tuple[_Open, int], tuple[Any, Any]] = field(default_factory=dict)

    def copy(self) -> "Snapshot":
        """For use inside a loop, whose traced values must not outlive it."""
        return Snapshot(self.inputs, self.progress, dict(self.known))

    def whole(self, array: Any) -> Any:
        if not _is_open(array):
            return array
        if (operation := array.operation) is None:
            return self.inputs[array.number]
        if operation not in self.known:
            self.known[operation] = execute(operation.equation, list(map(self.whole, operation.operands)))
        return self.known[operation][array.number]

    def row(self, array: Any, axis: int, row: Any) -> Any:
        """One row along an axis, which stays, with a length of one."""
        if self._is_at_hand(array):
            return jax.lax.dynamic_slice_in_dim(self.whole(array), row, 1, axis)
        positions = row_positions(array.shape, axis, row)
        return self._entries(array, positions.ravel()).reshape(positions.shape)

    def _is_at_hand(self, array: Any) -> bool:
        return not _is_open(array) or array.operation is None or array.operation in self.known

    def _entries(self, array: Any, positions: Any) -> Any:
        """At a vector of flat positions."""
        if self._is_at_hand(array) or math.prod(array.shape) <= len(positions):
            return jnp.ravel(self.whole(array)).at[positions].get(mode="clip", wrap_negative_indices=False)
        if (key := (array, id(positions))) not in self._looked_up:
            self._looked_up[key] = self._computed(array, positions), positions  # which keeps their id taken
        return self._looked_up[key][0]

    def _computed(self, array: _Open, positions: Any) -> Any:
        assert array.operation is not None
        equation, operands = array.operation.equation, array.operation.operands
        if array.operation.origins:
            origins, values = (self._entries(a, positions) for a in array.operation.origins[array.number])
            for operand in filter(_is_open, operands):
                if size := math.prod(operand.shape):
                    moved = self._entries(operand, jnp.clip(origins - 1, 0, size - 1))
                    values, origins = jnp.where(origins > 0, moved, values), origins - size
            return values
        if _is_aligned(equation):
            pairs = zip(operands, equation.invars, strict=True)
            parts = [self._entries(x, positions) if atom.aval.shape else self.whole(x) for x, atom in pairs]
            return execute(equation, parts)[0]
        if separate := separate_axes(equation):
            return self._from_slabs(array, positions, separate)
        return self._entries(self.whole(array), positions)

    def _from_slabs(self, array: _Open, positions: Any, separate: dict[tuple[int, int], int]) -> Any:
        """Runs the operation for each entry, on operands that are cut to it along the separate axes."""
        assert array.operation is not None
        equation, coordinates = array.operation.equation, jnp.unravel_index(positions, array.shape)
        slabs, mapped = [], []
        for i, (operand, atom) in enumerate(zip(array.operation.operands, equation.invars, strict=True)):
            shape = atom.aval.shape
            cut = [axis for axis in range(len(shape)) if (i, axis) in separate]
            mapped.append(0 if cut else None)
            if not cut:
                slabs.append(self.whole(operand))
                continue
            slab = tuple(1 if axis in cut else size for axis, size in enumerate(shape))
            within = np.ravel_multi_index(tuple(np.indices(slab)), shape).ravel()
            first: Any = sum(coordinates[separate[i, axis]] * math.prod(shape[axis + 1 :]) for axis in cut)
            slabs.append(self._entries(operand, (first[:, None] + within).ravel()).reshape(-1, *slab))
        results = jax.vmap(lambda *parts: execute(equation, parts)[array.number], mapped)(*slabs)
        inside = (0 if axis in separate.values() else index for axis, index in enumerate(coordinates))
        return results[np.arange(len(positions)), *inside]
