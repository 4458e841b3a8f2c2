"""Checks of the design's assumptions. None of them fits the effect."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ohdsi_lite.core import Check, Diagnostic, Estimate, Flags, Floats, Integers
from ohdsi_lite.designs.common.checks import ratio_check, thinned
from ohdsi_lite.designs.sccs.intervals import Cases, Intervals, Term, TermRole
from ohdsi_lite.stats.factor_poisson import Factor, FactorFit, FactorPoisson
from ohdsi_lite.stats.metrics import ALPHA
from ohdsi_lite.stats.ratios import monthly_instability
from ohdsi_lite.stats.risk_sets import sum_by

BIN_DAYS = 30
MAX_BINS = 60


def _apart_from_effect(
    intervals: Intervals, terms: Sequence[Term], factors: Sequence[Factor]
) -> tuple[Integers, FactorPoisson]:
    """Time in the risk windows is compared only with other time in them, so the effect drops out.

    Gives the rows that the model takes, too.
    """
    risk = intervals.window_factor([t.pieces for t in terms if t.role is TermRole.RISK])
    strata = intervals.case * len(risk.terms) + risk.level
    rows = np.flatnonzero(np.bincount(strata, intervals.events)[strata])
    rows = rows[np.argsort(strata[rows], kind="stable")]
    factors = [replace(factor, level=factor.level[rows]) for factor in factors]
    kept = strata[rows], intervals.events[rows], intervals.size[rows]
    return rows, FactorPoisson(*kept, factors, intervals.cases.summed)


def probe_estimates(
    intervals: Intervals, terms: Sequence[Term], time_factors: Sequence[Factor]
) -> list[tuple[Term, Estimate]]:
    """The rate ratios of the windows before exposure and at the end of observation."""
    probes = [term for term in terms if term.role is not TermRole.RISK]
    factors = [intervals.window_factor([term.pieces for term in probes]), *time_factors]
    fit = FactorFit(_apart_from_effect(intervals, terms, factors)[1])
    return [(term, fit.estimate(n, with_profile=False)) for n, term in enumerate(probes)]


def window_diagnostic(name: str, estimates: Mapping[str, Estimate], limit: float) -> Diagnostic:
    """That of the worst window."""
    checks = [
        ratio_check(name, estimate, limit, f"{label}: the rate over that at other times")
        for label, estimate in estimates.items()
    ]
    order = [Check.PASS, Check.INCONCLUSIVE, Check.FAIL]
    return max(checks, key=lambda c: (order.index(c.status), max(c.value, 1 / max(c.value, 1e-9))))


class MonthlyEvents:
    """Events by month, and as expected at each case's own rate: steady, and with the splines.

    A case has a rate of its own in the risk windows, so that an effect cannot pass for a trend.
    """

    def __init__(
        self, intervals: Intervals, terms: Sequence[Term], time_factors: Sequence[Factor]
    ) -> None:
        self._months, self.observed = intervals.cases.months, intervals.by_month("events")
        self._studied = intervals.by_month("days") > 0
        factors = time_factors or [intervals.window_factor([])]
        rows, model = _apart_from_effect(intervals, terms, factors)
        level = np.zeros(model.term_count)
        self.coefficients = FactorFit(model).coefficients if time_factors else level

        def expected(coefficients: Floats) -> Floats:
            own = sum_by(intervals.month[rows], model.expected(coefficients), self.observed.size)
            summed = intervals.cases.summed
            return own + summed.by_month(model.share_summed(coefficients)[1]) if summed else own

        self.steady, self.expected = expected(level), expected(self.coefficients)

    def diagnostic(self, limit: float, remark: str) -> Diagnostic:
        (ratio, p), (_, p_twice) = (
            monthly_instability(self.observed, self.expected, each) for each in (limit, limit**2)
        )
        passes, conclusive = ratio <= limit or p > ALPHA, ratio <= limit and p_twice <= ALPHA
        detail = (
            f"Monthly events stray from the expected number by a ratio of {ratio:.2f}, which is "
            f"{'not ' * passes}shown to exceed {limit:g}"
            f"{'; nor is a breach that matters ruled out' * (passes and not conclusive)}.{remark}"
        )
        return Diagnostic.judged("time_trend", ratio, limit, passes, detail, conclusive=conclusive)

    def table(self) -> pd.DataFrame:
        columns: dict[str, Floats | Integers] = {
            "year": 1970 + self._months // 12,
            "month": self._months % 12 + 1,
            "events": self.observed.astype(np.int64),
            "expected_steady": self.steady,
            "expected": self.expected,
        }
        return pd.DataFrame(columns)[self._studied]


def time_to_end(cases: Cases, censored: Flags, *, thin: bool) -> pd.DataFrame:
    """Histograms of the days from each case's first event to the end of its observation."""
    days = cases.end - cases.event_day[np.diff(cases.event_case, prepend=-1) != 0]
    width = BIN_DAYS * (1 + int(days.max()) // (BIN_DAYS * MAX_BINS))
    first = np.arange(0, days.max() + 1, width)
    if thin:
        days, censored = days[thinned(days.size)], censored[thinned(days.size)]
    return pd.DataFrame(
        {
            "first_day": first,
            "last_day": first + width - 1,
            "censored": np.bincount(days[censored] // width, minlength=first.size),
            "uncensored": np.bincount(days[~censored] // width, minlength=first.size),
        }
    )
