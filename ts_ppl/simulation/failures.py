"""A simulator's exception: marked with the parameters that caused it, and carried home from a worker."""

import contextlib
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

import cloudpickle
import numpy as np


def blame(failure: Exception, site: str, parameters: Mapping[str, np.ndarray]) -> None:
    """Add the ``parameters`` to the message, and as an attribute of that name. The type stays."""
    listing = ", ".join(
        f"{name}={np.array2string(value, separator=', ', threshold=24, floatmode='unique')}"
        if value.ndim
        else f"{name}={value.item()!r}"
        for name, value in parameters.items()
    )
    where = f"while simulating site {site!r} at {listing}"
    # Some exceptions build their message from fields, or use their arguments as data.
    if not failure.args or failure.args == (str(failure),):
        failure.args = (f"{failure} ({where})".lstrip(),)
    if where not in str(failure):
        failure.add_note(f"Raised {where}.")
    vars(failure).setdefault("parameters", dict(parameters))


def _rebuilt(kind: type[Exception], args: tuple[object, ...], fields: dict[str, object]) -> Exception:
    failure = kind.__new__(kind)
    failure.args = args
    vars(failure).update(fields)
    return failure


@dataclass(frozen=True)
class Failure:
    """An exception in a form that any executor can send. One that fails to unpickle breaks a process pool."""

    recipes: list[bytes]
    message: str
    trace: str

    @classmethod
    def of(cls, failure: Exception) -> "Failure":
        kind, recipes = type(failure), []
        marks = {name: value for name, value in vars(failure).items() if name in ("__notes__", "parameters")}
        for recipe in (failure, (kind, failure.args, vars(failure)), (kind, (str(failure),), marks)):
            with contextlib.suppress(Exception):
                recipes.append(cloudpickle.dumps(recipe))
        return cls(recipes, str(failure), "".join(traceback.format_exception(failure)))

    def exception(self) -> Exception:
        """The original, as nearly as it can be rebuilt, with the worker's traceback as its cause."""
        rebuilt: Exception = RuntimeError(self.trace)
        for recipe in self.recipes:
            with contextlib.suppress(Exception):
                loaded = cloudpickle.loads(recipe)
                rebuilt = _rebuilt(*loaded) if isinstance(loaded, tuple) else loaded
                if str(rebuilt) == self.message:
                    break
        rebuilt.__cause__ = RuntimeError(f"In a worker:\n{self.trace}")
        return rebuilt
