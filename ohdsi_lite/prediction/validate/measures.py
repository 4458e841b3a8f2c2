"""From outcomes and predictions to a validation's tables.

Curves are on grids, so that no row stands for a person.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.outcomes import Followed, few_people
from ohdsi_lite.prediction.results import gathered, labelled
from ohdsi_lite.prediction.stats.calibration import ERRORS, risk_groups
from ohdsi_lite.prediction.stats.decisions import (
    benefit,
    decision_curve,
    risk_scale,
    threshold_steps,
)
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import LABELS, Performance, resampled, resamples
from ohdsi_lite.prediction.stats.predictions import Predictions, risk_of
from ohdsi_lite.prediction.validate.result import TABLE_ONE, Validation
from ohdsi_lite.stats.intervals import Interval

# Of the number of events: leaving out fewer people moves O/E by less than this.
NOTABLE_SHARE = 0.03
RESAMPLED = ("ipa", *ERRORS)
CURVE_STEPS = 200
GRID_POINTS = 60
TIME_POINTS = 10
# Fewer events give a concordance whose interval cannot be trusted.
MIN_EVENTS = 10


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
    unit: str | None = None,
) -> Validation:
    """Of one model, or of two that are compared."""
    models = {
        name: Performance(outcomes, each, threshold, binary=binary)
        for name, each in predictions.items()
    }
    notices = few_people(outcomes)
    intervals = {name: _intervals(name, model, notices) for name, model in models.items()}
    differences = _differences(*models.values()) if len(models) == 2 else {}
    if bootstrap:
        draws = resamples(outcomes.case.size, bootstrap, seed)
        drawn = resampled(list(models.values()), RESAMPLED, draws)
        for place, metric in enumerate(RESAMPLED):
            _take_percentiles(metric, drawn[:, :, place], list(intervals.values()), differences)
    sample = _sample(outcomes, binary, threshold) | {"resamples": bootstrap, "time_unit": unit}
    scale = risk_scale([each.risk for each in predictions.values()])
    steps = np.union1d(threshold_steps(scale), [threshold] if threshold else [])
    decisions = (
        labelled(decision_curve(outcomes, each.risk, steps), model=name)
        for name, each in predictions.items()
    )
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
        decisions=pd.concat(decisions, ignore_index=True),
    )
    return replace(validation, **curve_tables(models, times, scale)) if curves else validation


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


def curve_tables(
    models: Mapping[str, Performance], times: Sequence[float] | None, scale: float
) -> dict[str, pd.DataFrame]:
    first = next(iter(models.values()))
    outcomes, parts = first.outcomes, []
    for name, model in models.items():
        found = dict(_at_horizon(model, scale))
        if not model.binary:
            found["over_time"] = _over_time(model, times)
        parts += [(table, labelled(rows, model=name)) for table, rows in found.items() if len(rows)]
    tables = gathered(parts)
    return tables if first.binary else tables | {"survival": survival_curves(outcomes.follow_up)}


def grid(values: Floats) -> Floats:
    """Between the 1st and 99th centiles, beyond which a curve rests on too few."""
    low, high = np.quantile(values, [0.01, 0.99])
    return np.linspace(low, high, GRID_POINTS)


def _at_horizon(model: Performance, scale: float) -> Iterator[tuple[str, pd.DataFrame]]:
    outcomes, given = model.outcomes, model.predictions
    edges = np.array([0, *np.round(np.arange(1, 100, 2) * scale / 100, 10), 1])
    counts = np.bincount(np.searchsorted(edges[1:-1], given.risk), minlength=edges.size - 1)
    yield "histogram", pd.DataFrame({"above": edges[:-1], "up_to": edges[1:], "people": counts})
    yield "risk_groups", risk_groups(outcomes, given.risk)
    with suppress(NotEstimableError):  # the metrics' notices say why
        curve = model.curve
        lp = grid(curve.lp)
        yield "calibration", curve.at(lp)
        yield "oe_by_lp", model.time_range.oe_by_lp(lp)


def _over_time(model: Performance, times: Sequence[float] | None) -> pd.DataFrame:
    people, given, rows = model.outcomes.follow_up, model.predictions, []
    if times is None:
        times = (np.linspace(0, model.outcomes.horizon, TIME_POINTS + 1)[1:]).tolist()
    for time in times:
        outcomes, found = AtHorizon(people, time), {}
        if outcomes.case.sum() >= MIN_EVENTS:
            found["harrell_c"] = model.ranking.harrell_c(time).interval().within(0, 1)
            found["uno_c"] = model.ranking.uno_c(time).interval().within(0, 1)
            found["auc"] = model.ranking.auc(outcomes).interval().within(0, 1)
        if given.baseline is not None:
            mean = risk_of(given.lp - given.center, given.baseline.at(time)).mean()
            found["mean_risk"] = Interval(float(mean))
        rows += [{"metric": name, "time": time, **each.as_record()} for name, each in found.items()]
    return pd.DataFrame(rows)


def table_one(values: Mapping[str, Floats], classes: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """A row for each class, and one for each number, before capping and without missing values."""
    rows: list[dict[str, object]] = []
    for variable, column in values.items():
        known = pd.Series(np.sort(column)).dropna()
        if names := classes.get(variable):
            counts = np.bincount(known.astype(int), minlength=len(names))
            rows += [
                {"variable": variable, "level": name, "people": count}
                for name, count in zip(names, counts, strict=True)
            ]
        elif known.isin([0, 1]).all():
            rows.append({"variable": variable, "level": "yes", "people": int(known.sum())})
        else:
            spread = known.agg(["mean", "std", "median", "min", "max"]).rename({"std": "sd"})
            rows.append({"variable": variable, "level": "", "people": known.size, **spread})
    return pd.DataFrame(rows, columns=list(TABLE_ONE))


def survival_curves(follow_up: FollowUp) -> pd.DataFrame:
    """On a grid of round times, whose every 25th is fit to be a tick."""
    longest = follow_up.times[-1]
    power = 10 ** np.floor(np.log10(longest / CURVE_STEPS))
    step = min(s for s in power * np.array([1, 2, 4, 8, 10]) if s * CURVE_STEPS >= longest * 0.999)
    times = np.round(np.arange(CURVE_STEPS + 1) * (step / power)) * power
    times = times[times <= longest]
    censoring = follow_up.reverse().kaplan_meier(times).survival
    died = 1 - follow_up.of_death().kaplan_meier(times).survival if follow_up.death.any() else 0.0
    return follow_up.kaplan_meier(times).assign(uncensored=censoring, died=died)
