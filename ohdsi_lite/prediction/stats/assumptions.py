"""Checks of a Cox model's form: straight lines, and hazard ratios that hold over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.prediction.stats.cox import Cox
from ohdsi_lite.prediction.stats.fitting import Fit, inverse, with_intercept
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from ohdsi_lite.prediction.stats.splines import spline_terms


@dataclass(frozen=True)
class ChiSquare:
    chisq: float
    df: int

    def as_record(self) -> dict[str, float]:
        return {"chisq": self.chisq, "df": self.df, "p": float(chdtrc(self.df, max(self.chisq, 0)))}


class Shape:
    """The log hazard as a spline of one predictor, without the others."""

    def __init__(self, follow_up: FollowUp, x: Floats, knots: Floats) -> None:
        self._knots = knots
        self.fit = Cox(follow_up, spline_terms(x, knots)).fit()
        gain = self.fit.log_likelihood - Cox(follow_up, x[None, :]).fit().log_likelihood
        self.against_line = ChiSquare(2 * gain, knots.size - 2)

    def at(self, x: Floats, reference: float) -> pd.DataFrame:
        """Columns estimate, lb and ub: the log hazard ratio against the reference value."""
        terms = spline_terms(x, self._knots) - spline_terms(np.array([reference]), self._knots)
        return _band(*self.fit.predict(terms))


def proportional_hazards(
    cox: Cox, fit: Fit, groups: Mapping[str, Sequence[int]]
) -> dict[str, ChiSquare]:
    """For each group of terms, the score test for adding their products with time."""
    time = cox.event_times - cox.event_times.mean()
    _, score, across = cox.derivatives(fit.coefficients, time)
    information = cox.derivatives(fit.coefficients, time**2)[2] - across @ fit.covariance @ across
    tests = {}
    for name, group in groups.items():
        terms = list(group)
        chisq = score[terms] @ inverse(information[np.ix_(terms, terms)]) @ score[terms]
        tests[name] = ChiSquare(float(chisq), len(terms))
    return tests


def coefficients_over_time(cox: Cox, fit: Fit, times: Floats) -> list[pd.DataFrame]:
    """For each term, its scaled Schoenfeld residuals smoothed by a natural spline with 4 df."""
    knots = np.unique(np.quantile(cox.event_times, [0, 1 / 3, 2 / 3, 1]))
    seen, shown = (with_intercept(spline_terms(t, knots)) for t in (cox.event_times, times))
    spread = inverse(seen @ seen.T)
    variances = cox.event_times.size * fit.covariance.diagonal()
    return [
        _band(*Fit(spread @ seen @ residuals, spread * variance, 0.0).predict(shown))
        for residuals, variance in zip(cox.scaled_schoenfeld(fit), variances, strict=True)
    ]


def _band(value: Floats, se: Floats) -> pd.DataFrame:
    return pd.DataFrame({"estimate": value, "lb": value - Z_95 * se, "ub": value + Z_95 * se})
