"""The two ways of recalibrating a model's hazards to a cohort."""

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.stats.predictions import risk_of
from ohdsi_lite.prediction.thresholds.cohort import Cohort
from ohdsi_lite.prediction.thresholds.stats import (
    events_over_time,
    hazard_of,
    implied_interval,
    log_gain,
)

METHODS = ("horizon", "follow-up")


def recalibrations(cohort: Cohort, log_hazard: Floats) -> tuple[pd.DataFrame, dict[str, Floats]]:
    """A row and the new risks for each method.

    "horizon" matches the observed risk. "follow-up" matches the count of all events, which
    ignores censoring, and then finds the interval that such risks are for.
    """
    people, weights = cohort.exposed, cohort.weights
    targets = cohort.observed_risk, float(np.average(people.event, weights=weights))
    rows, risks = [], {}
    for method, target in zip(METHODS, targets, strict=True):
        shift = log_gain(log_hazard, weights, target)
        risks[method] = risk = risk_of(log_hazard + shift)
        at_horizon = method == "horizon"
        interval = cohort.horizon if at_horizon else implied_interval(people, risk, weights)
        last = events_over_time(people, hazard_of(risk), weights).iloc[-1]
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            gain, oe = np.exp(shift), last.observed * interval / last.expected
        rows.append({"method": method, "gain": gain, "interval": interval, "oe_after": oe})
    return pd.DataFrame(rows), risks
