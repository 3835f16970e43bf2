"""How often bootstrap intervals cover the truth, and how often the mismatch verdict is given."""

import warnings

import numpy as np
from harness import options

from ts_ppl._core.errors import ReliabilityWarning
from ts_ppl.matching import affine, match_many

START, TRUTH = {"gain": 1.0, "offset": 0.0}, {"gain": 3.0, "offset": 500.0}
rng = np.random.default_rng(0)
FAMILIES = {
    "Gaussian": rng.standard_normal,
    "Cauchy": rng.standard_cauchy,
    "exponential": rng.standard_exponential,
    "uniform": rng.random,
}


def fit(measured, reference, repeats, size):
    x, z = (FAMILIES[family]((repeats, size)) for family in (measured, reference))
    return match_many(affine(x, TRUTH), z, affine, START)


def share(events):
    return f"{events.mean():.3f} ± {events.std() / np.sqrt(len(events)):.3f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", ReliabilityWarning)  # the verdicts are counted instead
    unit = 5 if options(__doc__).quick else 100
    for name in ("Gaussian", "Cauchy", "exponential"):
        intervals = fit(name, name, 2 * unit, 100).interval(0.9, num_resamples=200)
        covered = {
            key: share((low < TRUTH[key]) & (TRUTH[key] < high)) for key, (low, high) in intervals.items()
        }
        print(f"90% interval, {name}, n = m = 100: {covered}")
    for name in FAMILIES:
        alike = fit(name, name, 20 * unit, 100).alike
        print(f"False mismatches, {name}, n = m = 100: {(~alike).sum()} of {len(alike):,}")
    for name in ("Cauchy", "exponential", "uniform"):
        rates = {
            size: f"{(~fit(name, 'Gaussian', unit, size).alike).mean():.0%}" for size in (100, 300, 1000)
        }
        print(f"Mismatches found, {name} against Gaussian, by n = m: {rates}")
