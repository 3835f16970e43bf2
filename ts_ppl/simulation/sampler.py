"""Numbered draws from a problem. Draw ``i`` depends on the seed and ``i`` alone, not on the chunking."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.seeds import generator
from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl._jax.devices import resident
from ts_ppl.distributions.black_box import BlackBox
from ts_ppl.distributions.quantiles import quantile, quantile_cost
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.simulation.chunking import Chunk, padded, spans
from ts_ppl.simulation.failures import blame

_CHUNK_VALUES = 2**20
_MAX_CHUNK, _MAX_SLOW_CHUNK = 4096, 16


def numbered_keys(entropy: int, numbers: np.ndarray) -> np.ndarray:
    """Raw JAX keys ``(len(numbers), 2)``. Threefry is a block cipher, so consecutive keys are independent."""
    return (np.uint64(entropy) + numbers.astype(np.uint64)).view(np.uint32).reshape(-1, 2)


def uniform_order_statistics(
    rng: np.random.Generator, size: int | np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """For each row of sorted 0-based ``ranks``, those order statistics among ``size`` uniform draws.

    The gaps between them are Dirichlet, so the cost does not depend on ``size``, which may be a column.
    """
    sums = rng.standard_gamma(np.diff(ranks, prepend=-1, append=size)).cumsum(1)
    return np.clip(sums[:, :-1] / sums[:, -1:], 1e-300, 1 - 2**-53)


def order_statistic_cost(problem: Problem, site: str) -> int | None:
    """The cost, in draws, of one exact order statistic of a site; None if there is no direct way."""
    is_read = any(site in other.parents for other in problem.program.of_kind("latent", "data"))
    if is_read or not problem.sites[site].shared:
        return None
    cost = []

    def look() -> None:
        base = problem.program.trace(problem.inputs, {})[site]["base"]
        cost.append(quantile_cost(base) if np.prod(base.shape()) == 1 else None)

    with jax.enable_x64(True):
        jax.make_jaxpr(look)()
    return cost[0]


def _draw(
    program: Program,
    names: tuple[str, ...],
    boxes: tuple[str, ...],
    inputs: Any,
    keys: Any,
    given: Any,
    uniforms: Any,
    first: Any,
) -> Any:
    """The values of the sites in ``names``, and the parameters of those in ``boxes``."""

    def one(key: Any, given: dict[str, Any], uniforms: dict[str, Any], first: dict[str, Any]) -> Any:
        drawn = {site.name for site in program.sites.values() if site.sampled} - given.keys()
        started = program.recursion.started(inputs, first) if program.recursion else inputs
        trace = program.trace(started, given, draw=drawn, key=key)
        values = {name: trace[name].get("series", trace[name]["value"]) for name in names}
        # The full sample of such a site is dead code, which JAX drops before compiling.
        values |= {name: quantile(trace[name]["base"], u).ravel() for name, u in uniforms.items()}
        return values, {name: trace[name]["base"].params for name in boxes}

    return with_exact_callbacks(jax.vmap(one))(keys, given, uniforms, first)


_draw_optimised = jax.jit(_draw, static_argnums=(0, 1, 2))
_draw_quickly_compiled = jax.jit(
    _draw, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 1}
)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_sites(program: Program, names: tuple[str, ...], inputs: Any, keys: Any, proposal: Any) -> Any:
    def one(key: Any) -> dict[str, Any]:
        drawn = {site.name for site in program.sites.values() if site.sampled}
        trace = program.trace(inputs, {}, draw=drawn, key=key, proposal=proposal)
        return {name: trace[name]["value"] for name in names}

    return with_exact_callbacks(jax.vmap(one))(keys)


@dataclass(frozen=True, eq=False)
class Sampler:
    """Draws of the sites in ``names``, from a problem in its ``generative`` form. A series comes whole.

    Attributes:
        ranks: For i.i.d. sites, the sample size and the order statistics to simulate in place of the sample.
        given: Values of latent sites, one per draw or one for all.
        proposal: Distributions that replace the priors of some sites.
        repeats: This many consecutive draws share the values of the sites in ``shared``.
        light: A draw is so cheap that optimising its code would take longer than running it.
        on_device: These sites stay on an accelerator, if there is one.
        starts: By series, a pool of first values. Each draw takes one at random in place of the bound ones.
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
    on_device: tuple[str, ...] = ()
    starts: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def slow(self) -> bool:
        """Does a draw call a ``BlackBox``?"""
        program = self.problem.program
        return bool(program.black_boxes.keys() & program.ancestors(self.names, self.given))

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
        fitting = np.clip(
            _CHUNK_VALUES // self.values_per_draw, 1, _MAX_SLOW_CHUNK if self.slow else _MAX_CHUNK
        )
        return min(2 ** int(np.log2(fitting)), 2 ** int(np.ceil(np.log2(max(count, 64)))))

    def chunks(self, start: int, stop: int, size: int | None = None) -> Iterator[Chunk]:
        """Draws ``start`` to ``stop``. For one ``size`` they are the same to the last bit, in any range."""
        size = size or self.chunk_size(stop - start)
        todo = spans(start, stop, size)
        if self.slow:
            yield from (self._make(*span, size) for span in todo)
            return
        # The next chunk is made while the caller works on this one.
        current = self._make(*next(todo), size)
        with ThreadPoolExecutor(1) as worker:
            for span in todo:
                following = worker.submit(self._make, *span, size)
                yield current
                current = following.result()
        yield current

    def _make(self, first: int, last: int, size: int) -> Chunk:
        try:
            numbers, rows = padded(first, last, size)
            values = self._values(numbers, rows)
            return {
                n: resident(values[n])[rows] if n in self.on_device else np.asarray(values[n])[rows]
                for n in self.names
            }
        except (jax.errors.JaxRuntimeError, ValueError):
            # A BlackBox inside a scan, or inside another distribution, is called from compiled code.
            for box in itertools.chain(*self.problem.program.black_boxes.values()):
                if box.call.failures:
                    raise box.call.failures.pop() from None
            raise

    def _values(self, numbers: np.ndarray, rows: slice) -> dict[str, Any]:
        problem, size = self.problem, len(numbers)
        given: dict[str, Any] = {
            name: value[numbers] if value.ndim > len(shape) else np.broadcast_to(value, (size, *shape))
            for name, value in self.given.items()
            for shape in [problem.sites[name].shape]
        }
        uniforms = {name: self._uniforms(i, *self.ranks[name], numbers) for i, name in enumerate(self.ranks)}
        scattered = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
        first = {name: pool[scattered % len(pool)] for name, pool in self.starts.items()}
        if self.proposal or self.repeats > 1:
            keys = numbered_keys(self.entropy ^ 2**62, numbers // self.repeats)
            with jax.enable_x64(True):
                given |= _draw_sites(problem.program, self.shared, problem.inputs, keys, dict(self.proposal))
        keys, needed = numbered_keys(self.entropy, numbers), problem.program.ancestors(self.names, given)
        boxes = {
            name: inside[0]
            for name, inside in problem.program.black_boxes.items()
            if name not in given
            and type(inside[0]) is problem.sites[name].family
            and not problem.sites[name].scanned
        }
        given |= {name: np.zeros((size, *box.shape()), box.dtype) for name, box in boxes.items()}
        called = tuple(name for name in boxes if name in needed)
        names = tuple(dict.fromkeys([*self.names, *(n for box in called for n in self._causes(box))]))

        def run() -> tuple[dict[str, Any], dict[str, Any]]:
            draw = _draw_quickly_compiled if self.light or called else _draw_optimised
            with jax.enable_x64(True):
                return draw(problem.program, names, called, problem.inputs, keys, given, uniforms, first)

        # Compiled code gives a box's parameters, Python calls it, and the same code runs again if it must.
        values, params = run()
        for name in called:
            values[name] = given[name] = self._call(name, boxes[name], params[name], values, keys, rows)
            if any(name in problem.sites[other].parents for other in needed):
                values, params = run()
        return values

    def _causes(self, site: str) -> list[str]:
        """The latent sites that a box's parameters come from."""
        causes = self.problem.program.ancestors([site]) - {site}
        return [latent.name for latent in self.problem.program.of_kind("latent") if latent.name in causes]

    def _call(self, site: str, box: BlackBox, params: Any, values: Any, keys: np.ndarray, rows: slice) -> Any:
        params, stream = [np.asarray(p) for p in params], list(self.problem.sites).index(site)
        drawn: np.ndarray = np.zeros((len(keys), *box.shape()), box.dtype)
        for i in range(rows.start, rows.stop):
            try:
                drawn[i] = box.draw([*keys[i].tolist(), stream], [p[i, ...] for p in params])
            except Exception as failure:
                blame(failure, site, {n: np.asarray(values[n])[i, ...] for n in self._causes(site)})
                raise
        return drawn[np.arange(len(keys)).clip(rows.start, rows.stop - 1)]

    def _uniforms(self, stream: int, size: int, ranks: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        block = 256
        blocks = range(numbers[0] // block, numbers[-1] // block + 1)
        parts = [
            self._block(
                generator(self.entropy, stream, b), size, ranks, np.arange(b * block, (b + 1) * block)
            )
            for b in blocks
        ]
        return np.concatenate(parts)[numbers - blocks[0] * block]

    def _block(
        self, rng: np.random.Generator, size: int, ranks: np.ndarray, numbers: np.ndarray
    ) -> np.ndarray:
        return uniform_order_statistics(rng, size, np.broadcast_to(ranks, (len(numbers), len(ranks))))
