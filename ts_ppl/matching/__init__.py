"""Density matching: estimate a transformation from two unpaired samples."""

from ts_ppl.matching.adversarial import Adversarial
from ts_ppl.matching.calls import match, match_many
from ts_ppl.matching.correlation import Correlation, kernel_sums
from ts_ppl.matching.kernels import Gaussian, Kernel, Laplace
from ts_ppl.matching.moments import Huber, Moments, Robust
from ts_ppl.matching.result import Match
from ts_ppl.matching.samples import Noise, Paired
from ts_ppl.matching.solvers import Method
from ts_ppl.matching.transforms import Neural, affine, matrix, scale, shift

__all__ = [
    "Adversarial",
    "Correlation",
    "Gaussian",
    "Huber",
    "Kernel",
    "Laplace",
    "Match",
    "Method",
    "Moments",
    "Neural",
    "Noise",
    "Paired",
    "Robust",
    "affine",
    "kernel_sums",
    "match",
    "match_many",
    "matrix",
    "scale",
    "shift",
]
