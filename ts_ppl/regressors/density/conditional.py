"""A fitted density of real coordinates given the summaries: a regression, then a network on its errors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ts_ppl._core.arrays import squash
from ts_ppl._core.threads import in_threads
from ts_ppl.regressors.base import Guess, Inputs, Rule
from ts_ppl.regressors.columns import Scaler
from ts_ppl.regressors.density.mixture import Embedding, Mixture

_FARTHEST = 1e4  # of an innovation, which stays in single precision
_PIECE = 4096  # draws of one coordinate, whose hidden layers fit the processor's cache


class Region(NamedTuple):
    """Where each coordinate lies. A ``discrete`` one is a whole number, with bounds half a step out."""

    low: np.ndarray
    high: np.ndarray
    discrete: np.ndarray

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.low) | np.isfinite(self.high)


@dataclass(frozen=True, eq=False)
class Standardiser:
    """From coordinates to innovations, which are uncorrelated and of unit variance over the simulations.

    Attributes:
        rule: Gives a centre and a scale for each data set.
        scaler, gains: They make the features of the summaries, each of at most unit variance.
        middle, spread: The same for all the data sets together.
        follows: The coordinates that are measured from the rule's centre, not from the middle. That suits
            precise ones; for several modes, the centre and the scale are only noise.
        bias, root: The mean of the errors so scaled, and the Cholesky factor of their covariance.
    """

    rule: Rule
    scaler: Scaler
    gains: np.ndarray
    middle: np.ndarray
    spread: np.ndarray
    log_shrinkage: float
    follows: np.ndarray
    bias: np.ndarray
    root: np.ndarray

    def guess(self, inputs: Inputs, region: Region) -> Guess:
        guess = self.rule.predict(inputs)
        scale = np.maximum(guess.scale, 0.3 * region.discrete)
        return guess._replace(centre=guess.centre.clip(region.low, region.high), scale=scale)

    def features(self, inputs: Inputs) -> np.ndarray:
        return (self.scaler.squashed(inputs.core) * self.gains).clip(-12, 12)

    def position(self, guess: Guess) -> np.ndarray:
        """(data sets, D, 2): the centre and the log scale, each of about unit range."""
        centre, log_scale = (guess.centre - self.middle) / self.spread, np.log(guess.scale / self.spread)
        both = np.stack([centre, log_scale - self.log_shrinkage], -1)
        return squash(np.nan_to_num(both).clip(-1e9, 1e9).astype(np.float32))

    def own(self, guess: Guess) -> np.ndarray:
        """The position in the coordinates that follow the rule. Elsewhere a network does better alone."""
        return self.position(guess) * self.follows[:, None]

    def frame(self, guess: Guess) -> tuple[np.ndarray, np.ndarray]:
        """The origin and the unit of each coordinate, (data sets, 1, D)."""
        scale = np.where(self.follows, guess.scale, self.spread)
        origin = np.where(self.follows, guess.centre, self.middle) + scale * self.bias
        return origin[:, None], scale[:, None]

    def innovations(self, guess: Guess, region: Region, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """For the first coordinates (data sets, draws, d): their innovations, those of the two bounds, and
        the innovation for a step of one."""
        size = points.shape[-1]
        origin, scale = (part[..., :size] for part in self.frame(guess))
        whitening = np.linalg.inv(self.root[:size, :size])
        errors, rate = ((points - origin) / scale).clip(-1e9, 1e9) @ whitening.T, np.diag(whitening) / scale
        low, high = (errors + (end[:size] - points) * rate for end in region[:2])
        return *(part.clip(-_FARTHEST, _FARTHEST).astype(np.float32) for part in (errors, low, high)), rate


@dataclass(frozen=True, eq=False)
class ConditionalDensity:
    """Its methods take summaries with a row for each data set, and coordinates (data sets, draws, D)."""

    region: Region
    standardiser: Standardiser
    weights: tuple[np.ndarray, ...]

    def _pieces(self, inputs: Inputs, draws: int) -> list[tuple[Guess, Embedding, slice, slice]]:
        """A few data sets at a time, or some of the draws of one."""
        standardiser = self.standardiser
        guess = standardiser.guess(inputs, self.region)
        features = standardiser.features(inputs)
        embedding = Embedding.of(list(self.weights), features, standardiser.own(guess))
        step = max(_PIECE // draws, 1)
        return [
            (
                guess.take(rows),
                Embedding(*(part[..., rows] for part in embedding)),
                rows,
                slice(first, first + _PIECE),
            )
            for rows in (slice(start, start + step) for start in range(0, len(features), step))
            for first in range(0, draws, _PIECE)
        ]

    def draw(self, inputs: Inputs, count: int, rng: np.random.Generator) -> np.ndarray:
        region, root = self.region, self.standardiser.root
        points = np.empty((len(inputs.core), count, len(root)))

        def fill(job: tuple[tuple[Guess, Embedding, slice, slice], np.random.Generator]) -> None:
            (guess, embedding, rows, draws), rng = job
            piece, (origin, scale) = points[rows, draws], self.standardiser.frame(guess)
            innovations = np.zeros((len(root), *piece.shape[:2]), np.float32)
            for j, (low, high, discrete) in enumerate(zip(*region, strict=True)):
                start = origin[..., j] + scale[..., j] * np.tensordot(
                    root[j, :j].astype(np.float32), innovations[:j], 1
                )
                unit, ends = scale[..., j] * root[j, j], None
                if region.bounded[j]:
                    ends = (low - start) / unit, (high - start) / unit
                earlier = innovations[:j, None, :, : None if j else 1]  # the first is the same for all draws
                mixture = Mixture.of(list(self.weights), embedding, earlier, slice(j, j + 1))
                mixture = mixture if j else Mixture(*(part.repeat(piece.shape[1], -1) for part in mixture))
                values = start + unit * mixture.draw(rng, ends)[0]
                values = values.round().clip(low + 0.5, high - 0.5) if discrete else values.clip(low, high)
                piece[..., j], innovations[j] = values, (values - start) / unit

        pieces = self._pieces(inputs, count)
        in_threads(fill, list(zip(pieces, rng.spawn(len(pieces)), strict=True)))
        return points

    def _by_coordinate(self, inputs: Inputs, points: np.ndarray, levels: np.ndarray | None) -> np.ndarray:
        """The log densities; or the distribution functions, at these ``levels`` within any discrete step."""
        results, size = np.empty(points.shape), points.shape[-1]

        def fill(piece: tuple[Guess, Embedding, slice, slice]) -> None:
            guess, embedding, rows, draws = piece
            values, low, high, rate = self.standardiser.innovations(guess, self.region, points[rows, draws])
            earlier = np.ascontiguousarray(np.moveaxis(values, -1, 0))[:, None]
            for j, discrete in enumerate(self.region.discrete[:size]):
                mixture = Mixture.of(list(self.weights), embedding, earlier[:j], slice(j, j + 1))
                value, ends = values[..., j], (low[..., j], high[..., j])
                half_step = rate[..., j] / 2 * discrete
                if levels is not None:
                    below, above = (mixture.cdf(value + side * half_step, ends) for side in (-1, 1))
                    result = below + levels[rows, draws, j] * (above - below)
                elif discrete:
                    result = mixture.log_density(value, ends, half_step)
                else:
                    result = mixture.log_density(value, ends if self.region.bounded[j] else None)
                    result = result + np.log(rate[..., j])
                results[rows, draws, j] = result[0]

        in_threads(fill, self._pieces(inputs, points.shape[1]))
        return results

    def log_density(self, inputs: Inputs, points: np.ndarray) -> np.ndarray:
        """(data sets, draws). With only the first coordinates in ``points``, it is their marginal."""
        size = points.shape[-1]
        inside = ((self.region.low[:size] <= points) & (points <= self.region.high[:size])).all(-1)
        total = self._by_coordinate(inputs, points, None).sum(-1)
        return np.where(inside & np.isfinite(total), total, -np.inf)

    def normal_scores(self, inputs: Inputs, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The Rosenblatt transform: independent standard normals, if the points come from this density."""
        return ndtri(self._by_coordinate(inputs, points, rng.random(points.shape)).clip(1e-6, 1 - 1e-6))
