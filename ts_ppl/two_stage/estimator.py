"""A trained Two-Stage estimator as the user holds it, and ``load``."""

import warnings
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import DataError, ModelError, ReliabilityWarning
from ts_ppl._core.labels import entry_names
from ts_ppl._core.limits import require_count
from ts_ppl._core.seeds import Seed, entropy, generator
from ts_ppl._core.threads import single_blas
from ts_ppl._jax.frozen import FrozenFunction
from ts_ppl.batching.batch import Batch, warn_invalid
from ts_ppl.losses import Loss
from ts_ppl.model.problem import Problem
from ts_ppl.results.amortised import AmortisedPosterior
from ts_ppl.results.display import Printable, Printout
from ts_ppl.results.estimate import Estimate
from ts_ppl.simulation.runner import Runner
from ts_ppl.storage.tree import UnstorableError
from ts_ppl.two_stage.data_sets import read_many, read_one
from ts_ppl.two_stage.joint.posterior import as_posterior, checked_draws, draw_many, require_joint
from ts_ppl.two_stage.joint.rounds import Rounds
from ts_ppl.two_stage.refinement import near_data, refined_stages, round_size
from ts_ppl.two_stage.saving.registry import FORMAT
from ts_ppl.two_stage.saving.user_code import with_code, without_code
from ts_ppl.two_stage.sources import ModelSource, SimulationPlan
from ts_ppl.two_stage.stages import TrainedStages

_REFINED = "Refined Two-Stage"


@dataclass(frozen=True, eq=False, repr=False)
class Estimator(TrainedStages, Printable):
    """Made by ``ts.train``. ``print(estimator)`` tells what was chosen and how well it learned.

    Attributes:
        training: ``simulations`` used, how many were ``dropped`` as not finite, ``seconds`` and ``risk``.
        frozen_loss: A ``loss`` function as it was at training.
    """

    frozen_loss: FrozenFunction | None = None

    @classmethod
    def of(cls, stages: TrainedStages) -> "Estimator":
        if not isinstance(stages.loss, FrozenFunction):
            return cls(**vars(stages))
        return cls(**vars(replace(stages, loss=stages.loss.function)), frozen_loss=stages.loss)

    def _stages(self) -> TrainedStages:
        """The inverse of ``of``, unless one of the user's functions has changed."""
        self._verify_functions()
        if self.frozen_loss:
            self.frozen_loss.verify()
        stages = TrainedStages(*(getattr(self, field.name) for field in fields(TrainedStages)))
        return replace(stages, loss=self.frozen_loss or self.loss)

    @property
    def validation(self) -> pd.DataFrame:
        """Errors on held-out simulations. ``shrinkage`` is the median error over the prior's own, so that 1
        means that nothing was learned. Where most of the prior is one value, mean errors stand in."""
        return pd.DataFrame(self.held_out, index=pd.Index(entry_names(self.support.shapes), name="parameter"))

    @property
    def least_favourable(self) -> dict[str, pd.DataFrame]:
        """For each parameter of a minimax estimator, the prior that makes it hardest to estimate: a row for
        each point, with the values of all parameters and the ``probability``, largest first."""
        names = entry_names(self.support.shapes)
        return {
            name: pd.DataFrame(points[np.argsort(-points[:, -1])], columns=[*names, "probability"])
            for name, points in zip(names, self._minimax("least favourable"), strict=True)
        }

    @property
    def worst_case(self) -> pd.DataFrame:
        """For each parameter of a minimax estimator: its worst ``risk`` on the training simulations, that of
        the ``bayes rule`` it started from, and the range from ``low`` to ``high`` that they cover."""
        return pd.DataFrame(self._minimax("worst case"), index=self.validation.index)

    def _minimax(self, detail: str) -> Any:
        if detail not in self.rule.details:
            raise AttributeError(f"A Bayes estimator records no {detail} figures. Train with risk='minimax'.")
        return self.rule.details[detail]

    def estimate(self, data: Any) -> Estimate:
        """Estimate from one data set: a ``Problem``, ``{site: values}``, or the bare values.

        Raises ``DataError`` for data that the estimator cannot take, and warns if they are atypical.
        """
        result = self.quietly(data)
        if result.status == "atypical":
            warnings.warn(f"{result.reasons[0]} The estimate may be wrong.", ReliabilityWarning, stacklevel=2)
        return result

    def quietly(self, data: Any) -> Estimate:
        """``estimate`` without the warning."""
        result = self._apply(read_one(self.reader, data), single=True)[0]
        if result.status == "invalid":
            raise DataError(result.reasons[0])
        return result

    def estimate_many(self, data: Any) -> Estimate:
        """Estimate from many data sets, with a leading axis on every result.

        ``data`` is a ``Batch``, a stacked array, ``{site: stacked array}``, a pandas group-by, or a list or
        mapping of what ``estimate`` takes. Unusable data sets get the status ``"invalid"``, NaN results and
        one warning. Atypical ones bring a warning if they are more, or further out, than chance explains.
        """
        sets = read_many(self.reader, data)
        result, excess = self._apply(sets, single=False)
        warn_invalid(
            {i: why for i, why in result.reasons.items() if result.status[i] == "invalid"}, sets.labels, 3
        )
        atypical, expected = int((excess > 1).sum()), len(excess) * self.typicality.false_alarm
        if excess.max() > 4 * max(expected, 1) or _beyond_chance(atypical, expected):
            worst = int(excess.argmax())
            warnings.warn(
                f"{atypical} of {len(excess)} data sets are atypical, "
                f"where chance would give {expected:.2g}. "
                f"The worst is {sets.labels[worst : worst + 1].tolist()[0]!r}. {result.reasons[worst]}",
                ReliabilityWarning,
                stacklevel=2,
            )
        return result

    def posterior(
        self,
        data: Any,
        *,
        num_draws: int = 4000,
        num_simulations: int = 0,
        seed: Seed = 0,
        executor: Any = None,
        cache: str | PathLike[str] | None = None,
    ) -> AmortisedPosterior:
        """Draws from the joint posterior of one data set, for an estimator from ``ts.train(joint=True)``.

        Args:
            data: What ``estimate`` takes; a ``Problem`` if there are to be more simulations.
            num_simulations: So many more are spent in rounds near these data. The estimator stays as it is.
            executor, cache: For those simulations, as in ``ts.train``.
        """
        require_joint(self)
        require_count("num_draws", num_draws, 2)
        require_count("num_simulations", num_simulations, 0)
        sets, count = read_one(self.reader, data), checked_draws(self, 1, num_draws)
        if num_simulations:
            source = self._source(data, "num_simulations=", seed, Runner.of(executor, cache, None))
            with single_blas(), np.errstate(all="ignore"):
                drawn = Rounds(self, source, sets).draws(num_simulations, count)
        elif executor or cache:
            raise ValueError("executor= and cache= serve further simulations. Give num_simulations= too.")
        else:
            drawn = draw_many(self, sets, count, generator(seed))
        if drawn.invalid:
            raise DataError(drawn.invalid[0])
        if drawn.reasons:
            warnings.warn(f"The result is not reliable. {drawn.reasons[0]}", ReliabilityWarning, stacklevel=2)
        return as_posterior(self, drawn, data if isinstance(data, Problem) else None, sets, single=True)

    def posterior_many(
        self, data: Any, *, num_draws: int | None = None, seed: Seed = 0
    ) -> AmortisedPosterior:
        """``posterior`` for what ``estimate_many`` takes, with draws of shape (data sets, draws, ...).

        By default each data set gets 1,000 draws, or down to 128 where those would fill over 256 MB.
        """
        require_joint(self)
        sets = read_many(self.reader, data)
        drawn = draw_many(self, sets, checked_draws(self, len(sets.labels), num_draws), generator(seed))
        warn_invalid(drawn.invalid, sets.labels, stacklevel=3)
        if _beyond_chance(len(drawn.reasons), len(sets.labels) * self.typicality.false_alarm):
            first = min(drawn.reasons)
            warnings.warn(
                f"{len(drawn.reasons)} of {len(sets.labels)} results are not reliable. "
                f"The first is {sets.labels[first : first + 1].tolist()[0]!r}. {drawn.reasons[first]}",
                ReliabilityWarning,
                stacklevel=2,
            )
        return as_posterior(
            self, drawn, data.problem if isinstance(data, Batch) else None, sets, single=False
        )

    def usual_simulations(self, problem: Problem) -> int:
        """How many simulations ``ts.posterior`` and ``refine`` spend near these data by default."""
        source = self._source(problem, "usual_simulations", 0, Runner())
        return 2 * round_size(source, near_data(self, source)[0])

    def _source(self, problem: Any, purpose: str, seed: Seed, runner: Runner) -> ModelSource:
        if not isinstance(problem, Problem):
            raise TypeError(
                f"{purpose} simulates the model, so it takes model.bind(...), not {type(problem).__name__}."
            )
        return ModelSource(problem, SimulationPlan(entropy(seed), sizes=self.reader.sizes, runner=runner))

    def refine(
        self,
        problem: Problem,
        *,
        seed: Seed = 0,
        num_simulations: int | None = None,
        executor: Any = None,
        cache: str | PathLike[str] | None = None,
    ) -> Estimate:
        """Estimate for one data set after rounds of simulation near it. It needs no likelihood.

        ``num_simulations`` is the number in each round. The intervals are calibrated on the last round.
        A joint estimator spends twice that number in the rounds of ``posterior``, and minimises its loss over
        the draws. ``executor`` and ``cache`` serve the simulations, as in ``ts.train``.
        """
        source = self._source(problem, "refine", seed, Runner.of(executor, cache, None))
        start, stages = self.quietly(problem), self._stages()
        if self.joint is None:
            with single_blas():
                local = refined_stages(stages, source, start, num_simulations)
            return replace(Estimator.of(local).estimate(problem), method=_REFINED)
        if num_simulations is not None:
            require_count("num_simulations", num_simulations, 200)
        total = 2 * num_simulations if num_simulations else self.usual_simulations(problem)
        fit = self.posterior(
            problem, num_draws=20_000, num_simulations=total, seed=seed, executor=executor, cache=cache
        )
        status, reasons = ("ok", {}) if fit.reliable else ("atypical", {0: fit.reason})
        return Estimate(fit.minimize(self.loss), fit.sd, status, _REFINED, fit.interval, None, reasons)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the estimator to one file, which ``ts.load`` reads. If that fails, an older file stays.

        The file holds no recorded pair and none of the bound data, only what was fitted to them, such as the
        range of each summary. It does hold a fixed design: a basis of the covariates, the mask, and any known
        errors or censoring limits, row by row.
        """
        try:
            FORMAT.save(Path(path), without_code(self._stages()))
        except UnstorableError as failure:
            raise ModelError(
                f"The estimator cannot be saved without pickle: it holds {failure}. Keep settings and fitted "
                "values as numbers, text and arrays, and use a second stage from ts.regressors."
            ) from failure

    def _printout(self) -> Printout:
        record, reader = self.training, self.reader
        dropped = f", {record['dropped']:,} dropped as not finite" if record["dropped"] else ""
        loss = getattr(self.loss, "__name__", None) or repr(self.loss).removesuffix("()")
        facts = {"data": ", ".join(f"{site} {reader.takes(site)}" for site in list(reader.shapes)[:6])}
        if record["nuisance"]:
            facts["nuisance"] = f"{', '.join(record['nuisance'])} (name in targets= to estimate)"
        facts |= {
            "first stage": self.first_stage.description,
            "second stage": self.rule.description,
            **{local.description: local.rule.description for local in self.local_fits},
            **({"joint posterior": self.joint.description} if self.joint else {}),
            "objective": f"{record['risk']} risk, {loss} loss",
            "training": f"{record['simulations']:,} simulations{dropped}, {record['seconds']:.1f} s",
            "atypical": f"flags about {self.typicality.false_alarm:.1%} of the model's own data",
        }
        return Printout("Two-Stage estimator", self.validation, facts, "Errors on held-out simulations", 3)


def _beyond_chance(count: int, expected: float) -> bool:
    return bool(count > 3 * expected + 4 * expected**0.5)


def load(
    path: str | PathLike[str],
    *,
    summary: Any = None,
    features: Any = None,
    problem: Problem | None = None,
    loss: Loss | None = None,
) -> Estimator:
    """The estimator that ``estimator.save(path)`` wrote. Nothing in the file is imported or run.

    A file holds no code, so pass any of your own that the estimator uses. It is checked against stored
    outputs, and a ``ModelError`` says what is missing or wrong. A damaged, foreign or newer file raises
    ``DataError``.

    Args:
        summary: Your summary functions or objects, as ``ts.train`` took them.
        features: Your feature functions or maps, as ``ts.regressors.Linear`` took them.
        problem: For the ``Score`` summary: the model, bound to any data of the same design.
        loss: Your loss function. Only ``refine`` needs it.
    """
    if problem is not None and not isinstance(problem, Problem):
        raise TypeError(f"problem= takes model.bind(...), not {type(problem).__name__}.")
    code = {"summary": summary, "features": features, "problem": problem, "loss": loss}
    return Estimator.of(with_code(FORMAT.load(Path(path)), code))
