"""Takes the user's code out of an estimator for a file, and puts it back if it gives the recorded values."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NoReturn

import jax
import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import unflatten
from ts_ppl._jax.frozen import agree
from ts_ppl.losses import Loss, resolve
from ts_ppl.regressors.external import ExternalStep
from ts_ppl.regressors.feature_maps import FeatureFunction, FeatureMap
from ts_ppl.regressors.network.steps import freeze_loss
from ts_ppl.summaries.base import Applied, Context, Part, Summary, TableSummary
from ts_ppl.summaries.function import FunctionPart
from ts_ppl.summaries.score import Score, ScorePart
from ts_ppl.two_stage.first_stage import attach
from ts_ppl.two_stage.saving.records import FeatureRecord, LossRecord, ScoreRecord, SummaryRecord
from ts_ppl.two_stage.saving.registry import REGISTRY
from ts_ppl.two_stage.score import Scores
from ts_ppl.two_stage.stages import Probes, TrainedStages

_NO_CODE = "This estimator runs your own code, which a file does not hold."


def _probes(stages: TrainedStages) -> Probes:
    assert stages.probes is not None
    return stages.probes


def _outputs(code: Any, estimator: TrainedStages) -> np.ndarray:
    """What a part, a feature map or a loss gives at the estimator's probes: ``(probes, k)``."""
    probes = _probes(estimator)
    with np.errstate(all="ignore"):
        if isinstance(code, Part):
            summary = code.summarise({site: values.copy() for site, values in probes.data.items()})
            return np.hstack([summary, *code.encode(summary)], dtype=float)
        if isinstance(code, FeatureMap):
            return np.array(code(jax.tree.map(np.copy, probes.inputs)), float)
        with jax.enable_x64(True):
            points = [jax.device_put(unflatten(row, estimator.support.shapes)) for row in probes.targets]
            return np.array([[code(estimate, truth) for truth in points] for estimate in points], float)


def _name_of(code: Any) -> str:
    if isinstance(code, FeatureFunction | FunctionPart):
        code = code.frozen
    code = code.summary if isinstance(code, Applied) else code
    if isinstance(code, Part):
        return f"that makes {type(code).__name__}"
    return getattr(code, "__name__", type(code).__name__)


def _swapped(estimator: TrainedStages, swap: Callable[[Any], Any]) -> TrainedStages:
    """``estimator`` with ``swap`` applied once to each piece of its stages, from the outside in.

    ``swap`` returns its input to go deeper.
    """
    done: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if id(value) not in done:
            new = swap(value)
            if new is value and type(value) is tuple:
                new = tuple(map(visit, value))
            elif new is value and type(value) in REGISTRY.tags and dataclasses.is_dataclass(value):
                kind: Any = type(value)
                new = kind(**{name: visit(getattr(value, name)) for name in REGISTRY.fields(kind).values()})
            done[id(value)] = new
        return done[id(value)]

    return replace(estimator, first_stage=visit(estimator.first_stage), rule=visit(estimator.rule))


def without_code(estimator: TrainedStages) -> TrainedStages:
    reader, loss = estimator.reader, estimator.loss
    if type(loss) not in REGISTRY.tags:
        loss = LossRecord(_name_of(loss), _outputs(loss, estimator))
    return replace(
        _swapped(estimator, functools.partial(_record, estimator)),
        reader=replace(reader, design=reader.design and reader.design.detached()),
        loss=loss,
    )


def _record(estimator: TrainedStages, value: Any) -> Any:
    if isinstance(value, ExternalStep):
        raise ModelError(
            f"The second stage is a {value.description}, which cannot be stored without pickle. Train with "
            "ts.regressors.Network() or Linear(), or with the default, to save it. Or pickle this estimator "
            "yourself, for use with the same library versions."
        )
    owner = value.summary if isinstance(value, Applied) else value
    if type(owner) in REGISTRY.tags or not isinstance(value, Part | FeatureMap):
        return value
    values = _outputs(value, estimator)
    if isinstance(value, ScorePart) and isinstance(value.score, Scores):
        return ScoreRecord(values, value.score.anchors)
    if not agree(_outputs(value, estimator), values):
        raise ModelError(
            f"Your code {_name_of(value)} gives other values at each call, so ts.load could not check it. "
            "Seed its random numbers inside it, and train again."
        )
    if isinstance(value, FeatureMap):
        return FeatureRecord(_name_of(value), values, _state(owner))
    block = value.block if isinstance(value, Applied) else None
    return SummaryRecord(_name_of(value), values, _state(owner), block)


def _state(owner: Any) -> dict[str, Any]:
    """The attributes of a user's object that are not code themselves."""
    attributes = {} if isinstance(owner, FunctionPart) else getattr(owner, "__dict__", {})
    return {
        name: value
        for name, value in attributes.items()
        if not any(
            type(leaf) not in REGISTRY.tags and (callable(leaf) or isinstance(leaf, Summary))
            for leaf in jax.tree.leaves(value)
        )
    }


class _CodeFinder:
    """Finds the user's code for each record. ``faults`` says what is missing or wrong."""

    def __init__(self, stored: TrainedStages, given: dict[str, Any]):
        self._stored, self._given = stored, given
        self._used: set[int] = set()
        self.faults: list[str] = []

    def restore(self, record: Any) -> Any:
        stored = self._stored
        if isinstance(record, SummaryRecord):
            return self._find(record, record.name, "summary", lambda item: _parts(item, record, stored))
        if isinstance(record, FeatureRecord):
            return self._find(record, record.name, "features", lambda item: [_features(item, record, stored)])
        if isinstance(record, ScoreRecord):
            name = "behind Score, from model.bind(...)"
            return self._find(record, name, "problem", lambda item: [ScorePart(Scores(item, record.anchors))])
        if isinstance(record, LossRecord) and self._given["loss"] is not None:
            return self._find(record, record.name, "loss", lambda item: [_loss(item, stored)])
        return record

    def _find(self, record: Any, name: str, option: str, build: Callable[[Any], list[Any]]) -> Any:
        """The first of the things built from the items in ``option`` that behaves as recorded."""
        items, causes = _items(self._given[option]), []
        # Two functions may agree at every probe, so the name and the order have a say.
        for item in sorted(items, key=lambda item: (_name_of(item) != name, id(item) in self._used)):
            try:
                for code in build(item):
                    if agree(_outputs(code, self._stored), record.outputs):
                        self._used.add(id(item))
                        return code
                    causes.append(f"{_name_of(item)} gives other values")
            except Exception as failure:  # it can raise anything, and may be meant for another place
                causes.append(f"{_name_of(item)} fails ({type(failure).__name__}: {failure})")
        fault = f"It needs the {option} {name}, as in training: pass ts.load(path, {option}=...)."
        self.faults.append(f"{fault} At the stored probes, {', and '.join(causes)}." if causes else fault)
        return None


def with_code(stored: TrainedStages, given: dict[str, Any]) -> TrainedStages:
    """``given`` holds the options of ``ts.load``. One ``ModelError`` lists all that is missing or wrong."""
    design, problem = stored.reader.design, given["problem"]
    if problem is not None and design and (difference := design.difference(problem)):
        raise ModelError(
            f"problem= is not what the estimator was trained for: {difference}. Bind the same model, "
            "with the same priors and covariates."
        )
    finder = _CodeFinder(stored, given)
    estimator = replace(_swapped(stored, finder.restore), loss=finder.restore(stored.loss))
    if finder.faults:
        raise ModelError("\n".join([_NO_CODE, *dict.fromkeys(finder.faults)]))
    return estimator


def _items(given: Any) -> list[Any]:
    if isinstance(given, Mapping | list | tuple):
        nested = given.values() if isinstance(given, Mapping) else given
        return [item for inner in nested for item in _items(inner)]
    return [] if given is None else [given]


def _with_state(owner: Any, state: dict[str, Any]) -> Any:
    """A copy of the user's object with the settings and the fitted values that the estimator had."""
    owner = copy(owner)
    for name, value in state.items():
        object.__setattr__(owner, name, value)
    return owner


def _loss(item: Any, stored: TrainedStages) -> Loss:
    return freeze_loss(resolve(item), _probes(stored).targets, stored.support.shapes)


def _features(item: Any, record: FeatureRecord, stored: TrainedStages) -> FeatureMap:
    if isinstance(item, FeatureMap):
        return _with_state(item, record.state)
    return FeatureFunction.of(item, _probes(stored).inputs)


def _parts(item: Any, record: SummaryRecord, stored: TrainedStages) -> list[Any]:
    if isinstance(item, Score) or isinstance(item, TableSummary) != (record.block is not None):
        return []
    if record.block is not None:
        return [Applied(_with_state(item, record.state), record.block)]
    return [_with_state(part, record.state) for part in attach(item, _context(stored))]


def _context(stored: TrainedStages) -> Context:
    """Enough for a summary to make its parts. What they fit here gives way to their recorded state."""
    probes = _probes(stored)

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
        sizes=stored.reader.sizes,
    )
