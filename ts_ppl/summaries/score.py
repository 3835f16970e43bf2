"""The model's own score, for models that have a likelihood."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ts_ppl._core.limits import require_count
from ts_ppl.summaries.base import Context, Part, Summary
from ts_ppl.summaries.block import Data


@dataclass(frozen=True, eq=False)
class Score(Summary):
    """The log-likelihood and its gradient at a few anchor points.

    For an exponential family one anchor is sufficient; otherwise each is sufficient in its neighbourhood.

    Args:
        anchors: Dicts of values for the latent sites, or how many to spread over the prior.
    """

    anchors: int | Sequence[Mapping[str, Any]] = 8

    def __post_init__(self) -> None:
        if isinstance(self.anchors, Mapping):
            object.__setattr__(self, "anchors", [self.anchors])
        count = self.anchors if isinstance(self.anchors, Integral) else len(self.anchors)  # type: ignore[arg-type]
        require_count("The number of anchors", count)

    def attach(self, context: Context) -> list[Part]:
        return [ScorePart(context.score(self.anchors))]


@dataclass(frozen=True, eq=False)
class ScorePart(Part):
    score: Callable[[Data], np.ndarray]

    @property
    def description(self) -> str:
        return "Score"

    def summarise(self, data: Data) -> np.ndarray:
        return self.score(data)
