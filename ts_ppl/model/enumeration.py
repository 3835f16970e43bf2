"""Sums discrete latent sites out of a model's density.

A site with few joint values, such as a change point, is tried at each of them. Sites with a value for each
row, such as a mixture's labels, are set to one state in all rows at once, and summed row by row. That is
exact if each row reads its own state alone, which the data flow shows. ``markov`` takes the other case.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from ts_ppl._jax.axes import MIXED, follow_axis
from ts_ppl.model.sites import Site

MOST_STATES, MOST_TERMS = 4096, 2**26
LEAST_TERM = -1e9


def _count_states(site: Site) -> int:
    """How many values one entry of a finite site can take."""
    return len(site.states or ())


def _row_axes(site: Site) -> list[int]:
    return [axis for axis, size in enumerate(site.shape) if size != 1]


def _rows(site: Site) -> tuple[int, ...]:
    return tuple(site.shape[axis] for axis in _row_axes(site))


def _product(sites: Sequence[Site], entries: Sequence[int]) -> np.ndarray:
    ranges = [site.states or () for site, count in zip(sites, entries, strict=True) for _ in range(count)]
    return np.array(list(itertools.product(*ranges)), int)


@dataclass(frozen=True)
class Enumeration:
    """How a model's discrete latent sites are summed out.

    Attributes:
        whole: Sites that are tried at every joint value.
        by_row: Sites that are summed row by row.
        readers: Every site whose density depends on them, themselves included.
        axes: For each reader, the axes of its terms along which those rows lie; none if it reads no row, and
            None if a term reads several.
    """

    whole: tuple[Site, ...]
    by_row: tuple[Site, ...]
    readers: tuple[Site, ...]
    axes: dict[str, tuple[int, ...] | None]

    @classmethod
    def of(
        cls,
        summed: Sequence[Site],
        readers: tuple[Site, ...],
        terms: Callable[..., Any],
        types: tuple[Any, Any],
    ) -> "Enumeration":
        """``terms(inputs, values)`` gives the readers' log densities, from arrays of these ``types``."""
        with jax.enable_x64(True):
            traced, shapes = jax.make_jaxpr(terms, return_shape=True)(*types)

        def axes_of(sites: Sequence[Site]) -> dict[str, tuple[int, ...] | None]:
            paths = []
            for axes in zip(*map(_row_axes, sites), strict=False):
                seeds = {site.name: axis for site, axis in zip(sites, axes, strict=True)}
                paths.append(
                    follow_axis(traced, [None] * len(types[0]) + [*map(seeds.get, sorted(types[1]))])
                )
            ends = {name: [path[i] for path in paths if path[i] is not None] for i, name in enumerate(shapes)}
            apart = {site.name for site in sites if _rows(site) != _rows(sites[0])}
            return {
                name: None if name in apart or MIXED in axes or axes != sorted(set(axes)) else tuple(axes)
                for name, axes in ends.items()
            }

        def is_whole(site: Site) -> bool:
            few = site.size * math.log2(_count_states(site) or 1) <= math.log2(MOST_STATES)
            return site.size == 1 or (few and None in axes_of([site]).values())

        whole = tuple(filter(is_whole, summed))
        by_row = tuple(site for site in summed if site not in whole)
        return cls(whole, by_row, readers, axes_of(by_row))

    @property
    def name(self) -> str:
        """Of the first site, for messages."""
        return (self.whole + self.by_row)[0].name

    @property
    def count(self) -> int:
        """How many times the model is evaluated."""
        whole = math.prod(_count_states(site) ** site.size for site in self.whole)
        return whole * math.prod(map(_count_states, self.by_row))

    @property
    def is_possible(self) -> bool:
        terms = self.count * sum(site.size for site in self.readers)
        return None not in self.axes.values() and self.count <= MOST_STATES and terms <= MOST_TERMS

    @property
    def rows(self) -> tuple[int, ...]:
        return _rows(self.by_row[0]) if self.by_row else ()

    @property
    def states(self) -> tuple[np.ndarray, np.ndarray]:
        """The joint values of the whole sites, and those of one row; each is ``(values, entries)``."""
        whole = _product(self.whole, [site.size for site in self.whole])
        return whole, _product(self.by_row, [1] * len(self.by_row))

    def values(self, whole: Any, rows: Any) -> dict[str, Any]:
        """The sites' values, from one of the first ``states``, and one of the second or one for each row."""
        values, start = {}, 0
        for site in self.whole:
            values[site.name] = whole[start : (start := start + site.size)].reshape(site.shape)
        for i, site in enumerate(self.by_row):
            values[site.name] = jnp.broadcast_to(rows[..., i], self.rows).reshape(site.shape)
        return values

    def at(self, whole: Any, rows: Any) -> dict[str, Any]:
        """``values``, from the number of a whole state and that of each row's state."""
        first, second = map(jnp.asarray, self.states)
        return self.values(first[whole], second[rows])

    def tabulate(self, terms_at: Callable[[dict[str, Any]], dict[str, Any]]) -> "StateTable":
        """``terms_at`` maps values of the summed sites to the readers' log densities."""

        def at(whole: Any, row: Any) -> dict[str, Any]:
            terms = terms_at(self.values(whole, row))
            return {name: jnp.where(jnp.isnan(values), -jnp.inf, values) for name, values in terms.items()}

        terms = jax.vmap(jax.vmap(at, (None, 0)), (0, None))(*self.states)
        layouts = {
            name: tuple(
                size if axis in (self.axes[name] or ()) else 1 for axis, size in enumerate(t.shape[2:])
            )
            for name, t in terms.items()
        }
        return StateTable(terms, layouts, self.rows)


@dataclass(frozen=True)
class StateTable:
    """Each reader's terms ``(whole states, row states, ...)``, and the ``layouts`` of the rows in them."""

    terms: Mapping[str, Any]
    layouts: Mapping[str, tuple[int, ...]]
    rows: tuple[int, ...]

    def _reads_rows(self, name: str) -> bool:
        return math.prod(self.layouts[name]) > 1

    def joint(self, names: Sequence[str]) -> tuple[Any, Any]:
        """The sites' log density in two parts: ``(whole states,)``, ``(whole states, row states, rows)``."""
        shape = next(iter(self.terms.values())).shape[:2]
        shared, by_row = jnp.zeros(shape[0]), jnp.zeros((*shape, math.prod(self.rows)))
        for name in names:
            others = tuple(2 + axis for axis, size in enumerate(self.layouts[name]) if size == 1)
            if self._reads_rows(name):
                by_row += self.terms[name].sum(others).reshape(by_row.shape)
            else:
                shared += self.terms[name].sum(others)[:, 0]
        return shared, by_row

    def by_whole_state(self, names: Sequence[str]) -> Any:
        shared, by_row = self.joint(names)
        return shared + logsumexp(by_row, axis=1).sum(1)

    def total(self, names: Sequence[str]) -> Any:
        """The log density of these sites, with the discrete ones among them summed out."""
        return logsumexp(self.by_whole_state(names))

    def increments(self) -> Any:
        """The log density of each row's data given the earlier rows', as a vector that sums to the total."""
        shared, by_row = self.joint(list(self.terms))
        rows = logsumexp(by_row, axis=1) if self.rows else jnp.zeros((len(shared), 0))
        if len(shared) == 1:
            return jnp.append(shared, rows)
        return jnp.diff(logsumexp(jnp.column_stack([shared, rows]).cumsum(1), axis=0), prepend=0.0)

    def pointwise(self, name: str) -> Any:
        """The log density of each observation given all the others, as leave-one-out checks need it."""
        # An impossible state becomes possible when its observation is left out, so its term must be finite.
        finite = StateTable(
            {n: jnp.maximum(t, LEAST_TERM) for n, t in self.terms.items()}, self.layouts, self.rows
        )
        names, terms, layout = list(self.terms), finite.terms[name], self.layouts[name]
        whole = finite.by_whole_state(names)
        if self._reads_rows(name):
            by_row = finite.joint(names)[1].reshape(*terms.shape[:2], *layout)
            within = logsumexp(by_row, axis=1) - logsumexp(by_row - terms, axis=1)
        else:
            within = terms[:, 0]
        return logsumexp(whole) - logsumexp(whole.reshape(-1, *(1,) * len(layout)) - within, axis=0)

    def draw(self, key: Any) -> tuple[Any, Any]:
        """A draw from the posterior: the number of a whole state, and that of a state for each row."""
        first, second = jax.random.split(key)
        whole = jax.random.categorical(first, self.by_whole_state(list(self.terms)))
        by_row = self.joint(list(self.terms))[1][whole]
        return whole, jax.random.categorical(second, by_row, axis=0).reshape(self.rows)
