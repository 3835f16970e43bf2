"""A model as one jaxpr, which every method replays in place of the model's code.

Each sample site is a ``SAMPLE`` equation, whose value is left open: a replay may draw it, take it as given,
or keep the observation. The outputs are the sites' distributions and values.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from ts_ppl._core.seeds import as_key
from ts_ppl._jax.flow import Sources, dependencies
from ts_ppl._jax.identity import digest, output_digests
from ts_ppl._jax.jaxprs import bodies, equations, execute, interpret, interpret_inside
from ts_ppl.distributions.inspection import contents
from ts_ppl.distributions.sampling import sample
from ts_ppl.distributions.supports import bijection
from ts_ppl.distributions.wrapping import unwrap

Arrays = Mapping[str, Any]
# A site's "value". A sample site also has "fn", with its "base" and "mask", and its "scale"; and unless it is
# a factor, the "low" and "high" bounds of its support, and which entries of its value are "visible".
Message = dict[str, Any]
Trace = dict[str, Message]

CONSTANT = "<array {}>"  # the path of an array that the model encloses, or computes with NumPy
NOISE = ("noise", "")  # the source of random numbers that no site holds
COMPUTED = object()


@dataclass(frozen=True, eq=False)
class Statement:
    """A ``SAMPLE`` equation's operands are a key, any value that the model supplies, and the leaves of fn."""

    name: str
    fn: Any  # its pytree structure
    shape: tuple[int, ...]
    dtype: np.dtype
    has_value: bool

    def split(self, operands: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        return operands[0], operands[1] if self.has_value else None, list(operands[1 + self.has_value :])


SAMPLE, NEXT_KEY = Primitive("sample_site"), Primitive("next_key")
SAMPLE.def_abstract_eval(lambda *_, statement: jax.core.ShapedArray(statement.shape, statement.dtype))
NEXT_KEY.def_abstract_eval(lambda number, site: jax.core.ShapedArray((2,), np.uint32))


def subject(message: Message) -> Any:
    """What a site is: its distribution without expansions and masks, or its deterministic value."""
    return message.get("base", message["value"])


def _plain(leaf: Any) -> Any:
    """A literal as the number or the array that the model wrote, which needs no tracing to be read."""
    if isinstance(leaf, jax.Array):
        return leaf
    kind = next((kind for kind in (bool, int, float) if isinstance(leaf, kind)), np.asarray)
    return kind(leaf)


def _site_names(equation: JaxprEqn) -> list[str]:
    """Of the sample sites inside a scan or a conditional."""
    if equation.primitive.name not in ("scan", "cond"):
        return []
    inner = (inner for body in bodies(equation) for inner in equations(body))
    return [inner.params["statement"].name for inner in inner if inner.primitive is SAMPLE]


@dataclass
class _Replay:
    """Decides each open value; see ``Recording.replay``."""

    free: Collection[str]
    draw: Collection[str]
    key: Any
    proposal: Mapping[str, dist.Distribution]

    def run(self, body: ClosedJaxpr, operands: list[Any], values: Arrays) -> list[Any]:
        def rule(equation: JaxprEqn, operands: list[Any]) -> Any:
            if equation.primitive is SAMPLE:
                return [self._value(equation.params["statement"], operands, values)]
            if equation.primitive is NEXT_KEY:
                return [self._next_key(equation.params["site"])]
            if names := _site_names(equation):
                inside = {name: values[name] for name in names if name in values}
                return interpret_inside(equation, operands, self.run, inside)
            return execute(equation, operands)

        return interpret(body, operands, rule)

    def _next_key(self, site: str) -> Any:
        """As NumPyro's ``seed`` handler splits them: a site that is not drawn takes none."""
        if site and site not in self.draw:
            return np.zeros(2, np.uint32)
        rest, key = jax.random.split(as_key(self.key))
        self.key = jax.random.key_data(rest)
        return jax.random.key_data(key)

    def _value(self, statement: Statement, operands: list[Any], values: Arrays) -> Any:
        name, (key, supplied, leaves) = statement.name, statement.split(operands)
        if name in self.draw or name in self.free:
            fn = statement.fn.unflatten(map(_plain, leaves))
            if name in self.free and name not in self.draw:
                return jnp.asarray(bijection(fn)(values[name]), statement.dtype)
            fn = self.proposal.get(name, fn)
            fn = fn.expand(statement.shape[: len(statement.shape) - fn.event_dim])
            return jnp.asarray(sample(fn, unwrap(fn)[0], as_key(key)), statement.dtype)
        if name in values:
            return jnp.broadcast_to(jnp.asarray(values[name], statement.dtype), statement.shape)
        return supplied if statement.has_value else jnp.ones(statement.shape, statement.dtype)


@dataclass(frozen=True, eq=False)
class Recording:
    """What one run of a model did.

    Attributes:
        paths: Name the jaxpr's inputs, which are array arguments and lifted constants.
        trees: For each site, the structure of its ``Message``. Their leaves are the jaxpr's outputs.
        fields: For each site, the fields of its ``Site`` that need no data-flow analysis.
        opaque: It runs code that the jaxpr does not show, such as a callback's.
    """

    jaxpr: ClosedJaxpr
    paths: tuple[str, ...]
    trees: dict[str, Any]
    fields: dict[str, dict[str, Any]]
    opaque: bool

    @cached_property
    def input_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        avals = zip(self.paths, self.jaxpr.in_avals, strict=True)
        return {path: jax.ShapeDtypeStruct(aval.shape, aval.dtype) for path, aval in avals}

    def messages(self, outputs: Iterator[Any]) -> Trace:
        """The jaxpr's outputs, or what is known of each, by site."""
        return {
            name: tree.unflatten([next(outputs) for _ in range(tree.num_leaves)])
            for name, tree in self.trees.items()
        }

    @cached_property
    def abstract(self) -> Trace:
        """The messages, with a ``jax.ShapeDtypeStruct`` in place of each array."""
        return self.messages(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.jaxpr.out_avals)

    def replay(
        self,
        inputs: Arrays,
        values: Arrays,
        *,
        free: Collection[str] = (),
        draw: Collection[str] = (),
        key: Any = None,
        proposal: Mapping[str, dist.Distribution] | None = None,
    ) -> Trace:
        """The model's trace with ``values`` at its sample sites. Call it under ``jax.enable_x64(True)``.

        Values of the sites in ``free`` are unconstrained, and are mapped into the support. Sites in ``draw``
        are drawn afresh, observed or not, from the ``proposal`` if it names them; ``key`` is a pair of
        uint32. Any other site keeps its observation, or gets ones.
        """
        replay = _Replay(free, draw, np.zeros(2, np.uint32) if key is None else key, proposal or {})
        outputs = replay.run(self.jaxpr, [inputs[path] for path in self.paths], values)
        return self.messages(map(_plain, outputs))

    def uncomputed(self, inputs: Arrays, constant: Callable[[Any], Any] = np.asarray) -> Trace:
        """The inputs and constants that reach the messages unchanged; ``COMPUTED`` for all else."""

        def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            if equation.primitive is SAMPLE and equation.params["statement"].has_value:
                return [operands[1]]
            return [COMPUTED] * len(equation.outvars)

        return self.messages(iter(interpret(self.jaxpr, [inputs[p] for p in self.paths], rule, constant)))

    @cached_property
    def sources(self) -> dict[str, dict[str, Sources]]:
        """For each part of each message, what it reads: ``("site", name)``, ``("input", path)``, ``NOISE``.

        A sample site's value stands for itself. Under ``"supplied"`` is what its observation is made of.
        """
        supplied: dict[str, Sources] = {}

        def special(equation: JaxprEqn, operands: list[Sources]) -> list[Sources] | None:
            if equation.primitive is SAMPLE:
                statement = equation.params["statement"]
                reads = statement.split(operands)[1] or frozenset()
                supplied[statement.name] = supplied.get(statement.name, reads) | reads
                return [frozenset([("site", statement.name)])]
            return [frozenset([NOISE])] if equation.primitive is NEXT_KEY else None

        outputs = dependencies(self.jaxpr, [frozenset([("input", path)]) for path in self.paths], special)
        return {
            name: {part: frozenset().union(*jax.tree.leaves(tree)) for part, tree in message.items()}
            | {"supplied": supplied.get(name, frozenset())}
            for name, message in self.messages(iter(outputs)).items()
        }

    def digests(self, inputs: Mapping[str, str], *, conditional: bool = False) -> Trace:
        """The messages with a digest in place of each array, from a digest for each input.

        With ``conditional``, a sample site's value counts by its name alone, so that a distribution's digests
        leave out the observations; those of an observation are then under ``"supplied"``.
        """
        supplied: dict[str, str] = {}

        def special(equation: JaxprEqn, operands: list[str]) -> list[str] | None:
            if equation.primitive is not SAMPLE:
                return None
            statement = equation.params["statement"]
            key, value, leaves = statement.split(operands)
            supplied[statement.name] = digest(supplied.get(statement.name), value)
            whole = (
                () if conditional else (key, value, contents(statement.fn.unflatten(leaves)), statement.dtype)
            )
            return [digest(statement.name, statement.shape, whole)]

        outputs = output_digests(self.jaxpr, [inputs[path] for path in self.paths], special)
        return {
            name: contents(message) | {"supplied": supplied.get(name)}
            for name, message in self.messages(iter(outputs)).items()
        }

    @cached_property
    def digest(self) -> str:
        """Equal for two recordings that compute the same from equal inputs, unless they are opaque."""
        inputs = {path: digest(path, kind.shape, kind.dtype) for path, kind in self.input_types.items()}
        return digest(inputs, list(self.digests(inputs).items()))

    def value_digest(self, inputs: Arrays) -> str:
        """Equal for two recordings that compute the same from their own inputs, in any process."""
        return digest(list(self.digests({path: digest(inputs[path]) for path in self.paths}).items()))
