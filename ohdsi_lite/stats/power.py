"""The smallest ratio that a study would detect, at the 5% level with 80% power."""

import math

from ohdsi_lite.core import Z_95, Floats

Z_POWER = 0.8416212335729143
_LARGEST_EXPONENT = 700


def minimum_detectable_ratio(events: float, exposed_share: float) -> float:
    """Schoenfeld's formula. It uses the events of both arms together, so it reveals no effect."""
    information = events * exposed_share * (1 - exposed_share)
    if information <= ((Z_95 + Z_POWER) / _LARGEST_EXPONENT) ** 2:
        return math.inf
    return math.exp((Z_95 + Z_POWER) / math.sqrt(information))


def effective_size(weights: Floats) -> float:
    """Kish's: how many people of equal weight would give a mean as precise."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
