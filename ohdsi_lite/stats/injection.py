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
    wait = rng.exponential(size=rate.size) / rate
    days = survival_days.astype(np.int64, copy=False)
    scale = math.exp(-_log_scale(wait, days, event, float(rr)))
    # An event on the day of the real one would add nothing.
    window = np.flatnonzero(wait * scale < days - event)
    return Events.of(window, (wait[window] * scale).astype(np.int64))


@kernel(error_model="numpy")
def _log_scale(wait: Floats, survival_days: Integers, event: Flags, rr: float) -> float:
    """The log of what the waiting times are divided by, by bisection."""
    events, days = 0, 0
    for i in range(wait.size):
        events, days = events + event[i], days + survival_days[i]
    possible, left = np.arange(wait.size), wait.size  # with an event at the search's upper end
    inside = np.empty(wait.size + 1, np.int64)

    def drawn(log_scale: float, possible: Integers, left: int) -> tuple[float, int]:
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

    low, high = -_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT
    while high - low > 1e-5:
        middle = (low + high) / 2
        excess, found = drawn(middle, possible, left)
        if excess < 0:
            low = middle
        else:
            high, left = middle, found
            for k in range(found):
                possible[k] = inside[k]
    below, above = drawn(low, possible, left)[0], drawn(high, possible, left)[0]
    return high if abs(above) < abs(below) else low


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
