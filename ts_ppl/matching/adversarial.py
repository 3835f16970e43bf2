"""Adversarial matching: the parameters under which a discriminator tells the samples apart least well."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl._core.limits import require_choice, require_count, require_memory, require_positive
from ts_ppl.matching.harmonics import SCORE_BASIS, HarmonicSums
from ts_ppl.matching.problems import ProblemStack
from ts_ppl.matching.solvers import BFGS, Method, preconditioner

Payoff = Callable[[Any], Any]


def _log_sigmoid(output: np.ndarray) -> np.ndarray:
    return np.minimum(output, 0) - np.log1p(np.exp(-np.abs(output)))


_FORMS: dict[str, tuple[Payoff, Payoff]] = {
    "log": (lambda output: _log_sigmoid(-output), _log_sigmoid),
    "squared": (lambda output: -((output + 2) ** 2) / 8, lambda output: -((output - 2) ** 2) / 8),
    "exponential": (lambda output: -np.exp(output / 2), lambda output: -np.exp(-output / 2)),
}
_MAX_FEATURES = 1024


@dataclass(frozen=True, eq=False)
class Adversarial(Method):
    """Solves ``min over params, max over D`` of ``mean phi(D(x)) + mean psi(D(y))``.

    The discriminator ``D`` has one fixed hidden layer and a trained output layer. Its problem is concave, and
    Newton's method solves it to the end before each move of the parameters, so the two sides cannot cycle.

    Args:
        form: ``"log"``, which is ``log(1 - D)`` and ``log(D)`` behind a sigmoid; ``"squared"``;
            ``"exponential"``; or your own concave pair ``(phi, psi)`` of elementwise functions of the
            discriminator's real-valued output.
        harmonics: Hidden units come in this many frequencies per direction.
        penalty: The weight decay on the output layer, in units of ``1/n + 1/m``.
        max_steps: The limit on moves of the parameters.
    """

    form: str | tuple[Payoff, Payoff] = "log"
    harmonics: int = SCORE_BASIS.count
    penalty: float = 0.35

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("harmonics", self.harmonics, 1, 64)
        require_positive("penalty", self.penalty)
        self._payoffs()

    def _payoffs(self) -> tuple[Payoff, Payoff]:
        pair: Any = _FORMS.get(self.form) if isinstance(self.form, str) else self.form
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(callable, pair))):
            require_choice("form", self.form, _FORMS, otherwise="two functions")
        outputs = np.linspace(-2.0, 2.0, 9)
        with np.errstate(all="ignore"):
            values, slopes, _ = np.stack([_taylor(payoff, outputs) for payoff in pair], axis=1)
        if not np.isfinite(values).all() or slopes[0].sum() * slopes[1].sum() >= 0:
            raise ModelError(
                "phi and psi must be finite on all real numbers, and one must fall as the other rises. If "
                "they expect a probability, apply a sigmoid inside them."
            )
        return pair

    def fit(self, problems: ProblemStack, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = problems.generator.columns
        count = min(self.harmonics, max(_MAX_FEATURES // HarmonicSums(1, 1, 1).size(columns), 1))
        hidden = HarmonicSums(count, SCORE_BASIS.width, SCORE_BASIS.decay)
        require_memory(
            48 * (problems.x.shape[1] + problems.rows) * hidden.size(columns),
            "The discriminator",
            'Use method="correlation", lower harmonics, or pass subsamples.',
            DataError,
        )
        payoffs, directions = self._payoffs(), hidden.directions(columns)
        measured = _with_bias(hidden(problems.x))
        weights = np.zeros((len(theta), measured.shape[2]))
        decay = self.penalty * problems.sampling_variance

        def loss(rows: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            features, slopes = hidden.with_slopes(y)
            layers = measured[rows], _with_bias(features)
            weights[rows], value, y_slope = _best_response(payoffs, layers, weights[rows], decay)
            # At the inner maximum the weights' own change has no first-order effect.
            return value, y_slope[..., None] * (slopes @ (weights[rows, :-1, None] * directions))

        return BFGS(self.max_steps).minimize(loss, problems, theta, preconditioner(problems, theta))


def _with_bias(features: np.ndarray) -> np.ndarray:
    return np.concatenate([features, np.ones((*features.shape[:2], 1))], axis=2)


def _taylor(payoff: Payoff, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A payoff's value, slope and curvature. Outputs are of order one, so a fixed difference is accurate."""
    step = 1e-4
    with jax.enable_x64(True):
        low, middle, high = (np.asarray(payoff(outputs + shift), np.float64) for shift in (-step, 0, step))
    return middle, (high - low) / (2 * step), (high + low - 2 * middle) / step**2


def _best_response(
    payoffs: tuple[Payoff, Payoff], layers: tuple[np.ndarray, np.ndarray], weights: np.ndarray, decay: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best output weights, the value of the game there, and its slope in the outputs on ``y``."""
    count, size = weights.shape
    value, y_slope = np.full(count, -np.inf), np.zeros(layers[1].shape[:2])
    rows, step = np.arange(count), np.zeros_like(weights)
    for _ in range(100):
        trial = weights[rows] + step[rows]
        total, gradient, hessian = -decay / 2 * (trial**2).sum(axis=1), -decay * trial, decay * np.eye(size)
        for payoff, stacked in zip(payoffs, layers, strict=True):
            layer = stacked if len(rows) == count else stacked[rows]
            level, slope, curvature = _taylor(payoff, (layer @ trial[..., None])[..., 0])
            slope /= layer.shape[1]
            total += level.mean(axis=1)
            gradient += (slope[:, None] @ layer)[:, 0]
            hessian = hessian + (layer * np.abs(curvature[..., None] / layer.shape[1])).mT @ layer
        better = total >= value[rows]
        moved = rows[better]
        weights[moved], value[moved], y_slope[moved] = trial[better], total[better], slope[better]
        step[rows] /= 2
        step[moved] = np.linalg.solve(hessian[better], gradient[better, :, None])[..., 0]
        rows = rows[~(np.abs((step[rows] * gradient).sum(axis=1)) < 1e-13)]
        if not len(rows):
            break
    return weights, value, y_slope
