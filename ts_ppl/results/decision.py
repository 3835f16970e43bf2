"""The estimate that minimises a loss averaged over weighted draws, by gradient steps."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import minimize

from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import FitError
from ts_ppl._core.labels import Shapes, flatten, unflatten
from ts_ppl._core.limits import require_count
from ts_ppl._jax.tracing import Traced, trace
from ts_ppl.losses import Loss
from ts_ppl.results.sample import Sample


class _ExpectedLoss(NamedTuple):
    """A function of a flat estimate. It is a pytree, so equal losses share their compiled code."""

    loss: Traced  # of a flat estimate and a flat truth
    values: jax.Array  # (S, entries)
    weights: jax.Array  # (S,)

    def __call__(self, estimate: jax.Array) -> jax.Array:
        return self.weights @ jax.vmap(self.loss, (None, 0))(estimate, self.values).astype(float)

    def over(self, indices: jax.Array) -> "_ExpectedLoss":
        """The plain mean over some of the draws."""
        return _ExpectedLoss(self.loss, self.values[indices], jnp.full(len(indices), 1 / len(indices)))


_value = jax.jit(_ExpectedLoss.__call__)
_gradient = jax.jit(jax.grad(_ExpectedLoss.__call__, 1))


class Decision:
    """A loss as it is now, traced for the sites in ``shapes``, to serve each data set of a batch."""

    def __init__(
        self, shapes: Shapes, domains: Mapping[str, Domain], loss: Loss, batch_size: int | None, steps: int
    ):
        require_count("steps", steps, 1, 10**6)
        if batch_size is not None:
            require_count("batch_size", batch_size, 1, 2**26 // steps)
        self.shapes, self.domains, self.batch_size, self.steps = shapes, domains, batch_size, steps

        def flat_loss(estimate: jax.Array, truth: jax.Array) -> jax.Array:
            return jnp.sum(loss(unflatten(estimate, self.shapes), unflatten(truth, self.shapes)))

        flat = np.zeros(sum(map(math.prod, shapes.values())))
        with jax.enable_x64(True):
            self.loss = trace(flat_loss, flat, flat)

    def best(self, sample: Sample, rng: np.random.Generator) -> np.ndarray:
        """The flat estimate, inside the support."""
        (mean, sd, _), weights = sample.moments, sample.weights
        values = np.where(weights[:, None] > 0, sample.values, sample.values[weights.argmax()])
        risk = _ExpectedLoss(self.loss, values, weights)
        with jax.enable_x64(True):
            # Draws are among the starts, because a bounded loss has a local minimum at every mode.
            starts = [mean, sample.quantiles([0.5])[0], *values[rng.choice(len(values), 64, p=weights)]]
            risks = np.array([_value(risk, start) for start in starts])
            if not np.isfinite(risks).any():
                raise FitError("The loss is NaN or infinite at every estimate that was tried. Check it.")
            start = starts[np.where(np.isfinite(risks), risks, np.inf).argmin()]
            if self.batch_size is None:
                estimate = _lbfgs(risk, np.asarray(_adam(risk, start, sd, self.steps, None)), sd, self.steps)
                estimate = estimate if float(_value(risk, estimate)) <= np.nanmin(risks) else start
            else:
                batches = rng.choice(len(values), (self.steps, self.batch_size), p=weights)
                estimate = np.asarray(_adam(risk, start, sd, self.steps, batches))
        if (np.abs(estimate - mean) > 1e6 * sd + 1e-9 * np.abs(mean)).any():
            raise FitError(
                "The expected loss falls without end. A loss must be least near estimate == truth."
            )
        sites = unflatten(estimate, self.shapes)
        return flatten({name: self.domains[name].project(sites[name]) for name in sites}, self.shapes)


@functools.partial(jax.jit, static_argnames="steps")
def _adam(
    risk: _ExpectedLoss, start: jax.Array, sd: jax.Array, steps: int, batches: jax.Array | None
) -> jax.Array:
    """Adam in units of posterior sds. ``batches`` holds each step's draws, or is None for all of them."""
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps), b2=0.99, eps=1e-150)

    def step(carry: tuple, batch: jax.Array | None) -> tuple:
        shift, state = carry
        objective = risk if batch is None else risk.over(batch)
        gradient = jax.grad(lambda shift: objective(start + sd * shift))(shift)
        update, state = optimiser.update(jnp.where(jnp.isfinite(gradient), gradient, 0.0), state)
        # A loss may be undefined outside the support, so a step that leaves it is not taken.
        allowed = jnp.isfinite(risk.loss(start + sd * (shift + update), risk.values[0]))
        shift = jnp.where(allowed, shift + update, shift)
        return (shift, state), shift

    origin = jnp.zeros_like(start)
    path = jax.lax.scan(step, (origin, optimiser.init(origin)), batches, length=steps)[1]
    return start + sd * (path[-1] if batches is None else path[steps // 2 :].mean(0))


@np.errstate(all="ignore")
def _lbfgs(risk: _ExpectedLoss, start: np.ndarray, sd: np.ndarray, steps: int) -> np.ndarray:
    """Quasi-Newton steps, which finish off losses whose parameters are strongly coupled."""
    at_start = float(_value(risk, start))
    unit = abs(float(_value(risk, start + sd / 100)) - at_start) * 100
    if not 0 < unit < np.inf:
        return start

    def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
        point = start + sd * shift
        return (float(_value(risk, point)) - at_start) / unit, np.asarray(_gradient(risk, point)) * sd / unit

    options = {"maxiter": steps, "ftol": 1e-14, "gtol": 1e-9}
    result = minimize(objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options)
    return start + sd * result.x if result.fun < 0 else start
