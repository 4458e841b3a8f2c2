"""Kaplan-Meier curves of weighted arms, and the difference between their risks."""

import warnings

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Flags, Floats, Integers
from ohdsi_lite.stats.power import effective_size
from ohdsi_lite.stats.risk_sets import EventTimes
from ohdsi_lite.stats.shares import wilson_limits

# A curve that rests on fewer people says little, and its interval does not show it.
MIN_AT_RISK = 10


def aalen_johansen(
    time: Floats | Integers, event: Flags, competing: Flags, weights: Floats, horizon: float
) -> tuple[float, Floats]:
    """The risk of the event by `horizon`, and each person's influence on it.

    The root of the summed squared influences is the standard error, with the weights taken as
    known. Without competing events the risk is one minus Kaplan-Meier's survival.
    """
    ended = (event | competing) & (time <= horizon)
    times = EventTimes.of(time, ended, None)
    at_risk = times.sum_over_members(weights[:, None].astype(np.float64))[:, 0]
    hazard = times.sum_over_events(ended & event, weights) / at_risk
    either = times.sum_over_events(ended, weights) / at_risk
    before = np.append(1.0, np.cumprod(1 - either))[:-1]
    risk = float(before @ hazard)
    # What is still to come after each time, for each person who gets past it.
    later = (risk - np.cumsum(before * hazard)) / np.where(either < 1 - 1e-12, 1 - either, np.inf)
    influence = -times.sum_over_sets((before * hazard - later * either) / at_risk)
    own = times.last_set[ended]
    influence[ended] += (before[own] * event[ended] - later[own]) / at_risk[own]
    return min(risk, 1.0), weights * influence


def kaplan_meier(time: Integers, event: Flags, weights: Floats, days: Integers) -> pd.DataFrame:
    """Survival on `days`, with a 95% log-log band and the number of people at risk."""
    survival, log_variance = _survival(time, event, weights, days)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        power = np.exp(Z_95 * np.sqrt(log_variance) / -np.log(survival))
        lower, upper = survival**power, survival ** (1 / power)
    at_risk = _at_risk(time, days)
    return pd.DataFrame(
        {"day": days, "survival": survival, "lb": lower, "ub": upper, "at_risk": at_risk}
    )


def risk_differences(
    time: Integers, event: Flags, treated: Flags, weights: Floats, days: Integers
) -> pd.DataFrame:
    """Each arm's risk by each of `days`, and their difference with Newcombe's 95% interval.

    Days that too few people of an arm reach have no values.
    """
    target, comparator = (
        _risk(time[arm], event[arm], weights[arm], days) for arm in (treated, ~treated)
    )
    difference = target.risk - comparator.risk
    table = pd.DataFrame(
        {
            "target_risk": target.risk,
            "comparator_risk": comparator.risk,
            "difference": difference,
            "lb": difference - np.hypot(target.risk - target.lb, comparator.ub - comparator.risk),
            "ub": difference + np.hypot(target.ub - target.risk, comparator.risk - comparator.lb),
        }
    )
    reached = np.minimum(_at_risk(time[treated], days), _at_risk(time[~treated], days))
    table.loc[reached < MIN_AT_RISK] = np.nan
    return table.assign(day=days)


def _risk(time: Integers, event: Flags, weights: Floats, days: Integers) -> pd.DataFrame:
    """With Wilson's interval on the effective number of people."""
    survival, log_variance = _survival(time, event, weights, days)
    risk, size = 1 - survival, np.array([effective_size(weights[time >= day]) for day in days])
    np.divide(risk, survival * log_variance, out=size, where=survival * log_variance > 0)
    lb, ub = wilson_limits(risk, size)
    return pd.DataFrame({"risk": risk, "lb": lb, "ub": ub})


def _at_risk(time: Integers, days: Integers) -> Integers:
    return time.size - np.searchsorted(np.sort(time), days)


def _survival(
    time: Integers, event: Flags, weights: Floats, days: Integers
) -> tuple[Floats, Floats]:
    """Survival and the variance of its log.

    The variance sums each person's squared influence. With equal weights it is Greenwood's, and it
    stays right where the people with large weights have a risk of their own.
    """
    # lifelines takes seconds to import, and a blinded run never needs it.
    from lifelines import KaplanMeierFitter
    from lifelines.exceptions import StatisticalWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StatisticalWarning)  # about its own band, which is unused
        fitted = KaplanMeierFitter().fit(time, event, weights=weights)
    table = fitted.event_table
    at_risk, failed = table.at_risk.to_numpy(), table.observed.to_numpy()
    left = np.where(failed < at_risk * (1 - 1e-9), at_risk - failed, np.inf)
    expected = np.append(0.0, np.cumsum(failed / (at_risk * left)))
    own = event / left[np.searchsorted(table.index, time)]
    so_far = expected[np.searchsorted(table.index, time, side="right")]
    by_day = expected[np.searchsorted(table.index, days, side="right")]
    variance = [
        np.square(weights * np.where(time <= day, own - so_far, -by_then)).sum()
        for day, by_then in zip(days, by_day, strict=True)
    ]
    return fitted.survival_function_at_times(days).to_numpy(), np.array(variance)
