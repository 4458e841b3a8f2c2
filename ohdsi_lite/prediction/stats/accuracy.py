"""The Brier score, and its gain over giving everyone the observed risk."""

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.censoring import AtHorizon
from ohdsi_lite.prediction.stats.interval import Measure


def brier(outcomes: AtHorizon, risk: Floats | float) -> Measure:
    errors = outcomes.weights * (outcomes.case - risk) ** 2
    return Measure(float(errors.mean()), lambda: outcomes.influence(errors))


def ipa(outcomes: AtHorizon, risk: Floats) -> Measure:
    """The index of prediction accuracy, or scaled Brier score."""
    if not 0 < outcomes.observed < 1:
        raise NotEstimableError("It takes people both with and without the event.")
    model, null = brier(outcomes, risk), brier(outcomes, outcomes.observed)
    ratio = model.estimate / null.estimate
    return Measure(
        1 - ratio, lambda: (ratio * null.influence() - model.influence()) / null.estimate
    )
