"""A problem in the form that is simulated, and its data as simulations and estimators hold them.

Where the distributions read the observed arguments, that form draws the rows in turn, and a site's data are
its whole series, with the first values that it does not observe. Where NumPyro's censored distributions have
known limits, it draws censored values.
"""

import contextlib
from dataclasses import replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl.model.censoring import with_known_limits
from ts_ppl.model.feedback import feedback
from ts_ppl.model.interventions import Use, plain_argument
from ts_ppl.model.ordering import NoOrderError, find_recursion
from ts_ppl.model.problem import Problem
from ts_ppl.model.recursion import Series


class Refusal(NamedTuple):
    """A reason why simulations would not follow the density.

    One of kind ``"prior"`` does not matter once the latent sites are given; one of kind ``"data"`` does.
    """

    kind: Literal["prior", "data"]
    message: str


class _Form(NamedTuple):
    problem: Problem | None = None  # None if it is the problem itself
    refusal: Refusal | None = None


_forms: WeakKeyDictionary[Problem, _Form] = WeakKeyDictionary()


def _form(problem: Problem) -> _Form:
    if problem not in _forms:
        with jax.enable_x64(True):
            _forms[problem] = form = _Form() if problem.program.recursion else _find_form(problem)
        if form.problem:
            _forms[form.problem] = _Form(None, form.refusal)
    return _forms[problem]


def _may_read_data(problem: Problem) -> bool:
    """Does the trace show an argument that reaches both an observation and a distribution?"""
    program = problem.program
    return bool(program.design_inputs & problem.traced & program.inputs_read(problem.observed, "supplied"))


def generative(problem: Problem) -> Problem:
    """The problem whose draws follow this one's density. Mostly that is the same one."""
    return (_may_read_data(problem) and problem.repeatable and _form(problem).problem) or problem


def feedback_refusal(problem: Problem) -> Refusal | None:
    """If the model reads its data in a way that no simulation can follow. It lacks a full stop."""
    return _form(problem).refusal


def _find_form(problem: Problem) -> _Form:
    if other := with_known_limits(problem):
        form = _find_form(other)
        return form._replace(problem=form.problem or other)
    if not (uses := feedback(problem)):
        return _Form()
    sites = problem.sites
    in_data = [use for use in uses if any(sites[name].kind in ("data", "factor") for name in use.readers)]
    for use in (use for use in in_data if use.path not in problem.traced):
        return _Form(None, Refusal("data", _untraced(use)))
    # Draws of a continuous site do not fit into an argument that holds whole numbers.
    whole_numbers = {
        use.path: problem.inputs[use.path].astype(float)
        for use in uses
        if use.path in problem.traced
        and problem.inputs[use.path].dtype.kind != "f"
        and not all(sites[name].discrete for name in use.sites)
    }
    if whole_numbers:
        problem.require_unchanged()
        other = Problem.read(problem.simulator, problem.arguments.with_values(whole_numbers))
        return _find_form(replace(other, targets=problem.targets))
    priors = next((use for use in uses if any(sites[name].kind == "latent" for name in use.readers)), None)
    try:
        if priors and all(use.path in problem.traced for use in uses):
            with contextlib.suppress(NoOrderError):  # then there may still be one, given the latent sites
                return _Form(_with_recursion(problem, uses, ("latent", "data", "factor", "deterministic")))
        given = _with_recursion(problem, in_data, ("data", "factor", "deterministic")) if in_data else None
    except NoOrderError as failure:
        return _Form(None, Refusal("data", str(failure)))
    return _Form(given, priors and Refusal("prior", _prior_from_data(problem, priors)))


def _with_recursion(problem: Problem, uses: list[Use], kinds: tuple[str, ...]) -> Problem:
    """The problem in which the sites of these ``kinds`` read what was drawn, and not what was supplied."""
    paths = {name: use.path for name in problem.sites for use in uses if name in use.sites}
    reads = {}
    for name, site in problem.sites.items():
        # A derived value changes with the first values too.
        arguments = problem.program.inputs_read([name], "value") if site.kind == "deterministic" else ()
        read = [use.sites for use in uses if name in use.readers or use.path in arguments]
        if read and site.kind in kinds:
            reads[name] = frozenset().union(*read)
    return problem.with_recursion(find_recursion(problem, paths, reads))


def _untraced(use: Use) -> str:
    return (
        f"The distribution of site {min(use.sites)!r} reads {use.source} where JAX cannot follow, so "
        "simulations would read the observed values and not those just drawn. Pass the series as an "
        "argument, and compute with jax.numpy, not NumPy or pandas; or write the recursion with NumPyro's "
        "scan. Pass a total such as y.sum() as its own argument"
    )


def _prior_from_data(problem: Problem, use: Use) -> str:
    priors = ", ".join(repr(name) for name in sorted(use.readers) if problem.sites[name].kind == "latent")
    return (
        f"The prior of site {priors} is computed from {use.source}, which site {min(use.sites)!r} observes. "
        "One estimator cannot then serve other data sets. Use fixed numbers"
    )


def whole_series(problem: Problem) -> dict[str, Series]:
    """The sites whose data begin with first values."""
    recursion = generative(problem).program.recursion
    return {name: series for name, series in recursion.series.items() if series.lead} if recursion else {}


def leads(problem: Problem) -> dict[str, int]:
    """For each site whose rows read its own argument: how many first rows come before those it observes."""
    recursion = generative(problem).program.recursion
    return {
        name: series.lead
        for name, series in (recursion.series.items() if recursion else ())
        if recursion and name in recursion.reads.get(name, ()) and recursion.turns[name].axis == 0
    } | {name: series.lead for name, series in whole_series(problem).items() if series.axis == 0}


def data_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    series = whole_series(problem)
    return {
        n: series[n].positions.shape if n in series else problem.sites[n].shape for n in problem.data_sites
    }


def bound_data(problem: Problem) -> dict[str, np.ndarray]:
    """What the sites observe, with any first values."""
    inputs = generative(problem).inputs
    return problem.observed | {name: series.read(inputs) for name, series in whole_series(problem).items()}


def data_domains(problem: Problem) -> dict[str, Domain]:
    """Where the bounds differ from row to row, first values have the widest of them."""
    domains = {name: generative(problem).domain(name) for name in problem.data_sites}
    for name, series in whole_series(problem).items():

        def widened(bound: np.ndarray, mode: str, series: Series = series) -> np.ndarray:
            axis = series.axis - series.positions.ndim
            if bound.ndim < -axis or bound.shape[axis] == 1:
                return bound
            widths = [(series.lead * (k == axis), 0) for k in range(-bound.ndim, 0)]
            return np.pad(bound, widths, mode)  # type: ignore[call-overload]

        if domain := domains.get(name):
            domains[name] = replace(
                domain, low=widened(domain.low, "minimum"), high=widened(domain.high, "maximum")
            )
    return domains


def data_argument(problem: Problem, site: str) -> str | None:
    """The path of the argument that is a site's data, unchanged; "" if none can be; else None."""
    if (series := whole_series(problem).get(site)) is None:
        return plain_argument(problem, site)
    array = problem.inputs[series.path]
    return (
        series.path if np.array_equal(series.positions, np.arange(array.size).reshape(array.shape)) else None
    )


def without_data(problem: Problem) -> Problem:
    """The simulated form with ones for the data in its inputs, so that only its design tells it apart."""
    problem = generative(problem)
    if problem.program.recursion is None:
        return problem
    inputs = dict(problem.inputs)
    for series in problem.program.recursion.series.values():
        inputs[series.path] = inputs[series.path].copy()
        inputs[series.path].flat[series.positions] = 1
    return replace(problem, inputs=inputs)
