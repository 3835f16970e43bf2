"""From the posterior's centre to the minimiser of another loss."""

from ts_ppl.descent import Schedule
from ts_ppl.losses import Squared
from ts_ppl.regressors.base import Rule, Task
from ts_ppl.regressors.neural import with_network


def with_decision(rule: Rule, task: Task) -> Rule:
    """``rule``, which estimates the posterior mean, with a linear shift that minimises the task's loss."""
    if task.loss == Squared():
        return rule
    return with_network(rule, task, [], Schedule(500, 1024, 0.01, weight_decay=0.0), point_only=True)
