"""``save`` and ``load``."""

from os import PathLike
from pathlib import Path
from typing import Any

from ts_ppl._core.errors import DataError, ModelError
from ts_ppl.losses import Loss
from ts_ppl.model.problem import Problem
from ts_ppl.storage import container
from ts_ppl.storage.tree import UnstorableError, decode, encode
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.saving.recording import without_code
from ts_ppl.two_stage.saving.restoring import with_code


def save(estimator: Estimator, path: str | PathLike[str]) -> None:
    """Write ``estimator`` to one file. If that fails, an older file at ``path`` stays as it was."""
    try:
        tree, tensors = encode(without_code(estimator))
    except UnstorableError as failure:
        raise ModelError(
            f"The estimator cannot be saved without pickle: it holds {failure}. Keep settings and fitted "
            "values as numbers, text and arrays, and use a second stage from ts.regressors."
        ) from failure
    container.write(Path(path), tree, tensors)


def load(
    path: str | PathLike[str],
    *,
    summary: Any = None,
    features: Any = None,
    problem: Problem | None = None,
    loss: Loss | None = None,
) -> Estimator:
    """The estimator that ``estimator.save(path)`` wrote. Nothing in the file is imported or run.

    A file holds no code, so pass any of your own that the estimator uses. It is checked against stored
    outputs, and a ``ModelError`` says what is missing or wrong. A damaged, foreign or newer file raises
    ``DataError``.

    Args:
        summary: Your summary functions or objects, as ``ts.train`` took them.
        features: Your feature functions or maps, as ``ts.regressors.Linear`` took them.
        problem: For the ``Score`` summary: the model, bound to any data of the same design.
        loss: Your loss function. Only ``refine`` needs it.
    """
    if problem is not None and not isinstance(problem, Problem):
        raise TypeError(f"problem= takes model.bind(...), not {type(problem).__name__}.")
    tree, tensors = container.read(Path(path))
    try:
        stored = decode(tree, tensors)
    except (KeyError, TypeError, ValueError) as failure:
        raise DataError(
            f"{path} holds a part that this release does not know ({type(failure).__name__}: {failure}). "
            "It may come from a newer one: upgrade ts_ppl."
        ) from failure
    return with_code(stored, summary=summary, features=features, problem=problem, loss=loss)
