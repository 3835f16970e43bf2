"""Refuses flags that would be misread: a missing one counts as true, and so do ``~0`` and ``~1``."""

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.extend.core import JaxprEqn

from ts_ppl._core.enclosed import find_enclosed, is_library
from ts_ppl._core.errors import DataError
from ts_ppl._jax.flow import Sources, dependencies
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.program import Program, site_log_prob
from ts_ppl.model.recording import Arrays, Recording
from ts_ppl.model.sites import read_sites
from ts_ppl.model.tracer import record

_INVERSIONS = frozenset(["UNARY_INVERT", "invert", "bitwise_not", "bitwise_invert"])
_FOR_MISSING = frozenset(
    """bfill combine_first dropna ffill fillna interpolate isfinite isna isnan isnull masked_invalid na_value
    nan_to_num notna notnull""".split()  # noqa: SIM905
)
Columns = Mapping[str, np.ndarray]


def _is_binary(values: np.ndarray) -> bool:
    return values.dtype != bool and bool(((values == 0) | (values == 1)).all())


def _levels(values: np.ndarray) -> tuple[float, float] | None:
    """For flags of which some are missing, the two codes: 0 and 1, or 1 and 2, say."""
    if values.dtype.kind != "f" or not (missing := np.isnan(values)).any():
        return None
    codes = set(np.unique(values[~missing]).tolist())
    return next((pair for pair in [(0.0, 1.0), (1.0, 2.0), (-1.0, 1.0)] if codes <= set(pair)), None)


def _inverted(path: str) -> DataError:
    return DataError(
        f"The model applies ~ to argument {path}, which holds the numbers 0 and 1, and only booleans can be "
        "negated so (~0 is -1 and ~1 is -2). Convert it with .astype(bool), or write == 0."
    )


def _missing(path: str, values: np.ndarray) -> DataError:
    holes = np.argwhere(np.isnan(values))
    return DataError(
        f"Argument {path} has {len(holes)} missing flags (NaN or NA), the first at position "
        f"{holes[0].tolist()}, and the likelihood depends on them. Drop those rows, fill them in, or mask "
        "them in the model."
    )


@functools.lru_cache(maxsize=256)
def _uses(recording: Recording) -> tuple[Sources, Sources]:
    """The inputs whose integers are inverted, and those that are tested for NaN."""
    inverted: set[str] = set()
    tested: set[str] = set()

    def note(equation: JaxprEqn, operands: list[Sources]) -> None:
        name, atoms = equation.primitive.name, equation.invars
        if name == "not" and atoms[0].aval.dtype != bool:
            inverted.update(operands[0])
        elif name == "is_finite" or (name in ("eq", "ne") and atoms[0] is atoms[1]):
            tested.update(operands[0])

    dependencies(recording.jaxpr, [frozenset([path]) for path in recording.paths], note)
    return frozenset(inverted), frozenset(tested)


def _words(model: Callable[..., Any]) -> set[str]:
    """The names and operations in the user's code that the model reaches."""

    def of(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        yield from (dis.opname[operation] for operation in set(code.co_code[::2]))
        for constant in code.co_consts:
            for part in constant if isinstance(constant, tuple) else [constant]:
                yield from of(part) if isinstance(part, CodeType) else [part] * isinstance(part, str)

    functions = [f for _, f in find_enclosed(model, lambda value: isinstance(value, FunctionType))]
    return {word for f in functions if not is_library(f.__module__) for word in of(f.__code__)}


@functools.partial(jax.jit, static_argnums=0)
def _terms(program: Program, inputs: Arrays) -> jax.Array:
    """The log-likelihood of each site, at a point where no parameter drops out."""
    free = program.split(np.random.default_rng(0).uniform(0.1, 0.6, program.num_free))
    trace = program.trace(inputs, free, free=free)
    sites = [site for site in program.of_kind("data", "factor") if site.sampled]
    return jax.numpy.concatenate([site_log_prob(trace[site.name]).ravel() for site in sites])


def _differ(*runs: tuple[Program, Arrays]) -> bool:
    with jax.enable_x64(True), contextlib.suppress(NotImplementedError, ValueError):  # it has no likelihood
        first, second = (_terms(*run) for run in runs)
        return not np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    return False


def _changes_likelihood(model: Callable[..., Any], arguments: Arguments, *variants: Columns) -> bool:
    """Is it another for each of two sets of values, in place of some of the arguments' columns?"""
    try:
        runs = [record(model, arguments.with_columns(columns)) for columns in variants]
    except Exception:
        return False
    if len({recording.value_digest(inputs) for recording, inputs in runs}) == 1:
        return False
    return _differ(*((Program(recording, read_sites(recording, ())), inputs) for recording, inputs in runs))


def require_traced_flags(program: Program, inputs: Arrays) -> None:
    """Raise a DataError if the likelihood depends on missing flags that the model does not look for."""
    for path, values in inputs.items():
        if (codes := _levels(values)) and path not in _uses(program.recording)[1]:
            filled = ({**inputs, path: np.nan_to_num(values, nan=code)} for code in codes)
            if _differ(*((program, each) for each in filled)):
                raise _missing(path, values)


def require_flags(model: Callable[..., Any], arguments: Arguments, recording: Recording) -> None:
    """Raise a DataError for ``~`` on integer flags, and for missing flags that NumPy or pandas reads.

    No trace shows what those two do. So where the model's code leaves room for the mistake, it is run again
    with proper flags.
    """
    columns = arguments.columns()
    binary = {path: v for path, v in columns.items() if v.dtype.kind == "i" and _is_binary(v)}
    for path in binary.keys() & (_uses(recording)[0] if binary else ()):
        raise _inverted(path)
    binary = {path: values for path, values in binary.items() if path not in recording.paths}
    holed = {p: codes for p, v in columns.items() if p not in recording.paths and (codes := _levels(v))}
    words = _words(model) if binary or holed else set()
    for path, values in binary.items() if words & _INVERSIONS else ():
        if _changes_likelihood(model, arguments, {}, {path: values.astype(bool)}):
            raise _inverted(path)
    for path, codes in () if words & _FOR_MISSING else holed.items():
        if _changes_likelihood(
            model, arguments, *({path: np.nan_to_num(columns[path], nan=c)} for c in codes)
        ):
            raise _missing(path, columns[path])


def flag_error(model: Callable[..., Any], arguments: Arguments) -> DataError | None:
    """For a model that has failed: the flags that it would take if they were booleans, if there are any."""
    for path, values in arguments.columns().items():
        if _is_binary(values) or _levels(values) == (0, 1):
            for converted in arguments.with_columns({path: values == 1}).conversions():
                with contextlib.suppress(Exception):
                    record(model, converted)
                    if pd.isna(values).any():
                        return _missing(path, values)
                    return DataError(
                        f"Argument {path} holds the numbers 0 and 1, and the model needs booleans, as for ~. "
                        "Convert it with .astype(bool)."
                    )
    return None
