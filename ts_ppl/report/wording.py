"""Numbers, times and lists as a reader wants them."""

from collections.abc import Iterable

import numpy as np


def number(value: float, spread: float) -> str:
    """``value`` to the second significant digit of its uncertainty, so that 1e9 + 0.25 keeps its quarter."""
    if np.isnan(value):
        return "–"
    if not (np.isfinite(value) and 0 < spread < np.inf):
        return f"{value:.4g}"
    place = int(np.floor(np.log10(spread))) - 1
    size = int(np.floor(np.log10(max(abs(value), spread))))
    if -5 < size < 12 and place < 6:
        return f"{value:z,.{min(max(-place, 0), 15 - size)}f}"
    return f"{value:.{min(size - place, 15)}e}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def listing(items: Iterable[str], most: int = 4) -> str:
    """``a, b and c``, or ``a, b, c, d and 3 more``."""
    names = list(items)
    names = names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)
