"""From people's outcomes and predictions to the tables of a validation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.losses import Followed
from ohdsi_lite.prediction.results import LABELS, Validation
from ohdsi_lite.prediction.stats.calibration import ERRORS
from ohdsi_lite.prediction.stats.decisions import benefit
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.prediction.stats.performance import Performance, resampled, resamples
from ohdsi_lite.prediction.stats.predictions import Predictions
from ohdsi_lite.prediction.validate.curves import curve_tables
from ohdsi_lite.stats.intervals import Interval

# The usual floor for a validation, of people with the event and of people without.
ENOUGH_PEOPLE = 100
# Of the number of events: leaving out fewer people moves O/E by less than this.
NOTABLE_SHARE = 0.03
RESAMPLED = ("ipa", *ERRORS)


def fixed_order(*columns: Floats) -> Integers:
    """By the first column, then the next: no sum and no resample depends on a file's order."""
    return np.lexsort(columns[::-1])


def assess(
    outcomes: AtHorizon,
    predictions: Mapping[str, Predictions],
    *,
    binary: bool = False,
    threshold: float | None = None,
    bootstrap: int = 0,
    seed: int = 0,
    curves: bool = True,
    times: Sequence[float] | None = None,
    doubt: str | None = None,
) -> Validation:
    """Of one model, or of two that are compared."""
    models = {
        name: Performance(outcomes, each, threshold, binary=binary)
        for name, each in predictions.items()
    }
    notices = _sample_notices(outcomes)
    intervals = {name: _intervals(name, model, notices) for name, model in models.items()}
    differences = _differences(*models.values()) if len(models) == 2 else {}
    if bootstrap:
        draws = resamples(outcomes.case.size, bootstrap, seed)
        drawn = resampled(list(models.values()), RESAMPLED, draws)
        for place, metric in enumerate(RESAMPLED):
            _take_percentiles(metric, drawn[:, :, place], list(intervals.values()), differences)
    sample = _sample(outcomes, binary, threshold) | {"resamples": bootstrap}
    validation = Validation(
        sample=pd.DataFrame([sample | Followed(outcomes, doubt).as_record()]),
        models=pd.DataFrame(
            {"model": name, "mean_risk": each.risk.mean(), "sd_risk": each.risk.std(ddof=1)}
            for name, each in predictions.items()
        ),
        metrics=pd.DataFrame(
            {"model": name, "metric": metric, **interval.as_record()}
            for name, found in intervals.items()
            for metric, interval in found.items()
        ),
        differences=pd.DataFrame(
            [{"metric": m, **differences[m].as_record()} for m in LABELS if m in differences],
            columns=["metric", "estimate", "lb", "ub"],
        ),
        notices=pd.DataFrame({"message": notices}, dtype=object),
    )
    return replace(validation, **curve_tables(models, times)) if curves else validation


def _sample(outcomes: AtHorizon, binary: bool, threshold: float | None) -> dict[str, float]:
    people, in_time = outcomes.follow_up, math.nan if binary else 1
    events, event_free = int(outcomes.case.sum()), int(outcomes.outlasted.sum())
    threshold = math.nan if threshold is None else threshold
    return {
        "people": len(people),
        "events": events,
        "lost": len(people) - events - int(outcomes.control.sum()),
        "event_free": event_free,
        "observed_risk": outcomes.observed,
        "horizon": outcomes.horizon * in_time,
        "threshold": threshold,
        "treat_all": benefit(outcomes.observed, 1 - outcomes.observed, threshold),
        "median_follow_up": people.reverse().median() * in_time,
        "median_survival": people.median() * in_time,
    }


def _sample_notices(outcomes: AtHorizon) -> list[str]:
    counts = {"with": outcomes.case.sum(), "known to be without": outcomes.control.sum()}
    return [
        f"The number {state} the event is only {count:,}. Under {ENOUGH_PEOPLE}, "
        "the figures are imprecise and their intervals approximate."
        for state, count in counts.items()
        if count < ENOUGH_PEOPLE
    ]


def _intervals(name: str, model: Performance, notices: list[str]) -> dict[str, Interval]:
    found, failed = {}, dict[str, list[str]]()
    for metric in (metric for metric in LABELS if metric in model.names):
        try:
            found[metric] = model.interval(metric)
        except NotEstimableError as reason:
            found[metric] = Interval()
            failed.setdefault(str(reason), []).append(LABELS[metric])
    notices += [f"{name}: no {', '.join(labels)}. {why}" for why, labels in failed.items()]
    if certain := np.count_nonzero(np.isinf(model.predictions.lp)):
        notices.append(
            f"{name}: {certain:,} of the risks are exactly 0 or 1. The calibration slope and "
            "curve take them as rounded, and place them halfway to the nearest other risk."
        )
    early = model.time_range.left_out if model.predictions.baseline is not None else 0
    if early > NOTABLE_SHARE * model.outcomes.case.sum():
        notices.append(
            f"{name}: calibration over the time range leaves out the {early:,} whose follow-up "
            "ended before the first step of the model's baseline hazard."
        )
    return found


def _differences(first: Performance, second: Performance) -> dict[str, Interval]:
    return {
        metric: (second.measures[metric]() - measure()).interval()
        for metric, measure in first.measures.items()
    }


def _take_percentiles(
    metric: str, drawn: Floats, models: list[dict[str, Interval]], differences: dict[str, Interval]
) -> None:
    for intervals, values in zip(models, drawn.T, strict=True):
        intervals[metric] = Interval.percentile(intervals[metric].estimate, values)
    if len(models) == 2:
        gap = models[1][metric].estimate - models[0][metric].estimate
        differences[metric] = Interval.percentile(gap, drawn[:, 1] - drawn[:, 0])
