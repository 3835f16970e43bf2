"""How the model's arguments become its observations, found by tracing it again with other values."""

import contextlib
import warnings
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import pandas as pd

from ts_ppl.model.dependence import Dependence
from ts_ppl.model.problem import Problem, observe
from ts_ppl.model.program import Program
from ts_ppl.model.signature import Signature
from ts_ppl.model.sites import conditionals, placeholders, read_sites
from ts_ppl.model.variants import Variants, variants

_SCAN_FORM = """
    def step(previous, observed):
        current = numpyro.sample("y", dist.Normal(phi * previous, sigma), obs=observed)
        return current, current
    numpyro.contrib.control_flow.scan(step, 0.0, y)
"""


class Obstacle(NamedTuple):
    """A reason why simulations would not follow the density.

    One of kind ``"prior"`` does not matter once the latent sites are given; one of kind ``"data"`` does.
    """

    kind: Literal["prior", "data"]
    message: str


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


def _other(problem: Problem, path: str, value: Any) -> Problem:
    program, inputs = _with(problem, path, value)
    return replace(problem, program=program, inputs=inputs)


def _effects(problem: Problem, path: str, values: Variants) -> tuple[set[str], Problem | None]:
    """The sites whose observations change with the argument; and if the laws do too, such a problem."""
    others = [_other(problem, path, value) for value in values]
    try:
        with warnings.catch_warnings(action="ignore"):
            seen = observe(others[0].program, others[0].inputs)
            sites = {name for name, old in problem.observed.items() if not _same(seen[name].value, old)}
            if not sites:
                return sites, None
            suspect = others[0].fingerprint != problem.fingerprint
    except Exception:  # the model rejects the nudged values, so it reads them
        return set(problem.observed), others[0]
    for other in others if suspect else others[1:2]:
        if _has_other_laws(problem, other, unsure=other is others[0]):
            return sites, other
    return sites, None


def _has_other_laws(problem: Problem, other: Problem, unsure: bool) -> bool:
    """``unsure`` is the answer if the model rejects the other arguments, as it may for their order."""
    try:
        with warnings.catch_warnings(action="ignore"):
            # A digest changes with all of an array of which JAX takes only a part, so the values decide.
            changed = other.fingerprint != problem.fingerprint
            return changed and Signature.of(problem).difference(Signature.of(other)) is not None
    except Exception:
        return unsure


def _neighbours(values: np.ndarray) -> np.ndarray:
    """Each pair of consecutive values as one number. A covariate may share single values with the data."""
    flat = values.ravel().astype(float)
    with np.errstate(all="ignore"):
        return flat[:-1] + 1j * flat[1:]


def reads_observations(problem: Problem) -> Obstacle | None:
    """An obstacle if a prior or a sampling distribution is computed from the supplied data."""
    observed = problem.observed
    if not observed:
        return None
    steps = sum(not values.ndim for values in observed.values())
    rows = max(steps, *(len(values) if values.ndim else 1 for values in observed.values()))
    clean: set[str] = set()
    tainted: dict[str, tuple[str, Problem]] = {}
    arguments = problem.program.arguments
    counts = {
        path: n
        for path, n in arguments.find(int).items()
        if any(_same(n, seen) for seen in observed.values())
    }
    for path, value in (arguments.find(np.ndarray, pd.Series, pd.DataFrame) | counts).items():
        for by_column in (False, True) if isinstance(value, np.ndarray) else (False,):
            found = [_effects(problem, path, values) for values in variants(value, rows, by_column)]
            for sites, other in found:
                if other is None:
                    clean |= sites
                else:
                    tainted = dict.fromkeys(sites, (path, other)) | tainted
            if all(other is None for _, other in found):
                break
    # An offset may enter both the observation and its law; what matters is that the data proper do not.
    for site, (path, other) in sorted(tainted.items()):
        if site not in clean:
            return _blame(problem, site, f"argument {path}", other)
    # Data from a closure cannot be nudged, but they show among the constants of the sites' laws.
    for site in observed.keys() - clean:
        distinct = np.unique(_neighbours(observed[site]))
        if not problem.sites[site].discrete and len(distinct) > 4:
            constants = problem.laws.constants(*problem.program.law_labels)
            if any(np.isin(distinct, _neighbours(constant)).mean() > 0.5 for constant in constants):
                return _blame(problem, site, "the supplied data", None)
    return None


def reads_data(problem: Problem, name: str) -> bool:
    """Is the deterministic site ``name`` computed from an argument that holds the observations?"""
    before = problem.laws.digest((name, "law"))
    for path, value in problem.program.arguments.find(np.ndarray, pd.Series, pd.DataFrame).items():
        for values in variants(value, len(value) if value.ndim else 1):
            sites, changed = _effects(problem, path, values)
            if (
                sites
                and not changed
                and _other(problem, path, values.nudged).laws.digest((name, "law")) != before
            ):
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


def _blame(problem: Problem, site: str, source: str, other: Problem | None) -> Obstacle:
    """Blames the site's own law if it moved with the data, and a prior otherwise."""
    laws = [(data.name, "law") for data in problem.program.of_kind("data", "factor")]
    in_prior = False
    with contextlib.suppress(Exception):  # the model may reject the other arguments
        in_prior = other is not None and other.laws.digest(*laws) == problem.laws.digest(*laws)
    if in_prior:
        names = ", ".join(repr(latent.name) for latent in problem.program.latents)
        return Obstacle(
            "prior",
            f"A prior (among sites {names}) is computed from {source}, which site {site!r} observes. "
            "One estimator cannot then serve other data sets. Use fixed numbers",
        )
    return Obstacle(
        "data",
        f"The distribution of site {site!r} reads {source}, not the values just drawn, so simulations would "
        f"not follow the model. Write a recursion with scan:\n{_SCAN_FORM}\nPass a total such as y.sum() "
        "as its own argument, keep the data out of the priors",
    )
