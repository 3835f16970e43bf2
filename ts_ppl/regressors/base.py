"""What every second stage has in common.

A fitted second stage is a ``Rule``: a chain of steps, each of which improves the last one's ``Guess``. A step
learns ``(parameter - centre) / scale``. As both depend on the data alone, the optimum is still the posterior
mean, and precise data sets count for as much as vague ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ts_ppl._core.labels import Shapes
from ts_ppl._core.threads import in_threads
from ts_ppl.losses import Loss
from ts_ppl.regressors.links import Link

# Standardised errors are cut here when fitting, so that a few wild simulations cannot steer a step.
ERROR_LIMIT = 30.0


def pieces(count: int) -> list[slice]:
    """Slices of the rows that are small enough to stay in the processor's cache."""
    return [slice(start, start + 2048) for start in range(0, count, 2048)]


class Inputs(NamedTuple):
    """Summaries ``(data sets, k)``: as computed, and as ``summaries.base.Encoding`` describes."""

    raw: np.ndarray
    core: np.ndarray
    extra: np.ndarray
    known: np.ndarray  # what sets the precision beside the parameters: the log sample size, where it varies

    def take(self, rows: slice | np.ndarray) -> "Inputs":
        return Inputs(*(part[rows] for part in self))

    def finite(self) -> np.ndarray:
        """The data sets whose summaries can be squared without overflow."""
        return np.logical_and.reduce([(np.abs(part) < 1e120).all(1) for part in self])


class Guess(NamedTuple):
    """Arrays ``(data sets, parameters)``."""

    centre: np.ndarray  # of the posterior
    scale: np.ndarray  # of the error of the centre
    point: np.ndarray  # the estimate; the centre, under Bayes risk with squared loss
    known: np.ndarray  # ``Inputs.known``, which places a data set as the centre does

    def take(self, rows: slice | np.ndarray) -> "Guess":
        return Guess(*(part[rows] for part in self))

    def moved(self, shift: np.ndarray, stretch: np.ndarray, link: Link) -> "Guess":
        """The next guess, from a shift and a factor in units of this one's scale.

        Where the error is larger than the distance to a bound, a shift's noise can cross the bound, which no
        posterior mean does. So the centre comes no closer than a quarter of the scale, or than it was.
        """
        scale = self.scale * stretch
        least = np.minimum(self.centre, link.low + scale / 4)
        most = np.maximum(self.centre, link.high - scale / 4)
        centre = np.clip(self.centre + self.scale * shift, least, most)
        return Guess(centre, scale, centre, self.known)


@dataclass(frozen=True, eq=False)
class Examples:
    """Summaries with the parameters ``(data sets, parameters)`` that made them, and weights of mean one."""

    inputs: Inputs
    targets: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: slice | np.ndarray) -> "Examples":
        return Examples(self.inputs.take(rows), self.targets[rows], self.weights[rows])

    def blocks(self) -> Iterator["Examples"]:
        return map(self.take, pieces(len(self)))

    def errors(self, guess: Guess) -> np.ndarray:
        """The standardised errors of a guess for these examples."""
        return np.clip((self.targets - guess.centre) / guess.scale, -ERROR_LIMIT, ERROR_LIMIT)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.weights @ values / self.weights.sum()


@dataclass(frozen=True, eq=False)
class Task:
    """One regression problem.

    Attributes:
        held_out: Examples that are never fitted to, only used to choose and to stop.
        low, high: Bounds on each parameter, infinite where there is none.
        repeats: This many consecutive examples share their parameters.
        rest: Gives, once, the examples that are not held in memory. Only linear rules read them.
    """

    training: Examples
    held_out: Examples
    shapes: Shapes
    low: np.ndarray
    high: np.ndarray
    loss: Loss
    seed: int
    repeats: int = 1
    rest: Callable[[], Iterator[Examples]] | None = None

    def limited(self, count: int) -> "Task":
        """The same task with at most ``count`` examples of each kind, spread evenly."""
        parts = (e.take(slice(None, None, -(-len(e) // count))) for e in (self.training, self.held_out))
        return replace(self, training=next(parts), held_out=next(parts))

    def every_block(self) -> Iterator[Examples] | None:
        """All the examples but the held-out ones, a block at a time; None if ``training`` is all of them."""
        rest = self.rest() if self.rest else iter(())
        following = next(rest, None)
        return None if following is None else chain([following], rest, self.training.blocks())


class Step(ABC):
    """One link of a rule. The first gets no guess."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def apply(self, inputs: Inputs, guess: Any) -> Guess: ...


@dataclass(frozen=True, eq=False)
class Rule:
    """A fitted second stage. ``details`` holds by-products of the fit."""

    steps: tuple[Step, ...]
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def description(self) -> str:
        return " + ".join(dict.fromkeys(step.description for step in self.steps))

    @property
    def link(self) -> Link:
        """The scale on which the first step found the parameters easiest to predict."""
        return self.steps[0].link  # type: ignore[attr-defined]

    def then(self, step: Step) -> "Rule":
        return replace(self, steps=(*self.steps, step))

    def guesses(self, inputs: Inputs) -> list[Guess]:
        """The guess after each step."""
        guesses = [self.steps[0].apply(inputs, None)]
        for step in self.steps[1:]:
            guesses.append(step.apply(inputs, guesses[-1]))
        return guesses

    def predict(self, inputs: Inputs) -> Guess:
        parts = in_threads(lambda rows: self.guesses(inputs.take(rows))[-1], pieces(len(inputs.raw)))
        return Guess(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


class Regressor(ABC):
    """A recipe for a second stage."""

    @abstractmethod
    def fit(self, task: Task) -> Rule:
        """The rule of least Bayes risk under ``task.loss``."""
