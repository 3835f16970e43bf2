"""First values for training, so that an estimator serves series that start elsewhere than the bound one.

They are drawn independently of the parameters. The posterior given a whole series is then the model's own,
which takes them as fixed.
"""

from dataclasses import replace

import numpy as np

from ts_ppl._core.seeds import generator
from ts_ppl.model.generative import whole_series
from ts_ppl.simulation.chunking import joined
from ts_ppl.simulation.sampler import Sampler

_PILOTS, _SLOW_PILOTS, _EACH = 1024, 32, 8
_EARLY, _FAR = 16, 100.0


def with_varied_starts(sampler: Sampler, batch: int | None = None) -> Sampler:
    """The sampler with a pool of first values: the bound ones, and stretches of other simulated series.

    Those are drawn ``batch`` at a time, as later draws will be, so that nothing more is compiled.
    """
    problem = sampler.problem
    if not (every := whole_series(problem)):
        return sampler
    bound = {name: problem.inputs[series.path].flat[series.first][None] for name, series in every.items()}
    pilot = replace(sampler, starts=bound, entropy=sampler.entropy ^ 2**61, repeats=1)
    count, rng = _SLOW_PILOTS if sampler.slow else _PILOTS, generator(sampler.entropy, 4)
    # Log-uniform, since a series that wanders moves on all scales. One in eight stays at the start.
    steps = min(series.positions.shape[series.axis] - series.lead for series in every.values())
    shifts = np.rint(steps ** rng.random((count, _EACH))).astype(int) * (np.arange(_EACH) > 0)
    parts, done = [], 0
    for chunk in pilot.chunks(0, count, batch or pilot.chunk_size(2**30)):
        rows = {name: np.moveaxis(chunk[name], 1 + series.axis, 1) for name, series in every.items()}
        size = len(next(iter(rows.values())))
        places = np.arange(size)[:, None, None], shifts[done : (done := done + size), :, None]
        parts.append({n: rows[n][places[0], places[1] + np.arange(s.lead)] for n, s in every.items()})
    pool = {name: values.reshape(-1, *values.shape[2:]) for name, values in joined(parts).items()}
    keep = shifts.ravel() == 0
    keep |= np.all([_are_moderate(values, shifts.ravel()) for values in pool.values()], axis=0)
    return replace(sampler, starts={n: np.moveaxis(pool[n][keep], 1, 1 + s.axis) for n, s in every.items()})


def _are_moderate(values: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Marks the stretches that have not exploded, judged by how far most series move in their first steps."""
    with np.errstate(invalid="ignore", over="ignore"):
        moves = np.abs(values.astype(float) - values[0]).reshape(len(values), -1).max(1)
    early = moves[(shifts > 0) & (shifts <= _EARLY) & np.isfinite(moves)]
    return moves <= _FAR * np.quantile(np.append(early, 0.0), 0.9)
