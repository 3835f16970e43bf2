"""The Posterior that an estimator returns: equally weighted draws, which need no model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ts_ppl._core.domain import Domain
from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import Shapes, entry_names, unflatten
from ts_ppl.model.requirements import posterior_method
from ts_ppl.results.display import Printout
from ts_ppl.results.posterior import Posterior
from ts_ppl.results.sample import Sample, angle_centres, gathered_angles, with_holes

if TYPE_CHECKING:
    import xarray as xr

METHOD = "amortised"
_MOST_VALUES = 64


@dataclass(frozen=True, eq=False)
class _DrawnSample(Sample):
    """It has no likelihood to ask for its data, so it holds those of the batch, with each site's mask."""

    data: Mapping[str, tuple[Any, np.ndarray | bool]] = field(default_factory=dict)

    def observed(self) -> dict[str, np.ndarray]:
        return {
            site: with_holes(np.asarray(sets[self.member]), mask) for site, (sets, mask) in self.data.items()
        }


class Drawn(NamedTuple):
    """``values`` (data sets, draws, entries) and held-out ``coverage`` are NaN for an invalid data set."""

    values: np.ndarray
    coverage: np.ndarray
    reasons: dict[int, str]
    invalid: dict[int, str]


@dataclass(frozen=True, eq=False, repr=False)
class AmortisedPosterior(Posterior):
    """``problem`` is None if the estimator was given bare data.

    ``diagnostics`` holds ``coverage``: how often 90% joint regions held the truth, on held-out simulations
    like these data.
    """

    values: np.ndarray  # (data sets, draws, entries)
    site_shapes: dict[str, tuple[int, ...]]
    site_domains: dict[str, Domain]

    @classmethod
    def of(
        cls, drawn: Drawn, sites: tuple[Shapes, dict[str, Domain]], problem: Any, labels: Any, data: Any
    ) -> "AmortisedPosterior":
        """``data`` holds, by site, the data sets and their mask."""
        (shapes, domains), count = sites, drawn.values.shape[1]
        centres, weights = angle_centres(domains, shapes), np.broadcast_to(1 / count, count)
        no_likelihood: Any = None

        def sample(row: int) -> Sample:
            values = gathered_angles(drawn.values[row], weights, centres) if centres else drawn.values[row]
            checks = {"coverage": float(drawn.coverage[row])}, drawn.reasons.get(row, "")
            return _DrawnSample(
                no_likelihood, row, METHOD, values[:, :0], values, weights, count, *checks, data=data
            )

        samples = {row: sample(row) for row in range(len(drawn.values)) if row not in drawn.invalid}
        return cls(problem, labels, samples, drawn.invalid, drawn.values, dict(shapes), domains)

    @property
    def shapes(self) -> Shapes:
        return self.site_shapes

    @property
    def domains(self) -> dict[str, Domain]:
        return self.site_domains

    @property
    def num_draws(self) -> int:
        return self.values.shape[1]

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """Equally weighted draws, ``(num_draws, *site shape)``."""
        return unflatten(self.values[0] if self.labels is None else self.values, self.shapes)

    def probabilities(self, site: str) -> pd.Series | pd.DataFrame:
        """The probability of each value of a discrete site.

        A Series by value; or a column for each value, with a row for each data set and entry if there are
        several.
        """
        if site not in self.shapes:
            raise ValueError(f"There is no parameter {site!r}. Choose from {list(self.shapes)}.")
        draws = unflatten(self.values, self.shapes)[site].reshape(*self.values.shape[:2], -1)
        values = np.unique(draws[list(self.samples)])
        whole = (values == values.round()).all()
        if not whole and len(values) > min(_MOST_VALUES, self.num_draws // 2):
            raise ValueError(f"Site {site!r} is not discrete. Take the mean of a condition on its draws.")
        shares = np.stack([(draws == value).mean(1) for value in values], -1)
        shares[list(self.invalid)] = np.nan
        columns = pd.Index(values.astype(int) if whole else values, name=site)
        if self.labels is None and not self.shapes[site]:
            return pd.Series(shares[0, 0], columns, name="probability")
        entries = pd.Index(entry_names({site: self.shapes[site]}), name="parameter")
        tables = {name: pd.DataFrame(shares[:, j], self.labels, columns) for j, name in enumerate(entries)}
        table = pd.concat(tables, names=["parameter"]) if self.shapes[site] else tables[site]
        return table.droplevel(1) if self.labels is None else table

    def to_datatree(self, *, log_likelihood: bool = False, log_prior: bool | None = None) -> "xr.DataTree":
        if log_likelihood or log_prior:
            instead = self.problem and posterior_method(self.problem)
            raise ModelError(
                "An amortised posterior evaluates neither the likelihood nor the prior. Leave out "
                f"log_likelihood= and log_prior={f', or use {instead}' if instead else ''}."
            )
        return super().to_datatree()

    def _printout(self) -> Printout:
        printout = super()._printout()
        indicators = [
            name for name, domain in self.domains.items() if domain.discrete and not self.shapes[name]
        ]
        tables = {name: self.probabilities(name) for name in indicators if self.labels is None}
        facts = {
            name: ", ".join(f"P({value}) = {share:.3f}" for value, share in table.items())
            for name, table in tables.items()
            if len(table) <= 8
        }
        return Printout(printout.heading, printout.table, facts)
