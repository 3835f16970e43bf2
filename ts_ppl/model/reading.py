"""Finds the form of its arguments that a model takes, and those of them that JAX can trace."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_no_times
from ts_ppl._jax.identity import digest
from ts_ppl._jax.tracing import forget_traces
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.flags import flag_error, require_flags
from ts_ppl.model.labelled import pandas_copy
from ts_ppl.model.recording import CONSTANT, Arrays, Recording
from ts_ppl.model.sites import Site, named
from ts_ppl.model.tracer import record

Recorded = tuple[Recording, dict[str, np.ndarray]]
_recent: deque[str] = deque(maxlen=256)


def read_model(model: Callable[..., Any], arguments: Arguments) -> tuple[Arguments, Recorded, Recorded]:
    """The arguments as the model takes them; its run on their values; and that with the most of them traced.

    The first run makes the model's own checks. An argument that the model hands to plain NumPy, or branches
    on, stays fixed in the second too, and what is computed from it becomes an input.
    """
    failures = []
    for converted in arguments.conversions():
        try:
            fixed = record(model, converted)
            fixed = record(model, converted) if forget_traces(fixed[0].jaxpr) else fixed
            break
        except Exception as error:
            failures.append(error)
    else:
        # The last attempt on pandas objects gets the furthest, unless it is their form that stops it.
        telling = DataError | ModelError | jax.errors.JAXTypeError
        failure = failures[-1] if converted.labelled and isinstance(failures[-1], telling) else failures[0]
        raise _explained(failure, model, arguments) from failure
    kept = converted.find(pd.Series, pd.DataFrame)
    replaced = {
        p: pandas_copy(v) for p, v in arguments.find(pd.Series, pd.DataFrame).items() if p not in kept
    }
    converted = replace(converted, originals=replaced)
    if replaced:
        converted, fixed = labelled_reading(model, converted, replaced, fixed) or (converted, fixed)

    def traced(paths: list[str]) -> Recorded | None:
        with contextlib.suppress(Exception):
            return record(model, converted, paths)
        return None

    paths = list(converted.find(np.ndarray))
    if not (paths and (most := traced(paths))):
        paths = [path for path in paths if len(paths) > 1 and traced([path])]
        most = (traced(paths) if paths else None) or fixed
    require_flags(model, converted, most[0])
    return converted, fixed, most


def labelled_reading(
    model: Callable[..., Any], arguments: Arguments, originals: dict[str, Any], as_arrays: Recorded
) -> tuple[Arguments, Recorded] | None:
    """The arguments with the pandas objects put back, and their run, if that differs from ``as_arrays``.

    Lookups by label, alignment and ``std`` make it differ. A Series that the model can take only as an array,
    as for ``x[:, None]``, stays one.
    """

    def run(paths: list[str]) -> tuple[Arguments, Recorded] | None:
        others = {path: value for path, value in originals.items() if path not in paths}
        restored = arguments.with_values({path: originals[path] for path in paths})
        restored = replace(restored, labelled=True, originals=others)
        try:
            return restored, record(model, restored)
        except DataError:
            raise
        except Exception:
            return None

    reading = run(list(originals))
    taken: list[str] = []
    for path in originals if reading is None and len(originals) > 1 else ():
        if more := run([*taken, path]):
            reading, taken = more, [*taken, path]
    return None if reading is None or _same_run(reading[1], as_arrays) else reading


def _same_run(first: Recorded, second: Recorded) -> bool:
    if first[0].digest == second[0].digest:  # sums in another order differ by rounding
        return all(np.allclose(a, second[1][path], 1e-12, 0, True) for path, a in first[1].items())
    return first[0].value_digest(first[1]) == second[0].value_digest(second[1])


def with_sizes_followed(
    model: Callable[..., Any], arguments: Arguments, recording: Recording, sites: dict[str, Site]
) -> dict[str, Site]:
    """The sites, with ``follows_size`` set where a trace cannot tie them to the rows.

    A black box or a callback does not show which entries make which row. So the model is run on one row less,
    to see which sites shrink with the data.
    """
    data = next((site for site in sites.values() if site.kind == "data" and site.shape[:1] > (2,)), None)
    alike = [
        site for site in sites.values() if data and site.kind != "data" and site.shape[:1] == data.shape[:1]
    ]
    if not (data and alike and recording.opaque):
        return sites
    rows = data.shape[0]
    tables = arguments.find(np.ndarray, pd.Series, pd.DataFrame).items()
    arrays = {path: value[:-1] for path, value in tables if value.shape[:1] == (rows,)}
    counts = {path: rows - 1 for path, value in arguments.find(int).items() if value == rows}
    supplied = named(recording.sources[data.name]["supplied"], "input")
    observed = {path: arrays[path] for path in supplied & arrays.keys()}

    def shrunk(*attempts: dict[str, Any]) -> set[str]:
        for values in filter(None, attempts):
            with contextlib.suppress(Exception):
                fields = record(model, arguments.with_values(values))[0].fields
                if fields[data.name]["shape"][0] == rows - 1:
                    return {name for name, site in fields.items() if site["shape"][:1] == (rows - 1,)}
        return set()

    # A parameter may take its length from an array that has as many entries by chance, so the data go first.
    widest = arrays, arrays | counts if len(counts) == 1 else {}
    by_kind = {
        kind: shrunk(observed if kind == "latent" else {}, *widest) for kind in {site.kind for site in alike}
    }
    return sites | {site.name: replace(site, follows_size=site.name in by_kind[site.kind]) for site in alike}


def _digest_with_constants(recording: Recording, inputs: Arrays) -> str:
    constants = itertools.takewhile(inputs.__contains__, map(CONSTANT.format, itertools.count()))
    return digest(recording.digest, [inputs[path] for path in constants])


def is_repeatable(recording: Recording, inputs: Arrays, again: Callable[[], Recorded]) -> bool:
    """Does another run of the model do the same? One that an earlier bind has made serves as well."""
    first = _digest_with_constants(recording, inputs)
    if first not in _recent:
        if first != _digest_with_constants(*again()):
            return False
        _recent.append(first)
    return True


def _data_sites(model: Callable[..., Any], arguments: Arguments) -> str:
    """The start of a message on empty data. An empty plate fails before its sites, so fillers stand in."""
    arrays = arguments.find(np.ndarray).items()
    filled = arguments.with_values({p: np.ones([n or 2 for n in a.shape]) for p, a in arrays if not a.size})
    try:
        sites = record(model, filled)[0].fields
    except Exception:
        return "The "
    return (
        f"Site {', '.join(repr(name) for name, site in sites.items() if site.get('observed'))} has no data: "
    )


def _runs_in_single_precision(model: Callable[..., Any], arguments: Arguments) -> bool:
    with contextlib.suppress(Exception):
        return bool(record(model, arguments, double=False))
    return False


def _explained(failure: Exception, model: Callable[..., Any], arguments: Arguments) -> Exception:
    if isinstance(failure, DataError | ModelError):
        return type(failure)(*failure.args)
    if error := flag_error(model, arguments):
        return error
    cause = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    arguments = next(arguments.conversions())
    for path, array in arguments.find(np.ndarray).items():
        if not array.size:
            return DataError(
                f"{_data_sites(model, arguments)}argument {path} is empty. Pass at least one value."
            )
        if np.isnan(array).any():
            return DataError(f"The model failed ({cause}), and argument {path} holds NaN. Drop or fill it.")
    for path, value in arguments.find(np.ndarray, pd.Series).items():
        require_no_times(f"The model failed ({cause}), and argument {path}", value)
    if isinstance(failure, jax.errors.TracerArrayConversionError):
        return ModelError(
            f"The model hands a value that is computed from a site to plain NumPy or SciPy ({cause}). Use "
            "jax.numpy. If the code cannot be written in JAX, wrap it in ts.distributions.BlackBox."
        )
    if isinstance(failure, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return ModelError(
            f"The model uses a traced value in Python control flow or plain NumPy ({cause}). Use jax.numpy, "
            "jnp.where or jax.lax.cond for anything computed from a site, as NUTS would also require. "
            "If the code cannot be written in JAX, wrap it in ts.distributions.BlackBox."
        )
    if isinstance(failure, TypeError) and _runs_in_single_precision(model, arguments):
        return ModelError(
            f"The model failed ({cause}). It is run in double precision, so create a loop's first state "
            "inside the model or with NumPy, with no 32-bit dtype."
        )
    if isinstance(failure, TypeError | AttributeError) and (absent := list(arguments.find(type(None)))):
        return ModelError(
            f"The model failed ({cause}), and argument {absent[-1]} is None. If that stands for the data, "
            "pass the sample size as its own argument, or bind stand-in data of the right shape."
        )
    return ModelError(f"The model failed on these arguments ({cause}). Check their shapes and types.")
