"""When are two computations the same? A digest of each output, made of all that it is computed from.

Names, dead code and the order of independent steps do not count. Code that cannot be seen into, such as a
callback's, leaves no mark, so equal digests show equal values only for a jaxpr that is not ``is_opaque``.
"""

import dataclasses
import enum
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ts_ppl._jax.jaxprs import CALLS, Scan, bodies, interpret, is_jaxpr

_CALLBACKS = frozenset(["pure_callback", "io_callback", "buffer_callback", "ffi_call"])
# The folders of installed packages, and this one's.
_LIBRARIES = tuple(f"{Path(file).parents[1]}{os.sep}" for file in (jax.__file__, __file__))
UFUNC = "ts_ppl ufunc "  # starts the name of a jitted function whose only callback is the ufunc named next


def digest(*parts: Any) -> str:
    """Of numbers, text, arrays, classes, pytree structures, and containers of these."""
    return hashlib.blake2b(ascii(_plain(parts)).encode(), digest_size=16).hexdigest()


def _plain(value: Any) -> Any:
    """``value`` as something whose text is the same in every process."""
    if type(value) in (str, int, bool, float, type(None)):
        return value
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(part)) for key, part in value.items())
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, enum.Enum | np.dtype | slice | range | str):
        return repr(value)
    if isinstance(value, type):
        return value.__qualname__
    if hasattr(value, "__array__") or isinstance(value, int | float | complex):
        array = np.asarray(value, order="C")
        raw = array.reshape(-1).view(np.uint8).data
        return str(array.dtype), array.shape, hashlib.sha256(raw).hexdigest()
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _plain((value.node_data(), value.children()))
    if dataclasses.is_dataclass(value) and not callable(value):
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        return _plain((type(value), [getattr(value, name) for name in compared]))
    unseen = callable(value) or is_jaxpr(value) or type(value).__repr__ is object.__repr__
    return "" if unseen else repr(value)


def _is_ufunc(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"].startswith(UFUNC)


def is_users_code(body: ClosedJaxpr) -> bool:
    """Was it traced from a function that belongs to no installed package?"""
    source = body.jaxpr.debug_info.func_filename
    return source is not None and not source.startswith(_LIBRARIES)


def _has_users_derivative(equation: JaxprEqn) -> bool:
    is_custom = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return is_custom and is_users_code(bodies(equation)[0])


def opaque_equations(traced: ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Those with code that the trace does not show: callbacks, and derivative rules of the user's."""
    for equation in traced.eqns:
        if equation.primitive.name in _CALLBACKS or _has_users_derivative(equation):
            yield equation
        elif not _is_ufunc(equation):
            for body in bodies(equation):
                yield from opaque_equations(body)


def is_opaque(traced: ClosedJaxpr) -> bool:
    return any(opaque_equations(traced))


def output_digests(
    traced: ClosedJaxpr,
    inputs: Sequence[str],
    special: Callable[[JaxprEqn, list[str]], list[str] | None] = lambda equation, operands: None,
) -> list[str]:
    """A digest of each output, from those of the inputs. ``special`` may take over any equation."""

    # ``depth`` counts the scans that are open, so that the steps of nested scans over one array differ.
    def of(body: ClosedJaxpr, operands: Sequence[str], depth: int) -> list[str]:
        return interpret(body, operands, functools.partial(rule, depth), digest)

    def rule(depth: int, equation: JaxprEqn, operands: list[str]) -> list[str]:
        if (results := special(equation, operands)) is not None:
            return results
        name = equation.primitive.name
        if name in CALLS and not _is_ufunc(equation):
            results = of(bodies(equation)[0], operands, depth)
            return results if name == "jit" else [digest(name, result) for result in results]
        if name == "cond":
            branches = [of(body, operands[1:], depth) for body in bodies(equation)]
            return [digest(operands[0], results) for results in zip(*branches, strict=True)]
        if name == "scan":
            scan = Scan.of(equation)
            fixed, start, scanned = scan.split(operands)
            carry = [digest("carry", depth, i, first) for i, first in enumerate(start)]
            steps = [digest("step", depth, each) for each in scanned]
            results = of(scan.body, [*fixed, *carry, *steps], depth + 1)
            loop = digest(scan.length, scan.reverse, start, results[: scan.num_carried])
            return [digest(loop, min(i, scan.num_carried), result) for i, result in enumerate(results)]
        inner = [of(body, [str(i) for i in range(len(body.in_avals))], depth) for body in bodies(equation)]
        whole = digest(name, equation.params, inner, operands)
        return (
            [whole] if len(equation.outvars) == 1 else [f"{whole}{i}" for i in range(len(equation.outvars))]
        )

    return of(traced, inputs, 0)


def structure_digest(traced: ClosedJaxpr) -> str:
    """Of the whole function of its inputs, their shapes and types included."""
    inputs = [digest(i, aval.shape, str(aval.dtype)) for i, aval in enumerate(traced.in_avals)]
    return digest(inputs, output_digests(traced, inputs))
