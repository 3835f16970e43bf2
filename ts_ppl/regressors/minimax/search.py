"""From a Bayes rule and groups of simulations to the last step of a minimax rule."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ts_ppl._core.labels import entry_names
from ts_ppl._core.least_squares import WeightedRidge
from ts_ppl._core.limits import require_share
from ts_ppl.losses import Huber, Loss, Quantile, Separable, Squared
from ts_ppl.regressors.base import Examples, Guess, Regressor, Rule, Task
from ts_ppl.regressors.columns import highest_degree, polynomials
from ts_ppl.regressors.linear.regressor import Linear
from ts_ppl.regressors.minimax.program import Risks, solve
from ts_ppl.regressors.minimax.steps import Family, Refit, Shift, ranks, typical_loss, with_coefficients

_CELL_SIZE, _MOST_CELLS = 600, 100


@dataclass(frozen=True)
class Minimax:
    """The minimax options of ``ts.train``. ``draws`` is its ``num_simulations``."""

    loss: Loss
    relative: bool
    slack: float
    tail: float
    repeats: int | None
    draws: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.loss, Squared | Quantile | Huber):
            raise ValueError(
                "Minimax solves a convex program for each parameter, which a loss function need not allow. "
                "Use 'squared', 'absolute', ts.losses.Huber or ts.losses.Quantile, with weight= for "
                "any factor that depends on the true parameters."
            )
        require_share("slack", self.slack)
        require_share("tail", self.tail, below=0.5)


class ParameterSolution(NamedTuple):
    """The solution for one parameter. All but the coefficients have a row for each draw."""

    coefficients: np.ndarray
    draws: np.ndarray
    probabilities: np.ndarray
    risks: np.ndarray
    noise: np.ndarray  # the relative standard error of the risks
    bayes_risks: np.ndarray


def draw_numbers(targets: np.ndarray) -> np.ndarray:
    """For each example, the number of its draw among the distinct ones."""
    changes = np.append(True, (targets[1:] != targets[:-1]).any(1))
    return np.unique(targets[changes], axis=0, return_inverse=True)[1].ravel()[changes.cumsum() - 1]


def _cells(targets: np.ndarray, scale: np.ndarray, column: int) -> np.ndarray:
    """Groups of draws with like risk, for pairs that come without repeats.

    Bias follows the parameter itself and variance the error scale, so these are the two axes. The scale is
    first regressed on the parameters: a group chosen by the data would not measure a risk.
    """
    count, dimensions = targets.shape
    cells = int(np.clip(count // _CELL_SIZE, 4, _MOST_CELLS))
    levels = 1 if dimensions == 1 else int(cells**0.4)
    basis = polynomials(2 * ranks(targets) - 1, highest_degree(dimensions, min(60, count // 20), most=4))
    level = basis @ WeightedRidge(basis, np.ones(count)).solve(np.log(scale)[:, None])[:, 0]
    groups = np.empty(count, int)
    for i, rows in enumerate(np.array_split(np.argsort(targets[:, column]), cells // levels)):
        groups[rows[np.argsort(level[rows])]] = i * levels + np.arange(len(rows)) * levels // len(rows)
    return groups


class MinimaxSearch:
    """Finds the last step for one Bayes rule, from any number of sets of constraints.

    Unless the user has set ``repeats``, each risk is discounted by twice its standard error, so that a draw
    which was merely unlucky does not set the worst case. ``gap`` is the distance between the constraints'
    draws along one parameter, as a share of the prior.
    """

    def __init__(self, options: Minimax, rule: Rule, task: Task, regressor: Regressor | None, gap: float):
        self.options, self.rule, self.cautious = options, rule, options.repeats is None
        self.names = entry_names(task.shapes)
        self.examples = task.limited(20_000).training
        self.guess = rule.predict(self.examples.inputs)
        self._known = self.guess.take(slice(0))
        self.family: Family
        self.reference = rule
        if isinstance(regressor, Linear) and not regressor.weighted and rule.link.is_identity:
            self.family = Refit(rule.steps[0], regressor.ridge or 0.0)  # type: ignore[arg-type]
            self.price = 0.0
            if options.relative:  # an unweighted fit's own errors say little of what is attainable
                self.reference = Linear().fit(replace(task, loss=Squared()))
        else:
            self.family = Shift.fit(task, self.examples.targets, self.guess, gap)
            self.price = 2 * options.slack

    def solutions(
        self, examples: Examples, groups: np.ndarray | None, final: bool = True
    ) -> list[ParameterSolution]:
        """Solve with a constraint for each group of examples; None groups neighbouring draws.

        The examples must start with those of the last call. Only a ``final`` call uses the slack.
        """
        if len(new := examples.take(slice(len(self._known.point), None))):
            pairs = zip(self._known, self.rule.predict(new.inputs), strict=True)
            self._known = Guess(*map(np.concatenate, pairs))
        guess = self._known
        scale = guess.scale if self.reference is self.rule else self.reference.predict(examples.inputs).scale
        scale = np.minimum(scale, np.ptp(self.examples.targets, axis=0)) + 1e-100
        slack = self.options.slack * final
        return [self._solve(examples, scale[:, j], groups, j, slack) for j in range(scale.shape[1])]

    def _solve(
        self, examples: Examples, scale: np.ndarray, groups: np.ndarray | None, j: int, slack: float
    ) -> ParameterSolution:
        """For the parameter in column ``j``, whose errors have this ``scale``."""
        groups = _cells(examples.targets, scale, j) if groups is None else groups
        loss, sizes, guess = self.options.loss, np.bincount(groups), self._known
        assert isinstance(loss, Separable)

        def means(values: np.ndarray) -> np.ndarray:
            return np.bincount(groups, values) / sizes

        start, design = self.family.line(examples.inputs, guess, j)
        errors, weights = start - examples.targets[:, j], examples.weights
        if self.options.relative:
            weights = weights / means(typical_loss(loss, scale))[groups]
        losses = weights * loss.of_error(errors)
        bayes_risks = means(losses)
        noise = np.sqrt(means((losses / (bayes_risks[groups] + 1e-300) - 1) ** 2) / sizes)
        discount = 1 + 2 * noise * self.cautious
        worst = Risks(design, errors, weights / (sizes * discount)[groups], groups, loss)
        average = self.family.average(self.examples, self.guess, j, loss)
        solution = solve(worst, average, self.family.ridge(j), self.names[j], slack, self.price)
        draws = np.column_stack([means(column) for column in examples.targets.T])
        risks = solution.risks * discount
        return ParameterSolution(
            solution.coefficients, draws, solution.probabilities, risks, noise, bayes_risks
        )

    def finished(self, solutions: list[ParameterSolution], targets: np.ndarray) -> Rule:
        """The minimax rule. Its details hold the least favourable priors, and the risks under them."""
        priors = [np.column_stack([o.draws, o.probabilities])[o.probabilities > 0] for o in solutions]
        worst_case = {
            "risk": np.array([o.probabilities @ o.risks for o in solutions]),
            "bayes rule": np.array(
                [(o.bayes_risks / (1 + o.noise * self.cautious)).max() for o in solutions]
            ),
            "low": targets.min(0),
            "high": targets.max(0),
        }
        rule = self.rule.then(with_coefficients(self.family, [o.coefficients for o in solutions]))
        details = {"least favourable": tuple(priors), "worst case": worst_case}
        return replace(rule, details=rule.details | details)
