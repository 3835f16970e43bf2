"""The user's samples: measurements, references and noise, read into checked float64 arrays."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_count, require_finite_array

MAX_COLUMNS = 100

# One problem's samples: (x, z) or (x, z, w).
Samples = tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class Noise:
    """Independent additive noise: ``x = transform(z, params) + w``.

    Args:
        samples: Samples of the noise, of shape ``(l,)`` or ``(l, d)``; ``l`` need not equal ``m``.
        transform: ``transform(w, params)`` maps the noise samples before they are added. It gets the same
            ``params`` as the main transform, so noise parameters go into ``init`` beside the others.
        draws: How many noise samples are added to each reference sample. The default, 8 to 32, uses every
            noise sample equally often and keeps memory linear. ``draws=l`` forms all ``m * l`` sums.
    """

    samples: Any
    transform: Callable[[Any, Any], Any] | None = None
    _: KW_ONLY
    draws: int | None = None

    def __post_init__(self) -> None:
        if self.draws is not None:
            require_count("draws", self.draws)

    def draws_for(self, references: int, noises: int) -> int:
        """The number of sums formed per reference sample, at these sample sizes."""
        enough_to_use_all = -(-noises // references)
        return min(noises, self.draws or max(enough_to_use_all, min(max(20_000 // references, 8), 32)))


@dataclass(frozen=True, eq=False)
class Paired:
    """Samples ``w`` recorded row by row with ``z``: ``x = transform(z, w, params)``."""

    samples: Any


class MatchData(NamedTuple):
    """The samples of a call. ``labels`` is None for one problem, and ``columns`` where ``x`` names none."""

    problems: list[Samples]
    noise: Noise | Paired | None
    labels: list[Hashable] | None
    columns: list[str] | None


def read_one(x: Any, z: Any, noise: Any) -> MatchData:
    """The samples that ``match`` takes."""
    _check_column_order(x, z)
    problem = [read_measurements(x, "x"), read(z, "z")]
    if noise := _as_noise(noise):
        problem.append(read(noise.samples, "noise"))
        _check_pairs(noise, *problem[1:])
    return MatchData([tuple(problem)], noise, None, _column_names(x))


def read_many(x: Any, z: Any, noise: Any) -> MatchData:
    """The samples that ``match_many`` takes."""
    groups = _split(x, "x")
    first = next(iter(groups.values()))
    _check_column_order(first, z)
    parts = [[read_measurements(values, f"x[{label!r}]") for label, values in groups.items()]]
    if len(widths := {values.shape[1] for values in parts[0]}) > 1:
        raise DataError(f"The samples in x have {sorted(widths)} columns. Give them all the same columns.")
    parts.append(_read_each(z, "z", groups))
    if noise := _as_noise(noise):
        parts.append(_read_each(noise.samples, "noise", groups))
        for references, noises in zip(*parts[1:], strict=True):
            _check_pairs(noise, references, noises)
    # A group-by names each of its Series after the column, which is what the plot should show.
    columns = _column_names(first) if hasattr(x, "ngroups") or hasattr(first, "columns") else None
    return MatchData(list(zip(*parts, strict=True)), noise, list(groups), columns)


def read(values: Any, name: str) -> np.ndarray:
    """``values`` as a finite float64 array with at least two samples along its first axis."""
    array = require_finite_array(name, values)
    if array.size == 0:
        raise DataError(f"{name} is empty. Pass at least 2 samples.")
    if array.ndim == 0 or len(array) < 2:
        raise DataError(f"{name} holds one sample. Pass at least 2, one per row.")
    return array


def read_measurements(values: Any, name: str) -> np.ndarray:
    """The measurements as an array of shape ``(n, d)``."""
    array = read(values, name)
    if array.ndim > 2 or array[0].size > MAX_COLUMNS:
        raise DataError(
            f"{name} has shape {array.shape}. Pass shape (n,) or (n, d), one sample per row, with d at most "
            f"{MAX_COLUMNS}; for many problems at once use match_many."
        )
    if (array == array[0]).all():
        raise DataError(f"All samples in {name} are equal, so it has no density to match. Check the column.")
    return array.reshape(len(array), -1)


def _as_noise(noise: Any) -> Noise | Paired | None:
    return noise if noise is None or isinstance(noise, Noise | Paired) else Noise(noise)


def _check_pairs(noise: Noise | Paired, z: np.ndarray, w: np.ndarray) -> None:
    if isinstance(noise, Paired) and len(w) != len(z):
        raise DataError(
            f"z has {len(z)} samples and the paired w has {len(w)}. Pass one w for each z, or pass "
            "independent noise as noise=w."
        )


def _column_names(values: Any) -> list[str] | None:
    """The names that a DataFrame or a named Series gives its columns."""
    if hasattr(values, "columns"):
        return [str(column) for column in values.columns]
    name = getattr(values, "name", None)
    return None if name is None else [str(name)]


def _check_column_order(x: Any, z: Any) -> None:
    """Refuses two DataFrames that hold the same columns in different orders."""
    first, second = _column_names(x), _column_names(z)
    if first and second and first != second and sorted(first) == sorted(second):
        raise DataError(
            f"x has columns {first} but z has them in the order {second}. Columns are matched by position: "
            "pass z[x.columns]."
        )


def _is_labelled(values: Any) -> bool:
    return isinstance(values, Mapping) or hasattr(values, "ngroups")


def _split(values: Any, name: str) -> dict[Hashable, Any]:
    """One entry per problem, by label, from a stacked array, a list, a mapping or a pandas group-by."""
    if _is_labelled(values):
        groups = dict(values.items() if isinstance(values, Mapping) else iter(values))
    elif isinstance(values, list | tuple):
        groups = dict(enumerate(values))
    elif np.ndim(values) >= 2:
        groups = dict(zip(getattr(values, "index", range(len(values))), np.asarray(values), strict=True))
        if len(groups) < len(values):
            raise DataError(f"The row labels of {name} repeat. Give each problem its own label.")
    else:
        raise DataError(
            f"{name} must hold one sample per problem: a stacked array, a list, a mapping or a group-by. "
            "For one problem use match."
        )
    if not groups:
        raise DataError(f"{name} is empty. Pass at least one problem.")
    return groups


def _read_each(values: Any, name: str, x: dict[Hashable, Any]) -> list[np.ndarray]:
    """For each problem in ``x``, its own sample out of ``values``, or the one sample that all share."""
    if not _is_labelled(values):
        rows = values if isinstance(values, list | tuple) else np.atleast_1d(values)
        if len(rows) == 0 or np.ndim(rows[0]) < np.ndim(next(iter(x.values()))):
            return [read(values, name)] * len(x)
        if len(rows) != len(x):
            raise DataError(
                f"x holds {len(x)} problems but {name} holds {len(rows)}. Pass one sample for all, or one "
                f"for each; a shared sample with more axes than x's goes in as [{name}] * {len(x)}."
            )
        values = dict(zip(x, rows, strict=True))
    groups = _split(values, name)
    if missing := [label for label in x if label not in groups]:
        raise DataError(f"{name} has no sample for {missing[:5]}. Give it the same labels as x.")
    return [read(groups[label], f"{name}[{label!r}]") for label in x]
