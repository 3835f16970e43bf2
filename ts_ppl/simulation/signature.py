"""Recognises a model by its behaviour, as another process or release has to.

A trace's digest changes with JAX's version and with the model's wording. A signature holds prior draws, and
what each site's distribution is at them. Files hold signatures, so how the sums are made is part of a format.
"""

import functools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.arrays import padded_rows
from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl.distributions.inspection import parts_of
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.recording import as_key, subject
from ts_ppl.model.rows import local_sites
from ts_ppl.simulation.chunking import joined
from ts_ppl.simulation.sampler import Sampler, numbered_keys

# A change that moves 1% of the prior's draws escapes this many with a probability of 3e-5.
NUM_DRAWS = 1024
NUDGE, HUGE = 1e-13, 1e140
_SHARED_VALUES, _LOCAL_VALUES, _BLOCK_VALUES = 2**17, 2**12, 2**20
Labels = dict[str, dict[str, str]]


def scattered_uniforms(stream: str, count: int) -> np.ndarray:
    """Numbers in (0, 1). NumPy's generators do not promise the same ones in every release."""
    words = np.arange(count, dtype=np.uint64) + np.uint64(zlib.crc32(ascii(stream).encode()) << 32)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words *= np.uint64(factor)
        words ^= words >> np.uint64(31)
    return ((words >> np.uint64(12)) + 0.5) / 2.0**52


def signed_sites(problem: Problem, targets: Sequence[str]) -> tuple[str, ...]:
    """Those of the joint distribution, and the derived targets."""
    random = [site.name for site in problem.program.of_kind("latent", "data", "factor")]
    return tuple(dict.fromkeys([*random, *problem.derived(targets)]))


def labels_of(problem: Problem, names: Sequence[str]) -> Labels:
    """By site, its shape, and the classes and settings of its distribution by path."""
    messages = problem.program.recording.abstract
    return {n: {"shape": str(problem.sites[n].shape)} | parts_of(subject(messages[n])).labels for n in names}


def is_box_identity(path: str) -> bool:
    return path.split(".")[-2:] == ["identity", "kind"]


def label_difference(stored: Labels, given: Labels) -> str | None:
    """The first difference, as a clause for a message. A black box's identity is compared elsewhere."""
    if odd := stored.keys() ^ given.keys():
        return f"site {min(odd)!r} is {'missing' if min(odd) in stored else 'new'}"
    # Equal classes have equal parts, unless a release of NumPyro has added or dropped a private one.
    for site, labels in stored.items():
        for path, label in labels.items():
            if (other := given[site].get(path, label)) != label and not is_box_identity(path):
                return f"the {path} of site {site!r} is {other}, not {label}"
    return None


def _arrays(program: Program, names: tuple[str, ...], inputs: Any, values: Any, key: Any) -> dict[Any, Any]:
    """By site and path: each parameter; and what a distribution of the user's own draws, with its density."""
    trace, arrays = program.trace(inputs, values, key=key), {}
    for name in names:
        part = subject(trace[name])
        arrays |= {(name, path): array for path, array in parts_of(part).arrays.items()}
        if isinstance(part, TracedDistribution) and "sample" in part.methods:
            arrays[name, "sample"] = draw = part.draw(as_key(key), part.shape())
            if "log_prob" in part.methods:
                arrays[name, "log_prob"] = part.log_prob(draw)
    return {place: jnp.ravel(array).astype(float) for place, array in arrays.items()}


def _finite(values: Any) -> Any:
    return jnp.where(jnp.abs(values) < HUGE, values, 0.0)


def _sum(values: Any) -> Any:
    """One number that any change of an entry moves, and how far rounding may move it."""
    finite, weights = _finite(values), scattered_uniforms("weights", len(values)) - 0.5
    mean = finite.sum() / max(len(values), 1)
    others = jnp.select([jnp.abs(values) < HUGE, values > 0, values < 0], [0.0, 1.0, 2.0], 3.0)
    total = mean * len(values) ** 0.5 + weights @ (finite - mean) + (weights + 1) @ others
    # Covariates may have been computed in single precision.
    return jnp.stack([total, 1e-9 * jnp.linalg.norm(finite) + 1e-6 * jnp.linalg.norm(finite - mean) + 1e-290])


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 1})
def _sums(program: Program, names: tuple[str, ...], nudge: bool, inputs: Any, values: Any, keys: Any) -> Any:
    def one(values: dict[str, Any], key: Any) -> dict[Any, Any]:
        arrays = _arrays(program, names, inputs, values, key)
        sums = {place: _sum(array) for place, array in arrays.items()}
        if nudge:
            # A chaotic recursion or a nearly singular matrix magnifies rounding errors as it does a nudge.
            values = {name: v * (1 + NUDGE) if v.dtype == float else v for name, v in values.items()}
            for place, moved in _arrays(program, names, inputs, values, key).items():
                sums[place] = (
                    sums[place].at[1].add(10 * jnp.linalg.norm(_finite(arrays[place]) - _finite(moved)))
                )
        return sums

    return with_exact_callbacks(jax.vmap(one))(values, keys)


def _points(problem: Problem, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Prior draws of the sites that ``names`` read; fewer of a large one. No black box is called."""
    program, rng = problem.program, np.random.default_rng(0)
    read = set().union(*(program.sites[name].parents for name in names))
    sites = [site for site in program.sites.values() if site.name in read]
    given = {
        name: problem.domain(name).project(rng.normal(size=program.sites[name].shape).round(3))
        for name in program.black_boxes
    }
    local, points = {*problem.data_sites, *(site.name for site in local_sites(program))}, {}
    for site in sites:
        budget = _LOCAL_VALUES if site.name in local else _SHARED_VALUES
        points[site.name] = int(np.clip(budget // max(site.size, 1), 2, NUM_DRAWS))
    if not points:
        return {}
    sampler = Sampler(problem, tuple(points), 0, given=given, light=True)
    chunks = sampler.chunks(0, max(points.values()), sampler.chunk_size(NUM_DRAWS))
    parts, done = [], 0
    for chunk in chunks:
        parts.append({name: values[: max(points[name] - done, 0)].copy() for name, values in chunk.items()})
        done += len(next(iter(chunk.values())))
    return joined(parts)


@dataclass(frozen=True, eq=False)
class Signature:
    """The priors, the sampling distribution, the covariates and the derived targets; not the observations.

    Attributes:
        labels: By site and path, its shape, classes and settings.
        points: Prior draws of the sites that others read. Those of a large site are fewer, and are reused.
        sums: By site and path, a sum of the array's entries at each draw, or one if they are all equal.
    """

    labels: Labels
    points: dict[str, np.ndarray]
    sums: dict[str, dict[str, np.ndarray]]

    @classmethod
    def of(cls, problem: Problem, targets: Sequence[str]) -> "Signature":
        names = signed_sites(problem, targets)
        signature = cls(labels_of(problem, names), _points(problem, names), {name: {} for name in names})
        blocks = [sums for _, sums in signature._evaluate(problem, np.arange(NUM_DRAWS), False)]
        for (name, path), sums in joined(blocks).items():
            totals = sums[:, 0].copy()
            signature.sums[name][path] = totals[:1] if (totals == totals[0]).all() else totals
        return signature

    def _evaluate(self, problem: Problem, draws: np.ndarray, nudge: bool) -> Iterator[tuple[np.ndarray, Any]]:
        """Blocks of ``draws``, each with its sums and their tolerances ``(draws, 2)`` by site and path."""
        footprint = sum(max(site.footprint, site.size) for site in problem.sites.values())
        size = 2 ** int(math.log2(np.clip(_BLOCK_VALUES // footprint, 1, NUM_DRAWS)))
        for start in range(0, len(draws), size):
            block = draws[padded_rows(start, len(draws), size)]
            values = {name: points[block % len(points)] for name, points in self.points.items()}
            with jax.enable_x64(True):
                sums = _sums(
                    problem.program,
                    tuple(self.labels),
                    nudge,
                    problem.inputs,
                    values,
                    numbered_keys(0, block),
                )
            yield block, jax.tree.map(np.asarray, sums)

    def _misses(self, block: np.ndarray, sums: Mapping[Any, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        """For each array that differs at some of these draws: a clause that names it, and those draws."""
        for name, stored in self.sums.items():
            for path in (path for path in stored if (name, path) in sums):
                totals, tolerances = sums[name, path].T
                if (missed := np.abs(totals - stored[path][block % len(stored[path])]) > tolerances).any():
                    yield f"the {path} of site {name!r} has other values", block[missed]

    def difference(self, problem: Problem, targets: Sequence[str]) -> str | None:
        """The first way in which ``problem`` differs, as a clause for a message; None if it does not."""
        if clause := label_difference(self.labels, labels_of(problem, signed_sites(problem, targets))):
            return clause
        for block, sums in self._evaluate(problem, np.arange(NUM_DRAWS), False):
            if suspects := [draws for _, draws in self._misses(block, sums)]:
                for again in self._evaluate(problem, np.unique(np.concatenate(suspects)), True):
                    for clause, _ in self._misses(*again):
                        return clause
        return None
