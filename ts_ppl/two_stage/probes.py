"""A few examples that an estimator keeps, so that the user's own code can be recognised when it is loaded."""

from dataclasses import dataclass

import numpy as np

from ts_ppl.regressors.base import Inputs, Task
from ts_ppl.summaries.base import Applied, Context
from ts_ppl.summaries.block import Block
from ts_ppl.two_stage.first_stage import FirstStage

_MOST, _MOST_VALUES = 8, 2**16


@dataclass(frozen=True, eq=False)
class Probes:
    """Summaries with their parameters; and, if the first stage runs the user's code, some data sets."""

    inputs: Inputs
    targets: np.ndarray
    data: dict[str, np.ndarray]
    blocks: tuple[Block, ...]

    @classmethod
    def keep(cls, context: Context, first_stage: FirstStage, task: Task) -> "Probes":
        held = task.held_out.take(np.arange(min(_MOST, len(task.held_out))))
        if all(
            isinstance(part, Applied) and type(part.summary).__module__.startswith("ts_ppl.")
            for part in first_stage.parts
        ):
            return cls(held.inputs, held.targets, {}, ())
        size = sum(block.rows * block.columns for block in context.blocks)
        data = context.examples(int(np.clip(_MOST_VALUES // size, 2, _MOST)))[1]
        return cls(
            held.inputs, held.targets, {s: np.array(a) for s, a in data.items()}, tuple(context.blocks)
        )
