"""Sums discrete latent sites out of a model's density.

A site with few joint values, such as a change point, is tried at each of them. Sites with a value for each
row, such as a mixture's labels, are set to one state in all rows at once, and summed row by row. That is
exact only if each row reads its own state alone, which ``summability`` checks.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from ts_ppl._core.errors import ModelError
from ts_ppl.model.sites import Site

MOST_STATES = 4096
_LEAST_TERM = -1e9


class Terms(NamedTuple):
    """A site's log densities, whose last ``event_dim`` axes ``to_event`` took out of the plates."""

    values: Any
    event_dim: int


# From values of the summed sites to the terms of each site that reads them.
TermsAt = Callable[[dict[str, Any]], dict[str, Terms]]


def count_states(site: Site) -> int:
    """How many values one entry of a finite site can take."""
    return len(site.states or ())


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _product(sites: Sequence[Site], entries: Sequence[int]) -> np.ndarray:
    ranges = [site.states or () for site, count in zip(sites, entries, strict=True) for _ in range(count)]
    return np.array(list(itertools.product(*ranges)), int)


@dataclass(frozen=True)
class Sum:
    """How a model's discrete latent sites are summed out.

    Attributes:
        whole: Sites that are tried at every joint value.
        by_row: Sites that are summed row by row.
        readers: Every site whose density depends on them, themselves included.
    """

    whole: tuple[Site, ...]
    by_row: tuple[Site, ...]
    readers: tuple[Site, ...]

    @classmethod
    def of(cls, summed: Sequence[Site], sites: Sequence[Site]) -> "Sum":
        def has_rows(site: Site) -> bool:
            rows = set(_squeezed(site.shape))
            others = [other for other in sites if site.name in other.parents]
            return bool(rows) and all(rows <= set(s.shape[: len(s.shape) - s.event_dim]) for s in others)

        def is_whole(site: Site) -> bool:
            few = site.size * math.log2(count_states(site) or 1) <= math.log2(MOST_STATES)
            return site.size == 1 or (few and (site.name in site.parents or not has_rows(site)))

        names = {site.name for site in summed}
        return cls(
            tuple(site for site in summed if is_whole(site)),
            tuple(site for site in summed if not is_whole(site)),
            tuple(
                s for s in sites if s.name in names or s.parents & names or s.derived_observation or s.scaled
            ),
        )

    @property
    def name(self) -> str:
        """Of the first site, for messages."""
        return (self.whole + self.by_row)[0].name

    @property
    def count(self) -> int:
        """How many times the model is evaluated."""
        whole = math.prod(count_states(site) ** site.size for site in self.whole)
        return whole * math.prod(map(count_states, self.by_row))

    @property
    def rows(self) -> tuple[int, ...]:
        return _squeezed(self.by_row[0].shape) if self.by_row else ()

    @property
    def states(self) -> tuple[np.ndarray, np.ndarray]:
        """The joint values of the whole sites, and those of one row; each is ``(values, entries)``."""
        return _product(self.whole, [s.size for s in self.whole]), _product(
            self.by_row, [1] * len(self.by_row)
        )

    def values(self, whole: Any, rows: Any) -> dict[str, Any]:
        """The sites' values, from one of the first ``states``, and one of the second or one for each row."""
        values, start = {}, 0
        for site in self.whole:
            values[site.name] = whole[start : (start := start + site.size)].reshape(site.shape)
        for i, site in enumerate(self.by_row):
            if _squeezed(site.shape) != self.rows:
                raise self.entangled(site.name)
            values[site.name] = jnp.broadcast_to(rows[..., i], self.rows).reshape(site.shape)
        return values

    def at(self, whole: Any, rows: Any) -> dict[str, Any]:
        """``values``, from the number of a whole state and that of each row's state."""
        first, second = map(jnp.asarray, self.states)
        return self.values(first[whole], second[rows])

    def entangled(self, reader: str) -> ModelError:
        return ModelError(
            f"Latent site {self.by_row[0].name!r} is discrete, and cannot be summed out row by row, because "
            f"a row of site {reader!r} depends on other rows of it. Sum it out in the model, or use "
            "ts.train, which treats it as a nuisance."
        )

    def layout(self, site: Site, terms: Terms) -> tuple[int, ...]:
        """The shape in which the rows broadcast against a site's terms; all ones if it reads none."""
        shape = terms.values.shape
        names = {own.name for own in self.by_row}
        if site.name not in names and not site.parents & names and not (names and site.derived_observation):
            return (1,) * len(shape)
        own = self.by_row[0].shape
        # Plates align from the right. Without them, rows come first.
        for rows, start in [(own, len(shape) - terms.event_dim - len(own)), (self.rows, 0)]:
            layout = (1,) * start + rows + (1,) * (len(shape) - start - len(rows))
            fits = start >= 0 and len(layout) == len(shape)
            if fits and all(size in (1, full) for size, full in zip(layout, shape, strict=True)):
                return layout
        raise self.entangled(site.name)

    def tabulate(self, terms_at: TermsAt) -> "Table":
        layouts = {}

        def at(whole: Any, row: Any) -> dict[str, Any]:
            terms = terms_at(self.values(whole, row))
            layouts.update({site.name: self.layout(site, terms[site.name]) for site in self.readers})
            return {name: jnp.where(jnp.isnan(t.values), -jnp.inf, t.values) for name, t in terms.items()}

        terms = jax.vmap(jax.vmap(at, (None, 0)), (0, None))(*self.states)
        return Table(terms, layouts, self.rows)


@dataclass(frozen=True)
class Table:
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

    def pointwise(self, name: str) -> Any:
        """The log density of each observation given all the others, as leave-one-out checks need it."""
        # An impossible state becomes possible when its observation is left out, so its term must be finite.
        finite = Table(
            {n: jnp.maximum(t, _LEAST_TERM) for n, t in self.terms.items()}, self.layouts, self.rows
        )
        names, own, layout = list(self.terms), finite.terms[name], self.layouts[name]
        whole = finite.by_whole_state(names)
        if self._reads_rows(name):
            by_row = finite.joint(names)[1].reshape(*own.shape[:2], *layout)
            within = logsumexp(by_row, axis=1) - logsumexp(by_row - own, axis=1)
        else:
            within = own[:, 0]
        return logsumexp(whole) - logsumexp(whole.reshape(-1, *(1,) * len(layout)) - within, axis=0)

    def draw(self, key: Any) -> tuple[Any, Any]:
        """A draw from the posterior: the number of a whole state, and that of a state for each row."""
        first, second = jax.random.split(key)
        whole = jax.random.categorical(first, self.by_whole_state(list(self.terms)))
        by_row = self.joint(list(self.terms))[1][whole]
        return whole, jax.random.categorical(second, by_row, axis=0).reshape(self.rows)
