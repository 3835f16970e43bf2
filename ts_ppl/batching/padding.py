"""One program for data sets of many sizes: arrays are padded, and the added rows count for nothing."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from ts_ppl.batching.row_plan import Plan
from ts_ppl.batching.row_rules import Axes, SizeMatters
from ts_ppl.model.execution import Message
from ts_ppl.model.program import Arrays, Density, Observation, Program
from ts_ppl.model.sites import conditionals

PADDING = "<padding>"  # the input that counts the rows added to each ragged length
_WORTH_A_PROGRAM = 2**18  # added rows: working through them takes as long as one more compilation
_FREE = 2**12
_PROBES, _TRACES_AT_ONCE = 6, 128


@dataclass(frozen=True, eq=False)
class PaddedProgram(Program):
    """``base`` with one more input, ``PADDING``. Its densities and observations are those of the true rows.

    Attributes:
        twins: The same model at smaller sizes. Comparing their traces shows how the sizes enter.
        shortfalls: By how much each twin's lengths are smaller, (twins, lengths).
    """

    base: Program = field(kw_only=True)
    twins: tuple[Program, ...] = field(kw_only=True)
    shortfalls: np.ndarray = field(kw_only=True)
    plans: dict[Any, tuple[Plan, Any]] = field(default_factory=dict, kw_only=True)

    @classmethod
    def of(cls, base: Program, lengths: Mapping[str, int], shortfalls: np.ndarray) -> "PaddedProgram | None":
        """None if padding could change the density. ``lengths`` numbers the length that each path follows."""
        types = base.input_types | {PADDING: jax.ShapeDtypeStruct(shortfalls.shape[1:], np.int64)}
        own: dict[str, Any] = {part.name: getattr(base, part.name) for part in fields(Program)}
        own["input_types"] = types
        twins = tuple(
            _shortened(base, {path: gaps[k] for path, k in lengths.items()}) for gaps in shortfalls.tolist()
        )
        program = cls(**own, base=base, twins=twins, shortfalls=shortfalls)
        try:
            program.density_axes  # noqa: B018
        except Exception:  # besides SizeMatters, the model itself may fail at another size
            return None
        return program

    def holds_at(self, lengths: Mapping[str, int], shortfalls: np.ndarray) -> bool:
        """Does the model do the same at these sizes as at the twins'? Python may branch on any one size.

        Each length is traced once at each of its values. Leaving out the densities makes that quick.
        """
        rows = np.unique(np.concatenate([np.unique(own, return_index=True)[1] for own in shortfalls.T]))
        new = [gaps for gaps in map(tuple, shortfalls[rows].tolist()) if gaps not in self._checked]
        for start in range(0, len(new), _TRACES_AT_ONCE):
            some = [*self.shortfalls.tolist(), *new[start : start + _TRACES_AT_ONCE]]
            others = [_shortened(self.base, {path: gaps[k] for path, k in lengths.items()}) for gaps in some]
            try:
                _compared(_laws_and_values, self.base, others, np.array(some), ())
            except Exception:
                return False
        self._checked.update(new)
        return True

    @functools.cached_property
    def _checked(self) -> set[tuple[int, ...]]:
        return set(map(tuple, self.shortfalls.tolist()))

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return self.base, tuple(self._density_plan[0].marks)

    @functools.cached_property
    def _density_plan(self) -> tuple[Plan, Any]:
        return self._plan(Program.density, (jax.ShapeDtypeStruct((self.num_free,), np.float64), None))

    @functools.cached_property
    def density_axes(self) -> Density:
        """For each array of a density, the length that each of its axes follows."""
        plan, tree = self._density_plan
        return jax.tree.unflatten(tree, plan.outputs)

    def axes(self, site: str) -> Axes:
        """The length that each axis follows, of a site's values or of a data site's terms."""
        return (self.density_axes.values | self.density_axes.pointwise).get(site, ())

    def _plan(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Plan, Any]:
        leaves, tree = jax.tree.flatten(arguments)
        kinds = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        key = function, tree, tuple(kinds)
        if key not in self.plans:
            # The first plan has shown that the model does not branch on the sizes, so later ones need less.
            count = 1 if self.plans and self.shortfalls.shape[1] == 1 else len(self.twins)
            self.plans[key] = _compared(
                function, self.base, self.twins[:count], self.shortfalls[:count], tree.unflatten(kinds)
            )
        return self.plans[key]

    def on_true_rows(self, function: Callable[..., Any], inputs: Arrays, *arguments: Any) -> Any:
        """``function(program, inputs, *arguments)`` as if nothing were padded. Results stay padded."""
        plan, tree = self._plan(function, arguments)
        own = {path: inputs[path] for path in self.base.input_types}
        return tree.unflatten(plan.run(inputs[PADDING], *jax.tree.leaves((own, arguments))))

    def density(self, inputs: Arrays, point: Any, data: Arrays | None = None) -> Density:
        return self.on_true_rows(Program.density, inputs, point, data)

    def observations(self, inputs: Arrays) -> dict[str, Observation]:
        return self.on_true_rows(Program.observations, inputs)


def _laws_and_values(program: Program, inputs: Arrays) -> list[Any]:
    trace = program.trace(inputs, {})
    values = [trace[site.name]["value"] for site in program.of_kind("data")]
    laws = conditionals(trace)
    # A law's structure holds its size. So only its families are kept, as the key of an empty entry.
    return [*jax.tree.leaves((laws, values)), {_families(jax.tree.structure(laws)): None}]


def _families(tree: Any) -> str:
    return f"{(tree.node_data() or [None])[0]}({','.join(map(_families, tree.children()))})"


def _compared(
    function: Callable[..., Any],
    base: Program,
    twins: Sequence[Program],
    shortfalls: np.ndarray,
    arguments: Any,
) -> tuple[Plan, Any]:
    """The plan for ``function`` and the structure of its result. Raises ``SizeMatters`` if there is none."""
    found = [_traced(function, program, arguments) for program in (base, *twins)]
    if any(other[1:] != found[0][1:] for other in found):
        raise SizeMatters("other sites")
    with jax.enable_x64(True):
        return Plan([own[0] for own in found], shortfalls), found[0][1]


def _traced(function: Callable[..., Any], program: Program, arguments: Any) -> tuple[Any, Any, list[Any]]:
    """The function's trace, the structure of its result, and the sites that the model visited."""
    visited: list[Any] = []

    def note(site: Message) -> None:
        is_latent = site["type"] == "sample" and not site["is_observed"]
        visited.append((site["type"], site.get("name"), is_latent and site["fn"].shape()))

    with jax.enable_x64(True), handlers.substitute(substitute_fn=note):
        trace = jax.make_jaxpr(lambda *own: function(program, *own), return_shape=True)
        jaxpr, result = trace(program.input_types, *arguments)
    return jaxpr, jax.tree.structure(result), visited


def _shortened(program: Program, gaps: Mapping[str, int]) -> Program:
    """The program with fewer rows in the arrays at these paths, and with these size arguments smaller."""
    types = {
        path: jax.ShapeDtypeStruct((kind.shape[0] - gaps[path], *kind.shape[1:]), kind.dtype)
        if path in gaps
        else kind
        for path, kind in program.input_types.items()
    }
    arguments = program.arguments.map(
        lambda path, value: value - gaps[path] if path in gaps and path not in types else value
    )
    return replace(program, arguments=arguments, input_types=types)


def padded(arrays: Sequence[np.ndarray], length: int) -> np.ndarray:
    """The arrays stacked, each with its last row repeated up to ``length`` rows."""
    sizes = np.fromiter(map(len, arrays), int, len(arrays))[:, None]
    return np.concatenate(arrays)[sizes.cumsum(0) - sizes + np.minimum(np.arange(length), sizes - 1)]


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


def probes(sizes: np.ndarray) -> np.ndarray:
    """A few rows of ``sizes`` (members, lengths): the extremes first, then odd and even ones between."""
    distinct = np.unique(sizes, axis=0)
    chosen = [*distinct.argmin(0), *distinct.argmax(0)]
    between = np.linspace(0, len(distinct) - 1, _PROBES).astype(int)[1:-1]
    chosen += [
        *between,
        *np.flatnonzero(distinct[:, 0] % 2)[:1],
        *np.flatnonzero(distinct[:, 0] % 2 == 0)[:1],
    ]
    return distinct[list(dict.fromkeys(chosen))]
