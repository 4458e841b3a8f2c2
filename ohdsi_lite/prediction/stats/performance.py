"""Every measure of one model's predictions on one set of people, by name."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats import accuracy, calibration, decisions
from ohdsi_lite.prediction.stats.calibration import ERRORS, CalibrationCurve, Recalibration
from ohdsi_lite.prediction.stats.censoring import AtHorizon
from ohdsi_lite.prediction.stats.discrimination import Ranking
from ohdsi_lite.prediction.stats.interval import Interval, Measure
from ohdsi_lite.prediction.stats.predictions import Predictions
from ohdsi_lite.prediction.stats.time_range import TimeRange

_RANGES = dict.fromkeys(("harrell_c", "uno_c", "auc", "brier"), (0, 1)) | {"ipa": (-math.inf, 1)}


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
            "brier": lambda: accuracy.brier(outcomes, risk),
            "ipa": lambda: accuracy.ipa(outcomes, risk),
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
