"""The numbers that a fitted model or a summary may carry away from its people.

One over a step of Cox's baseline is the sum of a risk set's relative hazards. Two neighbours differ
by that of whoever left between them, which gives that person's predictors and the day of the event.
"""

import math
from collections.abc import Sequence

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.stats.cox import CoxBaseline

MIN_CELL_COUNT = 5
EVENTS_A_STEP = 10
PEOPLE_BEYOND = 10  # at or beyond a cap or knot
DIGITS = 3
MAX_EVEN_STEPS = 20
# Of the first even step, in which a hazard often changes fastest.
_EARLY = (0.1, 0.2, 0.3, 0.5, 0.7)


def coarse_baseline(fine: CoxBaseline, horizon: float, asked: Sequence[float]) -> CoxBaseline:
    """Rounded at round times, and exact at the first of the times `asked`, where it ends.

    Its earlier points keep as clear of each time asked as of each other, so that the baselines cut
    from one model for several horizons show no more together than apart.
    """
    counts = np.ones(fine.time.size) if fine.events is None else fine.events
    events_by = CoxBaseline(fine.time, np.cumsum(counts, dtype=np.float64)).at
    taken, last = events_by([-1, *asked]), float(fine.at(asked[0]))
    times, hazards = [], [0.0]
    for time in _round_times(horizon):
        hazard = significant(float(fine.at(time)))
        clear = np.abs(events_by(time) - taken).min() >= EVENTS_A_STEP
        if clear and hazard > hazards[-1]:
            taken = np.append(taken, events_by(time))
            times.append(time)
            hazards.append(hazard)
    kept = (np.array(times) < asked[0]) & (np.array(hazards[1:]) < last)
    points = np.column_stack([times, hazards[1:]])[kept]
    return CoxBaseline(
        np.append(points[:, 0], asked[0]), np.append(points[:, 1], last), coarse=True
    )


def _round_times(horizon: float) -> list[float]:
    """They follow from the horizon alone, so none is there because somebody had an event then."""
    power = 10.0 ** math.floor(math.log10(horizon / MAX_EVEN_STEPS))
    step = next(s * power for s in (1, 2, 2.5, 5, 10) if s * power * MAX_EVEN_STEPS >= horizon)
    times = (significant(step * each, 6) for each in (*_EARLY, *range(1, MAX_EVEN_STEPS)))
    return [time for time in times if time < horizon]


def coarse_centiles(centiles: Floats, values: Floats) -> Floats:
    """Moved in from the most extreme people, and rounded to three digits or a tenth of an SD."""
    ranked, beyond = np.sort(values), min(PEOPLE_BEYOND, (values.size + 1) // 2)
    inside = np.clip(centiles, ranked[beyond - 1], ranked[-beyond]).tolist()
    decimals = 1 - math.floor(math.log10(values.std() or 1))
    both = ((significant(each), round(each, decimals), each) for each in inside)
    return np.unique([a if abs(a - exact) <= abs(b - exact) else b for a, b, exact in both])


def to_step(value: float, step: float) -> float:
    """To the nearest multiple of the step's first digit, which says little of the step itself."""
    step = significant(step, 1)
    return significant(float(np.rint(value / step)) * step, 12) if step else value


def significant(value: float, digits: int = DIGITS) -> float:
    return float(f"{value:.{digits}g}")
