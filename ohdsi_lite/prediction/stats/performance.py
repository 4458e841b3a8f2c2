"""Every measure of one model's predictions on one set of people, and their bootstrap."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats import calibration, decisions
from ohdsi_lite.prediction.stats.calibration import (
    ERRORS,
    CalibrationCurve,
    Recalibration,
    TimeRange,
)
from ohdsi_lite.prediction.stats.cox import CoxModel
from ohdsi_lite.prediction.stats.discrimination import Ranking
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.prediction.stats.predictions import (
    Cause,
    Predictions,
    cumulative_incidence,
    fit_death,
    linear,
)
from ohdsi_lite.stats.intervals import Interval, Measure

_RANGES = dict.fromkeys(("harrell_c", "uno_c", "auc", "brier"), (0, 1)) | {"ipa": (-math.inf, 1)}
LABELS = {
    "harrell_c": "Harrell's C",
    "uno_c": "Uno's C",
    "auc": "AUC",
    "oe_ratio": "Observed / expected",
    "calibration_intercept": "Calibration intercept",
    "calibration_slope": "Calibration slope",
    "ici": "ICI",
    "e50": "E50",
    "e90": "E90",
    "oe_ratio_range": "Observed / expected over the time range",
    "calibration_slope_range": "Calibration slope over the time range",
    "brier": "Brier score",
    "ipa": "IPA",
    "net_benefit": "Net benefit",
}
# The measures that are corrected for optimism.
CORRECTED = (
    "harrell_c",
    "uno_c",
    "auc",
    "brier",
    "ipa",
    "oe_ratio",
    "calibration_slope",
    "oe_ratio_range",
    "calibration_slope_range",
)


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


class Performance:
    def __init__(
        self,
        outcomes: AtHorizon,
        predictions: Predictions,
        threshold: float | None = None,
        *,
        binary: bool = False,
    ) -> None:
        self.outcomes, self.predictions = outcomes, predictions
        self.threshold, self.binary = threshold, binary
        risk, horizon = predictions.risk, outcomes.horizon
        self.measures: dict[str, Callable[[], Measure]] = {
            "harrell_c": lambda: self.ranking.harrell_c(horizon),
            "uno_c": lambda: self.ranking.uno_c(horizon),
            "auc": lambda: self.ranking.auc(outcomes),
            "brier": lambda: brier(outcomes, risk),
            "ipa": lambda: ipa(outcomes, risk),
        }
        self._intervals: dict[str, Callable[[], Interval]] = {
            "oe_ratio": lambda: calibration.oe_ratio(outcomes, risk, binary=binary),
            "calibration_slope": lambda: self._recalibration.slope(),
        }
        if binary:  # all cases leave at once, so the three are the same
            self.measures |= dict.fromkeys(("harrell_c", "uno_c"), self.measures["auc"])
        if binary or not outcomes.plain:
            self._intervals["calibration_intercept"] = lambda: self._recalibration.intercept()
        if threshold is not None:
            self.measures["net_benefit"] = lambda: decisions.net_benefit(outcomes, risk, threshold)
        if predictions.baseline is not None:
            self._intervals["oe_ratio_range"] = lambda: self.time_range.oe_ratio()
            self._intervals["calibration_slope_range"] = lambda: self.time_range.slope()

    @property
    def names(self) -> list[str]:
        return [*self.measures, *self._intervals, *ERRORS]

    def estimate(self, name: str) -> float:
        """NaN if there is none."""
        if name not in self.names:
            return math.nan
        try:
            if name in ERRORS:
                return self.curve.errors()[name]
            return (self.measures.get(name) or self._intervals[name])().estimate
        except NotEstimableError:
            return math.nan

    def interval(self, name: str) -> Interval:
        """Without resampling. Raises NotEstimableError with the reason why there is none."""
        if name in ERRORS:
            return self._error_intervals[name]
        if name in self._intervals:
            return self._intervals[name]()
        return self.measures[name]().interval().within(*_RANGES.get(name, (-math.inf, math.inf)))

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.outcomes.follow_up, self.predictions.lp)

    @cached_property
    def curve(self) -> CalibrationCurve:
        return CalibrationCurve(self._recalibration)

    @cached_property
    def time_range(self) -> TimeRange:
        given = self.predictions
        if given.baseline is None:
            raise NotEstimableError("The model has no baseline hazard over time.")
        return TimeRange(self.outcomes, given.lp, given.baseline, given.center)

    @cached_property
    def _recalibration(self) -> Recalibration:
        return Recalibration(self.outcomes, self.predictions, binary=self.binary)

    @cached_property
    def _error_intervals(self) -> dict[str, Interval]:
        return self.curve.error_intervals(np.random.default_rng(0))


def resamples(people: int, count: int, seed: int) -> Iterable[Integers]:
    """Rows in rising order, so that a resample of sorted people needs no sorting."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        yield np.repeat(
            np.arange(people), np.bincount(random.integers(people, size=people), None, people)
        )


def resampled(
    models: Sequence[Performance], names: Sequence[str], draws: Iterable[Integers]
) -> Floats:
    """Estimates by draw, model and name. The predictions stay fixed, and all else is redone."""
    whole, estimates = models[0].outcomes, []
    for rows in draws:
        outcomes = AtHorizon(whole.follow_up.take(rows), whole.horizon)
        again = [
            Performance(
                outcomes, model.predictions.take(rows), model.threshold, binary=model.binary
            )
            for model in models
        ]
        estimates.append([[model.estimate(name) for name in names] for model in again])
    return np.array(estimates)


def optimism(
    outcomes: AtHorizon,
    terms: Floats,
    start: Floats,
    draws: Iterable[Integers],
    of_death: Flags | None = None,
) -> pd.DataFrame:
    """Harrell's bootstrap of how much a Cox model flatters itself on those it was fitted to.

    A row for each resample that could be fitted: its refit's measures there, less those here.
    `start` is the fit to everyone, from which the refits set out. `of_death` marks the terms of
    the model of competing deaths, if there is one.
    """
    horizon, gaps = outcomes.horizon, []
    for rows in draws:
        drawn = AtHorizon(outcomes.follow_up.take(rows), horizon)
        people = drawn.until_horizon, terms.take(rows, axis=1)
        cox = CoxModel(*people)
        try:
            event = Cause.of(cox, cox.fit(start).coefficients)
            death = None if of_death is None else fit_death(*people, of_death)
        except NotEstimableError:
            continue
        if death is None:
            lp = linear(event.coefficients, terms)
            predictions = Predictions.of_cox(lp, event.baseline, event.center, horizon)
        else:
            pair = event.coarse(horizon), death.coarse(horizon)
            predictions = Predictions.of_risks(cumulative_incidence(*pair, terms, horizon))
        there, here = Performance(drawn, predictions.take(rows)), Performance(outcomes, predictions)
        gaps.append([there.estimate(name) - here.estimate(name) for name in CORRECTED])
    return pd.DataFrame(gaps, columns=list(CORRECTED), dtype=np.float64)
