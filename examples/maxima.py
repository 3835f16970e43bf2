"""Annual maxima: how warm does the eastern Pacific get once in 100 years?

The data are each year's warmest monthly mean sea temperature in the Niño 1+2 region, for 1950 to 2010, in °C.
They are NOAA's, in the public domain, and statsmodels ships them. The model leaves any trend out.
"""

import numpyro
import numpyro.distributions as dist
from scipy import stats
from statsmodels.datasets import elnino

import ts_ppl as ts


@ts.simulator
def annual_maxima(celsius):
    loc = numpyro.sample("loc", dist.Normal(26.0, 3.0))
    scale = numpyro.sample("scale", dist.LogUniform(0.2, 3.0))
    tail = numpyro.sample("tail", dist.Uniform(-0.5, 0.5))
    gev = ts.distributions.GEV(loc, scale, tail)
    numpyro.deterministic("100-year level", gev.icdf(1 - 1 / 100))
    with numpyro.plate("years", len(celsius)):
        numpyro.sample("celsius", gev, obs=celsius)


maxima = elnino.load_pandas().data.set_index("YEAR").max(axis=1)
comparison = ts.compare(annual_maxima.bind(maxima))
print(comparison, end="\n\n")

fit = stats.genextreme.fit(maxima, 0.0, loc=maxima.mean())  # SciPy's shape has the opposite sign
print(
    f"SciPy, maximum likelihood: loc {fit[1]:.4g}, scale {fit[2]:.4g}, tail {-fit[0]:.3g}, "
    f"100-year level {stats.genextreme.isf(1 / 100, *fit):.4g}"
)

report = comparison.save_html("out/maxima.html", title="The warmest month of the year off Peru")
print(f"Open {report.resolve()} for the report.")
