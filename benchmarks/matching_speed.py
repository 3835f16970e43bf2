"""Time, memory and compilations of density matching. Each memory figure comes from a fresh process."""

import jax
import numpy as np
from harness import best_time, fresh, measured, options, print_table, timed

from ts_ppl.matching import Correlation, affine, kernel_sums, match, match_many

START = {"gain": 1.0, "offset": 0.0}
# Name: (sample sizes, columns, options of match given the noise samples).
CASES = {
    "default": ((1_000, 100_000, 1_000_000), 1, lambda w: {}),
    "Laplace kernel, not refined": ((1_000_000,), 1, lambda w: {"method": Correlation("laplace")}),
    "Gaussian kernel": ((2_500, 5_000, 10_000), 1, lambda w: {"method": Correlation("gaussian")}),
    "3 columns": ((25_000, 50_000, 100_000), 3, lambda w: {}),
    "noisy, l = m": ((25_000, 50_000, 100_000), 1, lambda w: {"noise": w}),
    "adversarial": ((25_000, 100_000), 1, lambda w: {"method": "adversarial"}),
}


def direct_sums(x, y):
    """Both double sums, a cache-sized block at a time and in place."""

    def total(first, second):
        result, block = 0.0, np.empty((8, len(second)))
        for rows in first.reshape(-1, 8, 1):
            np.abs(np.subtract(rows, second, out=block), out=block)
            result += np.exp(np.negative(block, out=block), out=block).sum()
        return result

    return total(x, y), total(y, y)


def sums():
    x, y = np.random.default_rng(0).normal(size=(2, 10_000))
    fast_time, direct_time = best_time(lambda: kernel_sums(x, y), 20), best_time(lambda: direct_sums(x, y), 3)
    gap = np.abs(np.divide(kernel_sums(x, y), direct_sums(x, y)) - 1).max()
    print(
        f"Laplace sums, n = m = 10,000: {fast_time * 1e3:.1f} ms sorted, {direct_time * 1e3:.0f} ms direct, "
        f"{direct_time / fast_time:.0f} times faster; they differ by {gap:.0e}"
    )


def calls():
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if "backend_compile" in event else None
    )
    rng = np.random.default_rng(0)

    def once():
        return match(
            500 + 3 * rng.normal(size=1000), rng.normal(size=1000), lambda z, p: p[0] * z + p[1], [1, 0]
        )

    result, first = timed(once)
    print(f"First call, n = m = 1,000: {first:.2f} s, {len(compilations)} compilation(s)")
    compilations.clear()
    again = best_time(once, 20)
    print(f"20 more, new data and a new lambda: {again * 1e3:.0f} ms, {len(compilations)} compilations")
    print(f"Interval from 500 resamples: {timed(result.interval)[1]:.1f} s")
    x, z = rng.normal(size=(2, 1000, 100))
    many = best_time(lambda: match_many(x, z, affine, START), 2)
    single = best_time(
        lambda: [match(*pair, affine, START) for pair in zip(x[:100], z[:100], strict=True)], 2
    )
    print(f"n = m = 100: {many:.2f} ms per problem in a batch of 1,000; {single * 10:.1f} ms one at a time")


def one_case(name, size):
    _, columns, settings = CASES[name]
    signal, z, w, error = np.random.default_rng(0).gamma(3.0, size=(4, size, columns))
    x = 500 + 3 * signal + ("noise" in settings(w)) * error
    result, seconds, memory = measured(lambda: match(x, z, affine, START, **settings(w)))
    row = {"case": name, "n = m": f"{size:,}", "seconds": seconds, "added GB": memory}
    return row | {"gain (true 3)": float(result.params["gain"]), "status": result.status}


if __name__ == "__main__":
    most = 1 if options(__doc__).quick else None
    rows = [fresh(one_case, name, size) for name, (sizes, *_) in CASES.items() for size in sizes[:most]]
    print_table("A gain and an offset", rows)
    calls()
    sums()
