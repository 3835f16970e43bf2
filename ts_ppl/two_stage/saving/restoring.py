"""Puts the user's code back into a stored estimator, once it has given the recorded outputs."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl.losses import resolve
from ts_ppl.regressors.feature_maps import Custom, FeatureMap
from ts_ppl.summaries.base import Applied, Context, TableSummary
from ts_ppl.summaries.score import Score, ScorePart
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.first_stage import attach
from ts_ppl.two_stage.saving.recording import agree, name_of, outputs, swapped
from ts_ppl.two_stage.saving.records import FeatureRecord, LossRecord, ScoreRecord, SummaryRecord
from ts_ppl.two_stage.score import Scores

_NO_CODE = "This estimator runs your own code, which a file does not hold."


class _Search:
    """Finds the user's code for each record. ``faults`` says what is missing or wrong."""

    def __init__(self, stored: Estimator, given: dict[str, Any]):
        self._stored, self._given = stored, given
        self._used: set[int] = set()
        self.faults: list[str] = []

    def restore(self, record: Any) -> Any:
        if isinstance(record, SummaryRecord):
            return self._find(record, record.name, "summary", lambda own: _parts(own, record, self._stored))
        if isinstance(record, FeatureRecord):
            return self._find(record, record.name, "features", lambda own: [_features(own, record)])
        if isinstance(record, ScoreRecord):
            name = "behind Score, from model.bind(...)"
            return self._find(record, name, "problem", lambda own: [ScorePart(Scores(own, record.anchors))])
        if isinstance(record, LossRecord) and self._given["loss"] is not None:
            return self._find(record, record.name, "loss", lambda own: [resolve(own)])
        return record

    def _find(self, record: Any, name: str, option: str, build: Callable[[Any], list[Any]]) -> Any:
        """The first of the things built from the items in ``option`` that behaves as recorded."""
        items, causes = _items(self._given[option]), []
        # Two functions may agree at every probe, so the name and the order have a say.
        for item in sorted(items, key=lambda item: (name_of(item) != name, id(item) in self._used)):
            try:
                for code in build(item):
                    if agree(outputs(code, self._stored), record.outputs):
                        self._used.add(id(item))
                        return code
                    causes.append(f"{name_of(item)} gives other values")
            except Exception as failure:  # it can raise anything, and may be meant for another place
                causes.append(f"{name_of(item)} fails ({type(failure).__name__}: {failure})")
        fault = f"It needs the {option} {name}, as in training: pass ts.load(path, {option}=...)."
        self.faults.append(f"{fault} At the stored probes, {', and '.join(causes)}." if causes else fault)
        return None


def with_code(stored: Estimator, **given: Any) -> Estimator:
    """``given`` holds the options of ``ts.load``. One ``ModelError`` lists all that is missing or wrong."""
    design, problem = stored.reader.design, given["problem"]
    if problem is not None and design and (difference := design.difference(problem)):
        raise ModelError(
            f"problem= is not what the estimator was trained for: {difference}. Bind the same model, "
            "with the same priors and covariates."
        )
    search = _Search(stored, given)
    estimator = replace(swapped(stored, search.restore), loss=search.restore(stored.loss))
    if search.faults:
        raise ModelError("\n".join([_NO_CODE, *dict.fromkeys(search.faults)]))
    return estimator


def _items(given: Any) -> list[Any]:
    if isinstance(given, Mapping | list | tuple):
        return [
            own for item in (given.values() if isinstance(given, Mapping) else given) for own in _items(item)
        ]
    return [] if given is None else [given]


def _with_state(owner: Any, state: dict[str, Any]) -> Any:
    """A copy of the user's object with the settings and the fitted values that the estimator had."""
    owner = copy(owner)
    for name, value in state.items():
        object.__setattr__(owner, name, value)
    return owner


def _features(item: Any, record: FeatureRecord) -> FeatureMap:
    return _with_state(item, record.state) if isinstance(item, FeatureMap) else Custom(item)


def _parts(item: Any, record: SummaryRecord, stored: Estimator) -> list[Any]:
    if isinstance(item, Score) or isinstance(item, TableSummary) != (record.block is not None):
        return []
    if record.block is not None:
        return [Applied(_with_state(item, record.state), record.block)]
    return [_with_state(part, record.state) for part in attach(item, _context(stored))]


def _context(stored: Estimator) -> Context:
    """Enough for a summary to make its parts. What they fit here gives way to their recorded state."""
    probes = stored.probes
    assert probes is not None

    def examples(count: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        rows = np.arange(count) % len(next(iter(probes.data.values())))
        return probes.targets[rows], {site: values[rows] for site, values in probes.data.items()}

    def score(anchors: Any) -> NoReturn:
        raise ModelError("only ts.summaries.Score itself can be given the model's score again")

    return Context(
        blocks=probes.blocks,
        sites=list(probes.data),
        num_targets=probes.targets.shape[1],
        sample=lambda: examples(64)[1],
        examples=examples,
        score=score,
        seed=0,
        masks=stored.reader.masks,
    )
