"""What draws alone show of a site's support and of the structure of its rows, where no model tells."""

from dataclasses import replace

import numpy as np

from ts_ppl._core.domain import Domain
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


def with_empirical_kind(block: Block, table: np.ndarray) -> Block:
    """``block`` with the kind that rank tests on the data sets ``(data sets, columns, rows)`` suggest."""
    table = table[np.isfinite(table).all((1, 2))]
    count, _, rows = table.shape
    shuffled = np.random.default_rng(0).permuted(table, axis=-1)

    def evidence(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centred = values - np.median(values, axis=-1, keepdims=True)
        scores = np.tanh(centred / (np.abs(centred).mean(-1, keepdims=True) + 1e-300))
        both = np.concatenate([scores, np.abs(scores)], axis=1)
        both = both - both.mean(-1, keepdims=True)
        both /= np.sqrt(np.square(both).mean(-1, keepdims=True)) + 1e-12
        products = [np.vecdot(both[..., k:], both[..., :-k]) for k in range(1, min(13, rows))]
        lagged = np.stack(products, -1).reshape(count, -1)
        flat = both[:, : block.columns].reshape(-1, rows)
        top = np.linalg.svd(flat[:1000, :1000], compute_uv=False)[0] ** 2
        moments = np.concatenate([lagged, lagged**2, both.reshape(count, -1)[:, :2000]], axis=1)
        return moments, top

    (seen, seen_top), (null, null_top) = evidence(table), evidence(shuffled)
    gap = seen - null
    scores = np.abs(gap.mean(0)) / (gap.std(0) + 1e-12) * count**0.5
    if scores.max() < 5.5 and seen_top < 1.3 * null_top:
        return block
    # Rows that differ in distribution may be unrelated features, which only the values themselves keep.
    block = replace(block, whole=bool(np.quantile(scores[-min(2000, 2 * block.columns * rows) :], 0.75) > 3))
    centred = table - table.mean(-1, keepdims=True)
    flat = centred.reshape(-1, rows)[:2048]
    return replace(block, kind="series", design=span(flat.T, 16)[:, 1:] if seen_top > 2 * null_top else None)
