"""A first stage that is learned from simulations."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from ts_ppl._core.arrays import namespace, squash
from ts_ppl._core.errors import ModelError
from ts_ppl._core.limits import require_count
from ts_ppl._core.seeds import generator
from ts_ppl._jax.descent import Arrays, Schedule, Weights, dense, descend, initial_weights, perceptron
from ts_ppl.summaries.base import Context, Encoding, TableSummary, log_spread, side_by_side
from ts_ppl.summaries.block import Block

_WIDTH, _WINDOW = 32, 8
_ROWS_PER_STEP, _MOST_ROWS, _TRAINING_VALUES = 8192, 512, 2**23


def _standardised(table: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Rows ``(data sets, rows, channels)`` free of location and scale, and the location and scale."""
    xp = namespace(table)
    real = block.domain.to_real(table)
    location = real.mean(-1, keepdims=True) if block.domain.discrete else xp.median(real, -1, keepdims=True)
    log_scale = log_spread(
        xp.abs(real - location).mean(-1, keepdims=True) + 0.1 * block.domain.discrete, location
    )
    rows = squash((real - location) / xp.exp(log_scale)).mT
    if block.design is not None:
        rows = xp.concatenate(
            [rows, xp.broadcast_to(block.design, (len(rows), *block.design.shape))], axis=-1
        )
    return rows.astype(np.float32), side_by_side(location, log_scale)


def _pooled(weights: Weights, rows: Any, window: int, xp: Any) -> Any:
    """The mean over rows of a network on each row, or on each window of rows: a convolution."""
    length = rows.shape[1] - window + 1
    windows = xp.concatenate([rows[:, k : k + length] for k in range(window)], axis=-1)
    hidden = perceptron(weights[:2], windows.reshape(-1, windows.shape[-1]), xp)
    return dense(weights[2], hidden.reshape(len(rows), length, -1).mean(1))


@dataclass(frozen=True)
class _PredictionRisk:
    window: int

    def __call__(self, weights: Weights, batch: Arrays) -> Any:
        rows, overall, targets = batch
        features = jnp.concatenate([_pooled(weights, rows, self.window, jnp), overall], axis=1)
        mean, log_sd = jnp.split(dense(weights[-1], perceptron(weights[3:-1], features, jnp)), 2, axis=1)
        return (log_sd + 0.5 * jnp.square((targets - mean) * jnp.exp(-log_sd))).mean()


def _normal_scores(matrix: np.ndarray) -> np.ndarray:
    ranks = np.stack([np.sort(column).searchsorted(column) for column in matrix.T], axis=1)
    return ndtri((ranks + 0.5) / len(matrix)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Learned(TableSummary):
    """Averages of a small network over the rows, trained to predict the parameters, after location and scale.

    It ignores the order of i.i.d. rows, sees each row's covariates, and is convolutional along a series.

    Args:
        size: The number of learned statistics; by default, four for each parameter.
        steps: The number of gradient steps.
    """

    size: int | None = None
    steps: int = 1000
    weights: tuple[np.ndarray, ...] = ()

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("size", 1 if self.size is None else self.size)

    @staticmethod
    def _window(block: Block) -> int:
        return min(_WINDOW, block.rows) if block.kind in ("series", "plain") else 1

    def fitted(self, block: Block, context: Context | None) -> Self:
        if context is None:
            raise ModelError("Learned needs simulations to learn from. Pass it to ts.train as summary=.")
        targets, data = context.examples(
            int(np.clip(_TRAINING_VALUES // (block.rows * block.columns), 256, 20_000))
        )
        with np.errstate(all="ignore"):
            rows, overall = _standardised(block.read(data), block)
        rng, window = generator(context.seed, 4), self._window(block)
        # Averages over some of the rows teach the same features, at a fraction of the cost.
        rows = rows[:, :_MOST_ROWS] if window > 1 else rows[:, rng.permutation(rows.shape[1])[:_MOST_ROWS]]
        usable = np.isfinite(rows).all((1, 2)) & np.isfinite(overall).all(1) & np.isfinite(targets).all(1)
        arrays = rows[usable], _normal_scores(overall[usable]), _normal_scores(targets[usable])
        size = self.size or min(4 * context.num_targets, 64)
        weights = initial_weights(rng, [rows.shape[-1] * window, _WIDTH, _WIDTH, size], last_is_zero=False)
        weights += initial_weights(rng, [size + overall.shape[1], 64, 64, 2 * targets.shape[1]])
        held = min(len(arrays[0]) // 8, 500)
        schedule = Schedule(self.steps, max(_ROWS_PER_STEP // rows.shape[1], 32), learning_rate=5e-3)
        split = [array[held:] for array in arrays], [array[:held] for array in arrays]
        weights = descend(_PredictionRisk(window), weights, split, schedule, rng)
        return replace(self, weights=tuple(weights[:3]))

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp = namespace(table)
        rows, overall = _standardised(table, block)
        step = max(4096 // rows.shape[1], 1) if xp is np else len(rows)  # NumPy is fastest within the cache
        pieces = (rows[i : i + step] for i in range(0, len(rows), step))
        learned = [_pooled(list(self.weights), piece, self._window(block), xp) for piece in pieces]
        return xp.concatenate([overall, xp.concatenate(learned)], axis=1)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        scale = np.exp(summary[:, 1:2])
        return Encoding(summary, np.concatenate([scale, scale * summary[:, 2 * block.width :]], axis=1))

    def names(self, block: Block) -> list[str]:
        return block.label(["location", "spread"], block.width)
