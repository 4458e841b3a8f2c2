"""Calibration over all times up to a horizon, from the events that a model expects of each."""

import math

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.censoring import AtHorizon
from ohdsi_lite.prediction.stats.cox import Baseline
from ohdsi_lite.prediction.stats.fitting import poisson, with_intercept
from ohdsi_lite.prediction.stats.interval import Interval
from ohdsi_lite.prediction.stats.splines import spline_terms


class TimeRange:
    """Those who left before the baseline's first step are expected no events, and are left out."""

    def __init__(self, outcomes: AtHorizon, lp: Floats, baseline: Baseline, center: float) -> None:
        hazard = baseline.at(
            np.minimum(outcomes.follow_up.subdistribution().time, outcomes.horizon)
        )
        kept = hazard > 0
        self.left_out = int(np.count_nonzero(~kept))
        self._everyone, self._lp, self._event = lp, lp[kept], outcomes.case[kept]
        self._log_expected = np.log(hazard[kept]) + self._lp - center

    def oe_ratio(self) -> Interval:
        events = self._events()
        return Interval.log_normal(events / np.exp(self._log_expected).sum(), 1 / math.sqrt(events))

    def slope(self) -> Interval:
        self._events()
        excess = poisson(self._event, self._lp[None, :] - self._lp.mean(), self._log_expected)
        return Interval.normal(1 + excess.coefficients[1], math.sqrt(excess.covariance[1, 1]))

    def oe_by_lp(self, lp: Floats) -> pd.DataFrame:
        """Columns lp, oe, lb and ub. It is not centred, so it shows the overall level too."""
        self._events()
        knots = np.unique(np.quantile(self._everyone, [0, 1 / 3, 2 / 3, 1]))
        fit = poisson(self._event, spline_terms(self._lp, knots), self._log_expected)
        value, se = fit.predict(with_intercept(spline_terms(lp, knots)))
        oe, lb, ub = np.exp([value, value - Z_95 * se, np.minimum(value + Z_95 * se, 600)])
        return pd.DataFrame({"lp": lp, "oe": oe, "lb": lb, "ub": ub})

    def _events(self) -> int:
        if not self._event.any():
            raise NotEstimableError("No event happened at a time when the model expects any.")
        return int(self._event.sum())
