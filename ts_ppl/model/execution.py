"""Runs a model once under NumPyro's handlers, with chosen values at its sites.

Everything goes through ``handlers.substitute``, because it enters ``scan`` and ``cond``. ``Predictive``
and ``handlers.uncondition`` do not redraw observed sites there.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError
from ts_ppl.distributions.sampling import sample

Message = dict[str, Any]
Trace = dict[str, Message]


def unwrap(fn: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """The distribution inside any expansion, ``to_event`` and mask; and the mask, aligned with the value."""
    mask: Any = True
    while isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            # The mask is a pytree field: data if it is an array, static if it is a bool.
            data, static = fn.tree_flatten()
            own = data[fn.gather_pytree_data_fields().index("_mask")]
            if own is None:
                own = static[fn.gather_pytree_aux_fields().index("_mask")]
            else:
                own = own.reshape(own.shape + (1,) * fn.event_dim)
            mask = own if mask is True else mask & own
        fn = fn.base_dist
    return fn, mask


def is_discrete(fn: dist.Distribution) -> bool:
    return fn.support is not None and bool(fn.support.is_discrete)


def is_factor(site: Message) -> bool:
    return isinstance(unwrap(site["fn"])[0], dist.Unit)


def _observed_value(site: Message, shape: tuple[int, ...]) -> Any:
    """The site's observation as an array of the shape that its density sees."""
    value = site["value"]
    if not isinstance(value, jax.core.Tracer):
        value = as_numbers(value)
        if value is None:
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


def _standardise(site: Message) -> None:
    """Give every sample site a distribution of its value's full shape, and undo subsampling."""
    if site["type"] == "plate" and site["value"] is None:
        site["args"], site["subsampled"] = (site["args"][0], None), True
        site["value"] = jnp.arange(site["args"][0])
    if site["type"] == "param" and site["value"] is None and not site["args"]:
        with handlers.seed(rng_seed=0):  # a random initial value must be the same in every run
            site["value"] = site["fn"]()
    if site["type"] != "sample":
        return
    fn = site["fn"]
    shape = site["kwargs"]["sample_shape"] + fn.shape()
    dtype = int if is_discrete(fn) else float
    if site["value"] is not None and not is_factor(site):
        site["value"] = _observed_value(site, shape)
        shape, dtype = site["value"].shape, site["value"].dtype
    site["fn"] = fn.expand(shape[: len(shape) - fn.event_dim])
    site["kwargs"] = site["kwargs"] | {"sample_shape": ()}
    # A scan stacks its steps afterwards, which is how a scanned site is recognised.
    site["infer"] = site["infer"] | {"step_ndim": len(shape), "dtype": np.dtype(dtype)}


def _widened(carry: Any) -> Any:
    def widen(leaf: Any) -> Any:
        wider = {"float32": float, "int32": int}.get(str(getattr(leaf, "dtype", "")))
        return leaf if wider is None else jnp.asarray(leaf, wider)

    return jax.tree.map(widen, carry)


class _DoubleCarries(numpyro.primitives.Messenger):
    """A scan's carry must keep its type, so one in single precision is widened to match the sites."""

    def process_message(self, site: Message) -> None:
        if site["type"] == "control_flow" and "history" in site["kwargs"]:
            step, start, *rest = site["args"]

            def wide_step(carry: Any, x: Any) -> Any:
                carry, result = step(carry, x)
                return _widened(carry), result

            site["args"] = (wide_step, _widened(start), *rest)


def run(
    call: Callable[[], Any],
    values: Mapping[str, Any],
    *,
    free: Collection[str] = (),
    draw: Collection[str] = (),
    key: Any = None,
    laws: Mapping[str, dist.Distribution] | None = None,
) -> Trace:
    """Trace ``call()`` with ``values`` at its sample sites.

    Values of the sites in ``free`` are unconstrained, and are mapped into the support. Sites in ``draw``
    are drawn afresh, observed or not, from ``laws`` if it names them. Any other site without a value gets a
    placeholder.
    """

    def finish(site: Message) -> None:
        if site["type"] != "sample":
            return
        fn, name = site["fn"], site["name"]
        if name in draw:
            law = (laws or {}).get(name, fn)
            law = law.expand(fn.shape()[: len(fn.shape()) - law.event_dim])
            site["value"] = sample(law, unwrap(law)[0], numpyro.prng_key())
        elif name in free:
            site["value"] = biject_to(fn.support or dist.constraints.real)(site["value"])
        elif site["value"] is None:
            site["value"] = jnp.ones(fn.shape(), site["infer"]["dtype"])
        if name in draw or name in values:  # a scan's carry must keep its type
            site["value"] = jnp.asarray(site["value"], site["infer"]["dtype"])

    with (
        handlers.trace() as trace,
        handlers.seed(rng_seed=jax.random.wrap_key_data(np.zeros(2, np.uint32) if key is None else key)),
        handlers.substitute(substitute_fn=finish),
        handlers.substitute(data=dict(values)),
        handlers.substitute(substitute_fn=_standardise),
        _DoubleCarries(),
    ):
        call()
    return trace
