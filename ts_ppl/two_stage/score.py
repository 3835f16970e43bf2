"""The log-likelihood and score of simulated data at anchor points, for ``summaries.Score``."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ts_ppl._core.arrays import padded_rows
from ts_ppl._core.errors import ModelError
from ts_ppl._core.seeds import entropy
from ts_ppl.model.generative import generative
from ts_ppl.model.prior import to_free
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.requirements import require_likelihood
from ts_ppl.model.rows import local_sites
from ts_ppl.simulation.sampler import Sampler
from ts_ppl.summaries.block import Data


@functools.partial(jax.jit, static_argnums=0)
def _scores(program: Program, inputs: Any, anchors: Any, data: Any) -> Any:
    def one(data: dict[str, Any]) -> Any:
        both = jax.value_and_grad(lambda free: program.density(inputs, free, data).log_likelihood)
        values, scores = jax.vmap(both)(anchors)
        return jnp.column_stack([values, scores])

    return jax.vmap(one)(data)


def _anchors(problem: Problem, seed: int, anchors: Any, proposal: Mapping[str, Any]) -> np.ndarray:
    """Anchor points in unconstrained space: the given ones, or the centres of clusters of prior draws."""
    names = tuple(problem.program.free_slices)
    if isinstance(anchors, Integral):
        improper = {name: each for name, each in proposal.items() if problem.sites[name].has_improper_prior}
        sampler = Sampler(problem, names, entropy(seed, 3), proposal=improper, shared=names)
        points = next(sampler.chunks(0, 1024, 1024))
    else:
        for anchor in anchors:
            for name in names:
                if (
                    not isinstance(anchor, Mapping)
                    or np.shape(anchor.get(name, [[]])) != problem.sites[name].shape
                ):
                    raise ModelError(
                        f"Each anchor needs site {name!r}, with shape {problem.sites[name].shape}."
                    )
        points = {name: np.array([anchor[name] for anchor in anchors], float) for name in names}
    free = to_free(problem, names, points)
    if not isinstance(anchors, Integral):
        if not np.isfinite(free).all():
            raise ModelError("An anchor of Score lies on or outside its prior's support. Move it inside.")
        return free
    free = free[np.isfinite(free).all(1)]
    centre, spread = np.median(free, axis=0), np.subtract(*np.percentile(free, [75, 25], axis=0))
    standard = np.clip((free - centre) / spread, -2, 2)
    return centre + spread * scipy.cluster.vq.kmeans2(standard, int(anchors), minit="++", rng=seed)[0]


def score_function(
    problem: Problem | None, seed: int, anchors: Any, proposal: Mapping[str, Any]
) -> Callable[[Data], np.ndarray]:
    """From data sets to ``(data sets, anchors * (1 + parameters))``."""
    if problem is None:
        raise ModelError(
            "Score needs a model with a likelihood. Train from a Problem, or pick another summary."
        )
    require_likelihood(problem, gradient=True, observed=False)
    for site in local_sites(problem.program):
        if site.size > 32 and site.name in problem.program.free_slices:
            raise ModelError(
                f"Score needs the marginal likelihood, but site {site.name!r} is a local latent. "
                "Pick another summary."
            )
    return Scores(problem, _anchors(problem, seed, anchors, proposal))


@dataclass(frozen=True, eq=False)
class Scores:
    """The log-likelihood and its gradient at ``anchors``, which are points in unconstrained space."""

    problem: Problem
    anchors: np.ndarray

    def __call__(self, data: Data) -> np.ndarray:
        problem, parts = generative(self.problem), []
        size = sum(problem.sites[name].size for name in problem.data_sites)
        step = 2 ** int(np.log2(np.clip(2**20 // (size * len(self.anchors)), 1, 256)))
        count = len(data[problem.data_sites[0]])
        with jax.enable_x64(True):
            for start in range(0, count, step):
                rows = padded_rows(start, count, step)
                chunk = {name: data[name][rows] for name in problem.data_sites}
                parts.append(_scores(problem.program, problem.inputs, self.anchors, chunk))
        values = np.concatenate(parts)[:count]
        # Data that are impossible at an anchor have no score there; other anchors speak for them.
        return np.where(np.isfinite(values), values, 0.0).reshape(count, -1)
