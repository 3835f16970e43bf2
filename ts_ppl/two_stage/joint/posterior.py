"""Draws from an estimator's joint posterior, for any number of data sets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.limits import require_count, require_memory
from ts_ppl._core.progress import progress
from ts_ppl._core.threads import single_blas
from ts_ppl.model.problem import Problem
from ts_ppl.regressors.base import Inputs
from ts_ppl.regressors.density.conditional import ConditionalDensity
from ts_ppl.results.amortised import AmortisedPosterior, Drawn
from ts_ppl.two_stage.data_sets import DataSets
from ts_ppl.two_stage.joint_fit import JointFit
from ts_ppl.two_stage.stages import TrainedStages

_USUAL_DRAWS, _LEAST_DRAWS, _KEPT_VALUES = 1000, 128, 2**25
_VALUES_AT_ONCE = 2**19


class Served(NamedTuple):
    """Data sets that one density serves, by their positions, with how well it does near each."""

    rows: np.ndarray
    inputs: Inputs
    density: ConditionalDensity
    coverage: np.ndarray
    reasons: list[str]
    is_typical: np.ndarray


def require_joint(stages: TrainedStages) -> JointFit:
    if stages.joint is None:
        raise ModelError(
            "This estimator gives point estimates and intervals, but no posterior. Train it with joint=True."
        )
    return stages.joint


def served(stages: TrainedStages, sets: DataSets, invalid: dict[int, str]) -> Iterator[Served]:
    """The usable data sets. Adds the others to ``invalid``."""
    joint = require_joint(stages)
    for rows, inputs in stages.summarised(sets, invalid):
        verdict = stages.judge(inputs)
        numbers = np.where(verdict.fit < len(joint.densities), verdict.fit, 0)
        for number in np.unique(numbers):
            chosen, density = np.flatnonzero(numbers == number), joint.densities[number]
            coverage, faults = joint.coverages[number].check(density, inputs.take(chosen))
            reasons = [
                verdict.reasons.get(i, fault) for i, fault in zip(chosen.tolist(), faults, strict=True)
            ]
            yield Served(
                rows[chosen], inputs.take(chosen), density, coverage, reasons, verdict.excess[chosen] <= 1
            )


def checked_draws(stages: TrainedStages, num_sets: int, num_draws: int | None) -> int:
    """The number of draws for each data set. By default a large batch gets fewer."""
    entries = len(stages.support.low)
    if num_draws is None:
        num_draws = int(np.clip(_KEPT_VALUES // (num_sets * entries), _LEAST_DRAWS, _USUAL_DRAWS))
    require_count("num_draws", num_draws, 2)
    require_memory(
        8 * entries * num_draws * (num_sets + 6) + 1000 * num_sets,
        f"Keeping {num_draws:,} draws of {entries:,} numbers for {num_sets:,} data sets",
        "Lower num_draws, or pass the data sets in parts.",
    )
    return num_draws


def draw_many(stages: TrainedStages, sets: DataSets, count: int, rng: np.random.Generator) -> Drawn:
    parameters, entries, size = require_joint(stages).parameters, len(stages.support.low), len(sets.labels)
    drawn = Drawn(np.empty((size, count, entries)), np.full(size, np.nan), {}, dict(sets.invalid))
    step = max(_VALUES_AT_ONCE // (count * entries), 1)
    with progress("Drawing", size, "data sets") as bar, np.errstate(all="ignore"), single_blas():
        for rows, inputs, density, coverage, reasons, _ in served(stages, sets, drawn.invalid):
            drawn.coverage[rows] = coverage
            drawn.reasons.update((row, why) for row, why in zip(rows.tolist(), reasons, strict=True) if why)
            for part in (slice(start, start + step) for start in range(0, len(rows), step)):
                drawn.values[rows[part]] = parameters.draws(density.draw(inputs.take(part), count, rng), rng)
                bar.update(len(rows[part]))
    drawn.values[list(drawn.invalid)] = np.nan
    return drawn


def as_posterior(
    stages: TrainedStages, drawn: Drawn, problem: Problem | None, sets: DataSets, single: bool
) -> AmortisedPosterior:
    parameters, masks = require_joint(stages).parameters, stages.reader.masks
    data = {site: (column, masks.get(site, True)) for site, column in sets.columns.items()}
    sites = parameters.shapes, parameters.domains
    return AmortisedPosterior.of(drawn, sites, problem, None if single else sets.labels, data)
