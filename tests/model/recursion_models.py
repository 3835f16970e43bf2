"""Series as people write them, each with the distribution of a row given those before it, in SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import stats

A = 0.6  # the value of the one parameter


def lagged(y):
    """The value before each, and zero before the first."""
    return np.concatenate([np.zeros_like(y[:, :1]), y[:, :-1]], 1)


def filtered(inputs, decay, start=0.0):
    """``s[0] = start`` and ``s[t] = decay * s[t - 1] + inputs[t - 1]``."""
    states = np.full(inputs.shape, start)
    for t in range(1, inputs.shape[1]):
        states[:, t] = decay * states[:, t - 1] + inputs[:, t - 1]
    return states


def ar2(a, y):
    sample("y", dist.Normal(1 + a * y[1:-1] - 0.3 * y[:-2], 0.5), obs=y[2:])


def lag_matrix(a, y):
    lags = y[np.arange(2, len(y))[:, None] - np.array([1, 2])]
    sample("y", dist.Normal(1 + lags @ jnp.array([a, -0.3]), 0.5), obs=y[2:])


def convolution(a, y):
    sample("y", dist.Normal(1 + jnp.convolve(y[:-1], jnp.array([a, -0.3]), "valid"), 0.5), obs=y[2:])


def of_ar2(y):
    return stats.norm(1 + A * y[:, 1:-1] - 0.3 * y[:, :-2], 0.5).cdf(y[:, 2:])


def arma(a, y):
    def step(error, pair):
        mean = a * pair[0] + 0.4 * error
        return pair[1] - mean, mean

    sample("y", dist.StudentT(5, jax.lax.scan(step, 0.0, (y[:-1], y[1:]))[1], 1), obs=y[1:])


def of_arma(y):
    change = y[:, 1:] - A * y[:, :-1]
    return stats.t(5).cdf(change - 0.4 * filtered(change, -0.4))


def garch(a, y):
    variance = jax.lax.scan(lambda h, value: (0.2 + 0.3 * value**2 + a * h, h), 1.0, y)[1]
    sample("y", dist.Normal(0, jnp.sqrt(variance)), obs=y)


def garch_by_index(a, y):
    y = jnp.asarray(y)
    later = jax.lax.scan(lambda h, t: (0.2 + 0.3 * y[t - 1] ** 2 + a * h,) * 2, 1.0, jnp.arange(1, len(y)))[1]
    sample("y", dist.Normal(0, jnp.sqrt(jnp.append(1.0, later))), obs=y)


def garch_in_place(a, y):
    y = jnp.asarray(y)
    fill = lambda t, h: h.at[t].set(0.2 + 0.3 * y[t - 1] ** 2 + a * h[t - 1])  # noqa: E731
    sample("y", dist.Normal(0, jnp.sqrt(jax.lax.fori_loop(1, len(y), fill, jnp.ones(len(y))))), obs=y)


def of_garch(y):
    return stats.norm(0, filtered(0.2 + 0.3 * y**2, A, 1.0) ** 0.5).cdf(y)


def rolled(a, y):
    sample("y", dist.Normal(a * jnp.where(jnp.arange(len(y)) > 0, jnp.roll(y, 1), 0), 1), obs=y)


def added(a, y):
    sample("y", dist.Normal(jnp.zeros(len(y)).at[1:].add(a * y[:-1]), 1), obs=y)


def stale_scan(a, y):
    scan(lambda previous, now: (now, sample("y", dist.Normal(a * previous, 1), obs=now)), 0.0, y)


def of_ar1(y):
    return stats.norm(A * lagged(y)).cdf(y)


def backwards(a, y):
    sample("y", dist.Normal(a * jnp.append(y[1:], 0), 1), obs=y)


def between(law, y):
    """For counts, a uniform point in the step of the distribution function."""
    return law.cdf(y - 1) + np.random.default_rng(0).random(y.shape) * law.pmf(y)


def counts(a, y):
    sample("y", dist.NegativeBinomial2(2 + a * y[:-1], 4.0), obs=y[1:])


def epidemic(a, y):
    sample("y", dist.Binomial(200 - jnp.cumsum(y)[:-1], a * (1 + y[:-1]) / 200), obs=y[1:])


def of_epidemic(y):
    return between(stats.binom(200 - y.cumsum(1)[:, :-1], A * (1 + y[:, :-1]) / 200), y[:, 1:])


def markov_chain(a, y):
    sample("y", dist.Categorical(jnp.array([[a, 1 - a], [0.1, 0.9]])[y[:-1]]), obs=y[1:])


def flags(a, y):
    sample("y", dist.Bernoulli(jnp.where(y[:-1], 0.9, 1 - a)), obs=y[1:])


def of_chain(y):
    return between(stats.bernoulli(np.where(y[:, :-1], 0.9, 1 - A)), y[:, 1:])


def vector(a, y):
    mean = y[:-1] @ jnp.array([[a, 0.3], [-0.2, 0.5]])
    sample("y", dist.MultivariateNormal(mean, scale_tril=jnp.array([[1.0, 0], [0.5, 2]])), obs=y[1:])


def of_vector(y):
    shocks = y[:, 1:] - y[:, :-1] @ np.array([[A, 0.3], [-0.2, 0.5]])
    return stats.norm.cdf(shocks @ np.linalg.inv([[1.0, 0], [0.5, 2]]).T)


def panel(a, y):
    sample("y", dist.Normal(a * y[:, :-1], 1), obs=y[:, 1:])


def latent_rate(a, y):
    sample("y", dist.Normal(sample("level", dist.Normal(a * y[:-1], 0.6)), 0.8), obs=y[1:])


class Logistic(dist.Distribution):
    support = dist.constraints.real

    def __init__(self, centre):
        self.centre = centre
        super().__init__(jnp.shape(centre))

    def sample(self, key, sample_shape=()):
        return self.centre + jax.random.logistic(key, sample_shape + self.batch_shape)


def own_family(a, y):
    sample("y", Logistic(a * y[:-1]), obs=y[1:])


def mixture(a, y):
    parts = dist.Normal(a * y[:-1, None] * np.array([1, -1]), 1)
    sample("y", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.7, 0.3])), parts), obs=y[1:])


def of_mixture(y):
    return 0.7 * stats.norm.cdf(y[:, 1:] - A * y[:, :-1]) + 0.3 * stats.norm.cdf(y[:, 1:] + A * y[:, :-1])


REAL, COUNTS = np.linspace(3, 4, 24), np.arange(24) % 2 + 1
# By name: the model, data to bind, and what turns simulated series into independent uniforms.
SERIES = {
    "AR(2)": (ar2, REAL, of_ar2),
    "whole numbers bound": (ar2, COUNTS, of_ar2),
    "lag matrix": (lag_matrix, REAL, of_ar2),
    "convolution": (convolution, REAL, of_ar2),
    "ARMA": (arma, REAL, of_arma),
    "GARCH": (garch, REAL, of_garch),
    "GARCH by index": (garch_by_index, REAL, of_garch),
    "GARCH in place": (garch_in_place, REAL, of_garch),
    "rolled": (rolled, REAL, of_ar1),
    "added": (added, REAL, of_ar1),
    "stale scan": (stale_scan, REAL, of_ar1),
    "backwards": (backwards, REAL, lambda y: of_ar1(y[:, ::-1])),
    "counts": (counts, COUNTS, lambda y: between(stats.nbinom(4, 4 / (6 + A * y[:, :-1])), y[:, 1:])),
    "epidemic": (epidemic, COUNTS, of_epidemic),
    "Markov chain": (markov_chain, COUNTS - 1, of_chain),
    "flags": (flags, COUNTS > 1, of_chain),
    "vector": (vector, np.c_[REAL, -REAL], of_vector),
    "panel": (panel, REAL.reshape(3, 8), lambda y: stats.norm.cdf(y[..., 1:] - A * y[..., :-1])),
    "latent rate": (latent_rate, REAL, lambda y: of_ar1(y)[:, 1:]),
    "own family": (own_family, REAL, lambda y: stats.logistic.cdf(y[:, 1:] - A * y[:, :-1])),
    "mixture": (mixture, REAL, of_mixture),
}
