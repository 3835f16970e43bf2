"""A second stage that serves only the data sets in one region of the prior."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from ts_ppl.regressors.base import Guess, Rule
from ts_ppl.two_stage.calibration import Calibration
from ts_ppl.two_stage.typicality import Typicality

_WIDEST = 0.45  # of a posterior that the window leaves nearly whole, in the window's standard deviations


def is_inside(location: Guess) -> np.ndarray:
    """Which data sets have their posterior well inside a window, from estimates in its standard units?"""
    is_central = np.square(location.centre).sum(1) < chdtri(location.centre.shape[1], 0.005)
    return is_central & (location.scale < _WIDEST).all(1)


@dataclass(frozen=True, eq=False)
class LocalFit:
    """``locator`` estimates the parameters in the standard units of the window that the draws came from."""

    description: str
    locator: Rule
    rule: Rule
    calibration: Calibration
    typicality: Typicality
