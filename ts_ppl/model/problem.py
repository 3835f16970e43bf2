"""``simulator`` and ``Problem``: a NumPyro model together with its arguments."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import jax
import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.dependence import Dependence
from ts_ppl.model.program import Observation, Program, site_log_prob
from ts_ppl.model.roles import choose_data, choose_targets
from ts_ppl.model.sites import Site, read_sites

if TYPE_CHECKING:
    from ts_ppl.batching.batch import Batch


class Simulator:
    """A NumPyro model with a ``bind`` method. Calling it runs the model as before."""

    def __init__(self, model: Callable[..., Any], targets: Sequence[str] | None, data: Sequence[str] | None):
        if not callable(model):
            raise TypeError(f"ts.simulator takes a NumPyro model, which is a function, not {model!r}.")
        functools.update_wrapper(self, model, updated=())
        self.model = model
        self.targets = [targets] if isinstance(targets, str) else targets
        self.data = [data] if isinstance(data, str) else data

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> "Simulator":
        if instance is None:
            return self
        return Simulator(self.model.__get__(instance, owner), self.targets, self.data)

    def bind(self, /, *args: Any, **kwargs: Any) -> "Problem":
        """The model with these arguments. Raises ``DataError`` or ``ModelError`` if they cannot be used."""
        return Problem.read(self, Arguments.bind(self.model, args, kwargs))


@overload
def simulator(
    model: Callable[..., Any], *, targets: Sequence[str] | None = None, data: Sequence[str] | None = None
) -> Simulator: ...
@overload
def simulator(
    *, targets: Sequence[str] | None = None, data: Sequence[str] | None = None
) -> Callable[[Callable[..., Any]], Simulator]: ...
def simulator(
    model: Callable[..., Any] | None = None,
    *,
    targets: Sequence[str] | None = None,
    data: Sequence[str] | None = None,
) -> Any:
    """Declare a NumPyro model as a simulator, with or without options.

    ``data`` names the sites that estimators read; the default is the observed ones. ``targets`` names the
    sites to estimate; the default is the continuous latent sites and the quantities derived from them.
    """
    if model is None:
        return lambda model: Simulator(model, targets, data)
    return Simulator(model, targets, data)


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A model with its own arguments. ``print(problem)`` tells what was found and which methods apply."""

    simulator: Simulator
    program: Program
    inputs: dict[str, np.ndarray]
    observations: dict[str, Observation]
    data_sites: tuple[str, ...]
    targets: tuple[str, ...]

    @classmethod
    def read(cls, simulator: Simulator, arguments: Arguments, *, check: bool = True) -> "Problem":
        with jax.enable_x64(True):
            program = _read_program(simulator, arguments)
            arrays = program.arguments.find(np.ndarray)
            inputs = {path: arrays[path] for path in program.input_types}
            data = choose_data(program, simulator.data)
            targets = choose_targets(program, simulator.targets)
            problem = cls(simulator, program, inputs, observe(program, inputs), data, targets)
            if check:
                problem.check(inputs, problem.observations)
        return problem

    @property
    def sites(self) -> dict[str, Site]:
        return self.program.sites

    @property
    def name(self) -> str:
        return getattr(self.simulator, "__name__", type(self.simulator.model).__name__)

    @property
    def observed(self) -> dict[str, np.ndarray]:
        """The values at the observed sites."""
        return {name: found.value for name, found in self.observations.items() if found.value is not None}

    @functools.cached_property
    def laws(self) -> Dependence:
        return self.program.laws(self.inputs)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two problems that differ in their observations and masks alone."""
        return self.laws.digest(*self.program.law_labels)

    def domain(self, name: str, found: Observation | None = None) -> Domain:
        """The values that a site can take, whatever the other sites' values are."""
        site = self.sites[name]
        if not site.sampled:
            return Domain()
        found = found or self.observations[name]
        low, high = np.asarray(found.low, float), np.asarray(found.high, float)
        return Domain(low, high, *site.open_bounds, site.discrete, site.joint)

    def check(self, inputs: dict[str, np.ndarray], observations: dict[str, Observation]) -> None:
        """Raise a DataError if these inputs, which have the bound ones' shapes, cannot be used."""
        for name, found in observations.items():
            if found.value is not None:
                self.domain(name, found).require(name, found.value, found.mask)
        # NaN in a covariate is fine if the model masks or replaces it.
        holes = {path: np.isnan(array) for path, array in inputs.items() if np.isnan(array).any()}
        if holes and self.observed:
            with jax.enable_x64(True):
                spoiled = [name for name, bad in _spoiled_sites(self.program, inputs).items() if bad]
            if spoiled:
                path, hole = next(iter(holes.items()))
                raise DataError(
                    f"Argument {path} has {hole.sum()} NaN values, the first at position "
                    f"{np.argwhere(hole)[0].tolist()}, and they reach site {spoiled[0]!r}. "
                    "Drop those rows, fill them in, or mask them in the model."
                )

    def batch(self, /, **arguments: Any) -> "Batch":
        """The same model on many data sets.

        Each named argument takes one value per data set: a stacked array, a list, a mapping or a pandas
        group-by. The other arguments stay as bound.
        """
        from ts_ppl.batching.batch import Batch

        return Batch.of(self, arguments)

    def __repr__(self) -> str:
        from ts_ppl.model.description import describe

        return describe(self)


def _read_program(simulator: Simulator, arguments: Arguments) -> Program:
    model, failures = simulator.model, []
    for reading in arguments.readings():
        try:
            sites = read_sites(functools.partial(reading.call, model), simulator.data or ())
            break
        except Exception as failure:
            failures.append(failure)
    else:
        raise _explained(failures[0], model, arguments) from failures[0]

    types = {p: jax.ShapeDtypeStruct(a.shape, a.dtype) for p, a in reading.find(np.ndarray).items()}

    def traces(paths: Sequence[str]) -> bool:
        # An argument that the model hands to plain NumPy, or branches on, has to stay a constant.
        try:
            probe = Program(model, reading, sites, {})
            jax.make_jaxpr(lambda inputs: probe.observations(inputs))({path: types[path] for path in paths})
        except Exception:
            return False
        return True

    paths = list(types) if traces(list(types)) else [path for path in types if traces([path])]
    return Program(model, reading, sites, {path: types[path] for path in paths})


def _data_sites(model: Callable[..., Any], arguments: Arguments) -> str:
    """The start of a message on empty data. An empty plate fails before its sites, so fillers stand in."""
    arrays = arguments.find(np.ndarray).items()
    filled = arguments.with_values({p: np.ones([n or 2 for n in a.shape]) for p, a in arrays if not a.size})
    try:
        sites = read_sites(functools.partial(filled.call, model), ())
    except Exception:
        return "The "
    return f"Site {', '.join(repr(s.name) for s in sites.values() if s.observed)} has no data: "


def _explained(failure: Exception, model: Callable[..., Any], arguments: Arguments) -> Exception:
    if isinstance(failure, DataError | ModelError):
        return type(failure)(*failure.args)
    cause = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    reading = next(arguments.readings())
    for path, array in reading.find(np.ndarray).items():
        if not array.size:
            return DataError(
                f"{_data_sites(model, reading)}argument {path} is empty. Pass at least one value."
            )
        if np.isnan(array).any():
            return DataError(f"The model failed ({cause}), and argument {path} holds NaN. Drop or fill it.")
    if isinstance(failure, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return ModelError(
            f"The model uses a traced value in Python control flow or plain NumPy ({cause}). Use jax.numpy, "
            "jnp.where or jax.lax.cond for anything computed from a site, as NUTS would also require."
        )
    if "NoneType" in cause and (absent := list(reading.find(type(None)))):
        return ModelError(
            f"The model failed ({cause}), and argument {absent[-1]} is None. To train before any data exist, "
            "pass the sample size as its own argument, or bind stand-in data of the right shape."
        )
    if isinstance(failure, TypeError) and re.search(r"(float|int)32", str(failure)):
        return ModelError(
            f"The model failed ({cause}). It is run in double precision, so create a loop's first state "
            "inside the model or with NumPy, with no 32-bit dtype."
        )
    return ModelError(f"The model failed on these arguments ({cause}). Check their shapes and types.")


@functools.partial(jax.jit, static_argnums=0)
def _observe_compiled(program: Program, inputs: dict[str, np.ndarray]) -> dict[str, Observation]:
    return program.observations(inputs)


def observe(program: Program, inputs: dict[str, np.ndarray]) -> dict[str, Observation]:
    """``program.observations`` as NumPy arrays. Data that pass straight through compile nothing."""
    found: dict[str, Observation] = {}
    with jax.enable_x64(True):
        jax.make_jaxpr(lambda: found.update(program.observations(inputs)))()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(found)):
            found = _observe_compiled(program, inputs)
    return jax.tree.map(np.asarray, found)


@functools.partial(jax.jit, static_argnums=0)
def _spoiled_sites(program: Program, inputs: dict[str, np.ndarray]) -> dict[str, Any]:
    """By data site: is any term of the likelihood NaN at a point inside the support?"""
    free = program.split(jax.numpy.zeros(program.num_free))
    trace = program.trace(inputs, free, free=free)
    return {
        site.name: jax.numpy.isnan(site_log_prob(trace[site.name])).any()
        for site in program.of_kind("data")
        if site.observed
    }
