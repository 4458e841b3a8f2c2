"""Net benefit: true positives less false ones, at the rate of exchange that a threshold implies."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ohdsi_lite.core import Z_95, Flags, Floats
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.stats.intervals import Measure
from ohdsi_lite.stats.survival import incidence


def is_high(score: Floats, threshold: float) -> Flags:
    """A risk equal to the threshold is treated."""
    return score >= threshold


def benefit(true_positives: Any, false_positives: Any, threshold: Any) -> Any:
    """Of shares of all people, as numbers or as arrays."""
    return true_positives - false_positives * threshold / (1 - threshold)


def net_benefit(outcomes: AtHorizon, risk: Floats, threshold: float) -> Measure:
    """Of treating those whose risk is high; 0 if that is nobody."""
    treated = is_high(risk, threshold)
    if not treated.any():
        return Measure(0.0, lambda: np.zeros(risk.size))
    group, share = outcomes.follow_up.take(treated), treated.mean()
    observed = group.risk_by(outcomes.horizon)
    gain = benefit(observed, 1 - observed, threshold)

    def influence() -> Floats:
        values = (treated - share) * gain / risk.size
        values[treated] += share * group.risk_influence(outcomes.horizon) / (1 - threshold)
        return values

    return Measure(float(share * gain), influence)


def decision_curve(outcomes: AtHorizon, risk: Floats, thresholds: ArrayLike) -> pd.DataFrame:
    """Columns threshold, treated (a share), net_benefit, lb, ub, treat_all and avoided_per_100.

    The thresholds rise. One that nobody reaches has no net benefit.
    """
    thresholds, people = np.asarray(thresholds, dtype=np.float64), outcomes.follow_up
    columns = (risk, outcomes.case, outcomes.case | outcomes.died, people.stratum)
    left: list[Any] = [column[people.order] for column in columns]
    share, observed, se = np.zeros(thresholds.size), *np.full((2, thresholds.size), np.nan)
    for k, threshold in enumerate(thresholds):
        rows = np.flatnonzero(is_high(left[0], threshold))
        if not rows.size:
            break
        left = [column[rows] for column in left]
        _, case, ended, stratum = left
        observed[k], influence = incidence(case, ended, stratum, np.ones(rows.size))
        share[k], se[k] = rows.size / risk.size, np.linalg.norm(influence)
    gain = benefit(observed, 1 - observed, thresholds)
    variance = gain**2 * share * (1 - share) / risk.size + (share * se / (1 - thresholds)) ** 2
    net, reach = share * gain, Z_95 * np.sqrt(variance)
    treat_all = benefit(outcomes.observed, 1 - outcomes.observed, thresholds)
    return pd.DataFrame(
        {
            "threshold": thresholds,
            "treated": share,
            "net_benefit": net,
            "lb": net - reach,
            "ub": net + reach,
            "treat_all": treat_all,
            "avoided_per_100": 100 * (net - treat_all) * (1 - thresholds) / thresholds,
        }
    )
