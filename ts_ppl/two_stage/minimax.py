"""Which draws a minimax rule is held to, and how many data sets each one gets."""

from dataclasses import replace

import numpy as np

from ts_ppl._core.errors import DataError
from ts_ppl._core.labels import flatten
from ts_ppl._core.seeds import entropy
from ts_ppl.regressors.base import Examples, Regressor, Rule, Task
from ts_ppl.regressors.minimax.search import Minimax, MinimaxSearch, ParameterSolution, draw_numbers
from ts_ppl.regressors.minimax.steps import ranks
from ts_ppl.simulation.chunking import joined
from ts_ppl.two_stage.examples import Collector
from ts_ppl.two_stage.sources import ModelSource
from ts_ppl.two_stage.support import flat_bounds

_CANDIDATES, _CANDIDATE_VALUES = 2**14, 2**22
_MOST_DRAWS, _MOST_SETS, _DEFAULT_REPEATS = 256, 130_000, 16
_FIRST_SHARE, _ROUNDS, _CONTENDERS = 0.3, 2, 8


def _inside(values: np.ndarray, low: np.ndarray, high: np.ndarray, tail: float) -> np.ndarray:
    """The rows that remain when each unbounded side is cut at its ``tail`` quantile."""
    least, most = np.quantile(values, [tail, 1 - tail], axis=0)
    outside = ((values < least) & np.isinf(low) | (values > most) & np.isinf(high)).sum(1)
    # With hundreds of unbounded entries hardly any draw is inside on all of them.
    return outside <= np.quantile(outside, 0.05)


def _extreme_count(count: int) -> int:
    return min(count // 2, _MOST_DRAWS)


def _move_to_edges(values: np.ndarray, pool: np.ndarray, near: float) -> None:
    """Put entries within the quantile ``near`` of an end of the pool's range on that end, in place.

    Random draws never reach a corner, and a rule that is not held to one can have a far higher risk there.
    """
    least, low, high, most = np.quantile(pool, [0, near, 1 - near, 1], axis=0, method="nearest")
    values[...] = np.where(values <= low, least, np.where(values >= high, most, values))


def _spread_out(points: np.ndarray, count: int) -> np.ndarray:
    """``count`` rows. Up to half are each as far as can be from the earlier ones, which finds the edges and
    corners where risk tends to peak. The rest are as drawn."""
    distances, chosen = np.square(points - points.mean(0)).sum(1), []
    for i in range(_extreme_count(count)):
        chosen.append(int(distances.argmax()))
        latest = np.square(points - points[chosen[-1]]).sum(1)
        distances = np.minimum(distances, latest) if i else latest
    return np.append(np.array(chosen, int), np.delete(np.arange(len(points)), chosen))[:count]


class _ConstraintSource(ModelSource):
    """A model's simulations at chosen draws, whose parameters are ``targets``."""

    def __init__(self, source: ModelSource, task: Task, count: int, tail: float):
        vars(self).update(vars(source), kept=None)
        sampler, problem = self._sampler, self.problem
        others = {name: problem.sites[name].shape for name in sampler.shared if name not in self.shapes}
        shapes = self.shapes | others
        size = sum(int(np.prod(shape)) for shape in shapes.values())
        wanted = max(min(_CANDIDATES, _CANDIDATE_VALUES // size), 2 * count)
        proposer = replace(sampler, names=tuple(shapes), entropy=entropy(self.plan.seed, 21))
        pool = joined(proposer.chunks(0, wanted, min(wanted, 1024)))
        values = flatten(pool, shapes)
        domains = {name: problem.domain(name) for name in others}
        low, high = flat_bounds(domains, others) if others else (np.zeros(0), np.zeros(0))
        low, high = np.append(task.low, low), np.append(task.high, high)
        rows = np.flatnonzero(np.isfinite(values).all(1))
        rows = rows[_inside(values[rows], low, high, tail)]
        # Ranks alone would crowd the tails together, and values alone the small end of a wide scale.
        above = values[rows] - values[rows].min(0)
        positions = ranks(above) + above / (above.max(0) + 1e-300)
        chosen = rows[_spread_out(np.asfortranarray(positions), count)]
        self.targets = values[chosen, : len(task.low)]
        self._latents = {name: pool[name][chosen] for name in sampler.shared}
        dimensions = sum(latent[0].size for latent in self._latents.values())
        near = min(2 * len(rows) ** (-1 / dimensions), 0.3)  # about as close as the pool comes to a corner
        for name in filter(self._is_free, sampler.shared):
            _move_to_edges(self._latents[name][: _extreme_count(count)], pool[name][rows], near)
        self._sampler = replace(sampler, entropy=entropy(self.plan.seed, 22), proposal={})
        self._draws = np.zeros(0, int)
        self.gap = max(_extreme_count(count), count // 4) ** (-1 / dimensions)

    def _is_free(self, name: str) -> bool:
        """Can each entry of a latent site move within its range, whatever the other values are?"""
        problem, shared = self.problem, set(self._sampler.shared)
        linked = problem.sites[name].parents & shared or any(name in problem.sites[n].parents for n in shared)
        return not (linked or problem.domain(name).joint or problem.domain(name).discrete)

    def note(self, targets: np.ndarray) -> None:
        """Take the parameters of the data sets so far. Derived ones follow the latents that were moved."""
        self.targets[self._draws] = targets

    def add(self, repeats: np.ndarray) -> int:
        """Append so many data sets at each draw, and return the number of data sets in all."""
        self._draws = np.append(self._draws, np.repeat(np.arange(len(repeats)), repeats.astype(int)))
        given = {name: values[self._draws] for name, values in self._latents.items()}
        self._sampler = replace(self._sampler, given=given)
        return len(self._draws)

    def contenders(self, solutions: list[ParameterSolution]) -> np.ndarray:
        """Each draw's share of the next simulations: most for those that are the worst for some parameter,
        and some for those that within noise may be."""
        shares = np.zeros(len(self.targets))
        for solution in solutions:
            score = solution.risks * (1 + solution.noise) / (solution.risks.max() + 1e-300)
            for i in np.argsort(-score - 3 * solution.probabilities)[:_CONTENDERS]:
                draw = np.nanargmin(np.abs(self.targets - solution.draws[i]).sum(1))
                shares[draw] += solution.probabilities[i] + 0.5 / _CONTENDERS
        return shares / shares.sum()


def bayes_draws(options: Minimax) -> int | None:
    """The draws, of one data set each, for the Bayes rule that minimax starts from."""
    return options.draws and max(
        options.draws, min(options.draws * (options.repeats or _DEFAULT_REPEATS), 40_000)
    )


def _recorded_groups(examples: Examples, repeats: int | None) -> np.ndarray | None:
    if repeats in (None, 1):
        return None if repeats is None else np.arange(len(examples))
    groups = draw_numbers(examples.targets)
    if np.bincount(groups).min() < repeats:
        raise DataError(
            f"repeats={repeats} says that each {repeats} consecutive pairs share their parameters, but "
            "they do not. Order the pairs so, or leave repeats out to pool neighbouring draws."
        )
    return groups


def fit_minimax(
    options: Minimax, rule: Rule, task: Task, regressor: Regressor | None, collector: Collector
) -> tuple[Rule, list[Collector]]:
    """The minimax rule that starts from the Bayes ``rule``, and the collector of any further simulations."""
    source, repeats, draws = collector.source, options.repeats, options.draws
    if repeats == 1 or not isinstance(source, ModelSource):
        examples = task.training.take(_inside(task.training.targets, task.low, task.high, options.tail))
        groups = _recorded_groups(examples, repeats)
        gap = 0.0 if groups is None else (groups.max() + 1) ** (-1 / len(task.low))
        search = MinimaxSearch(options, rule, task, regressor, gap)
        solutions = search.solutions(examples, groups)
        return search.finished(solutions, examples.targets), []
    budget = min(collector.affordable if draws is None else draws * _DEFAULT_REPEATS, _MOST_SETS)
    if repeats is None:
        draws = int(np.clip(budget**0.5 * 0.7, 16, min(48 * len(task.low) ** 2, _MOST_DRAWS)))
        first, rounds = max(int(_FIRST_SHARE * budget / draws), 2), _ROUNDS
    else:
        draws, first, rounds = draws or int(np.clip(budget // repeats, 50, 4096)), repeats, 0
    constraints = _ConstraintSource(source, task, draws, options.tail)
    search = MinimaxSearch(options, rule, task, regressor, constraints.gap)
    further = Collector(constraints, collector.first_stage, collector.weight)
    count = constraints.add(np.full(len(constraints.targets), first))
    for left in range(rounds, -1, -1):
        examples = further.examples(count)
        constraints.note(further.targets)
        solutions = search.solutions(examples, draw_numbers(examples.targets), final=not left)
        if left:
            count = constraints.add(constraints.contenders(solutions) * max(budget - count, 0) / left)
    return search.finished(solutions, examples.targets), [further]
