"""A distribution with no density, for the tests of what works without a likelihood."""

import jax
import numpyro.distributions as dist


class OnlyDraws(dist.Distribution):
    support = dist.constraints.real
    pytree_data_fields = ("loc",)

    def __init__(self, loc):
        self.loc = loc
        super().__init__()

    def sample(self, key, sample_shape=()):
        return self.loc + jax.random.normal(key, sample_shape)
