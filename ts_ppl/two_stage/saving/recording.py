"""Takes the user's code out of an estimator, and leaves records by which to recognise it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import unflatten
from ts_ppl.regressors.external import Fitted
from ts_ppl.regressors.feature_maps import Custom, FeatureMap
from ts_ppl.summaries.base import Applied, Part, Summary
from ts_ppl.summaries.function import FunctionPart
from ts_ppl.summaries.score import ScorePart
from ts_ppl.two_stage.estimator import Estimator
from ts_ppl.two_stage.saving.records import FeatureRecord, LossRecord, ScoreRecord, SummaryRecord
from ts_ppl.two_stage.saving.registry import REGISTRY
from ts_ppl.two_stage.score import Scores


def outputs(code: Any, estimator: Estimator) -> np.ndarray:
    """What a part, a feature map or a loss gives at the estimator's probes: ``(probes, k)``."""
    probes = estimator.probes
    assert probes is not None
    with np.errstate(all="ignore"):
        if isinstance(code, Part):
            summary = code.summarise({site: values.copy() for site, values in probes.data.items()})
            return np.hstack([summary, *code.encode(summary)], dtype=float)
        if isinstance(code, FeatureMap):
            return np.array(code(jax.tree.map(np.copy, probes.inputs)), float)
        with jax.enable_x64(True):
            points = [jax.device_put(unflatten(row, estimator.support.shapes)) for row in probes.targets]
            return np.array([[code(estimate, truth) for truth in points] for estimate in points], float)


def agree(found: np.ndarray, stored: np.ndarray) -> bool:
    """Equal up to the rounding of another machine, which may have worked in single precision."""
    sizes = np.where(np.isfinite(stored), np.abs(stored), 0.0)
    slack = 1e-6 * np.median(sizes, axis=0) + 1e-13 * np.minimum(sizes.max(1, keepdims=True), 1e3)
    return found.shape == stored.shape and bool(np.isclose(found, stored, 1e-5, slack, equal_nan=True).all())


def name_of(code: Any) -> str:
    if isinstance(code, Custom | FunctionPart):
        code = code.function
    code = code.summary if isinstance(code, Applied) else code
    if isinstance(code, Part):
        return f"that makes {type(code).__name__}"
    return getattr(code, "__name__", type(code).__name__)


def swapped(estimator: Estimator, swap: Callable[[Any], Any]) -> Estimator:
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


def without_code(estimator: Estimator) -> Estimator:
    reader, loss = estimator.reader, estimator.loss
    if type(loss) not in REGISTRY.tags:
        loss = LossRecord(name_of(loss), outputs(loss, estimator))
    return replace(
        swapped(estimator, functools.partial(_record, estimator)),
        reader=replace(reader, design=reader.design and reader.design.detached()),
        loss=loss,
    )


def _record(estimator: Estimator, value: Any) -> Any:
    if isinstance(value, Fitted):
        raise ModelError(
            f"The second stage is a {value.description}, which cannot be stored without pickle. Train with "
            "ts.regressors.Network() or Linear(), or with the default, to save it. Or pickle this estimator "
            "yourself, for use with the same library versions."
        )
    owner = value.summary if isinstance(value, Applied) else value
    if type(owner) in REGISTRY.tags or not isinstance(value, Part | FeatureMap):
        return value
    found = outputs(value, estimator)
    if isinstance(value, ScorePart) and isinstance(value.score, Scores):
        return ScoreRecord(found, value.score.anchors)
    if not agree(outputs(value, estimator), found):
        raise ModelError(
            f"Your code {name_of(value)} gives other values at each call, so ts.load could not check it. "
            "Seed its random numbers inside it, and train again."
        )
    if isinstance(value, FeatureMap):
        return FeatureRecord(name_of(value), found, _state(owner))
    block = value.block if isinstance(value, Applied) else None
    return SummaryRecord(name_of(value), found, _state(owner), block)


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
