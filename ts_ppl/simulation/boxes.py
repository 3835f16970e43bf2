"""Recognises a black box: by its ``identity=``, or else by making a few of its calls again."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ts_ppl._jax.identity import digest
from ts_ppl.distributions.black_box import NUM_EXAMPLES, BlackBox
from ts_ppl.model.problem import Problem
from ts_ppl.simulation.sampler import Sampler


def same_draws(stored: np.ndarray, redrawn: np.ndarray) -> bool:
    """Equal up to the rounding of another machine."""
    sizes = np.abs(stored[np.isfinite(stored)])
    slack = 1e-9 * np.median(sizes) if sizes.size else 0.0
    return stored.shape == redrawn.shape and np.allclose(redrawn, stored, 1e-9, slack, equal_nan=True)


def changed_box(site: str, identity: str | None) -> str:
    """A clause for a message. ``identity`` is the one that would be accepted."""
    return (
        f"the code that draws site {site!r}, or a setting, a value or a file that it reads, has changed, or "
        "it takes "
        f"randomness from elsewhere than its rng (if it draws as before, pass identity={identity!r} to "
        "BlackBox)"
    )


@dataclass(frozen=True, eq=False)
class BoxRecord:
    """A box's ``identity``, if any; its ``settings``; and calls, each a seed, parameters and a result."""

    identity: str | None
    settings: str
    calls: list[tuple[Any, ...]]

    @classmethod
    def of(cls, box: BlackBox) -> "BoxRecord":
        calls = list(box.call.examples)
        return cls(
            box.identity,
            box.settings,
            [(seed, list(map(np.array, params)), np.array(y)) for seed, params, y in calls],
        )

    @property
    def name(self) -> str:
        """The ``identity=`` that vouches for a box."""
        return self.identity or digest(self.calls)[:16]

    def matches(self, box: BlackBox) -> bool:
        if box.identity and self.identity and box.identity != self.identity:
            return False
        if (box.identity, box.settings) == (self.name, self.settings):
            return True
        with contextlib.suppress(Exception):  # another function may fail at these parameters
            return bool(self.calls) and all(same_draws(y, box.result(seed, p)) for seed, p, y in self.calls)
        return False


def record_boxes(problem: Problem) -> dict[str, list[BoxRecord]]:
    """By site, with the latest calls that this process has made."""
    return {site: list(map(BoxRecord.of, boxes)) for site, boxes in problem.program.black_boxes.items()}


def completed(problem: Problem, records: dict[str, list[BoxRecord]]) -> dict[str, list[BoxRecord]]:
    """``records``, with a few new calls if a box without an identity has made all of its own elsewhere."""
    unknown = tuple(site for site, each in records.items() if not all(r.identity or r.calls for r in each))
    if not unknown:
        return records
    improper = (site for site in problem.sites.values() if site.has_improper_prior)
    given = {site.name: problem.domain(site.name).project(np.ones(site.shape)) for site in improper}
    list(Sampler(problem, unknown, 0, given=given).chunks(0, NUM_EXAMPLES))
    return records | {site: each for site, each in record_boxes(problem).items() if site in unknown}


def box_difference(records: dict[str, list[BoxRecord]], problem: Problem) -> str | None:
    """A clause on the first of the problem's boxes that does not match its record; None if all do."""
    for site, each in records.items():
        for record, box in zip(each, problem.program.black_boxes.get(site, ()), strict=False):
            if not record.matches(box):
                return changed_box(site, record.name)
    return None
