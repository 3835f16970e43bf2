"""Calibrates sensors against a reference batch, with no paired readings and no model of the density.

python examples/matching.py    # writes pictures under out/
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from ts_ppl.matching import Neural, Noise, affine, match, match_many

rng = np.random.default_rng(0)
out = Path("out")
out.mkdir(exist_ok=True)


def parts(*shape):
    """True lengths in mm, from two production lines. The estimator never sees this density."""
    return np.where(rng.random(shape) < 0.7, rng.normal(20, 1, shape), rng.normal(25, 0.6, shape))


def save(result, name):
    figure = result.plot()
    figure.savefig(out / f"matching_{name}.png", dpi=110)
    plt.close(figure)


reference = parts(1500)
start = {"gain": 1.0, "offset": 0.0}

print("One sensor; the true gain is 2.5 and the true offset 450")
readings = pd.Series(2.5 * parts(1000) + 450, name="reading (counts)")
result = match(readings, reference, affine, start)
print(result.to_pandas(prob=0.9, num_resamples=200))
save(result, "sensor")

print("\nThe same sensor with added noise, whose true level is 2")
noise = Noise(rng.normal(size=1000), lambda w, params: params["level"] * w)
noisy = readings + rng.normal(0, 2, len(readings))
print(match(noisy, reference, affine, start | {"level": 1.0}, noise=noise))

print("\nFour sensors at once; the true gains are 1, 2, 3 and 4")
log = pd.concat(
    pd.DataFrame({"sensor": name, "reading": gain * parts(200 * gain) + 450})
    for gain, name in enumerate("ABCD", start=1)
)
print(match_many(log.groupby("sensor")["reading"], reference, affine, start).to_pandas())

print("\nA sensor that saturates along an unknown curve")
curved = pd.Series(500 + 40 * np.tanh((parts(1500) - 21) / 4), name="reading (counts)")
network = Neural(curved, reference)
result = match(curved, reference, network, network.init)
lengths = np.array([19.0, 21.0, 25.0])
truth = 500 + 40 * np.tanh((lengths - 21) / 4)
print(pd.DataFrame({"length": lengths, "fitted": result.transform(lengths), "true": truth}))
save(result, "curve")

print("\nTwo channels with cross-talk; the true matrix is [[1, 0.4], [-0.3, 0.8]]")
mixed = pd.DataFrame(parts(1500, 2) @ np.array([[1, 0.4], [-0.3, 0.8]]).T, columns=["left", "right"])
result = match(mixed, parts(1500, 2), affine, {"gain": np.eye(2), "offset": np.zeros(2)})
print(result.params["gain"].round(2))
save(result, "channels")
