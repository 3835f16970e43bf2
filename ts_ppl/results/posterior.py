"""A posterior as weighted draws, with its estimates and tables."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ts_ppl import losses
from ts_ppl._core.domain import Domain
from ts_ppl._core.labels import Shapes, unflatten
from ts_ppl._core.limits import require_probability
from ts_ppl._core.seeds import Seed, generator
from ts_ppl.model.problem import Problem
from ts_ppl.results.display import Printable, Printout, parameter_table
from ts_ppl.results.estimate import Intervals
from ts_ppl.results.sample import Sample, target_domains, target_shapes

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Printable):
    """The posterior of a problem's targets, as weighted draws.

    Estimates are dicts of arrays in each site's shape. For a batch everything gains a leading axis, in
    the order of ``labels``, and a data set that could not be used has NaN results.
    """

    problem: Problem
    labels: pd.Index | None
    samples: dict[int, Sample]  # by position in the batch
    invalid: dict[int, str]

    @property
    def shapes(self) -> Shapes:
        """Of the sites that are reported."""
        return target_shapes(self.problem)

    @property
    def domains(self) -> dict[str, Domain]:
        return target_domains(self.problem)

    def _each(self, read: Callable[[Sample], Any], missing: Any) -> Any:
        if self.labels is None:
            return read(self.samples[0])
        return np.array(
            [read(self.samples[i]) if i in self.samples else missing for i in range(len(self.labels))]
        )

    def _by_site(self, read: Callable[[Sample], np.ndarray], *leading: int) -> dict[str, np.ndarray]:
        entries = sum(map(math.prod, self.shapes.values()))
        return unflatten(self._each(read, np.full((*leading, entries), np.nan)), self.shapes)

    def _quantiles(self, *levels: float) -> list[dict[str, np.ndarray]]:
        stacked = self._by_site(lambda sample: sample.quantiles(list(levels)), len(levels))
        axis = int(self.labels is not None)
        return [
            {name: np.asarray(each.take(i, axis)) for name, each in stacked.items()}
            for i in range(len(levels))
        ]

    @cached_property
    def mmse(self) -> dict[str, np.ndarray]:
        """The posterior mean, which has the least mean squared error."""
        return self._by_site(lambda sample: sample.moments.mean)

    @cached_property
    def mmae(self) -> dict[str, np.ndarray]:
        """The posterior median of each entry, which has the least mean absolute error."""
        return self.quantile(0.5)

    @cached_property
    def sd(self) -> dict[str, np.ndarray]:
        return self._by_site(lambda sample: sample.moments.sd)

    @cached_property
    def heavy_tailed(self) -> dict[str, np.ndarray]:
        """For each entry: do the mean and the sd rest on a far tail? The true ones may be far larger."""
        return {name: marks == 1 for name, marks in self._by_site(lambda s: s.moments.heavy_tailed).items()}

    @cached_property
    def ess(self) -> Any:
        """The number of independent draws that the sample is worth; the least over the parameters."""
        return self._each(lambda sample: float(sample.ess), np.nan)

    @cached_property
    def reliable(self) -> Any:
        """Did every diagnostic pass? If not, ``reason`` tells why."""
        return self._each(lambda sample: not sample.reason, False)

    @cached_property
    def reason(self) -> Any:
        """Why the result is not reliable, in plain words; empty if it is."""
        if self.labels is None:
            return self.samples[0].reason
        reasons = [self.invalid.get(i) or self.samples[i].reason for i in range(len(self.labels))]
        return np.array(reasons, dtype=object)

    @cached_property
    def method(self) -> Any:
        """The method used: ``"weighted"``, ``"NUTS"`` or ``"amortised"``; in a batch also ``"invalid"``."""
        return self._each(lambda sample: sample.method, "invalid")

    @cached_property
    def diagnostics(self) -> dict[str, Any]:
        """The diagnostics of the method used. In a batch those of another method are NaN.

        Weights have ``pareto_k`` and ``largest_weight``. NUTS has ``r_hat``, ``ess_tail``, ``divergences``,
        ``bfmi`` and ``target_accept_prob``. ``modes`` counts the modes found that have at least a thousandth
        of the heaviest one's mass.
        """
        names = dict.fromkeys(name for sample in self.samples.values() for name in sample.diagnostics)
        return {n: self._each(lambda s, n=n: s.diagnostics.get(n, np.nan), np.nan) for n in names}  # type: ignore[misc]

    @property
    def num_draws(self) -> int:
        return max((len(sample.weights) for sample in self.samples.values()), default=0)

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """The draws, ``(num_draws, *site shape)``. Use them with ``weights``, or take ``to_datatree()``."""
        count = self.num_draws
        return self._by_site(lambda s: np.pad(s.values, ((0, count - len(s.values)), (0, 0)), "edge"), count)

    @cached_property
    def weights(self) -> np.ndarray:
        """The draws' weights, ``(num_draws,)``, which sum to one. In a batch, zeros pad shorter samples."""
        count = self.num_draws
        return self._each(lambda s: np.pad(s.weights, (0, count - len(s.weights))), np.full(count, np.nan))

    def quantile(self, level: float) -> dict[str, np.ndarray]:
        """The weighted quantile of each entry."""
        require_probability("level", level)
        return self._quantiles(level)[0]

    def interval(self, prob: float = 0.9) -> Intervals:
        """The equal-tailed credible interval ``(low, high)`` of each parameter."""
        require_probability("prob", prob)
        low, high = self._quantiles((1 - prob) / 2, (1 + prob) / 2)
        return {name: (low[name], high[name]) for name in low}

    def minimize(
        self, loss: str | losses.Loss, *, batch_size: int | None = None, steps: int = 1000, seed: Seed = 0
    ) -> dict[str, np.ndarray]:
        """The estimate with the least posterior mean of ``loss``.

        Args:
            loss: ``"squared"``, ``"absolute"``, an object from ``ts.losses``, or a JAX function
                ``loss(estimate, truth) -> scalar`` of two dicts of parameters, which may couple them.
            batch_size: Take stochastic gradient steps on this many draws each, not full-batch steps.
            steps: The number of gradient steps.
            seed: For the stochastic steps.
        """
        from ts_ppl.results.decision import Decision

        loss = losses.resolve(loss)
        if isinstance(loss, losses.Squared):
            return self.mmse
        if isinstance(loss, losses.Quantile):
            return self.quantile(loss.level)
        decision, rng = Decision(self.shapes, self.domains, loss, batch_size, steps), generator(seed)
        return self._by_site(lambda sample: decision.best(sample, rng))

    def to_pandas(self, prob: float = 0.9) -> pd.DataFrame:
        """A row per parameter for one data set. For many, a row per data set and a column per parameter."""
        require_probability("prob", prob)
        median, low, high = self._quantiles(0.5, (1 - prob) / 2, (1 + prob) / 2)
        statistics = {"mmse": self.mmse, "mmae": median, "sd": self.sd, "low": low, "high": high}
        return parameter_table(
            statistics, self.labels, ess=self.ess, reliable=self.reliable, method=self.method
        )

    def to_datatree(self, *, log_likelihood: bool = False, log_prior: bool | None = None) -> "xr.DataTree":
        """Equally weighted draws and the observed data, for ArviZ, with the model's plates as dimensions.

        ``log_likelihood=True`` adds each observation's log-likelihood at each draw, which LOO needs.
        ``log_prior``, which by default comes with it, adds each site's, for ``psense``. A batch gains the
        dimension ``dataset``.
        """
        from ts_ppl.results.datatree import Export

        return Export(self.problem, self.shapes, self.labels, self.samples).tree(log_likelihood, log_prior)

    def _heading(self) -> str:
        if self.labels is None:
            verdict = "Reliable." if self.reliable else f"Not reliable. {self.reason}"
            checks = ", ".join(f"{name} {value:.4g}" for name, value in self.diagnostics.items())
            return f"Posterior ({self.method}), with 90% intervals. {verdict}\ness {self.ess:,.0f}, {checks}"
        methods = ", ".join(
            f"{count:,} {name}" for name, count in pd.Series(self.method).value_counts().items()
        )
        return (
            f"Posteriors for {len(self.labels):,} data sets ({methods}), with 90% intervals. "
            f"{self.reliable.sum():,} are reliable."
        )

    def _printout(self) -> Printout:
        table = self.to_pandas()
        heading = self._heading()
        if heavy := [repr(name) for name, marks in self.heavy_tailed.items() if marks.any()]:
            heading += (
                f"\nThe mean and the sd of {', '.join(heavy)} rest on a heavy tail"
                f"{'' if self.labels is None else ' in some data sets'}. Use the median and the interval."
            )
        return Printout(heading, table.iloc[:, :-3] if self.labels is None else table)
