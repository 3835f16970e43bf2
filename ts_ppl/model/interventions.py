"""What a model does with values that leave no trace, because it hands them to NumPy or encloses them.

A copy of the model is run on other values, and its recording is compared. Nothing of the user's is changed.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.enclosed import find_enclosed, replace_enclosed
from ts_ppl._jax.identity import digest
from ts_ppl.model.problem import Problem, observe
from ts_ppl.model.program import Program
from ts_ppl.model.recording import Recording, subject
from ts_ppl.model.sites import read_sites
from ts_ppl.model.tracer import record

Change = Callable[[np.ndarray], Any]


class Use(NamedTuple):
    """A source of the observations at ``sites``, and the sites whose distributions or values read it too."""

    source: str
    sites: frozenset[str]
    readers: frozenset[str]
    path: str = ""  # of the source, if it is an input of the trace

    def feeds_back(self, problem: Problem) -> bool:
        return any(problem.sites[name].kind != "deterministic" for name in self.readers)


class _Field(NamedTuple):
    """An array or a list; one ``column`` of a table or a matrix; or a count, whose ``source`` is its path."""

    source: Any
    column: Any
    values: np.ndarray


def _numbers(value: Any) -> np.ndarray:
    array = as_numbers(value)
    return np.zeros(0) if array is None else array


def _fields(source: Any) -> list[_Field]:
    if isinstance(source, pd.DataFrame):
        return [
            _Field(source, key, _numbers(source[key])) for key in source.select_dtypes(["number", "bool"])
        ]
    values = _numbers(source)
    if values.ndim == 2 and values.shape[1] <= 64:
        return [_Field(source, np.s_[:, j], values[:, j]) for j in range(values.shape[1])]
    return [_Field(source, None, values)]


def _with_values(source: Any, column: Any, values: np.ndarray) -> Any:
    """A copy of ``source``, of its own type, that holds these values."""
    if isinstance(source, pd.Series):
        return pd.Series(values, source.index, name=source.name)
    if column is not None:
        table: Any = source.copy(deep=False) if isinstance(source, pd.DataFrame) else np.array(source)
        table[column] = values
        values = table
    if isinstance(source, str | list):
        return values.tolist()
    return jnp.asarray(values) if isinstance(source, jax.Array) else values


def _nudged(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        return values * (1 - np.random.default_rng(0).uniform(0.001, 0.01, values.shape))
    if values.dtype.kind == "b" or np.isin(values, (0, 1)).all():
        return values == 0
    return np.where(values > 1, values - 1, values + 1)


def _changed(values: np.ndarray, rows: int, change: Change) -> np.ndarray:
    """With ``change`` in the last ``rows`` rows. Earlier ones stay, as they may start a recursion."""
    result = np.array(values, ndmin=1)
    if (finite := np.isfinite(tail := result[-rows:])).any():
        tail[finite] = change(tail[finite])
    return result.reshape(values.shape)


# A threshold ignores a nudge, and a count ignores a shift too.
_CHANGES: tuple[Change, ...] = _nudged, lambda values: np.roll(values, 1), np.min


class _Experiment:
    """Changes many fields at once, and splits them only if both an observation and a reader respond."""

    def __init__(self, problem: Problem, shared: frozenset[str]):
        self._problem, self._shared = problem, shared
        self._root = problem.simulator.model, problem.arguments.named
        observed = problem.observed.values()
        self._rows = max(sum(not v.ndim for v in observed), *(len(v) if v.ndim else 1 for v in observed))
        # Equal whole numbers are one object, so those that may be observed go by their paths.
        counts = problem.arguments.find(int).items()
        self._counts = {path: n for path, n in counts if any(v.size == 1 and v == n for v in observed)}
        # The model may have been pointed to other data since it was bound, as long as it uses them alike.
        recording, self._before = self._run({})
        if recording is None or recording.sources != problem.program.recording.sources:
            problem.require_unchanged()

    def _run(self, others: dict[int, Any]) -> tuple[Recording | None, dict[str, tuple[str, str]]]:
        """Digests of each site's observation, and of what it is; none if the model rejects these values."""
        problem = self._problem
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            model, named = replace_enclosed(
                self._root, lambda _, value: value if isinstance(value, str) else others.get(id(value), value)
            )
            counts = {path: others[id(path)] for path in self._counts if id(path) in others}
            arguments = problem.arguments.with_named(named).with_values(counts)
            recording, inputs = record(model, arguments, problem.traced)
            values = {path: "" if path in problem.traced else digest(array) for path, array in inputs.items()}
            seen = read = recording.digests(values, conditional=True)
            if self._shared:  # the jaxpr shows which of their entries are read
                read = recording.digests(values | dict.fromkeys(self._shared, ""), conditional=True)
            names = problem.program.recording.trees
            return recording, {name: (seen[name]["supplied"], digest(subject(read[name]))) for name in names}
        return None, {}

    def _is_source(self, value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and isinstance(value[0], int | float) and _numbers(value).size > 0
        if isinstance(value, jax.core.Tracer):
            return False
        return isinstance(value, np.ndarray | jax.Array | pd.Series | pd.DataFrame)

    def uses(self) -> Iterator[Use]:
        problem = self._problem
        traced = {id(a) for path, a in problem.arguments.find(np.ndarray).items() if path in problem.traced}
        sources = [
            source for _, source in find_enclosed(self._root, self._is_source) if id(source) not in traced
        ]
        fields = [field for source in sources for field in _fields(source) if field.values.size]
        fields += [_Field(path, None, np.array(count)) for path, count in self._counts.items()]
        # Those that end as an observation does are likely the data, and seldom need to be told apart.
        ends = {values.flat[-1] for values in problem.observed.values()}
        for likely in (True, False):
            yield from self._uses([field for field in fields if (field.values.flat[-1] in ends) == likely])

    def _uses(self, fields: list[_Field]) -> Iterator[Use]:
        problem, before, rejected = self._problem, self._before, False
        sites: set[str] = set()
        readers: set[str] = set()
        for change in _CHANGES if fields and before else ():
            others: dict[int, Any] = {}
            for source, column, values in fields:
                changed = _changed(values, self._rows, change)
                others[id(source)] = _with_values(others.get(id(source), source), column, changed)
            if not (after := self._run(others)[1]):
                rejected = True
                continue
            sites |= {site for site in problem.observed if after[site][0] != before[site][0]}
            readers |= {site for site in before if after[site][1] != before[site][1]}
            if not sites:
                break
        if len(fields) > 1 and (rejected or (sites and readers)):
            yield from self._uses(fields[: len(fields) // 2])
            yield from self._uses(fields[len(fields) // 2 :])
        elif sites := {
            site for site in sites if not self._shared & problem.program.inputs_read([site], "supplied")
        }:
            source = fields[0].source
            paths = [path for path, value in problem.arguments.find(type(source)).items() if value is source]
            path = source if isinstance(source, str) else next(iter(paths), None)
            label = f"argument {path}" if path else "the supplied data"
            yield Use(label, frozenset(sites), frozenset(readers))


def hidden_uses(problem: Problem, shared: frozenset[str]) -> list[Use]:
    """Those of the arguments that JAX cannot trace, and of the arrays that the model encloses.

    ``shared`` names the inputs that reach both an observation and a distribution in the trace itself.
    """
    return list(_Experiment(problem, shared).uses())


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
