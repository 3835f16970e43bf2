"""The basic reproduction number of an influenza outbreak, from a stochastic SIR simulator with no likelihood.

The data are the boys in bed on each day from 22 January 1978, at an English boarding school of 763 (British
Medical Journal, 4 March 1978).
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import ts_ppl as ts

IN_BED = np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4])
PUPILS, STEPS_A_DAY = 763, 4


def outbreak(rng, infection, recovery, noise):
    """A binomial chain from one case on the day before the first count. Each count has a lognormal error."""
    susceptible, infected, counts = PUPILS - 1, 1, []
    for step in range(1, STEPS_A_DAY * len(IN_BED) + 1):
        caught = rng.binomial(susceptible, -np.expm1(-infection * infected / PUPILS / STEPS_A_DAY))
        cured = rng.binomial(infected, -np.expm1(-recovery / STEPS_A_DAY))
        susceptible, infected = susceptible - caught, infected + caught - cured
        if step % STEPS_A_DAY == 0:
            counts.append(infected)
    return rng.poisson(counts * rng.lognormal(0, noise, len(counts)))


@ts.simulator
def influenza(in_bed):
    infection = numpyro.sample("infection", dist.LogNormal(np.log(1.5), 0.5))  # contacts a day
    recovery = numpyro.sample("recovery", dist.LogNormal(np.log(0.5), 0.4))  # a day
    noise = numpyro.sample("noise", dist.LogNormal(np.log(0.25), 0.5))
    numpyro.deterministic("R0", infection / recovery)
    counts = dist.constraints.nonnegative_integer
    box = ts.distributions.BlackBox(outbreak, infection, recovery, noise, shape=len(in_bed), support=counts)
    numpyro.sample("in_bed", box, obs=in_bed)


report = ts.compare(influenza.bind(IN_BED))
posterior = report.results["Posterior"]
print(posterior)
# A new question needs no new training: what share must be immune to stop such an outbreak?
immune = 1 - 1 / posterior.draws["R0"]
print(
    "Herd immunity at {:.0%} (90% interval {:.0%} to {:.0%})".format(*np.quantile(immune, [0.5, 0.05, 0.95]))
)
print("Report:", report.save_html("out/epidemic.html", title="Influenza at a boarding school"))
