"""Ratios that a few counts determine, tests of them, and the power to detect them."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import scipy
from scipy.special import betaincinv, expit, gammaln, logit, softmax

from ohdsi_lite.core import FEW_EVENTS, Z_95, Estimate, Flags, Floats, Integers
from ohdsi_lite.stats.power import Z_POWER
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.risk_sets import RiskSets

_TAIL = 0.025
_SLIGHT_BIAS = 0.05
_LARGEST_LOG_RATIO = 10.0
# Two-sided, at 1%.
_Z_DISAGREE = 2.576
# A bias of so many standard errors costs an interval about one point of coverage.
_HARMLESS_ERRORS = 1 / 3
_LOG_RATIOS = np.linspace(0, math.log(10), 24)


@dataclass(frozen=True)
class Informative:
    """The events that could have fallen on either side. Nothing here tells on which they did."""

    # For each, the chance of the exposed side if exposure has no effect.
    chance: Floats
    # What estimating the model's other terms adds to the variance of the log ratio.
    added_variance: float = 0.0

    @classmethod
    def among(cls, chance: Floats) -> "Informative":
        return cls(chance[(chance > 0) & (chance < 1)])

    def detectable_ratio(self, *, exact_test: bool = False) -> float:
        """At 80% power, by Musonda's signed-root formula with each event's own chance."""
        chance, weight = np.unique(self.chance, return_counts=True)
        log_odds = logit(chance)

        def variance(log_rr: float) -> float:
            return float(weight @ (expit(log_odds + log_rr) * expit(-log_odds - log_rr)))

        def surplus(log_rr: float) -> float:
            totals = np.log1p(chance * math.expm1(log_rr))
            deviance = 2 * weight @ (expit(log_odds + log_rr) * log_rr - totals)
            spread = log_rr * math.sqrt(variance(log_rr) / deviance)
            # An exact test asks for half an event more.
            more = 0.5 * exact_test / math.sqrt(variance(min(log_rr, 3) / 2))
            return math.sqrt(deviance) - Z_95 - Z_POWER * spread - more

        if variance(0) < 1e-9 or surplus(_LARGEST_LOG_RATIO) < 0:
            return math.inf
        alone = scipy.optimize.brentq(surplus, 1e-4, _LARGEST_LOG_RATIO, xtol=1e-6)
        log_ratio = math.hypot(alone, (Z_95 + Z_POWER) * math.sqrt(self.added_variance))
        return math.exp(log_ratio) if log_ratio < _LARGEST_LOG_RATIO else math.inf

    def widened(self, estimate: Estimate, exposed: int) -> Estimate:
        """With few events, the interval is made to hold the exact mid-p one too."""
        events = self.chance.size
        if estimate.reason or events >= FEW_EVENTS or not 0 < exposed < events:
            return estimate
        at_null = reduce(np.convolve, np.column_stack([1 - self.chance, self.chance]))
        return _holding(estimate, *_mid_p_bounds(at_null, exposed))

    def widened_for_a_thin_side(self, estimate: Estimate, exposed: int) -> Estimate:
        """The same where either side has few events, however many the other has."""
        fewer = min(exposed, self.chance.size - exposed)
        if estimate.reason or not 0 < fewer < FEW_EVENTS:
            return estimate
        side = 1 if fewer == exposed else -1
        chance, weight = np.unique(self.chance, return_counts=True)
        # At the estimate the thin side's count is near the one seen, so far larger ones can go.
        at_estimate = np.ones(1)
        for log_odds, n in zip(side * (logit(chance) + estimate.log_rr), weight, strict=True):
            k = np.arange(min(n, 5 * FEW_EVENTS) + 1)
            binomial = softmax(k * log_odds - gammaln(k + 1) - gammaln(n - k + 1))
            at_estimate = np.convolve(at_estimate, binomial)[: 5 * FEW_EVENTS]
        ends = (estimate.log_rr + side * end for end in _mid_p_bounds(at_estimate, fewer, 12))
        return _holding(estimate, *sorted(ends))


def _mid_p_bounds(chances: Floats, seen: int, reach: float = 100) -> tuple[float, float]:
    """As log ratios from the one at which the counts 0, 1, ... have these chances."""
    counts, log_chance = np.arange(chances.size), np.log(np.maximum(chances, 1e-300))
    above = np.heaviside(counts - seen, 0.5)

    def bound(tail: float) -> float:
        return scipy.optimize.brentq(
            lambda x: softmax(log_chance + counts * x) @ above - tail, -reach, reach
        )

    return bound(_TAIL), bound(1 - _TAIL)


def _holding(estimate: Estimate, lower: float, upper: float) -> Estimate:
    return replace(estimate, log_lb=min(estimate.log_lb, lower), log_ub=max(estimate.log_ub, upper))


@dataclass(frozen=True)
class Rate:
    events: float
    time: float


def among_the_event_free(rates: tuple[Rate, Rate], spent: tuple[int, int]) -> tuple[Rate, Rate]:
    """Rates of first events, less the time `spent` by people who have had theirs, if it matters.

    HADES keeps that time, which is mostly in the later window and so lowers its rate.
    """
    first, second = (Rate(r.events, r.time - gone) for r, gone in zip(rates, spent, strict=True))
    events = first.events + second.events
    if not (events and first.time and second.time):
        return rates
    bias = abs(math.log(first.time / rates[0].time * rates[1].time / second.time))
    # Half the events in each window would give a standard error of 2 over the root of all.
    return (first, second) if bias > max(_SLIGHT_BIAS, 0.4 / math.sqrt(events)) else rates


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


def pooling_holds(exposed: Flags, own_days: Floats, days: Floats) -> bool:
    """Whether the time of people with events is split as everybody's is, at the pooled ratio.

    It is not if, say, the sickest leave early. Days are unexposed and exposed, in two columns:
    those of each event's person, and those of each person.
    """
    # The half keeps the rates above zero.
    rates = (np.bincount(exposed, minlength=2) + 0.5) / (np.ones(len(days)) @ days)
    of_events, of_all = (rates[1] * each[:, 1] / (each @ rates) for each in (own_days, days))
    weight = days @ rates
    mean = of_all @ weight / weight.sum()
    variance = exposed.size * (of_all - mean) ** 2 @ weight / weight.sum()
    harmless = _HARMLESS_ERRORS * math.sqrt(exposed.size * mean * (1 - mean))
    return bool(abs((of_events - mean).sum()) <= max(_Z_DISAGREE * math.sqrt(variance), harmless))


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


def monthly_instability(observed: Floats, expected: Floats, limit: float) -> tuple[float, float]:
    """The ratio by which a month's events are above or below expectation, and the p-value of the
    likelihood-ratio test that it is `limit`."""

    def loss(log_ratio: float) -> float:
        above = observed * log_ratio - expected * math.exp(log_ratio)
        below = -observed * log_ratio - expected * math.exp(-log_ratio)
        return -float(np.logaddexp(above, below).sum())

    # The likelihood can have two peaks, so a grid finds the higher one first.
    best = int(np.argmin([loss(log_ratio) for log_ratio in _LOG_RATIOS]))
    near = _LOG_RATIOS[np.clip([best - 1, best + 1], 0, _LOG_RATIOS.size - 1)]
    peak = scipy.optimize.minimize_scalar(loss, bounds=near, method="bounded")
    ratio = math.exp(peak.x)
    gain = max(loss(math.log(limit)) - peak.fun, 0.0)
    return ratio, math.erfc(math.sqrt(gain))
