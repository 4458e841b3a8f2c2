"""Observed events against those that the risks lead one to expect."""

import math

import numpy as np
import pandas as pd
from scipy.special import gammaincinv

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from ohdsi_lite.prediction.stats.interval import Interval

HIGHEST_RISK = 0.999999  # a risk of 1 would be an infinite rate
SETTLED = 0.05  # the share of events that running totals pass before their ratio counts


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
