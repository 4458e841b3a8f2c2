"""Weights for the days of people whose events can end their observation.

Farrington's correction weights each day by the chance that an event on that day would have been
followed by the end that was seen. Here observation ends by the first of two causes: a background
hazard and the event's own aftermath. The background follows everybody's hazard by time under
observation, times a factor that is log-linear in age. The chance of surviving it is the same
whatever the day of the event, so only the aftermath shapes the weights, and where there is none
they are plain days.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from ohdsi_lite.core import Flags, Floats, Integers

# The aftermath is a mixture of waits with these time scales, in days, and of no effect at all.
DECAY = np.append(1 / np.array([0.5, 4, 15, 60, 240]), 0.0)
_WAITS = DECAY.size - 1
_DAILY = -np.expm1(-DECAY)
_DECADE = 3652.5
# An end is by plan if this many people, and this share of those still observed, have it in common.
_PLANNED_PEOPLE, _PLANNED_SHARE = 10, 0.05
_ENDS_A_STEP, _MOST_STEPS = 20, 100


def planned(start: Integers, end: Integers) -> Flags:
    """Ends on a date, or after a length of time, at which many leave at once. No event did that."""

    def crowded(first: Integers, last: Integers) -> Flags:
        days, which, leaving = np.unique(last, return_inverse=True, return_counts=True)
        observed = np.searchsorted(np.sort(first), days, side="right") - leaving.cumsum() + leaving
        return (leaving >= np.maximum(_PLANNED_PEOPLE, _PLANNED_SHARE * observed))[which]

    return crowded(start, end) | crowded(0 * start, end - start)


def leaving_hazard(days_observed: Integers, censored: Flags) -> Floats:
    """By day of observation, everybody's hazard of an early end, in steps of as many ends each."""
    observed = np.bincount(days_observed)[::-1].cumsum()[::-1]
    leaving = np.bincount(days_observed, censored)
    total = leaving.sum()
    each = max(_ENDS_A_STEP, total / _MOST_STEPS)
    step = (np.minimum(leaving.cumsum() - leaving, max(total - each, 0)) // each).astype(np.int64)
    return np.bincount(step, leaving)[step] / np.bincount(step, observed)[step]


@dataclass(frozen=True)
class Ends:
    """For each case: how observation ended, after how many days, and the age at its start."""

    censored: Flags
    days_observed: Integers
    age_days: Integers
    # From `leaving_hazard`.
    background: Floats


@dataclass(frozen=True)
class EndModel:
    # For each case and wait, the weight of the last day. It falls by DECAY with each day before.
    last_day_weights: Floats

    def sizes(self, case: Integers, days_left: Integers, days: Integers) -> Floats:
        """The summed weights of intervals of `days` days, which end `days_left` before the end."""
        sizes = self.last_day_weights[case, -1] * days
        span = np.arange((days_left + days).max() + 1)
        for wait in np.flatnonzero(self.last_day_weights[:, :-1].any(axis=0)):
            beyond = np.exp(-DECAY[wait] * span) / _DAILY[wait]
            sizes += self.last_day_weights[case, wait] * (
                beyond[days_left] - beyond[days_left + days]
            )
        return sizes


def fit_end_model(ends: Ends, case: Integers, days_left: Integers) -> EndModel | None:
    """From each event's case and days to the end. None if an aftermath does not lower the AIC."""
    if not ends.censored.any():
        return None
    likelihood = _Likelihood(ends, case, days_left)
    background = [(-10.0, 5.0), (-2.0, 2.0)]
    start = np.zeros(_WAITS + 3)
    options = {"jac": True, "method": "L-BFGS-B"}
    plain = scipy.optimize.minimize(
        likelihood.loss, start, bounds=background + [(0, 0)] * (_WAITS + 1), **options
    )
    start = np.concatenate([plain.x[:2], np.full(_WAITS, 0.15), [0]])
    bounds = [*background, *[(0, 30)] * _WAITS, (-2, 2)]
    full = scipy.optimize.minimize(likelihood.loss, start, bounds=bounds, **options)
    if plain.fun - full.fun <= _WAITS + 1:
        return None
    weights = likelihood.last_day_weights(full.x)
    return EndModel(weights / weights.sum(axis=1, keepdims=True))


class _Likelihood:
    """Parameters: the log of the cases' background hazard over everybody's, and its slope by age;
    the square root of each wait's odds against no effect; and their slope by age."""

    def __init__(self, ends: Ends, case: Integers, days_left: Integers) -> None:
        self._case, self._censored = case, ends.censored
        self._age = (ends.age_days - ends.age_days.mean()) / _DECADE
        self._at_end = ends.background[ends.days_observed]
        self._still_waiting = np.exp(-np.outer(days_left, DECAY))
        so_far, last = np.append(0, ends.background.cumsum()), ends.days_observed[case]
        self._since_event = so_far[last + 1] - so_far[last - days_left]

    def last_day_weights(self, parameters: Floats) -> Floats:
        odds = np.ones((self._age.size, DECAY.size))
        odds[:, :-1] = np.outer(np.exp(parameters[-1] * self._age), parameters[2:-1] ** 2)
        ending = _DAILY + np.outer(self._factor(parameters) * self._at_end, 1 - _DAILY)
        return odds * np.where(self._censored[:, None], ending, 1)

    def _factor(self, parameters: Floats) -> Floats:
        return np.exp(parameters[0] + parameters[1] * self._age)

    def loss(self, parameters: Floats) -> tuple[float, Floats]:
        """Minus the log-likelihood, and its gradient."""
        case, roots, waiting = self._case, parameters[2:-1], self._still_waiting
        age, censored = self._age[case], self._censored[case]
        factor, by_age = self._factor(parameters)[case], np.exp(parameters[-1] * age)
        hazard, cumulative = factor * self._at_end[case], factor * self._since_event
        odds = roots**2
        # The weight of a wait is its odds times `direct + survived * background`.
        background = np.where(censored, hazard, 1)
        direct = by_age * (waiting[:, :-1] @ (odds * _DAILY[:-1]))
        survived = by_age * (waiting[:, :-1] @ (odds * (1 - _DAILY[:-1])))
        weight = direct + (survived + 1) * background
        all_odds = 1 + by_age * odds.sum()

        by_log_hazard = censored * (survived + 1) * hazard / weight - cumulative
        by_odds = (
            (by_age / weight) @ waiting[:, :-1] * _DAILY[:-1]
            + (by_age * background / weight) @ waiting[:, :-1] * (1 - _DAILY[:-1])
            - (by_age / all_odds).sum()
        )
        by_age_slope = (1 / all_odds - background / weight) @ age
        gradient = np.concatenate(
            [
                [by_log_hazard.sum(), by_log_hazard @ age],
                2 * roots * by_odds,
                [by_age_slope],
            ]
        )
        return float(cumulative.sum() - np.log(weight / all_odds).sum()), -gradient
