"""The first stage for one correlated Gaussian vector, as from a Gaussian process at any inputs."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from ts_ppl._core.arrays import namespace
from ts_ppl.summaries.base import Encoding, TableSummary, log_spread
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.regression.least_squares import span


@dataclass(frozen=True, eq=False)
class QuadraticForms(TableSummary):
    """Generalised least squares under each of a few covariances from the prior.

    Their residual sums of squares give the likelihood at those anchors, with the mean and the scale profiled
    out, and the likelihood between anchors follows from them.

    Attributes:
        maps: ``(anchors, rows, rows)``: from the data to the coefficients, then to whitened residuals.
        log_determinants: For each anchor, that of the covariance of what the design leaves.
        count: The number of coefficients.
        log_spectra: ``(anchors, k)``: the logs of some eigenvalues of each covariance, largest first.
    """

    effort = 2
    maps: np.ndarray
    log_determinants: np.ndarray
    count: int
    log_spectra: np.ndarray | None = None

    @classmethod
    def of(cls, covariances: np.ndarray, design: np.ndarray | None) -> Self:
        rows = covariances.shape[-1]
        basis = np.ones((rows, 1)) if design is None else span(design, rows // 2)
        count, maps, log_determinants = basis.shape[1], [], []
        for covariance in covariances:
            root = np.linalg.cholesky(covariance + 1e-12 * np.trace(covariance) * np.eye(rows))
            whiten = scipy.linalg.solve_triangular(root, np.eye(rows), lower=True)
            rotation, triangle = np.linalg.qr(whiten @ basis, mode="complete")
            rotated = rotation.T @ whiten
            maps.append(np.vstack([np.linalg.solve(triangle[:count], rotated[:count]), rotated[count:]]).T)
            log_determinants.append(2 * np.log(np.abs(np.r_[root.diagonal(), triangle.diagonal()])).sum())
        spectra = np.linalg.eigvalsh(covariances)[:, -np.unique(np.geomspace(1, rows, 7).round().astype(int))]
        log_spectra = np.log(np.maximum(spectra, 1e-12 * spectra[:, :1]))
        return cls(np.array(maps), np.array(log_determinants), count, log_spectra)

    def reduce(self, table: np.ndarray, block: Block) -> np.ndarray:
        xp, parts = namespace(table), []
        for matrix in self.maps:
            mapped = table[:, 0] @ matrix
            residuals = mapped[:, self.count :]
            parts += [mapped[:, : self.count], log_spread(xp.vecdot(residuals, residuals))[:, None]]
        return xp.concatenate(parts, axis=1)

    def encode(self, summary: np.ndarray, block: Block) -> Encoding:
        fits = summary.reshape(len(summary), len(self.maps), -1)
        log_squares = fits[..., -1]
        weights = scipy.special.softmax(
            -((block.rows - self.count) * log_squares + self.log_determinants) / 2, 1
        )
        best, mean = np.einsum("bk,bkj->bj", weights, fits), log_squares.mean(1, keepdims=True)
        # If the mean is known to be zero, the level is one more draw of the process.
        size = log_spread(best[:, :1] ** 2 + np.exp(best[:, -1:]) / block.rows**2)
        core = [best, size, mean, (log_squares - mean)[:, 1:]]
        if self.log_spectra is not None:
            # Variances and ranges are nearly linear in the eigenvalues of the covariance that fits best.
            spectrum = weights @ self.log_spectra
            core += [spectrum + best[:, -1:]]
        return Encoding(np.hstack(core), summary[:, :0])

    def names(self, block: Block) -> list[str]:
        fit = ["level", *(f"regression coefficient {k}" for k in range(1, self.count))]
        anchors = [f"fit of covariance {k}" for k in range(1, len(self.maps))]
        count = 0 if self.log_spectra is None else self.log_spectra.shape[1]
        spectrum = [f"fitted eigenvalue {k}" for k in range(count)]
        return block.label([*fit, "whitened spread", "mean square", "typical spread", *anchors, *spectrum], 1)
