"""Series as people write them: one estimator for all lengths, and hidden Markov states summed out."""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from harness import print_table, run_sections
from numpyro import factor, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import ts_ppl as ts
from ts_ppl.batching.batch import as_batch
from ts_ppl.inference.density import LogDensity

SIZES, BURN_IN = (50, 2000), 100


def timed(function, *args, **kwargs):
    """The result and the CPU seconds, which other work on the machine hardly changes."""
    start = time.process_time()
    result = function(*args, **kwargs)
    return result, time.process_time() - start


@ts.simulator
def ar2(y):
    """Stationary throughout: the priors are on the partial autocorrelations."""
    level, noise = sample("intercept", dist.Normal(0, 1)), sample("noise", dist.LogNormal(0, 0.5))
    first, second = sample("first", dist.Uniform(-1, 1)), sample("second", dist.Uniform(-1, 1))
    sample("y", dist.Normal(level + first * (1 - second) * y[1:-1] + second * y[:-2], noise), obs=y[2:])


def ar2_posterior(y, rng, count=100_000):
    """Weighted draws. Under a flat prior the posterior is normal-inverse-gamma, and proposes them."""
    design, rows = np.column_stack([np.ones(len(y) - 2), y[1:-1], y[:-2]]), len(y) - 2
    # The intercept's prior joins as one more row, at the fitted noise, and is divided out again.
    guess = np.linalg.lstsq(design, y[2:])[1][0] / rows
    design = np.vstack([design, [guess**0.5, 0, 0]])
    fitted, (squares,), *_ = np.linalg.lstsq(design, np.append(y[2:], 0))
    variance = squares / rng.chisquare(rows - 3, count)
    shocks = np.linalg.solve(np.linalg.qr(design, mode="r"), rng.normal(size=(3, count)))
    level, slope, second = fitted[:, None] + variance**0.5 * shocks
    first, inside = slope / (1 - second), (np.abs(second) < 1) & (np.abs(slope) < 1 - second)
    log_weights = -(level**2) / 2 * (1 - guess / variance) - np.log(variance) ** 2 / 2
    weights = np.where(inside, np.exp(log_weights) / np.abs(1 - second), 0)
    return {"intercept": level, "noise": variance**0.5, "first": first, "second": second}, weights


@ts.simulator
def garch(y):
    omega, alpha = sample("omega", dist.LogNormal(-2, 1)), sample("alpha", dist.Uniform(0, 0.4))
    beta = sample("share", dist.Uniform(0, 1)) * (1 - alpha)
    variance = jax.lax.scan(lambda h, last: (omega + alpha * last**2 + beta * h,) * 2, 1.0, y[:-1])[1]
    sample("y", dist.Normal(0, jnp.sqrt(variance)), obs=y[1:])


def garch_posterior(y, rng, count=8000):
    """Weighted draws, from a mixture of the prior and a Student t that follows the earlier rounds."""

    def values(points):
        omega, (alpha, share) = np.exp(points[:, 0] - 2), special.ndtr(points[:, 1:]).T
        return {"omega": omega, "alpha": 0.4 * alpha, "share": share}

    def log_likelihood(omega, alpha, share):
        beta, variance, total = share * (1 - alpha), 1.0, 0.0
        for last, now in zip(y[:-1] ** 2, y[1:] ** 2, strict=True):
            variance = omega + alpha * last + beta * variance
            total = total - np.log(variance) - now / variance
        return total / 2

    prior, near = stats.multivariate_normal(np.zeros(3)), stats.multivariate_t(np.zeros(3), df=4)
    for size in (count // 4,) * 3 + (count,):
        points = np.vstack([prior.rvs(size // 4, rng), near.rvs(3 * size // 4, rng)]).clip(-8, 8)
        ratios = prior.logpdf(points) - np.logaddexp(prior.logpdf(points), np.log(3) + near.logpdf(points))
        weights = special.softmax(log_likelihood(**values(points)) + ratios)
        near = stats.multivariate_t(weights @ points, np.cov(points.T, aweights=weights + 1e-5 / size), df=4)
    return values(points), weights


def against_exact(model, posterior, lengths, count, exact_count):
    """The test series start where a run of the same parameters has led, which training never sees."""
    estimator, seconds = timed(ts.train, model.bind(np.zeros(200)), sizes=SIZES)
    rng, rows = np.random.default_rng(0), []
    long = model.bind(np.zeros(BURN_IN + max(lengths)))
    for length in lengths:
        pairs = ts.simulate(long, count, seed=1 + length)
        series = pairs.data["y"][:, BURN_IN : BURN_IN + length]
        result, covered, distances, least = estimator.estimate_many(series), [], [], np.inf
        for i, y in enumerate(series[:exact_count]):
            draws, weights = posterior(y, rng)
            means = {name: np.average(values, weights=weights) for name, values in draws.items()}
            sds = {name: np.cov(values, aweights=weights) ** 0.5 for name, values in draws.items()}
            distances.append([(result.point[name][i] - means[name]) / sds[name] for name in draws])
            least = min(least, weights.sum() ** 2 / (weights**2).sum())
        for name, (low, high) in result.interval(0.9).items():
            covered.append(np.mean((low <= pairs.params[name]) & (pairs.params[name] <= high)))
        squares = np.square(distances)
        rows.append(
            {
                "length": length,
                "rms z": squares.mean() ** 0.5,
                "worst parameter": squares.mean(0).max() ** 0.5,
                "90% coverage": f"{min(covered):.3f} to {max(covered):.3f}",
                "ok": np.mean(result.status == "ok"),
                "least ESS of the reference": round(least),
            }
        )
    print_table(f"{model.__name__}: sizes={SIZES}, trained in {seconds:.0f} CPU s", rows)


def estimators(model, posterior):
    return lambda quick: against_exact(
        model, posterior, *(([50], 200, 10) if quick else ([50, 300, 2000], 2000, 200))
    )


def lengths(quick):
    rows = []
    for length in (500,) if quick else (500, 2000, 8000):
        row = {"length": length}
        for model in (ar2, garch):
            ts.simulate(problem := model.bind(np.zeros(length)), 2)
            row[f"a draw of {model.__name__}"] = 1e9 * timed(ts.simulate, problem, 1024)[1] / 1024 / length
        problem = hidden_markov.bind(np.random.default_rng(0).normal(0, 3, length))
        density, points = LogDensity(as_batch(problem)[1][0]), np.zeros((1, 1024, problem.program.num_free))
        density(member := np.zeros(1, int), points[:, :1])
        rows.append(
            row | {"the hidden Markov likelihood": 1e9 * timed(density, member, points)[1] / 1024 / length}
        )
    print_table("CPU nanoseconds for each step", rows)


def regimes():
    means = sample("means", dist.Normal(jnp.array([-3.0, 0.0, 3.0]), 0.7))
    return means, sample("noise", dist.LogNormal(0, 0.5)), sample("moves", dist.Dirichlet(1 + 4 * jnp.eye(3)))


@ts.simulator
def hidden_markov(y):
    means, noise, moves = regimes()

    def step(state, observed):
        state = sample("state", dist.Categorical(moves[state]))
        sample("y", dist.Normal(means[state], noise), obs=observed)
        return state, None

    scan(step, 0, y)


def summed_by_hand(y):
    means, noise, moves = regimes()

    def step(belief, densities):
        joint = belief @ moves * densities
        return joint / joint.sum(), jnp.log(joint.sum())

    densities = jnp.exp(dist.Normal(means, noise).log_prob(y[:, None]))
    factor("y", jax.lax.scan(step, jnp.eye(3)[0], densities)[1].sum())


def markov(quick):
    truth = {"means": np.array([-2.5, 0.2, 2.5]), "noise": 1.0, "moves": 0.05 + 0.85 * np.eye(3)}
    y = ts.simulate(hidden_markov.bind(np.zeros(1000)), 1, given=truth).data["y"][0]
    steps, draws = (100, 200) if quick else (1000, 3000)
    with jax.enable_x64(True):
        chain = MCMC(NUTS(summed_by_hand), num_warmup=500, num_samples=draws, progress_bar=False)
        start = {"means": truth["means"], "noise": 0.0, "moves": np.zeros((3, 2))}
        chain.run(jax.random.key(0), y[:steps], init_params=start)
        reference = jax.tree.map(np.asarray, chain.get_samples())
    problem = hidden_markov.bind(y[:steps])
    cold, (result, warm) = timed(ts.posterior, problem)[1], timed(ts.posterior, problem)
    z = np.hstack([np.ravel((result.mmse[n] - v.mean(0)) / v.std(0)) for n, v in reference.items()])
    sds = np.hstack([np.ravel(result.sd[n] / v.std(0)) for n, v in reference.items()])
    row = {"steps": steps, "cold, CPU s": cold, "warm, CPU s": warm, "reliable": bool(result.reliable)}
    row |= {"largest z": np.abs(z).max(), "sd ratio": f"{sds.min():.2f} to {sds.max():.2f}"}
    print_table("ts.posterior on three hidden states, against NUTS on the sum written by hand", [row])


if __name__ == "__main__":
    warnings.simplefilter("ignore", ts.ReliabilityWarning)
    sections = {"ar2": estimators(ar2, ar2_posterior), "garch": estimators(garch, garch_posterior)}
    run_sections(__doc__, sections | {"lengths": lengths, "markov": markov})
