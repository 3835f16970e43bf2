"""Runs a model once under NumPyro's handlers, and gives its ``Recording``. Nothing else runs a model.

Sites are reached through ``handlers.substitute``, because it enters ``scan`` and ``cond``.
"""

import inspect
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.enclosed import find_enclosed
from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_no_times
from ts_ppl._core.seeds import as_key
from ts_ppl._jax.identity import opaque_equations
from ts_ppl._jax.jaxprs import pruned
from ts_ppl._jax.tracing import current_traces, lift_constants
from ts_ppl.distributions.black_box import boxes_in
from ts_ppl.distributions.inspection import freeze, hides_code, is_built_in
from ts_ppl.distributions.numpyro_censored import visible
from ts_ppl.distributions.supports import bounds, is_discrete
from ts_ppl.distributions.wrapping import rewrap, unwrap
from ts_ppl.model.arguments import Arguments, StandIn
from ts_ppl.model.recording import CONSTANT, NEXT_KEY, SAMPLE, Message, Recording, Statement
from ts_ppl.model.sites import describe_family, describe_site

# NumPyro's handler stack is global, so only one thread at a time may run a model.
_lock = threading.RLock()


def _numbers(leaf: Any) -> Any:
    """A leaf that a jaxpr can take, from a Series for example."""
    leaf = leaf.values if isinstance(leaf, StandIn) else leaf
    return leaf if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float) else as_numbers(leaf)


def _observed_value(site: Message, shape: tuple[int, ...]) -> Any:
    """The site's observation as an array of the shape that its density sees."""
    value = site["value"].values if isinstance(site["value"], StandIn) else site["value"]
    if not isinstance(value, jax.core.Tracer):
        value = as_numbers(value)
        if value is None:
            require_no_times(f"Site {site['name']!r}", site["value"])
            raise DataError(
                f"Site {site['name']!r} observes values that are not a regular array of numbers. "
                "Convert them first, with pandas.to_numeric or pandas.factorize for example."
            )
    if not value.size:
        raise DataError(f"Site {site['name']!r} observes an empty array. Pass at least one value.")
    try:
        full = np.broadcast_shapes(shape, value.shape)
    except ValueError:
        full = None
    if full is None or (value.ndim and np.prod(full) != value.size):
        raise DataError(
            f"Site {site['name']!r} observes an array of shape {value.shape}, but its distribution has shape "
            f"{shape}. Reshape the data (ravel() flattens a column), or correct the plate or size argument."
        )
    if value.shape != full:
        value = value.reshape(full) if value.ndim else jnp.broadcast_to(value, full)
    # Discrete data stay as they are if they are floats, so that NaN and fractions can be reported.
    if value.dtype == bool or not (is_discrete(site["fn"]) or value.dtype == float):
        value = value.astype(int if is_discrete(site["fn"]) else float)
    return value


def _widened(carry: Any) -> Any:
    def widen(leaf: Any) -> Any:
        wider = {"float32": float, "int32": int}.get(str(getattr(leaf, "dtype", "")))
        return leaf if wider is None else jnp.asarray(leaf, wider)

    return jax.tree.map(widen, carry)


def _require_no_enclosed_site(code: Any) -> None:
    """Code that runs on the host, later, cannot read a value that exists only in the trace."""
    if find_enclosed(code, lambda value: isinstance(value, jax.core.Tracer)):
        raise ModelError(
            "The function of a BlackBox or a callback encloses a value that the model computes. "
            "Pass it as a parameter: BlackBox(fn, value, ...) calls fn(rng, value, ...)."
        )


class _Tracer(numpyro.primitives.Messenger):
    """Puts a ``SAMPLE`` equation at each sample site, and a ``NEXT_KEY`` wherever the model takes a key.

    Attributes:
        notes: By site, the fields of its ``Site`` that only the running model shows.
    """

    def __init__(self, root: FrameType | None):
        super().__init__()
        self.notes: dict[str, dict[str, Any]] = {}
        self.opaque = False
        self._root = root
        self._statements: dict[tuple[Any, ...], str] = {}
        self._keys = self._depth = 0  # the keys taken so far, and the scans and conditionals that are open

    def process_message(self, site: Message) -> None:
        if site["type"] in ("prng_key", "control_flow") and site["kwargs"]["rng_key"] is None:
            site["kwargs"]["rng_key"] = as_key(self._next_key(""))
        self._depth += site["type"] == "control_flow"
        if site["type"] == "control_flow" and "history" in site["kwargs"]:
            step, start, *rest = site["args"]

            def wide_step(carry: Any, x: Any) -> Any:
                carry, result = step(carry, x)
                return _widened(carry), result

            # A scan's carry must keep its type, so one in single precision is widened to match the sites.
            site["args"] = (wide_step, _widened(start), *rest)

    def postprocess_message(self, site: Message) -> None:
        self._depth -= site["type"] == "control_flow"

    def _next_key(self, site: str) -> Any:
        self._keys += 1
        return NEXT_KEY.bind(number=self._keys, site=site)

    def visit(self, site: Message) -> None:
        if site["type"] == "plate" and site["value"] is None:
            site["args"], site["subsampled"] = (site["args"][0], None), True
            site["value"] = jnp.arange(site["args"][0])
        elif site["type"] == "param" and site["value"] is None and not site["args"]:
            # A random initial value must be the same in every run.
            with handlers.seed(rng_seed=as_key(np.zeros(2, np.uint32))):
                site["value"] = site["fn"]()
        elif site["type"] == "mutable":
            raise ModelError(f"Site {site['name']!r} is mutable state. Pass it as an argument instead.")
        elif site["type"] == "deterministic":
            self.notes[site["name"]] = self._origin(site["name"])
            site["value"] = site["value"].values if isinstance(site["value"], StandIn) else site["value"]
        elif site["type"] == "sample":
            self._sample(site)

    def _origin(self, name: str) -> dict[str, Any]:
        """Where the model declares a site. One that is declared inside another's statement serves that."""
        frame, lines, masks = inspect.currentframe(), [], []
        while frame is not None and frame is not self._root:
            lines.append((frame.f_code, frame.f_lasti))
            if frame.f_code is numpyro.sample.__code__:
                masks.append(frame.f_locals["obs_mask"] is not None)
            frame = frame.f_back
        return {
            "statement": self._statements.setdefault(tuple(lines), name),
            "part_of": "" if len(masks) < 2 else "obs_mask" if masks[1] else "reparam",
        }

    def _sample(self, site: Message) -> None:
        """Gives the site a distribution of its value's full shape, with any code of the user's frozen."""
        name, fn = site["name"], site["fn"]
        base, shape = unwrap(fn)[0], site["kwargs"]["sample_shape"] + fn.shape()
        is_factor, dtype = isinstance(base, dist.Unit), np.dtype(int if is_discrete(fn) else float)
        given = [] if site["value"] is None or is_factor else [_observed_value(site, shape)]
        shape, dtype = (given[0].shape, given[0].dtype) if given else (shape, dtype)
        fn = fn.expand(shape[: len(shape) - fn.event_dim])
        self.notes[name] = self._origin(name) | describe_family(base, shape)
        if not is_built_in(base):
            frozen = freeze(base, shape, int if is_discrete(fn) else float)
            fn, base = rewrap(fn, frozen), frozen
        if hides_code(base):
            self.opaque = True
            _require_no_enclosed_site([box.call for box in boxes_in(base)])
        site["fn"], site["kwargs"] = fn, site["kwargs"] | {"sample_shape": ()}
        if is_factor:
            site["value"] = jnp.zeros(shape) if site["value"] is None else site["value"]
            return
        # Inside a scan or a conditional NumPyro splits the keys itself.
        key = jax.random.key_data(numpyro.prng_key()) if self._depth else self._next_key(name)
        leaves, tree = jax.tree.flatten(fn)
        statement = Statement(name, tree, shape, np.dtype(dtype), bool(given))
        site["value"] = SAMPLE.bind(key, *given, *map(_numbers, leaves), statement=statement)


def with_sites_changed(model: Callable[..., Any], change: Callable[[Message], None]) -> Callable[..., Any]:
    """The model with ``change`` applied to each site, after its own handlers."""
    handler = numpyro.primitives.Messenger(model)
    handler.process_message = change
    return handler


def _outputs(message: Message) -> Message:
    """What a recording keeps of a site."""
    if message["type"] != "sample":
        return {"value": message["value"]}
    fn, value = message["fn"], message["value"]
    base, mask = unwrap(fn)
    kept = {"fn": fn, "base": base, "mask": mask, "scale": message["scale"], "value": value}
    if isinstance(base, dist.Unit):
        return kept
    return kept | {"visible": visible(fn, value), **dict(zip(("low", "high"), bounds(fn), strict=True))}


def record(
    model: Callable[..., Any], arguments: Arguments, paths: Collection[str] = (), *, double: bool = True
) -> tuple[Recording, dict[str, np.ndarray]]:
    """The model as it is now, and its inputs: the arguments at ``paths``, and the arrays that it encloses."""
    inputs = {path: array for path, array in arguments.find(np.ndarray).items() if path in paths}
    tracer, fields, trees = _Tracer(inspect.currentframe()), {}, {}

    def run(*arrays: Any) -> list[Any]:
        with (
            handlers.block(),
            handlers.trace() as trace,
            tracer,
            handlers.substitute(substitute_fn=tracer.visit),
        ):
            arguments.with_values(dict(zip(inputs, arrays, strict=True))).call(model)
        leaves: list[Any] = []
        for name, message in trace.items():
            is_array = message["type"] == "deterministic" and hasattr(message["value"], "shape")
            if is_array or message["type"] in ("sample", "param"):
                fields[name] = describe_site(message, trace, tracer.notes.get(name, {}))
            if is_array or message["type"] == "sample":
                outputs, trees[name] = jax.tree.flatten(_outputs(message))
                leaves += map(_numbers, outputs)
        return leaves

    with _lock, jax.enable_x64(double), current_traces():
        types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs.values()]
        jaxpr, constants = lift_constants(pruned(jax.make_jaxpr(run)(*types)))
    unseen = [equation.params for equation in opaque_equations(jaxpr)]
    _require_no_enclosed_site([params.get("callback") for params in unseen])
    if inputs and any(params.get("num_consts") for params in unseen):
        raise ModelError("A derivative rule runs later, so an argument that it may enclose cannot be traced.")
    inputs = {CONSTANT.format(i): array for i, array in enumerate(constants)} | inputs
    return Recording(jaxpr, tuple(inputs), trees, fields, tracer.opaque or bool(unseen)), inputs
