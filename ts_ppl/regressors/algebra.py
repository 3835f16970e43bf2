"""Scaling and least squares, shared by the second stages."""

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
        # A column that spans many orders of magnitude is measured from its densest part, in that part's
        # units.
        reach = max(ordered.shape[1] // 20, 1)
        widths = ordered[:, reach:] - ordered[:, :-reach] if ordered.shape[1] > 1 else ordered
        start = widths.argmin(1)[:, None]
        width, mode = np.take_along_axis(widths, start, 1)[:, 0], np.take_along_axis(ordered, start, 1)[:, 0]
        wild = (width > 1e-13 * np.abs(mode) + 1e-100) & (width < 1e-9 * scale)
        centre, scale = (
            np.where(wild, mode, centre),
            np.where(wild, np.maximum(8 * width, 1e-130 * (most - least)), scale),
        )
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


class Gram:
    """Ridge regression from the products of a design's columns."""

    def __init__(self, gram: np.ndarray):
        # Equilibrating makes the ridge term relative, and the solve indifferent to the columns' units.
        self._norms = np.sqrt(np.diag(gram))[:, None] + 1e-150
        eigenvalues, self._vectors = np.linalg.eigh(gram / self._norms / self._norms.T)
        self._eigenvalues = np.maximum(eigenvalues, 0)[:, None]

    def path(self, moments: np.ndarray, ridges: list[float]) -> list[np.ndarray]:
        rotated = self._vectors.T @ (moments / self._norms)
        return [self._vectors @ (rotated / (self._eigenvalues + ridge)) / self._norms for ridge in ridges]

    def freedom(self, ridge: float) -> float:
        """The effective number of coefficients."""
        return float((self._eigenvalues / (self._eigenvalues + ridge)).sum())


class LeastSquares:
    """Weighted ridge regression on one design, factorised once for any number of right-hand sides."""

    def __init__(self, design: np.ndarray, weights: np.ndarray, ridge: float = 1e-7):
        self._root = np.sqrt(weights).astype(design.dtype)[:, None]
        self._design, self._ridge = design * self._root, ridge
        self._gram = Gram((self._design.T @ self._design).astype(float))

    def path(self, targets: np.ndarray, ridges: list[float]) -> list[np.ndarray]:
        """The coefficients ``(features, targets)`` for each ridge term."""
        return self._gram.path(self._design.T @ (targets * self._root).astype(self._design.dtype), ridges)

    def solve(self, targets: np.ndarray) -> np.ndarray:
        return self.path(targets, [self._ridge])[0]


class Stepwise:
    """Weighted least squares on the intercept and those columns that clearly help, added one at a time.

    With few rows for each column, a full fit follows the noise, and reweighting by its errors feeds on that.
    """

    def __init__(self, design: np.ndarray, weights: np.ndarray):
        self._root = np.sqrt(weights / weights.max())[:, None]
        self._design = design * self._root
        self._norms = np.linalg.norm(self._design, axis=0) + 1e-150
        self._design /= self._norms

    def _chosen(self, target: np.ndarray) -> list[int]:
        design, chosen = self._design, [0]
        rows, columns = design.shape
        # Each column's coordinates along the chosen ones, made orthonormal; and its squared length beyond.
        along, sizes = np.zeros((min(-(-rows // 4), columns), columns)), np.square(design).sum(0)
        moments, squares = target @ design, target @ target
        for k in range(len(along) - 1):
            j = chosen[-1]
            along[k] = (design[:, j] @ design - along[:k, j] @ along[:k]) / sizes[j] ** 0.5
            explained = moments[j] / sizes[j] ** 0.5
            moments, squares = moments - explained * along[k], squares - explained**2
            sizes = sizes - along[k] ** 2
            gains = np.where(sizes > 1e-12, moments**2 / np.maximum(sizes, 1e-12), 0)
            # The best of so many useless columns gains about 2 log(columns) times the noise variance.
            if not gains.max() * (rows - len(chosen)) > 2 * np.log(columns + 1) * abs(squares):
                break
            chosen.append(int(gains.argmax()))
        return chosen

    def solve(self, targets: np.ndarray) -> np.ndarray:
        coefficients = np.zeros((len(self._norms), targets.shape[1]))
        for own, target in zip(coefficients.T, (targets * self._root).T, strict=True):
            chosen = self._chosen(target)
            own[chosen] = np.linalg.lstsq(self._design[:, chosen], target, rcond=1e-13)[0]
        return coefficients / self._norms[:, None]


def is_scarce(design: np.ndarray, rows: int) -> bool:
    """Are ``rows`` examples too few to fit every column?"""
    return rows < min(25 * design.shape[1], 2000)


def scale_solver(design: np.ndarray, weights: np.ndarray, rows: int) -> LeastSquares | Stepwise:
    """For ``fit_log_scale``, on some of the ``rows`` examples that there are."""
    if is_scarce(design, rows):
        return Stepwise(design, weights)
    return LeastSquares(design, weights, 1e-3 + 20 / len(design))


def fit_log_scale(
    design: np.ndarray, solver: LeastSquares | Stepwise, errors: np.ndarray, steps: int = 2
) -> np.ndarray:
    """Coefficients such that ``exp(design @ coefficients)`` is the root mean square of each error column.

    The first column of ``design`` is the intercept. The start, from log errors, works at any range of sizes;
    scoring steps then make it efficient.
    """
    size = np.abs(errors)
    floor = np.where(size > 0, size, np.inf).min(0, initial=1.0)
    log_size = np.log(np.maximum(size, floor))
    coefficients = solver.solve(log_size + 0.635)  # E log |Z| = -0.635
    fitted = design @ coefficients.astype(design.dtype)

    def ratios(fitted: np.ndarray, most: float) -> np.ndarray:
        return np.exp(np.minimum(log_size - fitted, np.log(most)))

    for _ in range(steps):
        step = solver.solve(ratios(fitted, 6) / 0.798 - 1)  # E |Z| = 0.798
        # A step is cut short where heavy tails would make it overshoot.
        change = design @ step.astype(design.dtype)
        share = np.minimum(1, 0.3 / (np.sqrt(np.square(change).mean(0)) + 1e-30))
        coefficients, fitted = coefficients + share * step, fitted + share * change
    ratio = ratios(fitted, 8)
    coefficients[0] += np.log((ratio**2).mean(0)) / 2
    return coefficients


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
