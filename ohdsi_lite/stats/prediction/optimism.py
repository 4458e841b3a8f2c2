"""How much a Cox model flatters itself on the people it was fitted to: Harrell's bootstrap."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.prediction.censoring import AtHorizon
from ohdsi_lite.stats.prediction.cox import Cox
from ohdsi_lite.stats.prediction.performance import Performance
from ohdsi_lite.stats.prediction.predictions import Predictions, linear

CORRECTED = (
    "harrell_c",
    "uno_c",
    "auc",
    "brier",
    "ipa",
    "oe_ratio",
    "calibration_slope",
    "oe_ratio_range",
    "calibration_slope_range",
)


def optimism(
    outcomes: AtHorizon, terms: Floats, start: Floats, draws: Iterable[Integers]
) -> pd.DataFrame:
    """A row for each resample that could be fitted: its refit's measures there, less those here.

    `start` is the fit to everyone, from which the refits set out.
    """
    horizon, gaps = outcomes.horizon, []
    for rows in draws:
        drawn = AtHorizon(outcomes.follow_up.take(rows), horizon)
        cox = Cox(drawn.until_horizon, terms.take(rows, axis=1))
        try:
            coefficients = cox.fit(start).coefficients
        except NotEstimableError:
            continue
        center, baseline = float(coefficients @ cox.means), cox.baseline(coefficients)
        predictions = Predictions.of_cox(linear(coefficients, terms), baseline, center, horizon)
        there, here = Performance(drawn, predictions.take(rows)), Performance(outcomes, predictions)
        gaps.append([there.estimate(name) - here.estimate(name) for name in CORRECTED])
    return pd.DataFrame(gaps, columns=list(CORRECTED), dtype=np.float64)
