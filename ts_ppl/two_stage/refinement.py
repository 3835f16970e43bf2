"""Rounds of simulation near one data set.

Each round draws from the prior times a Gaussian window that is several posterior standard deviations wide.
The posterior is all but unchanged by such a window, but the regression has only a small region to learn.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from ts_ppl._core.arrays import padded_rows
from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import flatten, unflatten
from ts_ppl._core.limits import require_count, require_memory
from ts_ppl._core.seeds import Seed, entropy, generator
from ts_ppl.distributions import BlackBox
from ts_ppl.losses import Squared
from ts_ppl.model.prior import from_free, to_free
from ts_ppl.model.problem import Problem
from ts_ppl.model.resizing import sample_size
from ts_ppl.model.rows import local_sites
from ts_ppl.regressors.automatic import fit_automatically
from ts_ppl.regressors.base import Examples, Inputs, Task
from ts_ppl.regressors.linear.regressor import Linear
from ts_ppl.results.estimate import Estimate
from ts_ppl.two_stage.examples import Collector, hold_out
from ts_ppl.two_stage.sources import ModelSource
from ts_ppl.two_stage.stages import SecondStageFit, TrainedStages, calibrate
from ts_ppl.two_stage.support import Support

_WIDTH, _MOST_ROUNDS, _POOL = 6.0, 8, 4


@dataclass(frozen=True, eq=False)
class _Window:
    """A Gaussian in unconstrained space."""

    centre: np.ndarray
    factor: np.ndarray

    @classmethod
    def around(cls, centre: np.ndarray, errors: np.ndarray) -> "_Window":
        covariance = errors.T @ errors / len(errors)
        jitter = np.diag(1e-6 * np.diag(covariance) + 1e-300)
        return cls(centre, _WIDTH * np.linalg.cholesky(covariance + jitter))

    def standardise(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) @ np.linalg.inv(self.factor).T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        constant = np.log(np.diag(self.factor) * (2 * np.pi) ** 0.5).sum()
        return -0.5 * np.square(self.standardise(points)).sum(1) - constant

    def has_settled_in(self, earlier: "_Window") -> bool:
        """Is this window near the middle of the earlier one, and not much narrower in any direction?"""
        narrowest = np.linalg.svd(np.linalg.solve(earlier.factor, self.factor), compute_uv=False).min()
        return bool(narrowest > 0.6 and np.abs(earlier.standardise(self.centre)).max() < 1)


def _steerable(problem: Problem, targets: list[str]) -> tuple[str, ...]:
    """The continuous latent sites that all rows share, and whose priors depend on no others."""
    local = {site.name for site in local_sites(problem.program)} - set(targets)
    names: list[str] = []
    for site in problem.program.latents:
        has_prior = site.free_shape is not None and site.family is not BlackBox
        if has_prior and site.name not in local and site.parents <= set(names):
            names.append(site.name)
    if not names:
        raise ModelError(
            f"refine needs a continuous latent site to steer, and {targets} has none. Use estimate."
        )
    return tuple(names)


def _first_window(
    support: Support, start: Estimate, problem: Problem, names: tuple[str, ...], count: int
) -> _Window | None:
    """Around the amortised estimate, if that covers the sites to steer."""
    if not start.point.keys() >= set(names):
        return None
    point, sd = flatten(start.point, support.shapes), flatten(start.sd, support.shapes)
    scattered = point + sd * generator(0).normal(size=(count, len(point)))
    # Folding at the bounds keeps the draws off them, where unconstrained coordinates are infinite.
    folded = 2 * support.clip(scattered) - scattered
    free = to_free(problem, names, support.project(folded, np.broadcast_to(sd, folded.shape)))
    free = free[np.isfinite(free).all(1) & (support.clip(folded) == folded).all(1)]
    return _Window.around(free.mean(0), free - free.mean(0)) if len(free) > count / 10 else None


def _draw(
    problem: Problem, names: tuple[str, ...], window: _Window, prior: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draws from the prior times the window, resampled from draws of each: either may be the narrower."""
    count = len(prior)
    from_window = window.centre + rng.normal(size=(_POOL * count, prior.shape[1])) @ window.factor.T
    pool = np.vstack([prior, from_window])
    values, log_prior = from_free(problem, names, pool)
    log_window = window.log_density(pool)
    log_proposal = np.logaddexp(log_prior, log_window + np.log(_POOL))
    weights = softmax(np.nan_to_num(log_prior + log_window - log_proposal, nan=-np.inf))
    rows = rng.permutation(np.cumsum(weights).searchsorted((np.arange(count) + rng.random()) / count))
    return {name: array[np.minimum(rows, len(pool) - 1)] for name, array in values.items()}


def _next_window(examples: Examples, observed: Inputs, seed: int) -> _Window:
    """Around a linear estimate for the ``observed`` data. The examples' targets are unconstrained."""
    count = examples.targets.shape[1]
    training, held_out = hold_out(examples.take(np.isfinite(examples.targets).all(1)))
    unbounded = np.full(count, np.inf)
    rule = Linear().fit(Task(training, held_out, {"free": (count,)}, -unbounded, unbounded, Squared(), seed))
    guess, errors = rule.predict(observed), held_out.errors(rule.predict(held_out.inputs))
    return _Window.around(guess.centre[0], errors * guess.scale)


def refined_stages(
    stages: TrainedStages, source: ModelSource, start: Estimate, seed: Seed, count: int | None
) -> TrainedStages:
    """``stages`` retrained near ``start``, their estimate for the source's data, in rounds of ``count``."""
    support, problem, plan = stages.support, source.problem, source.plan
    first_stage = stages.first_stage.at(sample_size(problem)) if plan.sizes else stages.first_stage
    if missing := support.shapes.keys() - problem.sites.keys():
        raise ModelError(
            f"The estimator's parameter {min(missing)!r} is no site of this model. "
            "Use the model that made it."
        )
    names = _steerable(problem, list(support.shapes))
    shapes = support.shapes | {name: problem.sites[name].shape for name in names}
    data = {site: values[None] for site, values in stages.reader.one(problem).items()}
    observed = first_stage.encode(first_stage.summarise(data))
    count = count or min(12_288, Collector(source, first_stage).affordable // 4)
    require_count("num_simulations", count, 200)
    width = sum(part.shape[1] for part in observed) + _POOL * sum(map(np.prod, shapes.values()))
    require_memory(24 * count * float(width), f"Rounds of {count:,} simulations", "Lower num_simulations.")

    prior = to_free(problem, names, source.prior_draws(names, count))
    window, rng = _first_window(support, start, problem, names, count), generator(seed, 7)
    for round_ in range(_MOST_ROUNDS):
        given = {} if window is None else _draw(problem, names, window, prior, rng)
        collector = Collector(source.near(given, shapes, entropy(seed, 8, round_)), first_stage)
        examples = collector.examples(count)
        padded = examples.targets[padded_rows(0, len(examples), count)]
        free = to_free(problem, names, unflatten(padded, shapes))[: len(examples)]
        earlier, window = window, _next_window(replace(examples, targets=free), observed, plan.seed)
        if earlier is not None and window.has_settled_in(earlier):
            break

    examples = replace(examples, targets=examples.targets[:, : len(support.low)])
    task = Task(*hold_out(examples), support.shapes, support.low, support.high, stages.loss, plan.seed)
    fit = SecondStageFit(fit_automatically(task, lambda: task, local=True), task, support)
    return calibrate(fit, collector, stages.reader, stages.typicality.false_alarm)
