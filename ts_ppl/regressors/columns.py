"""The columns of a regression: robust scaling, the intercept and polynomials."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from ts_ppl._core.arrays import squash


@dataclass(frozen=True, eq=False)
class Scaler:
    """Centres and scales columns by quantiles, which wild rows cannot move, and drops constant ones."""

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, matrix: np.ndarray) -> "Scaler":
        ordered = np.sort(matrix[:: -(-len(matrix) // 4000)].T, axis=1)
        ranks = np.round(np.array([0, 0.1, 0.5, 0.9, 1]) * (ordered.shape[1] - 1)).astype(int)
        least, low, centre, high, most = ordered[:, ranks].T
        noise = 1e-13 * np.abs(centre) + 1e-140
        scale = np.where(high - low > noise, (high - low) / 2.56, (most - least) / 6)
        # A column that spans many orders of magnitude is measured from its densest part, and in its units.
        reach = max(ordered.shape[1] // 20, 1)
        widths = ordered[:, reach:] - ordered[:, :-reach] if ordered.shape[1] > 1 else ordered
        start = widths.argmin(1)[:, None]
        width, mode = np.take_along_axis(widths, start, 1)[:, 0], np.take_along_axis(ordered, start, 1)[:, 0]
        wild = (width > 1e-13 * np.abs(mode) + 1e-100) & (width < 1e-9 * scale)
        if (
            wild.any()
        ):  # a cluster of rounding errors about one value has no magnitudes between it and the rest
            gaps = np.abs(ordered - mode[:, None])
            wild &= ((gaps > 1e3 * width[:, None]) & (gaps < 1e-3 * scale[:, None])).mean(1) > 0.02
        centre = np.where(wild, mode, centre)
        scale = np.where(wild, np.maximum(8 * width, 1e-130 * (most - least)), scale)
        columns = np.flatnonzero(most - least > noise)
        return cls(columns, centre[columns], scale[columns])

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        return ((matrix[:, self.columns] - self.centre) / self.scale).clip(-1e150, 1e150)

    def ridge_rows(self, ridge: float) -> np.ndarray:
        """Rows to add to a scaled design with an intercept, for a ridge term on the unscaled coefficients."""
        return np.column_stack([np.zeros(len(self.scale)), np.diag(np.sqrt(ridge) / self.scale)])

    def squashed(self, matrix: np.ndarray) -> np.ndarray:
        """Scaled, with logarithmic tails, in single precision."""
        return squash(np.clip(self(matrix), -1e9, 1e9).astype(np.float32))


def with_intercept(*matrices: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((len(matrices[0]), 1), matrices[0].dtype), *matrices], axis=1)


def highest_degree(dimensions: int, terms: int, most: int = 8) -> int:
    """The highest degree at which a polynomial has at most ``terms`` terms; at least 1."""
    return max([1, *(d for d in range(1, most + 1) if comb(dimensions + d, d) <= terms)])


def polynomials(points: np.ndarray, degree: int, chebyshev: bool = False) -> np.ndarray:
    """All products of the columns up to ``degree``, constant first; or the Chebyshev basis of that space."""
    columns = np.ascontiguousarray(points.T)
    powers = [np.ones_like(columns), columns]
    for _ in range(degree - 1):
        powers.append(2 * columns * powers[-1] - powers[-2] if chebyshev else columns * powers[-1])
    terms = [t for d in range(degree + 1) for t in combinations_with_replacement(range(len(columns)), d)]
    result = np.ones((len(terms), len(points)), points.dtype)
    for row, term in zip(result, terms, strict=True):
        for j in set(term):
            row *= powers[term.count(j)][j]
    return result.T
