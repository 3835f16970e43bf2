"""Reruns both tables of the lecture "Data Driven Parameter Estimation", and adds the default method.

n = m = 100, theta = mu = 1. Every row of a column sees the same samples.
"""

import warnings

import numpy as np
from harness import options

from ts_ppl._core.errors import ReliabilityWarning
from ts_ppl.matching import Correlation, Huber, Laplace, Moments, Robust, match_many, shift

SIZE = 100
FAMILIES = {"Gaussian": "standard_normal", "Laplace": "laplace", "Cauchy": "standard_cauchy"}
# Fisher information of one standard sample.
INFORMATION = {"location": (1, 1, 0.5), "scale": (2, 1, 0.5)}
LECTURE = Correlation("laplace", bandwidth=lambda x: 2 * np.median(np.abs(x)))
INF = float("inf")

# Row: (method, the figures printed in the lecture).
TABLES = {
    "location": {
        "CRLB": (None, (0.020, 0.020, 0.040)),
        "MLE": (None, (0.020, 0.023, 0.041)),
        "Moment matching": (Moments(1), (0.020, 0.040, INF)),
        "Huber": (Huber(scale=1.0), (0.021, 0.029, 0.073)),
        "Maximal correlation": (LECTURE, (0.022, 0.025, 0.045)),
        "Default": ("correlation", None),
        "Adversarial": ("adversarial", None),
    },
    "scale": {
        "CRLB": (None, (0.010, 0.020, 0.040)),
        "MLE": (None, (0.010, 0.021, 0.043)),
        "Moment matching, power 1": (Moments(1, absolute=True), (0.012, 0.021, INF)),
        "Moment matching, power 2": (Moments(2), (0.010, 0.025, INF)),
        "Robust": (Robust(center=0.0), (0.028, 0.045, 0.053)),
        "Maximal correlation": (LECTURE, (0.014, 0.027, 0.055)),
        "The same, by grid search": (None, (0.014, 0.027, 0.055)),
        "Grid, diagonal kept, X = θZ": (None, (0.014, 0.027, 0.055)),
        "Default": ("correlation", None),
        "Adversarial": ("adversarial", None),
    },
}


def divide(z, theta):
    return z / theta


def mle(table, family, values):
    """Each row's location, or scale, by maximum likelihood under the true family."""
    if table == "location":
        center = values.mean(axis=1) if family == "Gaussian" else np.median(values, axis=1)
        for _ in range(200 if family == "Cauchy" else 0):
            center = np.average(values, weights=1 / (1 + (values - center[:, None]) ** 2), axis=1)
        return center
    if family == "Laplace":
        return np.abs(values).mean(axis=1)
    variance = np.mean(values**2, axis=1) if family == "Gaussian" else np.median(values**2, axis=1)
    for _ in range(200 if family == "Cauchy" else 0):
        variance = np.mean(2 * values**2 / (1 + values**2 / variance[:, None]), axis=1)
    return np.sqrt(variance)


def grid_searches(x, z):
    """The scale table's maximal correlation without an optimiser: as printed, and under another reading."""
    grid = np.exp(np.linspace(-1, 1, 81))
    bandwidth = 2 * np.median(np.abs(x), axis=1)[:, None, None]
    cross, own = np.stack(
        [Laplace().sums(x[..., None] / bandwidth, z[..., None] / theta / bandwidth).totals for theta in grid]
    ).T
    return {
        "The same, by grid search": grid[np.argmax(cross**2 / (own - SIZE), axis=1)],
        "Grid, diagonal kept, X = θZ": 1 / grid[np.argmax(cross**2 / own, axis=1)],
    }


def squared_errors(table, family, repeats, rng):
    """For each row of the table, the squared error on every repeat."""
    x, z = getattr(rng, FAMILIES[family])(size=(2, repeats, SIZE))
    if table == "location":
        x, z, transform, init = x + 2, z + 1, shift, 0.0
        estimates = {"MLE": mle(table, family, x) - mle(table, family, z)}
    else:
        transform, init = divide, 3.0  # away from the truth, which would flatter a search that stalls
        estimates = {"MLE": mle(table, family, z) / mle(table, family, x)} | grid_searches(x, z)
    for row, (method, _) in TABLES[table].items():
        if method is not None:
            result = match_many(x, z, transform, init, method=method)
            estimates[row] = result.params
            if flagged := np.sum(result.status != "ok"):
                print(f"{table}, {family}, {row}: {flagged} of {repeats} flagged, and kept")
    return {row: (estimate - 1) ** 2 for row, estimate in estimates.items()}


def ratio(errors, baseline):
    """The ratio of two MSEs on the same samples, with its standard error."""
    value = errors.mean() / baseline.mean()
    return f"{value:.3f} ± {np.std(errors - value * baseline) / baseline.mean() / np.sqrt(len(errors)):.3f}"


def report(table, columns):
    print(f"\n| {table.capitalize()} | {' | '.join(FAMILIES)} |\n|---|---|---|---|")
    for row, (_, printed) in TABLES[table].items():
        cells = []
        for index, errors in enumerate(columns):
            if row == "CRLB":
                mse = 2 / (SIZE * INFORMATION[table][index])
                cell = f"{mse:.4f}"
            else:
                mse, error = errors[row].mean(), errors[row].std() / np.sqrt(len(errors[row]))
                cell = f"{mse:.4f} ± {error:.4f}" if mse < 1 else f"{mse:.2g} ± {error:.2g}"
            if printed and printed[index] == INF:
                cell += " (∞)"
            elif printed:
                cell += f" ({printed[index]:.3f}, {mse / printed[index] - 1:+.0%})"
            cells.append(cell)
        print(f"| {row} | {' | '.join(cells)} |")
    for baseline in ("Maximal correlation", "MLE"):
        cells = [ratio(errors["Default"], errors[baseline]) for errors in columns]
        print(f"| Default / {baseline} | {' | '.join(cells)} |")
    print()


def main():
    repeats, rng = 100 if options(__doc__).quick else 4000, np.random.default_rng(0)
    warnings.simplefilter("ignore", ReliabilityWarning)  # flagged fits are counted instead
    for table in TABLES:
        report(table, [squared_errors(table, family, repeats, rng) for family in FAMILIES])


if __name__ == "__main__":
    main()
