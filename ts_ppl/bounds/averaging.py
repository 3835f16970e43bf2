"""Averages rounds of the Fisher information until the bound is precise, and checks that it is a bound."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import Shapes, entry_names
from ts_ppl._core.seeds import key_words
from ts_ppl.bounds.information import Round, RoundTask, one_round
from ts_ppl.bounds.point import Values
from ts_ppl.model.problem import Problem
from ts_ppl.model.roles import continuous_parameters

_REPLICATES, _MAX_ROUNDS = 8, 512  # independent estimates, and the rounds that each may average
_SHARED_ERROR = 1e-5  # relative, from rounding and from the ends of the support; no spread of rounds shows it


class Average(NamedTuple):
    fisher: np.ndarray  # in the coordinates of ``jacobian``
    jacobian: dict[str, np.ndarray]
    covariance: np.ndarray  # of the targets' entries
    error: np.ndarray  # the standard error of its diagonal


def bounded_targets(problem: Problem) -> Shapes:
    """The targets that are smooth functions of the parameters alone."""
    names = {site.name for site in continuous_parameters(problem.program)}
    sites = [problem.sites[name] for name in problem.targets]
    return {s.name: s.shape for s in sites if ({s.name} if s.kind == "latent" else s.parents) <= names}


def _require_possible(rounds: list[Round]) -> None:
    first = rounds[0]
    for name, valid in (
        first.inside | {name: not sums.invalid for name, sums in first.checks.items()}
    ).items():
        if not valid:
            raise ModelError(
                f"The point in at= is impossible for site {name!r}: it breaks a constraint, such as a "
                "positive scale or a simplex that sums to one. Choose a point inside the parameter space."
            )
    for name, sums in first.checks.items():
        lost = np.mean([other.checks[name].lost for other in rounds])
        if sums.irregular:
            raise ModelError(
                f"Site {name!r} has infinite information at this point: its support depends on a parameter, "
                "and its density vanishes too slowly there (GEV: concentration <= -0.5)."
            )
        if not (lost <= 1e-4 * sums.count and np.isfinite(sums.squares).all()):
            raise ModelError(
                f"The log-likelihood of site {name!r} has no finite gradient at this point. "
                "Choose a point inside the parameter space, away from its edge."
            )


def _require_zero_scores(rounds: list[Round]) -> None:
    """Catches what no trace shows: a custom distribution with a moving support, or with a wrong sampler."""
    for name, first in rounds[0].checks.items():
        scores = np.array([result.checks[name].score for result in rounds])
        spread = np.sqrt(first.count * np.mean([result.checks[name].squares for result in rounds], axis=0))
        if (np.abs(scores.mean(0)) > 0.05 * spread + 10 * scores.std(0) / np.sqrt(len(rounds))).any():
            raise ModelError(
                f"The score of site {name!r} does not have mean zero, so the Cramér-Rao bound does not hold. "
                "Either its support depends on a parameter, or its sample and log_prob disagree."
            )


def _inverse(fisher: np.ndarray, result: Round, targets: Shapes) -> np.ndarray:
    """The inverse information, on the directions that the data inform. The targets must lie among them."""
    scale = np.sqrt(np.diagonal(fisher))
    scale = np.where(scale > 0, scale, 1.0)
    eigenvalues, vectors = np.linalg.eigh(fisher / np.outer(scale, scale))
    informed = eigenvalues > 1e-13 * max(eigenvalues[-1], 1) * len(fisher) ** 0.5
    if not informed.all():
        # An array of nuisance parameters that the data cannot tell apart is how random effects look.
        targets = {
            **targets,
            **{name: (len(s),) for name, s in result.jacobian.items() if len(s) > 1 and name not in targets},
        }
        slopes = np.concatenate([result.jacobian[name] for name in targets]) / scale
        blind = np.linalg.norm(slopes @ vectors[:, ~informed], axis=1) > 1e-6 * np.linalg.norm(slopes, axis=1)
        if blind.any():
            names = np.array(entry_names(targets))[blind].tolist()
            listed = ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if names[8:] else "")
            raise ModelError(
                f"The Fisher information is singular at this point: the data do not identify {listed}. "
                "Fix or remove redundant parameters, integrate out any random effects, or name identified "
                "quantities with @ts.simulator(targets=[...])."
            )
    root = vectors[:, informed] / np.sqrt(eigenvalues[informed]) / scale[:, None]
    return root @ root.T


def _combine(rounds: list[Round], targets: Shapes) -> Average:
    _require_possible(rounds)
    first, each = rounds[0], np.array([result.fisher for result in rounds])
    slopes = np.concatenate([first.jacobian[name] for name in targets])
    influence = slopes @ _inverse(each.mean(0), first, targets)
    linearised = ((influence @ each) * influence).sum(-1)
    error = linearised.std(0) / np.sqrt(max(len(each) - 1, 1))
    return Average(each.mean(0), first.jacobian, influence @ slopes.T, error)


def _updated(mean: Round, new: Round, count: int) -> Round:
    """The mean of ``count`` rounds, from the last of them and the mean of the others."""
    fisher, checks = jax.tree.map(lambda old, last: old + (last - old) / count, mean[:2], new[:2])
    return mean._replace(fisher=fisher, checks=checks)


def _covers_the_support(rounds: list[Round], tolerance: float) -> bool:
    """Rounds that all miss a narrow peak agree with each other, but their weights fall short."""
    return all(
        abs(np.mean([result.checks[name].weight for result in rounds]) - sums.count)
        <= 2 * tolerance * sums.count
        for name, sums in rounds[0].checks.items()
    )


def average(
    problem: Problem, inputs: Any, point: Values, rng: np.random.Generator, tolerance: float | None
) -> Average:
    """The bound at ``point`` to a relative standard error of ``tolerance``; for None, from one round."""
    names, targets = [site.name for site in continuous_parameters(problem.program)], bounded_targets(problem)
    if missing := [name for name in names if name not in point]:
        raise ModelError(
            f"at= has no value for the latent sites {missing}. Give a value for each parameter. If they are "
            "random effects, the bound needs the marginal likelihood: integrate them out in the model."
        )
    if not targets:
        raise ModelError(f"No target among {list(problem.targets)} is a function of the parameters alone.")
    point = {name: np.asarray(point[name], float) for name in names}

    task = RoundTask(problem.program, tuple(targets))

    def evaluate(words: np.ndarray) -> Round:
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, one_round(task, inputs, point, words))

    seeds = key_words(rng, _REPLICATES)
    rounds = [evaluate(seeds[0])]
    if any(sums.unresolved > 1e-8 * sums.count for sums in rounds[0].checks.values()):
        task = task._replace(with_ends=True)
        rounds = [evaluate(seeds[0])]
    if tolerance is None or not any(sums.inexact for sums in rounds[0].checks.values()):
        return _combine(rounds, targets)
    rounds += map(evaluate, seeds[1:])
    done = 1
    while True:
        result = _combine(rounds, targets)
        _require_zero_scores(rounds)
        precise = (result.error <= tolerance * np.diagonal(result.covariance)).all()
        if done >= _MAX_ROUNDS or (precise and _covers_the_support(rounds, tolerance)):
            return result._replace(error=np.hypot(result.error, _SHARED_ERROR * np.diag(result.covariance)))
        # The first word shifts the nodes. Putting the new ones midway between the old halves each replicate's
        # grid, which gains far more than as many independent rounds would.
        offsets = np.outer((2 * np.arange(done) + 1) * 2**31 // done, [1, 0]).astype(np.uint32)
        for i, words in enumerate(seeds):
            for count, offset in enumerate(offsets, start=done + 1):
                rounds[i] = _updated(rounds[i], evaluate(words + offset), count)
        done *= 2
