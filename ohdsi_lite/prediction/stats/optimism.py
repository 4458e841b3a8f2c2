"""How much a Cox model flatters itself on the people it was fitted to: Harrell's bootstrap."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.causes import Cause, cumulative_incidence, fit_death
from ohdsi_lite.prediction.stats.censoring import AtHorizon
from ohdsi_lite.prediction.stats.cox import Cox
from ohdsi_lite.prediction.stats.performance import Performance
from ohdsi_lite.prediction.stats.predictions import Predictions, linear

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
    outcomes: AtHorizon,
    terms: Floats,
    start: Floats,
    draws: Iterable[Integers],
    of_death: Flags | None = None,
) -> pd.DataFrame:
    """A row for each resample that could be fitted: its refit's measures there, less those here.

    `start` is the fit to everyone, from which the refits set out. `of_death` marks the terms of
    the model of competing deaths, if there is one.
    """
    horizon, gaps = outcomes.horizon, []
    for rows in draws:
        drawn = AtHorizon(outcomes.follow_up.take(rows), horizon)
        people = drawn.until_horizon, terms.take(rows, axis=1)
        cox = Cox(*people)
        try:
            event = Cause.of(cox, cox.fit(start).coefficients)
            death = None if of_death is None else fit_death(*people, of_death)
        except NotEstimableError:
            continue
        if death is None:
            lp = linear(event.coefficients, terms)
            predictions = Predictions.of_cox(lp, event.baseline, event.center, horizon)
        else:
            pair = event.coarse(horizon), death.coarse(horizon)
            predictions = Predictions.of_risks(cumulative_incidence(*pair, terms, horizon))
        there, here = Performance(drawn, predictions.take(rows)), Performance(outcomes, predictions)
        gaps.append([there.estimate(name) - here.estimate(name) for name in CORRECTED])
    return pd.DataFrame(gaps, columns=list(CORRECTED), dtype=np.float64)
