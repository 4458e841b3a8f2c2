"""Extra events that raise an observed rate by a known factor, in proportion to people's risk.

Here an event's `person` is the number of its window, and its `day` counts from that window's start.
"""

import math

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.events import Events

PRECISION = 0.01
_LOG_SCALE_LIMIT = 25.0
_MAX_ROUNDS = 200


def is_close(achieved_rr: float, rr: float, events: int) -> bool:
    """Events are whole, so with few of them the nearest size can be one event away."""
    return abs(achieved_rr - rr) <= max(PRECISION * rr, 1 / events)


def inject_first_events(
    rate: Floats, survival_days: Integers, event: Flags, rr: float, rng: np.random.Generator
) -> Events:
    """The survival form: bring the rate of first events as near as can be to `rr` times its own.

    Each window draws one waiting time from its predicted rate. One factor then scales all of them
    until the rate is right, so there is no redrawing and the search always ends.
    """
    wait, days = rng.standard_exponential(rate.size), survival_days.astype(np.int64, copy=False)
    wait /= rate
    possible = np.empty(rate.size + 1, np.int64)
    log_scale, left = _log_scale(wait, days, event, float(rr), possible)
    scale, window = math.exp(-log_scale), possible[:left]
    # An event on the day of the real one would add nothing.
    window = window[wait[window] * scale < days[window] - event[window]]
    return Events.of(window, (wait[window] * scale).astype(np.int64))


@kernel(error_model="numpy")
def _log_scale(
    wait: Floats, survival_days: Integers, event: Flags, rr: float, possible: Integers
) -> tuple[float, int]:
    """The log of what the waiting times are divided by, by bisection.

    Then how many windows, now first in `possible`, have an event at the search's upper end.
    """
    events, days = 0, 0
    for i in range(wait.size):
        events, days, possible[i] = events + event[i], days + survival_days[i], i
    left, inside = wait.size, np.empty(wait.size + 1, np.int64)

    def drawn(log_scale: float, left: int) -> tuple[float, int]:
        """How far the ratio is above `rr`, and how many windows, now in `inside`, get an event."""
        scale, found, added, lost = math.exp(-log_scale), 0, 0, 0
        for k in range(left):
            i = inside[found] = possible[k]
            found += wait[i] * scale < survival_days[i] - event[i]
        for k in range(found):
            i = inside[k]
            added += not event[i]
            lost += survival_days[i] - np.int64(wait[i] * scale) - 1
        return (events + added) / (days - lost) * days / events - rr, found

    # The ratio only rises with the scale. So a likely bound, tried first, spares the widest steps.
    low, high = -_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT
    tried, enough, is_guess = math.log(2 * rr), high, True
    while high - low > 1e-5:
        if tried < enough:
            excess, found = drawn(tried, left)
            if not excess < 0:
                enough, left = tried, found
                for k in range(found):
                    possible[k] = inside[k]
        if not is_guess:
            low, high = (low, tried) if tried >= enough else (tried, high)
        tried, is_guess = (low + high) / 2, False
    high = high if high < enough else enough
    below, above = drawn(low, left)[0], drawn(high, left)[0]
    return high if abs(above) < abs(below) else low, left


def inject_cases(
    rate: Floats, days: Integers, is_case: Flags, rr: float, rng: np.random.Generator
) -> Events:
    """The odds form: give events to windows that have none, until the odds are `rr` times over."""
    cases, spared = np.count_nonzero(is_case), np.flatnonzero(~is_case)
    wanted = round(is_case.size * rr * cases / (rr * cases + spared.size))
    wait = rng.exponential(size=spared.size) / (rate * days)[spared]
    window = spared[np.argsort(wait, kind="stable")[: wanted - cases]]
    return Events.of(window, rng.integers(days[window]))


def inject_counts(
    rate: Floats, days: Integers, real: Events, rr: float, rng: np.random.Generator
) -> Events:
    """The count form: multiply the number of events by `rr`, using days that have none."""
    wanted = round(real.moments.size * rr)
    chance = rate * days / (rate * days).sum()
    together = real
    for _ in range(_MAX_ROUNDS):
        missing = wanted - together.moments.size
        if missing == 0:
            break
        window = rng.choice(days.size, missing, p=chance)
        together = together.plus(Events.of(window, rng.integers(days[window])))
    return Events(np.setdiff1d(together.moments, real.moments, assume_unique=True))
