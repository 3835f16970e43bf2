"""Distance from the exact posterior mean, in posterior sds, and training time, beside sbi and BayesFlow."""

import exact
import numpy as np
import sbibm_tasks
from gallery_models import GALLERY
from harness import fresh, has_data, options, print_table
from methods import fit

from ts_ppl._core.labels import flatten


def measure(name, method, count, quick):
    if name in GALLERY:
        problem, (data, means, sds) = GALLERY[name](), exact.reference(name)
        shapes = {target: problem.sites[target].shape for target in problem.targets}
        means, sds = flatten(means, shapes), flatten(sds, shapes)
    else:
        problem, data, means, sds = sbibm_tasks.task(name)
    estimate, seconds = fit(method, problem, count, quick)
    z = (estimate(data) - means) / sds
    row = {"model": name, "method": method, "simulations": count or "default"}
    return row | {
        "median abs z": float(np.median(np.abs(z))),
        "relative risk": 1 + float((z**2).mean()),
        "training s": seconds,
    }


def table(title, names, methods, count, quick):
    runs = [(method, n) for method in methods for n in ((None, count) if method == "ts_ppl" else (count,))]
    for name in names:
        print_table(f"{title}: {name}", [fresh(measure, name, method, n, quick) for method, n in runs])


if __name__ == "__main__":
    chosen = options(__doc__, ("gallery", "sbibm", "peers"))
    peers = ["sbi", "BayesFlow"] if "peers" in chosen.sections else []
    if "gallery" in chosen.sections:
        table("Gallery", GALLERY, ["ts_ppl", *peers], 20_000, chosen.quick)
    if "sbibm" in chosen.sections and has_data("sbibm"):
        table("sbibm", sbibm_tasks.WITH_MOMENTS, ["ts_ppl", *peers[:1]], 10_000, chosen.quick)
