"""Simulates a model whose distributions read its observed arguments, as ``Normal(phi * y[:-1])`` does.

The rows are drawn one after another into those arguments, in an order that ``ordering`` has found.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from ts_ppl._core.seeds import as_key
from ts_ppl._jax.identity import digest
from ts_ppl._jax.incremental import Incremental, Snapshot, row_positions
from ts_ppl._jax.jaxprs import interpret, pruned
from ts_ppl._jax.lowering import lowered
from ts_ppl.distributions.batch_rows import draw, with_one_row
from ts_ppl.model.recording import Arrays, Recording, Trace

Place = tuple[str, str]  # ("input", path) or ("site", name)


class Series(NamedTuple):
    """A site that observes entries of an argument.

    Attributes:
        positions: The flat position in the argument of each entry of the whole series.
        lead: So many first values along ``axis`` come before those that the site observes.
    """

    path: str
    positions: np.ndarray
    axis: int = 0
    lead: int = 0

    @property
    def first(self) -> np.ndarray:
        return self.positions.take(range(self.lead), self.axis)

    @property
    def observed(self) -> np.ndarray:
        return np.delete(self.positions, range(self.lead), self.axis) if self.lead else self.positions

    def read(self, inputs: Arrays) -> Any:
        """The whole series."""
        return inputs[self.path].ravel()[self.positions]


class Turns(NamedTuple):
    """When a site is drawn.

    Attributes:
        axis: It is drawn row by row along this axis; or all at once, if None.
        ticks: That of each row. A row reads only what has an earlier one.
        leaf_axes: The axis of each leaf of its distribution that runs along the rows. None if a row can only
            be picked from a draw of them all.
    """

    axis: int | None
    ticks: np.ndarray
    leaf_axes: tuple[int | None, ...] | None


def distributions_of(recording: Recording, names: Sequence[str], arrays: Mapping[Place, Any]) -> ClosedJaxpr:
    """From ``arrays``, in the order of their sorted keys, to the leaves of these sites' distributions."""

    def leaves(arrays: Mapping[Place, Any]) -> list[Any]:
        trace = recording.replay(*(_of_kind(arrays, kind) for kind in ("input", "site")))
        return jax.tree.leaves([trace[name]["base"] for name in names])

    return lowered(pruned(jax.make_jaxpr(leaves)(arrays)))


def _of_kind(arrays: Mapping[Place, Any], kind: str) -> dict[str, Any]:
    return {name: array for (source, name), array in arrays.items() if source == kind}


def _written(array: Any, positions: Any, values: Any) -> Any:
    """Positions past the end are left out."""
    flat, values = jnp.ravel(array), jnp.ravel(values).astype(array.dtype)
    return flat.at[jnp.ravel(positions)].set(values, mode="drop").reshape(array.shape)


@dataclass(frozen=True, eq=False)
class Recursion:
    """How a model's data feed back into its distributions. It holds no values.

    Attributes:
        series: The sites whose observations are read from the arguments.
        turns: Those sites, and any that lie between them in the flow of the data.
        reads: By site, the members of ``series`` that it reads from the arguments.
        later: The sites that depend on any of those.
        finished: For each scan, the number of its steps that are final at each tick. None if the
            distributions have to be computed whole at every tick.
    """

    series: dict[str, Series]
    turns: dict[str, Turns]
    reads: dict[str, frozenset[str]]
    later: frozenset[str]
    finished: tuple[np.ndarray, ...] | None

    @cached_property
    def digest(self) -> str:
        return digest(self.series, self.turns, self.finished)

    def place(self, name: str) -> Place:
        return ("input", self.series[name].path) if name in self.series else ("site", name)

    def started(self, inputs: Arrays, first: Arrays) -> dict[str, Any]:
        """The inputs with other ``first`` values for some series."""
        inputs = dict(inputs)
        for name, values in first.items():
            series = self.series[name]
            inputs[series.path] = _written(inputs[series.path], series.first, values)
        return inputs

    def replay(
        self, recording: Recording, inputs: Arrays, values: Arrays, draw: Collection[str] = (), **options: Any
    ) -> Trace:
        """As ``Recording.replay``. A series may be given whole, and its message has it as ``"series"``."""
        inputs, values = dict(inputs), dict(values)
        for name in [name for name in self.series if name in values]:
            series, given = self.series[name], values.pop(name)
            whole = jnp.shape(given) == series.positions.shape
            positions = series.positions if whole else series.observed
            inputs[series.path] = _written(
                inputs[series.path], positions, jnp.broadcast_to(given, positions.shape)
            )
        if any(name in draw for name in self.turns):
            keys = jax.random.key_data(jax.random.split(as_key(options["key"]), 3))
            first = {n for n in draw if n not in self.later or n in (options.get("proposal") or ())}
            trace = recording.replay(inputs, values, draw=first, **options | {"key": keys[0]})
            arrays = {("input", path): array for path, array in inputs.items()} | {
                ("site", name): message["value"]
                for name, message in trace.items()
                if "low" in message and name not in self.series
            }
            stepped = [name for name in self.turns if name in draw and name not in first]
            arrays |= self._run(recording, jax.tree.map(jnp.asarray, arrays), stepped, keys[1])
            inputs, drawn = _of_kind(arrays, "input"), _of_kind(arrays, "site")
            values |= {name: drawn[name] for name in (*first, *stepped) if name in drawn}
            draw, options = set(draw) - first - set(stepped), options | {"key": keys[2]}
        trace = recording.replay(inputs, values, draw=draw, **options)
        for name, series in self.series.items():
            trace[name]["series"] = series.read(inputs).astype(trace[name]["value"].dtype)
        return trace

    def _run(
        self, recording: Recording, arrays: dict[Place, Any], stepped: list[str], key: Any
    ) -> dict[Place, Any]:
        """The arrays that the sites in ``stepped`` are drawn into."""
        traced, places = distributions_of(recording, list(self.turns), arrays), sorted(arrays)
        filling = {place: arrays[place] for place in map(self.place, self.turns)}
        bases = jax.tree.structure([recording.abstract[name]["base"] for name in self.turns])
        count = 1 + max(turns.ticks.max() for turns in self.turns.values())
        rows = {name: np.full(count, -1) for name in stepped}
        for name in stepped:
            rows[name][self.turns[name].ticks] = np.arange(len(self.turns[name].ticks))
        arguments = [None if place in filling else arrays[place] for place in places]
        incremental = None if self.finished is None else Incremental(traced, arguments)
        if incremental and not incremental.is_compact:
            incremental = None

        def tick(state: Any, now: Any) -> Any:
            (filling, progress), (number, rows, finished) = state, now
            current = [filling.get(place, arrays[place]) for place in places]
            if incremental:
                snapshot, leaves = incremental.advance(current, progress, finished), incremental.outputs
            else:
                snapshot, leaves = Snapshot(current, {}), interpret(traced, current)
            filling = dict(filling)
            for i, (name, base) in enumerate(zip(self.turns, bases.unflatten(leaves), strict=True)):
                if name in rows:
                    words = key + jnp.stack([number, i]).astype(np.uint32)
                    place, shape = self.place(name), recording.abstract[name]["value"].shape
                    positions, values = self._row(name, base, shape, snapshot, rows[name].clip(0), words)
                    positions = jnp.where(rows[name] < 0, filling[place].size, positions)
                    filling[place] = _written(filling[place], positions, values)
            return (filling, list(snapshot.progress.values())), None

        start = filling, incremental.start() if incremental else []
        return jax.lax.scan(tick, start, (np.arange(count), rows, self.finished))[0][0]

    def _row(
        self, name: str, base: Any, shape: tuple[int, ...], snapshot: Snapshot, row: Any, key: Any
    ) -> tuple[Any, Any]:
        """Where a row of a site goes in its array, and a draw of it."""
        axis, _, leaf_axes = self.turns[name]
        within = (
            np.arange(np.prod(shape, dtype=int)) if axis is None else row_positions(shape, axis, row).ravel()
        )
        positions = jnp.ravel(self.series[name].observed)[within] if name in self.series else within
        if axis is None or leaf_axes is None:
            return positions, jnp.ravel(draw(jax.tree.map(snapshot.whole, base), shape, key))[within]
        leaves, tree = jax.tree.flatten(base)
        # On a copy, or the rows would be read from a whole leaf that is otherwise dead code.
        leaves = [
            snapshot.copy().whole(leaf) if along is None else snapshot.row(leaf, along, row)
            for leaf, along in zip(leaves, leaf_axes, strict=True)
        ]
        one = (*shape[:axis], 1, *shape[axis + 1 :])
        return positions, draw(with_one_row(tree.unflatten(leaves), shape[axis]), one, key)
