"""A trained Two-Stage estimator."""

import warnings
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.errors import DataError, FitError, ReliabilityWarning
from ts_ppl._core.labels import entry_names, flatten, unflatten
from ts_ppl._core.seeds import Seed
from ts_ppl.batching.batch import Batch, warn_invalid
from ts_ppl.losses import Loss
from ts_ppl.model.problem import Problem
from ts_ppl.regressors.base import Rule, Task, pieces
from ts_ppl.results.estimate import Estimate, Intervals
from ts_ppl.two_stage.application import apply
from ts_ppl.two_stage.batches import read_batch
from ts_ppl.two_stage.calibration import Calibration
from ts_ppl.two_stage.data_sets import DataSets
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.probes import Probes
from ts_ppl.two_stage.reader import Reader
from ts_ppl.two_stage.support import Support
from ts_ppl.two_stage.typicality import Typicality


@dataclass(frozen=True, eq=False, repr=False)
class Estimator:
    """Made by ``ts.train``. ``print(estimator)`` tells what was chosen and how well it learned.

    Attributes:
        training: ``simulations`` used, how many were ``dropped`` as not finite, ``seconds`` and ``risk``.
    """

    reader: Reader
    first_stage: FirstStage
    rule: Rule
    support: Support
    calibration: Calibration
    typicality: Typicality
    loss: Loss
    held_out: dict[str, np.ndarray]
    training: dict[str, Any] = field(default_factory=dict)
    probes: Probes | None = None

    @classmethod
    def calibrated(
        cls,
        reader: Reader,
        first_stage: FirstStage,
        names: list[str],
        rule: Rule,
        task: Task,
        support: Support,
        false_alarm: float,
    ) -> "Estimator":
        core, task = task.training.inputs.core, task.limited(16_000)
        held = task.held_out
        guess, held_guess = rule.predict(task.training.inputs), rule.predict(held.inputs)
        if not all(np.isfinite(part).all() for part in held_guess):
            raise FitError(
                "The second stage gives NaN or infinite estimates on held-out simulations. The simulated "
                "values span too many orders of magnitude: narrow the priors, or model the logs."
            )
        errors = np.abs(
            flatten(support.project(held_guess.point, held_guess.scale), support.shapes) - held.targets
        )
        spread = np.abs(held.targets - np.median(held.targets, axis=0))
        scores = {
            "rmse": np.sqrt(held.mean(errors**2)),
            "prior sd": np.sqrt(held.mean((held.targets - held.mean(held.targets)) ** 2)),
            "median error": np.median(errors, axis=0),
            "shrinkage": np.median(errors, axis=0) / np.maximum(np.median(spread, axis=0), 1e-300),
        }
        calibration = Calibration.fit(rule, task, guess, held_guess)
        typicality = Typicality.fit(rule, task, guess, held_guess, core, names, false_alarm)
        return cls(reader, first_stage, rule, support, calibration, typicality, task.loss, scores)

    @property
    def validation(self) -> pd.DataFrame:
        """Errors on held-out simulations. ``shrinkage`` is the median error over the prior's own, so that 1
        means that nothing was learned."""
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
        columns = {site: values[None] for site, values in self.reader.one(data).items()}
        result = self._apply(DataSets(pd.RangeIndex(1), columns, {}), single=True)[0]
        if result.status == "invalid":
            raise DataError(result.reasons[0])
        return result

    def estimate_many(self, data: Any) -> Estimate:
        """Estimate from many data sets, with a leading axis on every result.

        ``data`` is a ``Batch``, a stacked array, ``{site: stacked array}``, a pandas group-by, or a list or
        mapping of what ``estimate`` takes. Unusable data sets get the status ``"invalid"``, NaN results and
        one warning. Atypical ones bring a warning if they are more, or further out, than chance explains.
        """
        sets = read_batch(self.reader, data) if isinstance(data, Batch) else self.reader.many(data)
        result, excess = self._apply(sets, single=False)
        warn_invalid(
            {i: why for i, why in result.reasons.items() if result.status[i] == "invalid"}, sets.labels
        )
        atypical, expected = int((excess > 1).sum()), len(excess) * self.typicality.false_alarm
        if excess.max() > 4 * max(expected, 1) or atypical > 3 * expected + 4 * expected**0.5:
            worst = int(excess.argmax())
            warnings.warn(
                f"{atypical} of {len(excess)} data sets are atypical, "
                f"where chance would give {expected:.2g}. "
                f"The worst is {sets.labels[worst : worst + 1].tolist()[0]!r}. {result.reasons[worst]}",
                ReliabilityWarning,
                stacklevel=2,
            )
        return result

    def refine(
        self, problem: Problem, *, seed: Seed = 0, num_simulations: int | None = None, executor: Any = None
    ) -> Estimate:
        """Estimate for one data set after rounds of simulation near it. It needs no likelihood.

        ``num_simulations`` is the number in each round. The intervals are calibrated on the last round.
        ``executor`` runs the simulations, as in ``ts.train``.
        """
        from ts_ppl.two_stage.refinement import refine

        return refine(self, problem, seed, num_simulations, executor)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the estimator to one file, which ``ts.load`` reads."""
        from ts_ppl.two_stage.saving.files import save

        save(self, path)

    def _apply(self, sets: DataSets, single: bool) -> tuple[Estimate, np.ndarray]:
        guess, excess, atypical, invalid = apply(self, sets)
        shapes = self.support.shapes

        def by_site(flat: np.ndarray) -> dict[str, np.ndarray]:
            return {
                name: values[()] for name, values in unflatten(flat[0] if single else flat, shapes).items()
            }

        def limits(prob: float) -> Intervals:
            ends = np.empty((2, *guess.centre.shape))
            with np.errstate(all="ignore"):
                for rows in pieces(len(excess)):
                    ends[:, rows] = self.calibration.limits(guess.take(rows), prob)
            low, high = (by_site(self.support.clip(end)) for end in ends)
            return {name: (low[name], high[name]) for name in shapes}

        status: Any = np.where(excess > 1, "atypical", "ok")
        status[list(invalid)] = "invalid"
        point, sd = by_site(guess.point), by_site(guess.scale * self.calibration.spread)
        status, labels = (str(status[0]), None) if single else (status, sets.labels)
        reasons = dict(sorted((atypical | invalid).items()))
        return Estimate(point, sd, status, "Two-Stage", limits, labels, reasons), excess

    def _facts(self) -> dict[str, str]:
        record = self.training
        dropped = f", {record['dropped']:,} dropped as not finite" if record["dropped"] else ""
        loss = getattr(self.loss, "__name__", None) or repr(self.loss).removesuffix("()")
        return {
            "data": ", ".join(f"{site} {self.reader.takes(site)}" for site in list(self.reader.shapes)[:6]),
            **(
                {"nuisance": f"{', '.join(record['nuisance'])} (name in targets= to estimate)"}
                if record["nuisance"]
                else {}
            ),
            "first stage": self.first_stage.description,
            "second stage": self.rule.description,
            "objective": f"{record['risk']} risk, {loss} loss",
            "training": f"{record['simulations']:,} simulations{dropped}, {record['seconds']:.1f} s",
            "atypical": f"flags about {self.typicality.false_alarm:.1%} of the model's own data",
        }

    def __repr__(self) -> str:
        facts = "".join(f"  {key:<13} {value}\n" for key, value in self._facts().items())
        table = self.validation.to_string(float_format="{:.3g}".format, max_rows=20)
        return f"Two-Stage estimator\n{facts}Errors on held-out simulations\n{table}"

    def _repr_html_(self) -> str:
        facts = "".join(f"<li>{key}: {escape(value)}</li>" for key, value in self._facts().items())
        table = self.validation.to_html(float_format="{:.3g}".format, max_rows=20)
        return (
            f"<p><b>Two-Stage estimator</b></p><ul>{facts}</ul><p>Errors on held-out simulations</p>{table}"
        )
