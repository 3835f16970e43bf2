"""The posterior predictive check: do data sets simulated from the fitted model look like the real one?"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ts_ppl._core.errors import ModelError
from ts_ppl._core.seeds import as_key, key_words
from ts_ppl.inference.density import unwound
from ts_ppl.model.generative import generative, whole_series
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.requirements import simulation_refusals
from ts_ppl.results.amortised import AmortisedPosterior
from ts_ppl.results.posterior import Posterior
from ts_ppl.simulation.chunking import joined
from ts_ppl.simulation.sampler import Sampler

Values = dict[str, np.ndarray]
_MOST_DRAWS, _LEAST_DRAWS, _SIMULATED_VALUES = 2000, 200, 2 * 10**7
_CURVES, _CURVE_POINTS = 30, 400
SERIAL = "lag-1 correlation"
_FALSE_ALARMS = 0.02  # over all the statistics together


class PredictiveCheck(NamedTuple):
    table: pd.DataFrame  # a row for each site and statistic
    curves: Values  # by site: the sorted, thinned data, then some replicates likewise


@functools.partial(jax.jit, static_argnums=(0, 1))
def _constrain(
    program: Program, in_turns: tuple[str, ...], inputs: Any, points: jax.Array, keys: jax.Array
) -> Any:
    """The latent sites at each point. Those that the posterior summed out are drawn, given the data."""

    def latents(pair: tuple[jax.Array, jax.Array]) -> Any:
        free = program.split(unwound(program, pair[0], in_turns)[0])
        trace, table = program.trace(inputs, free, free=free), program.state_table(inputs, free, free)
        values = {name: trace[name]["value"] for name in free}
        if program.enumeration and table:
            values |= program.enumeration.at(*table.draw(as_key(pair[1])))
        return values

    return jax.lax.map(latents, (points, keys)) if program.enumeration else jax.vmap(latents)((points, keys))


def latent_draws(posterior: Posterior, picks: np.ndarray | None = None) -> Values:
    """The latent sites at the draws ``picks``; by default at equally weighted ones, in random order."""
    problem, sample, rng = posterior.problem, posterior.samples[0], np.random.default_rng(0)
    picks = rng.permutation(sample.resampled(_MOST_DRAWS)) if picks is None else picks
    if isinstance(posterior, AmortisedPosterior):  # the sites that it leaves out will come from their priors
        known = (site for site in problem.program.latents if site.name in posterior.shapes)
        return {s.name: posterior.draws[s.name][picks].astype(int if s.discrete else float) for s in known}
    if all(site.name in problem.targets for site in problem.program.latents):
        return {site.name: posterior.draws[site.name][picks] for site in problem.program.latents}
    in_turns, keys = sample.likelihood.coordinates.in_turns, key_words(rng, len(picks))
    with jax.enable_x64(True):
        draws = _constrain(problem.program, in_turns, problem.inputs, sample.points[picks], keys)
    return jax.tree.map(np.asarray, draws)


def _series(problem: Problem, data: Values) -> Values:
    """By name, ``(data sets, values)`` without masked entries. Sites of one number each are pooled."""
    series = {}
    for name, values in data.items():
        seen = np.broadcast_to(problem.observations[name].mask, values.shape[1:])
        # Columns go one after another, so that neighbours are neighbouring rows.
        flat = values.reshape(len(values), -1, order="F")[:, seen.ravel(order="F")].astype(float)
        if flat.size:
            series[name] = flat
    single = [name for name, values in series.items() if values.shape[1] == 1]
    if len(single) > 4:
        series[f"{single[0]} to {single[-1]}"] = np.hstack([series.pop(name) for name in single])
    return series


def _statistics(values: np.ndarray, ordered: np.ndarray, discrete: bool) -> Values:
    size, mean = values.shape[1], values.mean(1)
    if size < 5:
        return {"mean": mean}
    sd = values.std(1)
    scores = (values - mean[:, None]) / np.where(sd > 0, sd, 1)[:, None]
    return {
        "mean": mean,
        "standard deviation": sd,
        "skewness": np.vecdot(scores * scores, scores) / size,
        "minimum": ordered[:, 0],
        "lower quartile": ordered[:, size // 4],
        "upper quartile": ordered[:, -1 - size // 4],
        "maximum": ordered[:, -1],
        SERIAL: np.vecdot(scores[:, 1:], scores[:, :-1]) / size,
    } | ({"share of zeros": (values == 0).mean(1)} if discrete else {})


def _reduce(problem: Problem, data: Values) -> tuple[pd.DataFrame, Values]:
    """The statistics of each data set, and its thinned order statistics."""
    columns: dict[tuple[str, str], np.ndarray] = {}
    curves = {}
    for name, values in _series(problem, data).items():
        ordered, size = np.sort(values), values.shape[1]
        ranks = np.linspace(0, size - 1, min(size, _CURVE_POINTS)).round().astype(int)
        curves[name] = ordered[:_CURVES, ranks]
        with np.errstate(all="ignore"):  # a replicate may overflow, and then counts as extreme
            statistics = _statistics(values, ordered, name in problem.sites and problem.sites[name].discrete)
        columns |= {(name, statistic): value for statistic, value in statistics.items()}
    return pd.DataFrame(columns), curves


def _sorted_sites(problem: Problem) -> list[str]:
    series = _series(problem, {n: v[None] for n, v in problem.observed.items() if problem.sites[n].shared})
    steps = {name: np.diff(values) for name, values in series.items()}
    return [name for name, step in steps.items() if (step >= 0).all() or (step <= 0).all()]


def _require_replicates(problem: Problem) -> None:
    # The latent sites are given, so nothing about their priors stands in the way.
    for refusal in simulation_refusals(problem):
        if refusal.kind != "prior":
            raise ModelError(refusal.message)


def _replicated(problem: Problem, draws: Values, entropy: int, count: int) -> Iterator[Values]:
    """What the sites would observe, so without the first values of a series."""
    sampler = Sampler(generative(problem), tuple(problem.observed), entropy, given=draws)
    for chunk in sampler.chunks(0, count):
        series = whole_series(problem).items()
        yield chunk | {name: np.delete(chunk[name], range(s.lead), 1 + s.axis) for name, s in series}


def check(problem: Problem, draws: Values, rng: np.random.Generator) -> PredictiveCheck:
    """Compares statistics of the data with those of one simulated data set for each posterior draw."""
    _require_replicates(problem)
    count = min(most_replicates(problem), _MOST_DRAWS)
    observed, observed_curves = _reduce(
        problem, {name: values[None] for name, values in problem.observed.items()}
    )
    # Tables of independent rows often come sorted, and their order then tells nothing.
    observed = observed.drop(columns=[(name, SERIAL) for name in _sorted_sites(problem)], errors="ignore")
    parts: list[pd.DataFrame] = []
    curves = [observed_curves]
    for chunk in _replicated(problem, draws, int(rng.integers(2**62)), count):
        done = sum(map(len, parts))
        statistics, chunk_curves = _reduce(problem, chunk)
        parts.append(statistics)
        curves += [chunk_curves] if done < _CURVES else []
    simulated, actual = pd.concat(parts)[observed.columns], observed.iloc[0]
    # Ties count for the model, up to the rounding of single-precision data.
    rounding = 1e-6 * actual.abs()
    slack = rounding.clip(upper=1e-3 * simulated.std()).where(simulated.nunique() > 1, rounding)
    beyond = count - np.maximum((simulated > actual + slack).sum(), (simulated < actual - slack).sum())
    p_value = (2 * (beyond + 1) / (count + 1)).clip(upper=1)
    table = pd.DataFrame(
        {
            "observed": actual,
            "low": simulated.quantile(0.025, interpolation="lower"),
            "high": simulated.quantile(0.975, interpolation="higher"),
            "p_value": p_value,
            "misfit": (p_value < _FALSE_ALARMS / len(actual)) | (beyond == 0),
        }
    )
    table = table.rename_axis(["site", "statistic"]).reset_index()
    return PredictiveCheck(table, joined(curves))


def most_replicates(problem: Problem) -> int:
    return max(_SIMULATED_VALUES // sum(values.size for values in problem.observed.values()), _LEAST_DRAWS)


def replicates(posterior: Posterior, picks: np.ndarray) -> Values:
    """By site, one simulated data set from each of the draws ``picks``."""
    return joined(_replicated(posterior.problem, latent_draws(posterior, picks), 0, len(picks)))
