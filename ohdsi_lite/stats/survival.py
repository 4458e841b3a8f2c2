"""Kaplan-Meier curves of weighted arms."""

import warnings

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Flags, Floats, Integers


def kaplan_meier(time: Integers, event: Flags, weights: Floats, days: Integers) -> pd.DataFrame:
    """Survival on `days`, with a 95% log-log band and the number of people at risk.

    The variance is Xie and Liu's, which is Greenwood's when all weights are equal.
    """
    # lifelines takes seconds to import, and a blinded run never needs it.
    from lifelines import KaplanMeierFitter
    from lifelines.exceptions import StatisticalWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StatisticalWarning)  # about its own band, which is unused
        fitted = KaplanMeierFitter().fit(time, event, weights=weights)
    table = fitted.event_table[fitted.event_table.observed > 0]
    event_days = table.index.to_numpy()
    at_risk, failed = table.at_risk.to_numpy(), table.observed.to_numpy()

    order = np.argsort(time, kind="stable")
    squares_at_risk = np.cumsum(np.square(weights[order])[::-1])[::-1]
    effective_size = at_risk**2 / squares_at_risk[np.searchsorted(time[order], event_days)]
    survival = fitted.survival_function_at_times(days).to_numpy()
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        variance = np.append(0.0, np.cumsum(failed / (effective_size * (at_risk - failed))))
        log_se = np.sqrt(variance[np.searchsorted(event_days, days, side="right")])
        power = np.exp(Z_95 * log_se / -np.log(survival))
        lower, upper = survival**power, survival ** (1 / power)
    remaining = time.size - np.searchsorted(time[order], days)
    return pd.DataFrame(
        {"day": days, "survival": survival, "lb": lower, "ub": upper, "at_risk": remaining}
    )
