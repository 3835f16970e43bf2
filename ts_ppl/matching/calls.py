"""The public calls: one problem, or many."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ts_ppl._core import seeds
from ts_ppl._core.errors import DataError, ReliabilityWarning
from ts_ppl.matching import samples
from ts_ppl.matching.adversarial import Adversarial
from ts_ppl.matching.correlation import Correlation
from ts_ppl.matching.fitting import Fitter, Samples
from ts_ppl.matching.generator import Generator
from ts_ppl.matching.method import Method
from ts_ppl.matching.moments import Moments
from ts_ppl.matching.noise import Noise, Paired
from ts_ppl.matching.parameters import Layout
from ts_ppl.matching.result import Match
from ts_ppl.matching.robust import Huber, Robust
from ts_ppl.matching.transforms import Neural

_METHODS: dict[str, Callable[[], Method]] = {
    "correlation": Correlation,
    "adversarial": Adversarial,
    "moments": Moments,
    "huber": Huber,
    "robust": Robust,
}
_ADVICE = {
    "not converged": "The search has not converged. Raise the method's max_steps, or try another init.",
    "mismatch": (
        "No parameters were found that make the samples alike. Look at .plot(): the transform may lack a "
        "parameter or a noise term, x may hold outliers, another init may lead to a better optimum, or a "
        "step such as rounding may hide the parameters' effect."
    ),
    "unidentified": (
        "Some change of the parameters moves no sample, so their values are arbitrary. Remove unused or "
        "redundant parameters, and replace steps such as rounding by smooth functions."
    ),
}


def match(
    x: Any,
    z: Any,
    transform: Callable[..., Any],
    init: Any,
    *,
    method: str | Method = "correlation",
    noise: Any = None,
    seed: seeds.Seed = 0,
) -> Match:
    """Estimates ``params`` in ``x = transform(z, params)`` from two unpaired samples.

    Args:
        x: The measurements, of shape ``(n,)`` or ``(n, d)``.
        z: The reference samples, one per row.
        transform: Maps an array of reference samples, row by row, to samples like ``x``. Written with
            operators or ``jax.numpy`` it is compiled; written with NumPy it is differenced, more slowly.
        init: Starting parameters: a number, an array or any pytree. Where several values fit equally, as
            the two signs of a gain do on symmetric data, it picks among them.
        method: ``"correlation"``, ``"adversarial"``, ``"moments"``, ``"huber"``, ``"robust"``, or the
            object of that name with its options.
        noise: Samples of additive noise, a ``Noise`` with options, or ``Paired(w)`` for
            ``transform(z, w, params)``.
        seed: For subsamples, restarts and the pairing of noise.

    Returns:
        A ``Match``, whose ``params`` are shaped like ``init``. Any status but ``"ok"`` comes with a
        ``ReliabilityWarning``.
    """
    samples.check_column_order(x, z)
    noise = _as_noise(noise)
    problem = [samples.read_measurements(x, "x"), samples.read(z, "z")]
    if noise is not None:
        problem.append(samples.read(noise.samples, "noise"))
    return _run([tuple(problem)], None, samples.column_names(x), transform, init, method, noise, seed)


def match_many(
    x: Any,
    z: Any,
    transform: Callable[..., Any],
    init: Any,
    *,
    method: str | Method = "correlation",
    noise: Any = None,
    seed: seeds.Seed = 0,
) -> Match:
    """``match`` for many problems at once; every field of the result gains a leading axis.

    ``x`` holds one sample per problem: a stacked array, a list, a mapping or a pandas group-by. Sizes may
    differ. ``z`` and the noise samples each come in one of those forms, or as one sample that all share.
    """
    groups = samples.split(x, "x")
    first = next(iter(groups.values()))
    samples.check_column_order(first, z)
    noise = _as_noise(noise)
    parts = [[samples.read_measurements(values, f"x[{label!r}]") for label, values in groups.items()]]
    if len(widths := {values.shape[1] for values in parts[0]}) > 1:
        raise DataError(f"The samples in x have {sorted(widths)} columns. Give them all the same columns.")
    parts.append(samples.read_each(z, "z", groups))
    if noise is not None:
        parts.append(samples.read_each(noise.samples, "noise", groups))
    # A group-by names each of its Series after the column, which is what the plot should show.
    names = samples.column_names(first) if hasattr(x, "ngroups") or hasattr(first, "columns") else None
    return _run(list(zip(*parts, strict=True)), list(groups), names, transform, init, method, noise, seed)


def _as_noise(noise: Any) -> Noise | Paired | None:
    return noise if noise is None or isinstance(noise, Noise | Paired) else Noise(noise)


def _as_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and method in _METHODS:
        return _METHODS[method]()
    raise ValueError(f"method must be one of {list(_METHODS)} or an object such as Huber(), not {method!r}.")


def _run(
    problems: list[Samples],
    labels: list[Hashable] | None,
    columns: list[str] | None,
    transform: Callable[..., Any],
    init: Any,
    method: str | Method,
    noise: Noise | Paired | None,
    seed: seeds.Seed,
) -> Match:
    for _, z, *w in problems:
        if isinstance(noise, Paired) and len(w[0]) != len(z):
            raise DataError(
                f"z has {len(z)} samples and the paired w has {len(w[0])}. Pass one w for each z, or pass "
                "independent noise as noise=w."
            )
    layout = Layout(init, flexible=isinstance(transform, Neural))
    generator = Generator(transform, layout, noise, problems[0][0].shape[1])
    if labels is not None:
        generator = generator.for_many(ragged=len({len(problem[1]) for problem in problems}) > 1)
    fitter = Fitter(generator, _as_method(method), int(seeds.generator(seed).integers(2**63)))
    result = Match(fitter, problems, fitter.fit(problems, layout.start), labels, columns)
    for status, advice in _ADVICE.items():
        if len(rows := np.flatnonzero(np.atleast_1d(result.status) == status)):
            where = f"{len(rows)} of {len(labels)} problems, first {labels[rows[0]]!r}: " if labels else ""
            warnings.warn(where + advice, ReliabilityWarning, stacklevel=3)
    return result
