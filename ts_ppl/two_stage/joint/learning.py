"""Learns an estimator's joint posterior from the simulations of its point estimates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import flatten, unflatten
from ts_ppl._core.seeds import generator
from ts_ppl.model.derived import bounds_formula, derived_formulas
from ts_ppl.regressors.base import Examples
from ts_ppl.regressors.density.chart import SiteChart
from ts_ppl.regressors.density.coverage import Coverage
from ts_ppl.regressors.density.fitting import DensityRecipe
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.joint_fit import JointFit
from ts_ppl.two_stage.parameters import Parameters
from ts_ppl.two_stage.sources import Source
from ts_ppl.two_stage.support import Support
from ts_ppl.two_stage.windows import steerable

MOST_EXAMPLES = 1_000_000
_MOST_ENTRIES = 512


def require_few_entries(source: Source) -> None:
    """A derived site is most likely computed, so it does not count."""
    derived = source.problem.derived(source.shapes) if source.problem else []
    sizes = {name: int(np.prod(shape)) for name, shape in source.shapes.items() if name not in derived}
    if sum(sizes.values()) > _MOST_ENTRIES:
        raise ModelError(
            f"joint=True takes at most {_MOST_ENTRIES} parameters, and there are {sum(sizes.values()):,}, "
            f"most of them at site {max(sizes, key=sizes.__getitem__)!r}. Name fewer as the targets."
        )


def fit_joint(
    source: Source, first_stage: FirstStage, regions: Sequence[tuple[Examples, Examples]]
) -> JointFit:
    """``regions`` holds the training and the held-out examples of the whole prior, then of each local fit."""
    parameters, seed = _parameters(source, regions[0][0].targets[:50_000]), source.plan.seed
    if not len(parameters.region.low):
        raise ModelError(
            "The parameters are the same in every simulation, so they have no posterior to learn."
        )
    recipe, densities, coverages = DensityRecipe(parameters.region, seed, first_stage.num_plain), [], []
    for examples in regions:
        training, held_out = map(parameters.charted, examples)
        densities.append(recipe.fit(training, held_out))
        coverages.append(Coverage.fit(densities[-1], held_out, generator(seed, 10)))
    return JointFit(parameters, tuple(densities), tuple(coverages))


def _parameters(source: Source, targets: np.ndarray) -> Parameters:
    """Sites that rounds can steer come first, then other continuous ones, which a proposal needs."""
    problem, shapes, draws = source.problem, source.shapes, unflatten(targets, source.shapes)
    order, known, derived, within_bounds = list(shapes), tuple[str, ...](), {}, None
    if problem is not None:
        sites, steered = problem.sites, steerable(problem, order)
        known = tuple(name for name in shapes if sites[name].sampled)
        derived, within_bounds = (
            derived_formulas(problem, known, problem.derived(shapes)),
            bounds_formula(problem, known),
        )
        order = sorted(
            shapes, key=lambda name: (name not in steered, name not in known, sites[name].discrete)
        )
    charted = {name: shapes[name] for name in order if name not in derived}
    support = Support.fit(charted, *source.supports(), flatten(draws, charted))
    lows, highs = unflatten(support.low, charted), unflatten(support.high, charted)
    charts = {
        name: SiteChart.fit(
            draws[name], replace(support.domains[name], low=lows[name], high=highs[name]), name in known
        )
        for name in charted
    }
    # A chart keeps a joint constraint exactly, where the edges that draws show would cut a little off it.
    joint = flatten({name: np.full(charted[name], bool(charts[name].joint)) for name in charted}, charted) > 0
    between = (support.normals[:, ~joint] != 0).any(1)
    low, high = np.where(joint, -np.inf, support.low), np.where(joint, np.inf, support.high)
    support = replace(
        support, low=low, high=high, normals=support.normals[between], offsets=support.offsets[between]
    )
    return Parameters(dict(shapes), charts, support, known, derived, within_bounds)
