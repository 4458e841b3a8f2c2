"""The smallest ratio that a study would detect, at the 5% level with 80% power."""

import math

from ohdsi_lite.core import Z_95

Z_POWER = 0.8416212335729143
_LARGEST_EXPONENT = 700


def minimum_detectable_ratio(events: float, exposed_share: float) -> float:
    """Schoenfeld's formula. It uses the events of both arms together, so it reveals no effect."""
    information = events * exposed_share * (1 - exposed_share)
    if information <= ((Z_95 + Z_POWER) / _LARGEST_EXPONENT) ** 2:
        return math.inf
    return math.exp((Z_95 + Z_POWER) / math.sqrt(information))
