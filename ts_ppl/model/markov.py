"""Finds the Markov chains among a model's discrete latent sites, so that they can be summed out step by step.

A chain's steps are those of a scan, the sites of a Python loop, or the rows of an array. The data flow shows,
entry by entry, how many consecutive steps a term of the density reads, and that it keeps to one *lane*: one
of several independent series.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._jax.entries import VARIES, largest_labels
from ts_ppl.model.enumeration import MOST_STATES, Enumeration
from ts_ppl.model.forward import ChainTable
from ts_ppl.model.sites import Site

Strand = list[
    tuple[Site, int]
]  # the sites that hold one variable of the state, each with its number of steps


def _strands(summed: Sequence[Site]) -> tuple[list[Strand], list[Site]]:
    """And the sites that belong to no step."""
    loops: dict[Any, list[Site]] = {}
    for site in summed:
        loops.setdefault((site.statement, site.shape, site.states, site.scanned), []).append(site)
    strands: list[Strand] = []
    others: list[Site] = []
    for sites in loops.values():
        if sites[0].scanned:
            strands += [[(site, site.shape[0])] for site in sites]
        elif len(sites) > 2:
            strands.append([(site, 1) for site in sites])
        else:
            others += sites
    whole = []
    for site in reversed(others):
        for strand in strands:
            first, steps = strand[0]
            if site.name in first.parents and (site.states, site.size) == (first.states, first.size // steps):
                strand.insert(0, (site, 1))
                break
        else:
            if site.size == 1:
                whole.append(site)
            else:
                strands.append([(site, site.shape[0])])
    return strands, whole


def _spans(
    terms: Callable[..., Any], types: tuple[Any, Any]
) -> Callable[[dict[str, np.ndarray]], dict[str, tuple[np.ndarray, np.ndarray]]]:
    """From a number for each entry of some sites, to the least and the greatest that each term reads.

    The greatest is -1 for a term that reads none.
    """
    arrays = jax.tree.map(lambda kind: np.ones(kind.shape, kind.dtype), types)
    blank = jax.tree.map(lambda kind: np.full(kind.shape, VARIES), types)
    # Compiled ahead, so that it runs at once even while a density is being traced.
    lowered = jax.jit(lambda *pair: largest_labels(lambda both: terms(*both), *pair)).lower(arrays, blank)
    compiled = lowered.compile({"xla_backend_optimization_level": 0})

    def largest(numbers: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        labels = blank[0], blank[1] | {name: each + 1.0 for name, each in numbers.items()}
        return {name: np.asarray(read).astype(int) - 1 for name, read in compiled(arrays, labels).items()}

    def spans(numbers: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        top = max(each.max() for each in numbers.values())
        high, low = largest(numbers), largest({name: top - each for name, each in numbers.items()})
        return {name: (np.where(high[name] < 0, -1, top - low[name]), high[name]) for name in high}

    return spans


@dataclass(frozen=True)
class Chain:
    """How discrete sites are summed out by the forward algorithm.

    Attributes:
        others: The sites outside the chain, which are tried at every joint value.
        strands: They end at the same step.
        window: The most consecutive steps that a term reads.
        steps: Their number, with empty ones in front that make it a multiple of ``window``.
        slots: For each reader's terms, as in ``ChainTable``.
        ordered: No state's own distribution reads a later one.
    """

    others: Enumeration
    strands: list[Strand]
    window: int
    steps: int
    lanes: int
    slots: dict[str, np.ndarray]
    ordered: bool

    @classmethod
    def of(
        cls,
        summed: Sequence[Site],
        readers: tuple[Site, ...],
        terms: Callable[..., Any],
        types: tuple[Any, Any],
    ) -> "Chain | None":
        """The arguments are those of ``Enumeration.of``. None if a term reads too far along, or two lanes."""
        strands, whole = _strands(summed)
        if len(widths := {site.size // steps for strand in strands for site, steps in strand}) != 1:
            return None
        lanes, length = widths.pop(), max(sum(steps for _, steps in strand) for strand in strands)
        places = {}
        for strand in strands:
            start = (length - sum(steps for _, steps in strand)) * lanes
            for site, _ in strand:
                places[site.name] = np.arange(start, start := start + site.size).reshape(site.shape)
        with jax.enable_x64(True):
            spans = _spans(terms, types)
            by_step = spans({name: slots // lanes for name, slots in places.items()})
            by_lane = spans({name: slots % lanes for name, slots in places.items()})
        window = 1 + max(int((high - low).max()) for low, high in by_step.values())
        states = math.prod(len(strand[0][0].states or ()) for strand in strands)
        if window * math.log2(states) > math.log2(MOST_STATES) or any(
            (a != b).any() for a, b in by_lane.values()
        ):
            return None
        empty = -length % window
        slots = {
            name: np.where(last < 0, -1, (last + empty) * lanes + by_lane[name][1])
            for name, (_, last) in by_step.items()
        }
        ordered = all((by_step[name][1] == own // lanes).all() for name, own in places.items())
        others = Enumeration(tuple(whole), (), readers, {})
        return cls(others, strands, window, length + empty, lanes, slots, ordered)

    @property
    def readers(self) -> tuple[Site, ...]:
        return self.others.readers

    @property
    def name(self) -> str:
        return self.strands[0][-1][0].name

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(len(strand[0][0].states or ()) for strand in self.strands)

    @property
    def count(self) -> int:
        """How many times the model is evaluated."""
        return self.others.count * math.prod(self._sizes) ** self.window

    def _values(self, states: Any) -> dict[str, Any]:
        """The chain's sites, from the number of the state at each ``(step, lane)``."""
        values = {}
        for strand, numbers in zip(self.strands, jnp.unravel_index(states, self._sizes), strict=True):
            start = self.steps - sum(steps for _, steps in strand)
            for site, steps in strand:
                own = numbers[start : (start := start + steps)]
                values[site.name] = own.reshape(site.shape) + (site.states or (0,))[0]
        return values

    def at(self, whole: Any, states: Any) -> dict[str, Any]:
        """The values of all the summed sites at a ``ChainTable.draw``."""
        return self.others.values(jnp.asarray(self.others.states[0])[whole], None) | self._values(states)

    def tabulate(self, terms_at: Callable[[dict[str, Any]], dict[str, Any]]) -> ChainTable:
        """``terms_at`` maps values of the summed sites to the readers' log densities."""
        digits = (math.prod(self._sizes),) * self.window
        patterns = np.indices(digits).reshape(self.window, -1).T

        def at(whole: Any, pattern: Any) -> dict[str, Any]:
            states = jnp.tile(pattern[:, None], (self.steps // self.window, self.lanes))
            terms = terms_at(self.others.values(whole, None) | self._values(states))
            return {name: jnp.where(jnp.isnan(values), -jnp.inf, values) for name, values in terms.items()}

        absent = np.zeros((self.steps, len(patterns)), bool)
        for strand, numbers in zip(self.strands, np.unravel_index(patterns.T, self._sizes), strict=True):
            before = np.arange(self.steps - sum(steps for _, steps in strand))
            absent[before] |= numbers[before % self.window] > 0
        terms = jax.vmap(jax.vmap(at, (None, 0)), (0, None))(self.others.states[0], patterns)
        return ChainTable(terms, self.slots, absent, self.lanes, digits)
