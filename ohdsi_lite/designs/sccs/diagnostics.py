"""Checks of the design's assumptions. None of them fits the effect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ohdsi_lite.core import Diagnostic, Estimate, Flags, Floats, Integers
from ohdsi_lite.designs.sccs.intervals import Cases, Intervals
from ohdsi_lite.designs.sccs.windows import Role, Term
from ohdsi_lite.stats.case_series import monthly_instability
from ohdsi_lite.stats.factor_poisson import Factor, FactorPoisson, Fit
from ohdsi_lite.stats.metrics import ALPHA
from ohdsi_lite.stats.profile import DROP_95
from ohdsi_lite.stats.risk_sets import sum_by

BIN_DAYS = 30
MAX_BINS = 60


def probe_estimates(
    intervals: Intervals, terms: Sequence[Term], time_factors: Sequence[Factor]
) -> list[tuple[Term, Estimate]]:
    """The rate ratios of the windows before exposure and at the end of observation.

    Time in the risk windows is compared only with other time in them, so the effect drops out.
    """
    risk = intervals.window_factor([t.pieces for t in terms if t.role is Role.RISK])
    probes = [term for term in terms if term.role is not Role.RISK]
    strata = intervals.case * len(risk.terms) + risk.level
    rows = np.flatnonzero(np.bincount(strata, intervals.events)[strata])
    rows = rows[np.argsort(strata[rows], kind="stable")]
    factors = [intervals.window_factor([term.pieces for term in probes]), *time_factors]
    factors = [Factor(factor.level[rows], factor.terms) for factor in factors]
    fit = Fit(FactorPoisson(strata[rows], intervals.events[rows], intervals.size[rows], factors))
    return [(term, fit.estimate(n, with_profile=False)) for n, term in enumerate(probes)]


def window_diagnostic(name: str, estimates: Mapping[str, Estimate], limit: float) -> Diagnostic:
    """Fails if an interval lies wholly beyond `limit` or its inverse. The worst window is shown."""
    known = {label: _widened(e) for label, e in estimates.items() if not math.isnan(e.log_lb)}
    if not known:
        return Diagnostic.not_evaluated(name, limit, "No case has time both in and out of it.")
    label = max(known, key=lambda key: max(known[key].log_lb, -known[key].log_ub))
    worst = known[label]
    one_sided = 0.0 if math.isinf(worst.log_lb) else math.inf
    ratio = one_sided if worst.reason else math.exp(worst.log_rr)
    detail = (
        f"{label}: events come at {ratio:.2f} times the rate at other times (95% interval "
        f"{math.exp(worst.log_lb):.2f} to {math.exp(worst.log_ub):.2f}). "
        f"The interval must reach the range {1 / limit:.2f} to {limit:.2f}."
    )
    passes = max(worst.log_lb, -worst.log_ub) <= math.log(limit)
    return Diagnostic.judged(name, ratio, limit, passes, detail)


def _widened(estimate: Estimate) -> Estimate:
    """With no event on one side, the profile's bound is too near: chance alone would cross it one
    time in seven. Move it to the exact Poisson bound."""
    if not estimate.reason:
        return estimate
    gap = math.log(-math.log(ALPHA / 2) / DROP_95)
    return replace(estimate, log_lb=estimate.log_lb - gap, log_ub=estimate.log_ub + gap)


class MonthlyEvents:
    """Events by month, and as expected at each case's own rate: steady, and with the splines."""

    def __init__(self, intervals: Intervals, time_factors: Sequence[Factor]) -> None:
        case, events, size = intervals.case, intervals.events, intervals.size
        self._months = intervals.cases.months
        self.observed = sum_by(intervals.month, events)
        steady = size * (sum_by(case, events) / sum_by(case, size))[case]
        self.steady = self.expected = sum_by(intervals.month, steady)
        if time_factors:
            model = FactorPoisson(case, events, size, time_factors)
            self.expected = sum_by(intervals.month, model.expected(Fit(model).coefficients))

    def diagnostic(self, limit: float) -> Diagnostic:
        ratio, p = monthly_instability(self.observed, self.expected, limit)
        detail = (
            f"Monthly events stray from the expected number by a ratio of {ratio:.2f}. "
            f"It must not be shown to exceed {limit:g} (p = {p:.2g})."
        )
        return Diagnostic.judged("time_trend", ratio, limit, p > ALPHA, detail)

    def table(self) -> pd.DataFrame:
        columns: dict[str, Floats | Integers] = {
            "year": 1970 + self._months // 12,
            "month": self._months % 12 + 1,
            "events": self.observed.astype(np.int64),
            "expected_steady": self.steady,
            "expected": self.expected,
        }
        return pd.DataFrame(columns)[self.steady > 0]


def rare_outcome_diagnostic(prevalence: float, limit: float) -> Diagnostic:
    detail = (
        f"{prevalence:.1%} of people have the outcome. Where each has one event at most, "
        f"the design holds only for a rare outcome: {limit:.0%} or less."
    )
    return Diagnostic.judged("rare_outcome", prevalence, limit, prevalence <= limit, detail)


def time_to_end(cases: Cases, censored: Flags) -> pd.DataFrame:
    """Histograms of the days from each case's first event to the end of its observation."""
    days = cases.end - cases.event_day[np.diff(cases.event_case, prepend=-1) != 0]
    width = BIN_DAYS * (1 + int(days.max()) // (BIN_DAYS * MAX_BINS))
    first = np.arange(0, days.max() + 1, width)
    return pd.DataFrame(
        {
            "first_day": first,
            "last_day": first + width - 1,
            "censored": np.bincount(days[censored] // width, minlength=first.size),
            "uncensored": np.bincount(days[~censored] // width, minlength=first.size),
        }
    )
