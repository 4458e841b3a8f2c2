"""Whether a hazard ratio drifts during follow-up."""

import math
from dataclasses import dataclass

import numpy as np

from ohdsi_lite.stats.outcome_model import Outcomes
from ohdsi_lite.stats.regression import Cox
from ohdsi_lite.stats.risk_sets import sum_by

# The test rests on a normal approximation, which takes some events in each arm.
MIN_EVENTS = 5


@dataclass(frozen=True)
class Drift:
    # Roughly how much the log hazard ratio changes from the first event to the last.
    change: float
    p: float


def hazard_ratio_drift(outcomes: Outcomes) -> Drift | None:
    """Grambsch and Therneau's score test on the rank of event times; None with too few events.

    lifelines' form of it takes weights for counts, and is slow on matched sets.
    """
    treated, event, days = outcomes.treated, outcomes.events > 0, outcomes.days
    if min(event[treated].sum(), event[~treated].sum()) < MIN_EVENTS:
        return None
    sets = outcomes.risk_sets()
    estimate = sets.estimate()
    if estimate.reason:
        return None
    model = Cox(days, event, outcomes.strata, outcomes.weights)
    set_day = np.empty(model.set_events.size)
    set_day[model.times.last_set[event]] = days[event]
    if np.ptp(set_day[sets.informative]) == 0:
        return None

    raised = math.exp(estimate.log_rr) * sets.size[:, 1]
    share = raised / (raised + sets.size[:, 0])
    variance = model.set_events * share * (1 - share)
    ordered = np.sort(days[event])
    earlier, so_far = np.searchsorted(ordered, set_day), np.searchsorted(ordered, set_day, "right")
    rank = (earlier + so_far) / (2 * ordered.size)
    rank -= np.average(rank, weights=variance)
    score = rank @ (sets.events[:, 1] - model.set_events * share)
    information = score_variance = rank**2 @ variance
    if outcomes.weights is not None:
        exposure = treated.astype(np.float64)
        scores = sum_by(outcomes.cluster, model.scores(estimate.log_rr * exposure, exposure, rank))
        score_variance = scores @ scores
    return Drift(float(score / information), math.erfc(abs(score) / math.sqrt(2 * score_variance)))
