"""The result of matching: parameters, verdicts, bootstrap intervals and the before-and-after plot."""

import warnings
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from ts_ppl._core import seeds
from ts_ppl._core.errors import ReliabilityWarning
from ts_ppl._core.limits import require_count, require_probability
from ts_ppl.matching.fitting import Matcher, MatchFits
from ts_ppl.matching.generator import TransformSnapshot
from ts_ppl.matching.samples import MatchData, Paired, Samples
from ts_ppl.results.display import Printable, Printout, parameter_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_RESAMPLES = 100_000

_MAX_PLOTTED_COLUMNS = 6
_MAX_PLOTTED_POINTS = 1500
_STYLES: tuple[dict[str, Any], ...] = (
    {"color": "0.55", "label": "measurements"},
    {"color": "C0", "label": "transformed reference"},
)


class Match(Printable):
    """The result of ``match``. From ``match_many`` every field gains a leading axis, one entry per problem.

    Attributes:
        params: The estimates, shaped like ``init``, as NumPy float64.
        status: ``"ok"``; ``"not converged"``; ``"mismatch"`` when the samples still differ at the best
            parameters reached; or ``"unidentified"`` when some change of the parameters moves no sample.
        converged: Whether the optimiser reached a resting point.
        alike: Whether the transformed samples pass as a sample from the measurements' distribution.
        distance: The chi-squared distance that remains: near 0 for alike samples, about 4 for disjoint ones.
        p_value: The chance of so large a distance if the transform were right; it errs on the high side.
        labels: The problems' labels, or ``None`` for one problem. ``result[label]`` is that problem's match.
    """

    def __init__(
        self, matcher: Matcher, data: MatchData, fits: MatchFits, snapshot: TransformSnapshot
    ) -> None:
        self._matcher, self._data, self._fits, self._snapshot = matcher, data, fits, snapshot
        self._layout = matcher.generator.layout
        self._resamples: dict[tuple[int, int], np.ndarray] = {}
        self.labels = data.labels
        faults = [~fits.converged, ~fits.alike, ~fits.identified]
        self._status = np.select(faults, ["not converged", "mismatch", "unidentified"], "ok")
        self.params = self._layout.unflatten(self._drop_problem_axis(fits.theta).copy())
        self.status, self.converged, self.alike, self.distance, self.p_value = (
            field.item() if self.labels is None else field
            for field in (self._status, fits.converged, fits.alike, fits.distance, fits.p_value)
        )

    def _drop_problem_axis(self, rows: np.ndarray) -> np.ndarray:
        return rows[0] if self.labels is None else rows

    def __getitem__(self, label: Hashable) -> "Match":
        if self.labels is None or label not in self.labels:
            raise KeyError(f"No problem has the label {label!r}. The estimates are in .params.")
        row = self.labels.index(label)
        fits = MatchFits(*(field[row : row + 1] for field in self._fits))
        data = self._data._replace(problems=[self._data.problems[row]], labels=None)
        return Match(self._matcher, data, fits, self._snapshot)

    def _printout(self) -> Printout:
        estimates = dict(zip(self._layout.names, self._drop_problem_axis(self._fits.theta).T, strict=True))
        if self.labels is None:
            return Printout(f"Match: {self.status}", parameter_table({"estimate": estimates}), digits=6)
        table = parameter_table({"estimate": estimates}, pd.Index(self.labels), status=self._status)
        return Printout(f"Match of {len(self.labels):,} problems: {(self._status == 'ok').sum():,} ok", table)

    def _require_one(self, action: str) -> None:
        if self.labels is not None:
            raise ValueError(f"{action} needs one problem. Pick it first: result[label].{action}(...).")

    def transform(self, *inputs: Any) -> np.ndarray:
        """The fitted transform of new samples ``z``, or ``z, w`` if paired. No noise is added."""
        self._require_one("transform")
        self._snapshot.require_unchanged()
        arrays = [np.array(values, dtype=np.float64) for values in inputs]
        with jax.enable_x64(True):
            return np.asarray(self._matcher.generator.transform(*arrays, self.params))

    def bootstrap(self, num_resamples: int = 500, *, seed: seeds.Seed = 0) -> Any:
        """Estimates from resamples of every sample: a tree like ``params``, the resamples' axis first."""
        return self._layout.unflatten(self._resample(num_resamples, seed).copy())

    def interval(self, prob: float = 0.9, *, num_resamples: int = 500, seed: seeds.Seed = 0) -> Any:
        """Bootstrap percentile intervals: a tree like ``params`` with ``(low, high)`` for each leaf."""
        return self._layout.unflatten(self._bounds(prob, num_resamples, seed), tuple)

    def _bounds(self, prob: float, num_resamples: int, seed: seeds.Seed) -> np.ndarray:
        require_probability("prob", prob)
        return np.quantile(self._resample(num_resamples, seed), [(1 - prob) / 2, (1 + prob) / 2], axis=0)

    def _resample(self, count: int, seed: seeds.Seed) -> np.ndarray:
        require_count("num_resamples", count, 2, MAX_RESAMPLES)
        key = count, int(seeds.generator(seed).integers(2**63))
        if key not in self._resamples:
            self._snapshot.require_unchanged()
            matcher = replace(self._matcher, generator=replace(self._matcher.generator, many=True))
            fits = [
                matcher.fit(self._draw(problem, *key), theta, restarts=False)
                for problem, theta in zip(self._data.problems, self._fits.theta, strict=True)
            ]
            failed = max((~fit.converged).mean() for fit in fits)
            if failed > 0.05:
                warnings.warn(
                    f"{failed:.0%} of the bootstrap fits did not converge, so the intervals may be wrong. "
                    "Raise the method's max_steps, or use fewer parameters.",
                    ReliabilityWarning,
                    stacklevel=3,
                )
            estimates = np.stack([fit.theta for fit in fits])
            self._resamples[key] = self._drop_problem_axis(estimates).swapaxes(0, -2)
        return self._resamples[key]

    def _draw(self, problem: Samples, count: int, seed: int) -> Iterator[Samples]:
        rng = np.random.default_rng(seed)
        for _ in range(count):
            rows = [rng.integers(len(array), size=len(array)) for array in problem]
            if isinstance(self._data.noise, Paired):
                rows[2] = rows[1]
            yield tuple(array[chosen] for array, chosen in zip(problem, rows, strict=True))

    def to_pandas(
        self, prob: float | None = None, *, num_resamples: int = 500, seed: seeds.Seed = 0
    ) -> pd.DataFrame:
        """A row per problem and parameter, with ``estimate`` and ``status``; ``prob`` adds an interval."""
        names = self._layout.names
        table: dict[str, Any] = {}
        if self.labels is not None:
            table["label"] = [label for label in self.labels for _ in names]
        table |= {"parameter": names * len(self._data.problems), "estimate": self._fits.theta.ravel()}
        if prob is not None:
            table["low"], table["high"] = self._bounds(prob, num_resamples, seed).reshape(2, -1)
        return pd.DataFrame(table | {"status": np.repeat(self._status, len(names))})

    def plot(self) -> "Figure":
        """The measurements against the transformed samples, at ``init`` and at the estimate."""
        self._require_one("plot")
        self._snapshot.require_unchanged()
        problems = self._matcher.stack(self._data.problems)
        engine = problems.generator.engine(problems.inputs)
        before, after = (
            engine.values(theta[None], problems.inputs)[0]
            for theta in (self._layout.start, self._fits.theta[0])
        )
        return _before_and_after(
            problems.measurements[0], before, after, self._data.columns, str(self.status)
        )


def _before_and_after(
    x: np.ndarray, before: np.ndarray, after: np.ndarray, names: list[str] | None, status: str
) -> "Figure":
    """A row of histograms for each of the first six columns, and a scatter of the first two."""
    import matplotlib.pyplot as plt  # slow to load, and few calls plot

    columns = x.shape[1]
    names = names or (["x"] if columns == 1 else [f"x[{index}]" for index in range(columns)])
    shown = min(columns, _MAX_PLOTTED_COLUMNS)
    rows = shown + (columns > 1)
    figure, grid = plt.subplots(rows, 2, figsize=(9, 0.7 + 2.6 * rows), layout="constrained", squeeze=False)
    for panels, y, title in zip(
        grid.T, (before, after), ("Before: at init", f"After: {status}"), strict=True
    ):
        panels[0].set_title(title)
        for index in range(shown):
            _histograms(panels[index], x[:, index], y[:, index])
            panels[index].set_xlabel(names[index], parse_math=False)
        if columns > 1:
            for points, style in zip((x, y), _STYLES, strict=True):
                few = points[:: -(-len(points) // _MAX_PLOTTED_POINTS)]
                panels[-1].scatter(few[:, 0], few[:, 1], s=6, alpha=0.5, linewidths=0, color=style["color"])
            panels[-1].set(xlim=_span(x[:, 0], y[:, 0]), ylim=_span(x[:, 1], y[:, 1]))
            panels[-1].set_xlabel(names[0], parse_math=False)
            panels[-1].set_ylabel(names[1], parse_math=False)
    figure.legend(*grid[0, 1].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _span(*samples: np.ndarray) -> tuple[float, float]:
    """A range that holds the bulk of each sample, so that heavy tails do not flatten the picture."""
    ends = []
    for values in samples:
        low, lower, upper, high = np.quantile(values, [0, 0.1, 0.9, 1])
        reach = 1.5 * (upper - lower) or np.inf
        ends += [max(low, lower - reach), min(high, upper + reach)]
    margin = 0.03 * (max(ends) - min(ends)) or 0.5
    return min(ends) - margin, max(ends) + margin


def _histograms(panel: "Axes", x: np.ndarray, y: np.ndarray) -> None:
    edges = np.linspace(*_span(x, y), int(np.clip(np.sqrt(min(len(x), len(y))), 12, 60)) + 1)
    for values, style, fill in zip((x, y), _STYLES, (True, False), strict=True):
        share = np.histogram(values, edges)[0] / len(values)
        panel.stairs(
            share, edges, fill=fill, alpha=0.6 if fill else 1.0, linewidth=0 if fill else 1.8, **style
        )
    panel.set_ylabel("share of samples")
