"""How the model's arguments become its observations, found by tracing it again with other values."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl.model.dependence import Dependence
from ts_ppl.model.problem import Problem, observe
from ts_ppl.model.program import Program
from ts_ppl.model.sites import conditionals, placeholders, read_sites

_SCAN_FORM = """
    def step(previous, observed):
        current = numpyro.sample("y", dist.Normal(phi * previous, sigma), obs=observed)
        return current, current
    numpyro.contrib.control_flow.scan(step, 0.0, y)
"""


def _with(problem: Problem, path: str, value: Any) -> tuple[Program, dict[str, np.ndarray]]:
    """The program and inputs with one argument replaced by another of its shape."""
    if path in problem.inputs:
        return problem.program, problem.inputs | {path: value}
    arguments = problem.program.arguments.with_values({path: value})
    return replace(problem.program, arguments=arguments), problem.inputs


def plain_argument(problem: Problem, site: str) -> str | None:
    """The path of the argument that ``site`` observes unchanged; "" if it can observe none; else None."""
    program, shape = problem.program, problem.sites[site].shape
    rng = np.random.default_rng(0)
    # Wild values, so that clipping, rounding, sorting or abs() cannot pass for the identity.
    probe = np.asarray(rng.normal(size=shape) * 10 ** rng.uniform(-3, 9, shape))
    probes = [probe, -probe, np.abs(probe), np.asarray(rng.random(shape))]
    if problem.sites[site].discrete:
        probes = [np.asarray(np.ceil(np.abs(probe)), int), np.asarray(rng.integers(2, size=shape))]
    if problem.sites[site].observed:
        found = program.arguments.find(np.ndarray, pd.Series, list, tuple, int)
        paths = [path for path, value in found.items() if _same(value, problem.observed.get(site))]
    else:
        paths = list(program.arguments.find(type(None)))
    observable = problem.sites[site].observed
    for path in paths:
        seen = []
        for value in probes:
            with contextlib.suppress(Exception):  # the model may check its data, and reject a probe
                seen.append((_seen(problem, path, value, site), value))
        if seen and all(_same(*pair) for pair in seen):
            return path
        observable |= not seen or seen[0][0] is not None
    return None if observable else ""


def _same(a: Any, b: Any) -> bool:
    try:
        return b is not None and np.array_equal(np.ravel(a), np.ravel(b), equal_nan=True)
    except (TypeError, ValueError):
        return False


def _seen(problem: Problem, path: str, value: np.ndarray, site: str) -> np.ndarray | None:
    with warnings.catch_warnings(action="ignore"), jax.enable_x64(True):
        program, inputs = _with(problem, path, value)
        if not problem.sites[site].observed:
            sites = read_sites(lambda: program.arguments.call(program.model), [site])
            program = replace(program, sites=sites)
        found = observe(program, inputs).get(site)
    return None if found is None else found.value


def _nudged(values: np.ndarray, rows: int) -> np.ndarray:
    """Other values of the same kind in the last ``rows`` rows. Earlier ones may be initial conditions."""
    result = np.array(values, ndmin=1)
    tail = result[-rows:]
    if values.dtype.kind == "f" and (tail != np.round(tail))[np.isfinite(tail)].any():
        tail *= 1 - np.random.default_rng(0).uniform(0.001, 0.01, tail.shape)
    elif values.dtype.kind == "b" or np.isin(tail[np.isfinite(tail)], (0, 1)).all():
        tail[...] = np.where(np.isfinite(tail), tail == 0, tail)
    else:
        tail[...] = np.where(tail > 1, tail - 1, tail + 1)
    return result.reshape(values.shape)


def _variants(value: Any, rows: int, by_column: bool) -> Iterator[Any]:
    if isinstance(value, int):
        yield value - 1 if value else 1
    elif isinstance(value, pd.DataFrame):
        for column in value.select_dtypes(["number", "bool"]):
            table = value.copy()
            table[column] = _nudged(value[column].to_numpy(), rows)
            yield table
    elif isinstance(value, pd.Series):
        if value.dtype.kind in "bif":
            yield pd.Series(_nudged(value.to_numpy(), rows), value.index, name=value.name)
    elif not by_column:
        yield _nudged(value, rows)
    elif value.ndim == 2:
        for j in range(min(value.shape[1], 64)):
            yield np.where(np.arange(value.shape[1]) == j, _nudged(value, rows), value)


def _effects(problem: Problem, path: str, value: Any) -> tuple[set[str], bool]:
    """The sites whose observations change with the argument, and whether the simulator changes too."""
    try:
        with warnings.catch_warnings(action="ignore"):
            program, inputs = _with(problem, path, value)
            seen = observe(program, inputs)
            sites = {name for name, old in problem.observed.items() if not _same(seen[name].value, old)}
            return sites, bool(sites) and program.laws(inputs).digest(
                *program.law_labels
            ) != problem.fingerprint
    except Exception:  # the model rejects the nudged values, so it reads them
        return set(problem.observed), True


def _neighbours(values: np.ndarray) -> np.ndarray:
    """Each pair of consecutive values as one number. A covariate may share single values with the data."""
    flat = values.ravel().astype(float)
    with np.errstate(all="ignore"):
        return flat[:-1] + 1j * flat[1:]


def reads_observations(problem: Problem) -> str | None:
    """A message if a prior or a sampling distribution is computed from the supplied data."""
    observed = problem.observed
    if not observed:
        return None
    steps = sum(not values.ndim for values in observed.values())
    rows = max(steps, *(len(values) if values.ndim else 1 for values in observed.values()))
    clean: set[str] = set()
    tainted: dict[str, tuple[str, Any]] = {}
    arguments = problem.program.arguments
    counts = {
        path: n
        for path, n in arguments.find(int).items()
        if any(_same(n, seen) for seen in observed.values())
    }
    for path, value in (arguments.find(np.ndarray, pd.Series, pd.DataFrame) | counts).items():
        for by_column in (False, True) if isinstance(value, np.ndarray) else (False,):
            found = [(v, *_effects(problem, path, v)) for v in _variants(value, rows, by_column)]
            for variant, sites, changes_law in found:
                clean |= set() if changes_law else sites
                tainted |= dict.fromkeys(sites - tainted.keys(), (path, variant)) if changes_law else {}
            if not any(changes_law for *_, changes_law in found):
                break
    # An offset may enter both the observation and its law; what matters is that the data proper do not.
    for site, (path, variant) in tainted.items():
        if site not in clean:
            program, inputs = _with(problem, path, variant)
            return _message(problem, site, f"argument {path}", program.laws(inputs))
    # Data from a closure cannot be nudged, but they show among the constants of the sites' laws.
    for site in observed.keys() - clean:
        distinct = np.unique(_neighbours(observed[site]))
        if not problem.sites[site].discrete and len(distinct) > 4:
            constants = problem.laws.constants(*problem.program.law_labels)
            if any(np.isin(distinct, _neighbours(constant)).mean() > 0.5 for constant in constants):
                return _message(problem, site, "the supplied data", None)
    return None


def reads_data(problem: Problem, name: str) -> bool:
    """Is the deterministic site ``name`` computed from an argument that holds the observations?"""
    before = problem.laws.digest((name, "law"))
    for path, value in problem.program.arguments.find(np.ndarray, pd.Series, pd.DataFrame).items():
        for variant in _variants(value, len(value) if value.ndim else 1, by_column=False):
            sites, changes_law = _effects(problem, path, variant)
            if sites and not changes_law:
                program, inputs = _with(problem, path, variant)
                if program.laws(inputs).digest((name, "law")) != before:
                    return True
    return False


def design_arguments(problem: Problem) -> set[str]:
    """The traced arguments that the priors or the sampling distribution read."""
    program = problem.program
    values = placeholders(program.sites.values())

    def laws(arrays: dict[Any, Any]) -> dict[Any, Any]:
        return conditionals(
            program.trace({p: arrays["input", p] for p in problem.inputs}, {n: arrays[n] for n in values})
        )

    flow = Dependence(laws, values | {("input", path): t for path, t in program.input_types.items()})
    return {key[1] for key in flow.inputs(*program.law_labels) if isinstance(key, tuple)}


def _message(problem: Problem, site: str, source: str, nudged: Dependence | None) -> str:
    """Blames the site's own law if it moved with the data, and a prior otherwise."""
    if nudged and nudged.digest((site, "law")) == problem.laws.digest((site, "law")):
        names = ", ".join(repr(latent.name) for latent in problem.program.latents)
        return (
            f"A prior (among sites {names}) is computed from {source}, which site {site!r} observes. "
            "One estimator cannot then serve other data sets. Use fixed numbers"
        )
    return (
        f"The distribution of site {site!r} reads {source}, not the values just drawn, so simulations would "
        f"not follow the model. Write a recursion with scan:\n{_SCAN_FORM}\nPass a total such as y.sum() "
        "as its own argument, keep the data out of the priors"
    )
