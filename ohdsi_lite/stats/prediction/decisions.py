"""Net benefit: true positives less false ones, at the rate of exchange that a threshold implies."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ohdsi_lite.core import Z_95, Flags, Floats
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.prediction.censoring import AtHorizon
from ohdsi_lite.stats.prediction.interval import Measure


def net_benefit(outcomes: AtHorizon, risk: Floats, threshold: float) -> Measure:
    """Of treating those whose risk is strictly above the threshold; 0 if that is nobody."""
    treated, odds = risk > threshold, threshold / (1 - threshold)
    if not treated.any():
        return Measure(0.0, lambda: np.zeros(risk.size))
    group, share = outcomes.follow_up.take(treated), treated.mean()
    gain = group.risk_by(outcomes.horizon) * (1 + odds) - odds

    def influence() -> Floats:
        values = (treated - share) * gain / risk.size
        values[treated] += share * (1 + odds) * group.risk_influence(outcomes.horizon)
        return values

    return Measure(float(share * gain), influence)


def decision_curve(outcomes: AtHorizon, risk: Floats, thresholds: ArrayLike) -> pd.DataFrame:
    """Columns threshold, treated (a share), net_benefit, lb, ub, treat_all and avoided_per_100.

    A threshold that nobody is above has no net benefit. Each takes one pass over the people.
    """
    thresholds, people = np.asarray(thresholds, dtype=np.float64), outcomes.follow_up
    order, odds = people.order, thresholds / (1 - thresholds)
    count, survival, greenwood = _above(outcomes.case[order], risk[order], thresholds)
    share = count / risk.size
    gain = np.where(count > 0, 1 - survival * (1 + odds), np.nan)
    variance = gain**2 * share * (1 - share) / risk.size
    variance += (share * (1 + odds) * survival) ** 2 * greenwood
    benefit, reach = share * gain, Z_95 * np.sqrt(variance)
    treat_all = outcomes.observed * (1 + odds) - odds
    return pd.DataFrame(
        {
            "threshold": thresholds,
            "treated": share,
            "net_benefit": benefit,
            "lb": benefit - reach,
            "ub": benefit + reach,
            "treat_all": treat_all,
            "avoided_per_100": 100 * (benefit - treat_all) / odds,
        }
    )


@kernel()
def _above(case: Flags, risk: Floats, thresholds: Floats) -> Floats:
    """The count, Kaplan-Meier survival and Greenwood's sum of those above each threshold.

    Tied events taken one at a time give the same product and sum as taken together.
    """
    found = np.empty((3, thresholds.size))
    for k in range(thresholds.size):
        at_risk, survival, greenwood = 0.0, 1.0, 0.0
        for i in range(risk.size - 1, -1, -1):
            if risk[i] > thresholds[k]:
                at_risk += 1
                if case[i]:
                    survival *= 1 - 1 / at_risk
                    greenwood += 1 / (at_risk * max(at_risk - 1, 1))
        found[0, k], found[1, k], found[2, k] = at_risk, survival, greenwood
    return found
