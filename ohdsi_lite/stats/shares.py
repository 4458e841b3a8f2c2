"""The interval of a share."""

import numpy as np

from ohdsi_lite.core import Z_95, Floats


def wilson_limits(share: Floats | float, size: Floats | float) -> tuple[Floats, Floats]:
    """Wilson's 95% limits, which hold with no event too. `size` may be an effective number."""
    reach = Z_95 * np.sqrt(size * share * (1 - share) + Z_95**2 / 4)
    centre, total = size * share + Z_95**2 / 2, size + Z_95**2
    return (centre - reach) / total, (centre + reach) / total
