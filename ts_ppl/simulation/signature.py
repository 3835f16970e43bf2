"""Recognises a model by its behaviour, as another process or release has to.

A trace's digest changes with JAX's version and with the model's wording. A signature holds prior draws, and
what each site's distribution is at them. Files hold signatures, so how the sums are made is part of a format.
"""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.arrays import padded_rows
from ts_ppl._core.seeds import as_key
from ts_ppl._jax.callbacks import with_exact_callbacks
from ts_ppl.distributions.inspection import parts_of
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.recording import subject
from ts_ppl.model.rows import local_sites
from ts_ppl.model.sites import Site
from ts_ppl.simulation.sampler import numbered_keys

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
    trace = program.trace(inputs, values, key=key)
    arrays: dict[Any, Any] = {}
    for name in names:
        part = subject(trace[name])
        arrays |= {(name, path): array for path, array in parts_of(part).arrays.items()}
        if isinstance(part, TracedDistribution) and "sample" in part.methods:
            arrays[name, "sample"] = draw = part.draw(as_key(key), part.shape())
            if "log_prob" in part.methods:
                arrays[name, "log_prob"] = part.log_prob(draw)
    return {place: jnp.ravel(array).astype(float) for place, array in arrays.items()}


# These run too briefly to repay much optimisation.
_jit = functools.partial(
    jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 1}
)


@_jit
def _arrays_at(program: Program, names: tuple[str, ...], inputs: Any, values: Any, keys: Any) -> Any:
    return with_exact_callbacks(jax.vmap(functools.partial(_arrays, program, names, inputs)))(values, keys)


@_jit
def _prior_draws(program: Program, names: tuple[str, ...], inputs: Any, given: Any, keys: Any) -> Any:
    def one(key: Any, given: Any) -> dict[str, Any]:
        return {name: value for name, value in program.draw(inputs, key, given).items() if name in names}

    return with_exact_callbacks(jax.vmap(one))(keys, given)


def _blocks(problem: Problem, draws: np.ndarray) -> Iterator[np.ndarray]:
    """The draws' numbers in blocks of one size and of bounded memory."""
    footprint = sum(max(site.footprint, site.size) for site in problem.sites.values())
    size = 2 ** int(math.log2(np.clip(_BLOCK_VALUES // footprint, 1, NUM_DRAWS)))
    return (draws[padded_rows(start, len(draws), size)] for start in range(0, len(draws), size))


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < HUGE, values, 0.0)


@functools.lru_cache(maxsize=8)
def _weights(count: int) -> np.ndarray:
    return scattered_uniforms("weights", count) - 0.5


def _sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, one number that a change of any entry moves, and how far rounding may move it."""
    count, weights, others = max(values.shape[1], 1), _weights(values.shape[1]), 0.0
    if not -HUGE < values.min(initial=0) <= values.max(initial=0) < HUGE:
        kinds = np.select([np.abs(values) < HUGE, values > 0, values < 0], [0.0, 1.0, 2.0], 3.0)
        values, others = _finite(values), kinds @ (weights + 1)
    level = values.sum(1) / count**0.5
    centred = values - (level / count**0.5)[:, None]
    # Covariates may have been computed in single precision.
    tolerance = 1e-9 * np.abs(level) + 1e-6 * np.vecdot(centred, centred) ** 0.5 + 1e-290
    return level + centred @ weights + others, tolerance


def _points(problem: Problem, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Prior draws of the sites that ``names`` read; fewer of a large one. No black box is called."""
    program, rng = problem.program, np.random.default_rng(0)
    read = set().union(*(program.sites[name].parents for name in names))
    local = {*problem.data_sites, *(site.name for site in local_sites(program))}
    counts = {
        name: int(np.clip((_LOCAL_VALUES if name in local else _SHARED_VALUES) // site.size, 2, NUM_DRAWS))
        for name, site in program.sites.items()
        if name in read
    }
    kept = {name: np.empty((count, *program.sites[name].shape)) for name, count in counts.items()}
    improper = [site.name for site in program.sites.values() if site.has_improper_prior]
    for block in _blocks(problem, np.arange(NUM_DRAWS if counts else 0)):
        given = {
            name: _stand_ins(problem, name, len(block), rng) for name in (*program.black_boxes, *improper)
        }
        with jax.enable_x64(True):
            drawn = _prior_draws(program, tuple(counts), problem.inputs, given, numbered_keys(1, block))
        for name, points in kept.items():
            _keep(points, block, np.asarray(drawn[name]), program.sites[name])
    return {
        name: points.astype(int) if program.sites[name].discrete else points for name, points in kept.items()
    }


def _stand_ins(problem: Problem, name: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Values for a black box's site or an improper prior, over all the scales that are likely."""
    shape = problem.sites[name].shape
    scales = 10 ** rng.uniform(-3, 6, (count, *(1,) * len(shape)))
    return problem.domain(name).project(scales * rng.normal(size=(count, *shape)))


def _keep(points: np.ndarray, block: np.ndarray, values: np.ndarray, site: Site) -> None:
    """Fills in what ``points`` takes from these draws.

    Where there are few points, every other one takes each row from another draw, so that they span the prior.
    """
    mixes = len(points) < NUM_DRAWS and len(site.shape) > site.event_dim
    whole = (block < len(points)) & (block % 2 == 0 if mixes else True)
    points[block[whole]] = values[whole]
    if mixes:
        mixed = points[1::2]
        draws = np.arange(mixed.shape[0] * mixed.shape[1]).reshape(mixed.shape[:2]) % NUM_DRAWS - block[0]
        point, row = np.nonzero((draws >= 0) & (draws < len(block)))
        mixed[point, row] = values[draws[point, row], row]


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
        blocks = [
            {place: _sums(values)[0] for place, values in signature._arrays(problem, block).items()}
            for block in _blocks(problem, np.arange(NUM_DRAWS))
        ]
        for name, path in blocks[0]:
            sums = np.concatenate([block[name, path] for block in blocks])
            signature.sums[name][path] = sums[:1] if (sums == sums[0]).all() else sums
        return signature

    def _arrays(self, problem: Problem, block: np.ndarray, nudge: float = 0.0) -> dict[Any, np.ndarray]:
        """By site and path, ``(draws, entries)``."""
        values = {name: points[block % len(points)] for name, points in self.points.items()}
        values = {name: v * (1 + nudge) if v.dtype == float else v for name, v in values.items()}
        with jax.enable_x64(True):
            arrays = _arrays_at(
                problem.program, tuple(self.labels), problem.inputs, values, numbered_keys(0, block)
            )
        return jax.tree.map(np.asarray, arrays)

    def difference(self, problem: Problem, targets: Sequence[str]) -> str | None:
        """The first way in which ``problem`` differs, as a clause for a message; None if it does not."""
        if clause := label_difference(self.labels, labels_of(problem, signed_sites(problem, targets))):
            return clause
        for block in _blocks(problem, np.arange(NUM_DRAWS)):
            arrays = self._arrays(problem, block)
            for (name, path), values in arrays.items():
                if path not in self.sums[name]:
                    continue
                stored, (sums, tolerance) = self.sums[name][path], _sums(values)
                excess = np.abs(sums - stored[block % len(stored)]) - tolerance
                if (excess > 0).any():
                    # A chaotic recursion or a nearly singular matrix magnifies rounding errors as it does a
                    # nudge.
                    nudged = self._arrays(problem, block, NUDGE)[name, path]
                    if (excess > 10 * np.linalg.norm(_finite(values) - _finite(nudged), axis=1)).any():
                        return f"the {path} of site {name!r} has other values"
        return None
