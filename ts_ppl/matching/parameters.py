"""Moves between the user's pytree of parameters and the flat vector that the solvers see."""

from typing import Any

import jax
import numpy as np

from ts_ppl._core.errors import ModelError

MAX_PARAMETERS = 1000
FEW_PARAMETERS = 32


class Layout:
    """Where each number of ``init`` sits. Leaves that are not numbers, such as functions, stay fixed.

    Attributes:
        flexible: Whether the parameters describe a curve, as the weights of a network do, and mean nothing
            singly. Any long list of parameters is taken to.
    """

    def __init__(self, init: Any, *, flexible: bool = False) -> None:
        paths, self._tree = jax.tree_util.tree_flatten_with_path(init)
        self._leaves = [leaf for _, leaf in paths]
        self._slots: dict[int, tuple[slice, tuple[int, ...]]] = {}
        self.names: list[str] = []
        numbers: list[float] = []
        for position, (path, leaf) in enumerate(paths):
            if callable(leaf) or (array := np.asarray(leaf)).dtype.kind not in "iuf":
                continue
            if len(numbers) + array.size > MAX_PARAMETERS:
                raise ModelError(f"init holds over {MAX_PARAMETERS:,} numbers. Use a smaller transform.")
            self._slots[position] = slice(len(numbers), len(numbers) + array.size), array.shape
            numbers.extend(array.ravel().tolist())
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            if not path or isinstance(path[0], jax.tree_util.SequenceKey):
                stem = "params" + jax.tree_util.keystr(path)
            self.names.extend(f"{stem}{list(index) if index else ''}" for index in np.ndindex(array.shape))
        self.start = np.array(numbers, dtype=np.float64)
        self.flexible = flexible or len(numbers) > FEW_PARAMETERS
        if not numbers or not np.isfinite(self.start).all():
            raise ModelError(
                f"init must hold finite starting values, as a number, an array or a pytree, not {init!r}."
            )

    def column_scales(self, jacobian: np.ndarray) -> np.ndarray:
        """The size ``(b, p)`` of each parameter's effect, from Jacobians of shape ``(b, rows, p)``.

        The weights of one layer share a scale; otherwise a saturated unit would be driven ever further.
        """
        norms = np.linalg.norm(jacobian, axis=1)
        if self.flexible:
            for span, _ in self._slots.values():
                norms[:, span] = norms[:, span].max(axis=1, keepdims=True, initial=0.0)
        return norms

    def unflatten(self, flat: Any, pack: Any = None) -> Any:
        """``flat``, of shape ``(..., p)``, as a tree like ``init``; ``pack`` is applied to each leaf."""
        leaves = list(self._leaves)
        for position, (span, shape) in self._slots.items():
            leaf = flat[..., span].reshape(flat.shape[:-1] + shape)[()]
            leaves[position] = leaf if pack is None else pack(leaf)
        return jax.tree.unflatten(self._tree, leaves)
