"""Simulation from the prior times a Gaussian window, and the search for the window around one data set.

A window that is several posterior standard deviations wide leaves the posterior all but unchanged, while the
regression has only a small region to learn. On a steep flank of the prior, the draws would slide out of such
a window, so there it is tilted against the prior's slope.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import flatten, unflatten
from ts_ppl._core.seeds import entropy, generator
from ts_ppl.distributions import BlackBox
from ts_ppl.losses import Squared
from ts_ppl.model.prior import from_free, to_free
from ts_ppl.model.problem import Problem
from ts_ppl.model.rows import local_sites
from ts_ppl.regressors.base import Examples, Inputs, Rule, Task
from ts_ppl.regressors.linear.correction import corrected
from ts_ppl.regressors.pilot import fit_pilot
from ts_ppl.two_stage.examples import Collector, hold_out
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.sources import Source
from ts_ppl.two_stage.tilt import MOST_SHIFT

# A window's width in posterior standard deviations: while searching, and for the final fit.
SEARCH_WIDTH, FINAL_WIDTH = 3.0, 6.0
_MOST_ROUNDS, _BATCH, _MOST_POOLED = 10, 4096, 2**19
_LOG_RANGE = 700.0  # of double precision
_LEAST_DRAWS = 512  # a source may be asked for its sample
# How far the draws may lie from a window's centre, in their own standard deviations, before it is tilted.
_MOST_SLIDE = 1.5


@dataclass(frozen=True, eq=False)
class Window:
    """A Gaussian in unconstrained space. ``root`` has a row for each direction that it confines.

    Draws in the window are also weighted by ``exp(log_tilt)``, whose gradient is ``tilt``.
    """

    centre: np.ndarray
    root: np.ndarray
    tilt: np.ndarray | None = None

    @classmethod
    def around(cls, centre: np.ndarray, offsets: np.ndarray) -> "Window":
        """With the second moments of ``offsets`` ``(draws, coordinates)`` as its covariance."""
        covariance = offsets.T @ offsets / len(offsets)
        jitter = np.diag(1e-13 * np.diag(covariance) + 1e-300)
        return cls(centre, np.linalg.inv(np.linalg.cholesky(covariance + jitter)))

    def standardise(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) @ self.root.T

    def points(self, standard: np.ndarray) -> np.ndarray:
        return self.centre + standard @ np.linalg.inv(self.root).T

    def log_height(self, points: np.ndarray) -> np.ndarray:
        return -0.5 * np.square(self.standardise(points)).sum(1)

    def log_tilt(self, points: np.ndarray) -> np.ndarray:
        return np.zeros(len(points)) if self.tilt is None else (points - self.centre) @ self.tilt

    def log_density(self, points: np.ndarray) -> np.ndarray:
        constant = np.linalg.slogdet(self.root)[1] - len(self.root) / 2 * np.log(2 * np.pi)
        return self.log_height(points) + constant

    def widened(self, factor: float) -> "Window":
        return replace(self, root=self.root / factor)

    def times(self, other: "Window") -> "Window":
        stacked = np.vstack([self.root, other.root])
        rotation, root = np.linalg.qr(stacked)
        pull = np.concatenate([self.root @ (self.centre - other.centre), np.zeros(len(other.root))])
        return Window(other.centre + np.linalg.solve(root, rotation.T @ pull), root)

    def has_settled_in(self, earlier: "Window") -> bool:
        """Is this window near the middle of the earlier one, and about as wide in every direction?"""
        if earlier.root.shape != self.root.shape:
            return False
        widths = np.linalg.svd(earlier.root @ np.linalg.inv(self.root), compute_uv=False)
        is_central = np.abs(earlier.standardise(self.centre)).max() < 1
        return bool(is_central and widths.min() > 0.5 and widths.max() < 1.6)


def steerable(problem: Problem, targets: list[str]) -> tuple[str, ...]:
    """The continuous latent sites that all rows share, and whose priors depend on no others."""
    local = {site.name for site in local_sites(problem.program)} - set(targets)
    names: list[str] = []
    for site in problem.program.latents:
        has_prior = site.free_shape is not None and site.family is not BlackBox
        is_angle = has_prior and problem.domain(site.name).circular
        if has_prior and not is_angle and site.name not in local and site.parents <= set(names):
            names.append(site.name)
    return tuple(names)


def fit_locator(examples: Examples, seed: int) -> tuple[Rule, Examples]:
    """A linear rule for unbounded targets, and the examples that it has not seen."""
    count = examples.targets.shape[1]
    unbounded = np.full(count, np.inf)
    task = Task(*hold_out(examples), {"free": (count,)}, -unbounded, unbounded, Squared(), seed)
    return corrected(Rule((fit_pilot(task),)), task, rounds=2)[0], task.held_out


class Steering:
    """Simulates a model with the sites in ``names`` drawn from their prior times a window."""

    def __init__(self, source: Source, first_stage: FirstStage, names: tuple[str, ...]):
        assert source.problem is not None
        self.source, self.first_stage, self.names, self.problem = source, first_stage, names, source.problem
        self.shapes = source.shapes | {name: self.problem.sites[name].shape for name in names}
        self.collectors: list[Collector] = []
        self._rng = generator(source.plan.seed, 7)
        self.prior = self.free(source.prior_draws(names, 2 * _BATCH))

    def free(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """Unconstrained coordinates, which are not finite for a value that has rounded onto a bound."""
        return to_free(self.problem, self.names, values)

    def _from_free(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sites' values side by side, and the log prior."""
        values, log_prior = from_free(self.problem, self.names, free)
        return flatten(values, {name: self.shapes[name] for name in self.names}), log_prior

    def _weighted(self, window: Window, proposal: Window, count: int) -> tuple[np.ndarray, ...]:
        """A pool from the prior, ``proposal`` and a wider one; its values; and its log weights."""
        parts = [(proposal, count), (proposal.widened(2.5), count // 4)]
        drawn = [part.points(self._rng.normal(size=(n, len(part.centre)))) for part, n in parts]
        pool = np.vstack([self.prior[np.isfinite(self.prior).all(1)], *drawn])
        values, log_prior = self._from_free(pool)
        mixed = [log_prior + np.log(len(self.prior)), *(p.log_density(pool) + np.log(n) for p, n in parts)]
        log_weights = log_prior + window.log_height(pool) + window.log_tilt(pool) - logsumexp(mixed, axis=0)
        return pool, values, np.nan_to_num(log_weights, nan=-1e300, posinf=-1e300, neginf=-1e300)

    def _proposal(self, window: Window) -> Window:
        """A Gaussian like the prior times the window, by adaptive importance sampling."""
        finite = np.nan_to_num(self.prior, posinf=_LOG_RANGE, neginf=-_LOG_RANGE)
        finite = finite.clip(*np.quantile(finite, [0.005, 0.995], axis=0))
        proposal = window.times(Window.around(finite.mean(0), finite - finite.mean(0)))
        if window.tilt is not None:
            proposal = replace(proposal, centre=window.centre)
        for _ in range(6):
            pool, _, log_weights = self._weighted(window, proposal, 2 * _BATCH)
            if 1 / np.square(weights := softmax(log_weights)).sum() > _BATCH:
                break
            while 1 / np.square(weights).sum() < min(200 + 10 * pool.shape[1], (weights > 0).sum() / 2):
                weights = softmax(log_weights := log_weights * 0.7)
            mean = weights @ pool
            proposal = Window.around(mean, (pool - mean) * np.sqrt(len(pool) * weights)[:, None])
        return proposal

    def _slides(self, window: Window) -> bool:
        distance = np.square(self._proposal(window).standardise(window.centre)).sum()
        return bool(distance > _MOST_SLIDE**2 + len(window.root) / 4)

    def _aimed(self, window: Window, narrowings: int) -> Window:
        """``window``, or if the draws would slide off its centre, tilted so that the prior is level there.

        The peak of a heavy-tailed prior can still attract them from afar. A narrower window shuts it out.
        """
        if not self._slides(window):
            return window
        steps = 1e-3 * np.eye(len(window.root))
        ahead, behind = np.split(self._from_free(window.points(np.vstack([steps, -steps])))[1], 2)
        if not np.isfinite(tilt := (behind - ahead) / 2e-3 @ window.root).all():
            return window
        tilted = replace(window, tilt=tilt)
        trials = (tilted.widened(0.7**k) for k in range(narrowings + 1))
        return next((trial for trial in trials if not self._slides(trial)), tilted)

    def _draw(self, window: Window, count: int) -> dict[str, np.ndarray]:
        """By importance resampling."""
        proposal = self._proposal(window)
        _, values, log_weights = self._weighted(window, proposal, 3 * count)
        # A Gaussian proposal wastes most of its draws on a window with several modes or a curved ridge.
        if (lack := count * np.square(softmax(log_weights)).sum()) > 1 and count < _MOST_POOLED // 4:
            _, values, log_weights = self._weighted(
                window, proposal, min(int(4 * count * lack), _MOST_POOLED)
            )
        rows = np.cumsum(softmax(log_weights)).searchsorted((np.arange(count) + self._rng.random()) / count)
        chosen = values[self._rng.permutation(np.minimum(rows, len(values) - 1))]
        return unflatten(chosen, {name: self.shapes[name] for name in self.names})

    def collector(self, window: Window | None, count: int) -> Collector:
        """For up to ``count`` new simulations: in the window, or from the whole prior."""
        given = {} if window is None else self._draw(window, max(count, _LEAST_DRAWS))
        stream = entropy(self.source.plan.seed, 8, len(self.collectors))
        self.collectors.append(Collector(self.source.near(given, self.shapes, stream), self.first_stage))
        return self.collectors[-1]

    def examples(self, collector: Collector, count: int) -> tuple[Examples, np.ndarray]:
        """The first examples, and their unconstrained coordinates."""
        examples = collector.examples(count)
        if len(examples) < 25:
            raise ModelError("Nearly all simulations near the data overflow. Rescale the data or the priors.")
        free = self.free(unflatten(examples.targets, self.shapes))
        width = sum(int(np.prod(shape)) for shape in self.source.shapes.values())
        finite = np.isfinite(free).all(1)
        return replace(examples, targets=examples.targets[:, :width]).take(finite), free[finite]

    def search(self, observed: Inputs, window: Window | None, count: int) -> tuple[Window, Examples]:
        """The window around the ``observed`` summaries, and the last round of ``count`` simulations."""
        for _ in range(_MOST_ROUNDS):
            examples, free = self.examples(self.collector(window, count), count)
            earlier = window
            window = self._next_window(replace(examples, targets=free), observed, earlier)
            window = self._aimed(window, narrowings=6)
            if earlier is not None and window.has_settled_in(earlier):
                break
        assert window is not None
        final = replace(window.widened(FINAL_WIDTH / SEARCH_WIDTH), tilt=None)
        return self._aimed(final, narrowings=2), examples

    def _next_window(self, examples: Examples, observed: Inputs, earlier: Window | None) -> Window:
        """Around a linear estimate for the ``observed`` data.

        The examples were drawn in the ``earlier`` window, and their targets are unconstrained.
        """
        tame = examples.targets.clip(*np.quantile(examples.targets, [0.001, 0.999], axis=0))
        drawn = Window.around(tame.mean(0), tame - tame.mean(0))
        # In these coordinates, a combination that the data fix sharply is not lost among vague ones.
        examples = replace(examples, targets=drawn.standardise(examples.targets))
        rule, held_out = fit_locator(examples, self.source.plan.seed)
        guess, held_guess = rule.predict(observed), rule.predict(held_out.inputs)
        errors = held_out.errors(held_guess).clip(-6, 6) * guess.scale
        centre, offsets = drawn.points(guess.centre)[0], drawn.points(errors) - drawn.centre
        if earlier is not None and earlier.tilt is not None:
            log_tilts = offsets @ earlier.tilt
            centre -= log_tilts @ offsets / len(offsets) / max(log_tilts.std() / MOST_SHIFT, 1)
        # An estimate outside the draws is an extrapolation, which may be off by a good part of its length.
        doubt = np.maximum(np.abs(guess.centre[0]) - 2.5, 0) / SEARCH_WIDTH
        errors += (
            self._rng.normal(size=errors.shape) * doubt * 0.5
            + self._rng.normal(size=errors.shape) * errors.std(0) * 0.03
        )
        return Window.around(centre, SEARCH_WIDTH * (drawn.points(errors) - drawn.centre))
