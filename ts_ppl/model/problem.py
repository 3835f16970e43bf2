"""``Problem``: a NumPyro model as it was when it was bound to its arguments."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.domain import TURN, Domain
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._jax.identity import digest
from ts_ppl._jax.tracing import forget_traces
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.flags import require_traced_flags
from ts_ppl.model.program import Observation, Program, site_log_prob
from ts_ppl.model.reading import is_repeatable, read_model, with_sizes_followed
from ts_ppl.model.recording import COMPUTED, Arrays, Recording
from ts_ppl.model.recursion import Recursion
from ts_ppl.model.roles import choose_data, choose_targets
from ts_ppl.model.sites import Site, read_sites
from ts_ppl.model.tracer import record

_CHANGED = (
    "The model {} has changed since it was bound, or a value that it reads has, and this call has to read it "
    "again. Bind it again with model.bind(...)."
)


class ModelChangedError(ModelError):
    """The model no longer does what it did when it was bound."""


class Declaration(ABC):
    """A model with its options. The subclass supplies what a problem offers from the packages above."""

    model: Callable[..., Any]
    targets: Sequence[str] | None
    data: Sequence[str] | None

    @abstractmethod
    def with_model(self, model: Callable[..., Any]) -> "Declaration":
        """The same options for another function."""

    @abstractmethod
    def batch_of(self, problem: "Problem", arguments: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def describe(self, problem: "Problem") -> str: ...


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A model with its own arguments. ``print(problem)`` tells what was found and which methods apply.

    Later changes to the arguments, or to variables and attributes that the model reads, do not reach it.
    """

    simulator: Any  # a Declaration
    arguments: Arguments
    program: Program
    inputs: dict[str, np.ndarray]
    observations: dict[str, Observation]
    data_sites: tuple[str, ...]
    targets: tuple[str, ...]
    repeatable: bool = True  # False if two runs of the model differ, as they do with numpy.random

    @classmethod
    def read(cls, simulator: Declaration, arguments: Arguments) -> "Problem":
        """The model as it is now. The data are not checked."""
        arguments, (fixed, constants), (recording, inputs) = read_model(simulator.model, arguments)
        sites = read_sites(recording, simulator.data or ())
        program = Program(recording, with_sizes_followed(simulator.model, arguments, recording, sites))
        data, targets = choose_data(program, simulator.data), choose_targets(program, simulator.targets)
        # What NumPy made of the arguments needs no compiled code.
        seen = _uncomputed(program, fixed, constants) or observe(program, inputs)
        return cls(simulator, arguments, program, inputs, seen, data, targets)

    @classmethod
    def bind(cls, simulator: Declaration, arguments: Arguments) -> "Problem":
        problem = cls.read(simulator, arguments)
        problem.check(problem.inputs, problem.observations)
        repeatable = is_repeatable(problem.program.recording, problem.inputs, problem.record)
        return problem if repeatable else replace(problem, repeatable=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_again, (
            self.simulator,
            self.arguments,
            self._digest,
            self.targets,
            self.program.recursion,
        )

    def with_recursion(self, recursion: Recursion) -> "Problem":
        """The same problem, in which the sites depend on the series that they read from the arguments."""
        program, sites = self.program, dict(self.sites)
        for name, read in recursion.reads.items():
            site, paths = sites[name], {recursion.series[other].path for other in read}
            low, high = (
                moves or bool(paths & program.inputs_read([name], end))
                for moves, end in zip(site.moving_bounds, ("low", "high"), strict=True)
            )
            sites[name] = replace(site, parents=site.parents | read, moving_bounds=(low, high))
        seen = observe(Program(program.recording, sites), self.inputs)
        return replace(
            self, program=Program(program.recording, sites, recursion=recursion), observations=seen
        )

    @property
    def sites(self) -> dict[str, Site]:
        return self.program.sites

    @property
    def name(self) -> str:
        return getattr(self.simulator, "__name__", type(self.simulator.model).__name__)

    @property
    def observed(self) -> dict[str, np.ndarray]:
        """The values at the observed sites."""
        return {name: seen.value for name, seen in self.observations.items() if seen.value is not None}

    @functools.cached_property
    def traced(self) -> frozenset[str]:
        """The paths of the inputs that are arguments. The other inputs are constants of the model."""
        return frozenset(self.arguments.find(np.ndarray).keys() & self.inputs.keys())

    def record(self, arguments: Arguments | None = None) -> tuple[Recording, dict[str, np.ndarray]]:
        """A new run of the model's code, with these or the bound arguments. See ``require_unchanged``."""
        return record(self.simulator.model, arguments or self.arguments, self.traced)

    @functools.cached_property
    def _digest(self) -> str:
        return self.program.recording.value_digest(self.inputs)

    def require_unchanged(self) -> None:
        """Call this before running the model's code again, as at another sample size."""
        forget_traces(self.program.recording.jaxpr)
        try:
            recording, inputs = self.record()
        except Exception as failure:
            raise ModelChangedError(_CHANGED.format(self.name)) from failure
        if self.repeatable and recording.value_digest(inputs) != self._digest:
            raise ModelChangedError(_CHANGED.format(self.name))

    def derived(self, targets: Iterable[str]) -> list[str]:
        """Those of ``targets`` that are deterministic sites."""
        return [name for name in targets if name in self.sites and not self.sites[name].sampled]

    def design_digest(self, targets: Collection[str]) -> str:
        """Of the priors, the sampling distribution, the covariates and the derived ``targets``.

        The observations and their masks do not count, and nor does any code that the trace does not show.
        """
        derived = self.derived(targets) + self.derived(self.data_sites)
        read = self.program.design_inputs | self.program.inputs_read(derived, "value")
        inputs = {path: digest(array) if path in read else "" for path, array in self.inputs.items()}
        parts = self.program.recording.digests(inputs, conditional=True)
        random = [(s.name, s.shape, parts[s.name]["base"]) for s in self.sites.values() if s.family]
        return digest(random, [(name, parts[name]["value"]) for name in derived])

    def domain(self, name: str, seen: Observation | None = None) -> Domain:
        """The values that a site can take, whatever the other sites' values are."""
        site = self.sites[name]
        if not site.sampled:
            return Domain()
        seen = seen or self.observations[name]
        low, high = np.asarray(seen.low, float), np.asarray(seen.high, float)
        # A prior over one whole turn, such as Uniform(0, 2 pi), for the direction of other angles.
        directs = site.kind == "latent" and any(s.circular and name in s.parents for s in self.sites.values())
        circular = site.circular or (directs and bool(np.all(np.abs(high - low - TURN) < 0.01)))
        open_low, open_high = site.open_bounds
        open_low |= site.kind == "data" and site.family is dist.Dirichlet  # it has no density at a zero share
        return Domain(low, high, open_low, open_high, site.discrete, site.joint, circular)

    def check(self, inputs: dict[str, np.ndarray], observations: dict[str, Observation]) -> None:
        """Raise a DataError if these inputs, which have the bound ones' shapes, cannot be used."""
        for name, seen in observations.items():
            if seen.value is not None:
                self.domain(name, seen).require(name, seen.value, seen.mask)
        # NaN in a covariate is fine if the model masks or replaces it.
        holes = {path: np.isnan(array) for path, array in inputs.items() if np.isnan(array).any()}
        if not (holes and self.observed):
            return
        with jax.enable_x64(True), contextlib.suppress(NotImplementedError):  # there may be no likelihood
            if spoiled := [name for name, bad in _spoiled_sites(self.program, inputs).items() if bad]:
                path = min(holes, key=lambda path: path not in self.traced)
                what = f"Argument {path}" if path in self.traced else "An array of the model's own"
                raise DataError(
                    f"{what} has {holes[path].sum()} NaN values, the first at position "
                    f"{np.argwhere(holes[path])[0].tolist()}, and they reach site {spoiled[0]!r}. "
                    "Drop those rows, fill them in, or mask them in the model."
                )
        require_traced_flags(self.program, inputs)

    def batch(self, /, **arguments: Any) -> Any:
        """The same model on many data sets, as a ``Batch``.

        Each named argument takes one value per data set: a stacked array, a list, a mapping or a pandas
        group-by. The other arguments stay as bound.
        """
        return self.simulator.batch_of(self, arguments)

    def __repr__(self) -> str:
        return self.simulator.describe(self)


def require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem from model.bind(...), not {type(problem).__name__}.")


def _read_again(
    simulator: Declaration,
    arguments: Arguments,
    expected: str,
    targets: tuple[str, ...],
    recursion: Recursion | None,
) -> Problem:
    """A jaxpr cannot be pickled, so another process runs the model's code, which must do the same there."""
    problem = replace(Problem.read(simulator, arguments), targets=targets)
    if problem._digest != expected:
        raise ModelChangedError(
            f"{_CHANGED.format(problem.name)} Another process imports a module afresh, so pass any value "
            "that you set in one as an argument."
        )
    return problem.with_recursion(recursion) if recursion else problem


def _uncomputed(program: Program, recording: Recording, inputs: Arrays) -> dict[str, Observation] | None:
    """The observations, if each part of them is an input or a constant."""
    trace = recording.uncomputed(inputs)
    seen = program.observations_in(trace) if trace.keys() == program.recording.trees.keys() else COMPUTED
    return None if any(leaf is COMPUTED for leaf in jax.tree.leaves(seen)) else jax.tree.map(np.asarray, seen)


@functools.partial(jax.jit, static_argnums=0)
def _observe_compiled(program: Program, inputs: Arrays) -> dict[str, Observation]:
    return program.observations(inputs)


def observe(program: Program, inputs: Arrays) -> dict[str, Observation]:
    """``program.observations`` as NumPy arrays. Data that pass straight through compile nothing."""
    with jax.enable_x64(True):
        seen = _uncomputed(program, program.recording, inputs)
        return seen or jax.tree.map(np.asarray, _observe_compiled(program, inputs))


@functools.partial(jax.jit, static_argnums=0)
def _spoiled_sites(program: Program, inputs: Arrays) -> dict[str, Any]:
    """By data site: is any term of the likelihood NaN at a point inside the support?"""
    free = program.split(jax.numpy.zeros(program.num_free))
    trace = program.trace(inputs, free, free=free)
    return {
        site.name: jax.numpy.isnan(site_log_prob(trace[site.name])).any()
        for site in program.of_kind("data")
        if site.observed
    }
