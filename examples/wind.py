"""Wind speeds by month: one estimator for groups of unequal size, saved and loaded again.

The data are Seattle's daily mean wind speeds for 2012 to 2015, in m/s to one decimal. They are NOAA's, in the
public domain, and vega_datasets ships them.
"""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import stats
from vega_datasets import local_data

import ts_ppl as ts


@ts.simulator
def wind(speeds):
    scale = numpyro.sample("scale", dist.LogUniform(1.0, 15.0))
    shape = numpyro.sample("shape", dist.LogUniform(1.0, 8.0))
    with numpyro.plate("days", len(speeds)):
        numpyro.sample("speeds", ts.distributions.Rounded(dist.Weibull(scale, shape), 0.1), obs=speeds)


weather = local_data.seattle_weather()
months = weather.groupby(weather["date"].dt.month.rename("month"))["wind"]

# The bound data only show the model's structure. Training uses simulations of 100 to 130 days.
path = Path("out/wind.safetensors")
path.parent.mkdir(exist_ok=True)
ts.train(wind.bind(months.get_group(1)), sizes=(100, 130)).save(path)

# From here on neither the model nor training is needed, so this could be another program.
estimator = ts.load(path)
print(estimator, end="\n\n")
estimates = estimator.estimate_many(months)

shapes, _, scales = np.transpose([stats.weibull_min.fit(speeds, floc=0) for _, speeds in months])
table = pd.DataFrame({"days": months.size(), **estimates.point, "status": estimates.status})
print(table.assign(**{"SciPy scale": scales, "SciPy shape": shapes}).round(2).to_string())
