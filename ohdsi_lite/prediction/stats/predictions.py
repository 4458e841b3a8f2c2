"""What a model says of each person."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.prediction.stats.cox import Baseline


@dataclass(frozen=True)
class Predictions:
    """`lp` ranks people, since risks that differ can round to the same 0 or 1.

    It is a log hazard ratio for an outcome in time, and log odds for a binary one. A model with a
    whole `baseline` gives the cumulative hazard at any time: baseline times exp(lp - center).
    """

    risk: Floats
    lp: Floats
    baseline: Baseline | None = None
    center: float = 0.0

    @classmethod
    def of_risks(cls, risk: Floats, *, binary: bool = False) -> "Predictions":
        with np.errstate(divide="ignore"):
            return cls(risk, logit(risk) if binary else np.log(-np.log1p(-risk)))

    @classmethod
    def of_cox(cls, lp: Floats, baseline: Baseline, center: float, horizon: float) -> "Predictions":
        return cls(risk_of(lp - center, baseline.at(horizon)), lp, baseline, center)

    def take(self, rows: Integers | Flags) -> "Predictions":
        return Predictions(self.risk[rows], self.lp[rows], self.baseline, self.center)


def risk_of(log_hazard_ratio: Floats, cumulative_hazard: Floats | float = 1.0) -> Floats:
    # Beyond this the risk is 1 whatever the baseline, and exp would overflow.
    return -np.expm1(-cumulative_hazard * np.exp(np.minimum(log_hazard_ratio, 600)))


def linear(coefficients: Floats, terms: Floats) -> Floats:
    """Term by term: a matrix product can round two people with the same values apart."""
    return (coefficients[:, None] * terms).sum(axis=0)
