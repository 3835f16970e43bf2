"""The public calls: one problem, or many."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ts_ppl._core import seeds
from ts_ppl._core.errors import ModelError, ReliabilityWarning
from ts_ppl._core.limits import require_choice
from ts_ppl.matching.adversarial import Adversarial
from ts_ppl.matching.correlation import Correlation
from ts_ppl.matching.fitting import Matcher
from ts_ppl.matching.generator import Generator, ParameterLayout, TransformSnapshot
from ts_ppl.matching.moments import Huber, Moments, Robust
from ts_ppl.matching.result import Match
from ts_ppl.matching.samples import MatchData, read_many, read_one
from ts_ppl.matching.solvers import Method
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
    return _fit(read_one(x, z, noise), transform, init, method, seed)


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
    return _fit(read_many(x, z, noise), transform, init, method, seed)


def _fit(
    data: MatchData, transform: Callable[..., Any], init: Any, method: str | Method, seed: seeds.Seed
) -> Match:
    if not callable(transform):
        raise ModelError(f"transform must be a function transform(z, params), not {transform!r}.")
    if not isinstance(method, Method):
        require_choice("method", method, _METHODS, otherwise="an object such as Huber()")
        method = _METHODS[method]()
    labels, (x, *inputs) = data.labels, data.problems[0]
    layout = ParameterLayout(init, flexible=isinstance(transform, Neural))
    ragged = len({len(problem[1]) for problem in data.problems}) > 1
    generator = Generator(transform, layout, data.noise, x.shape[1], many=labels is not None, ragged=ragged)
    matcher = Matcher(generator, method, int(seeds.generator(seed).integers(2**63)))
    fits = matcher.fit(data.problems, layout.start)
    result = Match(matcher, data, fits, TransformSnapshot(generator, fits.theta[0], inputs))
    for status, advice in _ADVICE.items():
        if len(rows := np.flatnonzero(np.atleast_1d(result.status) == status)):
            where = f"{len(rows)} of {len(labels)} problems, first {labels[rows[0]]!r}: " if labels else ""
            warnings.warn(where + advice, ReliabilityWarning, stacklevel=3)
    return result
