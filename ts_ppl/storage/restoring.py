"""Puts the user's code back into a stored estimator, once it has given the recorded outputs."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ts_ppl.errors import ModelError
from ts_ppl.losses import resolve
from ts_ppl.model.problem import Problem
from ts_ppl.regressors.feature_maps import Custom, FeatureMap
from ts_ppl.storage.recording import agree, name_of, outputs, swapped
from ts_ppl.storage.records import FeatureRecord, LossRecord, ScoreRecord, SummaryRecord
from ts_ppl.summaries.base import Applied, Context, TableSummary
from ts_ppl.summaries.score import Score, ScorePart
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.first_stage import attach
from ts_ppl.two_stage.score import Scores


def with_code(
    stored: Estimator, summary: Any, features: Any, problem: Problem | None, loss: Any
) -> Estimator:
    """Raises one ``ModelError`` that lists all that is missing or wrong."""
    faults: list[str] = []
    used: set[int] = set()
    design = stored.reader.design
    if problem is not None and design and (difference := design.difference(problem)):
        raise ModelError(
            f"problem= is not what the estimator was trained for: {difference}. Bind the same model, "
            "with the same priors and covariates."
        )

    def chosen(record: Any, what: str, option: str, given: Any, build: Callable[[Any], list[Any]]) -> Any:
        """The first of the things built from the ``given`` items that behaves as recorded."""
        cause = "gives other values at the stored probes" if given else ""
        # Two functions may agree at every probe, so the name and the order have a say.
        for item in sorted(given, key=lambda item: (name_of(item) not in what.split(), id(item) in used)):
            try:
                for code in build(item):
                    if agree(outputs(code, stored), record.outputs):
                        used.add(id(item))
                        return code
            except (
                Exception
            ) as failure:  # the user's code can raise anything, and may be meant for another place
                cause = f"fails at the stored probes ({type(failure).__name__}: {failure})"
        faults.append(
            f"It needs {what}, but what {option}= holds {cause}. Pass the one that it was trained with."
            if cause
            else f"It needs {what}, and a file holds no code. Pass it as ts.load(path, {option}=...)."
        )
        return None

    def restore(record: Any) -> Any:
        if isinstance(record, SummaryRecord):
            what = f"your summary {record.name}"
            return chosen(record, what, "summary", _items(summary), lambda item: _parts(item, record, stored))
        if isinstance(record, FeatureRecord):
            what = f"your features {record.name}"
            return chosen(record, what, "features", _items(features), lambda item: [_features(item, record)])
        if isinstance(record, ScoreRecord):
            what = "the model behind Score, from model.bind(...)"
            return chosen(
                record,
                what,
                "problem",
                _items(problem),
                lambda item: [ScorePart(Scores(item, record.anchors))],
            )
        return record

    estimator = swapped(stored, restore)
    if loss is not None and isinstance(stored.loss, LossRecord):
        found = chosen(
            stored.loss, f"your loss {stored.loss.name}", "loss", [resolve(loss)], lambda item: [item]
        )
        estimator = replace(estimator, loss=found)
    if faults:
        raise ModelError(" ".join(["The estimator cannot be loaded.", *dict.fromkeys(faults)]))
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
