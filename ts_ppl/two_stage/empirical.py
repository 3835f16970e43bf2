"""What draws alone show of a site's support and of the structure of its rows, where no model tells."""

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from ts_ppl._core.domain import Domain
from ts_ppl._core.labels import Shapes, flatten
from ts_ppl.summaries.block import Block, Data
from ts_ppl.summaries.regression.least_squares import span


def empirical_domains(sample: Data, data: Data) -> dict[str, Domain]:
    domains = {}
    for name, values in data.items():
        finite = sample[name][np.isfinite(sample[name])]
        least, most = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
        discrete = bool((finite == np.round(finite)).all())
        # Positive data count as bounded by zero only if they range too widely for that to be an accident.
        positive = least >= 0 if discrete else least > 0 and np.median(finite) > 2 * least
        high = 1.0 if discrete and positive and most <= 1 else np.inf
        domains[name] = Domain(np.array(0.0 if positive else -np.inf), np.array(high), discrete=discrete)
    return domains


def condition_curves(conditions: np.ndarray) -> np.ndarray | None:
    """Curves that span smooth functions of each row's ``conditions`` ``(rows, k)``; None if all are alike."""
    settings, which = np.unique(conditions, axis=0, return_inverse=True)
    if len(settings) < 2:
        return None
    if len(settings) <= min(12, len(conditions) // 4):
        return span(np.eye(len(settings))[which.ravel()])[:, 1:]
    varying = conditions[:, np.ptp(conditions, axis=0) > 0]
    scaled = 2 * (varying - varying.min(0)) / np.ptp(varying, axis=0) - 1
    degree = 5 if scaled.shape[1] == 1 else 3 if scaled.shape[1] == 2 else 2 if scaled.shape[1] < 5 else 1
    terms = (t for d in range(degree) for t in combinations_with_replacement(range(scaled.shape[1]), d + 1))
    return span(np.column_stack([scaled[:, term].prod(1) for term in terms]), 24)[:, 1:]


def _rows_have_roles(table: np.ndarray, parameters: np.ndarray) -> bool:
    """Does some row follow a parameter otherwise than the other rows do?

    Noisy copies of exchangeable parameters are exchangeable too, yet their order is all that tells the
    parameters apart.
    """

    def scores(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """Bounded measures of position and of distance from the middle, one after the other along axis 1."""
        centred = values - np.median(values, axis=axes, keepdims=True)
        bounded = np.tanh(centred / (2 * np.median(np.abs(centred), axis=axes, keepdims=True) + 1e-300))
        return np.concatenate([bounded, np.abs(bounded)], axis=1)

    rows, causes = scores(table[..., :512], (0, 2)), scores(np.nan_to_num(parameters[:, :128]), (0,))
    rows, causes = (rows - rows.mean(-1, keepdims=True)).reshape(len(rows), -1), causes - causes.mean(0)
    return bool((np.abs(causes.T @ rows) > 5.5 * np.sqrt((causes**2).T @ rows**2) + 1e-9).any())


def with_empirical_kind(
    block: Block, draws: Data, parameters: Shapes, curves: np.ndarray | None = None
) -> Block:
    """``block`` with the kind that tests on ``draws`` of its sites and of the ``parameters`` suggest.

    ``curves`` are those of the rows' known conditions.
    """
    table = block.domain.to_real(block.read(draws))
    finite = np.isfinite(table).all((1, 2))
    table = table[finite]
    count, _, rows = table.shape
    shuffled = np.random.default_rng(0).permuted(table, axis=-1)

    def evidence(values: np.ndarray, design: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        centred = values - np.median(values, axis=-1, keepdims=True)
        scores = np.tanh(centred / (np.abs(centred).mean(-1, keepdims=True) + 1e-300))
        both = np.concatenate([scores, np.abs(scores)], axis=1)
        both = both - both.mean(-1, keepdims=True)
        if design is not None:
            both -= both @ design @ design.T / rows
        both /= np.sqrt(np.square(both).mean(-1, keepdims=True)) + 1e-12
        products = [np.vecdot(both[..., k:], both[..., :-k]) for k in range(1, min(13, rows))]
        lagged = np.stack(products, -1).reshape(count, -1)
        flat = both[:, : block.columns].reshape(-1, rows)
        top = np.linalg.svd(flat[:1000, :1000], compute_uv=False)[0] ** 2
        moments = np.concatenate([lagged, lagged**2, both.reshape(count, -1)[:, :2000]], axis=1)
        return moments, top

    def departures(design: np.ndarray | None = None) -> tuple[np.ndarray, float]:
        """From shuffled rows: each moment's in standard errors, and the strongest curve's as a ratio."""
        (moments, top), (null, null_top) = evidence(table, design), evidence(shuffled, design)
        gap = moments - null
        return np.abs(gap.mean(0)) / (gap.std(0) + 1e-12) * count**0.5, top / null_top

    scores, strength = departures()
    if scores.max() < 5.5 and strength < 1.3 and curves is None:
        has_roles = _rows_have_roles(table, flatten(draws, parameters)[finite])
        return replace(block, kind="design", whole=True) if has_roles else block
    # Rows that differ in distribution may be unrelated features, which only the values themselves keep.
    block = replace(block, whole=bool(np.quantile(scores[-min(2000, 2 * block.columns * rows) :], 0.75) > 3))
    centred = table - table.mean(-1, keepdims=True)
    flat = centred.reshape(-1, rows)[:2048]
    shown = span(flat.T, 16)[:, 1:]
    design = shown if curves is None and strength > 1.3 and rows > 4 * shown.shape[1] else curves
    # Independent trials under different conditions resemble their neighbours only through those conditions.
    if design is not None and departures(design)[0][: 4 * block.columns * min(12, rows - 1)].max() < 5.5:
        return replace(
            block, kind="design", design=design, dispersion=None if block.domain.discrete else design[:, :12]
        )
    return replace(block, kind="series", design=shown if strength > 2 else curves)
