"""What a file holds in place of the user's code: a name for messages, and its outputs at the probes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl.summaries.block import Block


@dataclass(frozen=True, eq=False)
class SummaryRecord:
    """``state`` holds an object's settings and fitted arrays, and ``block`` a TableSummary's table."""

    name: str
    outputs: np.ndarray
    state: dict[str, Any]
    block: Block | None


@dataclass(frozen=True, eq=False)
class ScoreRecord:
    outputs: np.ndarray
    anchors: np.ndarray


@dataclass(frozen=True, eq=False)
class FeatureRecord:
    name: str
    outputs: np.ndarray
    state: dict[str, Any]


@dataclass(frozen=True, eq=False)
class LossRecord:
    """It stays in an estimator that is loaded without ``loss=``, since only ``refine`` calls the loss."""

    name: str
    outputs: np.ndarray

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, estimate: Any, truth: Any) -> Any:
        raise ModelError(
            f"refine trains with your loss {self.name}, and a file holds no code. "
            "Load the estimator with ts.load(path, loss=...)."
        )
