"""Data sets that share one compiled program."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_memory
from ts_ppl._jax.devices import has_accelerator
from ts_ppl.batching.columns import SPLIT
from ts_ppl.batching.padding import PADDING, PaddedProgram
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Observation, Program


@dataclass(frozen=True, eq=False)
class Group:
    """Valid data sets that share one program: each has the inputs ``problem.inputs | varying[:][i]``.

    Data sets of unequal sizes are padded at their ends, by repeats of their last rows. ``problem`` then has
    the padded shapes, and only ``program`` and ``stacks`` leave the added rows out.
    """

    problem: Problem
    rows: np.ndarray  # positions in the batch
    varying: dict[str, np.ndarray]
    padded: PaddedProgram | None = None
    padding: np.ndarray | None = None  # (members, lengths): the rows added to each ragged length

    @property
    def program(self) -> Program:
        return self.padded or self.problem.program

    @property
    def stacks(self) -> dict[str, np.ndarray]:
        """The inputs of ``program`` that differ between the members."""
        return self.varying if self.padding is None else self.varying | {PADDING: self.padding}

    @property
    def fixed(self) -> dict[str, np.ndarray]:
        return {path: array for path, array in self.problem.inputs.items() if path not in self.varying}

    @functools.cached_property
    def on_device(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """``fixed`` and ``stacks``, sent once. On a CPU NumPy picks members faster, and needs no copy."""
        with jax.enable_x64(True):
            stacks = jax.device_put(self.stacks) if has_accelerator() else self.stacks
            return jax.device_put(self.fixed), stacks

    def inputs(self, i: int) -> dict[str, np.ndarray]:
        return self.fixed | {path: stack[i] for path, stack in self.stacks.items()}

    def _added(self, site: str) -> np.ndarray | None:
        axes = self.padded.axes(site) if self.padded else ()
        return self.padding[:, axes[0]] if self.padding is not None and axes and axes[0] is not None else None

    def site_sizes(self, site: str) -> np.ndarray | None:
        """Each member's true number of rows at a data site; None if that site is not padded."""
        added = self._added(site)
        return None if added is None else self.problem.sites[site].shape[0] - added

    @functools.cached_property
    def sizes(self) -> np.ndarray | None:
        """Each member's true number of rows, at the first padded data site; None if there is none."""
        by_site = (self.site_sizes(site.name) for site in self.program.of_kind("data"))
        return next((sizes for sizes in by_site if sizes is not None), None)

    def true_rows(self, site: str, i: int) -> Any:
        """The index that cuts the padding off one member's values at a site."""
        added = self._added(site)
        return ... if added is None else slice(self.problem.sites[site].shape[0] - added[i])

    @functools.cached_property
    def observations(self) -> dict[str, Observation]:
        """As ``Problem.observations``, with a leading axis on every array."""
        count = len(self.rows)
        if not self.varying:
            return jax.tree.map(lambda a: np.broadcast_to(a, (count, *a.shape)), self.problem.observations)
        with jax.enable_x64(True):
            return _observe_each(self.program, self.fixed, self.stacks)

    def observation(self, site: str, i: int) -> Observation:
        """One member's observation at a site, without padding."""
        seen, rows = jax.tree.map(lambda array: array[i], self.observations[site]), self.true_rows(site, i)
        ndim = len(self.problem.sites[site].shape)
        return jax.tree.map(lambda array: array[rows] if array.ndim == ndim > 0 else array, seen)

    def checked(self, invalid: dict[int, str]) -> "Group":
        """The group without the members whose data cannot be used, which are added to ``invalid``."""
        valid = np.ones(len(self.rows), bool)
        step = max(2**22 // max(sum(stack[0].size for stack in self.varying.values()), 1), 1)
        suspects = [self._suspects(slice(start, start + step)) for start in range(0, len(valid), step)]
        for i in np.flatnonzero(np.concatenate(suspects)).tolist():
            inputs = {path: array for path, array in self.inputs(i).items() if path != PADDING}
            try:
                self.problem.check(inputs, {site: self.observation(site, i) for site in self.observations})
            except DataError as error:
                valid[i], invalid[int(self.rows[i])] = False, str(error)
        if valid.all():
            return self
        stacks = {path: stack[valid] for path, stack in self.stacks.items()}
        group = replace(self, rows=self.rows[valid], padding=stacks.pop(PADDING, None), varying=stacks)
        vars(group)["observations"] = jax.tree.map(lambda array: array[valid], self.observations)
        return group

    def _suspects(self, part: slice) -> np.ndarray:
        """A vectorised screen: which of these members need the full check?"""
        count = len(self.rows[part])
        suspect = np.zeros(count, bool)
        for stack in self.varying.values():
            suspect |= np.isnan(stack[part]).reshape(count, -1).any(1)
        for name, seen in self.observations.items():
            if seen.value is not None:
                ndim = seen.value.ndim
                members = Observation(
                    *(a[part].reshape(count, *(1,) * (ndim - a.ndim), *a.shape[1:]) for a in seen)
                )
                outside = ~self.problem.domain(name, members).contains(members.value) & members.mask
                suspect |= outside.reshape(count, -1).any(1)
        return suspect


@functools.lru_cache(maxsize=512)
def _observer(program: Program) -> tuple[Any, Any]:
    """The compiled observations of many members; and if none is computed, the input or the value of each."""
    traced, shapes = jax.make_jaxpr(program.observations, return_shape=True)(program.input_types)
    jaxpr = traced.jaxpr
    plain = dict(zip(jaxpr.invars, sorted(program.input_types), strict=True))
    sources = [np.asarray(out.val) if hasattr(out, "val") else plain.get(out) for out in jaxpr.outvars]
    compiled = jax.jit(jax.vmap(lambda fixed, member: program.observations(fixed | member), (None, 0)))
    return compiled, None if any(s is None for s in sources) else jax.tree.structure(shapes).unflatten(
        sources
    )


def _observe_each(program: Program, fixed: dict[str, Any], varying: dict[str, Any]) -> dict[str, Observation]:
    """Data that pass straight through compile nothing, and are not copied."""
    compiled, sources = _observer(program)
    if sources is None:
        require_memory(4 * sum(stack.nbytes for stack in varying.values()), "Transforming the data", SPLIT)
        return jax.tree.map(np.asarray, compiled(fixed, varying))
    count = len(next(iter(varying.values())))

    def stacked(source: Any) -> np.ndarray:
        if isinstance(source, str) and source in varying:
            return varying[source]
        array = fixed[source] if isinstance(source, str) else source
        return np.broadcast_to(array, (count, *array.shape))

    return jax.tree.map(stacked, sources)
