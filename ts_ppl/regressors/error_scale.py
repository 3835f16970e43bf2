"""Log-linear models of the size of a regression's errors, and the solvers that suit few examples."""

from dataclasses import dataclass

import numpy as np

from ts_ppl._core.least_squares import WeightedRidge
from ts_ppl.regressors.columns import Scaler, with_intercept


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
        for column, target in zip(coefficients.T, (targets * self._root).T, strict=True):
            chosen = self._chosen(target)
            column[chosen] = np.linalg.lstsq(self._design[:, chosen], target, rcond=1e-13)[0]
        return coefficients / self._norms[:, None]


def is_scarce(design: np.ndarray, rows: int) -> bool:
    """Are ``rows`` examples too few to fit every column?"""
    return rows < min(25 * design.shape[1], 2000)


def scale_solver(design: np.ndarray, weights: np.ndarray, rows: int) -> WeightedRidge | Stepwise:
    """For ``fit_log_scale``, on some of the ``rows`` examples that there are."""
    if is_scarce(design, rows):
        return Stepwise(design, weights)
    return WeightedRidge(design, weights, 1e-3 + 20 / len(design))


def fit_log_scale(
    design: np.ndarray, solver: WeightedRidge | Stepwise, errors: np.ndarray, steps: int = 2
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


@dataclass(frozen=True, eq=False)
class ErrorScale:
    """A log-linear model of the size of errors, held within the range seen in training."""

    scaler: Scaler
    coefficients: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @staticmethod
    def design(scaler: Scaler, core: np.ndarray) -> np.ndarray:
        # The log of a magnitude serves where errors grow with a location, as for very wide priors.
        squashed = scaler.squashed(core)
        return with_intercept(squashed, np.clip(scaler(core), -8, 8).astype(np.float32) - squashed)

    @classmethod
    def fit(
        cls, scaler: Scaler, design: np.ndarray, solver: WeightedRidge | Stepwise, errors: np.ndarray
    ) -> "ErrorScale":
        coefficients = fit_log_scale(design, solver, errors).astype(np.float32)
        fitted = design @ coefficients
        return cls(scaler, coefficients, fitted.min(0) - 2, fitted.max(0) + 2)

    def of(self, design: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(design @ self.coefficients, self.least, self.most).astype(float))

    def __call__(self, core: np.ndarray) -> np.ndarray:
        return self.of(self.design(self.scaler, core))
