"""Which axes of a jaxpr's arrays are one dimension, by what its operations do and not by their lengths."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from ts_ppl._jax.jaxprs import CALLS, ELEMENTWISE, Scan, bodies, interpret

_SAME_SHAPE = ELEMENTWISE | {"bitcast_convert_type", "device_put", "optimization_barrier"}
_SAME_SHAPE |= {"complex", "conj", "imag", "real"}
# These keep their shape, and move or mix the entries along the axes that this setting names.
_ALONG = dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis")
_ALONG |= {"rev": "dimensions", "sort": "dimension"}
_PICKS = ("slice", "dynamic_slice", "gather")
MIXED = "mixed"


class AxisLink(NamedTuple):
    """Axes that an operation treats as one dimension.

    Attributes:
        operands: Pairs of an operand's position and its axis.
        result: The axis of the results; None if the dimension is summed out.
        aligned: Entry ``i`` of the result reads entry ``i`` of these operands, and no other.
    """

    operands: list[tuple[int, int]]
    result: int | None
    aligned: bool = True


def _others(ndim: int, dropped: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if axis not in dropped]


def _part(operand: tuple[int, int], size: int, result: int, kept: int) -> Iterator[AxisLink]:
    """A cut or a longer form of an axis stays its dimension, as with lags, unless little of it is left."""
    if size == kept or (min(size, kept) > 1 and 4 * min(size, kept) >= max(size, kept)):
        yield AxisLink([operand], result, size == kept)


def _reshaped(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[AxisLink]:
    places = {(math.prod(new[:axis]), size): axis for axis, size in enumerate(new)}
    for axis, size in enumerate(old):
        if (place := (math.prod(old[:axis]), size)) in places:
            yield AxisLink([(0, axis)], places[place])


def _multiplied(numbers: Any, shapes: list[tuple[int, ...]]) -> Iterator[AxisLink]:
    summed, batch = numbers
    yield from (AxisLink([(0, a), (1, b)], None, False) for a, b in zip(*summed, strict=True))
    kept = [[(0, a), (1, b)] for a, b in zip(*batch, strict=True)]
    kept += [[(i, axis)] for i in (0, 1) for axis in _others(len(shapes[i]), [*summed[i], *batch[i]])]
    yield from (AxisLink(operands, axis) for axis, operands in enumerate(kept))


def _gathered(params: Any, shape: tuple[int, ...], ndim: int) -> Iterator[AxisLink]:
    numbers = params["dimension_numbers"]
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for axis, result in enumerate(_others(ndim, numbers.offset_dims)):
        yield AxisLink([(1, axis), *([(0, paired[axis])] if axis in paired else [])], result)
    sliced = _others(len(shape), numbers.collapsed_slice_dims + numbers.operand_batching_dims)
    for axis, result in zip(sliced, numbers.offset_dims, strict=True):
        yield from _part((0, axis), shape[axis], result, params["slice_sizes"][axis])


def _scattered(numbers: Any, shape: tuple[int, ...], update: tuple[int, ...]) -> Iterator[AxisLink]:
    windows = _others(len(shape), numbers.inserted_window_dims + numbers.operand_batching_dims)
    yield from (AxisLink([(0, axis)], axis) for axis in range(len(shape)))
    for axis, result in zip(numbers.update_window_dims, windows, strict=True):
        yield from _part((2, axis), update[axis], result, shape[result])


def links(equation: JaxprEqn) -> Iterator[AxisLink]:
    """The dimensions of an operation that runs no jaxpr. Nothing is said of an axis that it does not know."""
    name, params = equation.primitive.name, equation.params
    shapes = [atom.aval.shape for atom in equation.invars]
    if not shapes or not equation.outvars:
        return
    shape, result, every = shapes[0], equation.outvars[0].aval.shape, range(len(shapes))
    if name in _SAME_SHAPE or name in _ALONG:
        along = params[_ALONG[name]] if name in _ALONG else ()
        for axis, size in enumerate(result):
            operands = [(i, axis) for i in every if shapes[i][axis : axis + 1] == (size,)]
            yield AxisLink(operands, axis, axis not in (along if isinstance(along, Sequence) else [along]))
    elif name == "broadcast_in_dim":
        targets = enumerate(params["broadcast_dimensions"])
        yield from (
            AxisLink([(0, axis)], target) for axis, target in targets if shape[axis] == result[target]
        )
    elif name == "transpose":
        yield from (AxisLink([(0, axis)], target) for target, axis in enumerate(params["permutation"]))
    elif name in ("squeeze", "unstack") or "axes" in params:
        dropped = [params["axis"]] if name == "unstack" else params.get("axes", params.get("dimensions"))
        yield from (AxisLink([(0, axis)], target) for target, axis in enumerate(_others(len(shape), dropped)))
    elif name == "stack":
        targets = enumerate(_others(len(result), [params["axis"]]))
        yield from (AxisLink([(i, axis) for i in every], target) for axis, target in targets)
    elif name == "reshape" and not params["dimensions"]:
        yield from _reshaped(shape, result)
    elif name in ("concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "slice", "split", "tile"):
        uses = Counter(map(id, equation.invars))
        for i, axis in itertools.product(every, range(len(result))):
            # Copies end to end, as of a season's effects, are not one for each entry of the result.
            repeats = name == "tile" or (name == "concatenate" and uses[id(equation.invars[i])] > 1)
            if repeats and shapes[i][axis] != result[axis]:
                continue
            moved = name == "pad" and any(params["padding_config"][axis])
            for link in _part((i, axis), shapes[i][axis], axis, result[axis]) if shapes[i] else ():
                yield link._replace(aligned=link.aligned and not moved)
    elif name == "dot_general":
        yield from _multiplied(params["dimension_numbers"], shapes)
    elif name == "gather":
        yield from _gathered(params, shape, len(result))
    elif name.startswith("scatter"):
        yield from _scattered(params["dimension_numbers"], shape, shapes[2])
    elif name in ("cholesky", "triangular_solve"):
        last = len(result) - 1
        solved = [last - 1, last] if name == "cholesky" else [last - 1 if params["left_side"] else last]
        for axis in range(last + 1):
            matrix = [(0, last - 1), (0, last)] if axis in solved else [(0, axis)] * (axis < last - 1)
            yield AxisLink([*matrix, *((i, axis) for i in every[1:])], axis, axis not in solved)
    elif name == "fft":
        first = len(result) - len(params["fft_lengths"])
        yield from (AxisLink([(0, axis)], axis, axis < first) for axis in range(len(result)))
    elif name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        for axis, target in zip(numbers.lhs_spec[2:], numbers.out_spec[2:], strict=True):
            yield from (
                link._replace(aligned=False) for link in _part((0, axis), shape[axis], target, result[target])
            )


def follow_axis(traced: ClosedJaxpr, inputs: Sequence[int | None]) -> list[Any]:
    """Where an axis of the inputs ends up in each output.

    That is an axis whose entry ``i`` reads only their entries ``i``; None if the output reads none of them;
    or ``MIXED``. ``inputs`` holds the axis of each input, or None.
    """

    def joined(*states: Any) -> Any:
        axes = set(states) - {None}
        return MIXED if len(axes) > 1 else next(iter(axes), None)

    def of(body: ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
        return interpret(body, operands, rule, lambda _: None)

    def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if all(state is None for state in operands):
            return [None] * len(equation.outvars)
        if name in CALLS:
            return of(bodies(equation)[0], operands)
        if name == "cond":
            branches = [of(body, operands[1:]) for body in bodies(equation)]
            return [joined(operands[0], *results) for results in zip(*branches, strict=True)]
        if name == "scan":
            return through_scan(Scan.of(equation), operands)
        targets = {
            operand: link.result for link in links(equation) if link.aligned for operand in link.operands
        }
        states = (targets.get((i, axis), MIXED) for i, axis in enumerate(operands) if axis is not None)
        return [joined(*states)] * len(equation.outvars)

    def through_scan(scan: Scan, operands: list[Any]) -> list[Any]:
        # Inside a step, -1 stands for the axis that is scanned over: the value reads this step's entry.
        fixed, carry, scanned = scan.split(operands)
        steps = [axis - 1 if isinstance(axis, int) else axis for axis in scanned]
        while True:
            results = of_step(scan.body, [*fixed, *carry, *steps])
            passed = [
                MIXED if new == -1 else joined(old, new) for old, new in zip(carry, results, strict=False)
            ]
            if carry == (carry := passed):
                return [*carry, *(a + 1 if isinstance(a, int) else a for a in results[scan.num_carried :])]

    def of_step(body: ClosedJaxpr, operands: list[Any]) -> list[Any]:
        inside = of(body, [None if axis == -1 else axis for axis in operands])
        current = of(body, [MIXED if axis == -1 else None for axis in operands])
        return [joined(axis, -1 if reads else None) for axis, reads in zip(inside, current, strict=True)]

    return of(traced, inputs)


class _Axes(NamedTuple):
    """The dimension of each axis; and by dimension, the latest entries of it that were read one by one."""

    dimensions: tuple[int, ...]
    entries: dict[int, frozenset[int]]


class Dimensions:
    """Sorts the axes of a jaxpr's ``inputs`` and ``outputs`` into dimensions.

    Each axis gets a number, and two are one dimension if they have the same ``root``.
    """

    def __init__(self, traced: ClosedJaxpr):
        self._parent: list[int] = []
        self._loops: list[tuple[int, int]] = []  # the dimension and the length of each scan that is open
        inputs = [self._new(aval.ndim) for aval in traced.in_avals]
        self.inputs = [array.dimensions for array in inputs]
        self.outputs = [array.dimensions for array in self._of(traced, inputs)]

    def _new(self, ndim: int) -> _Axes:
        dimensions = range(len(self._parent), len(self._parent) + ndim)
        self._parent += dimensions
        return _Axes(tuple(dimensions), {})

    def root(self, dimension: int) -> int:
        while (parent := self._parent[dimension]) != dimension:
            self._parent[dimension] = dimension = self._parent[parent]
        return dimension

    def join(self, first: int, *others: int) -> None:
        for other in others:
            self._parent[self.root(other)] = self.root(first)

    def _join_arrays(self, *arrays: _Axes) -> _Axes:
        for dimensions in zip(*(array.dimensions for array in arrays), strict=True):
            self.join(*dimensions)
        return arrays[0]

    def _of(self, body: ClosedJaxpr, operands: Sequence[_Axes]) -> list[_Axes]:
        return interpret(body, operands, self._rule, lambda value: self._new(getattr(value, "ndim", 0)))

    def _rule(self, equation: JaxprEqn, operands: list[_Axes]) -> list[_Axes]:
        name = equation.primitive.name
        if name in CALLS:
            return self._of(bodies(equation)[0], operands)
        if name == "cond":
            branches = [self._of(body, operands[1:]) for body in bodies(equation)]
            return [self._join_arrays(*results) for results in zip(*branches, strict=True)]
        if name == "scan":
            return self._scan(Scan.of(equation), operands)
        if name == "while":
            return self._while(equation, operands)
        results = [self._new(variable.aval.ndim) for variable in equation.outvars]
        for link in links(equation):
            axes = [operands[i].dimensions[axis] for i, axis in link.operands]
            if link.result is not None:
                axes += [result.dimensions[link.result] for result in results if result.dimensions]
            self.join(*axes)
        if name == "unstack":
            for i, result in enumerate(results):
                result.entries[operands[0].dimensions[equation.params["axis"]]] = frozenset([i])
        elif results and operands:
            self._follow_entries(equation, operands, results[0])
        return results

    def _scan(self, scan: Scan, operands: list[_Axes]) -> list[_Axes]:
        fixed, carry, scanned = scan.split(operands)
        (steps,) = self._new(1).dimensions
        self.join(steps, *(array.dimensions[0] for array in scanned))
        self._loops.append((steps, scan.length))
        results = self._of(scan.body, [*fixed, *carry, *(_Axes(a.dimensions[1:], {}) for a in scanned)])
        self._loops.pop()
        stacked = [_Axes((steps, *result.dimensions), {}) for result in results[scan.num_carried :]]
        return [*map(self._join_arrays, carry, results), *stacked]

    def _while(self, equation: JaxprEqn, operands: list[_Axes]) -> list[_Axes]:
        """The number of steps is not known. A loop that fills an array is taken to go along all of it."""
        body, carry = equation.params["body_jaxpr"], operands[len(operands) - len(equation.outvars) :]
        lengths = [variable.aval.shape[0] for variable in equation.outvars if variable.aval.ndim]
        self._loops.append((self._new(1).dimensions[0], max(lengths, default=sys.maxsize)))
        results = self._of(body, operands[len(operands) - len(body.in_avals) :])
        self._loops.pop()
        return list(map(self._join_arrays, carry, results))

    def _follow_entries(self, equation: JaxprEqn, operands: list[_Axes], result: _Axes) -> None:
        """A loop goes along a dimension if it reads or writes its entries one at a time."""
        name, params, shape = equation.primitive.name, equation.params, equation.invars[0].aval.shape
        joins = name in ("concatenate", "stack")
        for operand in operands:
            for dimension, entries in operand.entries.items():
                entries |= result.entries.get(dimension, frozenset())
                result.entries[dimension] = entries if joins else frozenset([max(entries)])
        if joins:
            axis = params.get("dimension", params.get("axis"))
            length = equation.outvars[0].aval.shape[axis]
            for dimension, entries in result.entries.items():
                if length > 16 and 2 * len(entries) > length:
                    self.join(dimension, result.dimensions[axis])
        for axis in _single_entries(equation):
            dimension = operands[0].dimensions[axis]
            if name == "slice":
                result.entries[dimension] = frozenset([params["start_indices"][axis]])
            elif self._loops and shape[axis] >= self._loops[-1][1]:
                self.join(self._loops[-1][0], dimension)


def _single_entries(equation: JaxprEqn) -> list[int]:
    """The axes of the first operand of which an operation reads or writes one entry."""
    name, shape = equation.primitive.name, equation.invars[0].aval.shape
    if name.startswith("scatter"):
        return list(equation.params["dimension_numbers"].inserted_window_dims)
    if name == "dynamic_update_slice":
        sizes = equation.invars[1].aval.shape
    elif name in _PICKS:
        sizes = equation.params.get("slice_sizes") or equation.outvars[0].aval.shape
    else:
        return []
    return [axis for axis, size in enumerate(sizes) if size == 1 < shape[axis]]
