"""Applies an estimator to any number of data sets, a few megabytes at a time."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ts_ppl._core.labels import flatten
from ts_ppl._core.limits import require_memory
from ts_ppl._core.progress import progress
from ts_ppl._core.threads import in_threads, single_blas
from ts_ppl.regressors.base import Guess
from ts_ppl.summaries.block import SIZE
from ts_ppl.two_stage.data_sets import DataSets

if TYPE_CHECKING:
    from ts_ppl.two_stage.estimator import Estimator

_Summaries = tuple[np.ndarray, list[np.ndarray]]  # positions, and each part's summaries
_CHUNKS_AT_ONCE = 16


class Results(NamedTuple):
    """A row for each data set, of NaN where it is invalid, and the reasons by position."""

    guess: Guess
    excess: np.ndarray  # above 1 where the data are atypical
    atypical: dict[int, str]
    invalid: dict[int, str]


def _summaries(estimator: "Estimator", sets: DataSets, invalid: dict[int, str]) -> Iterator[_Summaries]:
    """Those of the usable data sets. Adds the others to ``invalid``."""
    for stacks in sets.chunks():
        positions, summaries = [], []
        for rows, data in stacks:
            if faults := estimator.reader.faults(data):
                invalid |= {int(rows[i]): why for i, why in faults.items()}
                rows = np.delete(rows, list(faults))
                data = {site: np.delete(values, list(faults), 0) for site, values in data.items()}
            if estimator.first_stage.sizes:
                data[SIZE] = np.full(len(rows), next(iter(data.values())).shape[1])
            if len(rows):
                positions.append(rows)
                summaries.append(estimator.first_stage.summarise(data))
        if positions:
            yield np.concatenate(positions), [np.concatenate(own) for own in zip(*summaries, strict=True)]


def _second_stage(estimator: "Estimator", chunk: _Summaries, results: Results) -> None:
    """Fills in the chunk's rows of ``results``."""
    rows, inputs, support = chunk[0], estimator.first_stage.encode(chunk[1]), estimator.support
    if not (finite := inputs.finite()).all():
        site = next(iter(estimator.reader.shapes))
        why = f"The summary of site {site!r} is not finite. Rescale the data, or check the summary."
        results.invalid.update(dict.fromkeys(rows[~finite].tolist(), why))
        rows, inputs = rows[finite], inputs.take(finite)
    if len(rows):
        first, guess = (guesses := estimator.rule.guesses(inputs))[0], guesses[-1]
        results.excess[rows], reasons = estimator.typicality.check(inputs, first, guess)
        results.atypical.update({int(rows[i]): why for i, why in reasons.items()})
        point = flatten(support.project(guess.point, guess.scale), support.shapes)
        for whole, part in zip(results.guess, guess._replace(point=point), strict=True):
            whole[rows] = part


def apply(estimator: "Estimator", sets: DataSets) -> Results:
    """The results, with each point inside the support."""
    count, width = len(sets.labels), len(estimator.support.low)
    if count > 1:
        require_memory(count * (48 * width + 50), f"{count:,} estimates", "Pass the data sets in parts.")
    known = np.zeros((count, int(estimator.first_stage.sizes is not None)))
    centre, scale, point = np.full((3, count, width), np.nan)
    results = Results(Guess(centre, scale, point, known), np.zeros(count), {}, dict(sets.invalid))
    with progress("Estimating", count, "data sets") as bar, np.errstate(all="ignore"), single_blas():
        # The first stage may trace the user's model, which only one thread at a time can do.
        chunks = _summaries(estimator, sets, results.invalid)
        while some := list(islice(chunks, _CHUNKS_AT_ONCE)):
            in_threads(lambda chunk: _second_stage(estimator, chunk, results), some)
            bar.update(sum(len(rows) for rows, _ in some))
    return results
