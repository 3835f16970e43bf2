"""Names for the entries of array-valued parameters, and their values side by side."""

from collections.abc import Mapping

import numpy as np

Shapes = Mapping[str, tuple[int, ...]]


def entry_names(shapes: Shapes) -> list[str]:
    """``scale``, ``beta[0]``, ``cov[0, 1]``: one name for each column of ``flatten``."""
    return [
        f"{name}[{', '.join(map(str, index))}]" if shape else name
        for name, shape in shapes.items()
        for index in np.ndindex(shape)
    ]


def flatten(values: Mapping[str, np.ndarray], shapes: Shapes) -> np.ndarray:
    """The sites side by side along one last axis; any leading axes are kept."""
    parts = [np.asarray(values[name], float) for name in shapes]
    flat = [
        p.reshape(*p.shape[: p.ndim - len(s)], int(np.prod(s)))
        for p, s in zip(parts, shapes.values(), strict=True)
    ]
    return np.concatenate(flat, axis=-1)


def unflatten(flat: np.ndarray, shapes: Shapes) -> dict[str, np.ndarray]:
    """The inverse of ``flatten``. It also takes JAX arrays."""
    values, start = {}, 0
    for name, shape in shapes.items():
        values[name] = flat[..., start : (start := start + int(np.prod(shape)))].reshape(
            flat.shape[:-1] + shape
        )
    return values
