"""What each JAX operation needs in order to give the right rows when its operands are padded.

A padded array holds its true rows first, and then repeats the last of them. Most operations keep that form by
themselves. Sums have to skip the repeats, and operations that tell rows apart have to restore them.
"""

import math
from collections.abc import Sequence
from typing import Any

from ts_ppl._jax.jaxprs import ELEMENTWISE

# For each axis of an array, the number of the ragged length that it follows; None if it is fixed.
Axes = tuple[int | None, ...]


class SizeMatters(Exception):
    """Padding could change the result."""


# The last row's repeats change neither an extreme nor the place where it first occurs.
_EXTREMES = frozenset(["argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"])
_UNAFFECTED = ELEMENTWISE | _EXTREMES | {"broadcast_in_dim", "device_put", "squeeze", "stack", "transpose"}
_RUNNING = frozenset(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"])
_ALONG = {"rev": "dimensions", "sort": "dimension", "split": "axis", "unstack": "axis"}
_NEUTRAL = {"reduce_sum": 0, "reduce_prod": 1}
# These settings restate the shapes, which are compared anyway.
SHAPE_SETTINGS = frozenset(["length", "limit_indices", "new_sizes", "shape", "slice_sizes"])


def _ragged(axes: Axes, among: Any) -> list[int]:
    return [i for i in (among if isinstance(among, Sequence) else [among]) if axes[i] is not None]


def _runs(shape: tuple[int, ...], axes: Axes) -> list[Any]:
    """The ragged axes, and the number of entries that the fixed axes between them hold."""
    marks = _ragged(axes, range(len(axes)))
    between = zip([-1, *marks], [*marks, len(axes)], strict=True)
    return [*((shape[i], axes[i]) for i in marks), *(math.prod(shape[a + 1 : b]) for a, b in between)]


def _keeps_form(equation: Any, operands: list[Axes], result: Axes) -> bool:
    name, settings, first = equation.primitive.name, equation.params, operands[0]
    shape = equation.invars[0].aval.shape
    if name in _ALONG:
        return not _ragged(first, settings[_ALONG[name]])
    if name == "concatenate":
        return not any(_ragged(axes, settings["dimension"]) for axes in operands[:-1])
    if name == "reshape":
        return not settings["dimensions"] and _runs(shape, first) == _runs(settings["new_sizes"], result)
    if name == "pad":
        return not any(any(settings["padding_config"][i]) for i in _ragged(first, range(len(first))))
    if name in ("cholesky", "triangular_solve"):
        return not _ragged(first, [-2, -1])
    if name == "bitcast_convert_type":
        return first == result
    # An index past the true rows finds a repeat of the last one, which is where JAX would have clipped it to.
    if name == "dynamic_slice":
        sizes = zip(first, result, settings["slice_sizes"], shape, strict=True)
        return all(
            (k == own and (k is None or size == full)) or (own is None and size == 1)
            for k, own, size, full in sizes
        )
    if name == "gather":
        numbers = settings["dimension_numbers"]
        kept = [
            i
            for i in range(len(first))
            if i not in numbers.operand_batching_dims + numbers.collapsed_slice_dims
        ]
        return (
            (settings["mode"].name != "FILL_OR_DROP" or not _ragged(first, numbers.collapsed_slice_dims))
            and all(
                settings["slice_sizes"][i] == shape[i] and i not in numbers.start_index_map
                for i in _ragged(first, kept)
            )
            and [first[i] for i in kept] == [result[i] for i in numbers.offset_dims]
        )
    return name in _UNAFFECTED


def treatment(
    equation: Any, operands: list[Axes], result: Axes
) -> tuple[list[tuple[int, int, int]], list[int]]:
    """The fills ``(operand, axis, value)`` to make beforehand, and the result's axes to pad afresh."""
    name, settings = equation.primitive.name, equation.params
    if name in _NEUTRAL:
        return [(0, axis, _NEUTRAL[name]) for axis in _ragged(operands[0], settings["axes"])], []
    if name == "dot_general":
        summed = settings["dimension_numbers"][0]
        return [(i, axis, 0) for i in (0, 1) for axis in _ragged(operands[i], summed[i])], []
    if name == "iota":
        return [], _ragged(result, settings["dimension"])
    if name in _RUNNING and not (settings["reverse"] and _ragged(result, settings["axis"])):
        return [], _ragged(result, settings["axis"])
    if name == "slice":
        axes, shape, steps = (
            _ragged(result, range(len(result))),
            equation.invars[0].aval.shape,
            settings["strides"],
        )
        if all(operands[0][i] in (None, result[i]) and (not steps or steps[i] == 1) for i in axes):
            return [], [i for i in axes if operands[0][i] is None or settings["limit_indices"][i] < shape[i]]
    elif operands and _keeps_form(equation, operands, result):
        return [], []
    raise SizeMatters(name)
