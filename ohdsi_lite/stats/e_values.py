"""How strong unmeasured confounding must be to explain a ratio away (VanderWeele and Ding)."""

from typing import Literal

import numpy as np

from ohdsi_lite.core import Floats

# From this share of people with the outcome, a hazard or odds ratio overstates the risk ratio.
COMMON = 0.15


def as_risk_ratio(ratio: Floats, of: Literal["hazard", "odds"]) -> Floats:
    """For a common outcome. A rare one's ratio is taken as it is."""
    root = np.sqrt(ratio)
    if of == "odds":
        return root
    with np.errstate(divide="ignore"):
        return (1 - 0.5**root) / (1 - 0.5 ** (1 / root))


def e_values(ratio: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Of risk ratios, and of their limits nearer to 1. An interval that holds 1 has 1."""

    def of(value: Floats) -> Floats:
        with np.errstate(divide="ignore", over="ignore"):
            away = np.maximum(value, 1 / value)
            return away + np.sqrt(away * (away - 1))

    return of(ratio), of(np.minimum(np.maximum(1.0, lower), upper))
