"""The accelerator's path, run on the CPU: each summary gives the same numbers when JAX compiles it."""

import jax
import numpy as np
import pytest
import scipy

from ts_ppl import summaries
from ts_ppl._core.domain import Domain
from ts_ppl.summaries.base import Context
from ts_ppl.summaries.block import Block
from ts_ppl.summaries.iid.censored import CensoredQuantiles
from ts_ppl.summaries.regression.least_squares import span
from ts_ppl.summaries.regression.nearest_curves import NearestCurves
from ts_ppl.summaries.series import dynamics
from ts_ppl.summaries.series.given_start import ConditionalLeastSquares
from ts_ppl.summaries.series.spectrum import sine_transform
from ts_ppl.summaries.series.variance_profile import VarianceProfile

ROWS = 60
RNG = np.random.default_rng(0)
DESIGN = span(RNG.normal(size=(ROWS, 2)))[:, 1:]
POSITIVE, COUNTS = Domain(np.array(0.0)), Domain(np.array(-0.5), discrete=True)
BINARY = Domain(np.array(-0.5), np.array(1.5), discrete=True)
REAL = RNG.normal(size=(40, ROWS, 2)).cumsum(1) * 0.1 + RNG.normal(size=(40, ROWS, 2))
WAVES = np.sin(RNG.uniform(0.1, 1.5, (600, 1, 1)) * np.arange(ROWS))
CASES = [
    (summaries.Quantiles([0.1, 0.5]), {"domain": POSITIVE, "view": "row spreads"}, np.exp(REAL)),
    (summaries.Quantiles(), {"view": "pooled"}, REAL),
    (summaries.Moments(real=True), {"domain": POSITIVE}, np.exp(REAL)),
    (summaries.Frequencies([0, 1]), {"domain": COUNTS}, RNG.poisson(2, REAL.shape)),
    (summaries.Identity(), {"keep": np.arange(ROWS) % 2 == 0}, REAL),
    (summaries.Autoregressive(3), {}, REAL),
    (summaries.Autoregressive(3, "burg"), {}, REAL),
    (summaries.MovingAverage(2), {}, REAL),
    (summaries.Spectrum(), {}, REAL),
    (summaries.Learned(steps=25), {"kind": "series"}, REAL),
    (summaries.LeastSquares(), {"design": DESIGN, "dispersion": DESIGN, "limits": (1.0,)}, REAL.clip(max=1)),
    (summaries.LeastSquares(), {"design": DESIGN, "domain": COUNTS}, RNG.poisson(2, REAL.shape)),
    (summaries.LeastSquares(), {"design": DESIGN, "domain": BINARY}, (REAL > 0).astype(int)),
    (CensoredQuantiles(np.array([1.0])), {}, REAL[..., :1].clip(max=1)),
    (ConditionalLeastSquares(3), {}, REAL),
    (VarianceProfile(1), {}, REAL[..., :1]),
    (NearestCurves.of(WAVES, Block(("y",), ROWS)), {}, WAVES[:40].mT + 0.3 * REAL[..., :1]),
    (dynamics.Dynamics(), {}, REAL),
    (dynamics.CrossLags(), {}, REAL),
    (dynamics.Ends(), {}, REAL),
    (dynamics.LaggedRegression(), {"design": DESIGN}, REAL),
    (dynamics.PooledLags(), {}, REAL),
]


@pytest.mark.slow
@pytest.mark.parametrize(("summary", "facts", "y"), CASES, ids=[type(case[0]).__name__ for case in CASES])
def test_compiled_summaries_equal_numpy(summary, facts, y):
    block, data = Block(("y",), ROWS, y.shape[2], **facts), {"y": y}
    context = Context([block], ["y"], 1, lambda: data, lambda _: (y[:, 0, :1], data), None, 0, {})
    part = summary.on(block, context)
    with jax.enable_x64(True):
        on_device = jax.device_put(data)
    np.testing.assert_allclose(part.summarise(on_device), part.summarise(data), rtol=1e-4, atol=1e-5)


def test_sine_transform_is_scipys():
    expected = scipy.fft.dst(REAL.mT, type=1, norm="ortho")
    np.testing.assert_allclose(sine_transform(REAL.mT), expected, atol=1e-12)
