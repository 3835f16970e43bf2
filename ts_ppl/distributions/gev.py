"""The generalised extreme value distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

# Near zero the ratios below, and above all their derivatives, cancel; their series do not.
_SERIES_BELOW = 0.05
_LOG1P_SERIES = [(-1) ** n / (n + 1) for n in range(11)]
_EXPM1_SERIES = list(1 / np.cumprod(np.arange(1.0, 9)))
# log Gamma(1 - x) / x: Euler's constant, then zeta(n) / n.
_LOG_GAMMA_SERIES = [np.euler_gamma, 0.8224670334, 0.4006856344, 0.2705808084, 0.2073855510, 0.1695571770]


def _ratio(function: Any, series: list[Any], x: Any) -> jax.Array:
    """``function(x) / x``, smooth through zero."""
    small = jnp.abs(x) < _SERIES_BELOW
    near, far = jnp.where(small, x, 0.0), jnp.where(small, _SERIES_BELOW, x)
    total: Any = 0.0
    for coefficient in reversed(series):
        total = total * near + float(coefficient)
    return jnp.where(small, total, function(far) / far)


class GEV(Distribution):
    """The generalised extreme value distribution, with Coles's sign.

    The CDF is ``exp(-(1 + concentration * (x - loc) / scale) ** (-1 / concentration))``. A positive
    ``concentration`` gives a heavy upper tail, zero the Gumbel, and a negative one an upper end point.
    SciPy's ``genextreme`` takes ``c = -concentration``.

    ``support`` is the real line, because which end is bounded changes with the sign of ``concentration``.
    Beyond the end point ``log_prob`` is -inf, with a zero gradient.
    """

    arg_constraints = {  # noqa: RUF012
        "loc": constraints.real,
        "scale": constraints.positive,
        "concentration": constraints.real,
    }
    support = constraints.real
    reparametrized_params = ["loc", "scale", "concentration"]  # noqa: RUF012

    def __init__(
        self, loc: Any = 0.0, scale: Any = 1.0, concentration: Any = 0.0, *, validate_args: bool | None = None
    ):
        self.loc, self.scale, self.concentration = promote_shapes(loc, scale, concentration)
        shape = np.broadcast_shapes(jnp.shape(loc), jnp.shape(scale), jnp.shape(concentration))
        super().__init__(shape, validate_args=validate_args)

    @property
    def regular(self) -> Any:
        """Is the Fisher information finite? The density must vanish fast enough at the moving end point."""
        return self.concentration > -0.5

    def _to_gumbel(self, value: Any) -> tuple[jax.Array, jax.Array]:
        """The standard Gumbel value at the same quantile (0 outside the support), and where it is inside."""
        z = (value - self.loc) / self.scale
        inside = ~(self.concentration * z <= -1) & ~jnp.isinf(z)
        z = jnp.where(inside, z, 0.0)
        gumbel = z * _ratio(jnp.log1p, _LOG1P_SERIES, self.concentration * z)
        # Where exp(-gumbel) would overflow the density is zero anyway, and the gradient would be NaN.
        inside &= ~(gumbel < -0.9 * float(np.log(jnp.finfo(gumbel.dtype).max)))
        return jnp.where(inside, gumbel, 0.0), inside

    def _from_gumbel(self, gumbel: Any) -> jax.Array:
        return self.loc + self.scale * gumbel * _ratio(jnp.expm1, _EXPM1_SERIES, self.concentration * gumbel)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self._from_gumbel(jax.random.gumbel(key, sample_shape + self.batch_shape))

    @validate_sample
    def log_prob(self, value: Any) -> jax.Array:
        gumbel, inside = self._to_gumbel(value)
        log_density = -jnp.log(self.scale) - (1 + self.concentration) * gumbel - jnp.exp(-gumbel)
        return jnp.where(inside, log_density, -jnp.inf)

    def log_log_cdf(self, value: Any) -> jax.Array:
        """``log(-log(cdf(value)))``, which keeps its precision in both tails."""
        gumbel, inside = self._to_gumbel(value)
        return jnp.where(inside, -gumbel, jnp.where(value > self.loc, -jnp.inf, jnp.inf))

    def cdf(self, value: Any) -> jax.Array:
        return jnp.exp(-jnp.exp(jnp.minimum(self.log_log_cdf(value), 10.0)))

    def icdf(self, q: Any) -> jax.Array:
        at_end = (q == 0) | (q == 1)
        side = jnp.where(q == 1, 1.0, -1.0)
        bounded = side * self.concentration < 0
        end = self.loc - self.scale / jnp.where(bounded, self.concentration, 1.0)
        inner = self._from_gumbel(-jnp.log(-jnp.log(jnp.where(at_end, 0.5, q))))
        return jnp.where(at_end, jnp.where(bounded, end, side * jnp.inf), inner)

    @property
    def mean(self) -> jax.Array:
        finite = self.concentration < 1
        xi = jnp.where(finite, self.concentration, 0.0)
        slope = _ratio(lambda x: gammaln(1 - x), _LOG_GAMMA_SERIES, xi)
        return jnp.broadcast_to(jnp.where(finite, self._from_gumbel(slope), jnp.inf), self.batch_shape)

    @property
    def variance(self) -> jax.Array:
        finite = self.concentration < 0.5
        xi = jnp.where(finite, self.concentration, 0.0)
        # The variance is (scale / xi)^2 Gamma(1 - xi)^2 expm1(excess xi^2).
        series = [c * (2 ** (n + 2) - 2) for n, c in enumerate(_LOG_GAMMA_SERIES[1:])]
        excess = _ratio(lambda x: (gammaln(1 - 2 * x) - 2 * gammaln(1 - x)) / x, series, xi)
        unit = jnp.exp(2 * gammaln(1 - xi)) * excess * _ratio(jnp.expm1, _EXPM1_SERIES, excess * xi**2)
        return jnp.broadcast_to(jnp.where(finite, self.scale**2 * unit, jnp.inf), self.batch_shape)
