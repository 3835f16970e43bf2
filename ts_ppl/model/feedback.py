"""Where the supplied data go besides the sites that observe them.

A distribution that reads them, as in ``Normal(phi * y[:-1])``, would be simulated from the observed past. The
jaxpr shows this, entry by entry, for whatever JAX computes. What NumPy computes from an argument or an
enclosed array leaves no trace, so there the model is run again on other values.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.enclosed import find_enclosed, replace_enclosed
from ts_ppl._jax.flow import largest_labels
from ts_ppl._jax.identity import digest
from ts_ppl.model.problem import Problem, observe
from ts_ppl.model.program import Program
from ts_ppl.model.recording import Arrays
from ts_ppl.model.sites import placeholders, read_sites
from ts_ppl.model.tracer import record


class Use(NamedTuple):
    """A source of the observations at ``sites``, and the sites whose distributions or values read it too."""

    source: str
    sites: frozenset[str]
    readers: frozenset[str]


_uses: WeakKeyDictionary[Problem, list[Use]] = WeakKeyDictionary()


def _part(program: Program, name: str) -> str:
    return "base" if program.sites[name].family else "value"


def _is_feedback(problem: Problem, use: Use) -> bool:
    return any(problem.sites[name].kind != "deterministic" for name in use.readers)


def feedback(problem: Problem) -> Use | None:
    """A use of the data by a prior or a sampling distribution, if there is one."""
    uses = _uses_of_data(problem)
    # An offset may enter both an observation and its distribution. What matters is that the data proper do
    # not.
    clean = frozenset().union(*(use.sites for use in uses if not _is_feedback(problem, use)))
    return next((use._replace(sites=use.sites - clean) for use in uses if use.sites - clean), None)


def reads_data(problem: Problem, name: str) -> bool:
    """Is the deterministic site ``name`` computed from the supplied data?"""
    return any(name in use.readers and not _is_feedback(problem, use) for use in _uses_of_data(problem))


def _uses_of_data(problem: Problem) -> list[Use]:
    if problem not in _uses:
        program = problem.program
        supplied = {site: program.inputs_read([site], "supplied") for site in problem.observed}
        shared = program.design_inputs & frozenset().union(*supplied.values())
        hidden = [site for site, paths in supplied.items() if not paths or paths - problem.traced]
        uses = [_traced_use(problem, path, supplied) for path in sorted(problem.traced | shared)]
        uses += _hidden_uses(problem, shared) if hidden else []
        uses = [use for use in uses if use.sites]
        for site, reader in _lagged_copies(problem, hidden):
            uses = [use._replace(sites=use.sites - {site}) for use in uses]
            uses.append(Use("the supplied data", frozenset([site]), frozenset([reader])))
        _uses[problem] = uses
    return _uses[problem]


@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _labels_reached(program: Program, inputs: Arrays, labels: Arrays) -> tuple[Any, Any]:
    """The largest label that each observed value is made from, and that each site reads."""
    values = jax.tree.map(jnp.ones_like, placeholders(program.sites.values()))

    def observed(inputs: Arrays) -> dict[str, Any]:
        return {name: seen.value for name, seen in program.observations(inputs).items()}

    def parts(arguments: tuple[Arrays, Arrays]) -> dict[str, Any]:
        return {n: jax.tree.leaves(m[_part(program, n)]) for n, m in program.trace(*arguments).items()}

    read = largest_labels(
        parts, (inputs, values), (labels, jax.tree.map(lambda v: jnp.zeros(v.shape), values))
    )
    largest = {
        name: jnp.array([0.0, *(a.max(initial=0.0) for a in arrays)]).max() for name, arrays in read.items()
    }
    return largest_labels(observed, inputs, labels), largest


def _traced_use(problem: Problem, path: str, supplied: dict[str, frozenset[str]]) -> Use:
    program, array = problem.program, problem.inputs[path]
    source = f"argument {path}" if path in problem.traced else "the supplied data"
    # A single number that scales the observations is not the data.
    sites = frozenset(
        n for n, paths in supplied.items() if path in paths and array.size >= min(problem.sites[n].size, 2)
    )
    readers = frozenset(
        n for n in program.recording.trees if path in program.inputs_read([n], _part(program, n))
    )
    if not (sites and readers):
        return Use(source, sites, readers)

    def reached(labels: np.ndarray) -> Any:
        none = {other: np.zeros(values.shape) for other, values in problem.inputs.items()}
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, _labels_reached(program, problem.inputs, none | {path: labels}))

    # Only some entries may be data: one column of a matrix, or all of a series but its start. An observation
    # that is made of several entries counts as the last of them, or else as the first.
    numbers = np.arange(1.0, array.size + 1).reshape(array.shape)
    for labels in (numbers, array.size + 1 - numbers):
        origins = np.concatenate([reached(labels)[0][site].ravel() for site in sites])
        distinct = len(np.unique(origins[origins > 0])) > np.count_nonzero(origins) / 2
        read = reached(np.where(np.isin(labels, origins) | (not distinct), 1.0, 0.0))[1]
        use = Use(source, sites if origins.any() else frozenset(), frozenset(n for n in read if read[n] > 0))
        if not _is_feedback(problem, use):
            break
    return use


def _nudged(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        return values * (1 - np.random.default_rng(0).uniform(0.001, 0.01, values.shape))
    if values.dtype.kind == "b" or np.isin(values, (0, 1)).all():
        return values == 0
    return np.where(values > 1, values - 1, values + 1)


def _variants(values: np.ndarray, rows: int, rebuild: Callable[[np.ndarray], Any]) -> Iterator[Any]:
    """The last ``rows`` rows changed in three ways: a threshold ignores a nudge, and a count a shift too.

    Earlier rows stay, as they may start a recursion.
    """
    for change in (_nudged, lambda tail: np.roll(tail, values[:1].size if values.ndim else 0), np.min):
        result = np.array(values, ndmin=1)
        if (finite := np.isfinite(tail := result[-rows:])).any():
            tail[finite] = change(tail[finite])
        yield rebuild(result.reshape(values.shape))


def _with_column(table: Any, column: Any, values: np.ndarray) -> Any:
    table = table.copy()
    table[column] = values
    return table


def _changes(source: Any, rows: int) -> Iterator[Iterator[Any]]:
    """Other values for a source, or for each of its columns."""
    if isinstance(source, int):
        yield iter([source - 1 if source else 1])
    elif isinstance(source, pd.DataFrame):
        for column in source.select_dtypes(["number", "bool"]):
            yield _variants(_numbers(source[column]), rows, functools.partial(_with_column, source, column))
    elif isinstance(source, pd.Series):
        yield _variants(
            _numbers(source), rows, functools.partial(pd.Series, index=source.index, name=source.name)
        )
    else:
        array, kind = _numbers(source), {list: np.ndarray.tolist}.get(type(source), np.asarray)
        rebuild: Any = jnp.asarray if isinstance(source, jax.Array) else kind

        def with_column(j: int, values: np.ndarray) -> Any:
            return rebuild(_with_column(array, np.s_[:, j], values))

        yield _variants(array, rows, rebuild)
        for j in range(min(array.shape[1], 64) if array.ndim == 2 else 0):
            yield _variants(array[:, j], rows, functools.partial(with_column, j))


def _numbers(value: Any) -> np.ndarray:
    array = as_numbers(value)
    return np.zeros(0) if array is None else array


def _hidden_uses(problem: Problem, shared: frozenset[str]) -> Iterator[Use]:
    """Those of the arguments that JAX cannot trace, and of the arrays that the model encloses."""
    observed, named = problem.observed.values(), problem.arguments.named
    rows = max(sum(not values.ndim for values in observed), *(len(v) if v.ndim else 1 for v in observed))
    traced = {
        id(array) for path, array in problem.arguments.find(np.ndarray).items() if path in problem.traced
    }
    root = problem.simulator.model, named

    def is_source(value: Any) -> bool:
        if type(value) is int:
            return any(values.size == 1 and values == value for values in observed)
        if isinstance(value, list):
            return bool(value) and isinstance(value[0], int | float) and _numbers(value).size > 0
        is_array = isinstance(value, np.ndarray | jax.Array | pd.Series) and not isinstance(
            value, jax.core.Tracer
        )
        return isinstance(value, pd.DataFrame) or (
            is_array and id(value) not in traced and _numbers(value).size > 0
        )

    def digests(source: Any, other: Any) -> dict[str, tuple[str, str]] | None:
        """Of each site's observation, and of what it is. None if the model rejects ``other``."""
        model, arguments = replace_enclosed(root, lambda _, value: other if value is source else value)
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            recording, inputs = record(model, problem.arguments.with_named(arguments), problem.traced)
            values = {path: digest(array) for path, array in inputs.items()}
            seen = recording.digests(values, conditional=True)
            # The jaxpr shows which entries of a shared input are read.
            read = recording.digests(values | dict.fromkeys(shared, ""), conditional=True) if shared else seen
            return {
                n: (seen[n]["supplied"], digest(read[n][_part(problem.program, n)]))
                for n in problem.program.recording.trees
            }
        return None

    # The model may have been pointed to other data since it was bound, which does not change how it uses
    # them.
    if (before := digests(None, None)) is None:
        problem.require_unchanged()
        return
    for name, source in find_enclosed(root, is_source):
        label = (
            f"argument {name}"
            if any(source is a for a in problem.arguments.find(type(source)).values())
            else "the supplied data"
        )
        for variants in _changes(source, rows):
            sites: set[str] = set()
            readers: set[str] = set()
            for after in filter(None, (digests(source, other) for other in variants)):
                sites |= {site for site in problem.observed if after[site][0] != before[site][0]}
                readers |= {site for site in before if after[site][1] != before[site][1]}
                if not sites:
                    break
            if sites and not shared & problem.program.inputs_read(sites, "supplied"):
                yield (use := Use(label, frozenset(sites), frozenset(readers)))
                if not (_is_feedback(problem, use) or isinstance(source, pd.DataFrame)):
                    break


def _lagged_copies(problem: Problem, sites: list[str]) -> Iterator[tuple[str, str]]:
    """Sites whose distribution reads a copy of their observations at a lag, each with itself as the reader.

    The copy may have been made before the model ran, or come from a source that cannot be reached.
    """
    for site in sites:
        series = problem.observed[site]
        # A regular or a nearly constant series can equal a covariate by chance.
        if series.ndim != 1 or np.count_nonzero(np.diff(series, 2)) < 12:
            continue
        for path in problem.program.inputs_read([site], "base") - problem.traced:
            columns = problem.inputs[path].reshape(len(problem.inputs[path]), -1).T[:64]
            for column in columns if columns.shape[1] == len(series) else ():
                if any(
                    np.array_equal(column[lag:], series[:-lag]) for lag in range(1, len(series) // 4 + 1)[:32]
                ):
                    yield site, site


def plain_argument(problem: Problem, site: str) -> str | None:
    """The path of the argument that ``site`` observes unchanged; "" if it can observe none; else None."""
    program, shape, observed = problem.program, problem.sites[site].shape, problem.sites[site].observed
    passed = program.recording.uncomputed({path: path for path in problem.inputs})[site]["value"]
    if observed and isinstance(passed, str) and passed in problem.traced:
        return passed
    # Wild values, so that clipping, rounding, sorting or abs() cannot pass for the identity.
    rng = np.random.default_rng(0)
    wild = np.asarray(rng.normal(size=shape) * 10 ** rng.uniform(-3, 9, shape))
    probes = [wild, -wild, np.abs(wild), np.asarray(rng.random(shape))]
    if problem.sites[site].discrete:
        probes = [np.asarray(np.ceil(np.abs(wild)), int), np.asarray(rng.integers(2, size=shape))]
    if observed:
        candidates = problem.arguments.find(np.ndarray, pd.Series, list, tuple, int).items()
        paths = [path for path, value in candidates if _same(value, problem.observed.get(site))]
    else:
        paths = list(problem.arguments.find(type(None)))
    for path in paths:
        pairs = []
        for probe in probes:
            with contextlib.suppress(Exception):  # the model may check its data, and reject a probe
                pairs.append((_observed_with(problem, path, probe, site), probe))
        if pairs and all(_same(*pair) for pair in pairs):
            return path
        observed |= not pairs or pairs[0][0] is not None
    return None if observed else ""


def _same(a: Any, b: Any) -> bool:
    try:
        return b is not None and np.array_equal(np.ravel(a), np.ravel(b), equal_nan=True)
    except (TypeError, ValueError):
        return False


def _observed_with(problem: Problem, path: str, value: np.ndarray, site: str) -> np.ndarray | None:
    with warnings.catch_warnings(action="ignore"):
        recording, inputs = record(problem.simulator.model, problem.arguments.with_values({path: value}))
    seen = observe(Program(recording, read_sites(recording, [site])), inputs).get(site)
    return None if seen is None else seen.value
