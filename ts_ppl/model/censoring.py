"""NumPyro's censored distributions, as ones that can be simulated.

Their flags say which values were censored, not how. Where the model computes the flags from the observations,
as in ``censored=y >= limit``, the trace shows the limits, and ``Censored`` has the same density.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import JaxprEqn

from ts_ppl._jax.jaxprs import CALLS, bodies, execute, interpret
from ts_ppl.distributions import Censored
from ts_ppl.distributions.supports import is_discrete
from ts_ppl.distributions.wrapping import unwrap
from ts_ppl.model.problem import Problem
from ts_ppl.model.recording import NEXT_KEY, SAMPLE, Message
from ts_ppl.model.tracer import with_sites_changed

_SIDES = {dist.LeftCensoredDistribution: "low", dist.RightCensoredDistribution: "high"}
_SWAPPED = {"ge": "le", "le": "ge", "gt": "lt", "lt": "gt", "eq": "eq", "ne": "ne"}
_NEGATED = {"ge": "lt", "lt": "ge", "le": "gt", "gt": "le", "eq": "ne", "ne": "eq"}
_CENSORING = {"high": ("ge", "eq"), "low": ("le", "eq")}
_UNKNOWN, _OBSERVED = object(), object()


@dataclass(frozen=True, eq=False)
class _Flags:
    """True where the observation stands in this relation to the limit."""

    relation: str
    limit: np.ndarray

    def negated(self) -> "_Flags":
        return _Flags(_NEGATED[self.relation], self.limit)


def _is_marker(value: Any) -> bool:
    return value is _UNKNOWN or value is _OBSERVED or isinstance(value, _Flags)


def _compared(relation: str, first: Any, second: Any) -> Any:
    if _is_marker(second):
        relation, first, second = _SWAPPED[relation], second, first
    if _is_marker(second):
        return _UNKNOWN
    if first is _OBSERVED:
        return _Flags(relation, np.asarray(second, float))
    if isinstance(first, _Flags) and relation in ("eq", "ne") and not np.ndim(second) and second in (0, 1):
        return first if (relation == "eq") == bool(second) else first.negated()
    return _UNKNOWN


def _followed(equation: JaxprEqn, operands: list[Any]) -> Any:
    """What an operation makes of the observations, or of flags."""
    name, first = equation.primitive.name, operands[0]
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    if name == "convert_element_type":  # but not one that drops the fractions
        return (
            first if isinstance(first, _Flags) or after.dtype.kind in (before.dtype.kind, "f") else _UNKNOWN
        )
    if name in ("broadcast_in_dim", "copy", "reshape") and before.shape == after.shape:
        return first
    if name == "not" and isinstance(first, _Flags) and before.dtype == bool:
        return first.negated()
    return _compared(name, *operands) if name in _SWAPPED else _UNKNOWN


def _limit(problem: Problem, name: str) -> np.ndarray | None:
    """Where a site's values are censored, if its flags show that."""
    site, recording = problem.sites[name], problem.program.recording
    sources = problem.program.inputs_read([name], "supplied")
    if site.scanned or len(sources) != 1 or is_discrete(recording.abstract[name]["base"]):
        return None

    def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if equation.primitive is SAMPLE:
            return [operands[1] if equation.params["statement"].name == name else _UNKNOWN]
        if equation.primitive.name in CALLS:
            return interpret(bodies(equation)[0], operands, rule)
        if equation.primitive is NEXT_KEY:
            return [_UNKNOWN]
        if any(map(_is_marker, operands)):
            return [_followed(equation, operands) for _ in equation.outvars]
        return execute(equation, operands)

    inputs = [_OBSERVED if path in sources else problem.inputs[path] for path in recording.paths]
    message = recording.messages(iter(interpret(recording.jaxpr, inputs, rule)))[name]
    flags = message["base"].censored if message["value"] is _OBSERVED else None
    if not isinstance(flags, _Flags) or flags.relation not in _CENSORING[_SIDES[site.family]]:  # type: ignore[index]
        return None
    # Equal limits are one number, so that the rows stay i.i.d.
    return flags.limit.ravel()[:1].reshape(()) if (flags.limit == flags.limit.flat[0]).all() else flags.limit


@dataclass(frozen=True, eq=False)
class _WithLimits:
    """The model with ``Censored`` at the sites that have ``limits``."""

    model: Callable[..., Any]
    limits: dict[str, np.ndarray]

    @property
    def __name__(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_sites_changed(self.model, self._change)(*args, **kwargs)

    def _change(self, site: Message) -> None:
        if site["type"] == "sample" and site["name"] in self.limits:
            inner = unwrap(site["fn"])[0]
            limit: dict[str, Any] = {_SIDES[type(inner)]: self.limits[site["name"]]}
            site["fn"] = Censored(inner.base_dist, **limit).mask(unwrap(site["fn"])[1])


def with_known_limits(problem: Problem) -> Problem | None:
    """The problem with ``Censored`` in place of NumPyro's families; None unless all the limits are known."""
    names = [name for name, site in problem.sites.items() if site.family in _SIDES]
    with jax.enable_x64(True):
        limits = {name: limit for name in names if (limit := _limit(problem, name)) is not None}
    if not names or len(limits) < len(names):
        return None
    problem.require_unchanged()
    simulator = problem.simulator.with_model(_WithLimits(problem.simulator.model, limits))
    return replace(Problem.read(simulator, problem.arguments), targets=problem.targets)
