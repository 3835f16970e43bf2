"""Generated cases that cross families, priors as people write them, sizes and scales, with exact answers.

``cases(seed)`` gives them, and those that share compiled code come one after another. ``case.problem()`` is
the bound model, ``case.reference()`` the exact posterior, and ``case.highest_log_likelihood()`` the global
maximum. The answers come from grids over SciPy and NumPy densities, and use nothing of ts_ppl or NumPyro.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import optimize, special

import ts_ppl as ts

SIZES = (2, 5, 20, 100, 1000, 10_000)
STYLES = ("tight", "weak", "vague", "heavy", "conflict")  # "vague" is BUGS-style
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
TRIALS = 20  # of the beta-binomial


def _exp(u):
    return np.exp(np.clip(u, -600, 600))


def _log_logistic(u, a=1.0, b=1.0):
    return a * special.log_expit(u) + b * special.log_expit(-u)


class PriorKind(NamedTuple):
    """Functions of the settings ``a`` and ``b``. The grids lie in an unconstrained coordinate ``u``."""

    numpyro: Callable
    value: Callable
    coordinate: Callable
    log_density: Callable  # of u, up to a constant


_REAL = (lambda u, a, b: u, lambda x, a, b: x)
_POSITIVE = (lambda u, a, b: _exp(u), lambda x, a, b: np.log(x))
PRIORS = {
    "Normal": PriorKind(dist.Normal, *_REAL, lambda u, a, b: -(((u - a) / b) ** 2) / 2),
    "Cauchy": PriorKind(dist.Cauchy, *_REAL, lambda u, a, b: -np.log1p(((u - a) / b) ** 2)),
    "VonMises": PriorKind(dist.VonMises, *_REAL, lambda u, a, b: b * np.cos(u - a)),
    "LogNormal": PriorKind(dist.LogNormal, *_POSITIVE, lambda u, a, b: -(((u - a) / b) ** 2) / 2),
    "Gamma": PriorKind(dist.Gamma, *_POSITIVE, lambda u, a, b: a * u - b * _exp(u)),
    "HalfCauchy": PriorKind(
        lambda a, b: dist.HalfCauchy(b), *_POSITIVE, lambda u, a, b: u - np.logaddexp(0, 2 * (u - np.log(b)))
    ),
    "Beta": PriorKind(
        dist.Beta, lambda u, a, b: special.expit(u), lambda x, a, b: special.logit(x), _log_logistic
    ),
    "Uniform": PriorKind(
        dist.Uniform,
        lambda u, a, b: a + (b - a) * special.expit(u),
        lambda x, a, b: special.logit((x - a) / (b - a)),
        lambda u, a, b: _log_logistic(u),
    ),
}
# By the range of a parameter, the prior that each of three authors would give it.
AUTHORS = {
    "real": ("Normal", "Normal", "Cauchy"),
    "positive": ("LogNormal", "Gamma", "HalfCauchy"),
    "unit": ("Beta", "Beta", "Uniform"),
    "angle": ("VonMises", "VonMises", "VonMises"),
}


class Prior(NamedTuple):
    kind: str
    a: float
    b: float

    def __str__(self):
        return f"{self.kind}({'' if self.kind == 'HalfCauchy' else f'{self.a:.4g}, '}{self.b:.4g})"

    def value(self, u):
        return PRIORS[self.kind].value(u, self.a, self.b)

    def coordinate(self, value):
        return PRIORS[self.kind].coordinate(value, self.a, self.b)

    def log_density(self, u):
        return PRIORS[self.kind].log_density(u, self.a, self.b)


def _prior(kind, style, truth, unit, rng):
    """A prior in this style. A tight one is near the truth, and one in conflict is 4 to 8 of its sds away."""
    away = rng.normal() if style == "tight" else rng.choice([-1, 1]) * rng.uniform(4, 8)
    sharp, small = style in ("tight", "conflict"), rng.choice([0.001, 0.01])
    if kind == "Normal":
        vague = (0, max(1000, 100 * unit)) if style == "vague" else (0, 10 * unit)
        settings = (truth + away * unit / 5, unit / 5) if sharp else vague
    elif kind == "LogNormal":
        vague = (0, rng.choice([5, 10])) if style == "vague" else (np.log(unit), 1.5)
        settings = (np.log(truth) + away / 5, 0.2) if sharp else vague
    elif kind == "Gamma":
        vague = (small, small) if style == "vague" else (rng.choice([1, 2]), 0.2 / unit)
        settings = (25, 25 / truth / np.exp(away / 5)) if sharp else vague
    elif kind == "Beta":
        mean = special.expit(special.logit(truth) + away / 3)
        vague = (small, small) if style == "vague" else (rng.choice([0.5, 1, 2]),) * 2
        settings = (1 + 50 * mean, 51 - 50 * mean) if sharp else vague
    elif kind == "VonMises":
        settings = (np.angle(np.exp(1j * (truth + away / 5))), 25) if sharp else (0, 0.01 + (style == "weak"))
    else:
        settings = (0, 1 if kind == "Uniform" else rng.choice([1, 2.5, 5, 25]) * rng.choice([1, unit]))
    return Prior(kind, *map(float, settings))


class Family(NamedTuple):
    """``log_likelihood(y, *parameters)`` broadcasts the parameters, and may leave out a constant."""

    ranges: dict[str, str]  # by parameter
    truth: Callable  # (rng, the data's scale) -> the parameters
    scaled: tuple[str, ...]  # the parameters that are in the data's units
    numpyro: Callable  # (n, *parameters)
    simulate: Callable  # (rng, n, *parameters)
    log_likelihood: Callable


def _summed(term):
    """The log-likelihood from each distinct value's term."""

    def log_likelihood(y, *parameters):
        values, counts = np.unique(y, return_counts=True)
        parameters = [np.asarray(parameter)[..., None] for parameter in parameters]
        pieces = 1 + len(values) * np.broadcast(*parameters, 0).size // 2**18
        parts = zip(np.array_split(values, pieces), np.array_split(counts, pieces), strict=True)
        return sum(term(part, *parameters) @ weights for part, weights in parts if len(part))

    return log_likelihood


def _log_rising(a, k):
    """The log of a (a + 1) ... (a + k - 1). SciPy's betaln keeps its digits when a is huge."""
    some = np.maximum(k, 1)
    return np.where(k > 0, special.gammaln(some) - special.betaln(a, some), 0.0)


def _student(y, df, loc=0.0, scale=1.0):
    constant = -special.betaln(df / 2, 0.5) - np.log(df) / 2 - np.log(scale)
    return constant - (df + 1) / 2 * np.log1p(((y - loc) / scale) ** 2 / df)


def _weibull(y, scale, shape):
    z = shape * (np.log(y) - np.log(scale))
    return np.log(shape) + z - np.exp(z)


def _gamma(y, mean, shape):
    deviance = np.log(y).mean() - np.log(mean) - y.mean() / mean
    return len(y) * (shape * (np.log(shape) + deviance) - special.gammaln(shape))


def _beta(y, mean, size):
    a, b = mean * size, (1 - mean) * size
    return len(y) * (a * np.log(y).mean() + b * np.log1p(-y).mean() - special.betaln(a, b))


def _negative_binomial(y, mean, c):
    return _log_rising(c, y) - c * np.logaddexp(0, np.log(mean) - np.log(c)) + y * np.log(mean / (mean + c))


def _beta_binomial(y, mean, size):
    ways = _log_rising(mean * size, y) + _log_rising((1 - mean) * size, TRIALS - y)
    return ways - _log_rising(size, TRIALS)


def _von_mises(y, mu, kappa):
    resultant = np.exp(1j * y).mean()
    return len(y) * (
        kappa * (abs(resultant) * np.cos(mu - np.angle(resultant)) - 1) - np.log(special.i0e(kappa))
    )


def _doses(n):
    """Five doses, in turn."""
    return np.array([-1.0, 1.0, 0.0, -2.0, 2.0])[np.arange(n) % 5]


def _logistic(y, a, b):
    doses = _doses(len(y))
    return sum(_log_logistic(a + b * x, y[doses == x].sum(), (1 - y)[doses == x].sum()) for x in set(doses))


def _clusters(rng, n, t):
    """Cauchy data. Half of the data sets have a smaller cluster far away, which makes a second maximum."""
    return t + rng.standard_cauchy(n) - rng.choice([0, 50]) * (np.arange(n) % 10 > 6)


def _between(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


FAMILIES = {
    "poisson": Family(
        {"rate": "positive"}, lambda r, s: [_between(r, 0.05, 5000)], (),
        lambda n, rate: dist.Poisson(rate), lambda r, n, rate: r.poisson(rate, n),
        lambda y, rate: special.xlogy(y.sum(), rate) - len(y) * rate,
    ),
    "bernoulli": Family(
        {"p": "unit"}, lambda r, s: [special.expit(r.normal(0, 2.5))], (),
        lambda n, p: dist.Bernoulli(p), lambda r, n, p: r.binomial(1, p, n),
        lambda y, p: special.xlogy(y.sum(), p) + special.xlog1py((1 - y).sum(), -p),
    ),
    "exponential": Family(
        {"mean": "positive"}, lambda r, s: [s * _between(r, 0.3, 3)], ("mean",),
        lambda n, mean: dist.Exponential(1 / mean), lambda r, n, mean: r.exponential(mean, n),
        lambda y, mean: -len(y) * np.log(mean) - y.sum() / mean,
    ),
    "cauchy": Family(
        {"t": "real"}, lambda r, s: [r.choice([0, 50]) + r.normal()], (),
        lambda n, t: dist.Cauchy(t, 1.0), _clusters, _summed(lambda y, t: -np.log1p((y - t) ** 2)),
    ),
    "student df": Family(
        {"df": "positive"}, lambda r, s: [_between(r, 1, 30)], (),
        lambda n, df: dist.StudentT(df), lambda r, n, df: r.standard_t(df, n), _summed(_student),
    ),
    "normal": Family(
        {"mu": "real", "s": "positive"}, lambda r, s: [s * r.normal(0, 3), s * _between(r, 0.3, 3)],
        ("mu", "s"), lambda n, mu, s: dist.Normal(mu, s), lambda r, n, mu, s: r.normal(mu, s, n),
        lambda y, mu, s: -len(y) * (np.log(s) + (y.var() + (y.mean() - mu) ** 2) / s / s / 2),
    ),
    "student": Family(
        {"mu": "real", "s": "positive"}, lambda r, s: [s * r.normal(0, 3), s * _between(r, 0.3, 3)],
        ("mu", "s"), lambda n, mu, s: dist.StudentT(4.0, mu, s),
        lambda r, n, mu, s: mu + s * r.standard_t(4, n), _summed(lambda y, mu, s: _student(y, 4.0, mu, s)),
    ),
    "weibull": Family(
        {"scale": "positive", "shape": "positive"},
        lambda r, s: [s * _between(r, 0.3, 3), _between(r, 0.6, 6)], ("scale",),
        lambda n, scale, shape: dist.Weibull(scale, shape),
        lambda r, n, scale, shape: scale * r.weibull(shape, n), _summed(_weibull),
    ),
    "gamma": Family(
        {"mean": "positive", "shape": "positive"},
        lambda r, s: [s * _between(r, 0.3, 3), _between(r, 0.5, 20)], ("mean",),
        lambda n, mean, shape: dist.Gamma(shape, shape / mean),
        lambda r, n, mean, shape: r.gamma(shape, mean / shape, n), _gamma,
    ),
    "negative binomial": Family(
        {"mean": "positive", "c": "positive"}, lambda r, s: [_between(r, 1, 50), _between(r, 0.5, 30)], (),
        lambda n, mean, c: dist.NegativeBinomial2(mean, c),
        lambda r, n, mean, c: r.negative_binomial(c, c / (c + mean), n), _summed(_negative_binomial),
    ),
    "beta": Family(
        {"mean": "unit", "size": "positive"}, lambda r, s: [r.uniform(0.15, 0.85), _between(r, 4, 100)], (),
        lambda n, mean, size: dist.Beta(mean * size, (1 - mean) * size),
        lambda r, n, mean, size: r.beta(mean * size, (1 - mean) * size, n), _beta,
    ),
    "beta-binomial": Family(
        {"mean": "unit", "size": "positive"}, lambda r, s: [r.uniform(0.15, 0.85), _between(r, 2, 100)], (),
        lambda n, mean, size: dist.BetaBinomial(mean * size, (1 - mean) * size, TRIALS),
        lambda r, n, mean, size: r.binomial(TRIALS, r.beta(mean * size, (1 - mean) * size, n)),
        _summed(_beta_binomial),
    ),
    "logistic": Family(
        {"a": "real", "b": "real"}, lambda r, s: r.normal(size=2), (),
        lambda n, a, b: dist.Bernoulli(logits=a + b * jnp.asarray(_doses(n))),
        lambda r, n, a, b: r.binomial(1, special.expit(a + b * _doses(n))), _logistic,
    ),
    "von mises": Family(
        {"mu": "angle", "kappa": "positive"},
        lambda r, s: [r.choice([3.1, r.uniform(-3, 3)]), _between(r, 1, 30)], (),
        lambda n, mu, kappa: dist.VonMises(mu, kappa),
        lambda r, n, mu, kappa: r.vonmises(mu, kappa, n) % (2 * np.pi), _von_mises,
    ),
}  # fmt: skip


@functools.cache
def _simulator(family, kinds):
    def model(y, settings):
        names = FAMILIES[family].ranges
        parameters = [
            numpyro.sample(name, PRIORS[kind].numpyro(settings[i, 0], settings[i, 1]))
            for i, (name, kind) in enumerate(zip(names, kinds, strict=True))
        ]
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", FAMILIES[family].numpyro(len(y), *parameters), obs=y)

    return ts.simulator(model)


@dataclass(frozen=True, eq=False)
class Marginal:
    """One parameter's exact posterior. An angle's ``values`` lie within half a turn of its mean direction."""

    values: np.ndarray
    masses: np.ndarray
    circular: bool

    @property
    def mean(self):
        return self.masses @ self.values

    @property
    @np.errstate(over="ignore", invalid="ignore")
    def sd(self):
        return np.hypot.reduce(np.sqrt(self.masses) * (self.values - self.mean))

    def quantile(self, level):
        return np.interp(level, self.masses.cumsum() - self.masses / 2, self.values)

    @property
    def spread(self):
        """Half the width of the central 68%, which is the sd of a normal posterior."""
        return np.diff(self.quantile([0.1587, 0.8413]))[0] / 2

    @property
    def heavy(self):
        """Do the mean and the sd rest on the tails? Then judge by quantiles."""
        return not self.sd < 1.5 * self.spread

    def near(self, value):
        """An angle in the turn of ``values``; any other value as it is."""
        return self.mean + np.angle(np.exp(1j * (value - self.mean))) if self.circular else value

    def quantile_error(self, level, value):
        """How far ``value`` is from that quantile, in normal scores: sds, if the posterior is normal."""
        value = self.near(value)
        if abs(value - self.quantile(level)) < 1e-12 * min(self.sd, 1):  # piled up on a bound
            return 0.0
        reached = np.interp(value, self.values, self.masses.cumsum() - self.masses / 2)
        return abs(special.ndtri(np.clip(reached, 1e-12, 1 - 1e-12)) - special.ndtri(level))


@dataclass(frozen=True, eq=False)
class Case:
    family: str
    style: str
    priors: dict[str, Prior]
    truth: dict[str, float]
    y: np.ndarray

    def __str__(self):
        priors = ", ".join(f"{name} ~ {prior}" for name, prior in self.priors.items())
        return f"{self.family}, n = {len(self.y)}, {self.style}: {priors}"

    def problem(self):
        simulator = _simulator(self.family, tuple(prior.kind for prior in self.priors.values()))
        return simulator.bind(self.y, np.array([prior[1:] for prior in self.priors.values()]))

    def simulate(self, rng):
        """Another data set from the same truth. ``dataclasses.replace(case, y=...)`` makes it a case."""
        return FAMILIES[self.family].simulate(rng, len(self.y), *self.truth.values())

    @np.errstate(all="ignore")
    def log_likelihood(self, *values):
        """Up to a constant. It is -inf where it cannot be computed."""
        result = FAMILIES[self.family].log_likelihood(self.y, *values)
        return np.where(np.isfinite(result), result, -np.inf)

    @np.errstate(all="ignore")
    def _log_density(self, coordinates, with_prior=True):
        pairs = list(zip(self.priors.values(), coordinates, strict=True))
        total = self.log_likelihood(*(prior.value(u) for prior, u in pairs))
        return total + sum(prior.log_density(u) for prior, u in pairs if with_prior)

    @np.errstate(all="ignore")
    def _maxima(self, with_prior):
        """Local maxima, the highest first: from the truth, from the priors, and from clusters of the data."""
        truth = np.array([prior.coordinate(self.truth[name]) for name, prior in self.priors.items()])
        starts = [truth, truth + 2, truth - 2]
        starts.append(
            [p.a if p.kind in ("Normal", "Cauchy", "LogNormal") else 0 for p in self.priors.values()]
        )
        if self.family == "cauchy":
            starts += list(np.quantile(self.y, np.linspace(0, 1, 21), method="nearest")[:, None])

        def objective(u):
            return min(-self._log_density(u, with_prior), 1e300)

        options = {"xatol": np.inf, "fatol": 1e-7, "maxfev": 400}
        sizes = np.vstack([np.zeros(len(truth)), np.diag(0.03 * np.abs(truth) + 1e-4)])
        ends = [
            optimize.minimize(
                objective, u, method="Nelder-Mead", options=options | {"initial_simplex": u + sizes}
            )
            for u in np.array(starts, float)
        ]
        return sorted(((-end.fun, end.x) for end in ends), key=lambda pair: -pair[0])

    def highest_log_likelihood(self):
        return self._maxima(with_prior=False)[0][0]

    def _axis(self, index, maxima, count):
        """Nodes that are dense at each maximum that matters, and reach far into the tails."""
        (top, best), axes = maxima[0], []
        circular = list(self.priors.values())[index].kind == "VonMises"
        for log_density, point in maxima:
            steps = 2.0 ** np.arange(-30, 20)
            moved = [u + np.outer([-1, 1], steps) * (i == index) for i, u in enumerate(point)]
            width = steps[np.argmax((self._log_density(moved) < log_density - 0.5).any(0))]
            if log_density > top - 25 and all(abs(point[index] - np.median(axis)) > width for axis in axes):
                reach = np.arcsinh(np.pi / width if circular else 100 if len(self.y) >= 1000 else 1e7)
                axes.append(point[index] + width * np.sinh(np.linspace(-reach, reach, count)))
                if circular:
                    return best[index] + axes[0] - point[index]
        return np.unique(np.concatenate(axes))

    @np.errstate(all="ignore")
    def reference(self):
        """The exact ``Marginal`` of each parameter, from a grid that is refined where the mass lies."""
        maxima, dimension = self._maxima(with_prior=True), len(self.priors)
        count = (61 if len(self.y) >= 1000 else 241) * (1 if dimension > 1 else 9)
        axes = [self._axis(i, maxima, count) for i in range(dimension)]
        for refined in (False, True):
            log_density = self._log_density(np.ix_(*axes))
            cells = functools.reduce(np.multiply.outer, map(_widths, axes))
            masses = np.exp(log_density - log_density.max()) * cells
            marginals = [np.moveaxis(masses, i, 0).reshape(len(axes[i]), -1).sum(1) for i in range(dimension)]
            if not refined:
                axes = [_refined(*pair) for pair in zip(axes, marginals, strict=True)]
        return {
            name: _marginal(prior, axis, masses / masses.sum())
            for (name, prior), axis, masses in zip(self.priors.items(), axes, marginals, strict=True)
        }


def _widths(axis):
    return np.diff(np.concatenate([axis[:1], (axis[1:] + axis[:-1]) / 2, axis[-1:]]))


def _refined(axis, masses):
    """As many nodes, closer together where the masses are large."""
    first, last = np.flatnonzero(masses > 1e-20 * masses.max())[[0, -1]]
    kept = slice(max(first - 1, 0), last + 2)
    need = (masses[kept] / masses.max()) ** 0.25
    reached = np.append(0, np.cumsum(need[1:] + need[:-1] + 0.5))
    return np.interp(np.linspace(0, reached[-1], len(axis)), reached, axis[kept])


def _marginal(prior, axis, masses):
    values = prior.value(axis)
    if circular := prior.kind == "VonMises":
        direction = np.angle(masses @ np.exp(1j * values))
        values = direction + np.angle(np.exp(1j * (values - direction)))
    order = np.argsort(values, kind="stable")
    return Marginal(values[order], masses[order], circular)


def cases(seed=0, repeats=4):
    """84 structures, each a family with one author's priors at one size, and ``repeats`` cases of each."""
    rng, result = np.random.default_rng(seed), []
    for name, family in FAMILIES.items():
        sizes = rng.permutation(SIZES).reshape(3, 2)
        for author, row, repeat in itertools.product(range(3), range(2), range(repeats)):
            style = "heavy" if author == 2 else ("vague", "weak", "conflict", "tight")[repeat % 4]
            scale = 10.0 ** rng.integers(-3, 5)
            truth = dict(zip(family.ranges, map(float, family.truth(rng, scale)), strict=True))
            priors = {}
            for parameter, kind in family.ranges.items():
                guess = 10 ** np.round(np.log10(truth[parameter])) if kind == "positive" else 1.0
                unit = scale if parameter in family.scaled else guess
                priors[parameter] = _prior(AUTHORS[kind][author], style, truth[parameter], unit, rng)
            y = family.simulate(rng, sizes[author, row], *truth.values())
            result.append(Case(name, style, priors, truth, y))
    return result
