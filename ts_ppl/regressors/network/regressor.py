"""The neural second stage."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ts_ppl._core.limits import require_count, require_positive
from ts_ppl._jax.descent import Schedule
from ts_ppl.regressors.base import Regressor, Rule, Task
from ts_ppl.regressors.network.steps import with_decision, with_network
from ts_ppl.regressors.pilot import fit_pilot


@dataclass(frozen=True, eq=False)
class Network(Regressor):
    """A network that corrects a ridge regression, trained by gradient descent with early stopping.

    Args:
        width: Units in each layer; by default 64, or more for many parameters.
        depth: The number of hidden layers.
        steps: The most gradient steps; by default about 25 passes over the simulations, within 300 to 2,000.
        batch_size: Simulations in each step, or None for full-batch descent.
        learning_rate: The peak rate, which then falls to zero.
        patience: How many checks, 100 steps apart, may show overfitting before training stops.
    """

    width: int | None = None
    depth: int = 3
    steps: int | None = None
    batch_size: int | Literal["auto"] | None = "auto"
    learning_rate: float = 7e-3
    patience: int = 4

    def __post_init__(self) -> None:
        for name in ("width", "depth", "steps", "batch_size", "patience"):
            if getattr(self, name) not in (None, "auto"):
                require_count(name, getattr(self, name))
        require_positive("learning_rate", self.learning_rate)

    def hidden(self, task: Task) -> list[int]:
        return [self.width or int(np.clip(4 * len(task.low), 64, 192))] * self.depth

    def schedule(self, task: Task) -> Schedule:
        count = len(task.training)
        batch_size = (512 if count > 50_000 else 256) if self.batch_size == "auto" else self.batch_size
        steps = self.steps or int(np.clip(25 * count / (batch_size or count), 300, 2000))
        decay = float(np.clip(600 / count * max(40_000 / count, 1), 0.01, 0.4))
        remedy = f"Lower the Network's learning_rate (now {self.learning_rate:g})."
        return Schedule(steps, batch_size, self.learning_rate, decay, self.patience, remedy)  # type: ignore[arg-type]

    def after(self, pilot: Rule, task: Task) -> Rule:
        return with_decision(with_network(pilot, task, self.hidden(task), self.schedule(task)), task, [32])

    def fit(self, task: Task) -> Rule:
        return self.after(Rule((fit_pilot(task),)), task)
