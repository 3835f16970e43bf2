"""The result of matching: parameters, verdicts and bootstrap intervals."""

import warnings
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ts_ppl._core import seeds
from ts_ppl._core.errors import ReliabilityWarning
from ts_ppl.matching import samples
from ts_ppl.matching.fitting import Fits, Fitter, Samples
from ts_ppl.matching.noise import Paired

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_RESAMPLES = 100_000


class Match:
    """What ``match`` found. From ``match_many`` every field gains a leading axis, one entry per problem.

    Attributes:
        params: The estimates, shaped like ``init``, as NumPy float64.
        status: ``"ok"``; ``"not converged"``; ``"mismatch"`` when the samples still differ at the best
            parameters found; or ``"unidentified"`` when some change of the parameters moves no sample.
        converged: Whether the optimiser reached a resting point.
        alike: Whether the transformed samples pass as a sample from the measurements' distribution.
        distance: The chi-squared distance that remains: near 0 for alike samples, about 4 for disjoint ones.
        p_value: The chance of so large a distance if the transform were right; it errs on the high side.
        labels: The problems' labels, or ``None`` for one problem. ``result[label]`` is that problem's match.
    """

    def __init__(
        self,
        fitter: Fitter,
        problems: list[Samples],
        fits: Fits,
        labels: list[Hashable] | None,
        columns: list[str] | None,
    ) -> None:
        self._fitter, self._problems, self._fits, self._columns = fitter, problems, fits, columns
        self._layout = fitter.generator.layout
        self._resamples: dict[tuple[int, int], np.ndarray] = {}
        self.labels = labels
        faults = [~fits.converged, ~fits.alike, ~fits.identified]
        self._status = np.select(faults, ["not converged", "mismatch", "unidentified"], "ok")
        self.params = self._layout.unflatten(self._own(fits.theta).copy())
        self.status, self.converged, self.alike, self.distance, self.p_value = (
            field.item() if labels is None else field
            for field in (self._status, fits.converged, fits.alike, fits.distance, fits.p_value)
        )

    def _own(self, rows: np.ndarray) -> np.ndarray:
        return rows[0] if self.labels is None else rows

    def __getitem__(self, label: Hashable) -> "Match":
        if self.labels is None or label not in self.labels:
            raise KeyError(f"No problem has the label {label!r}. The estimates are in .params.")
        row = self.labels.index(label)
        fits = Fits(*(field[row : row + 1] for field in self._fits))
        return Match(self._fitter, self._problems[row : row + 1], fits, None, self._columns)

    def __repr__(self) -> str:
        if self.labels is not None:
            return f"Match({len(self.labels)} problems, {(self._status == 'ok').sum()} ok)"
        pairs = [
            f"{name}={value:.6g}" for name, value in zip(self._layout.names, self._fits.theta[0], strict=True)
        ]
        shown = ", ".join(pairs) if len(pairs) <= 12 else f"{len(pairs)} parameters"
        return f"Match({shown}, status={self.status!r})"

    def _require_one(self, action: str) -> None:
        if self.labels is not None:
            raise ValueError(f"{action} needs one problem. Pick it first: result[label].{action}(...).")

    def transform(self, *inputs: Any) -> np.ndarray:
        """The fitted transform of new samples ``z``, or ``z, w`` if paired. No noise is added."""
        self._require_one("transform")
        arrays = [np.array(values, dtype=np.float64) for values in inputs]
        with jax.enable_x64(True):
            return np.asarray(self._fitter.generator.transform(*arrays, self.params))

    def bootstrap(self, num_resamples: int = 500, *, seed: seeds.Seed = 0) -> Any:
        """Estimates from resamples of every sample: a tree like ``params``, the resamples' axis first."""
        return self._layout.unflatten(self._resample(num_resamples, seed).copy())

    def interval(self, prob: float = 0.9, *, num_resamples: int = 500, seed: seeds.Seed = 0) -> Any:
        """Bootstrap percentile intervals: a tree like ``params`` with ``(low, high)`` for each leaf."""
        return self._layout.unflatten(self._bounds(prob, num_resamples, seed), tuple)

    def _bounds(self, prob: float, num_resamples: int, seed: seeds.Seed) -> np.ndarray:
        if not 0 < prob < 1:
            raise ValueError(f"prob must lie between 0 and 1, such as 0.9, not {prob!r}.")
        return np.quantile(self._resample(num_resamples, seed), [(1 - prob) / 2, (1 + prob) / 2], axis=0)

    def _resample(self, count: int, seed: seeds.Seed) -> np.ndarray:
        samples.check_count(count, "num_resamples", 2, MAX_RESAMPLES)
        key = count, int(seeds.generator(seed).integers(2**63))
        if key not in self._resamples:
            fitter = replace(self._fitter, generator=self._fitter.generator.for_many())
            fits = [
                fitter.fit(self._draw(problem, *key), theta, restarts=False)
                for problem, theta in zip(self._problems, self._fits.theta, strict=True)
            ]
            failed = max((~fit.converged).mean() for fit in fits)
            if failed > 0.05:
                warnings.warn(
                    f"{failed:.0%} of the bootstrap fits did not converge, so the intervals may be wrong. "
                    "Raise the method's max_steps, or use fewer parameters.",
                    ReliabilityWarning,
                    stacklevel=3,
                )
            self._resamples[key] = self._own(np.stack([fit.theta for fit in fits])).swapaxes(0, -2)
        return self._resamples[key]

    def _draw(self, problem: Samples, count: int, seed: int) -> Iterator[Samples]:
        rng = np.random.default_rng(seed)
        for _ in range(count):
            rows = [rng.integers(len(array), size=len(array)) for array in problem]
            if isinstance(self._fitter.generator.noise, Paired):
                rows[2] = rows[1]
            yield tuple(array[chosen] for array, chosen in zip(problem, rows, strict=True))

    def to_pandas(
        self, prob: float | None = None, *, num_resamples: int = 500, seed: seeds.Seed = 0
    ) -> "pd.DataFrame":
        """A row per problem and parameter, with ``estimate`` and ``status``; ``prob`` adds an interval."""
        import pandas as pd

        names = self._layout.names
        table: dict[str, Any] = {}
        if self.labels is not None:
            table["label"] = [label for label in self.labels for _ in names]
        table |= {"parameter": names * len(self._problems), "estimate": self._fits.theta.ravel()}
        if prob is not None:
            table["low"], table["high"] = self._bounds(prob, num_resamples, seed).reshape(2, -1)
        return pd.DataFrame(table | {"status": np.repeat(self._status, len(names))})

    def plot(self) -> "Figure":
        """The measurements against the transformed samples, at ``init`` and at the estimate."""
        from ts_ppl.matching.plots import before_and_after

        self._require_one("plot")
        problems = self._fitter.stack(self._problems)
        engine = problems.generator.engine(problems.inputs)
        before, after = (
            engine.values(1, theta[None], *problems.inputs)[0]
            for theta in (self._layout.start, self._fits.theta[0])
        )
        return before_and_after(problems.measurements[0], before, after, self._columns, str(self.status))
