"""``save`` and ``load``."""

from os import PathLike
from pathlib import Path
from typing import Any

from ts_ppl._core.errors import ModelError
from ts_ppl.losses import Loss
from ts_ppl.model.problem import Problem
from ts_ppl.storage.tree import UnstorableError
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.saving.recording import without_code
from ts_ppl.two_stage.saving.registry import FORMAT
from ts_ppl.two_stage.saving.restoring import with_code


def save(estimator: Estimator, path: str | PathLike[str]) -> None:
    """Write ``estimator`` to one file. If that fails, an older file at ``path`` stays as it was."""
    try:
        FORMAT.save(Path(path), without_code(estimator))
    except UnstorableError as failure:
        raise ModelError(
            f"The estimator cannot be saved without pickle: it holds {failure}. Keep settings and fitted "
            "values as numbers, text and arrays, and use a second stage from ts.regressors."
        ) from failure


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
    stored = FORMAT.load(Path(path))
    return with_code(stored, summary=summary, features=features, problem=problem, loss=loss)
