"""The set that an array's values lie in, as plain arrays: checks, a map to the real line, and projection."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ts_ppl._core.arrays import namespace
from ts_ppl._core.errors import DataError

_TINY = np.finfo(float).tiny
_EPS = np.finfo(float).eps
_SUM_TOLERANCE = 1e-5
TURN = 2 * np.pi


def nearest_turn(angles: Any, centre: Any) -> Any:
    """The same directions, within half a turn of ``centre``. Angles that are there already stay exact."""
    return angles - TURN * namespace(angles).round((angles - centre) / TURN)


@dataclass(frozen=True, eq=False)
class Domain:
    """Bounds on each entry, which broadcast against the values, and any constraint that joins entries.

    A ``circular`` one holds angles in radians. Its bounds are one turn apart, and are the same direction.
    """

    low: np.ndarray = field(default_factory=lambda: np.array(-np.inf))
    high: np.ndarray = field(default_factory=lambda: np.array(np.inf))
    open_low: bool = False
    open_high: bool = False
    discrete: bool = False
    joint: str = ""
    circular: bool = False

    def __str__(self) -> str:
        if self.circular:
            return "radians in [-2 pi, 2 pi]"
        low, high = np.min(self.low), np.max(self.high)
        left = "(" if self.open_low or np.isinf(low) else "["
        right = ")" if self.open_high or np.isinf(high) else "]"
        span = f"{left}{low:g}, {high:g}{right}"
        return self.joint.replace("_", " ") or (f"integers in {span}" if self.discrete else span)

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Entry by entry: is it finite and inside?"""
        if self.circular:  # in either convention, but not in degrees
            return np.abs(values) < TURN + 0.01
        inside = np.isfinite(values)
        if self.joint in ("corr_matrix", "corr_cholesky", "sphere"):  # a computed 1 may be rounded up
            return inside & (np.abs(values) < 1 + 1e-6)
        inside &= values > self.low if self.open_low else values >= self.low
        inside &= values < self.high if self.open_high else values <= self.high
        if self.discrete and values.dtype.kind == "f":
            inside &= values == np.floor(values)
        if self.joint == "simplex":
            inside &= np.abs(values.sum(-1, keepdims=True) - 1) < _SUM_TOLERANCE
        return inside

    def require(self, site: str, values: np.ndarray, mask: np.ndarray | bool = True) -> None:
        """Raise a DataError that counts and locates the entries under ``mask`` that are not inside."""
        bad = ~self.contains(values) & mask
        if not bad.any():
            return
        if (missing := bad & ~np.isfinite(values)).any():
            bad, cause = missing, "NaN or infinite"
            remedy = "Drop them, or hide them from the model with a mask."
        elif self.joint == "simplex":
            raise DataError(f"Site {site!r}: {_not_shares(values, bad.any(-1))}")
        else:
            cause = f"outside its support, {self}"
            remedy = "Correct or drop them, or choose a distribution that can produce them."
            if not self.discrete and (values[bad] == 0).all():
                remedy = "If they were rounded to zero, drop them or use ts.distributions.Rounded."
        first = tuple(int(i) for i in np.argwhere(bad)[0])
        position = first[0] if len(first) == 1 else first
        raise DataError(
            f"Site {site!r}: {int(bad.sum())} of {values.size} values are {cause}; the first is "
            f"{values[first]:g} at position {position}. {remedy}"
        )

    def narrowed(self, share: float) -> "Domain":
        """For counts, whose bounds were widened by half a step: the domain widened by ``share`` of that."""
        inset = 0.5 * (1 - share) if self.discrete else 0.0
        return replace(self, low=self.low + inset, high=self.high - inset)

    def to_real(self, values: np.ndarray) -> np.ndarray:
        """An increasing map onto the real line: the log of the distance to each finite bound."""
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        if not (has_low.any() or has_high.any()):
            return values
        xp = namespace(values)
        result = xp.where(has_low | has_high, 0.0, values)
        for sign, bound, finite in ((1, self.low, has_low), (-1, self.high, has_high)):
            if finite.any():
                bound = np.where(finite, bound, 0.0)
                # Values that rounded onto a bound get the smallest distance that the bound can resolve.
                gap = xp.maximum(sign * (values - bound), np.maximum(np.abs(bound) * _EPS / 2, _TINY))
                result += xp.where(finite, sign * xp.log(gap), 0.0)
        return result

    def wrap(self, values: Any) -> Any:
        """Angles as the same directions between the bounds. Any other values stay."""
        return nearest_turn(values, (self.low + self.high) / 2) if self.circular else values

    def project(self, values: np.ndarray) -> np.ndarray:
        """A nearby point inside; values that are already inside stay. Leading axes are batch axes."""
        low = np.nextafter(self.low, np.inf) + _TINY if self.open_low else self.low
        high = np.nextafter(self.high, -np.inf) - _TINY if self.open_high else self.high
        values = np.clip(self.wrap(values), low, high)
        return _JOINT[self.joint](values) if self.joint else values


def _not_shares(values: np.ndarray, bad: np.ndarray) -> str:
    """How many rows are ``bad``, and why the first is."""
    first = tuple(int(i) for i in np.argwhere(bad)[0])
    row, where = values[first], f"row {first[0] if len(first) == 1 else first}" if first else "it"
    if row.min() < 0:
        fault = f"has the negative share {row.min():g} in column {row.argmin()}. Correct or drop it."
    elif abs(row.sum() - 1) >= _SUM_TOLERANCE:
        fault = f"sums to {row.sum():.7g}, not 1. Divide each row by its sum."
    else:
        fault = (
            f"has a zero share in column {row.argmin()}, where a Dirichlet has no density. Replace zeros by "
            "a small share and rescale the row, or model the counts with dist.DirichletMultinomial."
        )
    return f"{int(bad.sum())} of {bad.size} rows are outside its support, the simplex: {where} {fault}"


def _unit_rows(values: np.ndarray) -> np.ndarray:
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def _increasing(values: np.ndarray) -> np.ndarray:
    values = np.sort(values, axis=-1)
    for i in range(1, values.shape[-1]):
        floor = values[..., i - 1] + np.maximum(np.abs(values[..., i - 1]), 1e-20) * 1e-6
        values[..., i] = np.where(values[..., i] > values[..., i - 1], values[..., i], floor)
    return values


def _cholesky(values: np.ndarray) -> np.ndarray:
    diagonal = np.eye(values.shape[-1], dtype=bool)
    return np.where(diagonal & (values <= 0), 1e-6, np.tril(values))


def _positive_definite(values: np.ndarray) -> np.ndarray:
    eigenvalues, vectors = np.linalg.eigh((values + values.mT) / 2)
    floor = np.maximum(np.abs(eigenvalues).max(-1, keepdims=True) * 1e-6, _TINY)
    matrix = (vectors * np.where(eigenvalues > 0, eigenvalues, floor)[..., None, :]) @ vectors.mT
    return (matrix + matrix.mT) / 2


def _correlation(values: np.ndarray) -> np.ndarray:
    matrix = _positive_definite(values)
    scale = np.sqrt(np.diagonal(matrix, axis1=-2, axis2=-1))
    return matrix / (scale[..., :, None] * scale[..., None, :])


_JOINT = {
    "simplex": lambda v: (v + _TINY) / (v + _TINY).sum(-1, keepdims=True),
    "ordered_vector": _increasing,
    "positive_ordered_vector": _increasing,
    "lower_cholesky": _cholesky,
    "corr_cholesky": lambda v: _unit_rows(_cholesky(v)),
    "positive_definite": _positive_definite,
    "corr_matrix": _correlation,
    "sphere": _unit_rows,
}
JOINT_CONSTRAINTS = tuple(_JOINT)
