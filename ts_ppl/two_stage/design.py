"""The model, priors and covariates that an estimator was trained for."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

from ts_ppl.model.generative import without_data
from ts_ppl.model.problem import Problem
from ts_ppl.model.resizing import resized, sample_sizes
from ts_ppl.model.rows import local_sites
from ts_ppl.simulation.boxes import BoxRecord, box_difference, completed, record_boxes
from ts_ppl.simulation.probe_signature import ProbeSignature
from ts_ppl.simulation.signature import Signature


@dataclass(frozen=True, eq=False)
class Design:
    """Recognises a problem: by the digest of its trace where that is enough, and otherwise by its behaviour.

    Attributes:
        source: The problem of training, or what is left of it outside that process.
        any_size: The number of rows does not count.
        boxes: What each black box did in training.
    """

    source: Problem | Signature | ProbeSignature
    targets: tuple[str, ...]
    any_size: bool = False
    boxes: dict[str, list[BoxRecord]] = field(default_factory=dict)

    @classmethod
    def of(cls, problem: Problem, targets: Sequence[str]) -> "Design":
        # A callback may do something else later, so its values are taken now.
        blank = without_data(problem)
        source = Signature.of(blank, targets) if problem.program.has_callbacks else blank
        design = cls(source, tuple(targets), boxes=record_boxes(problem))
        design._problems.add(problem)
        return design

    def at_any_size(self) -> "Design":
        design = replace(self, any_size=True)
        design._problems.update(self._problems)
        return design

    @cached_property
    def _problems(self) -> WeakSet[Problem]:
        """Those that were accepted."""
        return WeakSet()

    @cached_property
    def _digests(self) -> set[str]:
        """Of the traces that were accepted."""
        return {self.source.design_digest(self.targets)} if isinstance(self.source, Problem) else set()

    @cached_property
    def _signature(self) -> Signature | ProbeSignature:
        return Signature.of(self.source, self.targets) if isinstance(self.source, Problem) else self.source

    @cached_property
    def _boxes(self) -> dict[str, list[BoxRecord]]:
        return completed(self.source, self.boxes) if isinstance(self.source, Problem) else self.boxes

    def detached(self) -> "Design":
        """The same design without the model's code."""
        return replace(self, source=self._signature, boxes=self._boxes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Design, (self._signature, self.targets, self.any_size, self._boxes)

    def difference(self, problem: Problem) -> str | None:
        """How ``problem`` differs, as a clause for a message; None if the estimator serves it."""
        if problem in self._problems:
            return None
        digest = without_data(problem).design_digest(self.targets)
        if digest not in self._digests or problem.program.recording.opaque:
            if clause := self._other_behaviour(problem):
                return clause
            self._digests.add(digest)
        self._problems.add(problem)
        return None

    def _other_behaviour(self, problem: Problem) -> str | None:
        if isinstance(self.source, ProbeSignature):
            rows = [*problem.data_sites, *(site.name for site in local_sites(problem.program))]
            return self.source.difference(problem, self.targets, rows if self.any_size else ())
        if self.any_size:
            if (alike := resized(problem, self._training_sizes(problem))) is None:
                return "the model's rows cannot be brought to the number that it was trained with"
            problem = alike
        problem = without_data(problem)
        known = problem.design_digest(self.targets) in self._digests and not problem.program.has_callbacks
        clause = None if known else self._signature.difference(problem, self.targets)
        return clause or box_difference(self._boxes, problem)

    def _training_sizes(self, problem: Problem) -> dict[str, int]:
        if isinstance(self.source, Problem):
            return sample_sizes(self.source)
        labels = self.source.labels
        shapes = {
            name: ast.literal_eval(labels[name]["shape"]) for name in problem.data_sites if name in labels
        }
        return {name: shape[0] for name, shape in shapes.items() if shape[:1] > (1,)}
