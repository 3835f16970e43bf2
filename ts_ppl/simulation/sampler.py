"""Numbered draws from a problem. Draw ``i`` depends on the seed and ``i`` alone, not on the chunking."""

import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from ts_ppl.distributions.quantiles import quantile, quantile_cost
from ts_ppl.model.execution import unwrap
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.seeds import generator

_CHUNK_VALUES = 2**20
_MAX_CHUNK = 4096
Chunk = dict[str, np.ndarray]


def numbered_keys(entropy: int, numbers: np.ndarray) -> np.ndarray:
    """Raw JAX keys ``(len(numbers), 2)``. Threefry is a block cipher, so consecutive keys are independent."""
    return (np.uint64(entropy) + numbers.astype(np.uint64)).view(np.uint32).reshape(-1, 2)


def uniform_order_statistics(
    rng: np.random.Generator, size: int, ranks: np.ndarray, count: int
) -> np.ndarray:
    """``count`` draws of the order statistics at increasing 0-based ``ranks`` among ``size`` uniform values.

    The gaps between them are Dirichlet, so the cost does not depend on ``size``.
    """
    gaps = np.diff(ranks + 1, prepend=0, append=size + 1)
    sums = rng.standard_gamma(gaps, (count, len(gaps))).cumsum(1)
    return np.clip(sums[:, :-1] / sums[:, -1:], 1e-300, 1 - 2**-53)


def order_statistic_cost(problem: Problem, site: str) -> int | None:
    """The cost, in draws, of one exact order statistic of a site; None if there is no direct way."""
    found = problem.sites[site]
    if not found.shared or any(site in other.parents for other in problem.program.of_kind("latent", "data")):
        return None
    cost = []

    def look() -> None:
        base = unwrap(problem.program.trace(problem.inputs, {})[site]["fn"])[0]
        cost.append(quantile_cost(base) if np.prod(base.shape()) == 1 else None)

    with jax.enable_x64(True):
        jax.make_jaxpr(look)()
    return cost[0]


def _draw(program: Program, names: tuple[str, ...], inputs: Any, keys: Any, given: Any, uniforms: Any) -> Any:
    def one(key: Any, given: dict[str, Any], uniforms: dict[str, Any]) -> dict[str, Any]:
        drawn = {site.name for site in program.sites.values() if site.sampled} - given.keys()
        trace = program.trace(inputs, given, draw=drawn, key=key)
        values = {name: trace[name]["value"] for name in names}
        # The full sample of such a site is dead code, which JAX drops before compiling.
        return values | {
            name: quantile(unwrap(trace[name]["fn"])[0], u).ravel() for name, u in uniforms.items()
        }

    return jax.vmap(one)(keys, given, uniforms)


_draw_optimised = jax.jit(_draw, static_argnums=(0, 1))
_draw_quickly_compiled = jax.jit(
    _draw, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 1}
)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_sites(program: Program, names: tuple[str, ...], inputs: Any, keys: Any, proposal: Any) -> Any:
    def one(key: Any) -> dict[str, Any]:
        drawn = {site.name for site in program.sites.values() if site.sampled}
        trace = program.trace(inputs, {}, draw=drawn, key=key, laws=proposal)
        return {name: trace[name]["value"] for name in names}

    return jax.vmap(one)(keys)


@dataclass(frozen=True, eq=False)
class Sampler:
    """Draws of the sites in ``names``.

    Attributes:
        ranks: For i.i.d. sites, the sample size and the order statistics to simulate in place of the sample.
        given: Values of latent sites, one per draw or one for all.
        proposal: Distributions that replace the priors of some sites.
        repeats: This many consecutive draws share the values of the sites in ``shared``.
        light: A draw is so cheap that optimising its code would take longer than running it.
    """

    problem: Problem
    names: tuple[str, ...]
    entropy: int
    ranks: Mapping[str, tuple[int, np.ndarray]] = field(default_factory=dict)
    given: Mapping[str, np.ndarray] = field(default_factory=dict)
    proposal: Mapping[str, dist.Distribution] = field(default_factory=dict)
    repeats: int = 1
    shared: tuple[str, ...] = ()
    light: bool = False

    @property
    def values_per_draw(self) -> int:
        sites = self.problem.sites.values()
        sizes = (
            len(self.ranks[s.name][1]) if s.name in self.ranks else s.footprint for s in sites if s.sampled
        )
        return max(
            sum(sizes), sum(s.size for s in sites if s.name in self.names and s.name not in self.ranks)
        )

    def chunk_size(self, count: int) -> int:
        """A power of two, so that few shapes are ever compiled."""
        fitting = np.clip(_CHUNK_VALUES // self.values_per_draw, 1, _MAX_CHUNK)
        return min(2 ** int(np.log2(fitting)), 2 ** int(np.ceil(np.log2(max(count, 64)))))

    def chunks(self, start: int, stop: int, size: int | None = None) -> Iterator[Chunk]:
        """Draws ``start`` to ``stop``. The next chunk is made while the caller works on this one."""
        size = size or self.chunk_size(stop - start)
        # The first call traces the model, which NumPyro's global handler stack allows on one thread only.
        current = self._launch(start, stop, size)
        with ThreadPoolExecutor(1) as worker:
            for first in range(start, stop, size):
                following = (
                    worker.submit(self._launch, first + size, stop, size) if first + size < stop else None
                )
                yield {name: np.asarray(current[name])[: stop - first] for name in self.names}
                current = following.result() if following else current

    def _launch(self, first: int, stop: int, size: int) -> dict[str, jax.Array]:
        problem = self.problem
        numbers = np.minimum(np.arange(first, first + size), stop - 1)
        given: dict[str, Any] = {
            name: value[numbers] if value.ndim > len(shape) else np.broadcast_to(value, (size, *shape))
            for name, value in self.given.items()
            for shape in [problem.sites[name].shape]
        }
        uniforms = {name: self._uniforms(i, *self.ranks[name], numbers) for i, name in enumerate(self.ranks)}
        with jax.enable_x64(True):
            if self.proposal or self.repeats > 1:
                keys = numbered_keys(self.entropy ^ 2**62, numbers // self.repeats)
                given |= _draw_sites(problem.program, self.shared, problem.inputs, keys, dict(self.proposal))
            keys = numbered_keys(self.entropy, numbers)
            draw = _draw_quickly_compiled if self.light else _draw_optimised
            return draw(problem.program, self.names, problem.inputs, keys, given, uniforms)

    def _uniforms(self, stream: int, size: int, ranks: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        block = 256
        blocks = range(numbers[0] // block, numbers[-1] // block + 1)
        parts = [
            uniform_order_statistics(generator(self.entropy, stream, b), size, ranks, block) for b in blocks
        ]
        return np.concatenate(parts)[numbers - blocks[0] * block]
