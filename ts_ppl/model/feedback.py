"""Where the supplied data go besides the sites that observe them.

A distribution that reads them, as in ``Normal(phi * y[:-1])``, must not be simulated from the observed past.
The jaxpr shows such reads, entry by entry, for whatever JAX computes. What NumPy computes from an argument or
an enclosed array leaves no trace, so there the model is run again on other values.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln

from ts_ppl._jax.entries import VARIES, largest_labels
from ts_ppl.model.interventions import Use, hidden_uses
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.recording import Arrays
from ts_ppl.model.sites import placeholders

_uses: WeakKeyDictionary[Problem, list[Use]] = WeakKeyDictionary()


def _part(program: Program, name: str) -> str:
    return "base" if program.sites[name].family else "value"


def feedback(problem: Problem) -> list[Use]:
    """The uses of the data by priors and sampling distributions."""
    uses = _uses_of_data(problem)
    # An offset may enter both an observation and its distribution. What matters is that the data proper do
    # not.
    clean = frozenset().union(*(use.sites for use in uses if not use.feeds_back(problem)))
    return [use._replace(sites=use.sites - clean) for use in uses if use.sites - clean]


def reads_data(problem: Problem, name: str) -> bool:
    """Is the deterministic site ``name`` computed from the supplied data?"""
    return any(name in use.readers and not use.feeds_back(problem) for use in _uses_of_data(problem))


def _uses_of_data(problem: Problem) -> list[Use]:
    if problem not in _uses:
        program = problem.program
        supplied = {site: program.inputs_read([site], "supplied") for site in problem.observed}
        shared = program.design_inputs & frozenset().union(*supplied.values())
        hidden = [site for site, paths in supplied.items() if not paths or paths - problem.traced]
        uses = [_traced_use(problem, path, supplied) for path in sorted(problem.traced | shared)]
        uses += hidden_uses(problem, shared) if hidden else []
        uses = [use for use in uses if use.sites]
        for site in (site for site in hidden if _reads_lagged_copy(problem, site)):
            uses = [use._replace(sites=use.sites - {site}) for use in uses]
            uses.append(Use("the supplied data", frozenset([site]), frozenset([site])))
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
        parts, (inputs, values), (labels, jax.tree.map(lambda v: jnp.full(v.shape, VARIES), values))
    )
    largest = {
        name: jnp.array([0.0, *(a.max(initial=0.0) for a in arrays)]).max() for name, arrays in read.items()
    }
    return largest_labels(observed, inputs, labels), largest


def _traced_use(problem: Problem, path: str, supplied: dict[str, frozenset[str]]) -> Use:
    program, array = Program(problem.program.recording, problem.sites), problem.inputs[path]
    source = f"argument {path}" if path in problem.traced else "the supplied data"
    # A single number that scales the observations is not the data.
    sites = frozenset(
        n for n, paths in supplied.items() if path in paths and array.size >= min(problem.sites[n].size, 2)
    )
    readers = frozenset(
        n for n in program.recording.trees if path in program.inputs_read([n], _part(program, n))
    )
    if not (sites and readers):
        return Use(source, sites, readers, path)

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
        read = reached(np.where(np.isin(labels, origins) | (not distinct), 1.0, VARIES))[1]
        readers = frozenset(name for name in read if read[name] > VARIES)
        use = Use(source, sites if origins.any() else frozenset(), readers, path)
        if not use.feeds_back(problem):
            break
    return use


def _is_function_of(column: np.ndarray, past: np.ndarray) -> bool:
    """Does ``column`` rise or fall with ``past``, in a way that chance could not bring about?"""
    order = np.argsort(past, kind="stable")
    steps, counts = np.diff(column[order].astype(float)), np.unique(column, return_counts=True)[1]
    log_arrangements = gammaln(len(column) + 1) - gammaln(counts + 1).sum()
    monotone = (steps >= 0).all() or (steps <= 0).all()
    return bool(monotone and not steps[np.diff(past[order]) == 0].any() and log_arrangements > 20)


def _reads_lagged_copy(problem: Problem, site: str) -> bool:
    """Does a site's distribution read an array that is a function of its own past observations?

    The array may have been made before the model ran, or come from a source that cannot be reached.
    """
    whole = problem.observed[site]
    # A steady trend is a function of any other.
    if whole.ndim != 1 or min((np.diff(whole) > 0).sum(), (np.diff(whole) < 0).sum()) < 5:
        return False
    arrays = (problem.inputs[path] for path in problem.program.inputs_read([site], "base") - problem.traced)
    tables = (array.reshape(len(array), -1)[:2000, :64] for array in arrays if len(array) == len(whole))
    series, lags = whole[:2000], range(1, min(len(whole) // 4, 12) + 1)
    with np.errstate(invalid="ignore"):
        return any(_is_function_of(x[k:], series[:-k]) for table in tables for x in table.T for k in lags)
