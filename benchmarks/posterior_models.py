"""The four posteriordb models, and their reference means and sds."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ts_ppl as ts


@ts.simulator(targets=["theta", "mu", "tau"])
def eight_schools(J, y, sigma):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", J):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("effect", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


@ts.simulator(targets=["mu", "sigma", "theta"])
def gauss_mix(N, y):
    mu = numpyro.deterministic("mu", jnp.sort(numpyro.sample("unsorted", dist.Normal(0, 2).expand([2]))))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    components = dist.Categorical(jnp.stack([theta, 1 - theta]))
    with numpyro.plate("rows", N):
        numpyro.sample("y", dist.MixtureSameFamily(components, dist.Normal(mu, sigma)), obs=y)


@ts.simulator
def kidiq(kid_score, mom_iq, **_):
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


@ts.simulator
def ar5(K, T, y):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([K]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    past = jnp.stack([y[K - lag : T - lag] for lag in range(1, K + 1)], 1)
    numpyro.sample("y", dist.Normal(alpha + past @ beta, sigma), obs=y[K:])


POSTERIORDB = {"eight_schools": eight_schools, "gauss_mix": gauss_mix, "kidiq": kidiq, "ar5": ar5}


def posteriordb(folder, name):
    """The problem, and a function from a Posterior to its worst errors in mean (in sds) and sd (relative)."""
    data, reference = (json.loads((folder / name / f"{f}.json").read_text()) for f in ("data", "reference"))

    def errors(posterior):
        rows = []
        for label, exact in reference["parameters"].items():
            site, _, index = label.rstrip("]").partition("[")
            mean, sd = (
                np.ravel(found[site])[int(index or 1) - 1] for found in (posterior.mmse, posterior.sd)
            )
            rows.append([(mean - exact["mean"]) / exact["sd"], sd / exact["sd"] - 1])
        return np.abs(rows).max(0)

    return POSTERIORDB[name].bind(**data), errors
