"""The estimate that minimises a loss averaged over weighted draws, by gradient steps."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import minimize

from ts_ppl._core.errors import FitError
from ts_ppl._core.labels import flatten, unflatten
from ts_ppl.inference.driver import check_count
from ts_ppl.inference.sample import Sample
from ts_ppl.inference.target import target_shapes
from ts_ppl.losses import Loss
from ts_ppl.model.problem import Problem


def _risk(loss: Loss, shapes: Any, estimate: Any, values: Any, weights: Any) -> Any:
    own = unflatten(estimate, shapes)
    return weights @ jax.vmap(lambda truth: jnp.sum(loss(own, unflatten(truth, shapes))))(values).astype(
        float
    )


def _descend(risk: Any, steps: int, start: Any, sd: Any, values: Any, weights: Any, batches: Any) -> Any:
    """Adam in units of posterior sds. ``batches`` holds each step's draws, or is None for all of them."""
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps), b2=0.99, eps=1e-150)

    def step(carry: Any, batch: Any) -> Any:
        shift, state = carry
        draws = (values, weights) if batch is None else (values[batch], jnp.full(len(batch), 1 / len(batch)))
        slope = jax.grad(lambda shift: risk(start + sd * shift, *draws))(shift)
        update, new_state = optimiser.update(jnp.where(jnp.isfinite(slope), slope, 0.0), state)
        # A loss may be undefined outside the support, so a step that leaves it is not taken.
        allowed = jnp.isfinite(risk(start + sd * (shift + update), values[:1], jnp.ones(1)))
        shift = jnp.where(allowed, shift + update, shift)
        return (shift, new_state), shift

    origin = jnp.zeros_like(start)
    path = jax.lax.scan(step, (origin, optimiser.init(origin)), batches, length=steps)[1]
    return start + sd * (path[-1] if batches is None else path[steps // 2 :].mean(0))


@dataclass(eq=False)
class Decision:
    """A loss compiled for a problem's targets, to serve each data set of a batch."""

    problem: Problem
    loss: Loss
    batch_size: int | None
    steps: int

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1, 10**6)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size, 1, 2**26 // self.steps)
        self.shapes = target_shapes(self.problem)
        risk = functools.partial(_risk, self.loss, self.shapes)
        self.risk, self.slope = jax.jit(risk), jax.jit(jax.grad(risk))
        self.descend = jax.jit(functools.partial(_descend, risk, self.steps))

    def best(self, sample: Sample, rng: np.random.Generator) -> np.ndarray:
        """The flat estimate, inside the support."""
        (mean, sd), weights = sample.moments, sample.weights
        values = np.where(weights[:, None] > 0, sample.values, sample.values[weights.argmax()])
        with jax.enable_x64(True):
            # Draws are among the starts, because a bounded loss has a local minimum at every mode.
            starts = [mean, sample.quantiles([0.5])[0], *values[rng.choice(len(values), 64, p=weights)]]
            risks = np.array([self.risk(start, values, weights) for start in starts])
            if not np.isfinite(risks).any():
                raise FitError("The loss is NaN or infinite at every estimate that was tried. Check it.")
            start = starts[np.where(np.isfinite(risks), risks, np.inf).argmin()]
            if self.batch_size is None:
                found = self._polished(
                    np.asarray(self.descend(start, sd, values, weights, None)), sample, values
                )
                found = found if float(self.risk(found, values, weights)) <= np.nanmin(risks) else start
            else:
                batches = rng.choice(len(values), (self.steps, self.batch_size), p=weights)
                found = np.asarray(self.descend(start, sd, values, weights, batches))
        if (np.abs(found - mean) > 1e6 * sd + 1e-9 * np.abs(mean)).any():
            raise FitError(
                "The expected loss falls without end. A loss must be least near estimate == truth."
            )
        sites = unflatten(found, self.shapes)
        return flatten({name: self.problem.domain(name).project(sites[name]) for name in sites}, self.shapes)

    def _polished(self, start: np.ndarray, sample: Sample, values: np.ndarray) -> np.ndarray:
        """Quasi-Newton steps, which finish off losses whose parameters are strongly coupled."""
        sd, draws = sample.moments[1], (values, sample.weights)
        level = float(self.risk(start, *draws))
        unit = abs(float(self.risk(start + sd / 100, *draws)) - level) * 100

        def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
            point = start + sd * shift
            risk, slope = float(self.risk(point, *draws)), np.asarray(self.slope(point, *draws))
            return (risk - level) / unit, slope * sd / unit

        if not 0 < unit < np.inf:
            return start
        with np.errstate(all="ignore"):
            options = {"maxiter": self.steps, "ftol": 1e-14, "gtol": 1e-9}
            result = minimize(objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options)
        return start + sd * result.x if result.fun < 0 else start
