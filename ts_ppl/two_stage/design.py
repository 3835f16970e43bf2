"""The model, priors and covariates that an estimator was trained for."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ts_ppl.model.problem import Problem
from ts_ppl.model.resizing import resized_alone, row_sites, sample_size
from ts_ppl.model.signature import Signature, box_difference, box_identities


def _derived(problem: Problem, targets: Sequence[str]) -> list[str]:
    return [name for name in targets if name in problem.sites and not problem.sites[name].sampled]


def design_digest(problem: Problem, targets: Sequence[str]) -> str:
    """Within one process: equal for two problems if one estimator of ``targets`` serves both."""
    inputs, laws = problem.inputs, problem.laws
    for path in (path for path, array in problem.inputs.items() if array.dtype.kind == "i"):
        # Whole numbers are the same design whether they are held as ints or floats; indices must stay ints.
        with contextlib.suppress(Exception):
            widened = inputs | {path: inputs[path].astype(float)}
            laws, inputs = problem.program.laws(widened), widened
    labels = [*problem.program.law_labels, *((name, "law") for name in _derived(problem, targets))]
    return f"{labels} {laws.digest(*labels)}"


@dataclass(frozen=True, eq=False)
class Design:
    """Recognises a problem by its digest, which needs no compilation; or, once saved, by its signature.

    Attributes:
        source: The problem of training, or what is left of it outside that process.
        any_size: The number of i.i.d. rows does not count.
    """

    source: Problem | Signature
    targets: tuple[str, ...]
    any_size: bool = False

    @classmethod
    def of(cls, problem: Problem, targets: Sequence[str]) -> "Design":
        design = cls(problem, tuple(targets))
        design._accepted.add(design_digest(problem, targets))
        return design

    def at_any_size(self) -> "Design":
        design = replace(self, any_size=True)
        design._accepted.update(self._accepted)
        return design

    @cached_property
    def _accepted(self) -> set[str]:
        return set()

    def _signature(self, source: Problem | Signature) -> Signature:
        if isinstance(source, Signature):
            return source
        rows = [*source.data_sites, *row_sites(source)] if self.any_size else []
        return Signature.of(source, _derived(source, self.targets), rows)

    @cached_property
    def signature(self) -> Signature:
        return self._signature(self.source)

    def detached(self) -> "Design":
        """The same design without the model's code."""
        return replace(self, source=self.signature)

    def __reduce__(self) -> tuple[Any, ...]:
        return Design, (self.signature, self.targets, self.any_size)

    def difference(self, problem: Problem) -> str | None:
        """How ``problem`` differs, as a clause for a message; None if the estimator serves it."""
        digest, source = design_digest(problem, self.targets), self.source
        if digest in self._accepted:
            return None
        found: str | None = "the model, its priors or its covariates differ"
        if isinstance(source, Problem) and not self.any_size:
            return box_difference(box_identities(source.laws), box_identities(problem.laws)) or found
        if isinstance(source, Problem) and (alike := resized_alone(problem, sample_size(source))):
            found = box_difference(box_identities(source.laws), box_identities(alike.laws)) or found
            found = None if design_digest(alike, self.targets) in self._accepted else found
        else:
            found = self.signature.difference(self._signature(problem))
        if found is None:
            self._accepted.add(digest)
        return found
