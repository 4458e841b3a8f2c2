"""Ratios that a few counts determine."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv

from ohdsi_lite.core import Estimate, Flags, Integers
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.risk_sets import RiskSets

_TAIL = 0.025


@dataclass(frozen=True)
class Rate:
    events: float
    time: float


def rate_ratio(exposed: Rate, unexposed: Rate) -> Estimate:
    """With Clopper and Pearson's exact interval: given all events, the exposed are binomial."""
    if not (exposed.time and unexposed.time):
        return Estimate(reason="There is no exposed or no unexposed time to compare.")
    events, time = [[unexposed.events, exposed.events]], [[unexposed.time, exposed.time]]
    estimate = RiskSets(np.array(events, np.float64), np.array(time, np.float64)).estimate()
    if estimate.profile is None:
        return estimate
    log_time = math.log(exposed.time / unexposed.time)
    return replace(
        estimate,
        log_lb=_least_log_odds(exposed.events, unexposed.events) - log_time,
        log_ub=-_least_log_odds(unexposed.events, exposed.events) - log_time,
    )


def _least_log_odds(successes: float, failures: float) -> float:
    share = betaincinv(successes, failures + 1, _TAIL) if successes else 0.0
    return math.log(share / (1 - share)) if share else -math.inf


def matched_odds_ratio(
    case_exposed: Flags, exposed_controls: Integers, controls: Integers
) -> Estimate:
    """Conditional logistic regression with one case a set. Sets of one make-up are summed."""
    width = int(controls.max(initial=0)) + 2
    exposed = exposed_controls + case_exposed
    make_up = exposed * width + (controls + 1 - exposed)
    events = np.bincount(2 * make_up + case_exposed, minlength=2 * width**2).reshape(-1, 2)
    sizes = np.column_stack(np.divmod(np.arange(width**2), width)[::-1])
    return RiskSets(events.astype(np.float64), sizes.astype(np.float64)).estimate()


@dataclass(frozen=True)
class Discordant:
    """People exposed on only one of two days."""

    later: int
    earlier: int

    @classmethod
    def of(cls, on_later_day: Flags, on_earlier_day: Flags) -> "Discordant":
        return cls(
            int(np.count_nonzero(on_later_day & ~on_earlier_day)),
            int(np.count_nonzero(on_earlier_day & ~on_later_day)),
        )

    @property
    def total(self) -> int:
        return self.later + self.earlier

    def odds_ratio(self) -> Estimate:
        """Conditional logistic regression on each person's pair of days."""
        if not self.total:
            return Estimate(reason="No case was exposed on just one of the two days.")
        events = np.array([[self.earlier, self.later]], np.float64)
        return RiskSets(events, np.ones((1, 2))).estimate()

    def relative_to(self, controls: "Discordant") -> Estimate:
        """The interaction of exposure with being a case, profiled over the controls' odds ratio."""
        if not self.total:
            return self.odds_ratio()
        if not controls.total:
            return Estimate(reason="No control was exposed on just one of the two days.")
        later, earlier = self.later + controls.later, self.earlier + controls.earlier
        if not (later and earlier):
            return Estimate(reason="Exposure changed in one direction only, in cases and controls.")

        def likelihood(log_ratio: float) -> tuple[float, float]:
            # The controls' best odds solve a quadratic; this form of its root does not cancel.
            ratio = math.exp(log_ratio)
            a, b = ratio * earlier, ratio * (self.total - later) + controls.total - later
            root = math.sqrt(b * b + 4 * a * later)
            odds = 2 * later / (b + root) if b > 0 else (root - b) / (2 * a)
            raised = ratio * odds
            slope = (self.later - self.earlier * raised) / (1 + raised)
            return self._log_likelihood(raised) + controls._log_likelihood(odds), slope

        return maximise(likelihood)

    def _log_likelihood(self, odds: float) -> float:
        return -self.later * math.log1p(1 / odds) - self.earlier * math.log1p(odds)
