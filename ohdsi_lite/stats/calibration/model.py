"""The distribution of bias: with no effect (the null), and as the true effect grows."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.compiled import kernel

Form = Literal["sd", "variance", "log-sd"]

SD, VARIANCE, LOG_SD = range(3)
FORM_CODES: dict[Form, int] = {"sd": SD, "variance": VARIANCE, "log-sd": LOG_SD}

SMALLEST_SD = 1e-6  # stands in for zero on the log scale


@dataclass(frozen=True)
class Null:
    """The normal distribution of bias when there is no effect."""

    mean: float
    sd: float

    @property
    def ease(self) -> float:
        """Expected absolute systematic error: the mean of a folded normal distribution."""
        if self.sd == 0:
            return abs(self.mean)
        z = self.mean / self.sd / math.sqrt(2)
        return self.sd * math.sqrt(2 / math.pi) * math.exp(-z * z) + self.mean * math.erf(z)


@dataclass(frozen=True)
class ErrorModel:
    """Two lines in the true log ratio: the estimates' mean, and the spread of their bias.

    The spread is an SD, a variance or a log SD, as the form says. Without bias the mean has
    intercept 0 and slope 1.
    """

    mean_intercept: float
    mean_slope: float
    spread_intercept: float
    spread_slope: float


def spread_of(sd: Floats, form: Form) -> Floats:
    if form == "log-sd":
        return np.log(np.maximum(sd, SMALLEST_SD))
    return sd**2 if form == "variance" else sd


def sd_of(spread: Floats, form: Form) -> Floats:
    if form == "log-sd":
        return np.exp(spread)
    return np.sqrt(np.maximum(spread, 0)) if form == "variance" else np.abs(spread)


@kernel()
def variance_of(spread: float, form_code: int) -> float:
    if form_code == SD:
        return spread * spread
    if form_code == VARIANCE:
        return max(spread, 0.0)
    return math.exp(2 * spread)
