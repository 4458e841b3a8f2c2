"""The two-by-two table at each threshold, and observed events against expected ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
from scipy.special import gammaincinv

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.decisions import benefit, exact_limits, is_high
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.predictions import risk_of
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.stats.metrics import weight_below
from ohdsi_lite.stats.survival import incidence

# Below this, the highest relative risk rests on a handful of people in the low group.
LEAST_SPECIFICITY = 0.1
Z_OF_RR = 1.96  # rounded as in RRPlot, whose tables then agree to the last digit
CELLS = ["true_positives", "false_positives", "false_negatives", "true_negatives"]
# Each threshold takes a pass over the people, so their number is bounded.
CENTILES, EVEN_STEPS = 100, 40
HIGHEST_RISK = 0.999999  # a risk of 1 would be an infinite rate
SETTLED = 0.05  # the share of events that running totals pass before their ratio counts
# The implied interval rests on the events between these shares of them all.
EARLIEST, LATEST = 0.1, 0.9
_CERTAIN = 50  # this far from 0, a log hazard is a risk of 0 or 1


def thresholds_at_rates(score: Floats, event: Flags, rates: Sequence[float]) -> Floats:
    """A rate of a half or more is a specificity, and a lower one a false-negative rate."""
    return np.array([np.quantile(score[event == (rate < 0.5)], rate) for rate in rates])


def non_event_weight(event: Flags, prevalence: float) -> float:
    """How often each person without the event must count to give this prevalence."""
    return float((1 - prevalence) / prevalence * event.sum() / (~event).sum())


def accuracy(thresholds: Floats, cells: Floats, log_rr_variance: Floats) -> pd.DataFrame:
    """`cells` has a row for each of CELLS. What is undefined is NaN."""
    tp, fp, fn, tn = cells
    with np.errstate(divide="ignore", invalid="ignore"):
        sensitivity, specificity = tp / (tp + fn), tn / (tn + fp)
        ppv, risk_below = tp / (tp + fp), fn / (fn + tn)
        rr = np.where(fn > 0, ppv / risk_below, np.nan)
        factor = np.where(tp > 0, np.exp(Z_OF_RR * np.sqrt(log_rr_variance)), np.nan)
    return pd.DataFrame(
        {
            "threshold": thresholds,
            **dict(zip(CELLS, cells, strict=True)),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "balanced_accuracy": (sensitivity + specificity) / 2,
            "ppv": ppv,
            "risk_below": risk_below,
            "rr": rr,
            "rr_lb": rr / factor,
            "rr_ub": rr * factor,
        }
    )


def crude_sweep(score: Floats, event: Flags, thresholds: Floats) -> pd.DataFrame:
    """An event at any time counts, and whoever is censored has none."""
    fn, tn = (np.searchsorted(np.sort(score[kind]), thresholds) * 1.0 for kind in (event, ~event))
    tp, fp = event.sum() - fn, (~event).sum() - tn
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = 1 / tp - 1 / (tp + fp) + 1 / fn - 1 / (fn + tn)
    rows = accuracy(thresholds, np.array([tp, fp, fn, tn]), variance)
    return rows.assign(effective_cases=tp + fn, effective_controls=fp + tn)


def with_net_benefit(rows: pd.DataFrame, weight: float = 1.0) -> pd.DataFrame:
    """For thresholds that are risks. Each person without the event counts `weight` times.

    `net_benefit_per_row` is RRPlot's, which weights the false positives but not the total.
    """
    threshold = rows.threshold.where(rows.threshold < 1)
    cases = rows.true_positives + rows.false_negatives
    controls = rows.false_positives + rows.true_negatives
    gain = benefit(rows.true_positives, weight * rows.false_positives, threshold)
    return rows.assign(
        net_benefit=gain / (cases + weight * controls),
        treat_all=benefit(cases, weight * controls, threshold) / (cases + weight * controls),
        net_benefit_per_row=gain / (cases + controls),
    )


def with_exact_limits(rows: pd.DataFrame) -> pd.DataFrame:
    """Clopper and Pearson's. Under censoring, they are those of the effective number of people."""
    limits = {}
    for name, n in ("sensitivity", rows.effective_cases), ("specificity", rows.effective_controls):
        limits[f"{name}_lb"], limits[f"{name}_ub"] = exact_limits(rows[name], n)
    return rows.assign(**limits)


def key_points(sweep: pd.DataFrame, targets: dict[str, float]) -> pd.DataFrame:
    """Rows of a rising sweep: those nearest to the targets, among them "at_high", and the extremes.

    A tie goes to the lower threshold.
    """
    eligible = (sweep.threshold <= targets["at_high"]) & (sweep.specificity > LEAST_SPECIFICITY)
    merits = {name: -(sweep.threshold - target).abs() for name, target in targets.items()} | {
        "max_balanced_accuracy": sweep.balanced_accuracy.round(12),
        "max_rr": sweep.rr.where(eligible).round(12),
        "full_sensitivity": -sweep.threshold,
    }
    rows = {name: merit.idxmax() for name, merit in merits.items() if merit.notna().any()}
    return sweep.loc[list(rows.values())].assign(point=list(rows))[["point", *sweep]]


def crude_auc(score: Floats, event: Flags) -> Interval:
    """With DeLong's limits."""
    rank = np.unique(score, return_inverse=True)[1]
    placements = [weight_below(rank, ~own)[rank[own]] / (~own).sum() for own in (event, ~event)]
    auc = float(placements[0].mean())
    if min(map(len, placements)) < 2:
        return Interval(auc)
    variance = sum(each.var(ddof=1) / each.size for each in placements)
    return Interval.normal(auc, np.sqrt(variance)).within(0, 1)


def threshold_grid(score: Floats) -> Floats:
    """Scores that occur: at each centile, and at even steps for the sparse tails."""
    distinct = np.unique(score)
    if distinct.size <= CENTILES + EVEN_STEPS:
        return distinct
    centiles = np.quantile(score, np.linspace(0, 1, CENTILES + 1), method="lower")
    steps = np.searchsorted(distinct, np.linspace(distinct[0], distinct[-1], EVEN_STEPS))
    return np.union1d(centiles, distinct[steps])


class ByHorizon:
    """People who each count `weights` times, held in the order in which they leave."""

    def __init__(self, outcomes: AtHorizon, score: Floats, weights: Floats) -> None:
        order = outcomes.follow_up.order
        self.score, self.weights, self.case = score[order], weights[order], outcomes.case[order]
        self.ended = self.case | outcomes.died[order]
        self.known = self.ended | (outcomes.follow_up.time[order] >= outcomes.horizon)
        self.stratum = outcomes.follow_up.stratum[order]
        self.cases, self.controls = int(outcomes.case.sum()), int(outcomes.control.sum())

    def risk_between(self, low: float = -math.inf, high: float = math.inf) -> float:
        return self._side(is_high(self.score, low) & ~is_high(self.score, high))[1]

    def sweep(self, thresholds: Floats) -> pd.DataFrame:
        """The columns of `crude_sweep`, and equal to it where all are followed to the horizon."""
        found = np.array([self._table(threshold) for threshold in thresholds]).T
        rows = accuracy(thresholds, found[:4], found[4])
        for name, share, variance, known in (
            ("effective_cases", rows.sensitivity, found[5], self.cases),
            ("effective_controls", rows.specificity, found[6], self.controls),
        ):
            # The number of people whose binomial share would be as precise.
            rows[name] = (1 / (variance * share * (1 - share))).where(share % 1 > 0, known)
        return rows

    def _table(self, threshold: float) -> list[float]:
        """The cells, then the variances of log RR, logit sensitivity and logit specificity."""
        high = is_high(self.score, threshold)
        cells, variances = np.zeros((2, 2)), np.zeros(3)
        for place, side in enumerate((high, ~high)):
            if not side.any():
                continue
            weights, risk, influence = self._side(side)
            cells[place] = weights.sum() * risk, weights.sum() * (1 - risk)
            of_size = weights / weights.sum()
            of_risk = influence / (risk or math.nan)
            influences = of_risk, of_size + of_risk, of_size - influence / ((1 - risk) or math.inf)
            variances += [each @ each for each in influences]
        return [*cells.ravel(), *variances]

    def _side(self, rows: Flags) -> tuple[Floats, float, Floats]:
        """Weights, the risk, and each person's influence on it. NaN if follow-up runs out first."""
        places = np.flatnonzero(rows)
        weights = self.weights[places]
        if not (places.size and self.known[places[-1]]):
            return weights, math.nan, weights * math.nan
        risk, influence = incidence(
            self.case[places], self.ended[places], self.stratum[places], weights
        )
        return weights, min(risk, 1.0), influence


def hazard_of(risk: Floats) -> Floats:
    return -np.log1p(-np.minimum(risk, HIGHEST_RISK))


def poisson_ratio(observed: float, expected: float) -> Interval:
    """With exact limits."""
    if not expected:
        return Interval()
    counts = observed, gammaincinv(observed, 0.025), gammaincinv(observed + 1, 0.975)
    return Interval(*(float(count / expected) for count in counts))


def mean_ratio(observed: Floats, expected: Floats, weights: Floats | None = None) -> Interval:
    """Of running totals. The points of one curve are not independent, so there are no limits."""
    kept = np.minimum(observed, expected) > SETTLED * observed[-1]
    if not kept.any():
        return Interval()
    ratios = observed[kept] / expected[kept]
    return Interval(float(np.average(ratios, weights=None if weights is None else weights[kept])))


def cumulative(risk: Floats, event: Flags, weights: Floats) -> pd.DataFrame:
    """Running totals by falling risk, a row a person. Tied people share their totals equally."""
    falling, place, ties = np.unique(-risk, return_inverse=True, return_counts=True)
    expected, observed = (
        np.repeat(np.bincount(place, values) / ties, ties).cumsum()
        for values in (risk * weights, event * 1.0)
    )
    return pd.DataFrame(
        {"risk": -np.repeat(falling, ties), "expected": expected, "observed": observed}
    )


def expected_by(times: Floats, followed: Floats, rate: Floats) -> Floats:
    """The sum of rate times the time followed, up to each of `times`."""
    order = np.argsort(followed, kind="stable")
    followed, rate = followed[order], rate[order]
    gone = np.searchsorted(followed, times, side="right")
    finished = np.append(0.0, np.cumsum(rate * followed))
    running = np.append(np.cumsum(rate[::-1])[::-1], 0.0)
    return finished[gone] + times * running[gone]


def events_over_time(people: FollowUp, rate: Floats, weights: Floats) -> pd.DataFrame:
    """At each time of an event. In `expected_capped`, nobody expects more than one event."""
    times, events = people.times[people.events > 0], people.events[people.events > 0]
    until_one = np.divide(1, rate, out=np.full(rate.size, math.inf), where=rate > 1e-300)
    return pd.DataFrame(
        {
            "time": times,
            "events": events,
            "observed": events.cumsum(),
            "expected": expected_by(times, people.time, rate * weights),
            "expected_capped": expected_by(
                times, np.minimum(people.time, until_one), rate * weights
            ),
        }
    )


def log_gain(log_hazard: Floats, weights: Floats, mean_risk: float) -> float:
    """What to add to each log hazard to give this mean risk."""
    finite = np.isfinite(log_hazard)
    if np.average(finite, weights=weights) <= mean_risk:
        raise NotEstimableError(
            f"{np.count_nonzero(~finite):,} of the risks are exactly 0, "
            "and no scaling of the rest adds up to the events."
        )
    return scipy.optimize.brentq(
        lambda shift: np.average(risk_of(log_hazard + shift), weights=weights) - mean_risk,
        -log_hazard[finite].max() - _CERTAIN,
        -log_hazard[finite].min() + _CERTAIN,
        xtol=1e-13,
        maxiter=500,
    )


def implied_interval(people: FollowUp, risk: Floats, weights: Floats) -> float:
    """The time that these risks are for, if each person's rate is constant. NaN if too few tell."""
    curve = events_over_time(people, hazard_of(risk), weights)
    events = people.event.sum()
    curve = curve[curve.observed.between(max(EARLIEST * events, 2), LATEST * events)]
    if curve.empty:
        return math.nan
    return float(np.average(curve.expected / curve.observed, weights=np.log(curve.observed)))


@dataclass(frozen=True)
class LogRank:
    groups: pd.DataFrame  # people, observed, expected, oe2_over_e, oe2_over_v
    chisq: float
    df: int
    p: float


def log_rank(people: FollowUp, group: Integers, groups: int) -> LogRank:
    """Groups are numbered from 0. One that is never at risk takes no degree of freedom.

    lifelines gives the test, but not its parts by group.
    """
    from lifelines.statistics import multivariate_logrank_test  # slow to import

    leaving = np.array(
        [np.bincount(people.position[group == g], None, people.times.size) for g in range(groups)]
    )
    share = leaving[:, ::-1].cumsum(axis=1)[:, ::-1] / people.at_risk
    spread = people.events * (people.at_risk - people.events) / np.maximum(people.at_risk - 1, 1)
    observed, expected = np.bincount(group[people.event], None, groups), share @ people.events
    gap, variance = observed - expected, (share * (1 - share)) @ spread
    table = pd.DataFrame(
        {
            "people": leaving.sum(axis=1),
            "observed": observed,
            "expected": expected,
            "oe2_over_e": gap**2 / np.where(expected > 0, expected, math.nan),
            "oe2_over_v": gap**2 / np.where(variance > 0, variance, math.nan),
        }
    )
    if not variance.any():
        return LogRank(table, math.nan, 0, math.nan)
    rows = (variance > 0)[group]
    test = multivariate_logrank_test(people.time[rows], group[rows], people.event[rows])
    return LogRank(table, float(test.test_statistic), test.degrees_of_freedom, float(test.p_value))
