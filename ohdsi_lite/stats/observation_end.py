"""Weights for a case series whose events can end observation.

Farrington's correction weights each day by the chance that an event on that day would have been
followed by the end that was seen. Here observation ends by the first of two causes: a background
hazard, log-linear in age and in time under observation, and the event's own aftermath. The chance
of surviving the background is the same whatever the day of the event, so only the aftermath shapes
the weights, and where there is none they are plain days.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from ohdsi_lite.core import Flags, Floats, Integers

# The aftermath is a mixture of waits with these time scales, in days, and of no effect at all.
DECAY = np.append(1 / np.array([0.5, 4, 15, 60, 240]), 0.0)
_WAITS = DECAY.size - 1
_DAILY = -np.expm1(-DECAY)
_DECADE = 3652.5


@dataclass(frozen=True)
class Ends:
    """For each case: how observation ended, after how many days, and the age at its start."""

    censored: Flags
    days_observed: Integers
    age_days: Integers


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
    rate = np.log(ends.censored[case].sum() / (days_left + 1).sum())
    background = [(-25.0, 0.0), (-5.0, 5.0), (-30.0, 30.0)]
    start = np.concatenate([[rate, 0, 0], np.zeros(_WAITS + 1)])
    options = {"jac": True, "method": "L-BFGS-B"}
    plain = minimize(likelihood.loss, start, bounds=background + [(0, 0)] * (_WAITS + 1), **options)
    start = np.concatenate([plain.x[:3], np.full(_WAITS, 0.15), [0]])
    bounds = [*background, *[(0, 30)] * _WAITS, (-2, 2)]
    full = minimize(likelihood.loss, start, bounds=bounds, **options)
    if plain.fun - full.fun <= _WAITS + 1:
        return None
    weights = likelihood.last_day_weights(full.x)
    return EndModel(weights / weights.sum(axis=1, keepdims=True))


class _Likelihood:
    """Parameters: the background's log hazard at the end, with its slopes by age and by time
    observed; the square root of each wait's odds against no effect; and their slope by age."""

    def __init__(self, ends: Ends, case: Integers, days_left: Integers) -> None:
        self._case, self._censored = case, ends.censored
        self._age = (ends.age_days - ends.age_days.mean()) / _DECADE
        self._time = (ends.days_observed - ends.days_observed.mean()) / _DECADE
        self._still_waiting = np.exp(-np.outer(days_left, DECAY))
        # The background's cumulative hazard since the event, by Gauss-Legendre quadrature.
        nodes, weights = np.polynomial.legendre.leggauss(3)
        self._back = np.outer(days_left, nodes + 1) / (2 * _DECADE)
        self._node_days = np.outer(days_left + 1, weights / 2)

    def last_day_weights(self, parameters: Floats) -> Floats:
        odds = np.ones((self._age.size, DECAY.size))
        odds[:, :-1] = np.outer(np.exp(parameters[-1] * self._age), parameters[3:-1] ** 2)
        ending = _DAILY + np.outer(self._hazard(parameters), 1 - _DAILY)
        return odds * np.where(self._censored[:, None], ending, 1)

    def _hazard(self, parameters: Floats) -> Floats:
        return np.exp(parameters[0] + parameters[1] * self._age + parameters[2] * self._time)

    def loss(self, parameters: Floats) -> tuple[float, Floats]:
        """Minus the log-likelihood, and its gradient."""
        case, roots, waiting = self._case, parameters[3:-1], self._still_waiting
        age, censored = self._age[case], self._censored[case]
        hazard, by_age = self._hazard(parameters)[case], np.exp(parameters[-1] * age)
        at_nodes = np.exp(-parameters[2] * self._back) * self._node_days
        cumulative = hazard * (at_nodes @ np.ones(3))
        odds = roots**2
        # The weight of a wait is its odds times `direct + survived * background`.
        background = np.where(censored, hazard, 1)
        direct = by_age * (waiting[:, :-1] @ (odds * _DAILY[:-1]))
        survived = by_age * (waiting[:, :-1] @ (odds * (1 - _DAILY[:-1])))
        weight = direct + (survived + 1) * background
        all_odds = 1 + by_age * odds.sum()

        by_log_hazard = censored * (survived + 1) * hazard / weight - cumulative
        by_time = by_log_hazard @ self._time[case] + (hazard @ (at_nodes * self._back)).sum()
        by_odds = (
            (by_age / weight) @ waiting[:, :-1] * _DAILY[:-1]
            + (by_age * background / weight) @ waiting[:, :-1] * (1 - _DAILY[:-1])
            - (by_age / all_odds).sum()
        )
        by_age_slope = (1 / all_odds - background / weight) @ age
        gradient = np.concatenate(
            [
                [by_log_hazard.sum(), by_log_hazard @ age, by_time],
                2 * roots * by_odds,
                [by_age_slope],
            ]
        )
        return float(cumulative.sum() - np.log(weight / all_odds).sum()), -gradient
