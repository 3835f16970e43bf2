"""Exact posterior means and sds for 100 prior data sets of each gallery model, computed without ts_ppl.

``reference(name)`` returns them, from out/exact/ after the first time. The densities are written out here.
Two and three parameters are integrated on a grid. The logistic model gets an importance sampler, and the
mixture tempered SMC, which finds its modes, and then an importance sampler. Both run to an effective size of
5,000, so a mean is within about 0.015 sd.
"""

import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import timed
from scipy import optimize, special, stats

CACHE = Path(__file__).resolve().parents[1] / "out" / "exact"
COUNT = 100
LEAST_ESS = 5000


def moments(values, log_weights):
    """The weighted means and sds of a dict of arrays that share a leading axis."""
    weights = special.softmax(log_weights)
    means = {name: weights @ v for name, v in values.items()}
    return means, {name: np.sqrt(weights @ (v - means[name]) ** 2) for name, v in values.items()}


def on_grid(log_density, box, sizes):
    """The midpoints (axes, points) and heights of the last of several grids that close in on the mass."""
    box = whole = np.array(box, float)
    for size in sizes:
        cell = (box[:, 1] - box[:, 0]) / size
        axes = [low + (np.arange(size) + 0.5) * width for low, width in zip(box[:, 0], cell, strict=True)]
        points = np.stack(np.meshgrid(*axes)).reshape(len(box), -1)
        with np.errstate(all="ignore"):
            parts = [
                log_density(*part) for part in np.array_split(points, points.shape[1] // 2048 + 1, axis=1)
            ]
        heights = np.nan_to_num(np.concatenate(parts), nan=-np.inf, neginf=-np.inf)
        held = points[:, heights > heights.max() - 16]
        box = np.clip(
            np.stack([held.min(1) - 1.5 * cell, held.max(1) + 1.5 * cell], 1), whole[:, :1], whole[:, 1:]
        )
    return points, heights


def weibull_grid(y, scales, shapes, log_uniform):
    """The posterior under uniform or log-uniform priors on the two ranges."""
    logs = np.log(y)

    def log_density(log_scale, log_shape):
        shape = np.exp(log_shape)
        distinct, index = np.unique(shape, return_inverse=True)
        powers = np.exp(special.logsumexp(distinct[:, None] * logs, axis=1)[index] - shape * log_scale)
        height = len(y) * (log_shape - shape * log_scale) + shape * logs.sum() - powers
        return height if log_uniform else height + log_scale + log_shape

    points, heights = on_grid(log_density, np.log([scales, shapes]), (128, 128, 128))
    return moments({"scale": np.exp(points[0]), "shape": np.exp(points[1])}, heights)


def small_weibull(rng):
    y = stats.loguniform(10, 1000).rvs(random_state=rng) * rng.weibull(
        np.exp(rng.uniform(*np.log([0.5, 10]))), 23
    )
    return y, *weibull_grid(y, (10, 1000), (0.5, 10), log_uniform=True)


def gev(rng):
    y = stats.genextreme.rvs(
        -rng.uniform(-0.4, 0.4), rng.normal(0, 10), rng.lognormal(), 65, random_state=rng
    )

    def log_density(loc, log_scale, concentration):
        logs = np.log(1 + (concentration * np.exp(-log_scale))[:, None] * (y - loc[:, None]))
        tails = np.exp(logs / -concentration[:, None]).sum(1)
        prior = -(loc**2) / 200 - log_scale**2 / 2
        return prior - len(y) * log_scale - (1 + 1 / concentration) * logs.sum(1) - tails

    low, middle, high = np.quantile(y, [0.25, 0.37, 0.75])
    spread = (high - low) / 1.5
    box = [
        (middle - 1.5 * spread, middle + 1.5 * spread),
        np.log(spread) + np.array([-1.4, 1.4]),
        (-0.4, 0.4 + 1e-7),
    ]
    points, heights = on_grid(log_density, box, (20, 40))
    return y, *moments({"loc": points[0], "scale": np.exp(points[1]), "concentration": points[2]}, heights)


def ma2(rng):
    theta1, theta2 = 3.0, 0.0
    while abs(theta1) > 1 + theta2:
        theta1, theta2 = rng.uniform(-2, 2), rng.uniform(-1, 1)
    y = np.convolve(rng.normal(size=202), [1, theta1, theta2], "valid")

    def place(across, up):
        """The triangle stretched to a square, with its edges magnified: the likelihood is sharpest there."""
        return {"theta1": np.sin(across) * (1 + np.sin(up)), "theta2": np.sin(up)}

    def log_density(across, up):  # by the innovations algorithm
        theta1, theta2 = place(across, up).values()
        total = np.log((1 + theta2) * np.cos(across) * np.cos(up))
        variances, errors, previous = (np.inf, np.inf), (0.0, 0.0), 0.0
        lag0, lag1 = 1 + theta1**2 + theta2**2, theta1 * (1 + theta2)
        for value in y:
            far, cross = theta2 / variances[1], lag1 - previous * theta2
            previous = cross / variances[0]
            variance = lag0 - far * theta2 - previous * cross
            error = value - previous * errors[0] - far * errors[1]
            total = total - (np.log(variance) + error**2 / variance) / 2
            variances, errors = (variance, variances[0]), (error, errors[0])
        return total

    points, heights = on_grid(log_density, [(-np.pi / 2, np.pi / 2)] * 2, (64, 48, 48, 96))
    return y, *moments(place(*points), heights)


def importance(log_density, proposals, shares, rng, most=30):
    """Draws and log weights from a mixture of frozen SciPy laws, until their effective size suffices."""
    counts = np.ceil(np.asarray(shares) * 10_000).astype(int) + 1
    points, log_weights = [], []
    for _ in range(most):
        new = np.concatenate([law.rvs(n, random_state=rng) for law, n in zip(proposals, counts, strict=True)])
        points.append(new)
        covered = special.logsumexp([law.logpdf(new) for law in proposals], 0, b=counts[:, None])
        log_weights.append(log_density(new) - covered)
        if (ess := 1 / (special.softmax(np.concatenate(log_weights)) ** 2).sum()) > LEAST_ESS:
            break
    return np.concatenate(points), np.concatenate(log_weights), ess


def logistic(rng):
    design = np.column_stack([np.ones(200), np.random.default_rng(0).normal(size=(200, 4))])
    y = (rng.uniform(size=200) < special.expit(design @ rng.normal(0, 1.5, 5))).astype(int)

    def log_density(beta):
        return -np.log1p(np.exp(beta @ design.T * (1 - 2 * y))).sum(-1) - (beta**2).sum(-1) / 4.5

    mode = optimize.minimize(lambda beta: -log_density(beta), np.zeros(5)).x
    chance = special.expit(design @ mode)
    covariance = np.linalg.inv(design.T * chance * (1 - chance) @ design + np.eye(5) / 2.25)
    points, log_weights, ess = importance(
        log_density, [stats.multivariate_t(mode, covariance, df=6)], [1.5], rng
    )
    assert ess > LEAST_ESS
    return y, *moments({"beta": points}, log_weights)


@jax.jit
def _mixture_likelihood(points, y, counts):
    def one(point):
        heights = jax.nn.log_sigmoid(jnp.array([1, -1]) * point[4]) - point[2:4]
        first, second = (heights[k] - ((y - point[k]) * jnp.exp(-point[2 + k])) ** 2 / 2 for k in (0, 1))
        return (counts * (jnp.maximum(first, second) + jnp.log(1 + jnp.exp(-jnp.abs(first - second))))).sum()

    return jax.lax.map(one, points, batch_size=100)


def _mixture_prior(points):
    """Over the two means, the two log sds and the logit of the weight."""
    height = (points[:, 2:4] - (points[:, :2] ** 2 + np.exp(2 * np.minimum(points[:, 2:4], 50))) / 8).sum(1)
    height += 5 * points[:, 4] - 10 * np.logaddexp(0, points[:, 4])
    return np.where(points[:, 0] < points[:, 1], height, -np.inf)


def _mixture_draws(rng, count):
    sds, weight = np.abs(rng.normal(0, 2, (count, 2))), rng.beta(5, 5, count)
    return np.column_stack([np.sort(rng.normal(0, 2, (count, 2))), np.log(sds), special.logit(weight)])


def _tempered_smc(likelihood, rng, count=4000):
    points, power = _mixture_draws(rng, count), 0.0
    heights, priors = likelihood(points), _mixture_prior(points)
    while power < 1:
        step = 1 - power
        while (special.softmax(step * heights) ** 2).sum() * count > 2.5:
            step *= 0.8
        power = power + step if step < 1 - power else 1.0
        kept = np.searchsorted(special.softmax(step * heights).cumsum(), (np.arange(count) + 0.5) / count)
        points, heights, priors = points[kept], heights[kept], priors[kept]
        for _ in range(8):  # differential evolution, at several scales for modes of several widths
            gaps = points[rng.permutation(count)] - points[rng.permutation(count)]
            moved = points + gaps * rng.choice([0.1, 0.3, 0.6, 1.0], (count, 1))
            new_heights, new_priors = likelihood(moved), _mixture_prior(moved)
            take = -rng.exponential(size=count) < power * (new_heights - heights) + new_priors - priors
            points[take], heights[take], priors[take] = moved[take], new_heights[take], new_priors[take]
    return points


def mixture(rng):
    from sklearn.mixture import GaussianMixture

    truth = _mixture_draws(rng, 1)[0]
    second = (rng.uniform(size=1000) > special.expit(truth[4])).astype(int)
    y = rng.normal(truth[second], np.exp(truth[2 + second]))

    def likelihood(points, values=y, counts=1.0):
        padded = np.resize(points, (-(-len(points) // 4000), 4000, 5))
        heights = np.concatenate([_mixture_likelihood(part, values, counts) for part in padded])[
            : len(points)
        ]
        return np.nan_to_num(heights.astype(float), nan=-1e30, neginf=-1e30)

    # SMC only has to find the modes, so it sees 64 bins, each as two points with the bin's mean and variance.
    ordered, gaps = np.sort(y), np.diff(np.sort(y))
    cuts = np.round(500 - 500 * np.cos(np.linspace(0, np.pi, 61)[1:-1])).astype(int)
    widest = [i for i in np.argsort(-gaps) + 1 if i not in cuts][:4]
    bins = np.split(ordered, sorted([*cuts, *widest]))
    values = np.array([b.mean() + sign * b.std() for b in bins for sign in (-1, 1)])
    counts = np.repeat([len(b) / 2 for b in bins], 2)
    cloud = _tempered_smc(lambda points: likelihood(points, values, counts), rng)

    for components in (6, 16, 24, 32):
        centre, scale = cloud.mean(0), cloud.std(0)
        with warnings.catch_warnings(action="ignore"):
            fit = GaussianMixture(components, max_iter=15, random_state=0).fit((cloud - centre) / scale)
        covariances = [*fit.covariances_, 2 * np.corrcoef(cloud.T)]
        laws = [
            stats.multivariate_t(
                centre + scale * mean, covariance * np.outer(scale, scale), df=4, allow_singular=True
            )
            for mean, covariance in zip([*fit.means_, 0], covariances, strict=True)
        ]
        shares = [*(fit.weights_ + 0.2 / components), 0.1]
        points, log_weights, ess = importance(
            lambda points: likelihood(points) + _mixture_prior(points),
            laws,
            shares,
            rng,
            most=components // 2,
        )
        if ess > LEAST_ESS:
            break
        cloud = points[rng.choice(len(points), 4000, p=special.softmax(log_weights * 0.8))]
    else:
        print(f"A mixture reference has an effective size of only {ess:.0f}.")
    live = log_weights > log_weights.max() - 40
    points = points[live]
    found = {"means": points[:, :2], "sds": np.exp(points[:, 2:4]), "weight": special.expit(points[:, 4])}
    return y, *moments(found, log_weights[live])


SOLVERS = {"small Weibull": small_weibull, "GEV": gev, "MA(2)": ma2, "logistic": logistic, "mixture": mixture}


def reference(name):
    """``(data, means, sds)``: the stacked ``y`` of 100 data sets, and two dicts of arrays by target."""
    path = CACHE / f"{SOLVERS[name].__name__}.npz"
    if not path.exists():
        seeds = np.random.SeedSequence(list(SOLVERS).index(name)).spawn(COUNT)
        data, *found = zip(*(SOLVERS[name](np.random.default_rng(seed)) for seed in seeds), strict=True)
        arrays = {
            f"{kind}.{site}": np.stack([one[site] for one in rows])
            for kind, rows in zip(("mean", "sd"), found, strict=True)
            for site in rows[0]
        }
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".part.npz"), y=np.stack(data), **arrays)
        path.with_suffix(".part.npz").replace(path)
    with np.load(path) as saved:
        means, sds = (
            {key.removeprefix(kind): saved[key] for key in saved if key.startswith(kind)}
            for kind in ("mean.", "sd.")
        )
        return saved["y"], means, sds


if __name__ == "__main__":
    for name in SOLVERS:
        print(f"{name}: {timed(reference, name)[1]:.0f} s", flush=True)
