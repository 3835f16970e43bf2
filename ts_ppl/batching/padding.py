"""One program for data sets of many sizes: arrays are padded, and the added rows count for nothing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from ts_ppl._core.arrays import padded_rows
from ts_ppl._jax.identity import digest
from ts_ppl._jax.jaxprs import pruned
from ts_ppl._jax.tracing import with_constants
from ts_ppl.batching.padded_jaxpr import Axes, PaddedJaxpr, SizeMatters
from ts_ppl.model.problem import ModelChangedError, Problem
from ts_ppl.model.program import Density, Observation, Program
from ts_ppl.model.recording import Arrays, Recording

PADDING = "<padding>"  # the input that counts the rows added to each ragged length
_WORTH_A_PROGRAM = 2**18  # added rows: working through them takes as long as one more compilation
_FREE = 2**12
_COMPARED, _TRACES_AT_ONCE = 6, 128
# From how much shorter each ragged length is, to a run of the model at that size and its inputs.
Shorten = Callable[[Sequence[int]], tuple[Recording, Arrays]]


class _Run(NamedTuple):
    """The model at one size. Its constants may follow the size, so they are part of its traces."""

    program: Program
    constants: Arrays

    @classmethod
    def of(cls, problem: Problem, recording: Recording, inputs: Arrays) -> "_Run":
        constants = {path: array for path, array in inputs.items() if path not in problem.traced}
        return cls(Program(recording, problem.sites), constants)

    @property
    def outline(self) -> list[Any]:
        """What no size may change: the sites, their classes, and the shapes of the latent ones."""
        recording = self.program.recording
        sites = [
            (name, s["kind"], s["kind"] == "latent" and s["shape"]) for name, s in recording.fields.items()
        ]
        return [*sites, *map(_classes, recording.trees.values())]

    @property
    def jaxpr(self) -> ClosedJaxpr:
        """The recording's, as a function of the arguments alone."""
        return with_constants(self.program.recording.jaxpr, list(self.constants.values()))

    def trace(self, function: Callable[..., Any], arguments: Any) -> tuple[Any, Any]:
        """The jaxpr of ``function(program, inputs, *arguments)``, and the structure of its result."""
        types = {path: kind for path, kind in self.program.input_types.items() if path not in self.constants}

        def call(inputs: Arrays, *arguments: Any) -> Any:
            return function(self.program, {**inputs, **self.constants}, *arguments)

        jaxpr, result = jax.make_jaxpr(call, return_shape=True)(types, *arguments)
        return pruned(jaxpr), jax.tree.structure(result)


def _compared(
    function: Callable[..., Any], runs: Sequence[_Run], shortfalls: np.ndarray, arguments: Any
) -> tuple[PaddedJaxpr, Any]:
    """The padded form of ``function``, and the structure of its result; or ``SizeMatters``."""
    with jax.enable_x64(True):
        traces, trees = zip(*(run.trace(function, arguments) for run in runs), strict=True)
        if any(tree != trees[0] for tree in trees) or any(run.outline != runs[0].outline for run in runs):
            raise SizeMatters("other sites")
        return PaddedJaxpr(traces, shortfalls), trees[0]


def _classes(tree: Any) -> Any:
    """Of a pytree's structure, whose settings hold the size."""
    return (tree.node_data() or [None])[0], [*map(_classes, tree.children())]


@dataclass(frozen=True, eq=False)
class PaddedProgram(Program):
    """A program with one more input, ``PADDING``. Its densities and observations are those of the true rows.

    Attributes:
        runs: The model at the padded sizes, then at a few smaller ones, which show how the sizes enter.
        shortfalls: By how much the lengths are smaller in each of the latter, (runs - 1, lengths).
    """

    runs: tuple[_Run, ...]
    shortfalls: np.ndarray
    _jaxprs: dict[Any, tuple[PaddedJaxpr, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, problem: Problem, shorten: Shorten, shortfalls: np.ndarray) -> "PaddedProgram | None":
        """For a problem at the padded sizes. None if padding could change the density."""
        try:
            runs = [(problem.program.recording, problem.inputs), *map(shorten, shortfalls.tolist())]
            program = cls(
                runs[0][0], problem.sites, tuple(_Run.of(problem, *run) for run in runs), shortfalls
            )
            program.density_axes  # noqa: B018
        except ModelChangedError:
            raise
        except Exception:  # besides SizeMatters, the model itself may fail at another size
            return None
        return program

    def holds_at(self, problem: Problem, shorten: Shorten, shortfalls: np.ndarray) -> bool:
        """Does the model do the same at these sizes as in the runs? Python may branch on any one size.

        Each length is traced once at each of its values. Comparing the recordings alone makes that quick.
        """
        outline = self.runs[0].outline
        rows = np.unique(np.concatenate([np.unique(gaps, return_index=True)[1] for gaps in shortfalls.T]))
        new = [gaps for gaps in map(tuple, shortfalls[rows].tolist()) if gaps not in self._checked]
        for start in range(0, len(new), _TRACES_AT_ONCE):
            some = new[start : start + _TRACES_AT_ONCE]
            try:
                runs = [*self.runs, *(_Run.of(problem, *shorten(gaps)) for gaps in some)]
                if any(run.outline != outline for run in runs):
                    return False
                with jax.enable_x64(True):
                    PaddedJaxpr([run.jaxpr for run in runs], np.vstack([self.shortfalls, some]))
            except ModelChangedError:
                raise
            except Exception:
                return False
        self._checked.update(new)
        return True

    @functools.cached_property
    def _checked(self) -> set[tuple[int, ...]]:
        return set(map(tuple, self.shortfalls.tolist()))

    @functools.cached_property
    def input_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.recording.input_types | {
            PADDING: jax.ShapeDtypeStruct(self.shortfalls.shape[1:], np.int64)
        }

    @functools.cached_property
    def identity(self) -> tuple[Any, ...]:
        program, constants = self.runs[0]
        return program, digest(constants), tuple(self._padded_density[0].marks)

    @functools.cached_property
    def _padded_density(self) -> tuple[PaddedJaxpr, Any]:
        return self._padded(Program.density, (jax.ShapeDtypeStruct((self.num_free,), np.float64), None))

    @functools.cached_property
    def density_axes(self) -> Density:
        """For each array of a density, the length that each of its axes follows."""
        jaxpr, tree = self._padded_density
        return jax.tree.unflatten(tree, jaxpr.outputs)

    def axes(self, site: str) -> Axes:
        """The length that each axis follows, of a site's values or of a data site's terms."""
        return (self.density_axes.values | self.density_axes.pointwise).get(site, ())

    def _padded(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[PaddedJaxpr, Any]:
        leaves, tree = jax.tree.flatten(arguments)
        kinds = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        key = function, tree, tuple(kinds)
        if key not in self._jaxprs:
            # The first has shown that the model does not branch on the sizes, so later ones need fewer runs.
            count = 1 if self._jaxprs and self.shortfalls.shape[1] == 1 else len(self.shortfalls)
            runs, shortfalls = self.runs[: count + 1], self.shortfalls[:count]
            self._jaxprs[key] = _compared(function, runs, shortfalls, tree.unflatten(kinds))
        return self._jaxprs[key]

    def on_true_rows(self, function: Callable[..., Any], inputs: Arrays, *arguments: Any) -> Any:
        """``function(program, inputs, *arguments)`` as if nothing were padded. Results stay padded."""
        jaxpr, tree = self._padded(function, arguments)
        traced = {path: inputs[path] for path in self.recording.paths if path not in self.runs[0].constants}
        return tree.unflatten(jaxpr.run(inputs[PADDING], *jax.tree.leaves((traced, arguments))))

    def density(self, inputs: Arrays, point: Any, data: Arrays | None = None) -> Density:
        return self.on_true_rows(Program.density, inputs, point, data)

    def observations(self, inputs: Arrays) -> dict[str, Observation]:
        return self.on_true_rows(Program.observations, inputs)


def padded_stack(arrays: Sequence[np.ndarray], length: int) -> np.ndarray:
    """The arrays stacked, each with its last row repeated up to ``length`` rows."""
    sizes = np.fromiter(map(len, arrays), int, len(arrays))[:, None]
    return np.concatenate(arrays)[padded_rows(sizes.cumsum(0) - sizes, sizes.cumsum(0), length)]


def buckets(sizes: np.ndarray) -> list[np.ndarray]:
    """The positions in ``sizes``, split wherever that saves more work than one more compilation costs."""
    order = np.argsort(sizes, kind="stable")
    saved = np.arange(1, len(sizes) + 1) * (sizes[order[-1]] - sizes[order])
    if saved.max() <= _WORTH_A_PROGRAM:
        return [np.arange(len(sizes))]
    halves = map(np.sort, np.split(order, [saved.argmax() + 1]))
    return [half[part] for half in halves for part in buckets(sizes[half])]


def rounded_up(size: int, count: int) -> int:
    """A round length for ``count`` data sets of at most ``size`` rows, so that later batches can share it."""
    step = 1 << (size - 1).bit_length()
    while step > max(8, size // 16) and -size % step * count > _FREE:
        step //= 2
    return size + -size % step


def sizes_to_compare(sizes: np.ndarray) -> np.ndarray:
    """A few rows of ``sizes`` (members, lengths): the extremes first, then odd and even ones between."""
    distinct = np.unique(sizes, axis=0)
    chosen = [*distinct.argmin(0), *distinct.argmax(0)]
    between = np.linspace(0, len(distinct) - 1, _COMPARED).astype(int)[1:-1]
    chosen += [
        *between,
        *np.flatnonzero(distinct[:, 0] % 2)[:1],
        *np.flatnonzero(distinct[:, 0] % 2 == 0)[:1],
    ]
    return distinct[list(dict.fromkeys(chosen))]
